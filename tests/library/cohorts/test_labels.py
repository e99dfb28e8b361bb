import re

import pytest

from tff_ad.cohorts.labels import DROPPED, Classes, assign_classes, label_key, match_classes
from tff_ad.errors import UserError

STAGES = ["ModerateDemented", "Mild_Demented", "non demented", "VeryMildDemented", "mild-demented"]


def numbers(classes, labels):
    return [classes.numbers[label] for label in labels]


def test_classes_run_from_healthy_to_severe_however_they_are_spelled():
    assert numbers(assign_classes(STAGES), STAGES) == [3, 2, 0, 1, 2]


def test_labels_merge_and_drop():
    classes = assign_classes(STAGES, "NonDemented:well,VeryMildDemented:ill,MildDemented:ill,ModerateDemented:drop")
    assert (classes.names, numbers(classes, STAGES)) == (("well", "ill"), [DROPPED, 1, 0, 1, 1])
    assert numbers(assign_classes(STAGES, "binary"), STAGES) == [1, 1, 0, 1, 1]
    with pytest.raises(UserError, match="but not Severe"):
        assign_classes(STAGES, "Severe:drop")


def test_healthy_class_is_never_guessed():
    for labels in (["a", "b"], ["0", "1"]):
        with pytest.raises(UserError, match="--healthy"):
            assign_classes(labels)
    assert assign_classes(["a", "b"], healthy="B").names == ("b", "a")


@pytest.mark.parametrize("pair", ["-1|1", "1-2|12", "1_0|10", "A-|A", "0.5|05", "stage -1|stage 1", "-1.0|1.0"])
def test_labels_that_differ_stay_different(pair):
    assert len(set(map(label_key, pair.split("|")))) == 2


@pytest.mark.parametrize("same", ["1|1.0|+1", "0,5|0.50", "CDR 0.5|cdr_0.5|CDR-0.5", "Non-AD|non_ad|Non - AD", "0|-0"])
def test_spellings_are_one_label(same):
    assert len(set(map(label_key, same.split("|")))) == 1


@pytest.mark.parametrize(
    ("order", "healthy", "known"),
    [
        ("CN,SMC,EMCI,MCI,LMCI,AD", "", True),
        ("0,0.5,1,3", "0", True),
        ("0,1,2,3,4,5,6,7,8,9,10", "0", True),
        ("3,2,1", "3", True),
        ("control,stage 1,stage 2", "", False),
        ("CN,sMCI,pMCI,AD dementia", "", True),
        ("No Impairment,Very Mild Impairment,Mild Impairment", "", True),
        ("CDR 0,CDR 0.5,CDR 2", "", True),
        ("control,FTD", "", True),
        ("control,mild,AD", "", False),
    ],
)
def test_order_of_severity_is_known_or_said_not_to_be(order, healthy, known):
    classes = assign_classes(sorted(order.split(",")), healthy=healthy)
    assert (",".join(classes.names), classes.ordered) == (order, known)


def test_user_gives_the_order():
    assert assign_classes("abc", order="C, a,b") == Classes(("C", "a", "b"), {"a": 1, "b": 2, "c": 0}, ordered=True)
    with pytest.raises(UserError, match="once each"):
        assign_classes("abc", order="c,a")


BINARY = Classes(("well", "disease"), {"well": 0, "halting": 1})


@pytest.mark.parametrize(
    ("labels", "model", "given", "expected"),
    [
        ("ad HC", Classes(("control", "mci", "AD"), {}), {}, [2, 0]),
        ("CU AD halting well", BINARY, {}, [0, 1, 1, 0]),
        ("0 1", BINARY, {"healthy": "0"}, [0, 1]),
        ("0 1", Classes(("1", "disease"), {"1": 0, "2": 1}), {"healthy": "0"}, [0, 1]),
        ("CN x y", Classes(("control", "AD"), {}), {"mapping": "binary,x:AD,y:drop"}, [0, 1, DROPPED]),
        ("0 1 x", BINARY, {"healthy": "0", "mapping": "x:well"}, [0, 1, 0]),
        ("CN dementia mild", Classes(("control", "mci", "mild"), {}), {"mapping": "binary"}, [0, 1, 1]),
        ("x y", BINARY, {"mapping": "x:well,y:disease"}, [0, 1]),
    ],
)
def test_labels_are_matched_to_a_models_classes(labels, model, given, expected):
    assert numbers(match_classes(labels.split(), model, **given), labels.split()) == expected


@pytest.mark.parametrize(
    ("labels", "given"),
    [
        ("0 1", {}),
        ("gesund AD", {}),
        ("CN AD other", {}),
        ("CN AD SMC", {}),
        ("CN AD non-AD", {}),
        ("0 1", {"mapping": "binary"}),
        ("CN AD other", {"mapping": "binary"}),
        ("CN other", {"mapping": "binary"}),
        ("gesund AD other", {"healthy": "gesund"}),
        ("0 1 -4", {"healthy": "0", "mapping": "binary"}),
    ],
)
def test_unknown_label_is_never_taken_for_disease(labels, given):
    with pytest.raises(UserError, match="--healthy"):
        match_classes(labels.split(), BINARY, **given)


def test_missing_value_that_a_stored_model_took_for_disease_is_refused():
    model = Classes(("CN", "disease"), {"CN": 0, "AD": 1, "Unknown": 1})
    with pytest.raises(UserError, match="but not Unknown"):
        match_classes(["CN", "AD", "Unknown"], model)


def test_numbers_of_another_coding_are_not_matched_to_the_models():
    with pytest.raises(UserError, match="but not 2"):
        match_classes(["1", "2"], Classes(("0", "1", "2"), {}), healthy="1")


@pytest.mark.parametrize("mapping", ["", "binary"])
@pytest.mark.parametrize(
    "label", ["Unknown", "?", ".", "-4", "-1", "1", "999", "#REF!", "unbekannt", "FTD", "mild depression", "drop"]
)
def test_unrecognized_label_is_refused_until_a_rule_maps_it(label, mapping):
    labels = ["CN", "AD", label]
    with pytest.raises(UserError, match=re.escape(f"{label}:NEW")):
        assign_classes(labels, mapping)
    for new_label, index in {"drop": DROPPED, "CN": 0, "AD": 1}.items():
        assert numbers(assign_classes(labels, f"{mapping},{label}:{new_label}"), labels) == [0, 1, index]


@pytest.mark.parametrize(
    ("labels", "flags", "refused_labels"),
    [
        ("0 1 2 9", {"healthy": "0", "mapping": "binary"}, "9"),
        ("1 2 3 -4", {"healthy": "1"}, "-4"),
        ("0 1 2", {"healthy": "1"}, "0"),
        ("0 999", {"healthy": "0"}, "999"),
        ("CN Unknown", {}, "Unknown"),
        ("CN control AD", {"healthy": "CN", "mapping": "binary"}, "control"),
        ("SMC MCI AD", {"healthy": "MCI"}, "SMC"),
        ("CN SMC AD", {"mapping": "binary"}, "SMC"),
        ("CN AD x", {"mapping": "binary,x:dorp"}, "dorp"),
        ("CN AD x", {"mapping": "binary", "order": "CN,disease"}, "x"),
        ("CN AD x Unknown", {"mapping": "x:Unknown,Unknown:drop"}, "Unknown"),
    ],
)
def test_label_that_is_not_known_to_be_a_disease_is_refused(labels, flags, refused_labels):
    with pytest.raises(UserError, match=f": {refused_labels}. Give --labels"):
        assign_classes(labels.split(), **flags)


def test_declared_classes_need_no_usual_name():
    labels = ["CN", "AD", "FTD"]
    assert assign_classes(labels, order="CN,FTD,AD").names == ("CN", "FTD", "AD")
    assert assign_classes(labels, "FTD:FTD") == Classes(("CN", "AD", "FTD"), {"AD": 1, "CN": 0, "FTD": 2}, False)
    assert numbers(assign_classes("0125", "binary,5:disease", healthy="0"), "0125") == [0, 1, 1, 1]


def test_rule_may_name_a_label_with_a_comma():
    labels = ["CN", "AD", "Dementia, vascular"]
    assert numbers(assign_classes(labels, "Dementia, vascular:disease,binary"), labels) == [0, 1, 1]


@pytest.mark.parametrize(
    ("mapping", "message"),
    [("AD:drop,ad:MCI", "to both"), ("MCI,AD:drop", "its own OLD:NEW"), ("AD:", "write AD:"), ("AD", "write AD as")],
)
def test_malformed_rule_is_refused(mapping, message):
    with pytest.raises(UserError, match=message):
        match_classes(["CN", "MCI", "AD"], BINARY, mapping)
