"""Regions that a model proposes, and the rules for pushing them that hold on any platform."""

import hashlib
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import shapely

from histolink.errors import SlideError
from histolink.platforms.present import LARGEST_NUCLEUS_UM2
from histolink.platforms.relabel import images_named
from histolink.regions import Region, areas_of, has_class, is_tumour_by_default
from histolink.runs import Run

PROPOSED = "histolink.proposed"
"""The metadata or property of a proposed region that holds its `seal`."""
PROPOSED_AS = "histolink.proposed_as"
"""On Cytomine, whose annotations have no name, the property that holds its name and description."""
DESCRIPTION = "Model-labelled: proposed by histolink."
COLOUR = (200, 0, 0)
ALREADY_PROPOSED = "skipped: regions were proposed on it before"


class Proposal(NamedTuple):
    slide: str
    """The slide's file name."""
    size: tuple[int, int]
    """The width and height of its bounds."""
    regions: list[Region]
    """With the corner of the bounds as their origin."""
    origin: tuple[int, int] = (0, 0)
    """That corner in level-0 pixels."""


def seal(shape: shapely.Geometry, class_name: str) -> str:
    """Changes when a person moves, reshapes or reclassifies a region. Projects hold it, so the rule is fixed."""
    outline = shapely.to_wkt(shapely.set_precision(shape, 0.01).normalize(), rounding_precision=2)
    return hashlib.sha256(f"{class_name.strip().lower()} {outline}".encode()).hexdigest()[:16]


def region_origin(*, is_untouched_proposal: bool) -> str:
    return "machine" if is_untouched_proposal else "reader"


def pushable(proposal: Proposal, mpp: tuple[float, float]) -> tuple[list[Region], str]:
    """Its regions within the bounds, but for those that a sync would take for nuclei; and a note on those."""
    regions, bounds = [], shapely.box(0, 0, *proposal.size)
    for region in proposal.regions:
        if not (region.shape.is_valid and region.class_name.strip()):
            raise SlideError(f"the proposed region {region.name} needs a valid outline and a class")
        shape = areas_of(shapely.set_precision(region.shape.intersection(bounds), 0.01))
        if shape.area * math.prod(mpp) > LARGEST_NUCLEUS_UM2:
            regions.append(replace(region, shape=shape))
    small = len(proposal.regions) - len(regions)
    return regions, f"; {small} of {LARGEST_NUCLEUS_UM2} µm² or less left out" * bool(small)


def why_not(drawn: Iterable[Region], proposed: Sequence[Region]) -> str:
    """Empty if they may be added. A sync would pool ours with any tumour region that people drew."""
    classes = [region.class_name for region in proposed]
    rival = next((region for region in drawn if is_tumour_by_default(region) or has_class(region, classes)), None)
    return f"skipped: it already has a tumour region, or one of a proposed class ({rival.name})" if rival else ""


def added(count: int, *, dry_run: bool) -> str:
    return f"{count} model-labelled region{'s' * (count != 1)} {'to add' if dry_run else 'added'}"


def propose_each(
    output: Path,
    proposals: Iterable[Proposal],
    names: Mapping[int, tuple[str, ...]],
    work: Callable[[int, Proposal], str],
) -> Run:
    """`names` are each image's, by id. `work` takes an id and returns its summary."""

    def propose(proposal: Proposal) -> str:
        if not proposal.regions:
            return "skipped: no region was proposed"
        if not (named := images_named(proposal.slide, names)):
            raise SlideError("the project has no image of that name")
        if named[1:]:
            raise SlideError(f"images {', '.join(map(str, named))} all have that name, so none was chosen")
        return work(named[0], proposal)

    run = Run(output, [], [], [])
    for proposal in proposals:
        run.attempt(proposal.slide, partial(propose, proposal))
    return run
