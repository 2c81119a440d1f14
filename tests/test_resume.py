"""Runs that are killed, or that meet a full disk or a read-only folder, lose and duplicate nothing."""

import os
import resource
import shutil
import subprocess
import sys
import time

import numpy as np
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st

import histolink
from histolink.cells import Cells
from histolink.kinds import NUCLEAR
from histolink.results.tile_journal import TileJournal
from histolink.slides.slide import Box
from histolink.slides.synthetic import write_pyramid
from histolink.tile_work import TileWork
from pathologist import builder, make_project
from scanners import write_mrxs
from support import outcome, save_field, snapshot, tissue

OPTIONS = {"marker": "er", "tile_size": 128}
ARGUMENTS = ("--marker", "er", "--tile-size", "128")


@pytest.fixture(scope="module")
def slides(tmp_path_factory):
    folder = tmp_path_factory.mktemp("slides")
    write_pyramid(folder / "large.tif", tissue(np.ones((1536, 1536), bool)).pixels(), 0.5)
    for seed in range(6):
        save_field(folder / f"small{seed}.png", tissue(np.ones((200, 200), bool), seed=seed).pixels())
    return folder


@pytest.fixture(scope="module")
def unbroken(slides, tmp_path_factory):
    return outcome(histolink.prelabel(slides, tmp_path_factory.mktemp("unbroken"), **OPTIONS).output)


@pytest.fixture
def tiles(monkeypatch):
    """Counts the tiles that are analysed, and interrupts at number `stop_at`."""
    analyse = TileWork.analyse

    def counting(*given):
        counting.count += 1
        if counting.count == counting.stop_at:
            raise KeyboardInterrupt
        return analyse(*given)

    counting.count, counting.stop_at = 0, None
    monkeypatch.setattr(TileWork, "analyse", counting)
    return counting


def interrupt(tiles, work, after=100):
    tiles.count, tiles.stop_at = 0, after + 1
    with pytest.raises(KeyboardInterrupt):
        work()
    tiles.count, tiles.stop_at = 0, None


def start(slides, out, **options):
    command = [sys.executable, "-m", "histolink", "prelabel", slides, "-o", out, *ARGUMENTS]
    return subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True, **options)


def test_twenty_kills_end_with_the_cells_of_an_unbroken_run(slides, unbroken, tmp_path):
    rng, out, kills = np.random.default_rng(0), tmp_path / "out", 0
    while kills < 20:
        (mark := out / "run.json").exists() and os.utime(mark, (0, 0))
        with start(slides, out) as process:
            while process.poll() is None and not (mark.exists() and mark.stat().st_mtime):
                time.sleep(0.005)
            try:
                assert process.wait(rng.uniform(0, 0.8)) == 0, process.stderr.read()
            except subprocess.TimeoutExpired:
                process.kill()
                kills += 1
            else:
                assert outcome(out) == unbroken
                shutil.rmtree(out)
    assert not histolink.prelabel(slides, out, **OPTIONS).failures
    assert outcome(out) == unbroken
    assert not [path for path in out.rglob("*") if "unfinished" in path.name or path.suffix == ".tiles"]


def test_it_carries_on_within_the_slide(slides, unbroken, tmp_path, tiles):
    def run():
        return histolink.prelabel(slides / "large.tif", tmp_path, workers=1, **OPTIONS)

    interrupt(tiles, run)
    assert outcome(run().output)["large.tif"] == unbroken["large.tif"]
    assert tiles.count == 144 - 100


@pytest.mark.parametrize("change", ["profile", "marker", "pixels"])
def test_tiles_of_other_inputs_are_not_taken_for_done(slides, tmp_path, tiles, change):
    slide, options = shutil.copy(slides / "large.tif", tmp_path / "large.tif"), dict(OPTIONS)
    interrupt(tiles, lambda: histolink.prelabel(slide, tmp_path / "out", workers=1, **options))
    if change == "pixels":
        before = slide.stat()
        write_pyramid(slide, tissue(np.ones((1536, 1536), bool), seed=9).pixels(), 0.5)
        os.utime(slide, ns=(before.st_atime_ns, before.st_mtime_ns))
    else:
        options[change] = {"profile": "published", "marker": "til"}[change]
    histolink.prelabel(slide, tmp_path / "out", workers=1, **options)
    assert tiles.count == 144


def test_a_qupath_sync_carries_on_too(slides, tmp_path, tiles):
    people = [make_project(tmp_path / name, builder(slides / "large.tif", (1536, 1536))) for name in "ab"]
    for person in people:
        person.draw("all of it", shapely.box(0, 0, 1536, 1536))
    interrupt(tiles, lambda: histolink.qupath_sync(people[0].project, workers=1, **OPTIONS))
    histolink.qupath_sync(people[0].project, workers=1, **OPTIONS)
    assert tiles.count == 144 - 100
    histolink.qupath_sync(people[1].project, **OPTIONS)
    assert np.array_equal(people[0].centres, people[1].centres)


@pytest.mark.parametrize("room", [300, 100_000, 1_000_000])
def test_a_full_disk_keeps_the_old_result_and_the_next_run_finishes(slides, unbroken, tmp_path, room):
    """The kernel refuses writes past a size, as it does past the last free block."""
    old = outcome(histolink.prelabel(slides, tmp_path, marker="ki67").output)["large.tif"][0]
    with start(slides, tmp_path, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))) as process:
        assert "Traceback" not in (message := process.stderr.read()) and "run again" in message
    assert process.returncode == 1
    assert (tmp_path / "large.tif" / "cells.parquet").read_bytes() == old
    assert outcome(histolink.prelabel(slides, tmp_path, **OPTIONS).output) == unbroken


@pytest.mark.parametrize("room", [10, 1000])
def test_a_full_disk_leaves_no_archive_open_to_complain_later(tmp_path, room):
    program = f"""
import pathlib, resource, shapely
from histolink.results.cache import NucleusCache
from histolink.settings import Settings
cache = NucleusCache.load(pathlib.Path(), "slide", "inputs", Settings().no_cells())
resource.setrlimit(resource.RLIMIT_FSIZE, ({room}, {room}))
try:
    cache.extend(shapely.Point(0, 0).buffer(9, quad_segs=1000), cache.cells)
except OSError:
    print("refused")
"""
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True, check=False)
    assert (done.stdout, done.stderr, list(tmp_path.glob("*/*"))) == ("refused\n", "", [])


def test_a_read_only_folder_is_refused_untouched(slides, tmp_path, need):
    before = snapshot(histolink.prelabel(slides / "small0.png", tmp_path).output)
    for path in (tmp_path, *tmp_path.rglob("*")):
        path.chmod(0o555)
    # Root may write anywhere unless it gives that right up.
    unprivileged = ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-dac_override"] * (os.geteuid() == 0)
    need(not unprivileged or shutil.which("setpriv"), "setpriv is not on PATH")
    command = [*unprivileged, sys.executable, "-m", "histolink", "prelabel", slides, "-o", tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 2 and "Permission denied" in done.stderr
    assert snapshot(tmp_path) == before


@given(st.data())
def test_a_damaged_journal_gives_only_whole_tiles_and_takes_new_ones(tmp_path_factory, data):
    path, rng = tmp_path_factory.mktemp("journal") / "x.tiles", np.random.default_rng(0)
    written = {
        Box(count, 0, count + 1, 1): Cells.unmeasured(
            rng.random((count, 32, 2)), rng.random((count, 2)), np.zeros(count, np.uint8), NUCLEAR
        )
        for count in range(4)
    }
    for is_damaged in (False, True):
        journal = TileJournal(path, "inputs", Cells.none(NUCLEAR))
        for core, cells in written.items():
            if core in journal.places:
                assert np.array_equal(journal.cells_of(core).outlines, cells.outlines)
            else:
                journal.add(core, cells)
        journal.close()
        if not is_damaged:
            whole = path.read_bytes()
            at = data.draw(st.integers(0, len(whole)))
            path.write_bytes(
                whole[:at] + data.draw(st.binary(max_size=50)) + whole[at + data.draw(st.integers(0, 9999)) :]
            )
    assert path.read_bytes() == whole


def test_a_sync_notices_new_data_behind_an_unchanged_mrxs_file(tmp_path):
    def scan(name, spacing_um):
        pixels = tissue(np.ones((512, 512), bool), spacing_um=spacing_um).pixels()
        return write_mrxs(tmp_path / name, pixels, np.ones((2, 2), bool), 0.5, levels=2)

    person = make_project(tmp_path / "project", builder(scan("case.mrxs", 30), (512, 512)))
    person.draw("all of it", shapely.box(0, 0, 512, 512))
    before = histolink.qupath_sync(person.project).scores[-1]["cells"]
    shutil.copytree(scan("other.mrxs", 15).with_suffix(""), tmp_path / "case", dirs_exist_ok=True)
    assert histolink.qupath_sync(person.project).scores[-1]["cells"] > 2 * before
