"""How the nuclei that people changed or made count, and which of the model's they take the place of."""

from collections import Counter
from typing import NamedTuple

import numpy as np
import shapely
from scipy.spatial import KDTree

from histolink.arrays import Array
from histolink.cells import DOT_UM, READER, UNCLASSIFIED, Cells, resampled
from histolink.kinds import OUTLINES
from histolink.meanings import AS_FOUND, NOT_COUNTED, POSITIVE
from histolink.platforms.outline_keys import keys_of
from histolink.platforms.present import Present


class Corrections(NamedTuple):
    cells: Cells
    hidden: Array
    """Rows of the model's nuclei that lie under them."""
    disputed: Array
    """The centres of nuclei that several people drew, and graded differently with no majority."""


def pairs_within(points: Array, places: Array, distances: Array) -> tuple[Array, Array]:
    """Pairs of (point, place) closer than the place's distance."""
    if not (len(points) and len(places)):
        return np.empty(0, int), np.empty(0, int)
    near = KDTree(points).query_ball_point(places, distances)
    return np.concatenate([*near, []]).astype(int), np.repeat(np.arange(len(places)), [len(rows) for rows in near])


def _drawn_over(cells: Cells, shapes: Array, middles: Array) -> tuple[Array, Array]:
    """Pairs of (nucleus, shape) in which either holds the other's centre."""
    reach = np.ptp(cells.outlines[:2000], axis=1).max(initial=0) if len(shapes) else 0
    nuclei, drawn = pairs_within(cells.centres, middles, reach + 2 * shapely.minimum_bounding_radius(shapes))
    holds = shapely.contains_xy(shapes[drawn], *cells.centres[nuclei].T)
    holds |= shapely.contains_xy(shapely.polygons(cells.outlines[nuclei]), *middles[drawn].T)
    return nuclei[holds], drawn[holds]


def _same_nucleus(
    shapes: Array, middles: Array, is_new: Array, is_dot: Array, under: tuple[Array, Array]
) -> list[list[int]]:
    """Groups of rows that mark one nucleus: a new mark within another, or dots on one of the model's nuclei."""
    marks = np.flatnonzero(is_new)
    inner, outer = shapely.STRtree(shapes).query(shapely.points(middles[marks]), "within")
    inner = marks[inner]
    mutual = is_dot[inner] | shapely.contains_xy(shapes[inner], *middles[outer].T)
    links = [
        (first, second)
        for first, second in zip(inner[mutual].tolist(), outer[mutual].tolist(), strict=True)
        if first != second
    ]
    first_dot: dict[int, int] = {}
    links += [(dot, first_dot.setdefault(nucleus, dot)) for nucleus, dot in zip(*under, strict=True) if is_dot[dot]]
    groups: dict[int, list[int]] = {}
    for first, second in links:
        merged = sorted({first, second, *groups.get(first, ()), *groups.get(second, ())})
        groups.update(dict.fromkeys(merged, merged))
    return [group for row, group in groups.items() if row == group[0] and group[1:]]


def count_corrections(
    present: Present, rows: Array, entries: Array, machine: Cells, mpp: tuple[float, float]
) -> Corrections:
    """`entries` are the ledger's for the `rows`, with key 0 for those that a person added."""
    is_scored, is_ours = machine.kind is not OUTLINES, entries["key"] > 0
    classes, middles, shapes = present.classes[rows], present.centres[rows], present.shapes(rows)
    # One that was pushed without a grade has not had its grade taken away.
    classes[is_ours & (classes == UNCLASSIFIED) & (entries["class"] == UNCLASSIFIED)] = AS_FOUND
    is_graded = (classes == POSITIVE) | ((classes >= 0) & (classes < UNCLASSIFIED))
    # An outline with no grade says nothing of the stain, so the model's nucleus under it stays.
    speaks = is_ours | is_graded | (present.classes[rows] != NOT_COUNTED) & (not is_scored)
    is_new = speaks & (~is_ours | (keys_of(present.hashes[rows], entries["class"]) != entries["key"]))

    marks = np.flatnonzero(is_new)
    hidden, drawn = _drawn_over(machine, shapes[marks], middles[marks])
    found_as = np.where(is_ours, entries["grade"], UNCLASSIFIED).astype(int)
    added = ~is_ours[marks[drawn]]
    found_as[marks[drawn[added]]] = machine.classes[hidden[added]]
    found_as[found_as >= UNCLASSIFIED] = NOT_COUNTED
    classes = np.select([classes == POSITIVE, classes == AS_FOUND], [np.maximum(found_as, 1), found_as], classes)

    is_dot = shapely.area(shapes) == 0
    shapes[is_dot] = shapely.buffer(shapely.points(middles[is_dot]), DOT_UM / mpp[0])
    shapes[~speaks] = None
    disputed = []
    for group in _same_nucleus(shapes, middles, is_new, is_dot, (hidden, marks[drawn])):
        ranked = Counter(classes[[row for row in group if is_graded[row]] or group].tolist()).most_common(2)
        kept = min(group, key=lambda row: (is_dot[row], is_ours[row]))
        speaks[group], speaks[kept], classes[kept] = False, True, ranked[0][0]
        if ranked[1:] and ranked[0][1] == ranked[1][1]:
            classes[kept] = found_as[group].max() if found_as[group].max() >= 0 else classes[kept]
            disputed.append(kept)

    counts = speaks & (classes >= 0) & (classes < UNCLASSIFIED) if is_scored else speaks
    outlines = resampled(shapes[counts]).round(2)
    classes = classes if is_scored else np.full(len(rows), UNCLASSIFIED)
    cells = present.cells(rows[counts], outlines, middles[counts], classes[counts], machine)
    cells.measurements["area_um2"] = (shapely.area(shapes[counts]) * np.prod(mpp)).astype(np.float32)
    cells.measurements["origin"][:] = READER
    return Corrections(cells, np.unique(hidden), middles[disputed])
