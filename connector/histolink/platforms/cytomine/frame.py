"""Cytomine's annotations have y up from the bottom left. This is where they become level-0 pixels, and back."""

from dataclasses import replace

import numpy as np
import orjson
import shapely

from histolink.arrays import Array
from histolink.cells import Cells, areas_and_centres
from histolink.platforms.outline_keys import Outlines, summarise

_SMALLEST_RADIUS = 0.75


def flipped(points: Array, height: int) -> Array:
    """Either way, since it undoes itself."""
    return np.asarray(points * (1, -1) + (0, height))


def flipped_shapes(shapes: Array, height: int) -> Array:
    return np.asarray(shapely.transform(shapes, lambda points: flipped(points, height)))


def canonical(outlines: Array) -> Array:
    """Rounded as we send them, and from one start in one direction, which a server's clipping does not keep."""
    # Adding zero turns -0.0, which hashes differently, into 0.0.
    outlines = outlines.round(2) + 0.0
    rays = outlines - outlines[:, :1]
    turn = (rays[:, :-1, 0] * rays[:, 1:, 1] - rays[:, :-1, 1] * rays[:, 1:, 0]).sum(axis=1)
    leftmost = outlines[..., 0] == outlines[..., 0].min(axis=1, keepdims=True)
    start = np.where(leftmost, outlines[..., 1], np.inf).argmin(axis=1)
    order = (start[:, None] + np.where(turn < 0, -1, 1)[:, None] * np.arange(outlines.shape[1])) % outlines.shape[1]
    return np.asarray(outlines[np.arange(len(outlines))[:, None], order])


def hashes_of(outlines: Array) -> Array:
    """Of canonical outlines."""
    return summarise(Outlines.of(outlines))[0]


def acceptable(cells: Cells, size: tuple[int, int]) -> tuple[Cells, Array]:
    """Nuclei as Cytomine will hold them, and their hashes. One that it would refuse becomes a dot."""
    outlines = cells.outlines.round(2)
    # A server clips whatever touches the image's edge, and may then drop vertices.
    nudges = (outlines.min(axis=1) <= 0).astype(int) - (outlines.max(axis=1) >= size)
    outlines = canonical(outlines + 0.01 * nudges[:, None])
    refused = (np.ptp(outlines, axis=1).min(axis=1) < 1.05) | ~shapely.is_valid(shapely.polygons(outlines))
    angles = np.linspace(0, 2 * np.pi, outlines.shape[1], endpoint=False)
    middles = np.clip(cells.centres[refused], 1, np.array(size) - 1)
    outlines[refused] = canonical(
        middles[:, None] + _SMALLEST_RADIUS * np.column_stack([np.cos(angles), np.sin(angles)])
    )
    return replace(cells, outlines=outlines, centres=areas_and_centres(outlines)[1]), hashes_of(outlines)


def well_known_text(cells: Cells, height: int) -> list[str]:
    text = orjson.dumps(flipped(cells.rings, height).round(2), option=orjson.OPT_SERIALIZE_NUMPY).decode()
    rings = text[3:-3].replace(",", " ").replace("]] [[", "|").replace("] [", ",").split("|")
    return [f"POLYGON(({ring}))" for ring in rings] if len(cells) else []
