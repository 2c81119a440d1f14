"""`qupath push`: add a model's regions to a project as annotations."""

import uuid
from collections.abc import Iterable, Sequence
from functools import partial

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
from histolink.platforms.qupath.native_store import NativeStore
from histolink.platforms.qupath.objects import DESCRIPTION_KEY
from histolink.platforms.qupath.project import Entry, Project, argb
from histolink.platforms.qupath.target import PushTarget
from histolink.regions import Region
from histolink.runs import Run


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


def _propose_to_entry(target: PushTarget, number: int, proposal: Proposal, *, dry_run: bool) -> str:
    project, entry = target.project, target.entries[number]
    bounds, mpp, _ = target.measure(entry)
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
    target = PushTarget(project, slides, mpp)
    return propose_each(
        target.project.folder, proposals, target.names, partial(_propose_to_entry, target, dry_run=dry_run)
    )
