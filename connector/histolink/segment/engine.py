"""What the pipeline asks of a segmentation engine."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np

from histolink.arrays import Array, Pixels
from histolink.cells import VERTICES

SURE_BOX = 0.5
"""The least of `lymphocyte_scores` that counts."""


class Detections(NamedTuple):
    """The nuclei of one tile, in its pixels."""

    anchors: Array
    """N x (x, y): a point inside each nucleus. The tile that holds it owns the nucleus."""
    outlines: Array
    """N x vertices x (x, y)."""
    confidence: Array
    logits: Array
    """The network's own map of where nuclei are. It spans the tile, at its resolution or a coarser one."""
    lymphocyte_scores: Array | None = None
    """From an engine that detects lymphocytes itself: how sure it is of each, and 0 for other nuclei."""

    def only(self, rows: Array) -> Detections:
        scores = None if self.lymphocyte_scores is None else self.lymphocyte_scores[rows]
        return Detections(self.anchors[rows], self.outlines[rows], self.confidence[rows], self.logits, scores)

    @classmethod
    def none(cls, logits: Array) -> Detections:
        return cls(np.empty((0, 2)), np.empty((0, VERTICES, 2)), np.empty(0, np.float32), logits)


class Survey(NamedTuple):
    """What is known of a whole slide. An engine normalises by this, since a tile may be all glass."""

    white: Array
    mpp: float
    """Of the tiles."""
    colours: Callable[[], Array]
    """Reads an N x RGB sample from across the tissue."""


class Tiling(NamedTuple):
    side: int
    halo: int
    is_exact: bool = False
    """It sees no farther than the halo, and was trained with glass beyond a picture's edge."""


WIDE_TILING = Tiling(1024, 64)

type Detector = Callable[[Pixels], Detections]


class Engine(Protocol):
    """One instance serves many threads."""

    name: str
    mpp: float | None
    """None for a model that states no pixel size, which runs at each slide's own."""
    digest: str
    """Changes whenever the weights or their settings do."""
    device: str
    tiling: Tiling

    def detector(self, survey: Survey) -> Detector:
        """For the tiles of one slide. With exact tiling, their sides are multiples of 8."""

    def release(self) -> None:
        """Give back the memory that is kept between tiles."""
