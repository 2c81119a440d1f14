"""The lymphocyte detector: its labels, its training on generated boxes, and its use on slides."""

import json

import numpy as np
import pytest
import shapely

import histolink
from histolink.agreement.boxes import Boxes, boxed_fields, boxes_of
from histolink.agreement.cells import Notes
from histolink.agreement.detection import FIGURES, count, figure
from histolink.agreement.matching import match_points
from histolink.agreement.truth import labelled_fields
from histolink.dataset import read_dataset
from histolink.errors import InputError
from histolink.slides.synthetic import ringed_cells, write_pyramid
from pathologist import builder, make_project
from support import save_field

SMALL = {"engine": "frcnn", "backbone": "resnet18", "anchors": "32,64"}


def scene(side, seed=0, share=0.5, spacing=22):
    """Pixels at 0.5 µm, and the centres of the cells that have a brown ring."""
    rng = np.random.default_rng(seed)
    centres = np.mgrid[12 : side - 10 : spacing, 12 : side - 10 : spacing].reshape(2, -1).T
    centres = centres + rng.uniform(-0.5, 0.5, centres.shape) * (spacing - 15)
    is_ringed = rng.random(len(centres)) < share
    return ringed_cells((side, side), 0.5, centres, is_ringed, 0.8, (2.7, 3.2), seed=seed).pixels(), centres[is_ringed]


def generated(folder, fields=5, as_counts=False):
    (folder / "labels").mkdir(parents=True)
    manifest = ["name,group,mpp,label"]
    for number in range(fields):
        pixels, centres = scene(112, number, share=0.3 + 0.1 * number)
        save_field(folder / "images" / f"f{number}.png", pixels)
        manifest.append(f"f{number},patient{number},0.5,{len(centres)}")
        if not as_counts:
            boxes, header = np.hstack([centres - 7, centres + 7]), "left,top,right,bottom"
            np.savetxt(folder / "labels" / f"f{number}.csv", boxes, "%.1f", ",", header=header, comments="")
    (folder / "manifest.csv").write_text("\n".join(manifest))
    return folder


@pytest.fixture(scope="module")
def boxed(tmp_path_factory):
    return generated(tmp_path_factory.mktemp("generated") / "boxes")


@pytest.fixture(scope="module")
def trained(boxed):
    return histolink.train(boxed, boxed.with_name("detector"), steps=60, learning_rate=5e-4, **SMALL)


def test_it_learns_generated_boxes_from_imagenet_weights(trained):
    assert trained.figures["instance_f1"] > 0.9
    assert "the default lymphocyte rule on 1 held-out group: lymphocyte F1" in trained.verdict
    assert "timm/resnet18.a1_in1k" in (trained.output / "card.md").read_text()
    assert json.loads((trained.output / "model.json").read_text())["anchors"] == [32, 64]


def test_a_dense_cluster_is_counted_in_any_tiling(trained, prelabel, tmp_path):
    pixels, centres = scene(280, share=0.9, spacing=19)
    assert len(centres) > 150, "torchvision stops at 100"
    path = save_field(tmp_path / "dense.png", pixels)
    for side in (256, 1024):
        result = prelabel(path, "--marker", "til", "--model", trained.output, "--tile-size", side)
        found = result.centres[result.cells["class"] == "lymphocyte"]
        assert match_points(found, centres, 4).f1 > 0.9
        assert int(result.row()["lymphocytes"]) == len(found)


def test_nuclei_with_no_lymphocyte_have_density_zero(trained, prelabel, tmp_path):
    path = save_field(tmp_path / "plain.png", scene(160, share=0)[0])
    row = prelabel(path, "--marker", "til", "--model", trained.output).row()
    assert (int(row["cells"]) > 30, float(row["lymphocytes_per_mm2"])) == (True, 0)
    assert "needs --marker til" in prelabel(path, "--marker", "er", "--model", trained.output).err


@pytest.fixture
def person(tmp_path):
    write_pyramid(tmp_path / "case.tif", scene(256)[0], 0.5)
    person = make_project(tmp_path / "project", builder(tmp_path / "case.tif", (256, 256)), metadata={"Note": "none"})
    person.draw("region", REGION)
    return person


def test_both_syncs_push_its_lymphocytes(trained, person, qupath, site, cytomine):
    options, (pixels, centres) = ("--marker", "til", "--model", trained.output), scene(256)
    expected = pytest.approx(shapely.contains_xy(REGION, *centres.T).sum(), abs=2)
    assert qupath("sync", person.project, *options).status == 0
    assert sum(item.class_name == "Lymphocyte" for item in person.detections.values()) == expected
    del site.annotations[site.roi["id"]]
    site.draw(site.add_image("case.svs", pixels, 0.5), REGION)
    assert int(cytomine("sync", *options).row(slide="case.svs")["lymphocytes"]) == expected


def test_evaluate_takes_boxes_or_counts(trained, boxed, command, tmp_path):
    counts = generated(tmp_path / "counts", as_counts=True)
    command("evaluate", boxed, counts, "-o", tmp_path / "out", "--marker", "til", "--model", trained.output)
    rows = json.loads((tmp_path / "out" / "evaluation.json").read_text())["results"]
    assert [(row["model"], row["truth"], row["images"]) for row in rows] == [
        (model, truth, 1) for truth in ("places", "counts") for model in ("default rule", "frcnn: detector")
    ]
    assert rows[1]["instance_f1"] == trained.figures["instance_f1"]
    assert (rows[3]["instance_f1"], rows[3]["count_error"]) == (None, rows[1]["count_error"])
    assert "False positives per image" in (tmp_path / "out" / "report.html").read_text()
    assert "--marker til" in command("evaluate", boxed, "-o", tmp_path / "x", "--model", trained.output, status=2).err


def test_figures_leave_out_detections_where_nothing_is_known():
    known = np.zeros((100, 100), bool)
    known[:, :50] = True
    truth = Boxes(np.array([[0, 0, 10, 10], [20, 20, 30, 30], [0, 80, 10, 90], [20, 80, 30, 90]]), known, True)
    counts = count(truth, np.array([[5, 6], [6, 6], [40, 50], [80, 80]], float), 1)
    assert [figure(name, counts) for name in FIGURES] == pytest.approx([2 / 7, 1 / 3, 1 / 4, 3 / 4, 2, 1, -1])


REGION = shapely.box(16, 16, 240, 240)
RECTANGLES = [(40, 40, 56, 54), (50, 46, 66, 60), (100, 40, 114, 54), (111, 40, 125, 54)]
POINTS = [(60, 150), (69, 150), (150, 200)]


def mark(draw):
    for shape in [*(shapely.box(*own) for own in RECTANGLES), *shapely.points(POINTS)]:
        draw(shape, "Lymphocyte")
    draw(shapely.box(150, 100, 164, 114), "Negative")


def assert_arrived(folder, is_reviewed):
    [field] = read_dataset(folder)
    truth = boxes_of(field)
    expected = np.vstack([RECTANGLES, np.tile(POINTS, 2) + np.array([-7, -7, 7, 7])]) - 16
    matching = match_points(truth.centres, (expected[:, :2] + expected[:, 2:]) / 2, 2)
    assert matching.f1 == 1
    # Where two overlap along a whole side, one loses the overlap.
    assert abs(truth.boxes[matching.found] - expected[matching.reference]).max() <= 3
    assert (truth.is_complete, truth.known[100, 30], truth.known[91, 141]) == (is_reviewed, is_reviewed, True)
    notes = Notes()
    assert not labelled_fields([field], notes) and "marker is til" in notes.sentences()[0]


@pytest.mark.parametrize("is_reviewed", [False, True])
def test_rectangles_and_points_arrive_from_qupath(person, qupath, tmp_path, is_reviewed):
    mark(lambda shape, name: person.draw("", shape, name))
    if is_reviewed:
        person.mark_reviewed("region")
    assert_arrived(qupath("pull", person.project, "-o", tmp_path / "pulled", "--marker", "til").folder, is_reviewed)


@pytest.mark.parametrize("is_reviewed", [False, True])
def test_rectangles_and_points_arrive_from_cytomine(site, cytomine, is_reviewed):
    del site.annotations[site.roi["id"]]
    image = site.add_image("case.svs", scene(256)[0], 0.5)
    region = site.draw(image, REGION)
    mark(lambda shape, name: site.draw(image, shape, name))
    if is_reviewed:
        site.review(region)
    assert_arrived(cytomine("pull", "--marker", "til").folder, is_reviewed)


def test_unknown_area_is_not_taught_as_background(tmp_path):
    import torch

    from histolink.learn.frcnn_trainer import FrcnnTrainer
    from histolink.learn.trainer import Course
    from histolink.segment.frcnn_design import Design

    folder = generated(tmp_path / "data", 1)
    (folder / "manifest.csv").write_text("name,group,mpp,reviewed\nf0,a,0.5,false")
    (folder / "labels" / "f0.csv").write_text("x,y\n56,56")
    fields = boxed_fields(read_dataset(folder), Notes())
    trainer = FrcnnTrainer(Course((), None, 0.25), fields, Design("resnet18", (32,)), None)
    target = trainer._target(trainer._crops.draw(np.random.default_rng(0)))
    [box] = target["boxes"]
    anchors = torch.stack([box, box + torch.tensor([-60, -60, 60, 60]), (box + 72) % 144])
    assert trainer.network.rcnn.rpn.assign_targets_to_anchors([anchors], [target])[0][0].tolist() == [1, 0, -1]
    assert np.isfinite(trainer.step(np.random.default_rng(0), 0, 0))


@pytest.mark.parametrize(
    ("manifest", "labels", "options", "message"),
    [
        ("", "x,y,width,height\n5,5,14,14", {}, "boxes need the columns left"),
        ("", "left,top,right,bottom\n20,5,10,14", {}, "row 2: right and bottom"),
        ("name,group,mpp,marker\nf0,a,0.5,er", "", {}, "no field has a lymphocyte"),
        ("name,group,mpp,reviewed\nf0,a,0.5,false", "", {}, "mark regions as reviewed"),
        ("", "", {"backbone": "vgg"}, "unknown backbone"),
        ("", "", {"anchors": "64,big"}, "whole numbers"),
        ("", "", {"engine": "bunet"}, "go with --engine frcnn"),
        ("", "", {}, "timm/resnet18.a1_in1k cannot be fetched.*--from-scratch"),
    ],
)
def test_what_cannot_be_trained_says_why(tmp_path, monkeypatch, manifest, labels, options, message):
    def offline(*_):
        raise OSError("no network")

    monkeypatch.setattr("histolink.learn.frcnn_trainer.hf_hub_download", offline)
    folder = generated(tmp_path / "data", 1)
    for name, text in (("manifest.csv", manifest), ("labels/f0.csv", labels)):
        if text:
            (folder / name).write_text(text)
    with pytest.raises(InputError, match=message):
        histolink.train(folder, tmp_path / "model", steps=1, **SMALL | options)
    assert not (tmp_path / "model").exists()
