"""The model's nuclei against a dataset's, and how datasets are read."""

import shutil

import numpy as np
import pytest
import shapely

from cytomine_support import nuclei
from histolink import InputError
from histolink.agreement.cells import cell_counts
from histolink.agreement.software import Software
from histolink.cells import CLASSES
from histolink.dataset import read_dataset
from histolink.slides.synthetic import write_pyramid
from pathologist import builder, make_project
from support import save_dataset, tissue

SMALL = tissue(np.ones((256, 256), bool))


@pytest.mark.parametrize(
    ("names", "points", "classes"),
    [
        (CLASSES, False, list(CLASSES)),
        (("Negative", *["Positive"] * 3), True, ["negative", "positive"]),
        (None, False, ["nucleus"]),
    ],
)
def test_classes_follow_the_reference(names, points, classes, tmp_path, prelabel):
    labels = names and np.array(names)[SMALL.classes]
    dataset = save_dataset(tmp_path / "set", [(SMALL, labels)] * 2, points=points)
    results = prelabel(dataset / "images" / "field1.png", "--marker", "er").folder
    counts = cell_counts(Software(results), dataset)
    assert (counts.names, counts.classes) == (["field1"], classes)
    [confusion] = counts.confusion
    assert confusion[:-1].sum() == len(SMALL.classes)
    assert np.trace(confusion) >= 0.95 * confusion.sum()
    assert counts.notes == ["Fields left out because no slide fits in the results: field0."]


@pytest.mark.parametrize("reviewed", ["yes", "no"])
def test_corrections_count_against_the_models_own_calls(reviewed, mixed, tmp_path, qupath, prelabel, monkeypatch):
    monkeypatch.setattr("histolink.results.dataset_writer.FIELD_SIDE", 200)
    write_pyramid(slide := tmp_path / "case.tif", mixed.pixels(), 0.5)
    person = make_project(tmp_path / "project", builder(slide, (512, 512)))
    person.draw("box", shapely.box(60, 40, 400, 300))
    total = int(qupath("sync", person.project).row()["cells"])
    inner = shapely.box(80, 60, 240, 220)
    first, second, *_ = (
        row for row, item in person.detections.items() if item.class_name == "3+" and inner.contains(item.roi.shape)
    )
    person.change(first, class_name="Negative")
    person.edit(remove=[second])
    if reviewed == "yes":
        person.mark_reviewed("box")
    synced = qupath("sync", person.project).folder
    dataset = qupath("pull", person.project, "-o", tmp_path / "set").folder

    for results in (synced, prelabel(slide, "--marker", "er").folder):
        counts = cell_counts(Software(results), dataset)
        confusion = counts.confusion.sum(axis=0)
        if reviewed == "yes":
            assert (confusion[0, 3], confusion[4, 3], np.trace(confusion)) == (1, 1, total - 2)
            assert confusion.sum() == total
        else:
            assert (confusion[0, 1], confusion.sum()) == (1, 1)
            assert any("nobody reviewed" in note for note in counts.notes)

    shutil.rmtree(synced / ".histolink-cache")
    with pytest.raises(InputError, match="not the model's own calls"):
        cell_counts(Software(synced), dataset)


@pytest.mark.parametrize(
    ("manifest", "message"),
    [
        ("file,group,mpp\nfield0,a,0.5", "no column named 'name'"),
        ("name,group,mpp\nfield9,a,0.5", "row 2: images/ holds no files named 'field9'"),
        ("name,group,mpp\nfield0,a,nan", "row 2: mpp must be a number"),
        ("name,group,mpp\nfield0,a,0", "row 2: mpp must be above 0"),
        ("name,mpp\nfield0,0.5", "row 2: it has no group"),
        ("name,group,mpp,reviewed\nfield0,a,0.5,partly", "row 2: reviewed must be true or false"),
        ("name,group,mpp\nfield0,a,0.5\nfield0.png,a,0.5", "row 3: 'field0' is listed twice"),
    ],
)
def test_a_bad_manifest_is_refused_with_its_row(manifest, message, tmp_path):
    (save_dataset(tmp_path, [(SMALL, None)]) / "manifest.csv").write_text(manifest)
    with pytest.raises(InputError, match=message):
        read_dataset(tmp_path)


def test_a_manifest_from_a_spreadsheet_is_read(tmp_path):
    (save_dataset(tmp_path, [(SMALL, None)]) / "manifest.csv").write_text("Study\n\nName;Group;MPP\nfield0;a;0,5\n")
    [field] = read_dataset(tmp_path)
    assert (field.name, field.group, field.mpp) == ("field0", "a", 0.5)


def test_a_cytomine_pull_is_compared_with_its_sync(site, cytomine):
    first = cytomine("sync")
    total = int(first.row()["cells"])
    item = next(item for item in nuclei(site) if item["given"][0][0] == site.term("Negative"))
    item["given"].append((site.term("Strong"), site.ann["id"]))
    site.review(site.roi, "Tumor")
    results = cytomine("sync", out=first.folder).folder
    [confusion] = cell_counts(Software(results), cytomine("pull").folder).confusion
    assert (confusion[3, 0], np.trace(confusion), confusion.sum()) == (1, total - 1, total)
