"""`diagnose train` and `diagnose predict`, on drawn tissue whose malignant parts are crowded with nuclei."""

import csv
import json
import shutil

import numpy as np
import pytest
import shapely
from PIL import Image
from sklearn import metrics

import histolink
from histolink.errors import InputError
from histolink.outcome.patches import patchsight
from histolink.outcome.patches.grid import Cut, Grid, reinhard
from histolink.outcome.patches.leaks import kept_apart
from histolink.outcome.patches.pictures import read_pictures
from histolink.outcome.patches.prediction import proposals_in
from histolink.outcome.patches.texture import Texture
from histolink.platforms.geojson import read_regions
from histolink.slides.opening import open_slide
from histolink.slides.synthetic import write_pyramid
from pathologist import builder, make_project
from scanners import write_mrxs
from support import save_field, snapshot, tissue

SPACINGS = {"benign": 26, "malignant": 10}
SMALL = {"patch": 64, "folds": 3}


def drawn(label, shape=(128, 128), seed=0, mpp=0.5):
    counterstain = np.random.default_rng(seed).uniform(0.4, 0.6)
    return tissue(np.ones(shape, bool), mpp, spacing_um=SPACINGS[label], seed=seed, counterstain=counterstain).pixels()


def case(tumour_width=256, seed=0, mpp=0.5):
    """At 0.5 µm it is 640 x 384, with tumour at the top left, benign tissue beside it, and glass below."""
    zoom = round(0.5 / mpp)
    pixels = np.full((384 * zoom, 640 * zoom, 3), 243, np.uint8)
    pixels[: 256 * zoom] = drawn("benign", (256 * zoom, 640 * zoom), seed, mpp)
    if tumour_width:
        pixels[: 256 * zoom, : tumour_width * zoom] = drawn("malignant", (256 * zoom, tumour_width * zoom), seed, mpp)
    return pixels


def rows_of(path):
    with path.open(encoding="utf-8", newline="") as lines:
        return list(csv.DictReader(lines))


def overlap(first, second):
    return first.intersection(second).area / first.union(second).area


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    folder = tmp_path_factory.mktemp("classes")
    for patient in range(8):
        label = list(SPACINGS)[patient % 2]
        for number in range(2):
            save_field(folder / label / f"P{patient}" / f"{number}.png", drawn(label, seed=10 * patient + number))
    return folder


@pytest.fixture(scope="module")
def model(folders, tmp_path_factory):
    return histolink.diagnose_train(folders, tmp_path_factory.mktemp("trained") / "model", **SMALL)


def manifest_of(folders, folder, edit=lambda rows: rows):
    (folder / "images").mkdir(parents=True)
    rows = []
    for path in sorted(folders.glob("*/*/*")):
        label, patient, name = path.parts[-3:]
        Image.open(path).save(folder / "images" / f"{patient}-{name}")
        rows.append({"name": f"{patient}-{name}", "label": label, "group": patient, "mpp": "", "split": "none"})
    lines = [",".join(rows[0]), *(",".join(row.values()) for row in edit(rows))]
    (folder / "manifest.csv").write_text("\n".join(lines))
    return folder


def read_tree(folder, names):
    for number, name in enumerate(names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(str(number))
    notes = []
    return {(own.label, own.patient, own.is_test) for own in kept_apart(read_pictures(folder, notes), notes)}, notes


@pytest.mark.parametrize(
    ("names", "expected", "note"),
    [
        (
            ["train/a/P1/x.png", "val/b/p_01/x.png", "Test/a/P2/x.png", "train/stray.png", "train/a/Thumbs.db"],
            {("a", "p 1", False), ("b", "p 1", False), ("a", "p 2", True)},
            "1 pictures are left out, as they are in no class's folder",
        ),
        (["train/a/x.png", "train/b/x.png", "test/a/x.png"], {("a", "", False), ("b", "", False)}, "1 test pictures"),
        (["a/40X/x.png", "a/100X/x.png", "b/40X/x.png"], {("a", "", False), ("b", "", False)}, "(100X, 40X)"),
        (
            [
                "benign/SOB/adenosis/SOB_B_A_14-22549AB/100X/SOB_B_A-14-22549AB-100-001.png",
                "benign/SOB/adenosis/SOB_B_A_14-22549CD/100X/SOB_B_A-14-22549CD-100-001.png",
                "malignant/SOB/ductal_carcinoma/SOB_M_DC_14-2523/100X/SOB_M_DC-14-2523-100-001.png",
            ],
            {("benign", "14 22549", False), ("malignant", "14 2523", False)},
            None,
        ),
        (["a/1.tif/x.png", "b/2.tif/x.png", "b/.old/x.png"], {("a", "1 tif", False), ("b", "2 tif", False)}, None),
        (["7/0/x.png", "8/1/x.png", "9/1/x.png"], {("7", "0", False), ("8", "1", False), ("9", "1", False)}, "reverse"),
    ],
)
def test_class_folders_as_people_have_them(tmp_path, names, expected, note):
    found, notes = read_tree(tmp_path, names)
    assert found == expected
    assert [note in own for own in notes] == [True] * bool(note)


def test_patients_above_the_classes_are_refused(tmp_path):
    with pytest.raises(InputError, match="a class where its patient belongs"):
        read_tree(tmp_path, ["P1/benign/x.png", "P2/malignant/x.png"])


def test_a_linked_patient_is_found_and_no_copy_is_on_both_sides(folders, tmp_path):
    copy = shutil.copytree(folders, tmp_path / "train")
    (copy / "benign" / "P0").rename(tmp_path / ".elsewhere")
    (copy / "benign" / "P0").symlink_to(tmp_path / ".elsewhere")
    shutil.copytree(folders / "benign" / "P2", tmp_path / "test" / "benign" / "again")
    shutil.copytree(folders / "benign" / "P4", copy / "malignant" / "misfiled")
    assert read_tree(tmp_path, [])[0] == {
        (list(SPACINGS)[number % 2], f"p {number}", False) for number in range(8) if number != 4
    }


def test_a_manifest_may_say_patient_and_a_dark_tile_stops_nothing(folders, tmp_path):
    manifest = manifest_of(folders, tmp_path / "set") / "manifest.csv"
    manifest.write_text(manifest.read_text().replace("group,mpp,split", "Patient,mpp,region"))
    Image.fromarray(drawn("benign") // 8).save(tmp_path / "set" / "images" / "P0-0.png")
    trained = histolink.diagnose_train(manifest.parent, tmp_path / "model", **SMALL)
    assert [trained.metrics[level]["count"] for level in ("image", "patient")] == [15, 8]
    assert any("dark" in note for note in trained.notes)


def test_heat_maps_among_the_slides_are_no_slides(model, tmp_path):
    save_field(tmp_path / "x.png", case())
    for _ in range(2):
        assert histolink.diagnose_predict(tmp_path, tmp_path / "out", model=model.output, mpp=0.5).done == ["x.png"]


def test_regions_from_cytomine_train_across_scanners(site, tmp_path):
    for number, mpp in enumerate((0.25, 0.5, 0.5)):
        image, zoom = site.add_image(f"{number}.png", case(seed=number, mpp=mpp), mpp), 0.5 / mpp
        for name, box in (("Tumor", (0, 0, 256, 256)), ("Stroma", (256, 0, 640, 256)), ("Stroma", (0, 270, 640, 280))):
            site.draw(image, shapely.box(*zoom * np.array(box)), name)
    histolink.cytomine_pull(site.project["id"], tmp_path / "pulled")
    trained = histolink.diagnose_train(tmp_path / "pulled", tmp_path / "model", **SMALL)
    assert json.loads((trained.output / "diagnosis.json").read_text())["patches"] == [3 * 24, 3 * 16]
    assert trained.metrics["image"]["auc"]["value"] == 1
    assert any("3 slides name no patient" in note for note in trained.notes)


def test_it_is_judged_on_whole_patients_as_scikit_learn_would(model):
    rows = rows_of(model.output / "images.csv")
    folds = {(row["image"].split("/")[1], row["fold"]) for row in rows}
    assert len(folds) == 8 and len({fold for _, fold in folds}) == 3
    assert [model.metrics[level]["count"] for level in ("patch", "image", "patient")] == [64, 16, 8]
    assert model.metrics["patch"]["auc"]["value"] > 0.95
    assert json.loads((model.output / "metrics.json").read_text()) == model.metrics


def test_labels_that_say_nothing_are_not_learnt_by_heart(folders, tmp_path):
    def relabel(rows):
        return [row | {"label": "abc"[int(row["group"][1]) // 2 % 3]} for row in rows]

    dataset = manifest_of(folders, tmp_path / "set", relabel)
    trained = histolink.diagnose_train(dataset, tmp_path / "model", patch=64, folds=8)
    rows, image = rows_of(tmp_path / "model" / "images.csv"), trained.metrics["image"]
    labels, chances = [row["label"] for row in rows], [[float(row[f"probability: {c}"]) for c in "abc"] for row in rows]
    called = ["abc"[np.argmax(own)] for own in chances]
    assert image["auc"]["value"] == pytest.approx(metrics.roc_auc_score(labels, chances, multi_class="ovr"), abs=0.01)
    assert image["f1"]["value"] == pytest.approx(metrics.f1_score(labels, called, average="macro"))
    assert image["accuracy"]["value"] == pytest.approx(metrics.accuracy_score(labels, called))
    assert image["auc"]["low"] < 0.5 and "may be chance" in (tmp_path / "model" / "report.html").read_text()


def test_a_test_split_is_never_learnt_from_and_the_saved_network_is_the_judged_one(folders, tmp_path, monkeypatch):
    def split(rows):
        return [row | {"split": "test" if row["group"] in ("P0", "P1") else "train"} for row in rows]

    dataset, fit, seen = manifest_of(folders, tmp_path / "set", split), Texture.fit, []
    monkeypatch.setattr(Texture, "fit", lambda *given: seen.append(set(given[4][given[2]].tolist())) or fit(*given))
    trained = histolink.diagnose_train(dataset, tmp_path / "model", patch=64)
    assert seen == [{2, 3, 4, 5, 6, 7}]
    run = histolink.diagnose_predict(sorted(dataset.glob("images/P[01]*")), tmp_path / "out", model=trained.output)
    judged = [float(row["probability: malignant"]) for row in rows_of(trained.output / "images.csv")]
    assert [row["malignant"] for row in run.scores] == pytest.approx(judged, abs=0.01)

    write_pyramid(tmp_path / "scan.tif", case(), 0.5)
    [failure] = histolink.diagnose_predict(tmp_path / "scan.tif", tmp_path / "o", model=trained.output).failures
    assert "--model-mpp" in str(failure.error)
    assert histolink.diagnose_predict(tmp_path / "scan.tif", tmp_path / "o", model=trained.output, model_mpp=0.5).done


def test_without_patients_it_trains_but_gives_no_figure(folders, tmp_path, command):
    for path in folders.glob("*/*/0.png"):
        save_field(
            tmp_path / "flat" / path.parts[-3] / f"{path.parent.name}.png", np.asarray(Image.open(path))[:50, :50]
        )
    result = command("diagnose", "train", tmp_path / "flat", "-o", tmp_path / "model")
    assert "patients are unknown" in result.err
    assert json.loads((tmp_path / "model" / "metrics.json").read_text()) == {}
    assert json.loads((tmp_path / "model" / "diagnosis.json").read_text())["cut"]["side"] == 50


@pytest.mark.parametrize(
    ("edit", "options", "message"),
    [
        (lambda rows: [row | {"label": "Benign." if row["group"] < "P4" else "benign"} for row in rows], {}, "2 to 30"),
        (lambda rows: [rows[0] | {"split": "test"}, *rows[1:]], {}, "P0 is both in the test split"),
        (lambda rows: [rows[0] | {"split": "Testing", "group": "p-00"}, *rows[1:]], {}, "p-00 is both in the test"),
        (lambda rows: [row | {"split": "test"} for row in rows], {}, "no picture to learn from"),
        (lambda rows: [rows[0] | {"mpp": "0.5"}, *rows[1:]], {}, "has no pixel size"),
        (lambda rows: [rows[0] | {"group": ""}, *rows[1:]], {}, "row 2: it has no group"),
        (list, {"model_mpp": 1}, "give --mpp"),
        (list, {"tumour_class": "dcis"}, "one of benign, malignant"),
        (list, {"backbone": "hf-hub:someone/else"}, "timm has no network"),
        (list, {"patch": 8}, "--patch must be"),
        (list, {"minutes": 5}, "for --preset patchsight"),
    ],
)
def test_bad_input_is_named_and_nothing_is_written(folders, tmp_path, edit, options, message):
    with pytest.raises(InputError, match=message):
        histolink.diagnose_train(manifest_of(folders, tmp_path / "set", edit), tmp_path / "model", **options)
    assert [path.name for path in tmp_path.iterdir()] == ["set"]


@pytest.mark.parametrize("mpp", [0.25, 0.5])
def test_a_slide_is_mapped_and_then_scored_inside_its_tumour(model, tmp_path, command, prelabel, mpp):
    (slides := tmp_path / "slides").mkdir()
    write_pyramid(slides / "tumour.tif", case(mpp=mpp), mpp)
    write_pyramid(slides / "healthy.tif", case(0, mpp=mpp), mpp)
    save_field(slides / "=glass.png", np.full((300, 300, 3), 243, np.uint8))
    (slides / "broken.tif").write_bytes(b"II*\0")
    out = command("diagnose", "predict", slides, "--model", model.output, "-o", tmp_path / "out", status=1).folder
    glass, healthy, tumour = rows_of(out / "predictions.csv")
    assert glass == {"slide": "'=glass.png", "benign": "", "malignant": ""}
    assert float(healthy["malignant"]) < 0.1 and float(tumour["malignant"]) == pytest.approx(0.4, abs=0.1)
    assert [path.name for path in (out / "regions").iterdir()] == ["tumour.tif.geojson"]
    [region] = read_regions(out / "regions" / "tumour.tif.geojson")
    assert overlap(region.shape, shapely.box(0, 0, 128 / mpp, 128 / mpp)) > 0.85
    assert np.isnan(np.load(out / "maps" / "tumour.tif.npy")[-1]).all()

    scored = prelabel(slides / "tumour.tif", slides / "healthy.tif", "--marker", "er", "--rois", out / "regions")
    assert scored.row("predicted malignant 1")["allred"] and not scored.row(slide="healthy.tif")["allred"]


def test_slides_of_one_name_keep_their_own_regions(model, tmp_path, prelabel):
    for name, width in (("a", 128), ("b", 384)):
        save_field(tmp_path / "slides" / name / "x.png", case(width))
    run = histolink.diagnose_predict(tmp_path / "slides", tmp_path / "out", model=model.output)
    scored = prelabel(tmp_path / "slides", "--marker", "er", "--rois", tmp_path / "out" / "regions")
    small, large = (float(scored.row(slide=row["slide"])["area_mm2"]) for row in run.scores)
    assert large / small == pytest.approx(3, abs=0.5)


def test_predictions_replace_no_model_and_a_damaged_model_is_refused(model, tmp_path):
    picture, before = save_field(tmp_path / "x.png", case()), snapshot(model.output)
    with pytest.raises(InputError, match="would be lost"):
        histolink.diagnose_predict(picture, model.output, model=model.output)
    assert snapshot(model.output) == before
    copy = shutil.copytree(model.output, tmp_path / "copy")
    with (copy / "network.onnx").open("r+b") as file:
        file.seek(50_000)
        file.write(b"damage")
    with pytest.raises(InputError, match="damaged"):
        histolink.diagnose_predict(picture, tmp_path / "out", model=copy)


def test_regions_are_pushed_to_qupath_and_are_no_truth_when_pulled(model, tmp_path, command):
    write_pyramid(slide := tmp_path / "case.tif", case(), 0.5)
    make_project(project := tmp_path / "project", builder(slide, (640, 384)))
    histolink.diagnose_predict(slide, tmp_path / "out", model=model.output)
    assert "1 model-labelled region added" in command("qupath", "push", project, tmp_path / "out").out
    assert histolink.qupath_sync(project, marker="er").scores[0]["region"] == "predicted malignant 1"
    histolink.qupath_pull(project, tmp_path / "pulled")
    with pytest.raises(InputError, match="a model proposed"):
        histolink.diagnose_train(tmp_path / "pulled", tmp_path / "again")


def test_regions_are_pushed_to_cytomine(model, site, tmp_path, command):
    image = site.add_image("case.png", pixels := case(), 0.5)
    histolink.diagnose_predict(save_field(tmp_path / "case.png", pixels), tmp_path / "out", model=model.output)
    command("cytomine", "push", "--project", site.project["id"], tmp_path / "out")
    [pushed] = [site.shape(own) for own in site.annotations.values() if own["image"] == image["id"]]
    assert overlap(pushed, shapely.box(0, 0, 256, 256)) > 0.85


def test_regions_are_in_the_frame_of_the_scanned_part(model, tmp_path):
    pixels, scanned = np.full((768, 1280, 3), 243, np.uint8), np.zeros((3, 5), bool)
    pixels[256:640, 512:1024], scanned[1:3, 2:4] = case()[:, :512], True
    slide = write_mrxs(tmp_path / "case.mrxs", pixels, scanned, 0.5, levels=2)
    histolink.diagnose_predict(slide, tmp_path / "out", model=model.output)
    [proposal] = proposals_in(tmp_path / "out")
    assert (proposal.origin, proposal.size) == ((512, 256), (512, 512))
    assert overlap(proposal.regions[0].shape, shapely.box(0, 0, 256, 256)) > 0.85


def test_a_tumour_drawn_inside_stroma_is_no_stroma(tmp_path):
    write_pyramid(slide := tmp_path / "case.tif", case(), 0.5)
    person = make_project(project := tmp_path / "project", builder(slide, (640, 384)))
    person.draw("around", shapely.box(0, 0, 640, 256), "Stroma")
    person.draw("inside", shapely.box(20, 10, 256, 250), "Tumor")
    histolink.qupath_pull(project, tmp_path / "pulled")
    areas = {own.label: own.area() for own in read_pictures(tmp_path / "pulled", [])}
    assert areas["Tumor"].all() and not areas["Stroma"][10:250, 20:256].any() and areas["Stroma"][:, 256:].all()
    trained = histolink.diagnose_train(tmp_path / "pulled", tmp_path / "model", **SMALL)
    assert trained.metrics == {}
    histolink.diagnose_predict(save_field(tmp_path / "new.png", case(384, 5)), tmp_path / "out", model=trained.output)
    [region] = read_regions(tmp_path / "out" / "regions" / "new.png.geojson")
    assert overlap(region.shape, shapely.box(0, 0, 384, 256)) > 0.8


def test_the_published_preset_learns_frozen_and_then_throughout(folders, tmp_path, monkeypatch, command):
    monkeypatch.setattr(patchsight, "_MOST_EPOCHS", 4)
    options = "--preset", "patchsight", "--backbone", "resnet18.a1_in1k", "--patch", 64, "--folds", 0
    result = command("diagnose", "train", folders, "-o", tmp_path / "model", *options)
    assert "frozen, epoch 4" in result.out and "fine-tuned, epoch 1" in result.out
    new = [save_field(tmp_path / f"{label}.png", drawn(label, (256, 256), 99)) for label in SPACINGS]
    benign, malignant = histolink.diagnose_predict(new, tmp_path / "out", model=tmp_path / "model").scores
    assert benign["malignant"] < malignant["malignant"]


def test_reinhard_takes_a_cast_away():
    patch = drawn("malignant")
    tinted = (patch * np.array([0.8, 0.9, 0.95])).astype(np.uint8)
    assert abs(reinhard(patch).astype(int) - reinhard(tinted)).mean() < abs(patch.astype(int) - tinted).mean() / 3


@pytest.mark.parametrize("seed", range(8))
def test_patches_of_any_picture_have_their_size_and_cover_it(tmp_path, seed):
    height, width = np.random.default_rng(seed).integers(20, 300, 2)
    pixels = drawn("malignant", (300, 300))[:height, :width]
    with open_slide(save_field(tmp_path / "x.png", pixels)) as slide:
        grid = Grid(slide, None, Cut(64, 32, None, reinhard=False), 1)
        first, last = grid.patch(grid.cells[0]), grid.patch(grid.cells[-1])
    assert first.shape == last.shape == (64, 64, 3)
    assert (first[0, 0] == pixels[0, 0]).all() and (
        last[min(height, 64) - 1, min(width, 64) - 1] == pixels[-1, -1]
    ).all()


def test_from_slides_to_a_survival_curve(model, tmp_path, command):
    """The more of a slide is tumour, the sooner its patient dies."""
    rng, lines = np.random.default_rng(0), ["patient,age,months,died"]
    for number in range(40):
        width = 64 * (number % 5 + 1)
        save_field(tmp_path / "slides" / f"P{number}_ER.png", case(width, number)[:128, :384])
        lines.append(f"P{number},{rng.integers(40, 80)},{110 - width / 4 + rng.normal(0, 8):.1f},{int(number % 4 > 0)}")
    (table := tmp_path / "clinical.csv").write_text("\n".join(lines))
    slides, maps, scores = (tmp_path / name for name in ("slides", "maps", "scores"))
    command("diagnose", "predict", slides, "--model", model.output, "-o", maps)
    command("prelabel", slides, "--rois", maps / "regions", "-o", scores)
    joined = "--results", maps, "--results", scores
    outcome = "--time", "months", "--event", "died", "--models", "cox", "--folds", 2
    fitted = command("prognose", "fit", table, *outcome, *joined, "-o", tmp_path / "fit")
    assert "image features improve" in fitted.out
    assert {"age", "image: malignant probability", "image: er h_score"} <= set(
        rows_of(fitted.folder / "patients.csv")[0]
    )
    curves = command("prognose", "predict", table, "--model", fitted.folder, *joined, "-o", tmp_path / "curves")
    risks = [float(row["risk"]) for row in rows_of(curves.folder / "predictions.csv")]
    assert np.median(risks[4::5]) > np.median(risks[2::5]) > np.median(risks[::5])
