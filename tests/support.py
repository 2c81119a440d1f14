"""Helpers that several test files share."""

import csv
import json
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image
from pyarrow import parquet

from histolink.agreement.matching import match_points
from histolink.cells import CLASSES
from histolink.slides.synthetic import synthetic_tissue


@dataclass
class Result:
    folder: Path
    status: int
    out: str
    err: str

    @property
    def rows(self):
        with (self.folder / "scores.csv").open(encoding="utf-8", newline="") as lines:
            return list(csv.DictReader(lines))

    def row(self, region="all", slide=None):
        assert self.status in (0, 1), self.err
        [row] = [row for row in self.rows if row["region"] == region and slide in (None, row["slide"])]
        return row

    def file(self, name):
        [path] = self.folder.glob(f"*/{name}")
        return path

    @property
    def cells(self):
        assert self.status == 0, self.err
        table = parquet.read_table(self.file("cells.parquet"))
        return {name: table[name].to_numpy() for name in table.column_names}

    @property
    def centres(self):
        cells = self.cells
        return np.column_stack([cells["x"], cells["y"]])


def tissue(mask, mpp=0.5, **options):
    return synthetic_tissue(mask, mpp, **options)


def save_field(path, pixels, mpp=0.5):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, dpi=(25_400 / mpp,) * 2)
    return path


def disc(shape, x, y, radius):
    ys, xs = np.ogrid[: shape[0], : shape[1]]
    return np.hypot(xs - x, ys - y) < radius


def feature(shape, name=None, kind=None):
    properties = {"name": name, "classification": kind and {"name": kind}}
    return {"type": "Feature", "geometry": shape.__geo_interface__, "properties": properties}


def save_regions(path, *features):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"type": "FeatureCollection", "features": features}))
    return path


def assert_same_nuclei(found, expected, within=2.0, share=0.98):
    """Nearly all pair up one to one, and the pairs are not shifted as a whole."""
    matching = match_points(found, expected, within)
    assert matching.f1 >= share
    assert abs((found[matching.found] - expected[matching.reference]).mean(axis=0)).max() < within / 5


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def save_dataset(folder, fields, groups=None, points=False):
    """`fields` are pairs of synthetic tissue and a class name for each nucleus, or None for no classes."""
    manifest = ["name,split,group,mpp"]
    for part in ("labels", "classes"):
        (folder / part).mkdir(parents=True)
    for number, (drawn, classes) in enumerate(fields):
        name = f"field{number}"
        save_field(folder / "images" / f"{name}.png", drawn.pixels())
        manifest.append(f"{name},none,{groups[number] if groups else name},0.5")
        if points:
            rows = [f"{x:.0f},{y:.0f},{label}" for (x, y), label in zip(drawn.centres, classes, strict=True)]
            (folder / "labels" / f"{name}.csv").write_text("\n".join(["x,y,class", *rows]))
            continue
        Image.fromarray(drawn.labels.astype(np.uint16)).save(folder / "labels" / f"{name}.png")
        if classes is not None:
            rows = [f"{row},{label}" for row, label in enumerate(classes, 1)]
            (folder / "classes" / f"{name}.csv").write_text("\n".join(["id,class", *rows]))
    (folder / "manifest.csv").write_text("\n".join(manifest))
    return folder


def mislabelled(folder, points=False):
    """A graded dataset in which every twentieth label is two grades off; and those nuclei's names and ids."""
    fields, wrong = [], set()
    for seed in range(3):
        drawn = tissue(np.ones((300, 300), bool), seed=seed + 1)
        classes = drawn.classes.copy()
        classes[::20] = (classes[::20] + 2) % 4
        wrong |= {(f"field{seed}", str(row + 1)) for row in range(0, len(classes), 20)}
        fields.append((drawn, np.array(CLASSES)[classes]))
    return save_dataset(folder, fields, points=points), wrong


def outcome(folder):
    """By slide: its table of cells, byte for byte, and its rows of scores."""
    rows = Result(folder, 0, "", "").rows
    return {
        path.parent.name: (path.read_bytes(), [row for row in rows if row["slide"] == path.parent.name])
        for path in folder.glob("*/cells.parquet")
    }


def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.02)
    return found
