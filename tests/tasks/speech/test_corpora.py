"""The corpora themselves are for DementiaBank members only. These folders imitate their layouts and quirks."""

import re
import zlib

import numpy as np
import pytest
from sounds import utterance, write

from tff_ad.cohorts.cohort import load_cohort
from tff_ad.cohorts.sources import list_files
from tff_ad.errors import UserError
from tff_ad.reports.caveats import result_caveats
from tff_ad.runs.evaluate import evaluate
from tff_ad.runs.served import ServedModel
from tff_ad.runs.train import train
from tff_ad.settings import DataSettings
from tff_ad.task import load_task, run_settings
from tff_ad.tasks.speech.interviewer import describe_cuts, marked_spans, without_spans

TRANSCRIPT = """@UTF8
@Begin
@Participants:\tPAR Participant, INV Investigator
@ID:\teng|Pitt|PAR|71;|female|ProbableAD||Participant|19||
@ID:\teng|Pitt|INV|||||Investigator|||
*PAR:\tthe boy &uh fell . \x15300_800\x15
%mor:\tn|boy .
*INV:\tmhm . \x151100_1300\x15 anything
\telse ?
\t\x151300_1900\x15
*INV:\tokay .
@End
"""
SEGMENTATION = ',speaker,begin,end\n1,"PAR",300,800\n2,"INV",1100,1900.0\n'


def build(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, str):
            (root / name).write_text(content)
        else:
            write(root / name, utterance(0.3, 0.5, 0.3, 0.8, content or 0.3, seed=zlib.crc32(name.encode())))
    return root


def adress(root, each=1):
    files = {"test/Full_wave_enhanced_audio/S160.wav": None, "test/Full_wave_enhanced_audio/S161.wav": None}
    files["test/meta_data_test.txt"] = "ID   ; age ; gender ;Label;mmse\nS160 ;63; 1 ;0;28\nS161 ;55; 0 ;1;NA\n"
    for folder, first in (("cc", 1), ("cd", 80)):
        names = [f"S{first + number:03d}" for number in range(each)]
        files[f"train/{folder}_meta_data.txt"] = "ID   ; age; gender ;mmse\n" + "".join(
            f"{name} ;70; female ;NA\n" for name in names
        )
        for number, name in enumerate(names):
            files[f"train/Full_wave_enhanced_audio/{folder}/{name}.wav"] = 0.3 + number / 10
            files[f"train/transcription/{folder}/{name}.cha"] = TRANSCRIPT
            for chunk in (1, 2):
                files[f"train/Normalised_audio-chunks/{folder}/{name}-{chunk}-5000-7400-1-0-900.wav"] = None
    return build(root, files)


def listing(root, **options):
    return list_files(load_task(DataSettings(task="speech", task_options=options)), str(root))


def rows(root, columns="subject label split", **options):
    return sorted(" ".join(row).strip() for row in listing(root, **options).files[columns.split()].to_numpy())


def test_adress_is_read_whole_or_in_chunks_never_both(tmp_path):
    assert rows(adress(tmp_path), "subject label split age") == [
        "S001 control train 70",
        "S080 AD train 70",
        "S160 control test 63",
        "S161 AD test 55",
    ]
    chunks = ["S001 control train"] * 2 + ["S080 AD train"] * 2
    assert rows(tmp_path / "train", adress_audio="chunks") == rows(tmp_path / "train/Normalised_audio-chunks") == chunks
    assert "not read: 4" in " ".join(listing(tmp_path).notes)


def test_adress_test_set_without_labels_is_left_out_and_a_single_gap_is_refused(tmp_path):
    labels = adress(tmp_path) / "test/meta_data_test.txt"
    labels.write_text("ID;age;gender;Label\nS160;63;1;0\n")
    with pytest.raises(UserError, match=r"S161\.wav"):
        listing(tmp_path)
    labels.write_text("ID;age;gender\nS160;63;1\nS161;55;0\n")
    assert rows(tmp_path, "subject") == ["S001", "S080"]
    assert "no table labels them: 2" in " ".join(listing(tmp_path).notes)


def test_papers_subset_drops_the_test_set_and_the_four_shortest(tmp_path):
    assert rows(adress(tmp_path, 4), "subject", adress_subset="paper") == ["S003", "S004", "S082", "S083"]


ADRESSO = {
    "diagnosis/train/audio/ad/adrso001.wav": None,
    "diagnosis/train/audio/cn/adrso002.wav": None,
    "diagnosis/train/segmentation/ad/adrso001.csv": SEGMENTATION,
    "diagnosis/test-dist/audio/adrsdt1.wav": None,
    "progression/test-dist/audio/adrspt1.wav": None,
    "task1.csv": '"ID","Dx"\n"adrsdt1","ProbableAD"\n',
}
ADRESS_M = {
    "train/adrso001.mp3": None,
    "sample-gr/madrs-smpl1.wav": None,
    "test-gr/madrs002.wav": None,
    "training-groundtruth.csv": "adressfname,age,gender,educ,dx,mmse\nadrso001,70,male,NA,ProbableAD,20\n",
    "sample-gr-groundtruth.csv": "addressfname,age,gender,educ,dx,mmse\nmadrs-smpl1,71,Female,6,Control,29\n",
    "test-gr-groundtruth.csv": "addressfname,age,gender,educ,dx,mmse\nmadrs002,72,Male,6,Control,29\n",
}
TAUKADIAL = {
    **{f"train/taukdial-001-{number}.wav": None for number in (1, 2)},
    "test/taukdial-004-1.wav": None,
    "train/groundtruth.csv": "tkdname,age,sex,mmse,dx\ntaukdial-001-1.wav,72,F,29,NC\ntaukdial-001-2.wav,72,F,29,NC\n",
    "test/meta_test.csv": "tkdname;age;sex\ntaukdial-004-1.wav;80;M\n",
    "testgroundtruth.csv": "tkdname;mmse;dx\ntaukdial-004-1.wav;24;MCI\n",
}
PITT = {
    **{f"Control/cookie/{name}.mp3": None for name in ("002-0", "002-1", "172-0")},
    **{f"Dementia/{name}.mp3": None for name in ("cookie/001-0", "cookie/172-1", "fluency/001-0")},
    "Dementia/cookie/001-0.cha": TRANSCRIPT,
}


@pytest.mark.parametrize(
    ("files", "expected", "family"),
    [
        (ADRESSO, ["adrsdt1 AD test", "adrso001 AD train", "adrso002 control train"], "Pitt"),
        (
            ADRESS_M,
            ["adrso001 AD train male 70", "madrs-smpl1 control validation female 71", "madrs002 control test male 72"],
            "Pitt",
        ),
        (TAUKADIAL, [*["taukdial-001 control train female 72"] * 2, "taukdial-004 MCI test male 80"], ""),
        (PITT, ["001 AD  female 71", "002 control", "002 control"], "Pitt"),
    ],
    ids=["ADReSSo", "ADReSS-M", "TAUKADIAL", "Pitt"],
)
def test_corpus_is_read_under_any_name(tmp_path, files, expected, family):
    build(tmp_path / "renamed", files)
    assert rows(tmp_path, "subject label split sex age") == expected
    assert listing(tmp_path).family == family


def test_two_corpora_in_one_folder_are_refused(tmp_path):
    build(adress(tmp_path) / "Pitt", PITT)
    with pytest.raises(UserError, match="ADReSS 2020 and Pitt"):
        listing(tmp_path)


@pytest.mark.parametrize("make", [adress, lambda root: build(root, ADRESSO)], ids=["transcript", "segmentation"])
def test_interviewer_is_neither_speech_nor_a_pause(tmp_path, make):
    settings = DataSettings(task="speech", data=str(make(tmp_path)))
    cohort = load_cohort(load_task(settings), settings)
    marked = cohort.files["detail"].ne("").to_numpy()
    segments = cohort.examples.groupby("file").size()
    assert (set(segments[marked]), set(segments[~marked])) == ({1}, {2})
    np.testing.assert_allclose(np.exp(cohort.traits["duration"][marked]) / 16000, 1.4, atol=1e-3)


def test_official_test_set_is_used_and_a_relative_is_not_external(tmp_path):
    data, run = adress(tmp_path / "adress", 3), tmp_path / "run"
    train(run_settings("speech", data=str(data), clients=2, rounds=1, task_options={"augment": False}), run)
    assert [line.split(",")[1] for line in (run / "predictions.csv").read_text().split()[1:]] == ["S160", "S161"]
    assert len(ServedModel(run).predict([data / "train/Full_wave_enhanced_audio/cc/S001.wav"])[0]) == 1
    relative = build(tmp_path / "adresso", ADRESSO)
    with pytest.raises(UserError, match="different corpora drawn from Pitt"):
        evaluate(run, relative)
    assert "NOT AN EXTERNAL TEST" in " ".join(result_caveats(evaluate(run, relative, split="example")))


def test_pitt_diagnosis_comes_from_the_transcript(tmp_path):
    files = {f"Dementia/cookie/00{number}-0.mp3": None for number in (1, 2, 3)}
    for number, group in ((1, "MCI"), (2, "Vascular")):
        files[f"Dementia/cookie/00{number}-0.cha"] = TRANSCRIPT.replace("ProbableAD", group)
    assert rows(build(tmp_path, files), "subject label") == ["001 MCI", "002 Vascular", "003 dementia"]
    assert "by their folder alone" in " ".join(listing(tmp_path).notes)


def test_corpus_table_takes_the_users_columns(tmp_path):
    build(tmp_path, ADRESSO | {"task1.csv": "Name,Result\nadrsdt1,Control\n"})
    task = load_task(DataSettings(task="speech", columns="subject:name,label:result"))
    assert list_files(task, str(tmp_path)).files.set_index("subject")["label"]["adrsdt1"] == "control"


def test_only_what_the_interviewer_alone_says_is_cut_and_reported(tmp_path):
    overlapping = TRANSCRIPT.replace("300_800", "300_1200").replace("*INV:\tokay .", "*PAR:\toh . \x151500_1600\x15")
    texts = {"S001": overlapping, "S002": re.sub("\x15.*?\x15", "", TRANSCRIPT)}
    build(tmp_path, {f"Transcription/CC/{name}.cha": text for name, text in texts.items()})
    details = [marked_spans(tmp_path / f"full_wave_enhanced_audio/cc/S00{number}.wav") for number in (1, 2, 3)]
    assert details == ["[[1200, 1300], [1300, 1500], [1600, 1900]]", "[]", ""]
    assert "left out, in 1 of 3" in describe_cuts(details)[0]
    assert "left out" not in " ".join(describe_cuts(details[1:]))


@pytest.mark.parametrize(
    "replacements",
    [{"PAR": "PAR1", "INV": "PAR0"}, {"PAR": "SUB", "Participant,": "Ann Subject,"}, {"PAR": "X", "INV": "PAR"}],
)
def test_chat_roles_come_from_the_participants_header(tmp_path, replacements):
    text = TRANSCRIPT
    for old, new in replacements.items():
        text = text.replace(old, new)
    build(tmp_path, {"a.cha": text})
    assert marked_spans(tmp_path / "a.wav") == "[[1100, 1300], [1300, 1900]]"


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"audio/a.cha": TRANSCRIPT.replace("Investigator", "Participant")}, "INV Participant, PAR Participant"),
        ({"audio/a.cha": TRANSCRIPT.replace("*INV:\tokay", "*PRA:\tokay")}, "role of PRA"),
        ({"audio/a.cha": TRANSCRIPT.replace("1100_1300", "1300_1100")}, "1300_1100 ends before"),
        ({"segmentation/a.csv": SEGMENTATION.replace("PAR", "PAR1")}, "line 2: the speaker 'PAR1'"),
        ({"segmentation/a.csv": SEGMENTATION.replace("300,800", "0.3,0.8")}, "line 2: .* whole milliseconds"),
        ({"audio/a.cha": TRANSCRIPT, "segmentation/a.csv": SEGMENTATION.replace("1100", "900")}, "different"),
    ],
)
def test_ambiguous_markup_is_refused(tmp_path, files, message):
    with pytest.raises(UserError, match=message):
        marked_spans(build(tmp_path, files) / "audio/a.wav")


def test_markup_of_a_longer_recording_is_refused():
    with pytest.raises(UserError, match=r"turn at 9\.0 s, but the recording ends at 2\.0 s"):
        without_spans(np.zeros(32_000), "[[500, 900], [9000, 9500]]")


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (TAUKADIAL | {"testgroundtruth.csv": "tkdname;dx\ntaukdial-004-1.wav;1\n"}, "1 is not a known diagnosis"),
        (TAUKADIAL | {"testgroundtruth.csv": "tkdname;dx\ntaukdial-001-1.wav;NC\n"}, "both list"),
        (ADRESSO | {"task1.csv": "ID,Dx\nadrsdt1,Control\nadrso001,Control\n"}, "a table labels it control"),
        ({"cc/S001.wav": None, "meta_data.txt": "ID;Label\nS001;1\n"}, "a table labels S001 AD"),
    ],
)
def test_unknown_and_conflicting_corpus_labels_are_refused(tmp_path, files, message):
    with pytest.raises(UserError, match=message):
        listing(build(tmp_path, files))


def test_chunks_are_not_replaced_by_whole_recordings(tmp_path):
    with pytest.raises(UserError, match="--adress_audio=chunks"):
        listing(adress(tmp_path) / "train/Full_wave_enhanced_audio", adress_audio="chunks")


def test_adresso_is_read_whatever_its_directories_are_called(tmp_path):
    root = build(tmp_path / "progression", {name.replace("/ad/", "/AD/"): text for name, text in ADRESSO.items()})
    assert rows(root) == ["adrsdt1 AD test", "adrso001 AD train", "adrso002 control train"]
