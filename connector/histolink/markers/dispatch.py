"""Each kind of marker's way from pixels to measurements, and from those to classes."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from histolink.arrays import Array
from histolink.cells import MACHINE, UNCLASSIFIED, Cells
from histolink.classifier.calls import effect_on, with_calls
from histolink.kinds import LYMPHOCYTE, MEMBRANE, NUCLEAR, Kind, kind_with
from histolink.markers import lymphocytes, membranes, nuclear, published_her2
from histolink.markers.measure import measure_colours
from histolink.markers.reading import Patch, Reading
from histolink.profile import Profile

BORDERLINE = 0.15
"""Within this share of a threshold."""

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


def deciding(kind: Kind, profile: Profile) -> dict[str, tuple[float, ...]]:
    """The readings that decide a class, each with the values at which it changes."""
    if kind is MEMBRANE:
        return {
            "stained_intensity": profile.membrane_thresholds,
            "completeness": (membranes.SOME_OF_RING, profile.membrane_complete),
        }
    if kind is LYMPHOCYTE:
        return {"ring_dab": (profile.lymphocyte_dab,)}
    return {"dab": profile.thresholds} if kind is NUCLEAR else {}


def distance_from_cut(measurements: dict[str, Array], profile: Profile) -> Array:
    """How far each cell is from another class, as a share of the nearest threshold."""
    distances = np.full(len(measurements["sharpness"]), np.inf)
    for name, cuts in deciding(kind_with(measurements), profile).items():
        for cut in filter(None, cuts):
            distances = np.fmin(distances, abs(measurements[name] / cut - 1))
    return distances


def classify(measurements: dict[str, Array], profile: Profile, predictable: Sequence[str] = ()) -> Array:
    """Indices into the kind's `class_names`. `predictable` are the classes of the classifier, if there is one."""
    kind = kind_with(measurements)
    rule = {NUCLEAR: nuclear.classify, MEMBRANE: membranes.classify, LYMPHOCYTE: lymphocytes.classify}.get(kind)
    classes = rule(measurements, profile) if rule else np.full(len(measurements["sharpness"]), UNCLASSIFIED, np.uint8)
    return with_calls(classes, effect_on(measurements, predictable, kind)) if predictable else classes


def regraded(cells: Cells, profile: Profile, predictable: Sequence[str]) -> Cells:
    """The same cells as the profile reads and classes them. Those of readers stay as they are."""
    own = cells.measurements
    is_machine = own["origin"] == MACHINE
    if cells.kind is NUCLEAR:
        own = own | {"dab": np.where(is_machine, own[f"dab_{profile.method}"], own["dab"])}
    classes = np.where(is_machine, classify(own, profile, predictable), cells.classes)
    return replace(cells, classes=classes, measurements=own)
