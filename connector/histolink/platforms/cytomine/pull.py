"""`cytomine pull`: regions and corrected nuclei as a dataset folder, and what each reader said as tables."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Unpack

import numpy as np

from histolink.errors import InputError
from histolink.markers.names import guess_marker, parse_marker
from histolink.meanings import label_of, meaning_of
from histolink.options import AnyPath
from histolink.parallel import ordered_map
from histolink.platforms.cytomine.credentials import Login, credentials_from
from histolink.platforms.cytomine.image import Image, terms_by_user
from histolink.platforms.cytomine.metadata import Owner, properties
from histolink.platforms.cytomine.pixels import open_image, stated_mpp
from histolink.platforms.cytomine.project import Project, image_name
from histolink.platforms.cytomine.proposal_record import ProposalFile
from histolink.platforms.cytomine.record import PushRecord, RecordFile
from histolink.platforms.cytomine.selection import Choice, Selection
from histolink.platforms.cytomine.server import Item, Server
from histolink.platforms.cytomine.transport import CONNECTIONS
from histolink.platforms.marks import marks_in
from histolink.platforms.proposals import PROPOSED, PROPOSED_AS, region_origin, seal
from histolink.platforms.pulling import by_review, labelled_zones, pull_into
from histolink.platforms.reconcile import Plan
from histolink.regions import Zone
from histolink.results.dataset_writer import DatasetWriter
from histolink.results.files import csv_bytes
from histolink.runs import Run
from histolink.slides.pixel_size import parse_mpp, pixel_size
from histolink.tally import Row

_CELL_READINGS = ("slide", "image", "annotation", "x", "y", "reader", "class", "reviewed")


class _Pull:
    def __init__(
        self, project: Project, selection: Selection, mpp: tuple[float, float] | None, marker: str | None
    ) -> None:
        self._project, self._selection, self._mpp = project, selection, mpp
        self._marker = marker and parse_marker(marker)
        self._cell_readings: list[Row] = []

    def _reader(self, user: int) -> str:
        return self._project.people.get(user, f"user {user}")

    def _scores(self, owner: Owner, record: PushRecord) -> list[Row]:
        """People's properties: all but those that still hold a value of ours."""
        written = record.written.get(str(owner.id), {})
        listed = properties(self._project.server, owner)
        return [
            {"score": item["key"], "value": item["value"]}
            for item in listed
            if item["value"] not in written.get(item["key"], ())
        ]

    def _region_readings(self, region: tuple[str, Item, Owner], record: PushRecord) -> Iterator[Row]:
        """Cytomine does not say who set a property, so it goes to whoever drew the region."""
        name, item, owner = region
        for term, user in terms_by_user(item):
            yield {
                "region": name,
                "reader": self._reader(user),
                "score": "term",
                "value": self._project.terms.get(term, term),
            }
        for score in self._scores(owner, record):
            yield score | {"region": name, "reader": self._reader(item["user"])}

    def _read_regions(
        self, info: Item, image: Image, plan: Plan, record: PushRecord, dataset: DatasetWriter
    ) -> set[str]:
        """Add what people said of the regions. Returns the ids of those that are as a model proposed them."""
        drawn = {region.id: (row, region) for row, region in image.regions(()).items()}
        seals = ProposalFile(self._project.server, info).record.seals(image.items, info["height"])

        def read(zone: Zone) -> tuple[bool, list[Row]]:
            row, region = drawn[zone.region.id]
            rows = list(self._region_readings((zone.region.name, image.items[row], image.owner(row)), record))
            # The region's own property still tells, if the attached file was deleted.
            known = seals | {own["value"] for own in rows if own["score"] == PROPOSED}
            is_untouched = bool(known) and seal(region.shape, ", ".join(image.term_names(row))) in known
            # The term that we sent it with is nobody's reading.
            sent = {"score": "term", "reader": self._reader(image.items[row]["user"])}.items()
            rows = [own for own in rows if not (is_untouched and sent <= own.items())]
            return is_untouched, [own for own in rows if own["score"] not in (PROPOSED, PROPOSED_AS)]

        zones, untouched = plan.zoning.zones, set()
        for zone, (is_untouched, rows) in zip(zones, ordered_map(read, zones, CONNECTIONS), strict=True):
            dataset.readings += [{"slide": image_name(info), "image": info["id"]} | row for row in rows]
            if is_untouched:
                untouched.add(zone.region.id)
        return untouched

    def _nucleus_readings(self, image: Image, plan: Plan) -> Iterator[Row]:
        for row, (x, y) in zip(
            image.row_of(plan.corrected).tolist(), image.present.centres[plan.corrected].tolist(), strict=True
        ):
            item = image.items[row]
            votes = [(*vote, False) for vote in image.votes(row)]
            if review := image.reviews.get(item["id"]):
                votes += [(term, review["reviewUser"], True) for term in review.get("term") or []]
            for term, user, is_review in votes:
                name = image.terms.get(term, str(term))
                label = label_of(meaning_of(name, image.kind), name, image.kind)
                yield {
                    "annotation": item["id"],
                    "x": x,
                    "y": y,
                    "reader": self._reader(user),
                    "class": label,
                    "reviewed": is_review,
                }

    def image(self, info: Item, dataset: DatasetWriter) -> str:
        server, identity = self._project.server, {"slide": image_name(info), "image": info["id"]}
        record = RecordFile(server, Owner.of(info)).record
        dataset.readings += [identity | {"region": "all"} | score for score in self._scores(Owner.of(info), record)]
        if not server.annotations(info["id"]):
            return "no annotations"
        mpp = pixel_size(stated_mpp(info), self._mpp)
        marker = self._marker or guess_marker(Path(image_name(info)).stem)[0]
        image = Image(self._project, info, record, mpp, marker)
        ledger = image.ledger
        plan = Plan(
            ledger,
            image.present,
            self._selection.regions(image),
            self._selection.terms,
            ledger.fingerprint if ledger else "",
            reviewed=image.reviewed,
        )
        untouched = self._read_regions(info, image, plan, record, dataset)
        self._cell_readings += [identity | row for row in self._nucleus_readings(image, plan)]

        names = [", ".join(image.term_names(row)) for row in image.row_of(np.arange(len(image.present.keys))).tolist()]
        fields, marks = 0, marks_in(plan.zoning.zones, list(image.marks.values()), identity["slide"])
        with open_image(server, info, self._mpp) as slide:
            zones = labelled_zones(plan, ledger, np.array(names, object))
            for zone, labels, parts in by_review(plan, identity["slide"], zones):
                review = image.reviews.get(int(zone.region.id))
                about = {
                    "group": identity["slide"],
                    "slide": identity["slide"],
                    "entry": info["id"],
                    "region_origin": region_origin(is_untouched_proposal=zone.region.id in untouched),
                    "marker": ledger.marker if ledger else marker,
                }
                about["reader"] = review and self._reader(review["reviewUser"])
                for part, is_reviewed in parts:
                    about["reviewed"] = is_reviewed
                    fields += dataset.add_region(str(info["id"]), slide, mpp, part, labels, about, marks)
        return f"{fields} fields, {len(plan.corrected):,} corrected nuclei"

    def write_cell_readings(self, folder: Path) -> None:
        (folder / "cell_readings.csv").write_bytes(csv_bytes(_CELL_READINGS, self._cell_readings))


class _Keywords(Login, Choice, total=False):
    pass


def cytomine_pull(
    project: int,
    output: AnyPath,
    *,
    mpp: str | float | Sequence[float] | None = None,
    marker: str | None = None,
    **keywords: Unpack[_Keywords],
) -> Run:
    """Write a project's regions, with their nuclei as people have corrected them, as a dataset folder."""
    if unknown := keywords.keys() - _Keywords.__optional_keys__:
        raise TypeError(f"unexpected keyword {min(unknown)!r}")
    given = None if mpp is None else parse_mpp(mpp)
    with Server(credentials_from(keywords)) as server:
        opened = Project(server, project)
        if opened.hides_layers:
            raise InputError("the project hides readers' layers from this account: pull as a manager")
        selection = Selection(opened, keywords)
        pull = _Pull(opened, selection, given, marker)
        return pull_into(
            Path(output),
            [(image_name(info), partial(pull.image, info)) for info in selection.images],
            pull.write_cell_readings,
        )
