"""The speech task, as the library sees it."""

import dataclasses
import functools
import threading
import zlib
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tff_ad.cohorts.listing import Listing
from tff_ad.errors import UserError
from tff_ad.execution.graphs import ALIGNMENT
from tff_ad.task import Inference, Prepared, Pretrained, Summed, Task

from . import features, interviewer, screening
from .acoustics import Acoustics, measure_acoustics
from .audio import RATE, SUFFIXES, Recording, ends_early, read_recording
from .corpora import read_corpus
from .detection import CHUNK_FRAMES
from .encoder import Encoder
from .fingerprint import compute_fingerprint, link_recordings, recognise_recordings
from .models import default_model, paper_model, whisper_model
from .pretrained import Checkpoint, find_checkpoint
from .segmentation import Segments, segment
from .sound import HOP, Sound

_SERVED_AT_ONCE, _AUGMENTED_AT_ONCE = 64, 256
# Follows the interviewer's spans in a file's detail.
_ENDS_EARLY = " ends early"
_STORED_MODEL_ADVICE = "This model has no training range; repeat its train command to record one"


class _Analysis(NamedTuple):
    """A recording's `segments` and `acoustics`. If it holds no voice, `cause` says why, and is otherwise empty."""

    segments: Segments
    acoustics: Acoustics
    cause: tf.Tensor


class SpeechTask(Task):
    suffixes = SUFFIXES
    synthetic_cohorts = ("demo", "adress", "unequal")
    possible_symptoms = ("duration",)
    screening_features = screening.SCREENING_FEATURES

    def __init__(self, name: str, model: str, options: Any) -> None:
        super().__init__(name, model, options)
        self.augments = options.augment and model != "whisper"
        self._pause_chunks = round(options.pause_seconds * RATE / HOP / CHUNK_FRAMES)
        self._tracing = threading.Lock()

    def preparation_options(self) -> object:
        encoder = ""
        if self._embeds:
            encoder = f"{self._checkpoint.sha256} {self._checkpoint.heads} {self._checkpoint.mel_bins}"
        layer = self._layer if self._embeds else None
        min_bandwidth, min_snr = self._get_minimums(has_training_range=not self.is_private)
        return dataclasses.replace(
            self.options,
            augment=True,
            encoder=encoder,
            encoder_layer=layer,
            min_bandwidth=min_bandwidth,
            min_snr=min_snr,
        )

    def pretrained(self) -> Pretrained | None:
        return Pretrained("encoder", self._checkpoint.name, self._checkpoint.sha256) if self._embeds else None

    def idle_options(self, own_model: bool, corpus: str, traits: Collection[str]) -> dict[str, str]:
        idle = {} if self.augments else {"noise_snr": "--augment"}
        if self.model == "whisper":
            idle["augment"] = "a model without an encoder"
        else:
            idle |= dict.fromkeys(("encoder", "encoder_layer"), "--model=whisper")
        # The synthetic cohort of ADReSS's shape stands in for the paper's subset.
        if corpus not in ("ADReSS 2020", "synthetic"):
            idle["adress_subset"] = "ADReSS 2020, as downloaded"
        return idle | ({} if corpus == "ADReSS 2020" else {"adress_audio": "ADReSS 2020, as downloaded"})

    def synthesize(self, cohort: str, folder: Path) -> None:
        from .synthetic import write_recordings

        write_recordings(cohort, folder)

    def read_corpus(self, root: Path) -> Listing | None:
        return read_corpus(root, self.options, self.columns)

    def detail(self, path: Path) -> str:
        return interviewer.marked_spans(path) + _ENDS_EARLY * ends_early(path)

    def describe_details(self, details: Sequence[str]) -> list[str]:
        notes = interviewer.describe_cuts([detail.removesuffix(_ENDS_EARLY) for detail in details])
        if early := sum(detail.endswith(_ENDS_EARLY) for detail in details):
            notes.append(f"WAV files that end up to 0.2 s before their header says: {early}.")
        return notes

    def load(self, path: Path, detail: str = "") -> Recording:
        recording, spans = read_recording(path), detail.removesuffix(_ENDS_EARLY)
        return recording._replace(waveform=interviewer.without_spans(recording.waveform, spans))

    def prepare(self, raw: Recording) -> Prepared:
        analysis, room = self._analyse_recording(raw)
        # A private model is not trained on recordings that it would refuse.
        minimums = self._get_minimums(has_training_range=not self.is_private)
        if any(minimums) and not self.serves_only:
            _validate_range(screening.find_range_cause(analysis.acoustics, screening.create_fixed_limits(*minimums)))
        traits = room | {"duration": np.log(len(raw.waveform)), "sample rate": raw.original_rate}
        arrays = {name: np.array(value, np.float32) for name, value in traits.items()}
        screening_features = screening.create_screening_features(analysis.acoustics, len(analysis.segments.starts))
        return Prepared(
            self._inputs(analysis.segments) | screening_features,
            arrays | {"signature": compute_fingerprint(raw.waveform)},
        )

    def augment(self, raw: Recording) -> dict[str, np.ndarray]:
        found = self._analyse_recording(raw)[0].segments
        generator = np.random.default_rng(zlib.crc32(raw.waveform.data))
        firsts = range(0, len(found.starts), _AUGMENTED_AT_ONCE)
        blocks = [self._copies(found, slice(first, first + _AUGMENTED_AT_ONCE), generator) for first in firsts]
        return {name: np.concatenate([block[name] for block in blocks]) for name in blocks[0]}

    def link(self, signatures: np.ndarray) -> np.ndarray:
        return link_recordings(signatures)

    def infer_subjects(self, signatures: np.ndarray, targets: np.ndarray) -> Inference:
        # A fingerprint matches copies of one recording, not two recordings of one speaker.
        return Inference()

    def recognise(self, known: np.ndarray, signatures: np.ndarray) -> np.ndarray:
        return recognise_recordings(known, signatures)

    def build_model(self, classes: int) -> tf.keras.Model:
        if self.model == "whisper":
            return whisper_model(classes, self._checkpoint.width)
        return paper_model(classes, self._pause_chunks) if self.model == "paper" else default_model(classes)

    def serving_function(
        self, classify: Callable[[Any], tf.Tensor], summed: Summed | None
    ) -> tuple[Callable[..., Any], tf.TensorSpec]:
        model_inputs = self._model_inputs
        limits = screening.compute_training_limits(summed) if summed else []
        limits += screening.create_fixed_limits(*self._get_minimums(has_training_range=bool(limits)))

        def respond(waveform: tf.Tensor) -> dict[str, tf.Tensor]:
            analysis = self._analyse_waveform(tf.debugging.check_numerics(waveform, "waveform"))
            inputs = model_inputs(analysis.segments)
            count = tf.size(analysis.segments.starts)

            def extend(done: tf.Tensor) -> list[tf.Tensor]:
                start = tf.shape(done)[0]
                batch = {name: rows[start : start + _SERVED_AT_ONCE] for name, rows in inputs.items()}
                return [tf.concat([done, classify(batch)], 0)]

            classes = tf.function(classify, autograph=False).get_concrete_function(inputs).output_shapes[1]
            (rows,) = tf.while_loop(
                lambda done: tf.shape(done)[0] < count,
                extend,
                [tf.zeros([0, classes])],
                [tf.TensorShape([None, classes])],
            )
            has_speech = analysis.cause == ""
            cause = tf.where(has_speech, screening.find_range_cause(analysis.acoustics, limits), analysis.cause)
            accepted_count = tf.where(cause == "", count, 0)
            return {
                "has_speech": has_speech,
                "familiar": cause == "",
                "cause": cause,
                "probabilities": tf.reduce_mean(rows, 0, keepdims=True)[:accepted_count],
                "segment_probabilities": rows[:accepted_count],
                "bandwidth_range": tf.constant(screening.get_accepted_range(limits, "bandwidth")),
                "snr_range": tf.constant(screening.get_accepted_range(limits, "snr")),
            }

        return respond, tf.TensorSpec([None], tf.float32, "waveform")

    def made_up_request(self) -> dict[str, Any]:
        from .synthetic import synthesize_recording

        return {"waveform": synthesize_recording(seconds=3)}

    def serve(self, signature: Callable[..., Any], raw: Recording) -> np.ndarray:
        answer = signature(_as_tensor(raw.waveform))
        if not answer["has_speech"]:
            raise _no_speech(answer.get("cause"))
        if "familiar" in answer:
            _validate_range(answer["cause"])
        else:
            self._screen_for_stored_model(raw)
        return answer["segment_probabilities"].numpy()

    @property
    def _embeds(self) -> bool:
        return self.model == "whisper" and not self.serves_only

    @functools.cached_property
    def _checkpoint(self) -> Checkpoint:
        return find_checkpoint(self.options.encoder)

    @property
    def _layer(self) -> int:
        wanted, layers = self.options.encoder_layer, self._checkpoint.layers
        if (wanted or 0) > layers:
            raise UserError(f"--encoder_layer={wanted}: {self._checkpoint.name} has {layers} layers.")
        return layers if wanted is None else wanted

    @functools.cached_property
    def _model_inputs(self) -> Callable[[Segments], dict[str, tf.Tensor]]:
        if not self._embeds:
            return features.model_inputs
        encoder, frames = Encoder(self._checkpoint, self._layer), self._pause_chunks * CHUNK_FRAMES
        return lambda segments: features.model_inputs(segments) | {"embedding": encoder.embeddings(segments, frames)}

    def _get_minimums(self, has_training_range: bool) -> tuple[float, float]:
        """`--min_bandwidth` and `--min_snr`. They default to 0 for a model that `has_training_range`."""
        min_bandwidth = self.options.min_bandwidth
        if min_bandwidth is None:
            min_bandwidth = 0 if has_training_range else screening.DEFAULT_MIN_BANDWIDTH
        min_snr = self.options.min_snr
        if min_snr is None:
            min_snr = 0 if has_training_range else screening.DEFAULT_MIN_SNR
        return min_bandwidth, min_snr

    def _screen_for_stored_model(self, raw: Recording) -> None:
        """Applies the checks that the graph of a model before format 3 lacks."""
        analysis, _ = self._analyse_recording(raw)
        limits = screening.create_fixed_limits(*self._get_minimums(has_training_range=False), _STORED_MODEL_ADVICE)
        _validate_range(screening.find_range_cause(analysis.acoustics, limits))

    def _analyse_waveform(self, waveform: tf.Tensor) -> _Analysis:
        segments = segment(waveform, self._pause_chunks, self.options.detector)
        acoustics = measure_acoustics(segments)
        cause = tf.where(tf.size(segments.starts) > 0, screening.find_voiceless_cause(acoustics), segments.cause)
        return _Analysis(segments, acoustics, cause)

    def _analyse_recording(self, raw: Recording) -> tuple[_Analysis, dict[str, tf.Tensor]]:
        """Also returns the traits of the room. Raises `UserError` if `raw` holds no voice."""
        with self._tracing:
            find, _ = self._traced
        waveform = _as_tensor(raw.waveform)
        analysis, room = find(waveform)
        if analysis.cause.numpy():
            raise _no_speech(analysis.cause)
        return analysis._replace(segments=_with_samples(analysis.segments, waveform)), room

    def _inputs(self, segments: Segments) -> dict[str, np.ndarray]:
        return {name: rows.numpy() for name, rows in self._traced[1](segments).items()}

    def _copies(self, found: Segments, chosen: slice, generator: np.random.Generator) -> dict[str, np.ndarray]:
        # Importing librosa takes seconds, which a warm cache and serving can spare.
        from .augmentation import augmented

        starts, lengths, pauses = (part.numpy()[chosen] for part in (found.starts, found.lengths, found.pauses))
        spanned = found.sound.cut(starts[0], starts[-1] + lengths[-1] - starts[0]).numpy()
        originals = [spanned[a * HOP : (a + n) * HOP] for a, n in zip(starts - starts[0], lengths, strict=True)]
        copies = augmented(originals, self.options.noise_snr, generator)
        each = len(copies) // len(originals)
        lengths, samples = lengths.repeat(each), np.concatenate(copies)
        laid_out = found._replace(
            sound=Sound(*map(tf.constant, (samples, 0, len(samples), 0.0, 1.0))),
            starts=tf.constant(lengths.cumsum() - lengths, tf.int32),
            lengths=tf.constant(lengths),
            pauses=tf.constant(pauses.repeat(each, 0)),
        )
        return {name: rows.reshape(-1, each, *rows.shape[1:]) for name, rows in self._inputs(laid_out).items()}

    @functools.cached_property
    def _traced(self) -> tuple[Any, Any]:
        def found(waveform: tf.Tensor) -> Any:
            analysis = self._analyse_waveform(waveform)
            # Returning the samples would copy them.
            return analysis._replace(segments=_with_samples(analysis.segments, tf.zeros([0]))), features.room(waveform)

        find = tf.function(found, autograph=False).get_concrete_function(tf.TensorSpec([None]))
        specs = tf.nest.map_structure(lambda t: tf.TensorSpec(t.shape, t.dtype), find.structured_outputs[0].segments)
        inputs = tf.function(self._model_inputs, autograph=False)
        return find, inputs.get_concrete_function(_with_samples(specs, tf.TensorSpec([None])))


def _as_tensor(waveform: np.ndarray) -> tf.Tensor:
    """In the same memory if it can be, since `tf.constant` copies twice and two hours are 460 MB."""
    if waveform.size and waveform.flags.carray and not waveform.ctypes.data % ALIGNMENT:
        return tf.experimental.dlpack.from_dlpack(waveform.__dlpack__())
    return tf.constant(waveform)


def _with_samples(segments: Segments, samples: Any) -> Segments:
    return segments._replace(sound=segments.sound._replace(samples=samples))


def _validate_range(cause: tf.Tensor) -> None:
    if message := cause.numpy().decode():
        raise UserError(f"out of range: {message}")


def _no_speech(cause: tf.Tensor | None) -> UserError:
    """A model of format 1 gives no cause."""
    return UserError("no speech was found" + ("" if cause is None else f": {cause.numpy().decode()}"))
