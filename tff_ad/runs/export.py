"""`export`: a run's model and its card, apart from the files that name patients."""

import filecmp
import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tensorflow as tf
from tensorboard.summary.writer.record_writer import RecordWriter
from tensorflow_serving.apis import predict_pb2, prediction_log_pb2

from tff_ad.errors import UserError
from tff_ad.reports.card import CARD, model_card
from tff_ad.runs.served import SIGNATURE, ServedModel
from tff_ad.settings import ExportSettings
from tff_ad.storage.files import find_files, replacing, require_vacant, write_json
from tff_ad.storage.migrations import without_exact_count
from tff_ad.storage.run_folder import DESCRIPTION, MODEL_FILE_PATTERNS, RunFolder, read_summary, read_versioned
from tff_ad.task import Task

_CHECKSUM_PREFIX = b"\n<!-- sha256: "


def export(run: Path | str, out: Path | str, version: int | None = None) -> dict[str, Any]:
    """Copies a finished `run`'s model to `out`, under a `version` for TensorFlow Serving. Returns the run's summary.

    An export of the same model that is already there only has its card renewed, unless that has been edited.
    """
    folder, versioned = RunFolder(run), ExportSettings(version=version).version is not None
    folder.require_finished()
    summary, target = read_summary(folder.path), Path(out, str(version) if versioned else "")
    if versioned and (Path(out).is_file() or Path(out, "saved_model.pb").exists()):
        raise UserError(f"--out={out} exists and is not a folder of versions. Choose another.")
    model, description = ServedModel(folder.path), read_versioned(folder.saved_model / DESCRIPTION)
    if description.get("weights_sha256", summary["weights_sha256"]) != summary["weights_sha256"]:
        raise UserError(f"{folder.saved_model} is not the model of {folder.summary}. Repeat the run's train command.")

    def describe(copy: Path) -> None:
        description["privacy"] = without_exact_count(description["privacy"])
        write_json(copy / DESCRIPTION, description, private=False)
        with replacing(copy / CARD) as partial:
            partial.write_bytes(_append_checksum(model_card(summary, folder.settings())))

    # Any other file in the run's saved_model/ is the user's, and may name a patient.
    model_files = [
        str(path.relative_to(folder.saved_model)) for path in find_files(folder.saved_model, MODEL_FILE_PATTERNS)
    ]
    if _holds_copy(target, folder.saved_model, model_files):
        _require_unedited(target / CARD)
        describe(target)
        return summary
    with replacing(require_vacant(target)) as partial:
        # copytree would bury a full disk's error in a list of every file.
        for name in model_files:
            (partial / name).parent.mkdir(parents=True, exist_ok=True)
            (partial / name).write_bytes((folder.saved_model / name).read_bytes())
        describe(partial)
        if versioned:
            write_warm_up(partial, model.task)
    return summary


def _holds_copy(target: Path, model: Path, model_files: Sequence[str]) -> bool:
    names = [name for name in model_files if name != DESCRIPTION]
    return (target / DESCRIPTION).is_file() and filecmp.cmpfiles(model, target, names, shallow=False)[0] == names


def _append_checksum(card: bytes) -> bytes:
    return card + _CHECKSUM_PREFIX + hashlib.sha256(card).hexdigest().encode() + b" -->\n"


def _require_unedited(card_path: Path) -> None:
    """Raises `UserError` if renewing the card at `card_path` could overwrite the user's own text."""
    if not card_path.exists():
        return
    content = card_path.read_bytes()
    if content != _append_checksum(content.rpartition(_CHECKSUM_PREFIX)[0]):
        raise UserError(
            f"{card_path} has been edited, or is from an earlier release. Move it away to have it written again, "
            "or choose another --out."
        )


WARM_UP = "assets.extra/tf_serving_warmup_requests"


def write_warm_up(model: Path, task: Task) -> None:
    """TensorFlow Serving runs this request before it takes traffic, so that the first real one is not slow."""
    if not (inputs := task.made_up_request()):
        return
    request = predict_pb2.PredictRequest(
        model_spec={"signature_name": SIGNATURE}, inputs={name: tf.make_tensor_proto(v) for name, v in inputs.items()}
    )
    # Opened by Python, because TensorFlow's file API rejects a path that is not valid UTF-8.
    with (model / WARM_UP).open("wb") as stream:
        RecordWriter(stream).write(
            prediction_log_pb2.PredictionLog(predict_log={"request": request}).SerializeToString()
        )
