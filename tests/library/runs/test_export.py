import base64
import contextlib
import dataclasses
import json
import shutil

import numpy as np
import pandas as pd
import pytest
import soundfile
import tensorflow as tf
from commands import blocks
from tensorflow.core.protobuf import saved_model_pb2
from tensorflow_serving.apis import predict_pb2, prediction_log_pb2

from tff_ad.errors import UserError
from tff_ad.reports.pages import report
from tff_ad.runs.export import export
from tff_ad.runs.served import ServedModel
from tff_ad.runs.train import train
from tff_ad.storage.history import History
from tff_ad.storage.run_folder import RunFolder
from tff_ad.task import run_settings


@pytest.fixture(scope="module")
def run(phantoms, tmp_path_factory):
    folder = tmp_path_factory.mktemp("export")
    data = shutil.copytree(phantoms, folder / "data")
    manifest = pd.read_csv(data / "manifest.csv")
    manifest.loc[0, "path"] = "Mrs Smith.png"
    manifest.assign(site=manifest["sex"] + "<b>").to_csv(data / "manifest.csv", index=False)
    train(run_settings("mri", "small", data=str(data), rounds=2, skip_unusable=True), folder / "run")
    return folder / "run"


def test_card_gives_the_figures_and_names_nobody(run, tmp_path):
    summary = export(run, tmp_path / "model")
    card = (tmp_path / "model/MODEL_CARD.md").read_text()
    expected = ("not for clinical use", "SYNTHETIC", "Whole subjects", "Confound check", "not differentially private")
    assert all(words in card for words in (*expected, f"{summary['test']['subject']['auc']:.3f}", r"\<b\>"))
    assert "Smith" in json.dumps(summary)
    written = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert [
        n for n in ("Smith", str(run.parent), *pd.read_csv(run / "split.csv")["subject"]) if n.encode() in written
    ] == []


def test_private_models_card_is_the_same_whatever_the_data_showed(tmp_path):
    summary = train(run_settings("mri", "small", rounds=1, dp_epsilon=3), tmp_path / "run")
    export(tmp_path / "run", tmp_path / "whole")
    data = {name: summary["data"][name] for name in ("synthetic", "subject_origin")}
    bare = {name: summary[name] for name in ("format_version", "rounds", "privacy", "versions", "weights_sha256")}
    bare["data"] = data | {"classes": list(summary["data"]["classes"])}
    (tmp_path / "run/summary.json").write_text(json.dumps(bare))
    export(tmp_path / "run", tmp_path / "bare")
    card = (tmp_path / "whole/MODEL_CARD.md").read_text()
    assert card == (tmp_path / "bare/MODEL_CARD.md").read_text()
    assert "at epsilon 3 and delta 1e-05" in card
    assert "one subject more" in card


def test_export_describes_the_model_that_it_holds_and_is_checked_to_load(run, tmp_path, monkeypatch):
    copy = shutil.copytree(run, tmp_path / "run")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(History, "append", lambda *_: 1 / 0)
        train(dataclasses.replace(RunFolder(copy).settings(), rounds=5000), copy)
    export(copy, tmp_path / "model")
    assert "for 2 round(s)" in (tmp_path / "model/MODEL_CARD.md").read_text()
    assert "--rounds=2 " in report(copy).read_text()
    weights = next(copy.glob("saved_model/variables/*.data-*"))
    weights.write_bytes(bytes(8) + weights.read_bytes()[8:][::-1])
    with pytest.raises(UserError, match="damaged"):
        export(copy, tmp_path / "broken")


def test_versions_stand_side_by_side_and_none_is_overwritten(run, phantoms, tmp_path):
    for version in (9, 10, 10):
        export(run, tmp_path / "served", version)
    (tmp_path / "served/9/saved_model.pb").write_bytes(b"another model")
    with pytest.raises(UserError, match="not empty"):
        export(run, tmp_path / "served", 9)
    with pytest.raises(UserError, match="not a folder of versions"):
        export(run, tmp_path / "served/10", 1)
    image = [next(phantoms.glob("*/*"))]
    np.testing.assert_array_equal(ServedModel(tmp_path / "served").predict(image), ServedModel(run).predict(image))


@pytest.mark.parametrize("task", ["mri", "speech"])
def test_served_model_has_stock_ops_and_answers_its_warm_up_and_the_documented_requests(task, run, tmp_path):
    if task == "speech":
        train(run_settings("speech", "paper", rounds=1, clients_per_round=1, augment=False), run := tmp_path / "run")
    export(run, tmp_path / "served", 1)
    model = tmp_path / "served/1"
    (graph,) = saved_model_pb2.SavedModel.FromString((model / "saved_model.pb").read_bytes()).meta_graphs
    ops = {node.op for function in graph.graph_def.library.function for node in function.node_def}
    assert {"DecodeImage", "BlockLSTM"} & ops
    assert ops <= set(dir(tf.raw_ops)) - {"PyFunc", "PyFuncStateless", "EagerPyFunc"}

    (record,) = tf.data.TFRecordDataset(str(model / "assets.extra/tf_serving_warmup_requests"))
    warm_up = prediction_log_pb2.PredictionLog.FromString(record.numpy()).predict_log.request
    for request in (warm_up, *documented_requests(task, tf.make_ndarray(*warm_up.inputs.values()), tmp_path)):
        name = request.model_spec.signature_name
        assert {key: (t.dtype, len(t.tensor_shape.dim)) for key, t in request.inputs.items()} == {
            key: (t.dtype, len(t.tensor_shape.dim)) for key, t in graph.signature_def[name].inputs.items()
        }
        loaded = tf.saved_model.load(str(model))
        answer = loaded.signatures[name](**{key: tf.constant(tf.make_ndarray(t)) for key, t in request.inputs.items()})
        assert answer["probabilities"].shape == (1, len(answer["classes"]))


def documented_requests(task, raw, folder):
    """The requests that docs/serving.md builds from a file: the gRPC one, and the REST one as the server reads it."""
    if task == "mri":
        (folder / "slice.png").write_bytes(raw[0])
    else:
        soundfile.write(folder / "speech.wav", raw, 16_000)
    names = {}
    with contextlib.chdir(folder):
        exec(blocks("docs/serving.md", "python")[1 + (task == "speech")], names)
    rest = predict_pb2.PredictRequest(model_spec={"signature_name": "serving_default"})
    body = json.loads(names["body"], object_hook=lambda o: base64.b64decode(o["b64"]) if "b64" in o else o)
    for key, values in body["inputs"].items():
        rest.inputs[key].CopyFrom(tf.make_tensor_proto(values))
    return predict_pb2.PredictRequest.FromString(names["request"].SerializeToString()), rest


def test_export_renews_its_own_card_but_not_an_edited_one(run, tmp_path):
    export(run, tmp_path / "model")
    card_path = tmp_path / "model/MODEL_CARD.md"
    original = card_path.read_text()
    card_path.write_text(original + "Approved by the ethics board.\n")
    with pytest.raises(UserError, match="has been edited"):
        export(run, tmp_path / "model")
    assert "ethics board" in card_path.read_text()
    card_path.unlink()
    export(run, tmp_path / "model")
    assert card_path.read_text() == original


def test_users_files_in_a_run_survive_train_and_are_not_exported(run, tmp_path):
    copy = shutil.copytree(run, tmp_path / "run")
    directories = ("saved_model", "saved_model/assets.extra", "plots", "events", "checkpoints")
    notes = [copy / directory / "notes.txt" for directory in directories]
    for path in notes:
        path.write_text("Mrs Smith")
    train(RunFolder(copy).settings(), copy)
    assert [path for path in notes if not path.is_file()] == []
    export(copy, tmp_path / "model")
    assert list((tmp_path / "model").rglob("notes.txt")) == []
