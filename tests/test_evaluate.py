import csv
import json

import numpy as np
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from sklearn import metrics

import histolink
from histolink.agreement.segmentation import count, figure, logit_histograms, roc
from histolink.agreement.truth import Truth
from histolink.cells import Cells
from histolink.dataset import Field
from histolink.painting import painted
from support import save_dataset, tissue


def squares(*boxes):
    outlines = np.array([shapely.box(*box).exterior.coords[:-1] for box in boxes])
    return Cells(outlines, outlines.mean(axis=1), np.zeros(len(boxes), np.uint8))


def truth(instances, known=None, points=()):
    known = np.ones(instances.shape, bool) if known is None else known
    return Truth(Field(None, "", "", "", 0.5, None), instances, np.array(points).reshape(-1, 2), known, True)


def test_figures_of_a_worked_example():
    """One found at an IoU of 0.8, one split in two, one missed, one invented and one where nothing is known."""
    instances = painted(shapely.box(*np.array([(0, 0, 10, 10), (20, 0, 30, 10), (40, 0, 50, 10)]).T), (40, 100))
    known = np.tile(np.arange(100) < 80, (40, 1))
    cells = squares((0, 0, 10, 8), (20, 0, 24, 10), (27, 0, 30, 10), (60, 20, 65, 30), (85, 0, 95, 10))
    counts, _ = count(truth(instances, known), cells)
    expected = {
        "instance_f1": 2 / 7,
        "pq": 0.8 * 2 / 7,
        "aji": (80 + 40) / (300 + 30 + 50),
        "pixel_precision": 150 / 200,
        "pixel_recall": 150 / 300,
        "pixel_specificity": 2850 / 2900,
    }
    assert {name: float(figure(name, counts)) for name in expected} == pytest.approx(expected)
    clicked, _ = count(truth(instances, known, [(90, 6), (90, 30)]), cells)
    assert figure("instance_f1", clicked) == pytest.approx(4 / 10)


@given(st.integers(0, 200))
def test_figures_agree_with_scikit_learn_and_stardist(seed):
    from stardist.matching import matching

    rng = np.random.default_rng(seed)
    corners = np.mgrid[4:80:20, 4:80:20].reshape(2, -1).T
    true, found = (np.hstack([corners, corners + 11]) + rng.integers(-3, 4, (16, 4)) for _ in range(2))
    instances, cells = painted(shapely.box(*true[2:].T), (84, 84)), squares(*found[:-3])
    counts, is_found = count(truth(instances), cells)
    theirs = matching(instances, painted(shapely.polygons(cells.outlines), (84, 84)))
    pixels = (instances > 0).ravel(), is_found.ravel()
    expected = {
        "instance_f1": theirs.f1,
        "pq": theirs.panoptic_quality,
        "pixel_f1": metrics.f1_score(*pixels),
        "pixel_iou": metrics.jaccard_score(*pixels),
        "pixel_accuracy": metrics.accuracy_score(*pixels),
        "class_averaged_f1": metrics.f1_score(*pixels, average="macro"),
        "class_averaged_precision": metrics.precision_score(*pixels, average="macro"),
        "class_averaged_iou": metrics.jaccard_score(*pixels, average="macro"),
    }
    assert {name: float(figure(name, counts)) for name in expected} == pytest.approx(expected, rel=1e-5)
    logits = rng.normal(2 * (instances > 0), 2)
    area = roc(logit_histograms(truth(instances), logits))[2]
    assert area == pytest.approx(metrics.roc_auc_score(pixels[0], logits.ravel()), abs=1e-3)


def test_the_command_writes_tables_overlays_and_a_report(tmp_path, command):
    drawn = [tissue(np.full((150, 200), seed < 3), seed=seed) for seed in range(4)]
    drawn[0].labels[drawn[0].labels % 2 == 0] = 0
    dataset = save_dataset(tmp_path / "<b>data", [(own, None) for own in drawn])
    (dataset / "labels" / "field2.png").unlink()
    result = command("evaluate", dataset, "-o", tmp_path / "out")
    assert "no file in labels/: field2" in result.err
    [row] = json.loads((result.folder / "evaluation.json").read_bytes())["results"]
    with (result.folder / "images.csv").open(encoding="utf-8") as lines:
        half, whole, blank = (own["instance_f1"] for own in csv.DictReader(lines))
    assert (float(half), float(whole), blank) == (pytest.approx(2 / 3, abs=0.03), 1, "")
    assert row["instance_f1"] == pytest.approx((float(half) + 1) / 2, abs=1e-5)
    assert row["instance_f1_sd"] == pytest.approx(np.std([float(half), 1], ddof=1), abs=1e-5)
    assert row["pixel_auc"] > 0.85
    assert row["seconds_per_mm2"] > 0
    assert [Image.open(path).size for path in result.folder.glob("overlays/*/*/*.jpg")] == [(400, 300)] * 2
    assert "<b>data" not in (result.folder / "report.html").read_text(encoding="utf-8")
    command("evaluate", dataset, "-o", tmp_path / "out")
    assert "no split 'test'" in command("evaluate", dataset, "-o", tmp_path / "out", "--split", "test", status=2).err


def test_slivers_of_a_pull_are_left_out_and_dark_fields_are_judged(tmp_path):
    drawn = tissue(np.ones((160, 160), bool))
    dataset = save_dataset(tmp_path / "data", [(drawn, None)] * 3)
    x = int(drawn.centres[0, 0])
    for name, pixels, labels in (
        ("field1", drawn.pixels()[:, x : x + 3], drawn.labels[:, x : x + 3]),
        ("field2", drawn.pixels() * 0, drawn.labels * 0),
    ):
        Image.fromarray(pixels).save(dataset / "images" / f"{name}.png")
        Image.fromarray(labels.astype(np.uint16)).save(dataset / "labels" / f"{name}.png")
    rows = [f"field{number},a,0.5,a.svs,{160 * number},0,true" for number in range(3)]
    (dataset / "manifest.csv").write_text("\n".join(["name,group,mpp,slide,x,y,reviewed", *rows]))
    result = histolink.evaluate(dataset, tmp_path / "out")
    assert "too narrow: field1" in result.notes[0]
    assert (result.rows[0]["images"], result.rows[0]["instance_recall"] > 0.9) == (2, True)


def test_points_give_no_figures_of_outlines(tmp_path, command):
    drawn = tissue(np.ones((160, 160), bool))
    dataset = save_dataset(tmp_path / "data", [(drawn, ["negative"] * len(drawn.centres))], points=True)
    shown = command("evaluate", dataset, "-o", tmp_path / "out").out
    assert ("nucleus F1" in shown, "PQ" in shown, "pixel F1" in shown) == (True, False, False)


def test_manifests_that_would_mislead_are_refused(tmp_path, command):
    dataset = save_dataset(tmp_path / "data", [(tissue(np.ones((160, 160), bool)), None)])
    for row, message in (("none,a,500", "not a believable pixel size"), ("holdout,a,0.5", "'holdout' is unknown")):
        (dataset / "manifest.csv").write_text(f"name,split,group,mpp\nfield0,{row}")
        assert message in command("train", dataset, "-o", tmp_path / "model", status=2).err


def test_it_takes_the_test_split_of_a_public_set(data, tmp_path):
    [row] = histolink.evaluate(data / "deepliif_ki67", tmp_path / "out").rows
    assert row["images"] == 4
    assert row["instance_f1_pooled"] > 0.7
