"""`qupath pull`: a project's regions and corrected nuclei as a dataset folder, and its objects as GeoJSON."""

import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

from histolink.cells import CLASS_NAMES
from histolink.options import AnyPath, as_classes
from histolink.platforms.ledger import Ledger
from histolink.platforms.qupath.features import write_features
from histolink.platforms.qupath.image import Image, has_regions, meaning_of
from histolink.platforms.qupath.locate import Locator, file_name, open_entry
from histolink.platforms.qupath.objects import TILE, PathObject, Store
from histolink.platforms.qupath.project import Entry, Project
from histolink.platforms.qupath.stores import open_store
from histolink.platforms.reconcile import POSITIVE, Plan
from histolink.regions import DrawnRegions
from histolink.results.dataset_writer import DatasetWriter, Labels
from histolink.results.new_folder import new_folder
from histolink.runs import Run
from histolink.slides.pixel_size import parse_mpp, pixel_size


def _is_reviewed(entry: Entry, annotation: PathObject) -> bool:
    """A lock does not count, since QuPath sets it by itself."""
    metadata = {key.lower(): value or "" for key, value in annotation.metadata.items()}
    stated = metadata.get("reviewed", entry.metadata.get("reviewed", ""))
    described = re.match(r"\s*reviewed\b", metadata.get("annotation_description", ""), re.IGNORECASE)
    return bool(described) or stated.lower() in ("true", "yes", "1") or ("reviewed" in entry.tags and not stated)


def _class_label(name: str) -> str:
    meaning = meaning_of(name)
    return CLASS_NAMES[meaning] if meaning >= 0 else "positive" if meaning == POSITIVE else name


def _labels(image: Image, plan: Plan, zoning: DrawnRegions) -> list[Labels]:
    """For each zone. Other tools' detections are used only where none is ours."""
    hierarchy, present, ours = image.data.hierarchy, image.present, plan.ours
    names = np.array([_class_label(name) for name in hierarchy.class_names], object)
    other_rows, other_centres = image.others(ours)
    is_nucleus = hierarchy.kinds[other_rows] != TILE
    other_rows, other_centres = other_rows[is_nucleus], other_centres[is_nucleus]
    (nuclei, zones), (others, other_zones) = zoning.members(present.centres[ours]), zoning.members(other_centres)
    labels = []
    for zone in range(len(zoning.zones)):
        rows = ours[nuclei[zones == zone]]
        theirs = other_rows[others[other_zones == zone]] if not present.keys[rows].any() else other_rows[:0]
        origins = [*["other tool"] * len(theirs), *np.where(np.isin(rows, plan.corrected), "reader", "machine")]
        classes = names[hierarchy.classes[np.concatenate([theirs, image.row_of(rows)])]]
        labels.append(
            Labels(np.concatenate([image.shapes(theirs), present.shapes(rows)]), classes, np.array(origins, object))
        )
    return labels


def _pull_image(
    entry: Entry,
    store: Store,
    locator: Locator,
    dataset: DatasetWriter,
    classes: Sequence[str],
    mpp: tuple[float, float] | None,
) -> str:
    data = store.read(entry)
    write_features(dataset.folder / f"{entry.id}.geojson", data.hierarchy if data else None)
    objects = f"{len(data.hierarchy.kinds) if data else 0:,} objects"
    if data is None or not has_regions(data):
        return objects
    with open_entry(entry, locator.find(entry)) as slide:
        mpp = pixel_size(slide.mpp, mpp)
        ledger = Ledger.from_text(data.ledger) if data.ledger else None
        image = Image(data, slide.bounds[:2], mpp, is_scored=True)
        zoning = DrawnRegions(image.regions, classes, lambda _: 0.0)
        plan = Plan(ledger, image.present, zoning, ledger.fingerprint if ledger else "", image.rows)
        fields = 0
        for zone, labels in zip(zoning.zones, _labels(image, plan, zoning), strict=True):
            annotation = image.annotations[image.rows[zone.region.id]]
            about = {
                "group": zone.region.patient or entry.patient or file_name(entry),
                "slide": entry.name,
                "entry": entry.id,
                "marker": ledger.marker if ledger else entry.metadata.get("marker", ""),
                "reviewed": _is_reviewed(entry, annotation),
                "reader": {key.lower(): value for key, value in annotation.metadata.items()}.get("reader")
                or entry.metadata.get("reader", ""),
            }
            fields += dataset.add_region(str(entry.id), slide, mpp, zone, labels, about)
    return f"{objects}, {fields} fields"


def qupath_pull(
    project: AnyPath,
    output: AnyPath,
    *,
    slides: AnyPath | Sequence[AnyPath] = (),
    roi_classes: str | Sequence[str] = (),
    mpp: str | float | Sequence[float] | None = None,
    via: str = "native",
) -> Run:
    """Write a project's regions, with their nuclei as people have corrected them, as a dataset folder.

    An image whose slide cannot be found is a failure, but its `<entryID>.geojson` is still written.
    """
    opened = Project(Path(project))
    store, locator = open_store(opened, via), Locator(opened, slides)
    given = None if mpp is None else parse_mpp(mpp)
    run = Run(Path(output), [], [], [])
    with new_folder(run.output, kind="dataset") as folder:
        dataset = DatasetWriter(folder)
        for entry in opened.entries:
            run.attempt(
                entry.name, partial(_pull_image, entry, store, locator, dataset, as_classes(roi_classes), given)
            )
        dataset.finish()
    return run
