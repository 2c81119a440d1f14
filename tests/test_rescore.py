"""A rescore gives what a fresh analysis would, and the sync after it sends only what changed."""

import json
import shutil
from collections import Counter

import numpy as np
import pytest
import shapely
from pyarrow import parquet

import histolink
from cytomine_support import counts, every_generation, nuclei, state
from histolink import rescoring
from histolink.cli import main
from histolink.results import parquet as tables
from histolink.segment.builtin import BuiltinEngine
from histolink.slides.synthetic import write_pyramid
from pathologist import Pathologist, builder, make_project
from support import Result, disc, feature, save_field, save_regions, snapshot, tissue

STRICT = "weak = 0.05\nmoderate = 0.09\nstrong = 0.2\nmin_cells = 5000\nallred_intensity = 'average'"
BLIND = "weak = 0.7\nmoderate = 0.8\nstrong = 0.9"
"""Nothing is positive, so nothing is excluded either."""
SIZE = (1100, 900)
DETECT = BuiltinEngine.detect


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """Enough nuclei for a hot spot, some of them red."""
    drawn = tissue(np.ones(SIZE[::-1], bool))
    pixels = drawn.pixels().copy()
    for x in range(90, 1000, 130):
        pixels[disc(pixels.shape, x, x * 0.7 + 40, 9)] = (200, 40, 70)
    path = tmp_path_factory.mktemp("slides") / "case.tif"
    write_pyramid(path, pixels, 0.5)
    return path


@pytest.fixture
def profile(tmp_path):
    def save(text):
        (path := tmp_path / f"{len(list(tmp_path.glob('*.toml')))}.toml").write_text(text)
        return path

    return save


@pytest.fixture
def rescore(capsys):
    def run(folder, profile, *options, status=0):
        result = Result(
            folder, main(["rescore", str(folder), "--profile", str(profile), *options]), *capsys.readouterr()
        )
        assert result.status == status, result.err
        return result

    return run


@pytest.fixture
def forbid_inference(monkeypatch):
    return lambda: monkeypatch.setattr(BuiltinEngine, "detect", lambda *_: pytest.fail("the model was run"))


def contents(result):
    """All that a folder says, less times and fingerprints."""
    found = {}
    for path, content in snapshot(result.folder).items():
        if path.suffix == ".parquet":
            found[path.name] = parquet.read_table(path).to_pydict()
        elif path.name == "slide.json":
            found[path.name] = [json.loads(content)[name] for name in ("rows", "settings", "nuclei_fingerprint")]
        elif path.name not in ("run.json", ".histolink-lock"):
            found[path.relative_to(result.folder)] = content
    return found


def assert_same(result, expected):
    found, wanted = contents(result), contents(expected)
    assert found.keys() == wanted.keys()
    assert [name for name in found if found[name] != wanted[name]] == []


@pytest.mark.parametrize("zones", ["pieces", "regions"])
def test_each_rescore_equals_a_fresh_prelabel(original, zones, tmp_path, prelabel, rescore, profile, monkeypatch):
    monkeypatch.setattr(tables, "_ROW_GROUP", 100)
    slide = shutil.copy(original, tmp_path / "ER.tif")
    rois = save_regions(
        tmp_path / "rois.geojson",
        feature(shapely.box(0, 0, 900, 900), "big", "Tumor"),
        feature(shapely.box(500, 100, 1100, 700), "overlapping", "Tumor"),
        feature(shapely.box(100, 600, 300, 800), "control", "Control"),
    )
    options = (
        slide,
        "--marker",
        "ki67",
        "--tile-size",
        512,
        *(("--rois", rois) if zones == "regions" else ("--all-tumour",)),
    )
    profiles = [profile(BLIND), "published", profile(STRICT), "default"]
    fresh = [prelabel(*options, "--profile", name) for name in profiles]
    assert fresh[-1].row()["hot_spot_percent"]
    assert int(fresh[-1].row()["excluded"]) > int(fresh[0].row()["excluded"]) == 0
    assert "marker_differs_from_name" in fresh[-1].row()["flags"]
    folder = shutil.copytree(fresh[-1].folder, tmp_path / "rescored")
    slide.unlink()
    for name, expected in zip(profiles, fresh, strict=True):
        assert_same(rescore(folder, name), expected)


def test_a_slide_with_no_nuclei_and_one_with_no_marker(field, tmp_path, prelabel, rescore, profile):
    blank = save_field(tmp_path / "blank_ER.png", np.full((300, 300, 3), 240, np.uint8))
    unchecked = "check_stain = false\n"
    result = prelabel(field, blank, "--profile", profile(unchecked))
    before = result.rows
    assert rescore(result.folder, profile(unchecked + STRICT)).rows == before


def test_the_function_and_a_later_prelabel(field, prelabel, profile):
    result, strict = prelabel(field, "--marker", "er"), profile(STRICT)
    before = result.rows
    run = histolink.rescore(result.folder, profile=strict)
    assert (run.done, run.failures) == (["field.png"], [])
    assert run.scores[-1]["negative"] == int(result.row()["negative"]) > int(before[-1]["negative"])
    files = snapshot(result.folder / "field.png")
    histolink.rescore(result.folder, profile=strict)
    assert snapshot(result.folder / "field.png") == files
    assert prelabel(field, "--marker", "er", out=result.folder).rows == before


@pytest.mark.parametrize(
    ("first", "second", "name"),
    [
        ("", "white = [230, 230, 230]", "white"),
        ("white = [240, 240, 240]", "", "white"),
        ("", "[er]\ndab = [0.3, 0.5, 0.8]", "dab"),
        ("", "haematoxylin = [0.6, 0.7, 0.3]", "haematoxylin"),
        ("check_stain = false", "", "check_stain"),
    ],
)
def test_settings_that_need_pixels_are_refused(field, prelabel, rescore, profile, first, second, name):
    folder = prelabel(field, "--marker", "er", "--profile", profile(first)).folder
    before = snapshot(folder)
    assert f"another {name}" in rescore(folder, profile(second), status=2).err
    assert snapshot(folder) == before
    rescore(folder, profile(f"{first}\n{STRICT}"))


def test_bad_input(field, tmp_path, prelabel, rescore):
    assert "holds no results" in rescore(tmp_path / "absent", "published", status=2).err
    assert "holds no results" in rescore(field, "published", status=2).err
    assert not (tmp_path / "absent").exists()
    assert "--marker" in rescore(prelabel(field).folder, "published", status=2).err
    result = prelabel(field, "--marker", "er")
    assert "neither a file" in rescore(result.folder, "lab.toml", status=2).err
    result.file("cells.geojson").write_text("mine")
    assert "missing or changed" in rescore(result.folder, "published", status=2).err
    assert result.file("cells.geojson").read_text() == "mine"
    assert "stale" in result.row()["flags"]


def test_a_stale_result_stays_stale(field, prelabel, rescore, profile):
    folder = prelabel(field, "--marker", "er").folder
    field.write_bytes(b"broken")
    prelabel(field, "--marker", "er", out=folder)
    for name in ("published", profile(STRICT)):
        assert rescore(folder, name).row()["flags"].split(";").count("stale") == 1
        assert "1 not analysed" in (folder / "report.html").read_text(encoding="utf-8")


def test_a_full_disk_leaves_the_old_result_and_a_rerun_finishes(field, prelabel, rescore, monkeypatch):
    def fail(_):
        raise OSError("No space left on device")

    folder = prelabel(field, "--marker", "er").folder
    before = snapshot(folder / "field.png")
    with monkeypatch.context() as patch:
        patch.setattr(tables.CellTable, "flush", fail)
        rescore(folder, "published", status=1)
    assert snapshot(folder / "field.png") == before
    assert not (folder / "scores.csv").exists()
    assert_same(rescore(folder, "published"), prelabel(field, "--marker", "er", "--profile", "published"))


def test_a_very_large_geojson_is_removed_until_it_is_asked_for(field, prelabel, rescore, monkeypatch):
    monkeypatch.setattr(rescoring, "GEOJSON_UP_TO", 10)
    folder = prelabel(field, "--marker", "er").folder
    assert "--geojson" in rescore(folder, "published").out
    assert not list(folder.glob("*/*.geojson*"))
    assert_same(rescore(folder, "published", "--geojson"), prelabel(field, "--marker", "er", "--profile", "published"))


def shown(person):
    return {item.id: (item.roi.shape.wkb, item.class_name) for item in person.detections.values()}


@pytest.mark.parametrize("is_named", [True, False])
@pytest.mark.parametrize("settings", [STRICT, "method = 'published'\nweak = 0.04"])
def test_the_next_qupath_sync(original, tmp_path, qupath, rescore, profile, forbid_inference, is_named, settings):
    person = make_project(tmp_path / "project", builder(original, SIZE), metadata={"marker": "er"})
    person.draw("left", shapely.box(30, 30, 500, 400))
    qupath("sync", person.project, "--profile", profile(BLIND))
    folder = qupath("sync", person.project, "--profile", "default").folder
    first, second, *_ = (row for row, item in person.detections.items() if item.class_name == "1+")
    corrected = person.change(first, class_name="3+")
    person.edit(remove=[second])
    qupath("sync", person.project)
    before, lab = shown(person), profile(settings)
    twin = Pathologist(shutil.copytree(person.project, tmp_path / "twin"))
    expected = qupath("sync", twin.project, "--profile", lab)

    forbid_inference()
    rescored = rescore(folder, lab)
    assert rescored.rows == expected.rows
    assert rescored.cells["class"][rescored.cells["origin"] == "reader"].tolist() == ["strong"]
    result = qupath("sync", person.project, *("--profile", lab) * is_named)
    after = shown(person)
    assert (result.rows, after) == (expected.rows, shown(twin))
    assert after[corrected.id][1] == "3+"
    added, removed = (len(set(one.values()) - set(other.values())) for one, other in ((after, before), (before, after)))
    assert 0 < added < len(after) - 50
    assert f"({added} added, {removed} removed)" in result.out
    assert ("profile of the rescore" in result.out) != is_named

    data = person.path.read_bytes()
    for _ in range(2):
        assert "profile of the last sync" in qupath("sync", person.project).out
    assert person.path.read_bytes() == data


def test_nuclei_that_a_sync_kept_can_still_be_excluded(original, tmp_path, qupath, rescore, profile):
    person = make_project(tmp_path / "project", builder(original, SIZE), metadata={"marker": "er"})
    person.draw("left", shapely.box(30, 30, 800, 600))
    qupath("sync", person.project, "--profile", profile(BLIND))
    person.draw("corner", shapely.box(900, 30, 1000, 200))
    rescored = rescore(qupath("sync", person.project).folder, "default").rows
    assert int(rescored[-1]["excluded"]) > 0
    assert qupath("sync", person.project).rows == rescored


def test_a_project_made_from_a_rescore_is_up_to_date(original, tmp_path, prelabel, qupath, rescore, profile):
    rois = save_regions(tmp_path / "rois.geojson", feature(shapely.box(30, 30, 500, 400)))
    rescored = rescore(prelabel(original, "--marker", "er", "--rois", rois).folder, profile(STRICT))
    qupath("create", rescored.folder, "-o", tmp_path / "project")
    before = shown(person := Pathologist(tmp_path / "project"))
    assert qupath("sync", person.project).row()["h_score"] == rescored.row()["h_score"]
    assert shown(person) == before


@every_generation
def test_the_next_cytomine_sync(site, cytomine, rescore, profile, forbid_inference, monkeypatch):
    folder = cytomine("sync").folder
    reviewed = next(item for item in nuclei(site) if item["given"][0][0] == site.term("Weak"))
    site.review(reviewed, "Strong")
    cytomine("sync", out=folder)
    before, ids = state(site), set(site.annotations)

    forbid_inference()
    rescored = rescore(folder, profile(STRICT)).rows
    result = cytomine("sync", out=folder)
    assert result.rows == rescored
    changed = sum((state(site) - before).values())
    assert 0 < changed == len(set(site.annotations) - ids) == len(ids - set(site.annotations)) < len(before)
    assert reviewed["id"] in site.annotations
    assert Counter(name for _, name in state(site)) + Counter(Strong=1) == counts(result.row()) + Counter(Weak=1)
    assert site.properties_of(site.roi)["histolink.h_score"] == result.row()["h_score"]

    monkeypatch.setattr(BuiltinEngine, "detect", DETECT)
    ids = set(site.annotations)
    assert cytomine("sync").rows == rescored
    assert set(site.annotations) == ids
