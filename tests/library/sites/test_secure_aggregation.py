import itertools
import secrets

import numpy as np
import pytest
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st

from tff_ad.sites.messages import layout_of
from tff_ad.sites.refusals import Refusal
from tff_ad.sites.secure_aggregation import PairwiseMasks, SealedSum, add_masked, decode_arrays, encode_arrays


def create_masks(names="abc"):
    pair_secrets = {frozenset(pair): secrets.token_bytes(32) for pair in itertools.combinations(names, 2)}
    return [
        PairwiseMasks(name, {peer: pair_secrets[frozenset((name, peer))] for peer in names if peer != name})
        for name in names
    ]


def has_uniform_bytes(words):
    return scipy.stats.chisquare(np.bincount(words.view(np.uint8), minlength=256)).pvalue > 1e-6


@given(st.integers(0, 2**32), st.floats(1e-3, 1e5))
def test_masks_cancel_in_the_sum(seed, scale):
    generator = np.random.default_rng(seed)
    parts = [
        [np.float32(scale * generator.normal(size=(3, 2))), np.array(1e-9 * scale * generator.normal()), np.int32([-7])]
        for _ in range(3)
    ]
    masked = [masks.apply(encode_arrays(arrays, 3), b"1") for masks, arrays in zip(create_masks(), parts, strict=True)]
    single, double, integers = decode_arrays(add_masked(masked), layout_of(parts[0]))
    assert single == pytest.approx(sum(np.float64(part[0]) for part in parts), rel=2e-7, abs=1e-9)
    assert double == pytest.approx(sum(part[1] for part in parts), rel=1e-15, abs=1e-19)
    assert (integers.dtype, integers.tolist()) == (np.int32, [-21])
    assert add_masked(masked[:2]) is None


def test_masked_update_is_uniform_and_a_mask_is_used_once():
    masks = create_masks()
    update = encode_arrays([np.linspace(0, 1e-3, 100_000, dtype=np.float32)], 3)
    first, second = (masks[0].apply(update, context) for context in (b"1", b"2"))
    assert not has_uniform_bytes(update)
    assert all(map(has_uniform_bytes, (first, first - second, first + masks[1].apply(update, b"1"))))
    with pytest.raises(Refusal):
        masks[0].apply(update, b"1")
    assert add_masked([site.apply(update, b"4" if site is masks[0] else b"3") for site in masks]) is None


def seal_and_add(terms):
    sums = [SealedSum(term, bytes(32), b"context") for term in terms]
    return sums[0], sum(sealed.seal(len(terms), adds_pad=sealed is sums[0]) for sealed in sums)


@pytest.mark.parametrize("dtype", [np.int64, np.float64])
def test_only_the_sites_can_read_a_sealed_total(dtype):
    terms = np.random.default_rng(0).normal(0, 3, (4, 50, 100)).astype(dtype)
    sealed, total = seal_and_add(terms)
    assert has_uniform_bytes(total)
    assert sealed.unseal(total) == pytest.approx(terms.sum(0), abs=1e-12)


@given(st.integers(0, 6), st.sampled_from([1, 5, 2**30, 2**61 - 1, 2**63]) | st.integers(1, 2**64 - 1))
def test_altered_sealed_total_is_refused(index, offset):
    sealed, total = seal_and_add(np.array([[1, 0, 2, 0], [0, 0, 1, -3], [2, 0, 0, 0]]))
    total[index : index + 1] += np.uint64(offset)
    with pytest.raises(Refusal, match="not the sum of the sites' replies"):
        sealed.unseal(total)
