"""The steps that a pull takes on any platform."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import shapely

from histolink.arrays import Array
from histolink.platforms.ledger import Ledger
from histolink.platforms.present import label_of
from histolink.platforms.reconcile import Plan
from histolink.regions import Zone
from histolink.results.dataset_writer import DatasetWriter, Labels
from histolink.results.new_folder import new_folder
from histolink.runs import Run

_log = logging.getLogger(__name__)


def labelled_zones(plan: Plan, ledger: Ledger | None, class_names: Array) -> Iterator[tuple[Zone, Labels]]:
    """Each zone with our nuclei and people's. `class_names` are the platform's, for the rows of `Present`."""
    present, ours = plan.present, plan.ours
    nuclei, zones = plan.zoning.members(present.centres[ours])
    synced = shapely.union_all(list(ledger.regions.values()) if ledger else [])
    for index, zone in enumerate(plan.zoning.zones):
        rows = ours[nuclei[zones == index]]
        # Where a region has outgrown what was synced, the rest has no nuclei yet, and is not background.
        if plan.stale[index] and present.keys[rows].any():
            zone = replace(zone, region=replace(zone.region, shape=shapely.intersection(zone.region.shape, synced)))
        classes = np.array(
            [label_of(*pair) for pair in zip(present.classes[rows].tolist(), class_names[rows], strict=True)], object
        )
        origins = np.where(np.isin(rows, plan.corrected), "reader", "machine").astype(object)
        yield zone, Labels(present.shapes(rows), classes, origins)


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
