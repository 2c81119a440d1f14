"""QuPath's own classes as they are serialized, which is the same from 0.2.3 to 0.7.0."""

import json
import math
import struct
from typing import Any

import numpy as np
import shapely

from histolink.arrays import Array
from histolink.cells import UNCLASSIFIED
from histolink.platforms.qupath.java import scan
from histolink.platforms.qupath.java.compose import (
    BOOLEAN,
    ENUM,
    FLOATS,
    INTEGER,
    OBJECTS,
    Composer,
    JavaClass,
    New,
    array_list,
    hash_map,
    short_text,
)
from histolink.platforms.qupath.objects import (
    ANNOTATION,
    DETECTION,
    JAVA_CLASSES,
    OBJECT_ID,
    READINGS,
    Detections,
    ids_of,
)

_EXTERNAL = scan.EXTERNALIZABLE | scan.BLOCK_DATA
_STRING = "Ljava/lang/String;"
_PLANE = (("c", "I"), ("t", "I"), ("z", "I"))
_FIRST_PLANE = (-1, 0, 0)

_PATH_OBJECT = JavaClass("qupath.lib.objects.PathObject", flags=_EXTERNAL)
_ROI_OBJECT = JavaClass("qupath.lib.objects.PathROIObject", flags=_EXTERNAL, parent=_PATH_OBJECT)
ROOT = JavaClass("qupath.lib.objects.PathRootObject", flags=_EXTERNAL, parent=_PATH_OBJECT)
_ANNOTATION, _DETECTION = (
    JavaClass(JAVA_CLASSES[kind], flags=_EXTERNAL, parent=_ROI_OBJECT) for kind in (ANNOTATION, DETECTION)
)
METADATA = JavaClass("qupath.lib.objects.MetadataMap", flags=_EXTERNAL)
STAINS = JavaClass("qupath.lib.color.ColorDeconvolutionStains", flags=_EXTERNAL)
IMAGE_TYPE = JavaClass("qupath.lib.images.ImageData$ImageType", 0, ENUM.flags, parent=ENUM)
HIERARCHY = JavaClass(
    "qupath.lib.objects.hierarchy.PathObjectHierarchy",
    fields=(("rootObject", "Lqupath/lib/objects/PathObject;"), ("tmaGrid", "Lqupath/lib/objects/hierarchy/TMAGrid;")),
)
_PATH_CLASS = JavaClass(
    "qupath.lib.objects.classes.PathClass",
    fields=(
        ("colorRGB", "Ljava/lang/Integer;"),
        ("name", _STRING),
        ("parentClass", "Lqupath/lib/objects/classes/PathClass;"),
    ),
)
POLYGON = JavaClass("qupath.lib.roi.PolygonROI$SerializationProxy", fields=(*_PLANE, ("x", "[F"), ("y", "[F")))
_GEOMETRY = JavaClass("qupath.lib.roi.GeometryROI$WKBSerializationProxy", fields=(*_PLANE, ("wkb", "[B")))
_MEASUREMENT = JavaClass("qupath.lib.measurements.DoubleMeasurement", fields=(("value", "D"), ("name", _STRING)))
_MEASUREMENTS = JavaClass("qupath.lib.measurements.DefaultMeasurementList", fields=(("list", "Ljava/util/ArrayList;"),))
FLOAT_LIST = JavaClass(
    "qupath.lib.measurements.NumericMeasurementList$FloatList",
    fields=(("values", "[F"),),
    parent=JavaClass(
        "qupath.lib.measurements.NumericMeasurementList$AbstractNumericMeasurementList",
        fields=(("isClosed", "Z"), ("map", "Ljava/util/Map;"), ("names", "Ljava/util/List;")),
    ),
)
_NO_PROBABILITY = struct.pack(">d", math.nan)


def child_count(count: int) -> bytes:
    return struct.pack(">i", count)


def metadata_map(metadata: dict[str, str]) -> New:
    return New(METADATA, items=[New(INTEGER, [1]), list(metadata), list(metadata.values())])


def measurement_list(measurements: dict[str, float]) -> New:
    return New(_MEASUREMENTS, [array_list([New(_MEASUREMENT, [value, name]) for name, value in measurements.items()])])


def path_class(name: str, colour: int) -> New | None:
    derived = None
    for part in filter(None, map(str.strip, name.split(":"))):
        derived = New(_PATH_CLASS, [New(INTEGER, [colour]), part, derived])
    return derived


def annotation(
    identity: str,
    name: str,
    class_name: str,
    colour: int,
    shape: shapely.Geometry,
    metadata: dict[str, str] | None = None,
) -> New:
    roi = New(_GEOMETRY, [*_FIRST_PLANE, np.frombuffer(shapely.to_wkb(shape, byte_order=0), np.uint8)])
    body = [
        name,
        None,
        metadata_map({OBJECT_ID: identity} | (metadata or {})),
        None,
        child_count(0),
        New(BOOLEAN, [False]),
    ]
    return New(_ANNOTATION, items=[*body, path_class(class_name, colour), roi, _NO_PROBABILITY])


def server_text(builder: dict[str, Any]) -> str:
    return json.dumps({"dataVersion": 3, "server": builder})


def data_file(server: str, image_type: str, stains: str | None, annotations: list[New]) -> bytes:
    root = New(ROOT, items=[None, None, None, child_count(len(annotations)), *annotations])
    items: list[Any] = [short_text("Data file version 3"), server, New(IMAGE_TYPE, items=[image_type])]
    items += [None if stains is None else New(STAINS, items=[struct.pack(">i", 1), stains])]
    items += [New(HIERARCHY, [root, None]), hash_map({}), "EOF"]
    return scan.MAGIC + b"".join(map(Composer().encode, items))


def write_detections(composer: Composer, detections: Detections, colours: list[int]) -> Array:
    """Write them last of all, in order, and return the offsets between them.

    Once all that they share is written, every detection has the same bytes but for a few gaps. So one is
    encoded, and the rest are that one with its gaps filled from the columns.
    """
    count, vertices = detections.outlines.shape[:2]
    is_classed = not (detections.classes == UNCLASSIFIED).any()
    classes = [
        composer.share(path_class(name, colour))
        for name, colour in zip(detections.kind.qupath_classes, colours, strict=True)
    ]
    one, keys, false = (composer.share(value) for value in (New(INTEGER, [1]), [OBJECT_ID], New(BOOLEAN, [False])))
    names = composer.share(array_list([READINGS[name] for name in detections.readings]))
    composer.write(_DETECTION, METADATA, FLOAT_LIST, POLYGON, OBJECTS, FLOATS)

    def gap(mark: int, length: int) -> Array:
        return np.full(length, mark, np.float32)

    readings, xs, ys = gap(1, len(detections.readings)), gap(2, vertices), gap(3, vertices)
    body: list[Any] = [
        None,
        None,
        New(METADATA, items=[one, keys, ["?" * 36]]),
        New(FLOAT_LIST, [False, None, names, readings]),
    ]
    body += [child_count(0), false, classes[0] if is_classed else None, New(POLYGON, [*_FIRST_PLANE, xs, ys])]
    template = composer.encode(New(_DETECTION, items=[*body, _NO_PROBABILITY]))
    records = np.tile(np.frombuffer(template, np.uint8), (count, 1))

    def fill(sample: bytes, values: Array, dtype: str) -> None:
        start = template.index(sample)
        records[:, start : start + len(sample)].view(dtype)[:] = values

    fill(b"?" * 36, ids_of(detections.keys), "u1")
    fill(readings.astype(">f4").tobytes(), np.column_stack(list(detections.readings.values())), ">f4")
    for axis, sample in enumerate((xs, ys)):
        fill(sample.astype(">f4").tobytes(), detections.outlines[..., axis], ">f4")
    if is_classed:
        references = np.array([list(composer.encode(shared)) for shared in classes], np.uint8)
        fill(composer.encode(classes[0]), references[detections.classes], "u1")
    start, _ = composer.write_raw(records.ravel())
    return np.arange(start, start + records.size + 1, len(template))
