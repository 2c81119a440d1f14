"""`cytomine push`: a reviewer's decisions as this account's terms on the nuclei."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Unpack

import numpy as np
import shapely

from histolink.errors import InputError
from histolink.markers.names import guess_marker
from histolink.meanings import AS_FOUND, POSITIVE, label_of, meaning_of
from histolink.platforms.cytomine.credentials import Login, credentials_from
from histolink.platforms.cytomine.image import Image, terms_by_user
from histolink.platforms.cytomine.metadata import Owner
from histolink.platforms.cytomine.pixels import stated_mpp
from histolink.platforms.cytomine.project import Project, image_name
from histolink.platforms.cytomine.record import RecordFile
from histolink.platforms.cytomine.server import Item, Server
from histolink.platforms.reconcile import Plan
from histolink.platforms.relabel import Relabel, relabel_each, spelled
from histolink.platforms.relabel_plan import IDLE, Mark, RelabelPlan, roles_in
from histolink.platforms.syncing import safe_name
from histolink.runs import Run
from histolink.slides.pixel_size import parse_mpp, pixel_size


def _obstacle(item: Item) -> str:
    if "heir" in item:
        return "left only as a reviewed copy"
    # A legacy server takes a person's term only on a person's annotation.
    return "in a job's layer, which takes no terms" if item["class"].endswith("AlgoAnnotation") else ""


def _marks(image: Image, account: int) -> Iterator[Mark]:
    ledger, regions = image.ledger, image.regions(())
    plan = Plan(ledger, image.present, list(regions.values()), (), ledger.fingerprint if ledger else "")
    roles = np.full(len(image.items), IDLE)
    roles[image.row_of(np.arange(len(image.present.keys)))] = roles_in(plan)
    for row, (item, shape) in enumerate(zip(image.items, image.shapes, strict=True)):
        if row not in regions and (shape.area or shapely.get_num_coordinates(shape) == 1):
            label = label_of(image.verdict(row)[0], ", ".join(image.term_names(row)), image.kind)
            own = [image.terms.get(term, "?") for term, user in terms_by_user(item) if user == account]
            own = [name for name in own if meaning_of(name, image.kind) != AS_FOUND] or own
            yield Mark(row, shape, label, int(roles[row]), _obstacle(item), own[0] if len(own) == 1 else "")


def _vote_in(image: Image, row: int, term: int, account: int) -> list[int]:
    """Cast a vote in the snapshot alone, and return the account's terms that it replaces. "Tumour" is no rival."""
    given = terms_by_user(image.items[row])
    replaced = [
        own
        for own, user in given
        if user == account and own != term and meaning_of(image.terms.get(own, "?"), image.kind) != AS_FOUND
    ]
    votes = {(term, account), *given} - {(own, account) for own in replaced}
    image.items[row]["userByTerm"] = [{"term": own, "user": [user]} for own, user in votes]
    return replaced


def _outweighed_by(image: Image, row: int, label: str) -> str:
    (found, _, is_split), wanted = image.verdict(row), meaning_of(label, image.kind)
    if not is_split and (found == wanted or (wanted == POSITIVE and found in (1, 2, 3))):
        return ""
    if image.items[row]["id"] in image.reviews:
        return "its reviewed copy"
    return "other readers' terms" + ", in a tie" * is_split


def _add_terms(server: Server, image: int, terms: Mapping[int, int]) -> None:
    """`terms` are by annotation."""

    def missing() -> list[Item]:
        given = {item["id"]: terms_by_user(item) for item in server.annotations(image)}
        return [
            {"userannotation": number, "term": term}
            for number, term in terms.items()
            if (term, server.user["id"]) not in given.get(number, ())
        ]

    def send(link: Item) -> object:
        return server.http.json("POST", "annotation/{userannotation}/term/{term}.json".format(**link), json=link)

    server.create(missing, send, "the decisions")


def _relabel_image(
    project: Project, info: Item, relabels: Sequence[Relabel], mpp: tuple[float, float] | None, dry_run: bool
) -> str:
    server, account = project.server, project.server.user["id"]
    file, mpp = RecordFile(server, Owner.of(info)), pixel_size(stated_mpp(info), mpp)
    image = Image(project, info, file.record, mpp, guess_marker(Path(image_name(info)).stem)[0])
    plan = RelabelPlan(relabels, list(_marks(image, account)), image.kind, mpp)
    wanted = {
        row: spelled(label, image.kind, image.kind.cytomine_terms, project.terms.values())
        for row, label in plan.changes.items()
    }
    colours = dict(wanted.values())
    # A dry run creates no term, so it makes up ids for the missing ones.
    ids = (
        {name: project.terms_by_name().get(name.lower(), -number) for number, name in enumerate(colours, 1)}
        if dry_run or not colours
        else project.term_ids(colours)
    )
    image.terms |= {number: name for name, number in ids.items()}
    replaced = {row: _vote_in(image, row, ids[name], account) for row, (name, _) in wanted.items()}
    for decision in plan.decisions:
        for mark in decision.marks:
            decision.outweighed_by = decision.outweighed_by or _outweighed_by(image, mark.row, decision.relabel.new)
    if not dry_run:
        if wanted:
            _add_terms(server, info["id"], {image.items[row]["id"]: ids[name] for row, (name, _) in wanted.items()})
        # With no user in its path, this removes only the caller's term. It comes second, so no nucleus is left bare.
        server.delete(
            f"annotation/{image.items[row]['id']}/term/{term}.json" for row, terms in replaced.items() for term in terms
        )
        if ledger := plan.ledger_after(file.record.ledger):
            file.save(replace(file.record, ledger=ledger))
    return plan.summary(dry_run=dry_run)


@contextmanager
def open_for_push(project: int, login: Login, *, dry_run: bool) -> Iterator[tuple[Project, dict[int, Item]]]:
    """The project and its images by id, for an account that sees all that people drew."""
    if unknown := login.keys() - Login.__optional_keys__:
        raise TypeError(f"unexpected keyword {min(unknown)!r}")
    with Server(credentials_from(login)) as server:
        opened = Project(server, project)
        if opened.hides_layers:
            raise InputError("the project hides readers' layers from this account: push as a manager")
        if not dry_run:
            opened.check_writable()
        yield opened, {info["id"]: info for info in opened.images()}


def names_of(images: Mapping[int, Item]) -> dict[int, tuple[str, ...]]:
    return {number: (image_name(info), safe_name(image_name(info))) for number, info in images.items()}


def relabel_images(
    project: int,
    relabels: Iterable[Relabel],
    *,
    mpp: str | float | Sequence[float] | None = None,
    dry_run: bool = False,
    **login: Unpack[Login],
) -> Run:
    """Add decisions as terms in a Cytomine project, and log for each image what became of them."""
    given = None if mpp is None else parse_mpp(mpp)
    with open_for_push(project, login, dry_run=dry_run) as (opened, images):
        return relabel_each(
            Path(),
            relabels,
            names_of(images),
            lambda number, own: _relabel_image(opened, images[number], own, given, dry_run),
        )
