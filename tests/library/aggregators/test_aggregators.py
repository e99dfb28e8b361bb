import collections

import numpy as np
import pytest
import scipy.optimize
import scipy.stats
import tensorflow_federated as tff
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from tff_ad.aggregators.distances import GeometricMedianFactory, MultiKrumFactory
from tff_ad.aggregators.order_statistics import MedianFactory, TrimmedMeanFactory
from tff_ad.aggregators.q_fair import QFairFactory
from tff_ad.execution.stock import stock_context

WEIGHT = tff.TensorType(np.float32)
VECTOR = tff.TensorType(np.float32, [2])


@pytest.fixture(scope="module", autouse=True)
def stock_executor():
    with stock_context() as context, tff.framework.get_context_stack().install(context):
        yield


@pytest.mark.parametrize(
    ("factory", "reference"),
    [
        (MedianFactory(), lambda values: np.median(values, 0)),
        (TrimmedMeanFactory(0.2), lambda values: scipy.stats.trim_mean(values, 0.2)),
    ],
)
def test_order_statistics_match_numpy_and_ignore_claimed_sizes(factory, reference):
    process = factory.create(tff.to_type([tff.TensorType(np.float32, [2, 3])]), WEIGHT)

    @given(arrays(np.float32, st.tuples(st.integers(1, 11), st.just(2), st.just(3)), elements=st.integers(-4, 4)))
    def check(values):
        left_out = np.full((2, 3), 99, np.float32)
        weights = [0.0, *(10.0**power for power in range(len(values)))]
        result = process.next(factory.state(), [[value] for value in (left_out, *values)], weights).result
        np.testing.assert_allclose(result[0], reference(values), atol=1e-6)

    check()


def aggregated(factory, value_type, values, weights):
    return factory.create(value_type, WEIGHT).next(factory.state(), list(values), weights).result


def test_median_is_exact_beside_a_huge_outlier():
    values = np.float32([[0.001, 1], [0.002, 2], [1e30, -1e30]])
    result = aggregated(MedianFactory(), VECTOR, values, [1.0] * 3)
    np.testing.assert_allclose(result, [0.002, 1], rtol=1e-6)


def q_aggregate(q, losses):
    value_type = tff.to_type(collections.OrderedDict(trainable=VECTOR, statistics=VECTOR, loss=WEIGHT))
    values = [
        collections.OrderedDict(trainable=delta, statistics=delta, loss=np.float32(loss))
        for delta, loss in zip(np.eye(2, dtype=np.float32), losses, strict=True)
    ]
    return aggregated(QFairFactory(q, 1), value_type, values, [1.0, 1000.0])


def test_q_of_zero_is_the_unweighted_mean():
    np.testing.assert_allclose(q_aggregate(0, [0.1, 3])["trainable"], [0.5, 0.5])


def test_higher_loss_gets_more_weight_but_not_in_the_statistics():
    result = q_aggregate(2, [3, 1])
    assert result["trainable"][0] == pytest.approx(9 * result["trainable"][1])
    np.testing.assert_allclose(result["statistics"], [0.5, 0.5])


@pytest.mark.parametrize("q", [0, 0.1, 1, 20])
def test_zero_loss_stays_finite(q):
    assert np.isfinite(q_aggregate(q, [0, 0])["trainable"]).all()


def summed_distance(point, values):
    return np.linalg.norm(values - point, axis=1).sum()


@pytest.mark.parametrize("seed", range(3))
def test_geometric_median_and_multi_krum_match_their_definitions_beside_huge_outliers(seed):
    values = np.float32(np.random.default_rng(seed).normal(size=(10, 2)) * np.array([[1e4]] * 2 + [[1]] * 8))
    claimed = [1e9, *[1.0] * 9]
    median = aggregated(GeometricMedianFactory(), VECTOR, values, claimed)
    best = scipy.optimize.minimize(summed_distance, [0, 0], np.float64(values), "Nelder-Mead", tol=1e-9)
    np.testing.assert_allclose(median, best.x, atol=5e-3)

    scores = [sum(sorted(np.square(np.delete(values, k, 0) - values[k]).sum(1))[: 10 - 3 - 2]) for k in range(10)]
    krum = aggregated(MultiKrumFactory(0.3), VECTOR, values, claimed)
    np.testing.assert_allclose(krum, values[np.argsort(scores)[:7]].mean(0), atol=1e-6)


def test_median_of_more_coordinates_than_one_block_holds():
    values = np.random.default_rng(0).standard_normal((4, 60_001), np.float32)
    result = MedianFactory().create(tff.TensorType(np.float32, [60_001]), WEIGHT).next((), list(values), [1.0] * 4)
    np.testing.assert_allclose(result.result, np.median(values, 0), atol=1e-6)
