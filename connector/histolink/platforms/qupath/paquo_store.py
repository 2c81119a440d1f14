"""Reads and writes through paquo, and so through an installed QuPath's own code."""

import shutil
from functools import partial
from typing import Any

import numpy as np

from histolink.cells import UNCLASSIFIED
from histolink.errors import InputError, MissingExtraError, SlideError
from histolink.platforms.outline_keys import Outlines
from histolink.platforms.qupath.objects import (
    CELL,
    CORE,
    JAVA_CLASSES,
    LEDGER,
    OBJECT_ID,
    READINGS,
    Changes,
    Hierarchy,
    ImageData,
    PathObject,
    Roi,
    ids_of,
    keys_in,
)
from histolink.platforms.qupath.project import Entry, Project
from histolink.platforms.qupath.rois import from_wkb
from histolink.platforms.qupath.safety import back_up, check_unchanged, has_data
from histolink.results.files import file_digest, replacing


def _text(value: Any) -> str | None:
    return None if value is None else str(value)


def _measurements(java_object: Any) -> dict[str, float]:
    return {str(name): float(value) for name, value in java_object.getMeasurements().items()}


def _metadata(java_object: Any) -> dict[str, str]:
    return {str(key): str(value) for key, value in java_object.getMetadata().items()}


class PaquoStore:
    """Needs QuPath 0.5 or newer."""

    def __init__(self, project: Project) -> None:
        try:
            import jpype
            from paquo.projects import QuPathProject
        except ModuleNotFoundError as error:
            raise MissingExtraError("--via paquo", "paquo") from error
        except Exception as error:  # Importing paquo starts Java, which fails in many ways.
            raise InputError(f"paquo cannot start QuPath ({error}): set PAQUO_QUPATH_DIR to its folder") from error
        from paquo.java import qupath_version

        if qupath_version is not None and qupath_version < type(qupath_version)("0.5.0"):
            raise InputError(f"--via paquo needs QuPath 0.5 or newer, not {qupath_version}")
        self._jpype = jpype
        self._images = {int(image.entry_id): image for image in QuPathProject(project.file, "r+").images}

    def _java(self, name: str) -> Any:
        return self._jpype.JClass(name)

    def _roi(self, roi: Any) -> Roi:
        shape = from_wkb(bytes(self._java("org.locationtech.jts.io.WKBWriter")().write(roi.getGeometry())))
        return Roi(shape, roi.getRoiName() == "Ellipse", (roi.getC(), roi.getZ(), roi.getT()))

    def _describe(self, objects: list[Any], row: int) -> PathObject:
        item = objects[row]
        kind, path_class = JAVA_CLASSES.index(str(item.getClass().getName())), item.getPathClass()
        nucleus = item.getNucleusROI() if kind == CELL else None
        return PathObject(
            kind=kind,
            id=str(item.getID()),
            name=_text(item.getName()),
            colour=None if item.getColor() is None else int(item.getColor()),
            class_name=_text(path_class) or "",
            class_colour=None if path_class is None else int(path_class.getColor()),
            is_locked=bool(item.isLocked()),
            roi=self._roi(item.getROI()),
            nucleus=None if nucleus is None else self._roi(nucleus),
            measurements=_measurements(item),
            metadata=_metadata(item),
            is_missing=kind == CORE and bool(item.isMissing()),
        )

    def _columns(self, root: Any) -> Hierarchy:
        objects: list[Any] = []
        parents: list[int] = []
        pending = [(child, -1) for child in reversed(list(root.getChildObjects()))]
        while pending:
            item, parent = pending.pop()
            pending += [(child, len(objects)) for child in reversed(list(item.getChildObjects()))]
            objects.append(item)
            parents.append(parent)
        self._objects = [*objects, root]
        kinds = np.array([JAVA_CLASSES.index(str(item.getClass().getName())) for item in objects], np.int8)
        rings = []
        for item, kind in zip(objects, kinds, strict=True):
            roi = (item.getNucleusROI() if kind == CELL else None) or item.getROI()
            is_plain = roi.getRoiName() == "Polygon" and roi.getZ() == roi.getT() == 0
            rings.append([(point.getX(), point.getY()) for point in roi.getAllPoints()] if is_plain else [])
        xs, ys = np.array([point for ring in rings for point in ring], np.float32).reshape(-1, 2).T.copy()
        measured = [_measurements(item) for item in objects]
        names, classes = np.unique([_text(item.getPathClass()) or "" for item in objects], return_inverse=True)
        marks = [
            item.getName() is not None
            or item.getColor() is not None
            or item.isLocked()
            or item.hasChildObjects()
            or not item.getMetadata().isEmpty()
            for item in objects
        ]
        return Hierarchy(
            kinds=kinds,
            parents=np.array(parents, int),
            keys=keys_in(np.array([str(item.getID()) for item in objects], "S36").view(np.uint8).reshape(-1, 36)),
            classes=classes,
            class_names=names.tolist(),
            is_marked=np.array(marks, bool),
            outlines=Outlines(xs, ys, np.cumsum([0, *map(len, rings)])),
            readings=np.array(
                [[own.get(name, np.nan) for name in READINGS.values()] for own in measured], np.float32
            ).reshape(-1, len(READINGS)),
            has_other_measurements=np.array([not own.keys() <= set(READINGS.values()) for own in measured], bool),
            describe=partial(self._describe, objects),
        )

    def _load(self, entry: Entry) -> Any:
        """Not through the project's entry, which shows a damaged file as an empty image."""
        builder = self._images[entry.id].java_object.getServerBuilder()
        path_io, path = self._java("qupath.lib.io.PathIO"), self._java("java.io.File")(str(entry.data_file))
        with entry.data_file.open("rb") as file:
            file.seek(max(entry.data_file.stat().st_size - 3, 0))
            if file.read() != b"EOF":
                raise SlideError("its data.qpdata is damaged or only half saved")
        self.check_writable(entry)
        try:
            return path_io.readImageData(path, None, builder.build(), self._java("java.awt.image.BufferedImage"))
        except self._jpype.JException as error:
            raise SlideError(f"QuPath cannot read it: {error}") from error

    def read(self, entry: Entry) -> ImageData | None:
        if not has_data(entry):
            return None
        digest = file_digest(entry.data_file)
        self._data = self._load(entry)
        stains = self._data.getColorDeconvolutionStains()
        return ImageData(
            self._columns(self._data.getHierarchy().getRootObject()),
            str(self._data.getImageType().name()),
            None if stains is None else str(type(stains).getColorDeconvolutionStainsAsString(stains, 32)),
            _text(self._data.getProperty(LEDGER)),
            digest,
        )

    def check_writable(self, entry: Entry) -> None:
        if not (image := self._images[entry.id]).is_readable():
            raise SlideError(
                f"paquo saves nothing while the slide is not at {image.uri}: relink it in QuPath, or leave out --via"
            )

    def _add(self, changes: Changes, colours: list[int]) -> None:
        add, doubles = changes.add, self._jpype.JArray(self._jpype.JDouble)
        path_class, rois, factory = map(
            self._java,
            ("qupath.lib.objects.classes.PathClass", "qupath.lib.roi.ROIs", "qupath.lib.objects.PathObjects"),
        )
        plane, uuid = self._java("qupath.lib.regions.ImagePlane").getDefaultPlane(), self._java("java.util.UUID")
        classes = {
            index: path_class.fromString(name, self._java("java.lang.Integer")(self._jpype.JInt(colour)))
            for index, (name, colour) in enumerate(zip(add.kind.qupath_classes, colours, strict=True))
        }
        names, values = [READINGS[name] for name in add.readings], np.column_stack(list(add.readings.values())).tolist()
        for parent, identity, outline, kind, measured in zip(
            add.parents, ids_of(add.keys), add.outlines, add.classes.tolist(), values, strict=True
        ):
            xs, ys = (doubles(np.ascontiguousarray(axis, float)) for axis in outline.T)
            detection = factory.createDetectionObject(rois.createPolygonROI(xs, ys, plane))
            detection.setID(uuid.fromString(identity.tobytes().decode()))
            if kind != UNCLASSIFIED:
                detection.setPathClass(classes[kind])
            measurements = detection.getMeasurementList()
            for name, value in zip(names, measured, strict=True):
                measurements.put(name, value)
            measurements.close()
            self._objects[parent].addChildObject(detection)

    def write(self, entry: Entry, data: ImageData, changes: Changes, colours: list[int]) -> None:
        self.check_writable(entry)
        for row in changes.remove.tolist():
            self._objects[data.hierarchy.parents[row]].removeChildObject(self._objects[row])
        self._add(changes, colours)
        for row, (measurements, metadata) in changes.annotate.items():
            item = self._objects[row]
            item.getMeasurementList().clear()
            for name, value in measurements.items():
                item.getMeasurementList().put(name, value)
            item.getMetadata().clear()
            item.getMetadata().putAll({key: value for key, value in metadata.items() if key != OBJECT_ID})
        self._data.setProperty(LEDGER, changes.ledger)
        expected = len(data.hierarchy.kinds) + len(changes.add.keys) - len(changes.remove)
        back_up(entry, data.digest)
        path_io, java_file = self._java("qupath.lib.io.PathIO"), self._java("java.io.File")
        # QuPath's own save writes in place, so it is pointed at a draft.
        with replacing(entry.data_file) as draft:
            try:
                path_io.writeImageData(java_file(str(draft)), self._data)
                saved = path_io.readHierarchy(java_file(str(draft))).nObjects()
            except self._jpype.JException as error:
                raise SlideError(f"QuPath could not save it: {error}") from error
            if saved != expected:
                raise SlideError("the new data file did not read back whole, so the old one was kept")
            shutil.copymode(entry.data_file, draft)
            check_unchanged(entry, data.digest)
