"""`qupath pull`: a project's regions and corrected nuclei as a dataset folder, and its objects as GeoJSON."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from histolink.markers.names import parse_marker
from histolink.meanings import is_no_nucleus, label_of, meaning_of
from histolink.options import AnyPath, as_classes
from histolink.platforms.marks import marks_in
from histolink.platforms.proposals import DESCRIPTION, PROPOSED, region_origin, seal
from histolink.platforms.pulling import by_review, labelled_zones, pull_into
from histolink.platforms.qupath.features import write_features
from histolink.platforms.qupath.image import Image, has_regions, marker_of
from histolink.platforms.qupath.locate import Locator, file_name, open_entry
from histolink.platforms.qupath.objects import PREFIX, TILE, Store
from histolink.platforms.qupath.project import Entry, Project
from histolink.platforms.qupath.stores import open_store
from histolink.platforms.reconcile import Plan
from histolink.regions import Zone
from histolink.results.dataset_writer import DatasetWriter, Labels
from histolink.runs import Run
from histolink.slides.pixel_size import parse_mpp, pixel_size


def _zones(image: Image, plan: Plan) -> Iterator[tuple[Zone, Labels]]:
    """Other tools' detections are used only where none is ours."""
    hierarchy, kind = image.data.hierarchy, plan.present.kind
    names = np.array(hierarchy.class_names, object)[hierarchy.classes]
    rows, centres = image.others(plan.ours)
    others, zones = plan.zoning.members(centres)
    for index, (zone, labels) in enumerate(
        labelled_zones(plan, image.ledger, names[image.row_of(np.arange(len(plan.present.keys)))])
    ):
        theirs = rows[others[zones == index]]
        theirs = theirs[(hierarchy.kinds[theirs] != TILE) & ("machine" not in labels.origins)]
        theirs = theirs[np.array([not is_no_nucleus(name) for name in names[theirs]], bool)]
        classes = np.array([label_of(meaning_of(name, kind), name, kind) for name in names[theirs]], object)
        extra = Labels(image.shapes(theirs), classes, np.full(len(theirs), "other tool", object), np.empty((0, 3)))
        yield zone, Labels(*map(np.concatenate, zip(extra, labels, strict=True)))


def _add_readings(
    dataset: DatasetWriter, entry: Entry, region: str, reader: str | None, values: Mapping[str, object]
) -> None:
    """QuPath names its own measurements as "Positive %" and "H-score", so only metadata is taken for a person's."""
    about = {"slide": entry.name, "image": entry.id, "region": region, "reader": reader}
    for name, value in values.items():
        is_ours = name.startswith(PREFIX) or name == PROPOSED or value == DESCRIPTION
        if not is_ours and name.lower() not in ("reader", "reviewed"):
            dataset.readings.append(about | {"score": name, "value": value})


def _pull_image(
    entry: Entry,
    store: Store,
    locator: Locator,
    classes: Sequence[str],
    mpp: tuple[float, float] | None,
    marker: str | None,
    dataset: DatasetWriter,
) -> str:
    data = store.read(entry)
    _add_readings(dataset, entry, "all", entry.metadata.get("reader"), entry.metadata)
    write_features(dataset.folder / f"{entry.id}.geojson", data.hierarchy if data else None)
    objects = f"{len(data.hierarchy.kinds) if data else 0:,} objects"
    if data is None or not has_regions(data):
        return objects
    with open_entry(entry, locator.find(entry)) as slide:
        mpp = pixel_size(slide.mpp, mpp)
        image = Image(
            data, slide.bounds[:2], mpp, lambda ledger: marker or marker_of(entry, data, ledger, slide.title)[0]
        )
        fields = 0
        plan = image.plan(classes, reviewed=image.reviewed(entry))
        drawn = [mark for row, mark in image.marks.items() if not any(image.annotations[row].roi.plane[1:])]
        marks = marks_in(plan.zoning.zones, drawn, entry.name)
        for zone, labels, parts in by_review(plan, entry.name, _zones(image, plan)):
            annotation = image.annotations[image.rows[zone.region.id]]
            metadata = image.metadata_of(zone.region.id, entry)
            _add_readings(dataset, entry, zone.region.name, metadata.get("reader"), annotation.metadata)
            sealed = annotation.metadata.get(PROPOSED)
            is_untouched = bool(sealed) and sealed == seal(annotation.roi.shape, annotation.class_name)
            about = {
                "region_origin": region_origin(is_untouched_proposal=is_untouched),
                "group": zone.region.patient or entry.patient or file_name(entry),
                "slide": entry.name,
                "entry": entry.id,
                "marker": image.ledger.marker
                if image.ledger
                else marker or entry.metadata.get("marker") or image.marker,
                "reader": metadata.get("reader"),
            }
            for part, is_reviewed in parts:
                about["reviewed"] = is_reviewed
                fields += dataset.add_region(str(entry.id), slide, mpp, part, labels, about, marks)
    return f"{objects}, {fields} fields"


def qupath_pull(
    project: AnyPath,
    output: AnyPath,
    *,
    slides: AnyPath | Sequence[AnyPath] = (),
    roi_classes: str | Sequence[str] = (),
    mpp: str | float | Sequence[float] | None = None,
    marker: str | None = None,
    via: str = "native",
) -> Run:
    """Write a project's regions, with their nuclei as people have corrected them, as a dataset folder.

    An image whose slide cannot be found is a failure, but its `<entryID>.geojson` is still written.
    """
    opened = Project(Path(project))
    store, locator = open_store(opened, via), Locator(opened, slides)
    given = None if mpp is None else parse_mpp(mpp)
    images = [
        (
            entry.name,
            partial(
                _pull_image, entry, store, locator, as_classes(roi_classes), given, marker and parse_marker(marker)
            ),
        )
        for entry in opened.entries
    ]
    return pull_into(Path(output), images)
