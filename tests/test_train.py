"""Training the built-in engine, and the loop of corrections on both platforms."""

import filecmp
import json
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
import shapely
from PIL import Image
from pyarrow import parquet
from skimage.segmentation import expand_labels

import histolink
from cytomine_support import centres_of, nuclei
from histolink.agreement.cells import Notes
from histolink.agreement.matching import match_points
from histolink.agreement.truth import labelled_fields
from histolink.dataset import read_dataset
from histolink.learn.record import group_digest
from histolink.learn.splits import groups_of, split_fields
from histolink.slides.synthetic import write_pyramid
from pathologist import Pathologist, builder, detection, make_project
from support import save_dataset, snapshot, tissue


@pytest.fixture(autouse=True)
def brief_calibration(monkeypatch):
    """The full one takes longer than these tests train for. Commands in their own process still do it."""
    monkeypatch.setattr("histolink.learn.builtin_trainer._CALIBRATION_CROPS", 24)


def fields(count):
    return [(tissue(np.ones((160, 160), bool), seed=seed), None) for seed in range(count)]


def with_column(folder, name, values):
    header, *rows = (folder / "manifest.csv").read_text().replace("split,", "").replace("none,", "").splitlines()
    lines = [f"{header},{name}", *(f"{row},{value}" for row, value in zip(rows, values, strict=True))]
    (folder / "manifest.csv").write_text("\n".join(lines))
    return folder


def test_it_learns_a_laboratorys_convention_and_says_so(tmp_path, command):
    """This laboratory draws its outlines wide."""
    drawn = fields(5)
    for own, _ in drawn:
        own.labels[:] = expand_labels(own.labels, 4)
    dataset = save_dataset(tmp_path / "data", drawn, groups=[f"patient-{number}" for number in range(5)])
    model = tmp_path / "model"
    result = command("train", dataset, "-o", model, "--steps", 50)
    assert "beat its starting point on 1 held-out group" in result.out
    assert "WARNING" not in result.out + result.err
    record = json.loads((model / "training.json").read_bytes())
    assert record["verdict"]["new"]["instance_f1"] > record["verdict"]["start"]["instance_f1"] + 0.1
    assert Image.open(model / "curves.png").size[0] > 500
    assert "non-commercial" in (model / "card.md").read_text(encoding="utf-8")
    assert not any(b"patient-" in content or bytes(tmp_path) in content for content in snapshot(model).values())

    compared = histolink.evaluate(dataset, tmp_path / "report", engine="builtin", model=model)
    assert [row["images"] for row in compared.rows] == [1, 1]
    assert [row["instance_f1"] for row in compared.rows] == pytest.approx(
        [record["verdict"][which]["instance_f1"] for which in ("start", "new")]
    )
    before = snapshot(model)
    command("train", dataset, "-o", model, "--steps", 50)
    assert "other data or settings" in command("train", dataset, "-o", model, "--seed", 1, status=2).err
    assert "would be lost" in command("train", dataset, "-o", dataset, status=2).err
    assert snapshot(model) == before


@pytest.mark.parametrize("how", ["areas", "unreviewed", "not at all"])
def test_unlabelled_area_is_not_background(how, mixed, field, tmp_path, prelabel):
    drawn = fields(3)
    for own, _ in drawn:
        own.labels[np.append(False, own.centres[:, 0] > 40)[own.labels]] = 0
    dataset = save_dataset(tmp_path / "data", drawn)
    if how == "areas":
        (dataset / "areas").mkdir()
        for number in range(3):
            Image.fromarray(np.tile(np.arange(160) < 30, (160, 1))).save(dataset / "areas" / f"field{number}.png")
    elif how == "unreviewed":
        with_column(dataset, "reviewed", ["false"] * 3)
    trained = histolink.train(dataset, tmp_path / "model", steps=50, hold_out=0)
    assert trained.is_better is None
    result = prelabel(field, "--model", trained.output)
    sure = np.sum(result.cells["confidence"] > 0.8) / len(mixed.centres)
    assert sure < 0.5 if how == "not at all" else sure > 0.9


def test_a_killed_run_carries_on_to_the_same_weights(tmp_path, command):
    dataset = save_dataset(tmp_path / "data", fields(1))
    options = ["train", dataset, "--steps", "20", "-o"]
    process = subprocess.Popen([sys.executable, "-m", "histolink", *options, tmp_path / "killed"])
    record = tmp_path / "killed" / "training.json"
    while process.poll() is None and not (record.exists() and json.loads(record.read_bytes())["steps"]):
        time.sleep(0.02)
    process.send_signal(signal.SIGKILL)
    process.wait()
    assert not (tmp_path / "killed" / "model.json").exists()
    assert "Carrying on from step" in command(*options, tmp_path / "killed").out
    command(*options, tmp_path / "whole")
    assert filecmp.cmp(*(tmp_path / name / "weights.safetensors" for name in ("killed", "whole")), shallow=False)


def test_the_command_ends_with_no_noise_from_libraries(tmp_path):
    dataset = save_dataset(tmp_path / "data", fields(1))
    options = ["train", dataset, "-o", tmp_path / "model", "--engine", "bunet", "--steps", "1", "-q"]
    said = subprocess.run([sys.executable, "-m", "histolink", *options], capture_output=True, text=True, check=True)
    assert all(line.startswith("warning: ") for line in said.stderr.splitlines()), said.stderr


def test_the_time_budget_ends_training(tmp_path):
    histolink.train(save_dataset(tmp_path / "data", fields(1)), tmp_path / "model", minutes=0.01, steps=10**6)
    record = json.loads((tmp_path / "model" / "training.json").read_bytes())
    assert record["seconds"] >= 0.6
    assert record["steps"] < 1000


def test_splits_keep_patients_apart_and_honour_the_manifest(tmp_path):
    dataset = save_dataset(tmp_path / "data", fields(1) * 12, groups=[f"p{number // 2}" for number in range(12)])

    def split(seen=(), validates=True):
        parts = split_fields(labelled_fields(read_dataset(dataset), Notes()), 0.2, seen, validates=validates)
        return [groups_of(part) for part in parts]

    training, validation, held_out = split()
    assert (len(training), len(validation), len(held_out), len({*training, *validation, *held_out})) == (4, 1, 1, 6)
    assert split({group_digest(group) for group in held_out + validation + training[1:]})[2] == training[:1]
    with_column(dataset, "split", ["Test"] * 2 + ["val"] * 2 + ["train"] * 8)
    assert split() == [["p2", "p3", "p4", "p5"], ["p1"], ["p0"]]
    (dataset / "manifest.csv").write_text((dataset / "manifest.csv").read_text().replace("train", "test", 1))
    with pytest.raises(histolink.InputError, match="'p2' has fields for test and for training"):
        split()


def test_bad_requests_are_named_before_anything_is_written(tmp_path, command):
    dataset = with_column(save_dataset(tmp_path / "data", fields(2)), "reviewed", ["no", "no"])
    cases = {
        "--minutes must be above 0": ["--minutes", "nan"],
        "--hold-out": ["--hold-out", 1],
        "--plain goes with": ["--plain"],
        "contradict": ["--from-scratch", "--model", "nuclei"],
        "mark regions as reviewed": ["--engine", "bunet"],
    }
    for message, options in cases.items():
        assert message in command("train", dataset, "-o", tmp_path / "model", *options, status=2).err
    assert not (tmp_path / "model").exists()


def typical_area(result):
    cells = parquet.read_table(min(result.folder.glob("*/cells.parquet"))).to_pydict()
    return np.median(np.array(cells["area_um2"])[np.array(cells["region"]) == "new"])


def test_the_loop_through_qupath(tmp_path, qupath, command):
    """In one reviewed region of each slide, the pathologist redraws nearly all the nuclei wider."""
    slides = [tmp_path / f"case{number}.tif" for number in range(3)]
    for seed, slide in enumerate(slides):
        write_pyramid(slide, tissue(np.ones((260, 520), bool), seed=seed).pixels(), 0.5)
    project = make_project(tmp_path / "project", *(builder(slide, (520, 260)) for slide in slides)).project
    people = [Pathologist(project, entry) for entry in (1, 2, 3)]
    for person in people:
        person.draw("taught", shapely.box(10, 10, 250, 250))
        person.draw("new", shapely.box(270, 10, 510, 250))
    first = qupath("sync", project)
    assert (
        "nothing to learn"
        in command(
            "train", qupath("pull", project, "-o", tmp_path / "data").folder, "-o", tmp_path / "model", status=2
        ).err
    )

    def taught(person):
        return {item.id: item.roi.shape for item in person.detections.values() if item.roi.shape.centroid.x < 260}

    for person in people:
        own = {row: person.detections[row] for row in person.children("taught")}
        wider = {row: detection(item.roi.shape.buffer(4, 1), item.class_name, item.id) for row, item in own.items()}
        person.edit(replace=dict(list(wider.items())[2:]))
        person.mark_reviewed("taught")
    corrected = [taught(person) for person in people]
    assert qupath("pull", project, "-o", tmp_path / "data").status == 0
    assert histolink.train(tmp_path / "data", tmp_path / "model", steps=50).is_better
    old, new = histolink.evaluate(
        tmp_path / "data", tmp_path / "report", engine="builtin", model=tmp_path / "model"
    ).rows
    assert new["instance_f1"] > old["instance_f1"] + 0.1

    before = typical_area(first)
    assert typical_area(qupath("sync", project, "--model", tmp_path / "model")) > 1.4 * before
    assert [taught(person) for person in people] == corrected


def test_the_loop_through_cytomine(site, cytomine, tmp_path, command):
    """Deletions alone, in a region that nobody has signed off, teach the model what to leave out."""
    cytomine("sync")
    ours = nuclei(site)
    blue = [item for item in ours if site.terms[item["given"][0][0]]["name"] == "Negative"]
    for item in blue:
        del site.annotations[item["id"]]
    drawn = site.draw(site.image, site.shape(blue[0]).buffer(1), "Strong")
    site.draw(site.image, shapely.box(0, 600, 420, 1000))
    before = cytomine("sync").rows[1]
    dataset = cytomine("pull").folder
    assert "not judged" in command("train", dataset, "-o", tmp_path / "model", "--steps", 80).err
    judged = command("evaluate", dataset, "-o", tmp_path / "report", "--model", tmp_path / "model", "--split", "all")
    assert "only the corrected places are judged" in judged.err

    after = cytomine("sync", "--model", tmp_path / "model").rows[1]
    assert int(after["negative"]) < 0.5 * int(before["negative"])
    assert int(after["strong"]) == pytest.approx(int(before["strong"]), abs=2)
    assert drawn["id"] in site.annotations
    kept, gone = (centres_of([site.shape(item) for item in own]) for own in (nuclei(site), blue))
    assert not len(match_points(kept, gone, 4).found)
