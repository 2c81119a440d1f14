"""Brings an image's nuclei to a planned state exactly once, whatever fails on the way.

The record is saved first, with the new nuclei marked pending, and again when all have been seen on the
server. A later run, on any machine, can then tell a nucleus that never arrived from one that was deleted.
"""

import itertools
import re
from dataclasses import replace

import numpy as np

from histolink.arrays import Array
from histolink.cells import READINGS, UNCLASSIFIED
from histolink.platforms.cytomine.frame import well_known_text
from histolink.platforms.cytomine.image import Image, keys_among, outlines_in, shapes_of, terms_by_user
from histolink.platforms.cytomine.project import Project
from histolink.platforms.cytomine.record import PUSH, RecordFile
from histolink.platforms.cytomine.server import CURRENT, Item
from histolink.platforms.cytomine.transport import reason_in
from histolink.platforms.ledger import PENDING
from histolink.platforms.reconcile import Outcome

# A current server renders a crop for each annotation, so a large batch would outlast any timeout.
_BATCH, _BATCH_ON_CURRENT = 200, 50


def _pushes_of(project: Project, image: Image, outcome: Outcome) -> tuple[Array, Array]:
    """The records of our nuclei that are on the server, and of those to be sent."""
    rows = np.flatnonzero(image.keys > 0)
    there, new = image.pushes[rows], np.zeros(len(outcome.add), PUSH)
    there["id"], there["user"] = image.ids[rows], image.users[rows]
    new["key"], new["user"], new["class"] = outcome.add_keys, project.server.user["id"], outcome.add.classes
    if (is_graded := new["class"] != UNCLASSIFIED).any():
        new["term"][is_graded] = np.array(project.grade_terms(outcome.add.kind))[new["class"][is_graded]]
    new["readings"] = np.column_stack(
        [outcome.add.measurements.get(name, np.full(len(new), np.nan)) for name in READINGS]
    )
    return there, new


def _upload(project: Project, info: Item, outcome: Outcome, terms: list[int], before: Array) -> Array:
    """Returns the annotation id of each new nucleus. `before` are the ids that were there already."""
    server, cells, keys = project.server, outcome.add, outcome.add_keys
    locations = well_known_text(cells, info["height"])
    size = _BATCH_ON_CURRENT if server.generation == CURRENT else _BATCH
    arrived: dict[int, int] = {}
    unconfirmed: set[int] = set()
    requests = itertools.count()

    def missing() -> list[list[int]]:
        if unconfirmed:
            items = sorted(server.annotations(info["id"], user=server.user["id"]), key=lambda item: item["id"])
            items = list(itertools.compress(items, ~np.isin([item["id"] for item in items], before)))
            found = keys_among(outlines_in(shapes_of(items, info["height"]))[0], keys).tolist()
            # A request that timed out can still land after its repeat.
            copies = [
                item
                for item, key in zip(items, found, strict=True)
                if key and arrived.setdefault(key, item["id"]) != item["id"]
            ]
            server.delete(f"annotation/{item['id']}.json" for item in copies if len(terms_by_user(item)) <= 1)
        rows = [row for row, key in enumerate(keys.tolist()) if key not in arrived]
        return [rows[start : start + size] for start in range(0, len(rows), size)]

    def send(rows: list[int]) -> object:
        unconfirmed.add(request := next(requests))
        items = [
            {"location": locations[row], "image": info["id"], "term": [terms[row]] if terms[row] else []}
            for row in rows
        ]
        reply = server.http.json("POST", "annotation.json", json=items)
        # The ids are only in the message, and can be matched to what was sent only if all were saved.
        listed = re.fullmatch(r"\w+ ([\d,]+) added\.?", reason_in(reply))
        if listed and len(ids := listed[1].split(",")) == len(rows):
            arrived.update(zip(keys[rows].tolist(), map(int, ids), strict=True))
            unconfirmed.remove(request)
        return reply

    server.create(missing, send, "the nuclei")
    return np.array([arrived[key] for key in keys.tolist()], np.int64)


def push_nuclei(project: Project, info: Item, file: RecordFile, image: Image, outcome: Outcome) -> None:
    there, new = _pushes_of(project, image, outcome)
    removed = image.ids[image.row_of(outcome.remove)]
    if len(new) or len(removed):
        entries = outcome.ledger.entries.copy()
        entries["state"][np.isin(entries["key"], outcome.add_keys)] = PENDING
        file.save(
            replace(file.record, ledger=replace(outcome.ledger, entries=entries), pushes=np.concatenate([there, new]))
        )
        project.server.delete(f"annotation/{number}.json" for number in removed.tolist())
        new["id"] = _upload(project, info, outcome, new["term"].tolist(), image.ids)
    file.save(
        replace(file.record, ledger=outcome.ledger, pushes=np.concatenate([there[~np.isin(there["id"], removed)], new]))
    )
