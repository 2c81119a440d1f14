"""Each kind of marker's way from pixels to measurements, and from those to classes."""

from dataclasses import replace

import numpy as np

from histolink.arrays import Array
from histolink.cells import MACHINE, UNCLASSIFIED, Cells
from histolink.kinds import LYMPHOCYTE, MEMBRANE, NUCLEAR, Kind, kind_with
from histolink.markers import lymphocytes, membranes, nuclear, published_her2
from histolink.markers.measure import measure_colours
from histolink.markers.reading import Patch, Reading
from histolink.profile import Profile

_STAINS = ("white", "haematoxylin", "dab")


def measuring(kind: Kind) -> tuple[str, ...]:
    """The profile's settings that act on pixels. The others can be applied to stored measurements."""
    own = ("method", "membrane_ridge", "membrane_stained", "membrane_weights", "nucleus_weights")
    return _STAINS + own * (kind is MEMBRANE)


def grading(kind: Kind, profile: Profile) -> list[object]:
    """The other settings that decide a cell's class."""
    if kind is MEMBRANE:
        return [profile.membrane_thresholds, profile.membrane_complete, profile.membrane_centres]
    if kind is LYMPHOCYTE:
        return [profile.lymphocyte_dab, profile.lymphocyte_smallest, profile.lymphocyte_largest]
    return [profile.method, [float(dab) for dab in profile.thresholds]]


def finds_its_own_nuclei(kind: Kind, profile: Profile) -> bool:
    return kind is MEMBRANE and profile.method == "published"


def read(kind: Kind, patch: Patch) -> Reading:
    if kind is MEMBRANE:
        return (published_her2.read if finds_its_own_nuclei(kind, patch.profile) else membranes.read)(patch)
    found = patch.detect(patch.pixels)
    colours = measure_colours(patch.pixels, found.outlines, found.anchors, patch.stains, patch.mpp)
    if kind is LYMPHOCYTE:
        return lymphocytes.read(patch, found, colours)
    if kind is NUCLEAR:
        return Reading(found, nuclear.measure_dab(colours, patch.stains, patch.profile))
    return Reading(found, {"sharpness": colours.sharpness})


def classify(measurements: dict[str, Array], profile: Profile) -> Array:
    """Indices into the kind's `class_names`."""
    rules = {NUCLEAR: nuclear.classify, MEMBRANE: membranes.classify, LYMPHOCYTE: lymphocytes.classify}
    if rule := rules.get(kind_with(measurements)):
        return rule(measurements, profile)
    return np.full(len(measurements["sharpness"]), UNCLASSIFIED, np.uint8)


def regraded(cells: Cells, profile: Profile) -> Cells:
    """The same cells as the profile reads and classes them. Those of readers stay as they are."""
    own = cells.measurements
    is_machine = own["origin"] == MACHINE
    if cells.kind is NUCLEAR:
        own = own | {"dab": np.where(is_machine, own[f"dab_{profile.method}"], own["dab"])}
    return replace(cells, classes=np.where(is_machine, classify(own, profile), cells.classes), measurements=own)
