import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tff_ad.cohorts.partitions import NO_CLIENT, partition_examples, sample_clients
from tff_ad.cohorts.splits import split_files
from tff_ad.errors import UserError
from tff_ad.settings import RunSettings, with_split_defaults


def table(subjects_by_class, files_each=4):
    rows = [
        {"subject": f"{target}-{number}", "target": target, "label": f"c{target}", "site": f"s{number % 3}"}
        for target, count in enumerate(subjects_by_class)
        for number in range(count)
        for _ in range(files_each)
    ]
    files = pd.DataFrame(rows).assign(split="")
    return files.assign(digest=files.index.astype(str), path=files.index.astype(str))


def divide(files, **given):
    settings = with_split_defaults(RunSettings(**given))
    files = files.assign(split=split_files(files, settings))
    partition = partition_examples(files.assign(home=files["site"]), settings)
    return files.assign(client=partition.client), partition


@given(
    st.lists(st.integers(5, 30), min_size=2, max_size=4),
    st.integers(0, 1000),
    st.sampled_from(["subject", "dirichlet", "site"]),
)
def test_a_subject_is_in_one_split_and_at_one_client(counts, seed, kind):
    files, partition = divide(table(counts), seed=seed, partition=kind, clients=3)
    assert files.groupby("subject")[["split", "client"]].nunique().eq(1).all(axis=None)
    tested = files[files["split"] == "test"].groupby("target")["subject"].nunique()
    assert list(tested) == [round(0.2 * count) for count in counts]
    assert sorted(np.concatenate(partition.training_rows())) == list(files.index[files["split"] == "train"])
    assert all((partition.client[rows] == client).all() for client, rows in enumerate(partition.training_rows()))


def test_split_seed_holds_the_split_while_the_seed_varies():
    first, second = (divide(table([20, 20]), seed=seed, split_seed=5)[0] for seed in (1, 2))
    assert first.equals(second)
    assert not first["split"].equals(divide(table([20, 20]), seed=1)[0]["split"])


def test_class_of_two_subjects_is_trained_on_and_tested():
    files, _ = divide(table([20, 2]))
    assert set(files["split"][files["target"] == 1]) == {"train", "test"}


def test_example_split_shares_subjects_but_not_identical_files():
    files = table([20, 20], files_each=10)
    files, _ = divide(files.assign(digest=(files.index // 2).astype(str)), split="example")
    assert files["split"].value_counts().to_dict() == {"train": 320, "test": 80}
    assert files.groupby("subject")["split"].nunique().max() == 2
    assert files.groupby("digest")["split"].nunique().max() == 1


def test_given_split_is_kept_unless_it_shares_people():
    files = table([10, 10])
    files["split"] = np.where(files["subject"].str.endswith("-0"), "test", "train")
    assert divide(files)[0]["split"].eq("test").equals(files["split"].eq("test"))
    files.loc[0, "split"] = "train"
    with pytest.raises(UserError, match=r"(?s)shares people.*0-0"):
        divide(files)
    assert divide(files, resplit=True)[0].query("split == 'test'")["subject"].nunique() == 4


@pytest.mark.parametrize(("kind", "unit"), [("iid", "digest"), ("subject", "subject")])
def test_clients_get_even_shares_of_each_class(kind, unit):
    files, _ = divide(table([31, 24]), partition=kind, clients=7)
    counts = files[files["split"] == "train"].groupby(["client", "target"])[unit].nunique().unstack()
    assert (counts.max() - counts.min()).max() <= 1
    assert np.ptp(counts.sum(axis=1)) <= 1


def test_lower_alpha_skews_the_class_mix():
    def skew(alpha):
        files, _ = divide(table([200, 200], 1), partition="dirichlet", dirichlet_alpha=alpha, clients=8)
        return files.groupby("client")["target"].mean().std()

    assert skew(0.1) > 0.3 > 0.05 > skew(1000)


def test_one_subject_clients_hold_out_the_end_of_their_own_data():
    files, partition = divide(table([5, 5], files_each=10), clients=8, validation_fraction=0)
    assert partition.within_subject
    assert list(partition.measured_on[files["split"] == "train"]) == ([False] * 8 + [True] * 2) * 8
    assert not (partition.measured_on & partition.trained_on).any()
    assert (files["client"][files["split"] == "test"] == NO_CLIENT).all()


@pytest.mark.parametrize(
    ("change", "given", "message"),
    [
        ({}, {"clients": 15}, "--clients=15 is more than the 14 training subjects"),
        ({"site": ""}, {"partition": "site"}, "needs a manifest with the site"),
        ({"site": ["a", "b"] * 40}, {"partition": "site"}, "one site a subject"),
        ({}, {"partition": "site", "clients": 2}, "partition=site gives 3"),
        ({}, {"test_fraction": 0.9}, "nothing to train on"),
    ],
)
def test_impossible_division_is_refused(change, given, message):
    with pytest.raises(UserError, match=message):
        divide(table([10, 10]).assign(**change), **given)


def test_sampling_depends_on_seed_and_round_and_reaches_everyone():
    rounds = [tuple(sample_clients(20, 5, 0, number)) for number in range(40)]
    assert rounds[7] == tuple(sample_clients(20, 5, 0, 7)) != tuple(sample_clients(20, 5, 1, 7))
    assert {len(set(sampled)) for sampled in rounds} == {5}
    assert set(np.ravel(rounds)) == set(range(20))


@given(st.lists(st.integers(5, 20), min_size=2, max_size=3), st.integers(0, 1000), st.integers(2, 5))
def test_folds_test_everyone_once_and_keep_them_at_one_client(counts, seed, folds):
    runs = pd.concat(
        divide(table(counts, 1), seed=seed, folds=folds, fold=k + 1, clients=2)[0].assign(fold=k) for k in range(folds)
    )
    tested = runs[runs["split"] == "test"]
    assert sorted(tested["subject"]) == sorted(runs["subject"].unique())
    assert np.ptp(pd.crosstab(tested["target"], tested["fold"]).to_numpy(), 1).max() <= 1
    assert runs.groupby("subject")["client"].nunique().max() == 1


def test_site_left_out_is_the_test_set_and_no_client():
    files, partition = divide(table([12, 12]), partition="site", test_site="S1")
    assert list(files["split"] == "test") == list(files["site"] == "s1")
    assert partition.names == ("s0", "s2")
