"""What a sync adds and removes, and that it undoes nothing that a person did."""

import csv
import json
import shutil
from collections import Counter
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pytest
import shapely
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from shapely.affinity import translate

import histolink
from histolink.pipeline import Analysis
from histolink.platforms.qupath import native_store
from histolink.platforms.qupath.datafile import DataFile
from histolink.platforms.qupath.objects import PREFIX
from histolink.segment.builtin import SHIPPED
from histolink.slides.synthetic import write_pyramid
from pathologist import FIXTURES, VERSIONS, Pathologist, builder, detection, make_project
from support import assert_same_nuclei, snapshot, tissue

LEFT, RIGHT = shapely.box(30, 30, 330, 400), shapely.box(450, 100, 750, 480)
COLUMNS = {"Negative": "negative", "1+": "weak", "2+": "moderate", "3+": "strong"}
OTHER_MODEL = ("--mpp", 0.46)


@pytest.fixture(scope="module")
def drawn():
    return tissue(np.ones((512, 800), bool), spacing_um=19)


@pytest.fixture(scope="module")
def slide(drawn, tmp_path_factory):
    path = tmp_path_factory.mktemp("slides") / "case.tif"
    write_pyramid(path, drawn.pixels(), 0.5)
    return path


@pytest.fixture
def person(slide, tmp_path):
    person = make_project(tmp_path / "project", builder(slide, (800, 512)))
    person.draw("left", LEFT)
    return person


@pytest.fixture
def analysed(monkeypatch):
    """The shapes that the model was run on."""
    shapes, nuclei = [], Analysis.nuclei
    monkeypatch.setattr(
        Analysis, "nuclei", lambda self, wanted, *rest: shapes.append(wanted) or nuclei(self, wanted, *rest)
    )
    return shapes


@pytest.fixture
def sync(qupath, person):
    def run(*options, fresh=False):
        if fresh:
            shutil.rmtree(f"{person.project}-histolink")
        result = qupath("sync", person.project, *options)
        assert result.status == 0, result.err
        return result

    return run


def counts(row):
    return Counter({name: int(row[column]) for name, column in COLUMNS.items()})


def shown_in(person, shape):
    """As QuPath counts: every detection whose centre is inside, whoever its parent is."""
    return Counter(item.class_name for item in person.detections.values() if shape.contains(item.roi.shape.centroid))


def inside(drawn, shape):
    return drawn.centres[shapely.contains_xy(shape, *drawn.centres.T)]


def gap(drawn):
    """A nucleus-sized shape in the left region, where there is none."""
    spots = np.random.default_rng(0).uniform(60, 300, (3000, 2))
    return shapely.Point(spots[np.linalg.norm(spots[:, None] - drawn.centres, axis=2).min(axis=1).argmax()]).buffer(5)


def test_nuclei_and_scores_appear_under_their_annotation(person, sync, drawn):
    row = sync().row("left")
    assert_same_nuclei(person.centres, inside(drawn, LEFT))
    assert person.children("left") == list(person.detections)
    assert shown_in(person, LEFT) == counts(row)
    annotation = person.annotation("left")[1]
    assert annotation.measurements[f"{PREFIX}H-score"] == pytest.approx(float(row["h_score"]))
    assert annotation.metadata[f"{PREFIX}Status"] == row["status"] == "positive"
    assert all(
        item.measurements[f"{PREFIX}DAB"] > 0.11 for item in person.detections.values() if item.class_name == "3+"
    )
    listed = json.loads((person.project / "classifiers" / "classes.json").read_text())["pathClasses"]
    assert {item["name"]: item["color"] for item in listed} == {
        item.class_name: item.class_colour for item in person.detections.values()
    }


def test_a_sync_gives_what_prelabel_gives(person, sync, slide, tmp_path, prelabel):
    (tmp_path / "a.geojson").write_text(shapely.to_geojson(LEFT))
    expected = prelabel(slide, "--marker", "er", "--rois", tmp_path / "a.geojson")
    result = sync()
    assert result.row() == expected.row()
    assert sorted(result.cells["dab"]) == sorted(expected.cells["dab"])


@pytest.mark.parametrize("fresh", [False, True])
def test_a_second_run_infers_nothing_and_changes_no_byte(fresh, person, sync, analysed):
    person.draw("overlap", shapely.box(200, 200, 500, 500), "Stroma")
    rows, before = sync().rows, snapshot(person.project)
    times = {path: path.stat().st_mtime_ns for path in before}
    again = sync(fresh=fresh)
    assert (again.rows, snapshot(person.project), len(analysed)) == (rows, before, 1)
    assert {path: path.stat().st_mtime_ns for path in before} == times
    assert "unchanged" in again.out


def test_a_dry_run_prints_the_plan_and_writes_nothing(person, sync, analysed, tmp_path):
    before = snapshot(tmp_path)
    assert "left: to analyse" in sync("--dry-run").out
    assert (snapshot(tmp_path), analysed) == (before, [])
    sync()
    person.draw("right", RIGHT)
    assert all(line in sync("--dry-run").out for line in ("left: nuclei are up to date", "right: to analyse"))


def test_a_new_or_moved_region_is_the_only_one_analysed(person, sync, analysed, drawn):
    sync()
    ids = {item.id for item in person.detections.values()}
    person.draw("right", RIGHT)
    sync(fresh=True)
    moved = translate(RIGHT, 30, -70)
    person.move("right", moved)
    sync(fresh=True)
    assert [shape.bounds for shape in analysed] == [LEFT.bounds, RIGHT.bounds, moved.bounds]
    assert ids <= {item.id for item in person.detections.values()}
    assert_same_nuclei(person.centres, inside(drawn, LEFT | moved))


@pytest.mark.parametrize("keep_children", [False, True])
@pytest.mark.parametrize("fresh", [False, True])
def test_a_deleted_region_takes_its_nuclei_but_not_a_neighbours(keep_children, fresh, person, sync):
    person.draw("small", shapely.box(200, 200, 450, 450))
    expected = sync().row("left")
    if keep_children:
        person.delete_keeping_children("small")
    else:
        person.edit(remove=[person.annotation("small")[0]])
    assert sync(fresh=fresh).row("left") == expected
    assert len(person.detections) == int(expected["cells"])


def test_deleting_the_last_region_leaves_only_what_a_person_touched(person, sync):
    sync()
    kept = person.change(1, class_name="Immune cells")
    person.delete_keeping_children("left")
    assert sync().row()["cells"] == "0"
    assert [item.id for item in person.detections.values()] == [kept.id]


def test_a_redrawn_region_gets_the_nuclei_back_under_it(person, sync):
    sync()
    person.delete_keeping_children("left")
    person.draw("again", LEFT)
    sync()
    assert person.children("again") == list(person.detections)


def test_a_nucleus_in_overlapping_regions_is_pushed_once(person, sync, drawn):
    other = shapely.box(200, 200, 500, 500)
    person.draw("other", other)
    result = sync()
    assert_same_nuclei(person.centres, inside(drawn, LEFT | other))
    assert [shown_in(person, shape) for shape in (LEFT, other)] == [
        counts(result.row(name)) for name in ("left", "other")
    ]


def test_a_nucleus_outlined_a_hair_apart_on_another_machine_is_not_pushed_twice(person, sync, drawn, monkeypatch):
    sync()
    original = Analysis.nuclei

    def shifted(*arguments):
        return ((core, replace(cells, outlines=cells.outlines + 0.05)) for core, cells in original(*arguments))

    monkeypatch.setattr(Analysis, "nuclei", shifted)
    other = shapely.box(200, 200, 500, 500)
    person.draw("other", other)
    sync(fresh=True)
    assert_same_nuclei(person.centres, inside(drawn, LEFT | other))


def correct(person, drawn):
    """Delete one nucleus, reclassify one, reshape one, name one, call one stroma and add one."""
    middle = [row for row, item in person.detections.items() if LEFT.buffer(-30).contains(item.roi.shape)]
    items = person.detections
    negative = [row for row in middle if items[row].class_name == "Negative"]
    person.change(negative[0], class_name="3+")
    person.change(negative[1], shape=translate(items[negative[1]].roi.shape, 4, 0))
    person.change(negative[2], name="mitosis")
    person.change(negative[3], class_name="Stroma")
    person.edit(remove=[negative[4]], add=[detection(gap(drawn), "2+")])
    changed = {item.id: item for item in person.detections.values() if item not in items.values()}
    return changed, items[negative[4]].roi.shape.centroid


@pytest.mark.parametrize("fresh", [False, True])
def test_corrections_stay_and_count_once_also_under_another_model(fresh, person, sync, drawn):
    expected = counts(sync().row("left")) - Counter({"Negative": 3}) + Counter({"3+": 1, "2+": 1})
    changed, deleted = correct(person, drawn)
    assert len(changed) == 5
    for options in ((), (), OTHER_MODEL, OTHER_MODEL, ()):
        result = sync(*options, fresh=fresh)
        now = {item.id: item for item in person.detections.values()}
        assert {identity: now[identity] for identity in changed} == changed
        assert not any(item.roi.shape.contains(deleted) for item in now.values())
        assert counts(result.row("left")) == shown_in(person, LEFT) - Counter({"Stroma": 1})
        assert int(result.row("left")["cells"]) == pytest.approx(expected.total(), abs=2 if options else 0)
        assert np.count_nonzero(result.cells["origin"] == "reader") == 4
        assert "corrected" in result.row("left")["flags"]
    assert counts(result.row("left")) == expected
    before = snapshot(person.project)
    sync(fresh=True)
    assert snapshot(person.project) == before


def test_a_deletion_outlasts_its_region_until_it_is_forgotten(person, sync):
    cells = int(sync().row()["cells"])
    person.edit(remove=[1, 2])
    sync()
    person.edit(remove=[person.annotation("left")[0]])
    sync()
    person.draw("again", LEFT)
    assert int(sync().row()["cells"]) == cells - 2
    assert int(sync("--forget-deletions").row()["cells"]) == cells


def test_a_nucleus_drawn_over_ours_replaces_it_for_as_long_as_it_is_there(person, sync):
    expected = counts(sync().row())
    under = next(item for item in person.detections.values() if item.class_name == "Negative")
    person.draw("dot", under.roi.shape.centroid, "3+")
    row = sync().row()
    assert counts(row) == expected - Counter({"Negative": 1}) + Counter({"3+": 1})
    assert "drawn_nuclei" in row["flags"]
    person.edit(remove=[person.annotation("dot")[0]])
    assert counts(sync(fresh=True).row()) == shown_in(person, LEFT) == expected


def test_small_annotations_are_nuclei_and_landmarks_are_not(person, sync, drawn):
    expected = counts(sync().row())
    person.draw("missed", gap(drawn), "Tumor: 1+")
    person.draw("landmark", shapely.Point(100, 100))
    person.draw("ruler", shapely.LineString([(50, 50), (60, 60)]), "3+")
    result = sync()
    assert [row["region"] for row in result.rows] == ["left", "all"]
    assert counts(result.row()) == expected + Counter({"1+": 1})


@pytest.mark.parametrize("when", ["before", "measured", "in bulk"])
def test_other_tools_detections_are_kept_flagged_and_not_counted(when, person, sync, drawn):
    if when != "before":
        sync()
    measurements = {"Nucleus: Area": 30} if when == "measured" else None
    theirs = [
        detection(shapely.Point(centre).buffer(7), "3+", measurements=measurements)
        for centre in drawn.centres[: 150 if when == "in bulk" else 60]
    ]
    person.edit(add=theirs)
    for fresh in (False, True):
        row = sync(fresh=fresh).row()
        assert int(row["cells"]) == len(person.detections) - len(theirs) == len(person.children("left"))
        assert "other_detections" in row["flags"]


def test_what_qupath_saved_over_is_restored_without_inference(person, sync, analysed):
    open_in_qupath = person.path.read_bytes()
    sync()
    synced = person.path.read_bytes()
    person.path.write_bytes(open_in_qupath)
    sync()
    assert (person.path.read_bytes(), len(analysed)) == (synced, 1)


def test_classes_choose_regions_and_ignore_is_cut_out(person, sync, drawn):
    hole = shapely.box(500, 200, 600, 300)
    person.draw("right", RIGHT, "Invasive")
    person.draw("fold", hole, "Ignore*")
    assert [(row["region"], bool(row["allred"])) for row in sync().rows] == [
        ("right", False),
        ("left", True),
        ("all", True),
    ]
    assert [(row["region"], bool(row["allred"])) for row in sync("--roi-class", "Invasive").rows] == [
        ("right", True),
        ("all", True),
    ]
    assert_same_nuclei(person.centres, inside(drawn, LEFT | (RIGHT - hole)))


def test_regions_that_are_not_chosen_stay_as_they_are(person, sync, analysed):
    sync()
    before, left = snapshot(person.project), person.annotation("left")[1]
    assert "classes are: (none)" in sync("--roi-class", "typo").out
    assert snapshot(person.project) == before
    person.draw("right", RIGHT, "Invasive")
    assert [row["region"] for row in sync("--roi-class", "Invasive").rows] == ["right", "all"]
    assert (person.annotation("left")[1], len(person.children("left"))) == (left, left.measurements[f"{PREFIX}Nuclei"])
    sync(fresh=True)
    assert len(analysed) == 2


def test_deletions_survive_a_region_that_is_replaced_before_the_next_sync(person, sync):
    cells = int(sync().row()["cells"])
    person.edit(remove=[1, 2, 3])
    person.delete_keeping_children("left")
    person.draw("merged", LEFT)
    assert int(sync().row()["cells"]) == cells - 3


def test_deleting_most_nuclei_is_flagged_with_the_way_back(person, sync):
    sync()
    person.edit(remove=list(person.detections))
    result = sync()
    assert (result.row()["cells"], "mostly_corrected" in result.row()["flags"]) == ("0", True)
    assert "--forget-deletions" in result.out


def test_an_added_nucleus_still_counts_once_it_has_measurements(person, sync, drawn):
    sync()
    person.edit(add=[detection(gap(drawn), "3+")])
    expected = sync().row()
    person.edit(replace={0: detection(gap(drawn), "3+", measurements={"Circularity": 1})})
    assert sync().row() == expected


def test_several_marks_on_one_nucleus_count_once(person, sync):
    expected = counts(sync().row()) - Counter({"Negative": 1}) + Counter({"3+": 1})
    row = next(row for row, item in person.detections.items() if item.class_name == "Negative")
    shape = person.change(row, class_name="1+").roi.shape
    for name, mark in enumerate((shape.buffer(1), shape.buffer(1), shape.centroid)):
        person.draw(str(name), mark, "3+")
    assert counts(sync().row()) == expected


def test_an_outline_corrected_before_scoring_takes_the_models_grade(person, sync):
    expected = counts(sync().row())
    sync("--marker", "none")
    for row in (1, 2, 3):
        person.change(row, shape=person.hierarchy.describe(row).roi.shape.buffer(1))
    assert counts(sync().row()) == counts(sync(fresh=True).row()) == expected


def test_corrections_copied_from_another_image_do_not_count(person, sync):
    expected = counts(sync().row())
    copy = detection(
        shapely.Point(100, 100).buffer(8), "3+", "415701c0-0001-8000-8000-000000000001", {f"{PREFIX}DAB": 1}
    )
    person.edit(add=[copy])
    row = sync().row()
    assert (counts(row), "other_detections" in row["flags"]) == (expected, True)


def test_scores_of_what_is_gone_are_marked_stale(person, sync):
    blank = person.path.read_bytes()
    sync()
    person.path.write_bytes(blank)
    person.edit(remove=[0])
    assert "stale" in sync().row()["flags"]


def test_the_marker_is_remembered_and_none_gives_outlines(slide, tmp_path, qupath):
    person = make_project(tmp_path / "project", builder(slide, (800, 512)), metadata={"case": "7"})
    person.draw("left", LEFT)
    assert "Outlines only" in qupath("sync", person.project).out
    assert {item.class_name for item in person.detections.values()} == {""}
    qupath("sync", person.project, "--marker", "ki67")
    row = qupath("sync", person.project).row()
    assert (row["marker"], row["patient"], shown_in(person, LEFT)) == ("ki67", "7", counts(row))


def objects_in(person, shape):
    return {item.id: item for item in person.detections.values() if shape.contains(item.roi.shape.centroid)}


def table(path):
    return list(csv.DictReader(path.read_text().splitlines()))


@pytest.fixture
def pull(qupath, person, tmp_path):
    def run():
        result = qupath("pull", person.project, "-o", tmp_path / "dataset")
        assert result.status == 0, result.err
        return table(tmp_path / "dataset" / "manifest.csv")

    return run


@pytest.fixture(params=["model", "profile"])
def other_settings(request, tmp_path):
    (tmp_path / "lab.toml").write_text("[er]\nweak = 0.5\nmoderate = 0.7\nstrong = 0.9\n")
    return OTHER_MODEL if request.param == "model" else ("--profile", tmp_path / "lab.toml")


def test_a_reviewed_region_keeps_its_nuclei_until_the_mark_is_off(other_settings, person, sync, drawn, analysed):
    person.draw("right", RIGHT)
    sync()
    correct(person, drawn)
    person.mark_reviewed("left")
    first = sync()
    expected, signed, right = first.row("left"), objects_in(person, LEFT), objects_in(person, RIGHT)
    assert "reviewed_kept" not in first.out
    assert "left: reviewed nuclei are kept" in sync(*other_settings, "--dry-run").out
    analysed.clear()
    result = sync(*other_settings)
    assert (objects_in(person, LEFT), counts(result.row("left"))) == (signed, counts(expected))
    assert objects_in(person, RIGHT) != right
    assert all(shape.equals(RIGHT) for shape in analysed)
    assert ["reviewed_kept" in row["flags"] for row in map(result.row, ("left", "right", "all"))] == [True, False, True]
    assert result.out.count("The reviewed nuclei of left are from other settings") == 1
    before, rows = snapshot(person.project), result.rows
    for options in ((), ("--forget-deletions",)):
        assert (sync(*other_settings, *options, fresh=True).rows, snapshot(person.project)) == (rows, before)
    assert sync("--profile", "default").row("left") == expected
    sync(*other_settings)
    person.mark_reviewed("left", "")
    result = sync(*other_settings)
    assert (objects_in(person, LEFT) != signed, "reviewed_kept" in result.out) == (True, False)
    assert counts(result.row("left")) == shown_in(person, LEFT) - Counter({"Stroma": 1})


def test_a_rescore_does_not_reach_a_reviewed_region(person, sync, tmp_path):
    first = sync()
    expected, signed = counts(first.row()), objects_in(person, LEFT)
    person.mark_reviewed("left")
    (tmp_path / "lab.toml").write_text("[er]\nweak = 0.5\nmoderate = 0.7\nstrong = 0.9\n")
    histolink.rescore(first.folder, tmp_path / "lab.toml")
    assert (counts(sync().row()), objects_in(person, LEFT)) == (expected, signed)


@pytest.fixture
def tag(person):
    def set_tags(*tags):
        project = json.loads((person.project / "project.qpproj").read_bytes())
        project["images"][0]["tags"] = tags
        (person.project / "project.qpproj").write_text(json.dumps(project))

    return set_tags


def test_a_mark_that_came_before_the_nuclei_covers_none_until_it_is_renewed(person, sync, pull, qupath, tmp_path):
    person.mark_reviewed("left")
    assert [row["reviewed"] for row in pull()] == ["False"]
    assert sync().out.count("mark of left came before the nuclei") == 1
    first, before = objects_in(person, LEFT).keys(), snapshot(person.project)
    sync(fresh=True)
    assert snapshot(person.project) == before
    sync(*OTHER_MODEL)
    assert not objects_in(person, LEFT).keys() & first
    assert "mark of left came before" in qupath("pull", person.project, "-o", tmp_path / "early").err
    assert [row["reviewed"] for row in pull()] == ["False"]
    person.mark_reviewed("left", "")
    sync(*OTHER_MODEL)
    person.mark_reviewed("left")
    signed = objects_in(person, LEFT)
    assert "came before" not in sync().out
    assert (objects_in(person, LEFT), [row["reviewed"] for row in pull()]) == (signed, ["True"])


def test_an_images_tag_does_not_cover_nuclei_that_came_after_it(person, sync, pull, tag):
    sync()
    tag("reviewed")
    person.draw("right", RIGHT)
    sync()
    person.draw("inner", RIGHT.buffer(-60))
    sync()
    assert {row["region"] for row in pull() if row["reviewed"] == "True"} == {"left"}
    person.mark_reviewed("inner")
    assert {row["region"] for row in pull() if row["reviewed"] == "True"} == {"left", "inner"}


def test_a_sync_says_why_it_replaces_nuclei(sync, tmp_path):
    model = shutil.copytree(SHIPPED, tmp_path / "tuned")
    assert "are replaced" not in sync("--model", model, "--model-mpp", 0.45).out
    for options in (["--dry-run"], []):
        assert "the last sync used the model tuned, and this one uses builtin" in sync(*options).out
    assert "are replaced" not in sync().out
    assert "are replaced, because the model, the settings" in sync(*OTHER_MODEL).out


def test_an_images_tag_holds_all_its_regions_until_it_is_taken_off(person, sync, tag):
    sync()
    signed = objects_in(person, LEFT).keys()
    tag("reviewed")
    sync(*OTHER_MODEL)
    assert objects_in(person, LEFT).keys() == signed
    tag()
    sync(*OTHER_MODEL)
    assert not objects_in(person, LEFT).keys() & signed


@pytest.mark.parametrize("shape", [shapely.box(200, 200, 500, 500), shapely.box(100, 100, 250, 250)])
def test_a_reviewed_region_that_overlaps_another_keeps_the_overlap(shape, person, sync, drawn):
    if not LEFT.contains(shape):
        person.draw("checked", shape)
    sync()
    if LEFT.contains(shape):
        person.draw("checked", shape)
    person.mark_reviewed("checked")
    signed, rest = objects_in(person, shape), objects_in(person, LEFT - shape).keys()
    result = sync(*OTHER_MODEL)
    assert (objects_in(person, shape), objects_in(person, LEFT - shape).keys() & rest) == (signed, set())
    assert_same_nuclei(person.centres, inside(drawn, LEFT | shape))
    assert [counts(result.row(name)) for name in ("left", "checked")] == [
        shown_in(person, own) for own in (LEFT, shape)
    ]
    before = snapshot(person.project)
    sync(*OTHER_MODEL, fresh=True)
    assert snapshot(person.project) == before
    person.delete_keeping_children("checked")
    sync(*OTHER_MODEL)
    assert not objects_in(person, LEFT).keys() & signed.keys()
    assert_same_nuclei(person.centres, inside(drawn, LEFT))


@pytest.mark.parametrize("options", [(), OTHER_MODEL])
def test_the_part_that_a_reviewed_region_gains_is_scored_but_not_reviewed(options, person, sync, pull, drawn):
    sync()
    person.mark_reviewed("left")
    signed, wider = objects_in(person, LEFT), shapely.box(30, 30, 500, 400)
    person.move("left", wider)
    assert "covers only the part" in sync(*options).out
    assert objects_in(person, LEFT) == signed
    assert_same_nuclei(person.centres, inside(drawn, wider))
    before = snapshot(person.project)
    sync(*options, fresh=True)
    assert snapshot(person.project) == before
    assert [(row["reviewed"], float(row["x"])) for row in pull()] == [("True", 30), ("False", 330)]


@pytest.mark.parametrize("options", [(), OTHER_MODEL])
def test_nuclei_that_go_with_a_neighbour_come_back_in_a_reviewed_region(options, person, sync, pull, drawn, tmp_path):
    small = shapely.box(200, 200, 450, 450)
    person.draw("small", small)
    sync()
    person.mark_reviewed("left")
    signed = objects_in(person, LEFT - small)
    person.edit(remove=[person.annotation("small")[0]])
    sync(*options)
    assert objects_in(person, LEFT - small) == signed
    assert_same_nuclei(person.centres, inside(drawn, LEFT))
    before = snapshot(person.project)
    sync(*options, fresh=True)
    assert snapshot(person.project) == before
    assert [row["reviewed"] for row in pull()] == ["True"] + ["False"] * bool(options)


def test_a_reviewed_region_that_is_not_chosen_outlasts_another_model(person, sync):
    person.draw("right", RIGHT, "Invasive")
    expected = counts(sync().row("left"))
    person.mark_reviewed("left")
    signed = objects_in(person, LEFT)
    sync("--roi-class", "Invasive", *OTHER_MODEL)
    assert (counts(sync(*OTHER_MODEL).row("left")), objects_in(person, LEFT)) == (expected, signed)
    person.mark_reviewed("left", "")
    sync("--roi-class", "Invasive", *OTHER_MODEL)
    assert objects_in(person, LEFT) == signed
    assert counts(sync(*OTHER_MODEL).row("left")) == shown_in(person, LEFT)
    assert not objects_in(person, LEFT).keys() & signed.keys()


@pytest.mark.parametrize(("first", "second"), [("none", "er"), ("er", "none")])
def test_reviewed_nuclei_are_not_swapped_between_outlines_and_grades(first, second, person, sync, qupath):
    sync("--marker", first)
    person.mark_reviewed("left")
    before = snapshot(person.project)
    result = qupath("sync", person.project, "--marker", second)
    assert (result.status, "take the reviewed mark off" in result.err, snapshot(person.project)) == (1, True, before)
    person.mark_reviewed("left", "")
    assert sync("--marker", second).row()["marker"] == second


def test_pull_records_deletions_and_what_is_no_nucleus(person, sync, pull, tmp_path):
    person.draw("right", RIGHT)
    sync()
    rows = [row for row, item in person.detections.items() if LEFT.buffer(-30).contains(item.roi.shape)]
    artefact, ignored, stroma = (
        person.change(row, class_name=name).roi.shape
        for row, name in zip(rows, ("Artefact", "Ignore*", "Stroma"), strict=False)
    )
    deleted = person.detections[rows[3]].roi.shape
    person.edit(remove=[rows[3]])
    for _ in range(2):
        name, folder = next(row["name"] for row in pull() if row["region"] == "left"), tmp_path / "dataset"
        [path] = (folder / "deleted").iterdir()
        expected = [
            (own.centroid.x - 30, own.centroid.y - 30, (own.area / np.pi) ** 0.5) for own in (artefact, deleted)
        ]
        assert (path.stem, list(table(path)[0])) == (name, ["x", "y", "radius"])
        assert np.allclose([list(map(float, row.values())) for row in table(path)], sorted(expected), atol=0.02)
        labels, areas = (cv2.imread(str(folder / kind / f"{name}.png"), -1) for kind in ("labels", "areas"))
        places = [(int(own.centroid.y) - 30, int(own.centroid.x) - 30) for own in (deleted, artefact, ignored, stroma)]
        assert [(bool(labels[at]), bool(areas[at])) for at in places] == [(0, 1), (0, 1), (0, 0), (1, 1)]
        sync(*OTHER_MODEL)


steps = st.lists(
    st.tuples(
        st.sampled_from(["delete", "class", "draw", "erase", "move", "review", "model", "sync"]), st.integers(0, 999)
    ),
    max_size=6,
)


@settings(max_examples=12, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(steps)
def test_after_any_edits_qupath_shows_our_counts_and_no_nucleus_twice(slide, tmp_path_factory, qupath, steps):
    person = make_project(tmp_path_factory.mktemp("any") / "project", builder(slide, (800, 512)))
    person.draw("0", LEFT)
    regions, options = {"0": LEFT}, ()
    for number, (action, choice) in enumerate([("sync", 0), *steps, ("sync", 0)], 1):
        rows, box = list(person.detections), shapely.box(choice / 2, choice / 4, choice / 2 + 200, choice / 4 + 200)
        if action in ("delete", "class") and rows:
            row = rows[choice % len(rows)]
            person.edit(remove=[row]) if action == "delete" else person.change(row, class_name="2+")
        elif action == "draw":
            person.draw(str(number), regions.setdefault(str(number), box))
        elif action == "erase" and regions:
            person.edit(remove=[person.annotation(regions.popitem()[0])[0]])
        elif action == "move" and "0" in regions:
            person.move("0", box)
            regions["0"] = box
        elif action == "review" and regions:
            person.mark_reviewed(list(regions)[choice % len(regions)], "reviewed" * bool(choice % 5))
        elif action in ("model", "sync"):
            options = OTHER_MODEL if action == "model" else options
            result = qupath("sync", person.project, *options)
            assert all(shown_in(person, shape) == counts(result.row(name)) for name, shape in regions.items())
            distances = np.linalg.norm(person.centres[:, None] - person.centres, axis=2)
            assert np.count_nonzero(distances < 5) == len(distances)


@pytest.fixture(scope="module")
def fixture_slides(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fixture slides")
    mask = np.zeros((1536, 2048), bool)
    mask[:700, :900] = True
    write_pyramid(folder / "shapes.tif", tissue(mask, spacing_um=30).pixels().repeat(2, 0).repeat(2, 1), 0.25)
    for name in ("cells é.svs", "tma.mrxs.tif"):
        shutil.copy(folder / "shapes.tif", folder / name)
    return folder


@pytest.mark.parametrize("version", VERSIONS)
def test_projects_of_every_version_keep_all_that_they_held(version, fixture_slides, tmp_path, qupath):
    project = shutil.copytree(FIXTURES / version, tmp_path / "project")
    (project / "project.qpproj").write_bytes(
        (project / "project.qpproj").read_bytes().replace(b"tma.mrxs", b"tma.mrxs.tif")
    )
    result = qupath("sync", project, "--slides", fixture_slides, "--marker", "er")
    assert result.status == 1
    assert "rotated.tif failed: it is a transformed image (rotated)" in result.err
    assert result.err.count("failed") == 2
    for entry in (1, 2, 3):
        old = DataFile((FIXTURES / version / "data" / str(entry) / "data.qpdata").read_bytes())
        new = Pathologist(project, entry).hierarchy
        assert new.keys.any()
        for row, now in zip(range(len(old)), map(new.describe, np.flatnonzero(new.keys == 0)), strict=True):
            theirs = {
                name: {key: value for key, value in getattr(now, name).items() if PREFIX not in key}
                for name in ("measurements", "metadata")
            }
            was = vars(old.describe(row))
            assert repr(vars(now) | theirs | {"id": was["id"] and now.id}) == repr(was)
        summary = json.loads((project / "data" / str(entry) / "summary.json").read_text())
        assert summary["hierarchy"]["nObjects"] == len(new.keys) + 1
    cores = {row["region"]: row for row in result.rows if row["slide"] == "tma.mrxs.tif"}
    assert (cores["A-1"]["patient"], cores["A-1"]["cells"], cores["all"]["allred"]) == (
        "P001",
        cores["tumor in core"]["cells"],
        "",
    )
    assert len(cores) == 5 + 1 + 1
    before = snapshot(project)
    qupath("sync", project, "--slides", fixture_slides, "--marker", "er", "-o", tmp_path / "elsewhere")
    assert snapshot(project) == before


@pytest.mark.parametrize("damage", ["truncated", "empty", "saving", "ledger"])
def test_a_damaged_or_half_saved_image_is_an_error_and_is_left_alone(damage, person, sync, qupath):
    sync()
    content = person.path.read_bytes()
    if damage == "saving":
        person.path.rename(f"{person.path}.bkp")
    else:
        person.path.write_bytes(
            {"truncated": content[:-9], "empty": b"", "ledger": content.replace(b'{"format_v', b'{"formal_v')}[damage]
        )
    before = snapshot(person.project)
    result = qupath("sync", person.project)
    assert (result.status, snapshot(person.project)) == (1, before)
    assert "stale" in result.row()["flags"]


@pytest.mark.parametrize("step", ["back_up", "flush_to_disk"])
def test_a_save_in_qupath_meanwhile_wins(step, person, sync, qupath, analysed, monkeypatch):
    original = getattr(native_store, step)
    with monkeypatch.context() as patch:
        patch.setattr(native_store, step, lambda *arguments: person.draw("meanwhile", RIGHT) or original(*arguments))
        result = qupath("sync", person.project)
    assert (result.status, result.rows, person.detections) == (1, [], {})
    assert "saved in QuPath meanwhile" in result.err
    assert int(sync().row("meanwhile")["cells"]) > 50
    assert [shape.bounds for shape in analysed] == [LEFT.bounds, RIGHT.bounds]


def test_a_write_that_does_not_read_back_is_not_put_in_place(person, qupath, monkeypatch):
    before, changed = person.path.read_bytes(), DataFile.changed
    monkeypatch.setattr(DataFile, "changed", lambda *arguments: changed(*arguments)[:-500])
    assert (qupath("sync", person.project).status, person.path.read_bytes()) == (1, before)


def test_backups_hold_the_first_and_the_previous_file(person, sync):
    versions = []
    for name in "abc":
        person.draw(name, translate(RIGHT, 0, -len(versions) * 30))
        versions.append(person.path.read_bytes())
        sync()
    assert [Path(f"{person.path}.before-{name}").read_bytes() for name in ("histolink", "last-sync")] == versions[::2]


def test_a_kill_at_any_step_leaves_the_project_whole(person, sync, qupath, tmp_path, monkeypatch):
    """Each copy is what a process killed at that moment would leave on disk."""
    before, moments = person.path.read_bytes(), []

    def with_copies(step):
        def call(*arguments, **options):
            moments.append(shutil.copytree(person.project, tmp_path / "moments" / str(len(moments))))
            return step(*arguments, **options)

        return call

    with monkeypatch.context() as patch:
        for name in ("replace", "write_bytes", "unlink"):
            patch.setattr(Path, name, with_copies(getattr(Path, name)))
        sync()
    after = person.path.read_bytes()
    assert {Pathologist(moment).path.read_bytes() for moment in moments} == {before, after}
    distinct = {
        repr(sorted((path.name, len(data)) for path, data in snapshot(moment).items())): moment for moment in moments
    }
    assert len(distinct) >= 6
    for moment in distinct.values():
        assert qupath("sync", moment).status == 0
        assert Pathologist(moment).path.read_bytes() == after
        assert len(json.loads((moment / "classifiers" / "classes.json").read_text())["pathClasses"]) == 4
