"""The steps that a pull takes on any platform."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import shapely

from histolink.arrays import Array
from histolink.meanings import NOT_COUNTED, is_no_nucleus, is_undecided, label_of
from histolink.platforms.ledger import Ledger
from histolink.platforms.reconcile import Plan
from histolink.platforms.reviews import overlap, within, without
from histolink.regions import Zone
from histolink.results.dataset_writer import DatasetWriter, Labels
from histolink.results.new_folder import new_folder
from histolink.runs import Run

_log = logging.getLogger(__name__)


def _reshaped(zone: Zone, shape: shapely.Geometry) -> Zone:
    return replace(zone, region=replace(zone.region, shape=shape))


def labelled_zones(plan: Plan, ledger: Ledger | None, class_names: Array) -> Iterator[tuple[Zone, Labels]]:
    """Each zone with our nuclei and people's. `class_names` are the platform's, for the rows of `Present`."""
    present, ours = plan.present, plan.ours
    others = ours[present.classes[ours] == NOT_COUNTED]
    is_rejected = np.array([is_no_nucleus(name) for name in class_names[others]], bool)
    is_left_out = np.array([is_undecided(name) for name in class_names[others]], bool)
    rejected, unlabelled = others[is_rejected], shapely.union_all(present.shapes(others[is_left_out & ~is_rejected]))
    radii = np.concatenate([plan.deletion_radii, np.sqrt(present.areas[rejected] / np.pi)])
    deleted = np.column_stack([np.concatenate([plan.deletions, present.centres[rejected]]), radii])
    ours = np.setdiff1d(ours, others[is_left_out])
    nuclei, zones = plan.zoning.members(present.centres[ours])
    synced = shapely.union_all(list(ledger.regions.values()) if ledger else [])
    for index, zone in enumerate(plan.zoning.zones):
        rows = ours[nuclei[zones == index]]
        # Where a region has outgrown what was synced, the rest has no nuclei yet, and is not background.
        if plan.stale[index] and present.keys[rows].any():
            zone = _reshaped(zone, shapely.intersection(zone.region.shape, synced))
        zone = _reshaped(zone, without(zone.region.shape, unlabelled))
        classes = np.array(
            [
                label_of(*pair, present.kind)
                for pair in zip(present.classes[rows].tolist(), class_names[rows], strict=True)
            ],
            object,
        )
        origins = np.where(np.isin(rows, plan.corrected), "reader", "machine").astype(object)
        yield zone, Labels(present.shapes(rows), classes, origins, deleted)


def _by_review(plan: Plan, zone: Zone, labels: Labels) -> list[tuple[Zone, bool]]:
    shape, held = zone.region.shape, plan.reviews.held.get(zone.region.id)
    if held is None:
        # A mark may stand for labels that are not ours. With none at all, it does not say that there are no nuclei.
        is_labelled = len(labels.origins) > 0 and "machine" not in labels.origins
        return [(zone, is_labelled and zone.region.id in plan.reviewed)]
    parts = (within(shape, held), True), (without(shape, held), False)
    return [(_reshaped(zone, part), is_reviewed) for part, is_reviewed in parts if overlap(part, shape)]


def by_review(
    plan: Plan, slide: str, zones: Iterable[tuple[Zone, Labels]]
) -> Iterator[tuple[Zone, Labels, list[tuple[Zone, bool]]]]:
    """Each zone with its parts, and whether each is reviewed. A mark does not cover nuclei that came after it."""
    uncovered = []
    for zone, labels in zones:
        parts = _by_review(plan, zone, labels)
        if zone.region.id in plan.reviewed and not all(is_reviewed for _, is_reviewed in parts):
            uncovered.append(zone.region.id)
        yield zone, labels, parts
    if uncovered:
        _log.warning(
            "%s: where the reviewed mark of %s came before the nuclei, they are pulled as not reviewed; "
            "once they are there and checked, take the mark off, sync, and set it again",
            slide,
            plan.names_of(uncovered),
        )


def pull_into(
    output: Path,
    images: Sequence[tuple[str, Callable[[DatasetWriter], str]]],
    finish: Callable[[Path], None] = lambda _: None,
) -> Run:
    """Write a dataset folder from each image's name and the function that adds it."""
    run = Run(output, [], [], [])

    def may_replace() -> bool:
        if run.failures:
            _log.warning("%s was kept as it was, since the new dataset would lack images", output)
        return not run.failures

    with new_folder(output, "dataset", may_replace) as folder:
        dataset = DatasetWriter(folder)
        for name, add in images:
            run.attempt(name, partial(add, dataset))
        dataset.finish()
        finish(folder)
    return run
