"""Choosing a store, and pushing the outcome of a sync through it."""

from collections.abc import Sequence

from histolink.cells import UNCLASSIFIED
from histolink.errors import InputError
from histolink.platforms.qupath.image import Image
from histolink.platforms.qupath.native_store import NativeStore
from histolink.platforms.qupath.objects import Changes, Store
from histolink.platforms.qupath.paquo_store import PaquoStore
from histolink.platforms.qupath.project import Entry, Project
from histolink.platforms.reconcile import Outcome, Plan
from histolink.tally import Row


def open_store(project: Project, via: str) -> Store:
    if via not in ("native", "paquo"):
        raise InputError(f"--via must be native or paquo, not {via!r}")
    return PaquoStore(project) if via == "paquo" else NativeStore()


def push(
    store: Store,
    project: Project,
    entry: Entry,
    image: Image,
    outcome: Outcome,
    plan: Plan,
    rows: Sequence[Row],
) -> Changes | None:
    """None if there was nothing to change."""
    if changes := image.changes(outcome, plan, rows):
        colours = project.class_colours(changes.add.kind)
        if (changes.add.classes != UNCLASSIFIED).any():
            project.list_classes(dict(zip(changes.add.kind.qupath_classes, colours, strict=True)))
        store.write(entry, image.data, changes, colours)
    return changes
