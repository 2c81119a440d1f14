"""What decides a slide's result, and the fingerprints of it."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from histolink import __version__
from histolink.cells import Cells
from histolink.classifier.calls import effects
from histolink.kinds import KINDS, Kind
from histolink.markers.dispatch import (
    grading,
    measuring,
)
from histolink.markers.names import OUTLINES_ONLY
from histolink.meanings import NOT_COUNTED, names_tumour
from histolink.profile import Profile
from histolink.segment.engine import Engine
from histolink.slides.pixel_size import pixel_size
from histolink.slides.slide import Slide


@dataclass(frozen=True)
class Settings:
    """Everything besides pixels, regions and model that decides a slide's result."""

    marker: str = OUTLINES_ONLY
    profile: Profile = field(default_factory=Profile)
    mpp: tuple[float, float] | None = None
    tile: int | None = None
    """None leaves it to the engine."""
    roi_classes: tuple[str, ...] = ()
    all_tumour: bool = False
    field_is_tumour: bool = True
    classifier: tuple[str, str] | None = None
    """Its folder and digest."""
    classes: tuple[str, ...] = ()
    """The classifier's."""
    borderline_only: bool = False

    @property
    def kind(self) -> Kind:
        return KINDS[self.marker]

    @property
    def keeps_only_tumour(self) -> bool:
        if not any(map(names_tumour, self.classes)):
            return False
        return bool((effects(self.classes, self.kind) == NOT_COUNTED).any()) and not self.borderline_only

    def no_cells(self) -> Cells:
        return Cells.none(self.kind, is_predicted=self.classifier is not None)

    def nuclei_fingerprint(self, content_mark: str, slide: Slide, engine: Engine) -> str:
        """Equal wherever the same nuclei and classes would be found, on any machine. Scoring rules do not count."""
        inputs = (
            __version__,
            content_mark,
            slide.series,
            tuple(slide.bounds),
            [round(size, 6) for size in pixel_size(slide.mpp, self.mpp)],
            engine.digest,
            self.kind.name,
            [getattr(self.profile, name) for name in measuring(self.kind)],
            *([self.classifier[1]] if self.classifier else []),
            # Which nuclei are borderline, and so shown to the classifier, depends on the thresholds.
            *grading(self.kind, self.profile) * self.borderline_only,
        )
        return graded_by(hashlib.sha256(ascii(inputs).encode()).hexdigest(), self.kind, self.profile)


def measured_part(nuclei_fingerprint: str) -> str:
    """Equal wherever the same outlines and measurements would be found, whatever their classes."""
    return nuclei_fingerprint.partition(" ")[0]


def graded_by(nuclei_fingerprint: str, kind: Kind, profile: Profile) -> str:
    """The fingerprint of the same nuclei, as that profile classes them."""
    return f"{measured_part(nuclei_fingerprint)} {grading(kind, profile)}"


def stored_profile(stored: Mapping[str, Any]) -> Profile:
    """The inverse of `asdict`, after a trip through JSON."""
    values: dict[str, Any] = {name: tuple(own) if isinstance(own, list) else own for name, own in stored.items()}
    return Profile(**values)
