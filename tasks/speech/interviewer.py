"""Finds the interviewer's turns in the transcript or segmentation file that goes with a recording."""

import functools
import json
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pylangacq

from tff_ad.cohorts.listing import missing
from tff_ad.errors import UserError
from tff_ad.storage.tables import read_table

from .audio import RATE

_TIME_MARK = re.compile(r"\x15[^\x15]*?(\d+)_(\d+)\x15")
# For each folder of recordings: the folder beside it that has the markup, and the markup's suffix.
_MARKUP_FOLDERS = {"full_wave_enhanced_audio": ("transcription", ".cha"), "audio": ("segmentation", ".csv")}
_PARTICIPANT_ROLES = ("Participant", "Subject", "Patient", "Target_Adult", "Target_Child")
# The roles of CHAT's conventional speaker codes, for a transcript that declares none.
_DEFAULT_ROLES = {"PAR": "Participant", "INV": "Investigator"}
_PARTICIPANT_CODES = ("PAR", "PARTICIPANT")
_OTHER_CODES = ("INV", "INVESTIGATOR", "INTERVIEWER", "OTH")
_MILLISECONDS = re.compile(r"(\d+)(?:[.,]0*)?")
MAX_TRANSCRIPT_BYTES = 10_000_000
# A last turn may be marked slightly after the recording's end.
_MAX_OVERRUN_MILLISECONDS = 1000
Span = tuple[int, int]


class Transcript(NamedTuple):
    """A CHAT file, and the speaker code of the person under study."""

    chat: pylangacq.CHAT
    participant_code: str


class _Turn(NamedTuple):
    is_participant: bool
    span: Span


def find_markup(recording: Path) -> list[Path]:
    """The transcripts and segmentation files that belong to `recording`."""
    recording = recording.absolute()
    candidates = [(recording.parent, ".cha")]
    for folder in recording.parents[:2]:
        if folder.name.lower() in _MARKUP_FOLDERS:
            name, suffix = _MARKUP_FOLDERS[folder.name.lower()]
            below = recording.parent.relative_to(folder).parts
            candidates.append((functools.reduce(_in_any_case, (name, *below), folder.parent), suffix))
    paths = (folder / (recording.stem + ending) for folder, suffix in candidates for ending in (suffix, suffix.upper()))
    # A broken link counts, so that a transcript which has not been fetched is named and not passed over.
    return list(filter(os.path.lexists, paths))


def _in_any_case(folder: Path, name: str) -> Path:
    if (folder / name).is_dir():
        return folder / name
    return next((entry for entry in sorted(folder.glob("*/")) if entry.name.lower() == name.lower()), folder / name)


def read_transcript(path: Path) -> Transcript:
    """Raises `UserError` unless exactly one speaker in the file at `path` has the role of a participant."""
    try:
        if path.stat().st_size > MAX_TRANSCRIPT_BYTES:
            raise UserError(f"{path} is larger than {MAX_TRANSCRIPT_BYTES:,} bytes, the limit for a transcript.")
        chat = pylangacq.CHAT.from_files([str(path)], strict=False, mor_tier=None, gra_tier=None)
    except UserError:
        raise
    except (ValueError, OSError) as error:
        raise UserError(f"{path} is not a readable CHAT transcript: {error}") from None
    roles = _DEFAULT_ROLES | {speaker.code: speaker.role for speaker in chat.participants() if speaker.role}
    codes = sorted({turn.participant for turn in chat.utterances() if turn.participant})
    if undeclared := [code for code in codes if code not in roles]:
        raise UserError(f"{path}: give the role of {', '.join(undeclared)} in its @Participants line.")
    participant_codes = [code for code in codes if roles[code].title() in _PARTICIPANT_ROLES]
    if len(participant_codes) != 1:
        speakers = ", ".join(f"{code} {roles[code]}" for code in codes) or "none"
        raise UserError(
            f"{path}: exactly one speaker must have the role Participant in its @Participants line. "
            f"Its speakers are: {speakers}."
        )
    return Transcript(chat, participant_codes[0])


def marked_spans(recording: Path) -> str:
    """When others speak and the participant does not, as JSON pairs of milliseconds; or "" if there is no markup."""
    spans_by_path = {path: json.dumps(_read_other_speakers_spans(path)) for path in find_markup(recording)}
    distinct_spans = set(spans_by_path.values())
    if len(distinct_spans) > 1:
        raise UserError(f"{' and '.join(map(str, spans_by_path))} mark different interviewer turns. Remove one.")
    return distinct_spans.pop() if distinct_spans else ""


def _read_other_speakers_spans(markup: Path) -> list[Span]:
    if not markup.is_file():
        raise UserError(f"{markup.name} is {missing(markup)}")
    turns = _segmentation_turns(markup) if markup.suffix.lower() == ".csv" else _transcript_turns(markup)
    participant_spans = sorted(turn.span for turn in turns if turn.is_participant)
    return [part for turn in turns if not turn.is_participant for part in _outside(turn.span, participant_spans)]


def describe_cuts(details: Sequence[str]) -> list[str]:
    """From each recording's `marked_spans`."""
    uncut, cut = details.count("[]"), sum(detail not in ("", "[]") for detail in details)
    notes = [f"The interviewer's speech is marked, and left out, in {cut} of {len(details)} recordings."] if cut else []
    if uncut:
        notes.append(f"Recordings whose transcript times no turn of an interviewer, and that stay whole: {uncut}.")
    return notes


def without_spans(waveform: np.ndarray, spans: str) -> np.ndarray:
    """Cuts the spans out, for muting them would make them pauses."""
    if not spans:
        return waveform
    kept = np.ones(len(waveform), bool)
    milliseconds = 1000 * len(waveform) // RATE
    for begin, end in json.loads(spans):
        if begin > milliseconds + _MAX_OVERRUN_MILLISECONDS:
            raise UserError(
                f"its transcript or segmentation file has a turn at {begin / 1000:.1f} s, but the recording ends at "
                f"{milliseconds / 1000:.1f} s. Correct the time marks, or use the recording that they refer to"
            )
        kept[begin * RATE // 1000 : end * RATE // 1000] = False
    return waveform[kept]


def _outside(span: Span, sorted_others: Sequence[Span]) -> Iterator[Span]:
    begin, end = span
    for other_begin, other_end in sorted_others:
        if other_begin < end and other_end > begin:
            if other_begin > begin:
                yield begin, other_begin
            begin = other_end
    if begin < end:
        yield begin, end


def _transcript_turns(path: Path) -> list[_Turn]:
    transcript = read_transcript(path)
    turns = []
    for utterance in transcript.chat.utterances():
        main_tier = (utterance.tiers or {}).get(utterance.participant or "", "")
        is_participant = utterance.participant == transcript.participant_code
        for begin, end in _TIME_MARK.findall(main_tier):
            if not is_participant and int(begin) > int(end):
                raise UserError(f"{path}: the time mark {begin}_{end} ends before it begins.")
            turns.append(_Turn(is_participant, (int(begin), int(end))))
    return turns


def _segmentation_turns(path: Path) -> list[_Turn]:
    turns = []
    for line, row in read_table(path, ("speaker", "begin", "end")):
        code = row["speaker"].upper()
        if code not in (*_PARTICIPANT_CODES, *_OTHER_CODES):
            raise UserError(
                f"{path}, line {line}: the speaker {row['speaker']!r} is not known. "
                "Write PAR for the participant, and INV or OTH for anyone else."
            )
        is_participant = code in _PARTICIPANT_CODES
        times = [int(match[1]) for name in ("begin", "end") if (match := _MILLISECONDS.fullmatch(row[name]))]
        if len(times) == 2 and times[0] <= times[1]:
            turns.append(_Turn(is_participant, (times[0], times[1])))
        # The participant's turns are kept anyway, so theirs may be untimed.
        elif not is_participant or (row["begin"] and row["end"]):
            raise UserError(f"{path}, line {line}: needs begin and end in whole milliseconds, in that order.")
    return turns
