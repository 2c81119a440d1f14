"""`qupath create`: a new project from a result folder, which later syncs carry on from."""

import json
import uuid
from functools import partial
from pathlib import Path
from typing import Any

import shapely

from histolink.cells import Cells
from histolink.errors import InputError
from histolink.markers.names import OUTLINES_ONLY
from histolink.options import AnyPath
from histolink.platforms.qupath import java_objects
from histolink.platforms.qupath.image import Image
from histolink.platforms.qupath.native_store import NativeStore
from histolink.platforms.qupath.project import PROJECT_FILE, Project, argb, to_uri, write_project
from histolink.platforms.qupath.safety import FIRST_BACKUP
from histolink.platforms.qupath.stores import push
from histolink.results.folder import Record, ResultFolder
from histolink.results.new_folder import new_folder
from histolink.results.parquet import read_cells
from histolink.runs import Run
from histolink.settings import stored_profile
from histolink.slides.slide import Box
from histolink.slides.stains import DAB, HAEMATOXYLIN

_OPENSLIDE = "qupath.lib.images.servers.openslide.OpenslideServerBuilder"
_BIO_FORMATS = "qupath.lib.images.servers.bioformats.BioFormatsServerBuilder"
_REGION_COLOUR = argb((200, 0, 0))


def _builder(record: Record) -> dict[str, Any]:
    path, bounds = Path(record["source"]), Box(**record["bounds"])
    by_openslide = record["by_openslide"]
    builder = {
        "builderType": "uri",
        "providerClassName": _OPENSLIDE if by_openslide else _BIO_FORMATS,
        "uri": to_uri(path),
        "args": [] if by_openslide else ["--series", str(record["series"])],
    }
    # QuPath refuses an image whose pixel type is not the one recorded, and other types depend on its reader.
    if not (by_openslide or record["is_rgb8"]):
        return builder
    is_whole = [bounds.width, bounds.height] == record["levels"][0][:2]
    levels = [
        {
            "downsample": float(scale),
            "width": width if is_whole else int(bounds.width / scale),
            "height": height if is_whole else int(bounds.height / scale),
        }
        for width, height, scale in record["levels"]
    ]
    calibration = {
        name: {"value": size, "unit": "µm"}
        for name, size in zip(("pixelWidth", "pixelHeight"), record["mpp"], strict=True)
    }
    metadata = {
        **{"name": path.name, "width": bounds.width, "height": bounds.height, "sizeZ": 1, "sizeT": 1},
        **{"channelType": "DEFAULT", "isRGB": True, "pixelType": "UINT8", "levels": levels},
        "channels": [
            {"name": name, "color": argb(colour)}
            for name, colour in (("Red", (255, 0, 0)), ("Green", (0, 255, 0)), ("Blue", (0, 0, 255)))
        ],
        "pixelCalibration": calibration
        | {"zSpacing": {"value": 1.0, "unit": "z-slice"}, "timeUnit": "SECONDS", "timepoints": []},
        **{"preferredTileWidth": 512, "preferredTileHeight": 512},
    }
    return builder | {"metadata": metadata}


def _entry(number: int, record: Record) -> dict[str, Any]:
    marker, patient = record["settings"]["marker"], record["rows"][-1]["patient"]
    return {
        "serverBuilder": _builder(record),
        "entryID": number,
        "randomizedName": str(uuid.uuid4()),
        "imageName": record["key"],
        "metadata": ({"marker": marker} if marker != OUTLINES_ONLY else {}) | ({"patient": patient} if patient else {}),
    }


def _regions_file(record: Record, builder: dict[str, Any], ids: list[str]) -> bytes:
    origin = Box(**record["bounds"])[:2]
    annotations = []
    for identity, region in zip(ids, record["regions"], strict=True):
        shape = shapely.set_precision(
            shapely.transform(shapely.from_wkt(region["wkt"]), lambda points: points - origin), 0.01
        )
        # A later sync must see the same regions as tumour without being told their classes.
        class_name = "Tumor" if region["tumour"] else region["class"] or "Tissue"
        annotations.append(java_objects.annotation(identity, region["name"], class_name, _REGION_COLOUR, shape))
    stains = {"Name": "H-DAB default", "Stain 1": "Hematoxylin", "Values 1": "{} {} {}".format(*HAEMATOXYLIN)}
    stains |= {"Stain 2": "DAB", "Values 2": "{} {} {}".format(*DAB), "Background": "255 255 255"}
    image_type = "BRIGHTFIELD_OTHER" if record["settings"]["marker"] == OUTLINES_ONLY else "BRIGHTFIELD_H_DAB"
    return java_objects.data_file(java_objects.server_text(builder), image_type, json.dumps(stains), annotations)


def _fill(project: Project, number: int, record: Record, results: Path) -> str:
    entry, store, marker = project.entries[number], NativeStore(), record["settings"]["marker"]
    ids = [str(uuid.uuid4()) for _ in record["regions"]]
    entry.folder.mkdir(parents=True)
    entry.data_file.write_bytes(_regions_file(record, entry.builder, ids))
    data = store.read(entry)
    assert data is not None
    image = Image(data, Box(**record["bounds"])[:2], record["mpp"], lambda _: marker)
    plan = image.plan((), record["nuclei_fingerprint"], profile=stored_profile(record["settings"]["profile"]))
    zoning = plan.zoning
    found = Cells.join(
        [read_cells(results / record["key"] / name) for name in record["files"] if name.endswith(".parquet")]
    )
    outcome = plan.finish(found, image.store, marker, record["mpp"])
    rows = dict(zip(ids, record["rows"], strict=False))
    push(store, project, entry, image, outcome, plan, [rows[zone.region.id] for zone in zoning.zones])
    (entry.folder / FIRST_BACKUP).unlink()
    return f"{len(outcome.add):,} nuclei in {len(zoning.zones)} regions"


def qupath_create(results: AnyPath, project: AnyPath) -> Run:
    """Make a QuPath project, in a new or empty folder, of the slides in a result folder from `prelabel`."""
    source, folder = ResultFolder(Path(results)), Path(project)
    name = folder.name if folder.suffix == ".qpproj" else PROJECT_FILE
    folder = folder.parent if folder.suffix == ".qpproj" else folder
    records = [record for record in source.records().values() if record["finished"]]
    if not records:
        raise InputError(f"{results} holds no finished slide: give the -o folder of histolink prelabel")
    for record in records:
        if "nuclei_fingerprint" not in record:
            raise InputError(f"{results} is from a sync, so its nuclei and their corrections are already in a project")
        if not source.current(record["key"]):
            raise InputError(
                f"the files in {source.path / record['key']} are missing or changed: run histolink prelabel again"
            )
    run = Run(folder, [], [], [])
    with new_folder(folder) as draft:
        write_project(
            draft / name, folder.resolve() / name, [_entry(number, record) for number, record in enumerate(records, 1)]
        )
        opened = Project(draft)
        for number, record in enumerate(records):
            run.attempt(record["key"], partial(_fill, opened, number, record, source.path))
        opened.list_classes({"Tumor": _REGION_COLOUR})
    return run
