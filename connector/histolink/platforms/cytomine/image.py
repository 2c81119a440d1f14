"""One image's annotations in the pipeline's terms: regions, our nuclei, and what readers have made of them."""

import hashlib
import math
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cached_property, partial

import numpy as np
import orjson
import shapely

from histolink.arrays import Array
from histolink.cells import CLASSES, READINGS, UNCLASSIFIED, areas_and_centres
from histolink.errors import SlideError
from histolink.meanings import AS_FOUND, GRADES, NOT_COUNTED, meaning_of
from histolink.parallel import ordered_map
from histolink.platforms.cytomine.frame import canonical, flipped_shapes, hashes_of
from histolink.platforms.cytomine.metadata import Owner, has_notes
from histolink.platforms.cytomine.project import Project
from histolink.platforms.cytomine.record import PUSH, PushRecord
from histolink.platforms.cytomine.server import LEGACY, Item
from histolink.platforms.cytomine.transport import CONNECTIONS
from histolink.platforms.ledger import DELETED, OUTDATED, PENDING, PUSHED, Ledger
from histolink.platforms.marks import mark_of
from histolink.platforms.outline_keys import keys_of
from histolink.platforms.present import LARGEST_NUCLEUS_UM2, Present, kind_on_platform
from histolink.regions import TUMOUR_CLASSES, Region, is_ignored
from histolink.shape_limits import FEW_VERTICES, check_outline, from_wkt, repaired


def terms_by_user(item: Item) -> list[tuple[int, int]]:
    """Pairs of (term, user). Someone other than its author can add a term."""
    pairs = [(given["term"], user) for given in item.get("userByTerm") or [] for user in given["user"]]
    return pairs or [(term, item["user"]) for term in item.get("term") or []]


def outlines_in(shapes: Array) -> tuple[Array, dict[int, Array]]:
    """The hash of each shape that is one ring (else 0), and those rings by row."""
    is_ring = (shapely.get_type_id(shapes) == 3) & (shapely.get_num_interior_rings(shapes) == 0)
    lengths = np.where(is_ring, shapely.get_num_coordinates(shapes), 0)
    hashes = np.zeros(len(shapes), np.uint64)
    rings: dict[int, Array] = {}
    for length in np.unique(lengths[lengths > 3]).tolist():
        rows = np.flatnonzero(lengths == length)
        outlines = canonical(shapely.get_coordinates(shapes[rows]).reshape(len(rows), length, 2)[:, :-1])
        hashes[rows] = hashes_of(outlines)
        rings.update(zip(rows.tolist(), outlines, strict=True))
    return hashes, rings


def keys_among(hashes: Array, known: Array) -> Array:
    """For each outline, the known key that it has under some class, or 0."""
    candidates = keys_of(hashes[:, None], np.arange(UNCLASSIFIED + 1))
    return np.asarray(np.where(np.isin(candidates, known), candidates, np.uint64(0)).max(axis=1, initial=0))


def read_shapes(items: Sequence[Item]) -> Array:
    """In Cytomine's frame."""
    shapes = from_wkt([item["location"] for item in items])
    if shapely.is_missing(shapes).any():
        raise SlideError("Cytomine sent an annotation whose outline cannot be read")
    # Here and not only on repair, since a scribble's area can cancel out and pass for a nucleus's.
    for shape in shapes[shapely.get_num_coordinates(shapes) > FEW_VERTICES]:
        check_outline(shape)
    return shapes


def shapes_of(items: Sequence[Item], height: int) -> Array:
    return flipped_shapes(read_shapes(items), height)


class Image:
    """A snapshot: making one lists the image's annotations."""

    def __init__(self, project: Project, info: Item, record: PushRecord, mpp: tuple[float, float], marker: str) -> None:
        self._project, self._record, self.kind = project, record, kind_on_platform(record.ledger, marker)
        self._largest_nucleus = LARGEST_NUCLEUS_UM2 / math.prod(mpp)
        server, senders = project.server, set(record.pushes["user"].tolist())
        if project.hides_layers and senders - {server.user["id"]}:
            raise SlideError("the project hides the layer that holds its nuclei from this account: sync as a manager")
        items = {item["id"]: item for item in server.annotations(info["id"])}
        if server.generation == LEGACY:
            items |= self._jobs_annotations(info["id"], senders - project.people.keys())
        self.reviews = {item["parentIdent"]: item for item in server.annotations(info["id"], reviewed="true")}
        # A reviewed copy outlives its draft.
        for draft in self.reviews.keys() - items.keys():
            review = self.reviews[draft]
            items[draft] = {"id": draft, "user": review["user"], "location": review["location"], "heir": review}
        known = set(record.pushes["id"].tolist())
        # Of two copies of one nucleus, the first is kept, so the one that the record names goes first.
        self.items = sorted(items.values(), key=lambda item: (item["id"] not in known, item["id"]))
        self.shapes = shapes_of([self.reviews.get(item["id"], item) for item in self.items], info["height"])
        self._hashes, self._rings = outlines_in(self.shapes)
        self.ids = np.array([item["id"] for item in self.items], np.int64)
        self.users = np.array([item["user"] for item in self.items], np.int64)
        self.pushes = self._identify()
        """By row, with key 0 where it is not ours."""
        self.keys = self.pushes["key"]
        self.terms = project.terms | self._renamed_terms()
        self.marks = {
            row: (self.shapes[row], code)
            for row in np.flatnonzero(self.keys == 0).tolist()
            if (code := mark_of(", ".join(self.term_names(row)), self.shapes[row], math.prod(mpp), self.kind))
        }

    def _jobs_annotations(self, image: int, users: Collection[int]) -> dict[int, Item]:
        """Each job has a layer of its own, which is listed only on request, and goes when the job is deleted."""
        items = self._project.server.annotations(image, includeAlgo="true") if users else []
        return {item["id"]: item for item in items if item["user"] in users}

    def _identify(self) -> Array:
        """Ours are those that the record names, and any with one of our outlines that arrived without our hearing."""
        pushes = self._record.pushes
        by_id, by_key = ({value: row for row, value in enumerate(pushes[name].tolist())} for name in ("id", "key"))
        unheard = np.where(np.isin(self.users, pushes["user"]), keys_among(self._hashes, pushes["key"]), np.uint64(0))
        pairs = zip(self.ids.tolist(), unheard.tolist(), strict=True)
        rows = np.array([by_id.get(number, by_key.get(key, -1)) for number, key in pairs], int)
        return np.asarray(np.append(pushes, np.zeros(1, PUSH))[rows])

    def _renamed_terms(self) -> dict[int, str]:
        """A term that we sent as a grade keeps that meaning under a name that we do not know."""
        pushes, names = self._record.pushes, self._project.terms
        sent = set(zip(pushes["term"].tolist(), pushes["class"].tolist(), strict=True))
        return {
            term: CLASSES[grade] for term, grade in sent if term in names and meaning_of(names[term], self.kind) < 0
        }

    def owner(self, row: int) -> Owner:
        return Owner.of(self.items[row].get("heir", self.items[row]))

    def find_notes(self, rows: Array) -> bool:
        """Whether people hung anything on those nuclei, which are theirs from then on."""
        look = partial(has_notes, self._project.server)
        noted = rows[np.array(list(ordered_map(look, map(self.owner, rows.tolist()), CONNECTIONS)), bool)]
        if len(noted):
            self.pushes["has_notes"][noted] = True
            del self.present, self._nuclei
        return len(noted) > 0

    @cached_property
    def digest(self) -> str:
        state = [
            (item["id"], item["location"], terms_by_user(item), item.get("nbComments"))
            for item in (*self.items, *self.reviews.values())
        ]
        return hashlib.sha256(orjson.dumps([sorted(state), list(self._project.terms.items())])).hexdigest()

    @cached_property
    def ledger(self) -> Ledger | None:
        """Nuclei whose term was deleted from the ontology, or whose job's whole layer was, are due to be sent again."""
        ledger, pushes = self._record.ledger, self._record.pushes
        if ledger is None:
            return None
        entries = ledger.entries.copy()
        states, lost_term = entries["state"], ~np.isin(pushes["term"], [0, *self.terms])
        states[np.isin(entries["key"], pushes["key"][lost_term]) & (states == PUSHED)] = OUTDATED
        if self._project.server.generation == LEGACY:
            is_gone = ~np.isin(pushes["user"], self.users) & ~np.isin(pushes["user"], list(self._project.people))
            states[np.isin(entries["key"], pushes["key"][is_gone]) & (states != DELETED)] = PENDING
        return replace(ledger, entries=entries)

    def term_names(self, row: int) -> list[str]:
        """The reviewed copy's, if there is one."""
        item = self.reviews.get(self.items[row]["id"], self.items[row])
        return sorted({self.terms.get(term, str(term)) for term, _ in terms_by_user(item)})

    @cached_property
    def _is_region(self) -> Array:
        areas = shapely.area(self.shapes)
        is_region = (areas > self._largest_nucleus) & (self.keys == 0)
        for row in np.flatnonzero((areas > 0) & ~is_region & (self.keys == 0)).tolist():
            is_region[row] = any(map(is_ignored, self.term_names(row)))
        is_region[list(self.marks)] = False
        return np.asarray(is_region)

    def regions(self, chosen: Collection[str]) -> dict[int, Region]:
        """By row. Of several terms, the one that counts is `Ignore`, else a chosen one, else one that is not tumour."""
        regions = {}
        for row in sorted(np.flatnonzero(self._is_region).tolist(), key=lambda row: self.ids[row]):
            term = min(
                self.term_names(row),
                key=lambda name: (not is_ignored(name), name not in chosen, name.lower() in TUMOUR_CLASSES),
                default="",
            )
            shape = repaired(self.shapes[row]).normalize()
            regions[row] = Region(f"{term or 'region'} {self.ids[row]}", shape, term, str(self.ids[row]))
        return regions

    @property
    def reviewed(self) -> dict[str, str]:
        """By a region's id, that of its reviewed copy. Reviewing it again makes a new one."""
        regions = self.ids[self._is_region].tolist()
        return {str(number): str(self.reviews[number]["id"]) for number in regions if number in self.reviews}

    def votes(self, row: int) -> list[tuple[int, int]]:
        """People's (term, user) on a nucleus: all but the term that we sent it with."""
        sent = (int(self.pushes["term"][row]), self.items[row]["user"])
        return [vote for vote in terms_by_user(self.items[row]) if vote != sent]

    def verdict(self, row: int) -> tuple[int, bool, bool]:
        """A nucleus's class, whether nobody has touched its terms, and whether readers are split over it.

        The class is the reviewed one, else that of most readers, else ours.
        """
        item, terms, sent = self.items[row], self.terms, self.pushes[row]
        review, votes = self.reviews.get(item["id"]), self.votes(row)
        deciding = terms_by_user(review) if review else votes or terms_by_user(item)
        meanings = Counter(meaning_of(terms.get(term, "?"), self.kind) for term, _ in deciding)
        if not deciding and sent["term"] and sent["term"] not in terms:
            meanings[int(sent["class"])] = 1
        # "Tumour" beside a grade only says what kind of cell has that grade.
        ranked = (meanings - Counter({AS_FOUND: meanings[AS_FOUND]}) or meanings).most_common(2) or [(UNCLASSIFIED, 0)]
        is_split = len(ranked) > 1 and ranked[0][1] == ranked[1][1]
        is_touched = review or votes or item.get("nbComments") or sent["has_notes"]
        return AS_FOUND if is_split else ranked[0][0], not is_touched, is_split

    @cached_property
    def _nuclei(self) -> tuple[Array, Array]:
        """The rows of nuclei, and their verdicts. Lines, and points with no grade, are only marks."""
        rows = np.flatnonzero(~self._is_region)
        verdicts = np.array([self.verdict(row) for row in rows.tolist()], int).reshape(-1, 3)
        is_point = (shapely.get_type_id(self.shapes[rows]) == 0) & (
            np.isin(verdicts[:, 0], list(GRADES.values())) | (verdicts[:, 2] > 0)
        )
        is_nucleus = (
            (shapely.area(self.shapes[rows]) > 0) & ((self.keys[rows] > 0) | (verdicts[:, 0] != NOT_COUNTED))
        ) | is_point
        return rows[is_nucleus], verdicts[is_nucleus]

    def row_of(self, present: Array) -> Array:
        return np.asarray(self._nuclei[0][present])

    @property
    def disputed(self) -> Array:
        """The centres of nuclei over which readers are evenly split."""
        return np.asarray(self.present.centres[self._nuclei[1][:, 2] > 0])

    @cached_property
    def present(self) -> Present:
        rows, verdicts = self._nuclei
        shapes, keys = self.shapes[rows], self.keys[rows]

        def readings(chosen: Array) -> dict[str, Array]:
            table = np.where(keys[chosen, None] > 0, self.pushes["readings"][rows[chosen]], np.float32(np.nan))
            return dict(zip(READINGS, table.T, strict=True))

        def outlines(chosen: Array) -> tuple[Array, Array]:
            rings = np.array([self._rings[row] for row in rows[chosen].tolist()])
            return rings, areas_and_centres(rings)[1]

        return Present(
            kind=self.kind,
            keys=keys,
            hashes=self._hashes[rows],
            classes=verdicts[:, 0],
            is_as_pushed=verdicts[:, 1] > 0,
            is_by_hand=np.ones(len(rows), bool),
            centres=shapely.get_coordinates(shapely.centroid(shapes)),
            areas=shapely.area(shapes),
            parents=None,
            outlines=outlines,
            shapes=lambda chosen: shapes[chosen],
            readings=readings,
        )
