"""`qupath push`: give a project's nuclei the classes that a reviewer decided on."""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import partial

import numpy as np
import shapely
from shapely.affinity import translate

from histolink.arrays import Array
from histolink.errors import SlideError
from histolink.kinds import Kind
from histolink.meanings import label_of, meaning_of
from histolink.options import AnyPath
from histolink.platforms.corrections import pairs_within
from histolink.platforms.present import LARGEST_NUCLEUS_UM2
from histolink.platforms.qupath.image import Image, marker_of
from histolink.platforms.qupath.native_store import NativeStore
from histolink.platforms.qupath.objects import TILE
from histolink.platforms.qupath.project import argb
from histolink.platforms.qupath.target import PushTarget
from histolink.platforms.relabel import Relabel, relabel_each, spelled
from histolink.platforms.relabel_plan import IDLE, MACHINE, Mark, RelabelPlan, is_graded, roles_in
from histolink.runs import Run

_REACH_UM = 2 * math.sqrt(LARGEST_NUCLEUS_UM2)
_SHARED = "among several points of one annotation"


def _marks(image: Image, origin: tuple[int, int], relabels: Sequence[Relabel], reach: float) -> Iterator[Mark]:
    """Those near a decision, since an image may hold millions."""
    hierarchy, present, plan = image.data.hierarchy, image.present, image.plan(())
    labels = [label_of(meaning_of(name, present.kind), name, present.kind) for name in hierarchy.class_names]
    places = np.array([(relabel.x, relabel.y) for relabel in relabels])

    def near(centres: Array) -> Array:
        return np.unique(pairs_within(centres, places, np.full(len(places), reach))[0])

    def marks(rows: Array, shapes: Array, roles: Array) -> Iterator[Mark]:
        for row, shape, role in zip(rows.tolist(), shapes, roles.tolist(), strict=True):
            whole = image.annotations[row].roi.shape if row in image.annotations else shape
            is_shared = not shape.area and shapely.get_num_geometries(whole) > 1
            yield Mark(row, shape, labels[hierarchy.classes[row]], role, _SHARED if is_shared else "")

    ours = plan.ours[near(present.centres[plan.ours])]
    yield from marks(image.row_of(ours), present.shapes(ours), roles_in(plan)[ours])

    rows, centres = image.others(plan.ours)
    others = near(centres)
    others = others[hierarchy.kinds[rows[others]] != TILE]
    # A pull takes other tools' detections only where there are none of ours.
    synced = shapely.union_all(list(image.ledger.regions.values()) if image.ledger else [])
    roles = np.where(shapely.intersects_xy(synced, *centres[others].T), IDLE, MACHINE)
    yield from marks(rows[others], image.shapes(rows[others]), roles)

    for row, item in image.annotations.items():
        shape = item.roi.shape
        if shapely.get_num_coordinates(shape) == 1 and not is_graded(item.class_name, present.kind):
            yield Mark(row, translate(shape, *origin), labels[hierarchy.classes[row]], IDLE)


def _class_for(label: str, was: str, kind: Kind, listed: dict[str, int]) -> tuple[str, int]:
    """Its name and colour. A new grade leaves a base class as it is, as in `Tumor: 2+`."""
    name, colour = spelled(label, kind, kind.qupath_classes, listed)
    if is_graded(label, kind) and is_graded(was, kind):
        name = "".join([*was.rpartition(": ")[:2], name])
    return name, listed.get(name, argb(colour))


def _relabel_entry(target: PushTarget, number: int, relabels: Sequence[Relabel], *, dry_run: bool) -> str:
    project, entry, store = target.project, target.entries[number], NativeStore()
    if (data := store.read(entry)) is None:
        raise SlideError("it has no objects in this project: sync it first")
    bounds, mpp, title = target.measure(entry)
    origin = bounds[:2]
    image = Image(data, origin, mpp, lambda ledger: marker_of(entry, data, ledger, title)[0])
    kind, hierarchy = image.present.kind, data.hierarchy
    plan = RelabelPlan(relabels, list(_marks(image, origin, relabels, _REACH_UM / min(mpp))), kind, mpp)
    ledger, listed = plan.ledger_after(image.ledger), project.listed_classes()
    classes = {
        row: _class_for(label, hierarchy.class_names[hierarchy.classes[row]], kind, listed)
        for row, label in plan.changes.items()
    }
    if (classes or ledger) and not dry_run:
        store.check_writable(entry)
        store.reclassify(entry, data, classes, ledger.to_text() if ledger else None)
        project.list_classes(dict(classes.values()))
    return plan.summary(dry_run=dry_run)


def relabel_project(
    project: AnyPath,
    relabels: Iterable[Relabel],
    *,
    slides: AnyPath | Sequence[AnyPath] = (),
    mpp: str | float | Sequence[float] | None = None,
    dry_run: bool = False,
) -> Run:
    """Change the classes of nuclei in a QuPath project, and log for each image what became of its decisions."""
    target = PushTarget(project, slides, mpp)
    return relabel_each(target.project.folder, relabels, target.names, partial(_relabel_entry, target, dry_run=dry_run))
