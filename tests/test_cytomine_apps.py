"""The legacy job, the App Engine task, and their descriptors."""

import itertools
import json
import os
import re
import signal
import subprocess
import sys
import zipfile
from pathlib import Path

import jsonschema
import numpy as np
import pytest
import shapely
import tifffile
import yaml
from PIL import Image
from pyarrow import parquet

from cytomine_support import ROI, SECOND, assert_on_the_nuclei, centres_of, nuclei, state
from descriptors import MANIFESTS, descriptors
from fake_cytomine import LEGACY
from histolink.agreement.matching import match_points
from histolink.cli import main
from histolink.pipeline import Analysis
from histolink.platforms.cytomine import task
from scanners import write_mrxs

APPS = Path(__file__).parents[1] / "apps"
each_app = pytest.mark.parametrize("app", ["prelabel", "score"])
on_legacy = pytest.mark.parametrize("generation", [LEGACY])


def task_descriptor(app="score"):
    return yaml.safe_load((MANIFESTS / app / "descriptor.yml").read_text())


def test_the_descriptors_are_current():
    assert {path: path.read_text() for path in MANIFESTS.glob("*/descriptor.*")} == descriptors(), (
        "run apps/descriptors.py"
    )


@each_app
def test_task_descriptors_meet_the_schema_and_the_loaders_rules(app):
    descriptor = task_descriptor(app)
    jsonschema.Draft201909Validator(
        json.loads((Path(__file__).with_name("data") / "cytomine-task.v0.json").read_text())
    ).validate(descriptor)
    assert descriptor["name_short"]
    assert "-" not in descriptor["namespace"]
    assert {"input_folder", "output_folder"} <= descriptor["configuration"].keys()
    assert all(item["display_name"] for side in ("inputs", "outputs") for item in descriptor[side].values())
    derived = {name: item["dependencies"] for name, item in descriptor["outputs"].items() if "dependencies" in item}
    assert derived == {"nuclei": {"derived_from": "inputs/image"}}
    assert (descriptor["inputs"]["image"]["type"], {"marker", "mpp"} <= descriptor["inputs"].keys()) == ("image", True)


def command_line(site, user, app="score", **values):
    """As the router builds it: keys replaced as plain text, and empty inputs gone with their flags."""
    descriptor = json.loads((MANIFESTS / app / "descriptor.json").read_text())
    assert not any(
        one["value-key"] in other["value-key"] for one, other in itertools.permutations(descriptor["inputs"], 2)
    )
    values |= {
        "cytomine_host": site.host,
        "cytomine_public_key": user["publicKey"],
        "cytomine_private_key": user["privateKey"],
    }
    values |= {"cytomine_id_project": site.project["id"], "cytomine_id_software": 5}
    line = descriptor["command-line"]
    for item in descriptor["inputs"]:
        value = values.get(item["id"], item.get("default-value"))
        assert value is not None or item["optional"]
        line = re.sub(
            item["value-key"], "" if value is None else f"{item['command-line-flag']} {str(value).lower()}", line
        )
    return line.split()


@pytest.fixture
def job(site):
    def run(app="score", **values):
        launched = site.launch(site.ann)
        status = main(
            ["cytomine", "job", *command_line(site, site.users[launched["userJob"]], app, **{"marker": "er"} | values)]
        )
        return status, launched

    return run


@on_legacy
def test_a_job_pushes_to_its_own_layer_and_reports(site, job, local):
    status, launched = job(cytomine_id_images=site.image["id"])
    assert (status, launched["status"], launched["progress"]) == (0, 3, 100)
    assert site.job_history[0] == (2, 0)
    assert {item["user"] for item in nuclei(site)} == {launched["userJob"]}
    assert_on_the_nuclei([site.shape(item) for item in nuclei(site)], local)
    stored = {item["filename"]: site.contents[item["id"]] for item in site.job_data.values()}
    assert (set(stored), stored["scores.csv"][:6]) == ({"scores.csv", "report.html"}, b"slide,")
    before = state(site)
    assert (job()[0], state(site)) == (0, before)


@on_legacy
def test_the_prelabel_job_gives_outlines_with_a_persons_keys(site, monkeypatch):
    site.image["instanceFilename"] = "case.svs"
    subprocess.run(
        [
            sys.executable,
            APPS / "entrypoint.py",
            "python",
            *command_line(site, site.ann, "prelabel"),
            "--log_level",
            "INFO",
        ],
        check=True,
    )
    [launched] = site.jobs.values()
    assert launched["status"] == 3
    assert {(item["user"], len(item["given"])) for item in nuclei(site)} == {(launched["userJob"], 0)}


@on_legacy
@pytest.mark.parametrize(
    ("spoil", "values", "cause"),
    [
        ({}, {"marker": "cd45"}, "unknown marker"),
        ({"physicalSizeX": None}, {}, "case_ER.svs: the file states no pixel size"),
        ({}, {"all_tumour": "maybe"}, "true or false"),
    ],
)
def test_a_job_that_fails_says_why(spoil, values, cause, site, job):
    site.image.update(spoil)
    status, launched = job(**values)
    assert (status, launched["status"], cause in launched["statusComment"]) == (2, 4, True)


@on_legacy
@pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")
def test_a_job_stopped_at_its_time_limit_keeps_its_finished_regions(site, job, monkeypatch):
    site.draw(site.image, SECOND)
    analysed, original = [], Analysis.nuclei

    def stop_at_the_second(self, wanted, *rest):
        analysed.append(wanted.bounds)
        if len(analysed) == 2:
            signal.raise_signal(signal.SIGTERM)
        return original(self, wanted, *rest)

    monkeypatch.setattr(Analysis, "nuclei", stop_at_the_second)
    status, launched = job()
    assert (status != 0, launched["status"], launched["progress"], "time limit" in launched["statusComment"]) == (
        True,
        4,
        49,
        True,
    )
    kept = {item["id"] for item in nuclei(site)}
    assert job()[0] == 0
    assert analysed == [ROI.bounds, SECOND.bounds, SECOND.bounds]
    assert 50 < len(kept & {item["id"] for item in nuclei(site)}) == len(kept)
    assert len(nuclei(site)) == len(state(site)) == int(site.properties_of(site.image)["histolink.cells"])


@on_legacy
def test_a_job_with_another_model_leaves_a_reviewed_region_alone(site, job):
    job()
    signed = state(site)
    site.review(site.roi)
    site.draw(site.image, SECOND)
    site.draw(site.image, shapely.box(400, 300, 900, 700))
    site.image["physicalSizeX"] = site.image["physicalSizeY"] = 0.23
    assert job()[0] == 0
    assert {key for key in state(site) if ROI.contains(shapely.from_wkt(key[0]).centroid)} == set(signed)
    assert "reviewed_kept" in site.properties_of(site.roi)["histolink.flags"]


@on_legacy
def test_deleting_a_jobs_layer_is_not_a_verdict_on_its_nuclei(site, job):
    job()
    before = state(site)
    for item in nuclei(site):
        del site.annotations[item["id"]]
    assert (job()[0], state(site)) == (0, before)


def test_a_server_without_jobs_points_to_sync(site, capsys):
    assert main(["cytomine", "job", *command_line(site, site.bot, marker="er")]) == 2
    assert "cytomine sync" in capsys.readouterr().err


@pytest.fixture
def run_task(tmp_path, capsys):
    (tmp_path / "in").mkdir()

    def run(**scalars):
        for name, value in ({"marker": "er", "mpp": 0.25} | scalars).items():
            (tmp_path / "in" / name).write_text(str(value))
        status = main(["cytomine", "task", "--inputs", str(tmp_path / "in"), "--outputs", str(tmp_path / "out")])
        return status, capsys.readouterr().err

    return run


@pytest.fixture
def crop(scan, tmp_path, run_task):
    """The region's bounding box and its outline, as the server hands them over. Returns the offset that it will add."""
    Image.fromarray(scan[60:520, 620:1180]).save(tmp_path / "in" / "image", "png")
    offset = np.array([620, 1000 - 520])
    (tmp_path / "in" / "image.geojson").write_text(
        shapely.to_geojson(shapely.transform(ROI, lambda points: points * (1, -1) + (0, 1000) - offset))
    )
    return offset


def shapes_out(folder, offset=0):
    """Checked as the engine checks them, and placed as the server places them."""
    assert {path.name for path in folder.iterdir()} == task_descriptor()["outputs"].keys()
    size = yaml.safe_load((folder / "nuclei" / "array.yml").read_text())["size"]
    assert {path.name for path in (folder / "nuclei").iterdir()} == {"array.yml", *map(str, range(size))}
    documents = [json.loads((folder / "nuclei" / str(index)).read_text()) for index in range(size)]
    assert all(document.keys() == {"type", "coordinates"} for document in documents)
    shapes = np.array([shapely.geometry.shape(document) for document in documents], object)
    assert shapely.is_valid(shapes).all()
    return shapely.transform(shapes, lambda points: (points + offset) * (1, -1) + (0, 1000))


def test_a_task_on_a_region_lands_on_its_nuclei(run_task, crop, local, tmp_path):
    assert run_task() == (0, "")
    shapes = shapes_out(tmp_path / "out", crop)
    assert shapely.contains(ROI, shapely.centroid(shapes)).all()
    # Near the crop's edge the task sees only part of a nucleus, and no tissue beyond.
    inner = shapely.box(*ROI.bounds).buffer(-64)
    found, expected = (centres_of(own[shapely.contains(inner, shapely.centroid(own))]) for own in (shapes, local))
    # It is not told where the crop lies, so the network's grid falls elsewhere, which moves each outline a little.
    matching = match_points(found, expected, 2)
    shifts = found[matching.found] - expected[matching.reference]
    assert (matching.f1 > 0.95, abs(shifts.mean(axis=0)).max() < 0.2, np.median(np.hypot(*shifts.T)) < 0.5) == (
        True,
    ) * 3
    assert f"ER, {len(shapes)} nuclei" in (tmp_path / "out" / "summary").read_text()
    assert Image.open(tmp_path / "out" / "overlay").size == (560, 460)


def test_a_task_on_a_whole_slide_without_an_extension(run_task, scan, local, tmp_path):
    tifffile.imwrite(tmp_path / "in" / "image", scan, tile=(256, 256))
    assert run_task(all_tumour="false", profile="default")[0] == 0
    shapes = shapes_out(tmp_path / "out")
    assert_on_the_nuclei(shapes[shapely.contains(ROI, shapely.centroid(shapes))], local)
    assert "Allred" not in (tmp_path / "out" / "summary").read_text()


def test_past_the_limit_a_task_returns_a_heat_map_and_a_cell_file(run_task, crop, tmp_path, monkeypatch):
    monkeypatch.setattr(task, "MOST_NUCLEI", 20)
    assert run_task()[0] == 0
    assert (len(shapes_out(tmp_path / "out")), "too many" in (tmp_path / "out" / "summary").read_text()) == (0, True)
    assert parquet.read_table(tmp_path / "out" / "cells").num_rows > 20


def test_a_task_names_mrxs_and_the_way_round_it(run_task, scan, tmp_path):
    write_mrxs(tmp_path / "a.mrxs", scan[:512, :512], np.ones((2, 2), bool), 0.25, levels=1).rename(
        tmp_path / "in" / "image"
    )
    status, message = run_task()
    assert (status, "MRXS" in message, "cytomine sync" in message, (tmp_path / "out").exists()) == (
        2,
        True,
        True,
        False,
    )


@pytest.mark.parametrize(
    ("scalars", "cause"),
    [({"mpp": ""}, "--mpp"), ({"marker": "x"}, "unknown marker"), ({"profile": "/etc/x"}, "profile must be")],
)
def test_a_task_with_bad_inputs_writes_nothing(scalars, cause, run_task, crop, tmp_path):
    status, message = run_task(**scalars)
    assert (status, cause in message, (tmp_path / "out").exists()) == (2, True, False)


@pytest.mark.skipif(os.name != "posix", reason="the stand-in for docker is a shell script")
def test_the_bundle_is_laid_out_as_the_engine_wants(tmp_path):
    """The stand-in saves, as the image, the tag that it was asked for."""
    (tmp_path / "docker").write_text(
        '#!/bin/sh\nif [ "$1" = save ]; then printf %s "$4" > "$3"; else test -f "$3"; fi\n'
    )
    (tmp_path / "docker").chmod(0o755)
    subprocess.run(
        [sys.executable, APPS / "bundle.py", "-o", tmp_path / "dist"],
        env=os.environ | {"PATH": str(tmp_path)},
        check=True,
    )
    descriptor = task_descriptor()
    name = f"{descriptor['namespace']}-{descriptor['version']}"
    with zipfile.ZipFile(tmp_path / "dist" / f"{name}.zip") as bundle:
        assert bundle.namelist() == ["descriptor.yml", f"{name}.tar"]
        assert yaml.safe_load(bundle.read("descriptor.yml")) == descriptor
        assert bundle.read(f"{name}.tar").decode() == f"org/histolink/score:{descriptor['version']}"
