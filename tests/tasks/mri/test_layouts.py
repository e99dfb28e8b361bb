"""ADNI, OASIS and BIDS, laid out from their public descriptions with made-up people. No scan is opened."""

import pytest

from tff_ad.cohorts.sources import list_files
from tff_ad.cohorts.visits import with_chosen_visits
from tff_ad.errors import UserError
from tff_ad.settings import DataSettings
from tff_ad.task import load_task


def write(root, scans, **tables):
    for name, text in (dict.fromkeys(scans, "x") | tables).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


def listed(root, *columns, **flags):
    settings = DataSettings(task="mri", data=str(root), **flags)
    listing = with_chosen_visits(list_files(load_task(settings), settings.data), settings)
    return listing.files[list(columns)].agg(" ".join, axis=1).tolist(), " ".join(listing.notes)


ADNI_IMAGES = [
    ("11", "002_S_0001", "MPRAGE_Repeat", "2006-04-18", "sc"),
    ("12", "002_S_0001", "MPRAGE", "2006-04-18", "sc"),
    ("13", "002_S_0001", "Axial_PD_T2_FSE", "2006-04-18", "sc"),
    ("14", "002_S_0001", "MPRAGE", "2008-05-02", "m24"),
    ("15", "137_S_0002", "MPRAGE", "2007-01-20", "sc"),
]


@pytest.fixture
def adni(tmp_path):
    lines = ['"Image Data ID","Subject","Group","Sex","Age","Visit","Modality","Description"']
    lines += [f"I{number},{subject},MCI,F,75,{visit},MRI,{name}" for number, subject, name, _, visit in ADNI_IMAGES]
    folders = [f"ADNI/{subject}/{name}/{day}_08_20_30.0/I{number}" for number, subject, name, day, _ in ADNI_IMAGES]
    scans = [f"{folder}/{part}.dcm" for folder in folders[:-1] for part in "ab"] + [f"{folders[-1]}/ADNI_S9_I15.nii"]
    write(tmp_path, scans, **{"mine_1_04_2027.csv": "\n".join(lines)})
    return tmp_path


def test_adnis_group_labels_only_the_first_visit(adni):
    rows, notes = listed(adni, "subject", "site", "visit", "label")
    assert rows == ["002_S_0001 002 2006-04-18 MCI", "137_S_0002 137 2007-01-20 MCI"]
    assert "Later scans left out" in notes and "no T1: 1" in notes and "repeats within a visit: 1" in notes
    assert listed(adni / "ADNI", "path")[0][0] == "002_S_0001/MPRAGE/2006-04-18_08_20_30.0/I12"
    write(adni, ["ADNI/137_S_0002/MPRAGE/2009-01-20_08_20_30.0/I99/a.dcm"])
    with pytest.raises(UserError, match="lists image I99"):
        listed(adni, "path")


def test_adnis_diagnoses_label_each_visit_and_tell_who_progressed(adni):
    exams = ["002_S_0001,4/25/2006,2", "002_S_0001,5/1/2008,3", "137_S_0002,1/30/2007,2", "137_S_0002,3/3/2010,2"]
    write(adni, [], **{"DXSUM_04Jan2027.csv": "\n".join(["PTID,EXAMDATE,DIAGNOSIS", *exams])})
    assert listed(adni, "label")[0] == ["MCI", "AD", "MCI"]
    assert listed(adni, "subject", "label", visits="conversion")[0] == ["002_S_0001 pMCI", "137_S_0002 sMCI"]


def test_oasis_1_takes_one_form_of_each_rated_visit(tmp_path):
    forms = [
        "RAW/{}_mpr-1_anon",
        "PROCESSED/MPRAGE/T88_111/{}_mpr_n4_anon_111_t88_gfc",
        "FSL_SEG/{}_t88_masked_gfc_fseg",
    ]
    names = [f"OAS1_000{number}_MR1" for number in (1, 2, 3)]
    scans = [f"disc1/{name}/{form.format(name)}.{half}" for name in names for form in forms for half in ("img", "hdr")]
    table = f"ID,M/F,Age,CDR,Delay\n{names[0]},F,74,0,N/A\n{names[1]},M,80,0.5,N/A\n{names[2]},M,21,,N/A"
    write(tmp_path, scans, **{"oasis_cross-sectional.csv": table})
    rows, notes = listed(tmp_path, "subject", "label", "sex", "age")
    assert rows == ["OAS1_0001 CDR 0 female 74", "OAS1_0002 CDR 0.5 male 80"] and "no CDR: 1" in notes
    assert all(path.endswith("t88_gfc.img") for path in listed(tmp_path, "path")[0])


def test_oasis_2_labels_a_converters_visits_apart(tmp_path):
    scans = [f"OAS2_RAW_PART1/OAS2_0001_MR{v}/RAW/mpr-{n}.nifti.img" for v in (1, 2) for n in (1, 2)]
    table = "Subject ID;MRI ID;Group;Visit;MR Delay;CDR\nOAS2_0001;OAS2_0001_MR1;Converted;1;0;0\n"
    write(tmp_path, scans, **{"oasis_longitudinal.csv": table + "OAS2_0001;OAS2_0001_MR2;Converted;2;457;0,5"})
    assert listed(tmp_path, "subject", "visit", "label")[0] == ["OAS2_0001 d0 CDR 0", "OAS2_0001 d457 CDR 0.5"]


def t1(subject, session, entities=""):
    return f"sub-{subject}/ses-{session}/anat/sub-{subject}_ses-{session}{entities}_T1w.nii.gz"


def test_bids_sessions_overrule_the_participants_table(tmp_path):
    scans = [t1("a", "M000", "_part-mag"), t1("a", "M000", "_part-phase"), t1("a", "M024"), t1("a", "M036")]
    scans += [t1("b", "M000", "_run-1"), t1("b", "M000", "_run-2"), t1("b", "M012")]
    tables = {
        "participants.tsv": "participant_id\tdiagnosis\tsex\nsub-a\tCN\tF\nsub-b\tCN\tM",
        "sub-a/sub-a_sessions.tsv": "session_id\tdiagnosis\tage\nses-M000\tCN\t70\nses-M024\tAD\t72\nses-M036\tn/a\t73",
    }
    write(tmp_path, scans, **tables)
    rows, notes = listed(tmp_path, "subject", "visit", "label", "age")
    assert rows == ["sub-a ses-m000 CN 70", "sub-a ses-m024 AD 72", "sub-b ses-m000 CN ", "sub-b ses-m012 CN "]
    assert all(part in notes for part in ("Phase images left out: 1", "no diagnosis: 1", "within a visit: 1"))


def test_clinicas_baseline_diagnosis_labels_only_the_first_session(tmp_path):
    table = "participant_id\tdiagnosis_sc\tage_bl\nsub-a\tMCI\t71.5"
    write(tmp_path, [t1("a", "M6"), t1("a", "M12")], **{"participants.tsv": table})
    assert listed(tmp_path, "visit", "label", "age")[0] == ["ses-m6 MCI 71.5"]


def write_diagnoses(root, name, header, *rows):
    write(root, [], **{name: "\n".join([header, *rows])})


@pytest.mark.parametrize(
    ("name", "header", "cells"),
    [
        ("Study_DXSUM_01Feb2027.csv", "PTID,EXAMDATE,DIAGNOSIS", ["2.0", "3.0", "1.0"]),
        ("tables/DXSUM_PDXCONV_ADNIALL.csv", "PTID,EXAMDATE,DXCURREN,DXCHANGE,DIAGNOSIS", ["2,,", "-4,5,", ",9,"]),
        ("ADNIMERGE.csv", "PTID,EXAMDATE,DX", ["MCI", "MCI to Dementia", "NL"]),
        ("renamed.csv", "PTID,EXAMDATE,DXCHANGE", ["Stable: MCI", "Conversion: MCI to Dementia", "7"]),
        ("dxsum.csv", "RID,EXAMDATE,DXCURREN", ["2", "3", "1"]),
    ],
)
def test_adni_diagnoses_of_every_phase_and_table_name(adni, name, header, cells):
    subjects = ["1", "1", "2"] if header.startswith("RID") else ["002_S_0001", "002_S_0001", "137_S_0002"]
    rows = map(",".join, zip(subjects, ["2006-04-20", "2008-05-01", "2007-01-30"], cells, strict=True))
    write_diagnoses(adni, name, header, *rows)
    assert listed(adni, "label")[0] == ["MCI", "AD", "CN"]


@pytest.mark.parametrize("code", ["-4", "-1", "10", "Unknown"])
def test_adni_missing_code_yields_to_the_next_diagnosis(adni, code):
    write_diagnoses(
        adni, "DXSUM.csv", "PTID,EXAMDATE,DIAGNOSIS", f"002_S_0001,2006-04-18,{code}", "002_S_0001,2006-06-01,1"
    )
    assert listed(adni, "label")[0] == ["CN"]


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ("2006-04-21,4,", "line 3: DIAGNOSIS is 4"),
        ("2006-04-21,1,5", "line 3: DIAGNOSIS means CN and DXCHANGE means AD"),
        ("2006-04-20,3,", "line 3: the diagnosis of 002_S_0001 2006-04-20 is AD, but MCI in .*line 2"),
    ],
)
def test_adni_unknown_or_contradictory_diagnosis_is_refused(adni, cells, message):
    header = "PTID,EXAMDATE,DIAGNOSIS,DXCHANGE"
    write_diagnoses(adni, "DXSUM.csv", header, "002_S_0001,2006-04-20,2,", f"002_S_0001,{cells}")
    with pytest.raises(UserError, match=message):
        listed(adni, "label")


def add_adni_image(root, description, day, visit, group="MCI"):
    table = f"Image Data ID,Subject,Group,Visit,Description\nI20,137_S_0002,{group},{visit},{description}"
    write(root, [f"ADNI/137_S_0002/{description}/{day}_09_00_00.0/I20/a.dcm"], **{"more.csv": table})


@pytest.mark.parametrize("description", ["Double_TSE", "Cal_Head_24", "AX_T1_SE"])
def test_adni_t1_does_not_lose_by_alphabetical_order(adni, description):
    add_adni_image(adni, description, "2007-01-20", "sc")
    assert all("/MPRAGE/" in path for path in listed(adni, "path")[0])


def test_adni_visit_with_only_an_unknown_series_needs_t1_series(adni):
    add_adni_image(adni, "3D_SAG", "2005-01-20", "v01")
    with pytest.raises(UserError, match=r"(?s)--t1_series.*3D_SAG"):
        listed(adni, "path")
    assert "/3D_SAG/" in listed(adni, "path", task_options={"t1_series": "3D SAG"})[0][1]
    assert "/MPRAGE/" in listed(adni, "path", task_options={"t1_series": "MPRAGE"})[0][1]


def test_adni_visit_code_of_a_later_phase_is_another_visit(adni):
    add_adni_image(adni, "MPRAGE", "2012-01-20", "sc")
    write_diagnoses(adni, "DXSUM.csv", "PTID,EXAMDATE,DIAGNOSIS", "137_S_0002,2007-01-20,2", "137_S_0002,2012-01-20,3")
    assert listed(adni, "label")[0] == ["MCI", "AD"]


def test_adni_collection_with_an_unknown_group_or_a_contradiction_is_refused(adni):
    add_adni_image(adni, "MPRAGE", "2005-01-20", "v01", group="Patient")
    with pytest.raises(UserError, match="Group Patient"):
        listed(adni, "label")
    write(adni, [], **{"second.csv": "Image Data ID,Group\nI15,CN"})
    with pytest.raises(UserError, match="the group of I15 is CN, but MCI"):
        listed(adni, "label")


def test_adni_group_does_not_label_a_first_scan_taken_at_a_follow_up(adni):
    add_adni_image(adni, "MPRAGE", "2006-01-20", "m24")
    assert listed(adni, "subject")[0] == ["002_S_0001"]
    add_adni_image(adni, "MPRAGE", "2006-01-20", "17")
    with pytest.raises(UserError, match="the Visit 17"):
        listed(adni, "subject")


def write_oasis_1(root, parent, *rows):
    scans = [f"{parent.format(number)}/OAS1_000{number}_MR1/RAW/OAS1_000{number}_MR1_mpr-1_anon.img" for number in "12"]
    write(root, scans, **{"oasis_cross-sectional.csv": "\n".join(["ID,CDR", "OAS1_0001_MR1,0", *rows])})


@pytest.mark.parametrize("parent", ["oasis_cross-sectional_disc{0}/disc{0}", "downloads/part{}/unpacked"])
def test_oasis_1_discs_are_no_classes(tmp_path, parent):
    write_oasis_1(tmp_path, parent, "OAS1_0002_MR1,1.00", "OAS1_0002_MR1,1", "OAS1_0001_MR1,")
    write(tmp_path, [], **{"oasis_notes.csv": "a,b\n1,2"})
    assert listed(tmp_path, "subject", "label")[0] == ["OAS1_0001 CDR 0", "OAS1_0002 CDR 1"]


@pytest.mark.parametrize(
    ("row", "message"),
    [("OAS1_0001_MR1,0.5", "line 4: the CDR of OAS1_0001_MR1 is CDR 0.5, but CDR 0"), ("OAS1_0003_MR1,5", "CDR is 5")],
)
def test_oasis_contradictory_or_unknown_rating_is_refused(tmp_path, row, message):
    write_oasis_1(tmp_path, "disc{}", "OAS1_0002_MR1,1", row)
    with pytest.raises(UserError, match=message):
        listed(tmp_path, "label")


def test_oasis_sessions_sorted_into_class_directories_keep_those_classes(tmp_path):
    write(tmp_path, ["AD/OAS1_0001_MR1/a.png", "CN/OAS1_0002_MR1/a.png"])
    assert listed(tmp_path, "label")[0] == ["AD", "CN"]


@pytest.mark.parametrize(
    ("directory", "table_name", "header", "row"),
    [
        (
            "OAS3000{0}_MR_d{1}/anat2/NIFTI",
            "OASIS3_data_files/UDSb4/csv/OASIS3_UDSb4_cdr.csv",
            "OASISID,days_to_visit,CDRTOT",
            "OAS3000{},{},{}",
        ),
        (
            "bids/sub-OAS3000{0}/ses-d{1}/anat",
            "export.csv",
            "ADRC_ADRCCLINICALDATA ID,cdr",
            "OAS3000{}_ClinicalData_d{:04d},{}",
        ),
    ],
)
def test_oasis_3_takes_the_nearest_rating(tmp_path, directory, table_name, header, row):
    scans = [
        f"{directory.format(number, day)}/sub-OAS3000{number}_sess-d{day}_{entities}T1w.nii.gz"
        for number, day in ((1, "0100"), (1, "1050"), (1, "3000"), (2, "0730"))
        for entities in ("acq-hippocampus_", "run-01_", "run-02_")
    ]
    rows = [row.format(*cells) for cells in ((1, 0, 0), (1, 999, 0.5), (1, 1200, 1), (2, 700, 0))]
    demographics = "OASISID,GENDER,AgeatEntry\nOAS30001,2,65\nOAS30002,1,70"
    write(tmp_path, scans, **{table_name: "\n".join([header, *rows]), "OASIS3_demographics.csv": demographics})
    rows, notes = listed(tmp_path, "subject", "visit", "label", "sex", "age")
    assert rows == [
        "OAS30001 d100 CDR 0 female 65.3",
        "OAS30001 d1050 CDR 0.5 female 67.9",
        "OAS30002 d730 CDR 0 male 72",
    ]
    assert "within 183 days: 2" in notes
    assert all("run-01" in path for path in listed(tmp_path, "path")[0])


def test_bids_phenotype_labels_sessions_and_an_age_range_is_its_midpoint(tmp_path):
    tables = {
        "participants.tsv": "participant_id\tage\nsub-a\t70-74",
        "phenotype/clinical.tsv": "participant_id\tsession_id\tDiagnosis\nsub-a\tses-1\tMCI\nsub-a\tses-2\tAD",
        "phenotype/mood.tsv": "participant_id\tscore\tage\nsub-a\t3\t1\nsub-a\t4\t2",
    }
    write(tmp_path, [t1("a", "1"), t1("a", "2", "_acq-inv1"), t1("a", "2", "_run-1")], **tables)
    assert listed(tmp_path, "label", "age")[0] == ["MCI 72", "AD 72"]
    assert "run-1" in listed(tmp_path, "path")[0][1]
    (tmp_path / "participants.tsv").unlink()
    assert listed(tmp_path, "label")[0] == ["MCI", "AD"]


def test_bids_tables_that_disagree_are_refused_until_columns_picks_one(tmp_path):
    tables = {
        "participants.tsv": "participant_id\tgroup\nsub-a\tCN",
        "phenotype/a.tsv": "participant_id\tdx\nsub-a\tAD",
    }
    write(tmp_path, [t1("a", "1")], **tables)
    with pytest.raises(UserError, match=r"a\.tsv, line 2: the label of sub-a is AD, but CN in .*participants\.tsv"):
        listed(tmp_path, "label")
    assert listed(tmp_path, "label", columns="label:dx")[0] == ["AD"]
