"""Recognises copies of a recording by the times and frequencies of its spectral peaks.

The peaks survive lossy codecs, resampling, gain and trimming, and differ between two readings of one sentence. A
fingerprint stores no amplitude and no phase. Candidate alignments come from an index of hashed peak triplets, and each
is verified by counting coincident peaks, so the time to match grows with the duration of the audio, not its square.
"""

import numpy as np
import scipy.fft
import scipy.ndimage
import scipy.sparse
from scipy.cluster.hierarchy import DisjointSet

from .audio import RATE

_WINDOW_SAMPLES = 640
_HOP_SAMPLES = 128
_HERTZ_PER_BIN = RATE // _WINDOW_SAMPLES
# The band that a telephone channel passes.
_FIRST_BIN = 250 // _HERTZ_PER_BIN
_END_BIN = 3400 // _HERTZ_PER_BIN
_BLOCK_FRAMES = 4096
# A peak is the maximum of this many frames and bins.
_PEAK_NEIGHBOURHOOD = (13, 9)
# It is kept if it is within this factor of the greatest amplitude, and among the strongest peaks, near it in time.
_MIN_RELATIVE_AMPLITUDE = 0.03
_CONTEXT_FRAMES = 62
_MAX_RANK = 24
# A peak is encoded as frame * _BINS_PER_FRAME + bin.
_BINS_PER_FRAME = 256

# Each triplet is a peak and two later ones, which are this many indices after it.
_TRIPLET_STEPS = ((1, 2), (1, 3), (2, 4), (3, 5), (2, 6), (4, 7))
_FRAMES_PER_HASH_STEP = 4
_MAX_CANDIDATES_PER_HASH = 8
_TOLERANCE_FRAMES = 1
# A segment is this many consecutive peaks. It matches if they coincide with another recording's at enough distinct
# frequencies. Mains hum makes many peaks coincide, but at few frequencies.
_SEGMENT_PEAKS = 32
_MIN_COINCIDENT_BINS = 12
# Two recordings are copies if this fraction of the shorter one's peaks coincides.
_WHOLE_COPY_FRACTION = 0.4
# Less suffices, this fraction or this number of peaks, in segments that few other recordings contain.
_PARTIAL_COPY_FRACTION = 0.2
_PARTIAL_COPY_PEAKS = 48
_MAX_PARTIAL_COPIES = 3


def compute_fingerprint(waveform: np.ndarray) -> np.ndarray:
    """Returns the encoded spectral peaks of a mono `waveform` at `RATE`, as an ascending uint32 array."""
    frame_count = (len(waveform) - _WINDOW_SAMPLES) // _HOP_SAMPLES + 1
    if frame_count < 1:
        return np.zeros(0, np.uint32)
    frames = np.lib.stride_tricks.sliding_window_view(waveform, _WINDOW_SAMPLES)[::_HOP_SAMPLES]
    margin = 2 * _CONTEXT_FRAMES
    blocks = []
    for start in range(0, frame_count, _BLOCK_FRAMES):
        padded_start = max(start - margin, 0)
        peaks = _find_peaks(frames[padded_start : start + _BLOCK_FRAMES + margin]) + padded_start * _BINS_PER_FRAME
        blocks.append(peaks[peaks // _BINS_PER_FRAME // _BLOCK_FRAMES == start // _BLOCK_FRAMES])
    return np.concatenate(blocks).astype(np.uint32)


def link_recordings(fingerprints: np.ndarray) -> np.ndarray:
    """Returns a group number for each of the `fingerprints`, equal for recordings that contain the same audio."""
    index = _FingerprintIndex(fingerprints)
    groups = DisjointSet(range(len(fingerprints)))
    for recording, fingerprint in enumerate(fingerprints):
        for copy in index.find_copies(fingerprint, recording).tolist():
            groups.merge(recording, copy)
    return np.array([groups[recording] for recording in range(len(fingerprints))])


def recognise_recordings(references: np.ndarray, fingerprints: np.ndarray) -> np.ndarray:
    """Returns, for each of the `fingerprints`, whether its recording contains audio of one of the `references`."""
    index = _FingerprintIndex(references)
    return np.array([len(index.find_copies(fingerprint)) > 0 for fingerprint in fingerprints], bool)


def _find_peaks(frames: np.ndarray) -> np.ndarray:
    """Returns the encoded peaks of `frames`, which has a row of samples for each frame."""
    spectra = scipy.fft.rfft(frames * np.hanning(_WINDOW_SAMPLES).astype(np.float32))
    # The weights offset the spectral slope of speech, so that the peaks spread over the band.
    amplitudes = np.abs(spectra[:, _FIRST_BIN:_END_BIN]) * np.arange(_FIRST_BIN, _END_BIN, dtype=np.float32)
    context_maxima = scipy.ndimage.maximum_filter1d(amplitudes.max(1), 2 * _CONTEXT_FRAMES + 1)
    is_peak = amplitudes == scipy.ndimage.maximum_filter(amplitudes, _PEAK_NEIGHBOURHOOD)
    is_peak &= amplitudes > _MIN_RELATIVE_AMPLITUDE * context_maxima[:, None]
    times, bins = np.nonzero(is_peak)
    strengths = amplitudes[times, bins]

    starts = np.searchsorted(times, times - _CONTEXT_FRAMES)
    counts = np.searchsorted(times, times + _CONTEXT_FRAMES, "right") - starts
    peak_indices, steps = _enumerate_ranges(counts)
    is_weaker = strengths[peak_indices] < strengths[starts[peak_indices] + steps]
    ranks = np.bincount(peak_indices[is_weaker], minlength=len(times))
    return (times * _BINS_PER_FRAME + bins)[ranks < _MAX_RANK]


def _enumerate_ranges(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns every pair (i, j) with j in range(counts[i]), as two arrays."""
    indices = np.repeat(np.arange(len(counts)), counts)
    return indices, np.arange(len(indices)) - (counts.cumsum() - counts)[indices]


def _hash_triplets(fingerprint: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns a time-invariant 31-bit hash of each peak triplet in `fingerprint`, and the index of its first peak."""
    times, bins = np.divmod(fingerprint.astype(np.int64), _BINS_PER_FRAME)
    hashes = []
    first_peaks = []
    for steps in _TRIPLET_STEPS:
        first = np.arange(len(times) - max(steps))
        triplet_hashes = bins[first]
        for step in steps:
            delays = np.minimum((times[first + step] - times[first]) // _FRAMES_PER_HASH_STEP, 31)
            triplet_hashes = triplet_hashes << 12 | bins[first + step] << 5 | delays
        hashes.append(triplet_hashes)
        first_peaks.append(first)
    return np.concatenate(hashes), np.concatenate(first_peaks)


def _count_distinct_bins(segments: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Counts, in each row of `segments`, the distinct frequency bins of the peaks that `mask` selects."""
    bins = np.sort(np.where(mask, segments % _BINS_PER_FRAME, -1), axis=1)
    return np.count_nonzero(np.diff(bins, axis=1, prepend=-1), axis=1)


def _build_boolean_matrix(flat_indices: np.ndarray, shape: tuple[int, int]) -> scipy.sparse.csr_matrix:
    """Returns a sparse matrix of this `shape` that is True at the `flat_indices`, which may repeat."""
    return scipy.sparse.csr_matrix((np.ones(flat_indices.size, bool), np.divmod(flat_indices.ravel(), shape[1])), shape)


class _FingerprintIndex:
    """The peaks of several recordings, concatenated on one time axis, with a sorted table of their triplet hashes."""

    def __init__(self, fingerprints: np.ndarray) -> None:
        self._peak_counts = np.array([len(fingerprint) for fingerprint in fingerprints], int)
        self._peak_ends = self._peak_counts.cumsum()
        self._peaks = np.empty(self._peak_counts.sum(), np.int64)
        # An entry has a hash in its upper 32 bits, and an index into `_peaks` in its lower 32.
        entries = [np.zeros(0, np.int64)]
        start_frame = 0
        for fingerprint, end in zip(fingerprints, self._peak_ends, strict=True):
            start = end - len(fingerprint)
            self._peaks[start:end] = fingerprint.astype(np.int64) + start_frame * _BINS_PER_FRAME
            start_frame += int(fingerprint.max(initial=0)) // _BINS_PER_FRAME + _CONTEXT_FRAMES
            hashes, first_peaks = _hash_triplets(fingerprint)
            entries.append(hashes << 32 | first_peaks + start)
        self._entries = np.concatenate(entries)
        self._entries.sort()

    def find_copies(self, fingerprint: np.ndarray, own_index: int | None = None) -> np.ndarray:
        """Returns the indices of the recordings that share audio with `fingerprint`, other than `own_index`.

        A short segment that many recordings contain, such as a recorded instruction, does not make them copies.
        """
        recordings, anchors, offsets = self._find_alignments(fingerprint, own_index)
        if not len(recordings):
            return recordings
        candidates, candidate_indices = np.unique(recordings, return_inverse=True)
        segment_length = min(_SEGMENT_PEAKS, len(fingerprint))
        starts = np.clip(anchors - segment_length // 2, 0, len(fingerprint) - segment_length)
        peak_indices = starts[:, None] + np.arange(segment_length)
        segments = fingerprint[peak_indices].astype(np.int64) + offsets[:, None] * _BINS_PER_FRAME
        coincides = self._find_coincident_peaks(segments, recordings)
        is_match = _count_distinct_bins(segments, coincides) >= _MIN_COINCIDENT_BINS

        # Both are sparse boolean matrices with a row for each candidate and a column for each peak.
        pairs = candidate_indices[:, None] * len(fingerprint) + peak_indices
        shape = (len(candidates), len(fingerprint))
        in_matching_segment = _build_boolean_matrix(pairs[is_match], shape)
        coincident = _build_boolean_matrix(pairs[coincides & is_match[:, None]], shape)

        shorter_counts = np.minimum(self._peak_counts[candidates], len(fingerprint))
        is_whole_copy = coincident.getnnz(axis=1) >= _WHOLE_COPY_FRACTION * shorter_counts
        is_rare = (~is_whole_copy).astype(int) @ in_matching_segment <= _MAX_PARTIAL_COPIES
        min_rare_counts = np.minimum(_PARTIAL_COPY_FRACTION * shorter_counts, _PARTIAL_COPY_PEAKS)
        return candidates[is_whole_copy | (coincident @ is_rare.astype(int) >= min_rare_counts)]

    def _find_alignments(self, fingerprint: np.ndarray, own_index: int | None) -> tuple[np.ndarray, ...]:
        """Returns the recording, a peak index of `fingerprint` and the frame offset of each candidate alignment."""
        hashes, first_peaks = _hash_triplets(fingerprint)
        # Each recording reads a bucket cyclically from its own end, so that any number of copies stays connected.
        own_end = 0 if own_index is None else self._peak_ends[own_index]
        starts, resumes, ends = np.searchsorted(self._entries, (hashes << 32) + np.array([[0], [own_end], [1 << 32]]))
        triplets, steps = _enumerate_ranges(np.minimum(ends - starts, _MAX_CANDIDATES_PER_HASH))
        entry_indices = starts[triplets] + ((resumes - starts)[triplets] + steps) % (ends - starts)[triplets]
        targets = self._entries[entry_indices] & 0xFFFFFFFF
        anchors = first_peaks[triplets]
        offsets = self._peaks[targets] // _BINS_PER_FRAME - fingerprint[anchors] // _BINS_PER_FRAME

        # A chance collision is seldom followed by a second one nearby with the same offset.
        order = np.lexsort((anchors, offsets))
        is_repeated = (np.diff(offsets[order]) <= 2) & (np.abs(np.diff(anchors[order])) < _SEGMENT_PEAKS)
        selected = order[1:][is_repeated]
        recordings = np.searchsorted(self._peak_ends, targets[selected], "right")
        alignments = np.stack([recordings, anchors[selected] // 8 * 8 + 4, offsets[selected]])
        return tuple(np.unique(alignments[:, recordings != own_index], axis=1))

    def _find_coincident_peaks(self, segments: np.ndarray, recordings: np.ndarray) -> np.ndarray:
        """Marks, in each row of the aligned `segments`, the peaks near one of that row's entry of `recordings`."""
        ends = self._peak_ends[recordings, None]
        starts = ends - self._peak_counts[recordings, None]
        coincides = np.zeros(segments.shape, bool)
        for delay in range(-_TOLERANCE_FRAMES, _TOLERANCE_FRAMES + 1):
            expected = segments + delay * _BINS_PER_FRAME
            nearest = np.clip(np.searchsorted(self._peaks, expected - 1), starts, ends - 1)
            coincides |= np.abs(self._peaks[nearest] - expected) <= 1
        return coincides
