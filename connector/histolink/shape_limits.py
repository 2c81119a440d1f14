"""Refuses outlines that would take the geometry library hours, or overflow its stack."""

import math
import struct
from collections.abc import Sequence

import numpy as np
import shapely

from histolink import limits
from histolink.arrays import Array

FEW_VERTICES = math.isqrt(2 * limits.CROSSINGS)
"""So few cannot cross too often."""

_OUTLINE = "an outline"
_WKB_POINT, _WKB_LINE, _WKB_POLYGON = 1, 2, 3


def _count_pairs(shapes: Array, predicate: str | None, enough: int) -> int:
    """Counting stops past `enough`. Shapes are taken in random order and doubling batches, so it stops soon after."""
    tree, order = shapely.STRtree(shapes), np.random.default_rng(0).permutation(len(shapes))
    count = done = 0
    while done < len(shapes) and count <= enough:
        batch = order[done : 2 * done + 1]
        asked, found = tree.query(shapes[batch], predicate)
        count += int(np.count_nonzero(batch[asked] < found))
        done += len(batch)
    return count


def _edges(shape: shapely.Geometry) -> Array:
    parts = shapely.get_parts(shape)
    while (shapely.get_type_id(parts) > shapely.GeometryType.POLYGON).any():
        parts = shapely.get_parts(parts)
    points, rings = shapely.get_coordinates(shapely.get_rings(parts), return_index=True)
    return np.asarray(shapely.linestrings(np.stack([points[:-1], points[1:]], axis=1)[rings[:-1] == rings[1:]]))


def check_vertices(shape: shapely.Geometry) -> int:
    vertices = int(shapely.get_num_coordinates(shape))
    limits.check(vertices, limits.VERTICES, f"{_OUTLINE} has more than {{}} vertices", "simplify or split it")
    return vertices


def check_outline(shape: shapely.Geometry) -> None:
    if check_vertices(shape) > FEW_VERTICES and not shape.is_valid:
        crossings = _count_pairs(_edges(shape), "crosses", limits.CROSSINGS)
        limits.check(crossings, limits.CROSSINGS, f"{_OUTLINE} crosses itself more than {{}} times", "draw it again")


def repaired(shape: shapely.Geometry) -> shapely.Geometry:
    """The valid form of what someone drew. Hand-drawn rings cross themselves."""
    check_outline(shape)
    return shapely.make_valid(shape, method="structure", keep_collapsed=False)


def check_region_count(count: int) -> None:
    limits.check(count, limits.REGIONS, "it has more than {} regions", "merge them, or leave out those that are nuclei")


def check_regions(shapes: Array) -> None:
    """Each region is cut by those that it meets."""
    check_region_count(len(shapes))
    if math.comb(len(shapes), 2) > limits.OVERLAPS:
        overlaps = _count_pairs(shapes, None, limits.OVERLAPS)
        limits.check(overlaps, limits.OVERLAPS, "more than {} pairs of its regions overlap", "remove the copies")


def from_wkt(texts: Sequence[str]) -> Array:
    """None for a text that cannot be read."""
    for text in texts:
        if isinstance(text, str) and text.count("(") > limits.NESTING:
            letters = np.frombuffer(text.encode(), np.uint8)
            brackets = letters[(letters == ord("(")) | (letters == ord(")"))]
            limits.check_nesting(int(np.where(brackets == ord("("), 1, -1).cumsum().max()), _OUTLINE)
    return np.asarray(shapely.from_wkt(np.array(texts, object), on_invalid="ignore"))


def _skip_wkb(data: bytes, position: int, depth: int) -> int:
    """Where the geometry that starts here ends."""
    limits.check_nesting(depth, _OUTLINE)
    number = struct.Struct("<I" if data[position] else ">I")
    [code] = number.unpack_from(data, position + 1)
    # Extra coordinates are marked in the top bits, or by ISO's thousands. The third bit announces a reference system.
    extras, kind = divmod(code & 0xFFFF, 1000)
    point = 8 * (2 + (code >> 30 | extras).bit_count())
    position += 5 + 4 * (code >> 29 & 1)
    if kind == _WKB_POINT:
        return int(position + point)
    [count] = number.unpack_from(data, position)
    position += 4
    if kind == _WKB_LINE:
        return int(position + count * point)
    for _ in range(count):
        if kind == _WKB_POLYGON:
            position += 4 + number.unpack_from(data, position)[0] * point
        else:
            position = _skip_wkb(data, position, depth + 1)
    return position


def from_wkb(data: bytes) -> shapely.Geometry:
    _skip_wkb(data, 0, 1)
    return shapely.from_wkb(data)
