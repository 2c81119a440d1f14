"""`qupath push`: add a model's regions to a project as annotations."""

import uuid
from collections.abc import Iterable, Sequence
from pathlib import Path

from histolink.errors import SlideError
from histolink.options import AnyPath
from histolink.platforms.proposals import (
    ALREADY_PROPOSED,
    COLOUR,
    DESCRIPTION,
    PROPOSED,
    Proposal,
    added,
    propose_each,
    pushable,
    seal,
    why_not,
)
from histolink.platforms.qupath import java_objects
from histolink.platforms.qupath.image import Image
from histolink.platforms.qupath.locate import Locator, file_name, open_entry
from histolink.platforms.qupath.native_store import NativeStore
from histolink.platforms.qupath.objects import DESCRIPTION_KEY
from histolink.platforms.qupath.project import Entry, Project, argb
from histolink.regions import Region
from histolink.runs import Run
from histolink.slides.pixel_size import parse_mpp, pixel_size


def _write(project: Project, entry: Entry, store: NativeStore, regions: Sequence[Region], digest: str | None) -> None:
    listed = project.listed_classes()
    colours = {region.class_name: listed.get(region.class_name, argb(COLOUR)) for region in regions}
    annotations = [
        java_objects.annotation(
            str(uuid.uuid4()),
            region.name,
            region.class_name,
            colours[region.class_name],
            region.shape,
            {DESCRIPTION_KEY: DESCRIPTION, PROPOSED: seal(region.shape, region.class_name)},
        )
        for region in regions
    ]
    # The image's own property outlives the regions, so those that people delete do not come back.
    store.annotate(entry, digest, annotations, (PROPOSED, str(len(regions))))
    project.list_classes(colours)


def _propose_to_entry(
    project: Project, entry: Entry, locator: Locator, proposal: Proposal, mpp: tuple[float, float] | None, dry_run: bool
) -> str:
    with open_entry(entry, locator.find(entry)) as slide:
        bounds, mpp = slide.bounds, pixel_size(slide.mpp, mpp)
    size, origin = (bounds.width, bounds.height), bounds[:2]
    if (size, origin) != (tuple(proposal.size), tuple(proposal.origin)):
        raise SlideError(
            f"the regions are for {proposal.size} pixels from {proposal.origin}, but here it has {size} from {origin}"
        )
    store, (regions, note) = NativeStore(), pushable(proposal, mpp)
    if data := store.read(entry):
        if store.has_property(PROPOSED):
            return ALREADY_PROPOSED
        if reason := why_not(Image(data, origin, mpp).regions, regions):
            return reason
    if regions and not dry_run:
        _write(project, entry, store, regions, data.digest if data else None)
    return added(len(regions), dry_run=dry_run) + note


def propose_to_project(
    project: AnyPath,
    proposals: Iterable[Proposal],
    *,
    slides: AnyPath | Sequence[AnyPath] = (),
    mpp: str | float | Sequence[float] | None = None,
    dry_run: bool = False,
) -> Run:
    """Add proposed regions to the images of a QuPath project that have no tumour region, and log what was done."""
    opened = Project(Path(project))
    opened.listed_classes()
    locator, given = Locator(opened, slides), None if mpp is None else parse_mpp(mpp)
    entries = {entry.id: entry for entry in opened.entries}
    return propose_each(
        opened.folder,
        proposals,
        {number: (entry.name, file_name(entry)) for number, entry in entries.items()},
        lambda number, proposal: _propose_to_entry(opened, entries[number], locator, proposal, given, dry_run),
    )
