"""Output that QuPath's own library has loaded, and the route through that library."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import shapely

from histolink.platforms.qupath import java_objects
from histolink.platforms.qupath.datafile import DataFile
from histolink.platforms.qupath.image import Image
from histolink.platforms.qupath.objects import Changes, Detections
from histolink.slides.synthetic import write_pyramid
from pathologist import DEFAULT_STAINS, FIXTURES, Pathologist, builder, make_project
from support import snapshot

VERIFIED = Path(__file__).with_name("data") / "verified"


def changed(content):
    """Four detections under the first annotation, which gets a score."""
    outlines = np.array([[0, 0], [20.5, 0], [20.5, 10], [0, 10.25]]) + np.arange(4)[:, None, None] * 30 + 250
    keys = np.arange(4, dtype=np.uint64) + np.uint64(1 << 63)
    add = Detections(np.zeros(4, int), keys, outlines, np.arange(4), {"dab": np.arange(4) / 16})
    annotate = {0: ({"histolink: H-score": 150.0}, {"histolink: Status": "positive"})}
    return DataFile(content).changed(Changes(np.empty(0, int), add, "ledger", annotate), [-1, -2, -3, -4]).tobytes()


def written():
    shape = shapely.box(100, 100, 900, 900) - shapely.box(600, 600, 700, 700)
    region = java_objects.annotation("00000000-0000-4000-8000-000000000001", "Région 🔬", "Tumor: inner", -1, shape)
    return {
        "synced": changed((FIXTURES / "v0.2.3" / "data" / "1" / "data.qpdata").read_bytes()),
        "created": changed(java_objects.data_file("{}", "BRIGHTFIELD_H_DAB", DEFAULT_STAINS, [region])),
    }


@pytest.mark.parametrize("name", ["synced", "created"])
def test_the_writer_still_gives_the_bytes_that_qupath_loaded(name):
    content = (VERIFIED / f"{name}.qpdata").read_bytes()
    assert written()[name] == content
    loaded, hierarchy = json.loads((VERIFIED / f"{name}.json").read_bytes()), DataFile(content).image_data().hierarchy
    assert loaded["first_annotation"] == {"hScore": 150, "positivePercent": 75}
    for row, theirs in zip(range(len(hierarchy.kinds)), loaded["objects"], strict=True):
        item = hierarchy.describe(row)
        assert (item.name, item.class_name or None) == (theirs["name"], theirs["class"])
        assert item.roi.shape.area == pytest.approx(theirs["area"], rel=1e-3)


def test_format_1_of_our_record_opens_after_qupath_has_edited_and_saved_it():
    """QuPath deleted one nucleus, regraded one, moved one and added one."""
    data = DataFile((VERIFIED / "edited.qpdata").read_bytes()).image_data()
    image = Image(data, (0, 0), (0.5, 0.5))
    ledger, plan = image.ledger, image.plan(())
    assert (ledger.marker, len(plan.deletions), len(plan.corrected), plan.to_remove) == ("er", 1, 3, 0)
    assert (len(plan.ours), plan.stale.tolist()) == (len(ledger.entries), [False])


@pytest.mark.skipif("PAQUO_QUPATH_DIR" not in os.environ, reason="needs paquo, and QuPath in PAQUO_QUPATH_DIR")
def test_paquo_writes_what_the_native_store_does_and_never_saves_nothing_in_silence(mixed, tmp_path, qupath):
    def through_paquo(*options):
        command = [sys.executable, "-m", "histolink", "qupath", "sync", tmp_path / "paquo", "--via", "paquo", *options]
        return subprocess.run(command, capture_output=True, text=True, check=False)

    write_pyramid(tmp_path / "a.tif", mixed.pixels(), 0.5)
    native = make_project(tmp_path / "native", builder(tmp_path / "a.tif", (512, 512)))
    native.draw("box", shapely.box(50, 50, 400, 300))
    other = Pathologist(shutil.copytree(native.project, tmp_path / "paquo"))
    assert through_paquo().returncode == qupath("sync", native.project).status == 0
    # QuPath has its own colour for Negative before it reads a project.
    theirs, ours = (
        [vars(item) | {"class_colour": 0} for item in person.detections.values()] for person in (other, native)
    )
    assert theirs == ours
    assert other.annotation("box")[1].measurements == native.annotation("box")[1].measurements
    before = snapshot(other.project)
    (tmp_path / "moved").mkdir()
    shutil.move(tmp_path / "a.tif", tmp_path / "moved")
    result = through_paquo("--slides", tmp_path / "moved", "--marker", "ki67")
    assert (result.returncode, snapshot(other.project)) == (1, before)
    assert "saves nothing" in result.stderr
