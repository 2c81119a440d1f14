"""The panel, its files, and its classifiers in the pipeline."""

import csv
import json
import re
import subprocess
import sys

import numpy as np
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from pyarrow import parquet

import histolink
from histolink.agreement.matching import match_points
from histolink.cells import CLASSES
from histolink.learn.audit import members
from histolink.learn.folds import assign_folds
from histolink.slides.synthetic import write_pyramid
from pathologist import builder, make_project
from support import mislabelled, save_dataset, save_field, snapshot, tissue

QUICK = ("--panel", "linear,forest")


def table(path):
    with path.open(encoding="utf-8", newline="") as lines:
        return list(csv.DictReader(lines))


def flagged(folder):
    return {(row["name"], row["id"]) for row in table(folder / "votes.csv") if row["flagged"] == "True"}


def test_the_default_panel_finds_the_wrong_labels_and_resumes(tmp_path, command, monkeypatch):
    dataset, wrong = mislabelled(tmp_path / "data")
    out = tmp_path / "out"
    command("revalidate", dataset, "-o", out, "--panel", "default,timm/resnet18.no_such_weights")
    assert wrong <= flagged(out)
    assert len(flagged(out)) <= 2 * len(wrong)
    votes, summary = table(out / "votes.csv"), json.loads((out / "revalidation.json").read_bytes())
    assert summary["voters"] == members.PRESETS["default"]
    assert list(summary["unavailable"]) == ["resnet18.no_such_weights"]
    assert all(int(row["wrong"]) == list(row.values()).count("wrong") for row in votes)
    assert all((row["flagged"] == "True") == (int(row["wrong"]) >= 3) for row in votes)
    assert {
        (row["name"], row["id"]) for row in sorted(votes, key=lambda row: -float(row["doubt"]))[: len(wrong)]
    } == wrong
    assert [model["model"] for model in summary["models"][-2:]] == ["stack", "DAB thresholds"]
    assert summary["models"][-1]["accuracy"] == pytest.approx(1 - len(wrong) / len(votes), abs=0.01)
    assert sum(
        float(value) for name, value in table(out / "probabilities.csv")[0].items() if "cnn" in name
    ) == pytest.approx(1, abs=1e-3)
    for path in (out / "flagged").iterdir():
        index, name, occurrence = re.fullmatch(r"(\d+)_(\w+)_(\d)\.png", path.name).groups()
        assert [votes[int(index) - 1][own] for own in ("name", "wrong", "flagged")] == [name, occurrence, "True"]
    assert "did not vote" in (out / "report.html").read_text(encoding="utf-8")

    monkeypatch.setattr(members.OnMeasurements, "fit", lambda *_: pytest.fail("it was fitted again"))
    command("revalidate", dataset, "-o", out)
    assert table(out / "votes.csv") == votes
    (dataset / "classes" / "field0.csv").write_text("id,class\n1,weak")
    assert "other labels" in command("revalidate", dataset, "-o", out, status=2).err
    assert "would be lost" in command("revalidate", dataset, "-o", out / "flagged", status=2).err


def test_the_papers_preset_names_32_networks_that_timm_knows():
    import timm

    assert len(set(members.PRESETS["paper"]) & set(timm.list_pretrained())) == 32


@given(st.integers(2, 40), st.integers(2, 10), st.integers(0, 100))
def test_no_group_is_in_two_folds(groups, count, seed):
    rng = np.random.default_rng(seed)
    owners = np.append(np.arange(groups), rng.integers(groups, size=100))
    folds = assign_folds(rng.integers(3, size=len(owners)), owners.astype(str), count, seed)
    assert len(set(zip(owners, folds, strict=True))) == groups
    assert 2 <= len(set(folds)) == folds.max() + 1 <= count


def test_folds_by_nucleus_leak_what_folds_by_patient_do_not(tmp_path):
    """Each patient has one class, which only that patient's counterstain gives away."""
    drawn = [
        tissue(np.ones((200, 200), bool), shares=[1], counterstain=0.2 + 0.1 * seed, seed=seed) for seed in range(6)
    ]
    dataset = save_dataset(
        tmp_path / "data", [(own, ["ab"[place % 2]] * len(own.centres)) for place, own in enumerate(drawn)]
    )
    honest, leaky = (
        histolink.revalidate(dataset, tmp_path / "out", panel="forest", fold_by=by) for by in ("group", "nucleus")
    )
    assert honest.models[0]["accuracy"] < 0.5 < 0.7 < leaky.models[0]["accuracy"]


def test_points_and_folders_of_crops(tmp_path, command):
    dataset, wrong = mislabelled(tmp_path / "points", points=True)
    assert flagged(command("revalidate", dataset, "-o", tmp_path / "a", *QUICK).folder) == wrong

    drawn = tissue(np.ones((600, 600), bool), mpp=0.25, shares=(0.5, 0, 0, 0.5))
    pixels, names = drawn.pixels(), np.where(drawn.classes > 0, "Brown", "Blue")
    names[:3] = np.where(drawn.classes[:3] > 0, "Blue", "Brown")
    for number, ((x, y), name) in enumerate(zip(drawn.centres.astype(int), names, strict=True)):
        (tmp_path / "crops" / name).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels[max(y - 21, 0) : y + 21, max(x - 23, 0) : x + 23]).save(
            tmp_path / "crops" / name / f"{number}.png"
        )
    result = command("revalidate", tmp_path / "crops", "-o", tmp_path / "b", *QUICK)
    assert flagged(result.folder) == {(f"{names[number]}/{number}.png", "1") for number in range(3)}
    assert "folds are by nucleus" in result.err


def test_labels_that_can_both_hold_are_not_flagged(tmp_path):
    drawn = [tissue(np.ones((300, 300), bool), seed=seed + 1) for seed in range(3)]
    spellings = (CLASSES, ["negative", *["positive"] * 3], ["Tumor: Negative", "Tumor: 1+", "Tumor: 2+", "3+"])
    fields = [(own, np.array(names)[own.classes]) for own, names in zip(drawn, spellings, strict=True)]
    result = histolink.revalidate(save_dataset(tmp_path / "data", fields), tmp_path / "out", panel="linear")
    assert result.flagged < 0.05 * result.nuclei


def test_slivers_of_a_pulled_field_are_left_out(tmp_path, command):
    dataset, _ = mislabelled(tmp_path / "data")
    manifest = dataset / "manifest.csv"
    manifest.write_text(manifest.read_text().replace("mpp", "mpp,slide,x,y").replace("0.5", "0.5,a,0,0"))
    ids = np.array(Image.open(path := dataset / "labels" / "field0.png"))
    ids[0, :2] = 9000
    Image.fromarray(ids).save(path)
    with (dataset / "classes" / "field0.csv").open("a") as file:
        file.write("\n9000,strong")
    result = command("revalidate", dataset, "-o", tmp_path / "out", "--panel", "linear")
    assert "slivers" in result.err
    assert "9000" not in {row["id"] for row in table(result.folder / "votes.csv")}


def test_a_classifier_does_not_grade_another_kind_of_marker(field, tumour_classifier, tmp_path, prelabel):
    dataset, _ = mislabelled(tmp_path / "data")
    graded = histolink.revalidate(dataset, tmp_path / "out", panel="linear", save="linear").classifier
    for marker in ("her2", "til"):
        assert f"not grades of {marker}" in prelabel(field, "--marker", marker, "--classifier", graded).err
    assert prelabel(field, "--marker", "none", "--classifier", graded).row()["predicted"]
    plain, own = (prelabel(field, "--marker", "til", *more).row() for more in ([], ["--classifier", tumour_classifier]))
    assert own["lymphocytes"] == plain["lymphocytes"] != "0"


def test_unreviewed_machine_labels_are_not_checked_unless_asked(tmp_path, command):
    dataset, _ = mislabelled(tmp_path / "data")
    for path in (dataset / "classes").iterdir():
        path.write_text(
            path.read_text().replace("\n", ",machine\n").replace("class,machine", "class,origin") + ",machine"
        )
    assert "--machine-labels" in command("revalidate", dataset, "-o", tmp_path / "out", *QUICK, status=2).err
    command("revalidate", dataset, "-o", tmp_path / "out", *QUICK, "--machine-labels")


@pytest.mark.parametrize(
    "options",
    [
        ["--panel", "linear,forest,resnet18.a1_in1k", "--save", "stack"],
        ["--panel", "cnn", "--folds", 2, "--save", "cnn"],
        ["--panel", "resnet18.a1_in1k", "--fine-tune", "--folds", 2, "--save", "resnet18.a1_in1k"],
    ],
)
def test_a_saved_classifier_takes_the_place_of_the_thresholds(
    options, mixed, field, tmp_path, command, prelabel, monkeypatch
):
    """These readers call everything up to moderate negative."""
    # Full batches take minutes on a CPU without bfloat16.
    monkeypatch.setattr("histolink.learn.audit.networks._BATCH", 24)
    drawn = [tissue(np.ones((300, 300), bool), seed=seed + 1) for seed in range(2)]
    dataset = save_dataset(
        tmp_path / "data", [(own, np.where(own.classes == 3, "Positive", "Negative")) for own in drawn]
    )
    classifier = command("revalidate", dataset, "-o", tmp_path / "out", *options).folder / "classifier"
    result = prelabel(field, "--marker", "er", "--classifier", classifier)
    matching = match_points(result.centres, mixed.centres, 3)
    expected = np.where(mixed.classes == 3, "strong", "negative")[matching.reference]
    assert np.mean(result.cells["class"][matching.found] == expected) > 0.8
    assert set(result.cells["predicted"]) == {"Positive", "Negative"}


@pytest.fixture(scope="module")
def tumour_classifier(tmp_path_factory):
    """Here the blue nuclei are stroma."""
    folder, drawn = (
        tmp_path_factory.mktemp("tumour"),
        [tissue(np.ones((300, 300), bool), seed=seed + 1) for seed in range(2)],
    )
    dataset = save_dataset(folder / "data", [(own, np.array(["Stroma", *CLASSES[1:]])[own.classes]) for own in drawn])
    return histolink.revalidate(dataset, folder / "out", panel="linear", tumour=True, save="linear").classifier


def test_a_tumour_classifier_restricts_the_scores(tumour_classifier, mixed, tmp_path, prelabel, command):
    write_pyramid(slide := tmp_path / "slide.tif", mixed.pixels(), 0.5)
    plain, result = (
        prelabel(slide, "--marker", "er").row(),
        prelabel(slide, "--marker", "er", "--classifier", tumour_classifier),
    )
    row = result.row()
    assert (plain["allred"], row["percent_positive"], row["allred_proportion"]) == ("", "100", "5")
    assert [row[name] for name in CLASSES[1:]] == [plain[name] for name in CLASSES[1:]]
    assert row["predicted"] == f"tumour={row['cells']};other={plain['negative']}"
    assert row["flags"] == "other_cells_left_out"
    assert set(parquet.read_table(result.file("excluded.parquet"))["predicted"].to_pylist()) == {"other"}
    (tmp_path / "lab.toml").write_text("moderate = 0.1")
    command("rescore", result.folder, "--profile", tmp_path / "lab.toml")
    assert (result.row()["cells"], result.row()["moderate"]) == (row["cells"], "0")
    assert "all grades" in prelabel(slide, "--classifier", tumour_classifier, "--borderline-only").err

    code = "import sys, histolink; histolink.prelabel(*sys.argv[1:3], classifier=sys.argv[3]); print(*sys.modules)"
    loaded = subprocess.check_output(
        [sys.executable, "-c", code, slide, tmp_path / "base", tumour_classifier], text=True
    )
    assert not {"torch", "sklearn"} & set(loaded.split())


def test_a_classifier_in_a_sync(tumour_classifier, mixed, tmp_path, qupath):
    write_pyramid(slide := tmp_path / "slide.tif", mixed.pixels(), 0.5)
    person = make_project(tmp_path / "project", builder(slide, (512, 512)))
    person.draw("left", shapely.box(0, 0, 250, 512))
    first = qupath("sync", person.project, "--classifier", tumour_classifier).row("left")
    assert int(first["cells"]) == len(person.detections) == int(first["cells"]) - int(first["negative"])
    before = snapshot(person.project)
    assert (
        qupath("sync", person.project, "--classifier", tumour_classifier, "-o", tmp_path / "new").row("left") == first
    )
    assert snapshot(person.project) == before
    person.change(next(iter(person.detections)), class_name="Negative")
    assert qupath("sync", person.project, "--classifier", tumour_classifier).row("left")["negative"] == "1"


def test_only_borderline_nuclei_are_given_to_the_classifier(mixed, field, tmp_path, prelabel):
    dataset, _ = mislabelled(tmp_path / "data")
    classifier = histolink.revalidate(dataset, tmp_path / "out", panel="forest", save="forest").classifier
    (profile := tmp_path / "lab.toml").write_text("weak = 0.042\nmoderate = 0.06\nstrong = 0.3")
    cells = prelabel(
        field, "--marker", "er", "--profile", profile, "--classifier", classifier, "--borderline-only"
    ).cells
    is_asked = np.isfinite(cells["probability"])
    assert set(cells["predicted"][is_asked]) == set(cells["class"][is_asked]) == {"weak"}
    assert is_asked.sum() == np.sum(abs(cells["dab"] / 0.042 - 1) <= 0.15) > 20
    assert "strong" not in cells["class"]


def test_a_damaged_classifier_is_named(tumour_classifier, tmp_path, prelabel, mixed):
    field = save_field(tmp_path / "field.png", mixed.pixels())
    assert "not a classifier folder" in prelabel(field, "--classifier", tmp_path).err
    settings = json.loads((tumour_classifier / "classifier.json").read_bytes())
    (tmp_path / "classifier.json").write_text(json.dumps(settings | {"classes": ["a", "b", "c"]}))
    (tmp_path / "model-0.onnx").write_bytes((tumour_classifier / "model-0.onnx").read_bytes())
    assert "do not fit its classes" in prelabel(field, "--classifier", tmp_path).err
