"""What the pipeline asks of a segmentation engine."""

from typing import NamedTuple, Protocol

from histolink.arrays import Array, Pixels


class Detections(NamedTuple):
    """The nuclei of one tile, in its pixels."""

    anchors: Array
    """N x (x, y): a point inside each nucleus. The tile that holds it owns the nucleus."""
    outlines: Array
    """N x vertices x (x, y)."""
    confidence: Array


class Engine(Protocol):
    name: str
    mpp: float
    digest: str
    """Changes whenever the weights or their settings do."""
    device: str

    def detect(self, pixels: Pixels) -> Detections:
        """Find the nuclei in a tile balanced to the slide's white. Its sides are multiples of 8."""

    def release(self) -> None:
        """Give back the memory that is kept between tiles."""
