"""The result folder: what it holds, and that nothing in it is lost or passed off as finished."""

import errno
import gzip
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from filelock import FileLock
from pyarrow import parquet

import histolink
from histolink.results import geojson
from scanners import write_svs
from support import save_field, snapshot, tissue


def read_json(path):
    return json.loads(path.read_text())


def test_the_folder_has_the_documented_files_and_columns(field, prelabel):
    result = prelabel(field, "--marker", "er")
    assert ",".join(result.row()).startswith(
        "slide,patient,region,marker,area_mm2,cells,negative,weak,moderate,strong,percent_positive,"
        "allred_proportion,allred_intensity,allred,h_score,status,flags"
    )
    table = parquet.read_table(result.folder / "field.png" / "cells.parquet")
    assert {"id", "region", "x", "y", "geometry", "class", "dab", "area_um2", "origin"} <= set(table.column_names)
    assert json.loads(table.schema.metadata[b"geo"])["columns"]["geometry"]["encoding"] == "WKB"
    assert table["id"].to_pylist() == list(range(1, int(result.row()["cells"]) + 1))
    run = read_json(result.folder / "run.json")
    assert (run["format_version"], run["finished"], run["failures"], len(run["model"]["sha256"])) == (1, True, [], 64)


def test_python_api(field, tmp_path):
    run = histolink.prelabel(field, tmp_path / "out", marker="PR")
    row = run.scores[-1]
    assert (row["slide"], row["region"], run.failures) == ("field.png", "all", [])
    counts = {name: row[name] for name in ("negative", "weak", "moderate", "strong")}
    assert row["allred"] == histolink.score_counts(**counts).allred
    with pytest.raises(histolink.InputError, match="does not exist"):
        histolink.prelabel(tmp_path / "absent.svs", tmp_path / "out")


def test_without_a_marker_it_outlines_and_says_why(field, prelabel):
    result = prelabel(field)
    assert (result.row()["marker"], result.row()["negative"], result.row()["percent_positive"]) == ("none", "", "")
    assert "names no marker" in result.out
    assert "names no marker" in (result.folder / "report.html").read_text(encoding="utf-8")


def test_the_marker_can_come_from_metadata(mixed, tmp_path, prelabel):
    assert prelabel(write_svs(tmp_path / "1042.svs", mixed.pixels(), 0.5, title="1042 PgR")).row()["marker"] == "pr"


def test_a_large_geojson_is_gzipped_and_replaces_a_plain_one(field, prelabel, monkeypatch):
    first = prelabel(field, "--marker", "er", "--tile-size", 128)
    plain = first.file("cells.geojson").read_bytes()
    monkeypatch.setattr(geojson, "GZIP_ABOVE", 100)
    second = prelabel(field, "--marker", "pr", "--tile-size", 128, out=first.folder)
    assert gzip.decompress(second.file("cells.geojson.gz").read_bytes()) == plain
    assert not (first.folder / "field.png" / "cells.geojson").exists()


def test_a_corrupt_slide_fails_alone_and_is_listed_last(field, prelabel):
    field.with_name("broken.svs").write_bytes(b"II*\0" + bytes(range(200)))
    result = prelabel(field.parent)
    assert result.status == 1
    assert {row["slide"] for row in result.rows} == {"field.png"}
    assert "broken.svs failed: it cannot be read" in result.err.splitlines()[-1]
    assert "broken.svs" in (result.folder / "report.html").read_text(encoding="utf-8")


def test_slides_with_one_name_keep_their_own_results(tmp_path, prelabel):
    mask = np.ones((200, 200), bool)
    negative = save_field(tmp_path / "a" / "ER.png", tissue(mask, shares=(1, 0, 0, 0)).pixels())
    positive = save_field(tmp_path / "b" / "er.png", tissue(mask, shares=(0, 0, 0, 1)).pixels())
    together, swapped = prelabel(negative, positive), prelabel(positive, negative, positive)
    assert together.rows == swapped.rows
    one_by_one = prelabel(positive, out=prelabel(negative).folder)
    for result in (together, one_by_one, prelabel(negative, out=together.folder)):
        statuses = {row["slide"].casefold(): row["status"] for row in result.rows}
        assert sorted(statuses.values()) == ["negative", "positive"]


def test_a_copy_of_a_slide_or_of_its_results_replaces_nothing(field, tmp_path, prelabel):
    out = prelabel(field, "--marker", "er").folder
    backup = snapshot(shutil.copytree(out / "field.png", out / "field.png backup"))
    assert prelabel(field, "--marker", "pr", out=out).row()["marker"] == "pr"
    assert snapshot(out / "field.png backup") == backup
    (tmp_path / "other").mkdir()
    rows = prelabel(shutil.copy(field, tmp_path / "other"), "--marker", "ki67", out=out).rows
    assert {row["marker"] for row in rows} == {"pr", "ki67"}


def test_a_damaged_result_is_not_passed_off_as_current(field, prelabel):
    first = prelabel(field)
    first.file("cells.parquet").write_bytes(b"PAR1")
    assert "cells.parquet" in prelabel(field, out=first.folder).err


def test_a_marker_that_the_name_contradicts_is_flagged(field, prelabel):
    assert "marker_differs" in prelabel(field.rename(field.with_name("B12_HER2.png")), "--marker", "er").row()["flags"]


def test_a_moved_slide_keeps_its_key(field, tmp_path, prelabel):
    first = prelabel(field, "--marker", "er")
    rows = first.rows
    (tmp_path / "archive").mkdir()
    assert prelabel(field.rename(tmp_path / "archive" / field.name), "--marker", "er", out=first.folder).rows == rows


def test_an_unchanged_slide_is_not_analysed_again_and_a_changed_one_is(field, mixed, prelabel):
    first = prelabel(field, "--marker", "er")
    written, rows = first.file("cells.parquet").stat().st_mtime_ns, first.rows
    again = prelabel(field, "--marker", "er", out=first.folder)
    assert "(unchanged)" in again.out
    assert (again.file("cells.parquet").stat().st_mtime_ns, again.rows) == (written, rows)
    assert "(unchanged)" not in prelabel(field, "--marker", "er", "--profile", "published", out=first.folder).out
    save_field(field, mixed.pixels()[:200])
    assert int(prelabel(field, "--marker", "er", out=first.folder).row()["cells"]) < int(rows[-1]["cells"]) / 2


def test_a_failed_rerun_keeps_the_old_result_and_marks_it(field, prelabel):
    first = prelabel(field, "--marker", "er")
    cells = first.file("cells.parquet").read_bytes()
    field.write_bytes(b"")
    second = prelabel(field, "--marker", "er", out=first.folder)
    assert (second.status, second.file("cells.parquet").read_bytes()) == (1, cells)
    assert "stale" in second.row()["flags"]


@pytest.mark.parametrize(
    "name", ["scores.csv", "report.html", "run.json", "field.png", "field.png/cells.geojson", "field.png/slide.json"]
)
def test_files_that_are_not_ours_are_never_replaced(name, field, tmp_path, prelabel):
    theirs = tmp_path / "out" / name
    theirs.parent.mkdir(parents=True)
    theirs.write_text('{"mine": 1}')
    result = prelabel(field, out=tmp_path / "out")
    assert (result.status, theirs.read_text()) == (2, '{"mine": 1}')
    assert "not written by histolink" in result.err


@pytest.mark.parametrize("name", ["scores.csv", "field.png/cells.geojson"])
def test_our_files_become_the_users_once_edited(name, field, prelabel):
    folder = prelabel(field, "--marker", "er").folder
    (folder / name).write_text("corrected by hand")
    assert prelabel(field, "--marker", "pr", out=folder).status == 2
    assert (folder / name).read_text() == "corrected by hand"


def test_the_users_other_files_survive_a_rerun(field, prelabel):
    folder = prelabel(field, "--marker", "er").folder
    (folder / "field.png" / "notes.txt").write_text("mine")
    (folder / "theirs").mkdir()
    (folder / "theirs" / "slide.json").write_text("[]")
    assert prelabel(field, "--marker", "pr", out=folder).row()["marker"] == "pr"
    assert (folder / "field.png" / "notes.txt").read_text() == "mine"


def test_a_folder_from_a_newer_release_is_left_alone(field, prelabel):
    folder = prelabel(field).folder
    (folder / "run.json").write_text(json.dumps(read_json(folder / "run.json") | {"format_version": 99}))
    before = snapshot(folder)
    assert "newer histolink" in prelabel(field, out=folder).err
    assert snapshot(folder) == before


def test_two_runs_cannot_share_a_folder(field, tmp_path, prelabel):
    (tmp_path / "out").mkdir()
    with FileLock(tmp_path / "out" / ".histolink-lock"):
        assert "another histolink run" in prelabel(field, out=tmp_path / "out").err


def assert_nothing_false(folder):
    """Whatever is in sight is whole, and agrees with everything else in sight."""
    run, scores, record = folder / "run.json", folder / "scores.csv", folder / "field.png" / "slide.json"
    if run.exists() and read_json(run)["finished"]:
        assert scores.exists()
    if scores.exists():
        assert read_json(record)["finished"]
        assert f",all,{read_json(record)['settings']['marker']}," in scores.read_text()
    counts = {parquet.read_table(path).num_rows for path in folder.glob("[!.]*/cells.parquet")}
    counts |= {len(read_json(path)["features"]) for path in folder.glob("[!.]*/cells.geojson")}
    if record.exists() and read_json(record)["finished"]:
        assert counts == {read_json(record)["rows"][-1]["cells"]}


@pytest.mark.parametrize("is_rerun", [False, True])
def test_stopping_at_any_step_leaves_nothing_false_and_a_rerun_finishes(
    is_rerun, mixed, tmp_path, prelabel, monkeypatch
):
    field = save_field(tmp_path / "field.png", mixed.pixels()[:128, :128])
    out = tmp_path / "out"
    if is_rerun:
        prelabel(field, "--marker", "pr", "--mpp", 0.3, out=out)
    moments = []

    def after_copying_the_folder(step):
        def call(*arguments, **options):
            moments.append(
                shutil.copytree(out, tmp_path / f"moment{len(moments)}", ignore=shutil.ignore_patterns("*-lock"))
            )
            return step(*arguments, **options)

        return call

    with monkeypatch.context() as patch:
        for name in ("replace", "rename", "unlink"):
            patch.setattr(Path, name, after_copying_the_folder(getattr(Path, name)))
        expected = prelabel(field, "--marker", "er", out=out).rows
    assert len(moments) > 10
    for moment in moments:
        assert_nothing_false(moment)
        assert prelabel(field, "--marker", "er", out=moment).rows == expected
        assert not list(moment.rglob(".histolink-unfinished*"))


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals and limits")
def test_a_killed_run_leaves_nothing_that_looks_finished(field, tmp_path, prelabel):
    out = tmp_path / "out"
    script = (
        "import os, sys, histolink.results.geojson\n"
        "histolink.results.geojson.CellFeatures.finish = lambda _: os.kill(os.getpid(), 9)\n"
        "histolink.prelabel(*sys.argv[1:])"
    )
    assert subprocess.run([sys.executable, "-c", script, field, out], check=False).returncode == -signal.SIGKILL
    assert [path.name for path in out.glob("[!.]*")] == ["run.json"]
    assert not read_json(out / "run.json")["finished"]
    assert prelabel(field, out=out).status == 0


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals and limits")
@pytest.mark.parametrize("room", [100, 20_000, 150_000])
def test_a_full_disk_stops_the_run_and_leaves_nothing_that_looks_finished(room, field, tmp_path, prelabel):
    import resource

    prelabel(field)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        result = prelabel(field, "--marker", "er")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert result.status == 1
    assert os.strerror(errno.EFBIG) in result.err
    assert {path.name for path in result.folder.iterdir()} <= {"run.json", ".histolink-lock"}
    assert prelabel(field, "--marker", "er", out=result.folder).status == 0
