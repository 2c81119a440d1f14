"""`cytomine push`: add a model's regions to images as annotations, each exactly once whatever fails on the way."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Unpack

import shapely
from shapely.affinity import translate

from histolink.errors import SlideError
from histolink.markers.names import OUTLINES_ONLY
from histolink.platforms.cytomine.credentials import Login
from histolink.platforms.cytomine.frame import flipped
from histolink.platforms.cytomine.image import Image, terms_by_user
from histolink.platforms.cytomine.metadata import Owner, set_properties
from histolink.platforms.cytomine.pixels import stated_mpp
from histolink.platforms.cytomine.project import Project
from histolink.platforms.cytomine.proposal_record import ProposalFile
from histolink.platforms.cytomine.record import RecordFile
from histolink.platforms.cytomine.relabel import names_of, open_for_push
from histolink.platforms.cytomine.server import Item
from histolink.platforms.proposals import (
    ALREADY_PROPOSED,
    COLOUR,
    DESCRIPTION,
    PROPOSED,
    PROPOSED_AS,
    Proposal,
    added,
    propose_each,
    pushable,
    why_not,
)
from histolink.regions import Region
from histolink.runs import Run
from histolink.slides.pixel_size import parse_mpp, pixel_size


def _corner(proposal: Proposal, info: Item) -> tuple[int, int]:
    """Where the bounds start on the server, which shows either them alone or all of level 0."""
    (left, top), (width, height), size = proposal.origin, proposal.size, (info["width"], info["height"])
    if size == (width, height):
        return 0, 0
    if (left or top) and size[0] >= left + width and size[1] >= top + height:
        return left, top
    raise SlideError(f"the regions are for {proposal.size} pixels from {proposal.origin}, but here it has {size}")


def _location(region: Region, corner: tuple[int, int], height: int) -> str:
    shape = shapely.transform(translate(region.shape, *corner), lambda points: flipped(points, height))
    return str(shapely.to_wkt(shape, rounding_precision=2))


def _send_first(project: Project, info: Item, file: ProposalFile) -> Item:
    """Returns its annotation, which may have been there already."""
    server, record = project.server, file.record
    found: list[Item] = []
    _, class_name, location = record.waiting[0]
    term = project.term_ids({class_name: COLOUR})[class_name]
    points = int(shapely.get_num_coordinates(shapely.from_wkt(location)))
    # Without these bounds, an outline of over 200 points would be simplified.
    item = {"location": location, "image": info["id"], "term": [term], "minPoint": points, "maxPoint": points}

    def missing() -> list[Item]:
        found[:] = record.unrecorded(server.annotations(info["id"], user=record.sender))
        return [] if found else [item]

    server.create(missing, lambda new: server.http.json("POST", "annotation.json", json=new), "the regions")
    # A request that timed out can still land after its repeat.
    copies = [copy for copy in found[1:] if copy["location"] == found[0]["location"] and len(terms_by_user(copy)) <= 1]
    server.delete(f"annotation/{copy['id']}.json" for copy in copies)
    return found[0]


def _record_first(project: Project, info: Item, file: ProposalFile, item: Item) -> None:
    record = file.record
    seal = record.seal_of(item, info["height"])
    values = {PROPOSED_AS: f"{record.waiting[0][0]}. {DESCRIPTION}", PROPOSED: seal}
    set_properties(project.server, Owner.of(item), values, {})
    record.arrived[str(item["id"])] = seal
    del record.waiting[0]
    file.save()


def _propose_to_image(
    project: Project, info: Item, proposal: Proposal, mpp: tuple[float, float] | None, dry_run: bool
) -> str:
    server, corner, mpp = project.server, _corner(proposal, info), pixel_size(stated_mpp(info), mpp)
    file, (regions, note) = ProposalFile(server, info), pushable(proposal, mpp)
    record = file.record
    if record.waiting:
        note = "; this completes an interrupted push, with the regions that it began with"
    elif record.arrived:
        return ALREADY_PROPOSED
    image = Image(project, info, RecordFile(server, Owner.of(info)).record, mpp, OUTLINES_ONLY)
    unrecorded = record.unrecorded(image.items)
    ours = {*record.arrived, *(str(item["id"]) for item in unrecorded)}
    reason = why_not((region for region in image.regions(()).values() if region.id not in ours), regions)
    if not (record.waiting or reason):
        record.waiting = [[own.name, own.class_name, _location(own, corner, info["height"])] for own in regions]
    summary = reason or added(len(record.waiting) - bool(unrecorded), dry_run=dry_run) + note
    if dry_run:
        return summary
    if unrecorded:
        _record_first(project, info, file, _send_first(project, info, file))
    if record.waiting and not reason:
        project.term_ids({class_name: COLOUR for _, class_name, _ in record.waiting})
        record.sender = server.user["id"]
        file.save()
        while record.waiting:
            _record_first(project, info, file, _send_first(project, info, file))
    return summary


def propose_to_images(
    project: int,
    proposals: Iterable[Proposal],
    *,
    mpp: str | float | Sequence[float] | None = None,
    dry_run: bool = False,
    **login: Unpack[Login],
) -> Run:
    """Add proposed regions to the images of a Cytomine project that have no tumour region, and log what was done."""
    given = None if mpp is None else parse_mpp(mpp)
    with open_for_push(project, login, dry_run=dry_run) as (opened, images):
        return propose_each(
            Path(),
            proposals,
            names_of(images),
            lambda number, proposal: _propose_to_image(opened, images[number], proposal, given, dry_run),
        )
