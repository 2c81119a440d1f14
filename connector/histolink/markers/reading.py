"""What the pipeline gives a marker, and gets back, for one tile."""

from typing import NamedTuple

from histolink.arrays import Array, Pixels
from histolink.profile import Profile
from histolink.segment.engine import Detections, Detector
from histolink.slides.slide import Box
from histolink.slides.stains import Stains


class Patch(NamedTuple):
    pixels: Pixels
    """With the tile's halo."""
    scanned: Box
    """The part of them that lies on the slide."""
    mpp: float
    stains: Stains
    profile: Profile
    detect: Detector


class Reading(NamedTuple):
    found: Detections
    measurements: dict[str, Array]
