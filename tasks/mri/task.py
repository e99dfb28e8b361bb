"""The MRI task, as the library sees it."""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from tff_ad.cohorts.listing import Listing
from tff_ad.errors import UserError
from tff_ad.task import Inference, Prepared, Summed, Task

from . import preprocessing, scans
from .attention import attention_maps
from .familiarity import Familiarity
from .formats import SUFFIXES, header_digest, is_dicom, is_volume
from .images import NOT_AN_IMAGE
from .layouts import read_layout
from .models import default_model, paper_model, small_model
from .subjects import infer_brains, link_slices, recognise_slices
from .synthetic import write_phantoms

_FIT, _UNCHECKED = "template fit", "unchecked_probabilities"


class MriTask(Task):
    suffixes = SUFFIXES
    numbered_classes = ("Mild_Demented", "Moderate_Demented", "Non_Demented", "Very_Mild_Demented")
    # The train and test files of Falah/Alzheimer_MRI on the Hugging Face hub.
    numbered_classes_digests = (
        "b3b247af61f36fb8499f9243fed844dbc4f90a72395e276ac966bda1fb1ce071",
        "35439152496cb6f6b76df442fde831177a4aa78a82295ff977ad5974952ece81",
    )
    served_together = 32
    screening_features = ("outline", "plane")
    # Atrophy makes a brain less like the template.
    possible_symptoms = (_FIT,)

    def preparation_options(self) -> tuple[object, ...]:
        return (
            self.options.intensity,
            self.options.side,
            self.options.register,
            self.options.plane,
            self.options.t1_series,
        )

    def idle_options(self, own_model: bool, corpus: str, traits: Collection[str]) -> dict[str, str]:
        idle = {} if _FIT in traits else {"plane": "volumes, not slices"}
        if own_model:
            return idle | dict.fromkeys(
                ("jitter", "group_norm", "ordinal"), "one of the task's models, not --keras_model"
            )
        idle |= {} if self.model == "default" else {"group_norm": "--model=default"}
        if self.model == "small" and self.options.intensity == "tissue":
            idle |= dict.fromkeys(("side", "jitter"), "a model that sees more than each tissue's share")
        return idle

    def synthesize(self, cohort: str, folder: Path) -> None:
        write_phantoms(folder)

    def read_corpus(self, root: Path) -> Listing | None:
        return read_layout(root, self.columns, self.options.t1_series)

    def is_part(self, path: Path) -> bool:
        return is_dicom(path)

    def detail(self, path: Path) -> str:
        return header_digest(path)

    def load(self, path: Path, detail: str = "") -> scans.Scan:
        return scans.read_scan(path, self.options)

    def prepare(self, raw: scans.Scan) -> Prepared:
        prepare = _prepare_function(self.options.intensity, self.options.side)
        done = {encoded: _call(prepare, tf.constant(encoded)) for encoded in {*raw.images, raw.portrait}}
        features = {name: np.stack([done[own][0][name].numpy() for own in raw.images]) for name in ("image", "outline")}
        if not features["outline"].any():
            raise UserError("the image is blank")
        traits = {name: trait.numpy() for name, trait in done[raw.portrait][1].items()}
        traits |= {_FIT: np.array(raw.fit), "voxel size": np.array(raw.voxel_size)}
        return Prepared(features | {"plane": np.array(raw.planes, np.int32)}, traits)

    def write_quality_control(self, folder: Path, files: Mapping[str, Path], workers: int | None) -> None:
        if self.options.register and (volumes := {n: p for n, p in files.items() if p.exists() and is_volume(p)}):
            from .contact_sheet import write_contact_sheet

            write_contact_sheet(folder, volumes, self.options, workers)

    def attention_maps(
        self, classify: Callable[[Any], tf.Tensor], features: Mapping[str, Any], subjects: Sequence[np.ndarray]
    ) -> dict[str, dict[str, Any]]:
        return attention_maps(classify, features, subjects)

    def needs_ordered_classes(self) -> str:
        return "--ordinal" if self.options.ordinal else ""

    def stated_identity(self, path: Path) -> str:
        return scans.patient_hash(path)

    def infer_subjects(self, signatures: np.ndarray, targets: np.ndarray) -> Inference:
        return infer_brains(signatures, targets)

    def link(self, signatures: np.ndarray) -> np.ndarray | None:
        return link_slices(signatures)

    def recognise(self, known: np.ndarray, signatures: np.ndarray) -> np.ndarray:
        return recognise_slices(known, signatures)

    def build_model(self, classes: int) -> tf.keras.Model:
        return {"default": default_model, "paper": paper_model, "small": small_model}[self.model](classes, self.options)

    def serving_function(
        self, classify: Callable[[Any], tf.Tensor], summed: Summed | None
    ) -> tuple[Callable[..., Any], tf.TensorSpec]:
        known = Familiarity(summed) if summed else None
        intensity, side = self.options.intensity, self.options.side

        def preprocess(encoded: tf.Tensor) -> dict[str, tf.Tensor]:
            image = preprocessing.decode_within_limit(encoded)
            features = preprocessing.features(image, intensity, side)
            if known:
                return features
            # Only here, since loading the template takes seconds.
            from .plausibility import is_plausible_slice

            return features | {"plausible": is_plausible_slice(image)}

        def respond(images: tf.Tensor) -> dict[str, tf.Tensor]:
            dtypes = {"image": tf.float32, "outline": tf.float32} | ({} if known else {"plausible": tf.bool})
            features = tf.map_fn(preprocess, images, fn_output_signature=dtypes)
            if known:
                familiar, features = known.checked(features)
            else:
                familiar = features.pop("plausible")
            unchecked = classify(features)
            checked = tf.where(familiar[:, None], unchecked, np.nan)
            return {"familiar": familiar, "probabilities": checked, _UNCHECKED: unchecked}

        return respond, tf.TensorSpec([None], tf.string, "images")

    def made_up_request(self) -> dict[str, Any]:
        square = np.pad(np.full((80, 80), 200, np.uint8), 24)[:, :, None]
        return {"images": [tf.io.encode_png(square).numpy()]}

    def serve_together(self, signature: Any, raws: Sequence[scans.Scan]) -> list[np.ndarray | None]:
        try:
            answer = signature(tf.constant([image for raw in raws for image in raw.images]))
        except tf.errors.InvalidArgumentError:
            return [None] * len(raws)
        ends = np.cumsum([len(raw.images) for raw in raws])[:-1]
        familiar, probabilities = (np.split(answer[name].numpy(), ends) for name in ("familiar", "probabilities"))
        return [rows if own.all() else None for own, rows in zip(familiar, probabilities, strict=True)]

    def serve(self, signature: Callable[..., Any], raw: scans.Scan) -> np.ndarray:
        answer = _call(signature, tf.constant(raw.images))
        familiar = answer["familiar"].numpy()
        if familiar.all():
            return answer["probabilities"].numpy()
        # A volume is judged whole. Leaving out its odd slices would leave out those with the widest ventricles.
        if raw.is_volume and familiar.mean() >= 0.5 and _UNCHECKED in answer:
            return answer[_UNCHECKED].numpy()
        from .causes import likely_cause

        raise UserError(f"unlike the images trained on: {likely_cause(raw, familiar)}")


@functools.cache
def _prepare_function(intensity: str, side: int) -> Callable[[tf.Tensor], Any]:
    def prepare(encoded: tf.Tensor) -> Any:
        image = preprocessing.decode(encoded)
        traits = {
            "signature": preprocessing.signature(image),
            "background": preprocessing.background(image),
            "image size": tf.shape(image)[:2],
        }
        return preprocessing.features(image, intensity, side), traits

    return tf.function(prepare, autograph=False).get_concrete_function(tf.TensorSpec([], tf.string))


def _call(function: Callable[..., Any], encoded: tf.Tensor) -> Any:
    try:
        return function(encoded)
    except tf.errors.InvalidArgumentError:
        raise UserError(NOT_AN_IMAGE) from None
