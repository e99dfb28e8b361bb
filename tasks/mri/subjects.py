"""Infers which slices show the same brain, or says why that cannot be done.

Neighbouring slices share the fine pattern of the folds, and different brains do not, so each chain of matching slices
is one person. Missing slices break a chain. Its pieces are joined again by the way in which the pattern was changing
at their ends. docs/data.md has the measurements behind the thresholds.
"""

import numpy as np
import pandas as pd
import scipy.sparse
import scipy.sparse.csgraph
from scipy.cluster.hierarchy import DisjointSet

from tff_ad.task import Inference

from .patterns import (
    VIEWS,
    Matches,
    Whitening,
    anatomy,
    as_unit_vectors,
    assign_buckets,
    compute_patterns,
    matches,
    opposite,
    viewed,
)

# Correlations: of neighbouring slices, of two ends that face each other across a gap, and of a slice in a gap.
_NEIGHBOURS, _SURELY_FACING, _FAINTLY_FACING, _IN_A_GAP = 0.6, 0.42, 0.3, 0.38
_NEIGHBOURS_SHARE = 0.75
# Depth counts distinct patterns: one slice with its copies has about 1, four neighbours 1.5, and 32 neighbours 9.
_ONE_SLICE = 1.3
# As shares of a whole person's depth.
_FRAGMENT, _NEARLY_WHOLE, _MOST_WHOLENESS = 0.6, 0.95, 1.2
# Two parts of one person lack the slices between them.
_AROUND_A_GAP = 0.9
# As shares of the groups.
_MOST_FRAGMENTS = 0.15
_OTHER_AXES = np.radians(np.arange(3, 90, 3))
_MOST_SPREAD = 0.0195
# A slice with little tissue, such as the back of the scalp, has few folds and resembles that of other people. Between
# these fractions of the image, the correlation that links it falls to `_NEIGHBOURS`. Below them nothing links it.
_TISSUE_FRACTIONS = (0.05, 0.25)
_SMALL_NEIGHBOURS = 0.8
_TISSUE_INTENSITY = 45
# Every pair is compared, so the time grows with the square.
MAX_LINKED = 150_000


def infer_brains(signatures: np.ndarray, targets: np.ndarray) -> Inference:
    """Only neighbouring slices are joined across classes, where they then show up as a person with two labels."""
    if len(signatures) > MAX_LINKED:
        return Inference(failure=f"that can be inferred among at most {MAX_LINKED:,} images")
    shapes = anatomy(signatures)
    whiten = Whitening(shapes)
    patterns = whiten(shapes)
    brains, novelty, ends = _chains(patterns)
    if np.median(_depth(brains, novelty)) < _ONE_SLICE:
        return Inference(failure="too few of the images are neighbouring slices for that to be inferred")

    brains = _across_gaps(brains, _wholeness(brains, novelty), targets, ends)
    # A few slices have no clear axis of symmetry, and match their neighbours only along another.
    alone = np.flatnonzero(_depth(brains, novelty) < _ONE_SLICE)
    for turn in _OTHER_AXES if 0 < len(alone) <= max(len(brains) / len(_OTHER_AXES), 10) else ():
        for found in matches(whiten(anatomy(signatures[alone], turn)), patterns, _NEIGHBOURS):
            brains = _joined(brains, alone[found.rows], found.columns)

    wholeness = _wholeness(brains, novelty)
    groups, fragments = np.unique(brains), np.unique(brains[wholeness < _FRAGMENT])
    if len(fragments) > max(_MOST_FRAGMENTS * len(groups), 2):
        return Inference(
            failure=f"inferring it failed: of {len(groups)} groups of like images, {len(fragments)} are only fragments"
        )
    pairs = [pair for group in fragments for pair in _likely_rest(brains == group, brains, wholeness, targets, ends)]
    brains = _joined(brains, *np.array(pairs, int).reshape(-1, 2).T)
    if _spread(shapes, brains, targets) > _MOST_SPREAD:
        return Inference(failure="inferring it failed: the groups of like images show different heights of the head")
    note = (
        f"Runs of slices too short to be a whole person: {len(fragments)}. Each is kept with its likeliest owners. "
        "Where that is wrong, part of a test subject may be trained on, which naming the subjects would rule out."
    )
    return Inference(brains, notes=(note,) if len(fragments) else ())


def link_slices(signatures: np.ndarray) -> np.ndarray:
    """A number for each slice, the same for a chain of neighbours.

    Every pair of at most `MAX_LINKED` `signatures` is compared. Of more, only the pairs that share a bucket are.
    """
    patterns = compute_patterns(signatures)
    chains = np.arange(len(signatures))
    tissue_fractions = [np.mean(image > _TISSUE_INTENSITY) for image in signatures]
    thresholds = np.interp(tissue_fractions, _TISSUE_FRACTIONS, (_SMALL_NEIGHBOURS, _NEIGHBOURS), left=np.inf)
    for indices in [chains] if len(signatures) <= MAX_LINKED else assign_buckets(patterns):
        members = patterns[indices]
        member_chains = np.arange(len(indices))
        for found in matches(members, members, _NEIGHBOURS):
            is_link = found.correlations > thresholds[indices[np.stack([found.rows, found.columns])]].max(0)
            member_chains = _joined(member_chains, found.rows[is_link], found.columns[is_link])
        _, first_members, chain_indices = np.unique(member_chains, return_index=True, return_inverse=True)
        chains = _joined(chains, indices, indices[first_members[chain_indices]])
    return chains


def recognise_slices(known: np.ndarray, signatures: np.ndarray) -> np.ndarray:
    """Whether each slice shows a brain that the known slices show, also one that lies in a gap between them."""
    shapes = anatomy(np.concatenate([known, signatures]))
    theirs, ours = np.split(Whitening(shapes)(shapes), [len(known)])
    recognised = np.zeros(len(ours), bool)
    for references, least in ((theirs, _NEIGHBOURS), (_chains(theirs)[2], _IN_A_GAP)):
        for found in matches(ours, references, least):
            recognised[found.rows] = True
    return recognised


def _chains(patterns: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each slice: its chain, how much of it is new, and where the pattern is heading away from its neighbours."""
    count = len(patterns)
    chains, overlap, neighbours, sums = np.arange(count), np.ones(count), np.zeros(count), np.zeros_like(patterns)
    for found in matches(patterns, patterns, _NEIGHBOURS):
        chains = _joined(chains, found.rows, found.columns)
        for way in (found, Matches(found.columns, found.rows, opposite(found.views), found.correlations)):
            np.add.at(overlap, way.rows, way.correlations**2)
            weights = way.correlations**4
            np.add.at(neighbours, way.rows, weights)
            for view in np.unique(way.views):
                rows, row = np.unique(way.rows[way.views == view], return_inverse=True)
                links = scipy.sparse.csr_matrix(
                    (weights[way.views == view], (row, way.columns[way.views == view])), (len(rows), count)
                )
                sums[rows] += viewed(links @ patterns, view)
    sums *= -_NEIGHBOURS_SHARE / np.maximum(neighbours, 1e-6)[:, None]
    sums += patterns
    return chains, 1 / overlap, as_unit_vectors(sums)


def _across_gaps(chains: np.ndarray, wholeness: np.ndarray, targets: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Joins chains whose ends face each other, the surest first. A faint match counts only while there is room."""
    short = np.flatnonzero(wholeness < _NEARLY_WHOLE)
    links: list[tuple[float, int, int]] = []
    for found in matches(ends[short], ends, _FAINTLY_FACING):
        rows, columns = short[found.rows], found.columns
        new = (targets[rows] == targets[columns]) & (chains[rows] != chains[columns])
        links += zip(found.correlations[new], chains[rows[new]], chains[columns[new]], strict=True)
    groups, share = DisjointSet(np.unique(chains)), dict(zip(chains, wholeness, strict=True))
    for correlation, first, second in sorted(links, reverse=True):
        together = share[groups[first]] + share[groups[second]]
        if (correlation > _SURELY_FACING or together < _MOST_WHOLENESS) and groups.merge(first, second):
            share[groups[first]] = together
    return np.array([groups[chain] for chain in chains])


def _joined(groups: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    if np.array_equal(groups[rows], groups[columns]):
        return groups
    graph = scipy.sparse.coo_matrix((np.ones(len(rows)), (groups[rows], groups[columns])), (len(groups),) * 2)
    return scipy.sparse.csgraph.connected_components(graph, directed=False)[1][groups]


def _depth(brains: np.ndarray, novelty: np.ndarray) -> np.ndarray:
    """For each slice, the depth of its group."""
    return np.bincount(brains, novelty)[brains]


def _wholeness(brains: np.ndarray, novelty: np.ndarray) -> np.ndarray:
    """The same, as a share of the upper quartile, which is taken to be a whole person."""
    depth = _depth(brains, novelty)
    return depth / np.percentile(depth, 75)


def _likely_rest(
    fragment: np.ndarray, brains: np.ndarray, wholeness: np.ndarray, targets: np.ndarray, ends: np.ndarray
) -> list[tuple[int, int]]:
    """Pairs of slices that join a fragment to its three best matches, favouring groups that have room for it.

    Joining two people of one class leaks nothing, and leaving one person in two parts does.
    """
    first = int(fragment.argmax())
    candidates = np.flatnonzero((targets == targets[first]) & ~fragment)
    likeness = np.max([(viewed(ends[fragment], view) @ ends[candidates].T).max(0) for view in range(VIEWS)], 0)
    excess = np.maximum(wholeness[candidates] + wholeness[first] - _AROUND_A_GAP, 0)
    ranked = candidates[np.argsort(0.8 * excess - likeness)]
    return [(first, other) for other in ranked[~pd.Index(brains[ranked]).duplicated()][:3]]


def _spread(shapes: np.ndarray, brains: np.ndarray, targets: np.ndarray) -> float:
    """The variance of the groups' mean anatomy along its main axis, beyond that of the classes and of chance.

    People differ a little in many ways. Slabs from different heights differ a lot in one.
    """
    groups = pd.DataFrame(shapes).groupby(brains).mean()
    centred = groups - groups.groupby(pd.Series(targets).groupby(brains).first()).transform("mean")
    freedom = len(groups) - len(np.unique(targets))
    if freedom < 2:
        return 0.0
    any_way_up = sum(viewed(centred.to_numpy(), view) for view in range(VIEWS)) / VIEWS
    variances = np.linalg.svd(any_way_up, compute_uv=False)[:freedom] ** 2 / freedom
    return float(variances[0] - variances[1:].mean())
