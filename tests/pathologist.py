"""Makes QuPath projects, and edits them as a person would in QuPath."""

import json
import struct
import uuid
from pathlib import Path

import numpy as np
import shapely

from histolink.platforms.qupath import bodies, java_objects
from histolink.platforms.qupath.datafile import DataFile
from histolink.platforms.qupath.java.compose import BOOLEAN, Composer, New
from histolink.platforms.qupath.java.splice import splice
from histolink.platforms.qupath.objects import ANNOTATION, DETECTION, OBJECT_ID, Changes, Detections
from histolink.platforms.qupath.project import to_uri, write_project

FIXTURES = Path(__file__).with_name("data") / "qupath"
VERSIONS = sorted(path.name for path in FIXTURES.glob("v*"))
OPENSLIDE = "qupath.lib.images.servers.openslide.OpenslideServerBuilder"
BIO_FORMATS = "qupath.lib.images.servers.bioformats.BioFormatsServerBuilder"


DEFAULT_STAINS = json.dumps(
    {
        "Name": "H-DAB",
        "Stain 1": "Hematoxylin",
        "Values 1": "0.65 0.7 0.29",
        "Stain 2": "DAB",
        "Values 2": "0.27 0.57 0.78",
        "Background": "255 255 255",
    }
)


def builder(slide, size, mpp=0.5, provider=OPENSLIDE, args=()):
    template = json.loads((FIXTURES / "v0.7.0" / "project.qpproj").read_bytes())["images"][0]["serverBuilder"]
    metadata = template["metadata"] | {"width": size[0], "height": size[1]}
    metadata["levels"] = [{"downsample": 1.0, "width": size[0], "height": size[1]}]
    for side in ("pixelWidth", "pixelHeight"):
        metadata["pixelCalibration"][side] = {"value": mpp, "unit": "µm"} if mpp else {"value": 1.0, "unit": "px"}
    return template | {"providerClassName": provider, "uri": to_uri(slide), "args": list(args), "metadata": metadata}


def make_project(folder, *builders, stains=DEFAULT_STAINS, metadata=None):
    """Returns the person who has its first image open."""
    images = [
        {
            "serverBuilder": item,
            "entryID": number,
            "imageName": f"image {number}",
            "metadata": metadata or {"Marker": "ER"},
        }
        for number, item in enumerate(builders, 1)
    ]
    write_project(folder / "project.qpproj", folder / "project.qpproj", images)
    for number in range(1, len(builders) + 1):
        (folder / "data" / str(number)).mkdir(parents=True)
        content = java_objects.data_file("{}", "BRIGHTFIELD_H_DAB", stains, [])
        (folder / "data" / str(number) / "data.qpdata").write_bytes(content)
    return Pathologist(folder)


def detection(shape, class_name, identity=None, measurements=None, name=None):
    xs, ys = np.array(shape.exterior.coords[:-1], np.float32).T
    metadata = java_objects.metadata_map({OBJECT_ID: identity or str(uuid.uuid4())})
    body = [name, None, metadata, java_objects.measurement_list(measurements or {}), java_objects.child_count(0)]
    body += [
        New(BOOLEAN, [False]),
        java_objects.path_class(class_name, 0),
        New(java_objects.POLYGON, [-1, 0, 0, xs, ys]),
    ]
    return New(java_objects._DETECTION, items=[*body, struct.pack(">d", np.nan)])


class Pathologist:
    """Objects are named by their rows, which every edit may change."""

    def __init__(self, project, entry=1):
        self.project, self.path = project, project / "data" / str(entry) / "data.qpdata"

    @property
    def hierarchy(self):
        return DataFile(self.path.read_bytes()).image_data().hierarchy

    def objects(self, kind):
        hierarchy = self.hierarchy
        return {row: hierarchy.describe(row) for row in np.flatnonzero(hierarchy.kinds == kind).tolist()}

    @property
    def detections(self):
        return self.objects(DETECTION)

    @property
    def centres(self):
        return shapely.get_coordinates(shapely.centroid([item.roi.shape for item in self.detections.values()]))

    def annotation(self, name):
        [found] = [(row, item) for row, item in self.objects(ANNOTATION).items() if item.name == name]
        return found

    def children(self, name):
        return np.flatnonzero(self.hierarchy.parents == self.annotation(name)[0]).tolist()

    def edit(self, remove=(), add=(), replace=None):
        """Added objects go to the top level."""
        file, composer = DataFile(self.path.read_bytes()), Composer()
        table = file._table
        edits = [(*table[row + 1, [bodies.ITEM_START, bodies.ITEM_END]], 0, 0) for row in remove]
        for row, new in (replace or {}).items():
            edits.append((*table[row + 1, [bodies.ITEM_START, bodies.ITEM_END]], *composer.write(new)))
        gone = np.bincount(table[np.array(remove, int) + 1, bodies.PARENT], minlength=len(table))
        for row in {0, *np.flatnonzero(gone)}:
            new = add if row == 0 else ()
            count = java_objects.child_count(table[row, bodies.CHILDREN] - gone[row] + len(new))
            edits.append((table[row, bodies.COUNT_AT], table[row, bodies.COUNT_AT] + 6, *composer.write(count, *new)))
        self.path.write_bytes(splice(file._stream, composer.finish(), np.array(edits)).tobytes())

    def draw(self, name, shape, class_name=""):
        self.edit(add=[java_objects.annotation(str(uuid.uuid4()), name, class_name, 0, shape)])

    def change(self, row, *, shape=None, class_name=None, name=None):
        item = self.hierarchy.describe(row)
        class_name = item.class_name if class_name is None else class_name
        self.edit(replace={row: detection(shape or item.roi.shape, class_name, item.id, item.measurements, name)})
        return item

    def move(self, name, shape):
        """Its children stay under it."""
        file, composer = DataFile(self.path.read_bytes()), Composer()
        span = file._stream.tokens[file._table[self.annotation(name)[0] + 1, bodies.ROI], :2]
        roi = java_objects.annotation("", "", "", 0, shape).items[-2]
        edits = np.array([[*span, *composer.write(roi)]])
        self.path.write_bytes(splice(file._stream, composer.finish(), edits).tobytes())

    def mark_reviewed(self, name, description="Reviewed by Ann"):
        """An empty description takes the mark off."""
        (row, item), file = self.annotation(name), DataFile(self.path.read_bytes())
        none = np.empty(0, int)
        changes = Changes(
            none,
            Detections(none, none.astype(np.uint64), np.empty((0, 32, 2), np.float32), none, {}),
            file.image_data().ledger or "",
            {row: (item.measurements, item.metadata | {"ANNOTATION_DESCRIPTION": description})},
        )
        self.path.write_bytes(bytes(file.changed(changes, [0] * 4)))

    def delete_keeping_children(self, name):
        kept = [self.hierarchy.describe(row) for row in self.children(name)]
        children = [detection(item.roi.shape, item.class_name, item.id, item.measurements) for item in kept]
        self.edit(remove=[self.annotation(name)[0]], add=children)
