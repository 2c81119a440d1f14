"""`--watch`, on real files, processes and sockets."""

import errno
import json
import logging
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
import requests
import shapely
import tifffile
from prometheus_client.parser import text_string_to_metric_families

import histolink
from cytomine_support import SECOND, nuclei, state
from histolink import batch, pipeline, slide_job
from histolink.pipeline import Analysis
from histolink.platforms.cytomine import changes
from histolink.platforms.qupath.project import write_project
from histolink.results import folder as result_folder
from histolink.results.folder import ResultFolder
from histolink.service import monitor, worker
from histolink.service.journal import JOURNAL
from histolink.slides.synthetic import write_pyramid
from histolink.stopping import Stopped
from histolink.tile_work import TileWork
from pathologist import Pathologist, builder, make_project
from scanners import write_dicom, write_mrxs
from support import Result, feature, save_field, save_regions, snapshot, until

POLL, SETTLE = 0.03, 0.1
QUICKLY = ("--watch", "--poll", POLL, "--metrics-port", 0)
HALF = shapely.box(0, 0, 128, 256)
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="uses signals, fork and prlimit")


class Watch:
    """What a user sees of one: its log, its port and its folder."""

    def __init__(self, out):
        self.out, self.log = out, []

    def events(self, name):
        return [line for line in self.log if line["event"] == name]

    def wait(self, name, count=1):
        def arrived():
            is_over = self.has_ended()
            assert len(self.events(name)) >= count or not is_over, self.log
            return self.events(name)[count - 1 :]

        return until(arrived)[0]

    def get(self, path):
        with requests.Session() as session:
            session.trust_env = False
            return session.get(self.wait("started")["address"] + path, timeout=10)

    @property
    def metrics(self):
        samples = (
            own for family in text_string_to_metric_families(self.get("/metrics").text) for own in family.samples
        )
        return {" ".join([own.name.removeprefix("histolink_"), *own.labels.values()]): own.value for own in samples}

    def polls(self, count):
        for _ in range(count):
            last = self.metrics["last_poll_timestamp_seconds"]
            until(lambda last=last: self.metrics["last_poll_timestamp_seconds"] > last)

    def idle(self):
        while True:
            self.polls(2)
            if not self.metrics["slides_waiting"]:
                seen = len(self.log)
                self.polls(2)
                if len(self.log) == seen:
                    return self

    @property
    def run(self):
        return json.loads((self.out / "run.json").read_bytes())

    @property
    def rows(self):
        return {row["slide"]: row for row in Result(self.out, 0, "", "").rows if row["region"] == "all"}


class InThread(Watch, logging.Handler):
    def __init__(self, pool, function, what, out, options):
        Watch.__init__(self, out)
        logging.Handler.__init__(self)
        self._stop, self._thread = threading.Event(), None
        options = {"poll": POLL, "settle": SETTLE, "metrics_port": 0, "stop": self._stop} | options
        logging.getLogger("histolink").addHandler(self)

        def run():
            self._thread = threading.get_ident()
            function(what, out, **options)

        self._future = pool.submit(run)
        self.has_ended = self._future.done

    def emit(self, record):
        if record.thread == self._thread and hasattr(record, "event"):
            self.log.append({"event": record.event, **record.fields})

    def stop(self):
        self._stop.set()
        logging.getLogger("histolink").removeHandler(self)
        self._future.result(30)


class InProcess(Watch):
    def __init__(self, arguments, out, program):
        super().__init__(out)
        command = [sys.executable, *program, *map(str, [*arguments, "-o", out, *QUICKLY])]
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
        self._reader = threading.Thread(
            target=lambda: [self.log.append(json.loads(own)) for own in self.process.stdout]
        )
        self._reader.start()

    def has_ended(self):
        return not self._reader.is_alive()

    def terminate(self):
        """Returns the exit status and standard error."""
        self.process.terminate()
        status = self.process.wait(15)
        self._reader.join()
        return status, self.process.stderr.read().decode()


@pytest.fixture
def watch(tmp_path, caplog):
    caplog.set_level(logging.INFO, "histolink")
    with ThreadPoolExecutor(4) as pool, ExitStack() as stack:

        def start(what, function=histolink.prelabel_watch, out=tmp_path / "out", **options):
            started = InThread(pool, function, what, out, options)
            stack.callback(started.stop)
            started.wait("started")
            return started

        yield start


@pytest.fixture
def process(tmp_path):
    with ExitStack() as stack:

        def start(*arguments, program=("-m", "histolink")):
            started = InProcess(arguments, tmp_path / "out", program)
            stack.enter_context(started.process)
            stack.callback(started.process.kill)
            return started

        yield start


@pytest.fixture
def inbox(tmp_path):
    (tmp_path / "inbox").mkdir()
    return tmp_path / "inbox"


@pytest.fixture(scope="module")
def pixels(mixed):
    return mixed.pixels()[:256, :256].copy()


@pytest.fixture
def drop(inbox, pixels):
    """A slide arrives whole."""
    return lambda name: save_field(inbox / ".part.png", pixels).replace(inbox / name)


@pytest.fixture
def plain(tmp_path, pixels):
    """The bytes of a slide that opens even when its second half is still zeros."""
    path = tmp_path / "whole_ER.tif"
    tifffile.imwrite(path, pixels, tile=(64, 64), resolution=(2e4, 2e4), resolutionunit="centimeter")
    return path.read_bytes()


def write_keeping_time(path, content):
    with path.open("r+b" if path.exists() else "wb") as file:
        file.write(content)
    os.utime(path, (1e9, 1e9))


def half_of(content):
    return content[: len(content) // 2].ljust(len(content), b"\0")


def test_new_slides_regions_and_rows_are_taken_up_and_nothing_else(watch, inbox, drop, tmp_path, prelabel):
    (rois := tmp_path / "rois").mkdir()
    (table := tmp_path / "table.csv").write_text("slide,patient,marker\nb,P2,ki67\n")
    service = watch(inbox, out=inbox / "results", rois=rois, slides_table=table)
    assert service.idle().rows == {}
    drop("a_ER.png"), drop("b.png")
    service.wait("slide_done", 2)
    assert (service.idle().rows["b.png"]["patient"], service.rows["b.png"]["marker"]) == ("P2", "ki67")

    save_regions(rois / "a_ER.geojson", feature(HALF))
    assert service.wait("slide_done", 3)["slide"] == "a_ER.png"
    save_regions(rois / "a_ER.geojson", feature(shapely.box(0, 0, 200, 256)))
    service.wait("slide_done", 4)
    table.write_text("slide,patient,marker\nb,P3,ki67\nlater,P4,er\n")
    assert service.wait("slide_done", 5)["slide"] == "b.png"
    service.idle()
    assert len(service.events("slide_started")) == 5
    assert service.run["finished"]
    once = prelabel(inbox, "--rois", rois, "--slides-table", table)
    assert (service.out / "scores.csv").read_bytes() == (once.folder / "scores.csv").read_bytes()

    save_regions(rois / "a_ER.png.json", feature(HALF)), save_regions(rois / "a_ER.png.geojson", feature(HALF))
    assert "could be the regions of a_ER.png" in service.wait("slide_failed")["cause"]
    assert service.idle().run["stale"] == ["a_ER.png"]


def test_finished_slides_are_not_read_again_when_idle_for_a_new_slide_or_after_a_restart(
    watch, inbox, drop, monkeypatch
):
    old = drop("old_ER.png")
    first = watch(inbox)
    first.wait("slide_done")
    before = snapshot(first.idle().out)
    touched = []
    for module, name in ((result_folder, "_read_record"), (result_folder, "file_digest"), (batch, "content_mark")):
        real = getattr(module, name)
        monkeypatch.setattr(module, name, lambda path, real=real: touched.append(str(path)) or real(path))
    first.polls(5)
    assert (touched, snapshot(first.out)) == ([], before)
    drop("new_ER.png")
    first.wait("slide_done", 2)
    first.idle().stop()
    assert not [path for path in touched if "old_ER" in path]

    with (first.out / JOURNAL).open("a") as journal:
        journal.write('{"place": "cut sh')
    old.chmod(0o640)
    second = watch(inbox).idle()
    assert not second.events("slide_started")
    assert list(second.rows) == ["new_ER.png", "old_ER.png"]
    shutil.rmtree(second.out / "new_ER.png")
    assert second.wait("slide_done")["slide"] == "new_ER.png"


def test_a_slide_of_many_files_waits_for_its_last(watch, inbox, mixed, tmp_path):
    whole = write_mrxs(tmp_path / "case_ER.mrxs", mixed.pixels(), np.ones((2, 2), bool), 0.5, levels=2)
    service = watch(inbox, settle=1)
    shutil.copy2(whole, inbox)
    (inbox / "case_ER").mkdir()
    for file in sorted(whole.with_suffix("").iterdir()):
        time.sleep(0.3)
        shutil.copy2(file, inbox / "case_ER")
    assert not service.events("slide_started")
    assert service.wait("slide_done")["nuclei"] > 100
    assert not service.events("slide_failed")


def test_a_dicom_series_whose_copy_stalled_ends_as_one_result_of_its_finest_level(watch, inbox, mixed, tmp_path):
    whole = write_dicom(tmp_path / "series", mixed.pixels(), 0.25)
    service = watch(inbox, marker="none")
    shutil.copy2(whole / "level4.dcm", inbox)
    key = service.wait("slide_done")["slide"]
    shutil.copy2(whole / "level1.dcm", inbox)
    service.wait("slide_done", 2)
    assert list(service.idle().rows) == [key]
    assert json.loads((service.out / key / "slide.json").read_bytes())["mpp"] == pytest.approx([0.25, 0.25])

    for file in write_dicom(tmp_path / "other", mixed.pixels()[:256, :256], 0.5).iterdir():
        file.rename(inbox / f"other-{file.name}")
    service.wait("slide_done", 3)
    assert [line["slide"] for line in service.idle().events("slide_started")][2:] == ["other-level1.dcm"]


def test_a_preallocated_copy_that_keeps_its_time_gets_patience_and_then_a_new_result(
    watch, inbox, plain, prelabel, tmp_path
):
    service, started = watch(inbox, marker="none"), time.monotonic()
    write_keeping_time(inbox / "a.tif", half_of(plain))
    early = service.wait("slide_done")["nuclei"]
    assert time.monotonic() - started > 10 * SETTLE
    write_keeping_time(inbox / "a.tif", plain)
    expected = int(prelabel(tmp_path / "whole_ER.tif", "--marker", "none").row()["cells"])
    assert early != service.wait("slide_done", 2)["nuclei"] == expected
    assert service.idle().rows["a.tif"]["flags"].count("stale") == 0


def test_a_slide_that_changes_while_it_is_read_gets_no_result_from_that_reading(watch, inbox, plain, monkeypatch):
    rows, results_seen = Analysis.rows, []

    def rows_after_more_is_copied(self):
        results_seen.append((service.out / "a.tif").exists())
        if len(results_seen) == 1:
            write_keeping_time(inbox / "a.tif", plain)
        return rows(self)

    monkeypatch.setattr(Analysis, "rows", rows_after_more_is_copied)
    service = watch(inbox, marker="none", settle=0.01)
    write_keeping_time(inbox / "a.tif", half_of(plain))
    service.wait("slide_done")
    assert (results_seen, len(service.events("slide_changed")), service.events("slide_failed")) == ([False] * 2, 1, [])


@pytest.mark.parametrize("change", ["none", "filled in", "filled in between the samples"])
def test_a_stopped_slide_carries_on_only_from_tiles_of_the_same_files(change, watch, inbox, plain, monkeypatch):
    # As for a large slide with a gap in the middle and a given white, nothing in the tiles' own fingerprint changes.
    monkeypatch.setattr(batch, "content_mark", lambda _: "the same ends")
    monkeypatch.setattr(pipeline, "_FEWEST_JOURNALLED", 2)
    if change == "filled in between the samples":
        monkeypatch.setattr(worker, "content_digest", lambda _: "the same samples")
    analysed, analyse, rows = [], TileWork.analyse, Analysis.rows
    monkeypatch.setattr(TileWork, "analyse", lambda *given: analysed.append(given[1]) or analyse(*given))

    def stop(_):
        raise Stopped

    monkeypatch.setattr(Analysis, "rows", stop)
    write_keeping_time(inbox / "a.tif", plain if change == "none" else half_of(plain))
    (profile := inbox.parent / "lab.toml").write_text("white = [240, 240, 240]")
    options = {"marker": "none", "profile": profile, "tile_size": 128, "settle": 0.01}
    first = watch(inbox, **options)
    until(first.has_ended)
    assert len(analysed) == 4
    monkeypatch.setattr(Analysis, "rows", rows)
    if change != "none":
        write_keeping_time(inbox / "a.tif", plain)
    watch(inbox, **options).wait("slide_done")
    assert len(analysed) == (4 if change == "none" else 8)


def test_a_failing_slide_is_set_aside_untouched_until_it_changes(watch, inbox, drop):
    (bad := inbox / "bad_ER.png").write_bytes(b"not a picture")
    service = watch(inbox)
    assert "not a slide" in service.wait("slide_failed")["cause"]
    drop("good_ER.png")
    service.wait("slide_done")
    [failure] = service.idle().run["failures"]
    assert (failure["source"], bad.read_bytes()) == (str(bad), b"not a picture")
    assert "bad_ER.png" in (service.out / "report.html").read_text(encoding="utf-8")
    metrics = service.metrics
    assert [metrics[name] for name in ("slides_total failed", "slides_total done", "slides_set_aside")] == [1, 1, 1]
    assert metrics["nuclei_total"] == int(service.rows["good_ER.png"]["cells"])
    assert "_ER" not in service.get("/metrics").text
    drop("bad_ER.png")
    service.wait("slide_done", 2)
    assert service.idle().run["failures"] == []


def test_passing_errors_are_tried_again_and_unforeseen_ones_stop_only_their_slide(watch, inbox, drop, monkeypatch):
    errors, opened = (
        {"a.png": [OSError(errno.EIO, "I/O error")] * 2, "b.png": [KeyError("odd"), ConnectionError("gone")]},
        slide_job.open_slide,
    )

    def open_slide(path):
        if errors[path.name]:
            raise errors[path.name].pop()
        return opened(path)

    monkeypatch.setattr(slide_job, "open_slide", open_slide)
    drop("a.png"), drop("b.png")
    service = watch(inbox)
    assert service.wait("slide_done")["slide"] == "a.png"
    delays = [line["retry_seconds"] for line in service.events("slide_failed") if line["slide"] == "a.png"]
    assert delays == [2 * POLL, 4 * POLL]
    assert [failure["cause"] for failure in service.idle().run["failures"]] == ["KeyError: 'odd'"]
    assert [line["cause"] for line in service.events("outage")] == ["gone"]


@pytest.mark.parametrize("share", ["inbox", "out"])
def test_a_vanished_share_is_waited_for(share, watch, inbox, drop, tmp_path):
    drop("a.png")
    service = watch(inbox)
    service.wait("slide_done")
    service.idle()
    (tmp_path / share).rename(tmp_path / "away")
    assert service.wait("outage", 3)["retry_seconds"] == 4 * POLL
    assert (service.get("/healthz").status_code, service.get("/readyz").status_code) == (200, 503)
    assert not (tmp_path / share).exists()
    (tmp_path / "away").rename(tmp_path / share)
    service.wait("recovered")
    drop("b.png")
    assert service.wait("slide_started", 2)["slide"] == "b.png"
    assert list(service.idle().rows) == ["a.png", "b.png"]
    assert service.get("/readyz").json() == {"status": "ok"}


def test_an_unmounted_share_of_regions_is_not_taken_for_deleted_regions(watch, inbox, drop, tmp_path):
    if not os.access("/dev/shm", os.W_OK) or Path("/dev/shm").stat().st_dev == tmp_path.stat().st_dev:
        pytest.skip("needs a second file system")
    save_regions(tmp_path / "share" / "a.geojson", feature(HALF))
    (rois := tmp_path / "rois").symlink_to(tmp_path / "share")
    drop("a.png")
    service = watch(inbox, rois=rois)
    service.wait("slide_done")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as mount_point:
        (tmp_path / "link").symlink_to(mount_point)
        (tmp_path / "link").replace(rois)
        assert "no longer mounted" in service.wait("outage", 3)["cause"]
    assert len(service.events("slide_started")) == 1


def test_the_output_is_shared_with_people_and_other_runs_but_not_with_another_watch(
    watch, inbox, drop, command, field, tmp_path
):
    drop("a_ER.png")
    service = watch(inbox)
    service.wait("slide_done")
    before = service.idle().rows["a_ER.png"]
    assert "another histolink run" in command("prelabel", inbox, "-o", service.out, *QUICKLY, status=2).err

    (tmp_path / "lab.toml").write_text("[er]\nweak = 0.5\nmoderate = 0.6\nstrong = 0.7\n")
    histolink.rescore(service.out, tmp_path / "lab.toml")
    (tmp_path / "broken.png").write_bytes(b"")
    histolink.prelabel([field, tmp_path / "broken.png"], service.out)
    with ResultFolder(service.out):
        drop("b_ER.png")
        service.wait("output_busy")
        assert len(service.events("slide_started")) == 1
    service.wait("slide_done", 2)
    assert list(service.idle().rows) == ["a_ER.png", "b_ER.png", "field.png"]
    assert int(service.rows["a_ER.png"]["negative"]) > int(before["negative"])
    assert [failure["slide"] for failure in service.run["failures"]] == ["broken.png"]

    (service.out / "scores.csv").write_text("mine")
    drop("c_ER.png")
    assert "scores.csv was not written by histolink" in service.wait("outage")["cause"]
    assert (service.out / "scores.csv").read_text() == "mine"
    (service.out / "scores.csv").rename(service.out / "mine.csv")
    service.wait("recovered")
    assert len(service.idle().rows) == 4


def test_summaries_grow_during_a_backlog_and_a_stop_interrupts_the_slide(watch, inbox, drop, monkeypatch):
    rows, seen = Analysis.rows, []

    def slow_rows(self):
        seen.append(len(service.rows))
        time.sleep(0.2)
        if seen[-1]:
            stop.set()
        return rows(self)

    monkeypatch.setattr(Analysis, "rows", slow_rows)
    stop = threading.Event()
    service = watch(inbox, stop=stop)
    try:
        for number in range(20):
            drop(f"{number}.png")
        service.wait("stopped")
    finally:
        stop.set()
    assert len(service.rows) == len(seen) - 1 < 19
    assert (service.run["finished"], service.run["failures"]) == (True, [])


def test_a_taken_port_is_avoided_unless_it_was_asked_for_and_a_hang_shows(watch, inbox, tmp_path, command, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        monkeypatch.setattr(monitor, "PORT", port := taken.getsockname()[1])
        service = watch(inbox, metrics_port=None)
        refused = command("prelabel", inbox, "-o", tmp_path / "other", "--watch", "--metrics-port", port, status=2)
    assert f"port {port}" in refused.err
    assert service.events("port_taken")
    assert service.wait("started")["address"].startswith("http://127.0.0.1:")
    assert [service.get(path).status_code for path in ("/healthz", "/other")] == [200, 404]
    monkeypatch.setattr(monitor, "STUCK_AFTER", -1)
    assert service.get("/healthz").status_code == 503


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("prelabel . -o out --poll 3", "--poll is for --watch"),
        ("prelabel . -o out --watch --poll 0", "--poll must be"),
        ("prelabel . -o out --watch --settle nan", "--settle must be"),
        ("prelabel absent -o out --watch", "does not exist"),
        ("prelabel field.png -o out --watch", "takes folders"),
        ("qupath sync . --watch", "not a QuPath project"),
        ("qupath sync . --watch --dry-run", "cannot go with --watch"),
        ("cytomine sync --project 1 --watch --forget-deletions", "cannot go with --watch"),
    ],
)
def test_bad_usage_is_refused_at_once(arguments, complaint, command, field, monkeypatch):
    monkeypatch.chdir(field.parent)
    assert complaint in command(*arguments.split(), status=2).err
    assert list(field.parent.iterdir()) == [field]


@linux_only
def test_the_command_survives_a_full_disk_and_ends_on_sigterm(process, inbox, drop):
    import resource

    service = process("prelabel", inbox, "--settle", SETTLE)
    drop("a_ER.png")
    service.wait("slide_done")
    service.idle()
    # Past this size every write fails, as it would with no room.
    limits = resource.prlimit(service.process.pid, resource.RLIMIT_FSIZE, (600, resource.RLIM_INFINITY))
    drop("b_ER.png")
    service.wait("outage", 2)
    assert list(service.rows) == ["a_ER.png"]
    resource.prlimit(service.process.pid, resource.RLIMIT_FSIZE, limits)
    service.wait("slide_done", 2)
    assert (list(service.idle().rows), service.run["failures"]) == (["a_ER.png", "b_ER.png"], [])
    assert service.terminate() == (0, "")
    assert service.log[-1] | {"time": ""} == {"time": "", "level": "info", "event": "stopped", "message": "Stopped."}


DIES_ON_OPENING = """
import os, signal, sys
from histolink import cli, slide_job
from histolink.service import dicom, folder
slide_job.open_slide = dicom.dicom_series = lambda path: os.kill(os.getpid(), signal.SIGKILL)
[slide] = os.scandir(sys.argv[2])
for _ in range(6 if slide.name.endswith(".dcm") else 3):
    if not os.fork():
        cli.main()
    assert os.wait()[1] == signal.SIGKILL
    os.chmod(slide, 0o644)
"""


@linux_only
def test_a_slide_that_kills_the_process_is_set_aside(process, watch, inbox, drop):
    drop("a.png")
    assert process("prelabel", inbox, "--settle", SETTLE, program=("-c", DIES_ON_OPENING)).process.wait(60) == 0
    drop("b.png")
    service = watch(inbox)
    service.wait("slide_done")
    assert [line["slide"] for line in service.idle().events("slide_started")] == ["b.png"]
    assert "killed or crashed 3 times" in service.run["failures"][0]["cause"]
    histolink.prelabel(inbox / "a.png", service.out)
    service.wait("slide_unchanged")
    assert (list(service.idle().rows), service.run["failures"]) == (["a.png", "b.png"], [])


@linux_only
def test_so_is_a_dicom_file_that_kills_it_while_slides_are_listed(process, watch, inbox):
    (inbox / "a.dcm").write_bytes(b"DICM")
    assert process("prelabel", inbox, "--settle", 0, program=("-c", DIES_ON_OPENING)).process.wait(60) == 0
    service = watch(inbox).idle()
    assert not service.events("slide_started")
    assert "killed or crashed 3 times" in service.run["failures"][0]["cause"]


def outlines(person):
    return Counter((item.roi.shape.wkt, item.class_name) for item in person.detections.values())


def test_qupath_saves_are_followed_and_one_over_our_nuclei_loses_nothing(watch, pixels, tmp_path):
    write_pyramid(slide := tmp_path / "case.tif", pixels, 0.5)
    person = make_project(tmp_path / "project", builder(slide, (256, 256)))
    person.draw("left", HALF)
    open_in_qupath = person.path.read_bytes()
    service = watch(person.project, histolink.qupath_watch)
    service.wait("slide_done")
    service.idle()
    ours, synced = outlines(person), snapshot(person.project)
    service.polls(5)
    assert len(ours) > 10
    assert snapshot(person.project) == synced

    elsewhere = make_project(tmp_path / "memory", builder(slide, (256, 256)))
    elsewhere.path.write_bytes(open_in_qupath)
    elsewhere.draw("right", shapely.box(140, 0, 256, 256))
    elsewhere.path.replace(person.path)
    service.wait("slide_done", 2)
    assert "corrected" not in service.idle().rows["case.tif"]["flags"]
    assert outlines(person) > ours
    assert person.children("right")

    file = person.project / "project.qpproj"
    [image] = json.loads(file.read_bytes())["images"]
    (second := Pathologist(person.project, 2)).path.parent.mkdir()
    second.path.write_bytes(open_in_qupath)
    write_project(file, file, [image | {"entryID": 2}])
    service.wait("slide_done", 3)
    assert outlines(second) == ours
    assert service.idle().run["stale"] == ["case.tif"]


def test_qupath_nuclei_from_an_incomplete_slide_are_replaced(watch, qupath, mixed, tmp_path):
    slide = tmp_path / "case.tif"
    tifffile.imwrite(slide, mixed.pixels()[:, :448], tile=(64, 64))
    whole = slide.read_bytes()
    people = [make_project(tmp_path / name, builder(slide, (448, 512))) for name in ("watched", "once")]
    for person in people:
        person.draw("all", shapely.box(0, 150, 448, 350))
    assert qupath("sync", people[1].project, "--marker", "none").status == 0
    # The hole is in the middle, so the slide's name, size and both ends are already final.
    write_keeping_time(slide, whole[:270_000] + b"\xf0" * 150_000 + whole[420_000:])
    service = watch(people[0].project, histolink.qupath_watch, marker="none")
    service.wait("slide_done")
    assert outlines(people[0]) != outlines(people[1])
    write_keeping_time(slide, whole)
    service.wait("slide_done", 2)
    assert outlines(people[0]) == outlines(people[1])


def test_cytomine_changes_are_followed_through_outages(watch, site, scan, monkeypatch):
    monkeypatch.setattr(changes, "_SWEEP_SHARE", 1)
    site.fault = lambda *_: "fail"
    service = watch(site.project["id"], histolink.cytomine_watch)
    service.wait("outage")
    site.fault = lambda *_: None
    service.wait("slide_done")
    service.idle()
    first = state(site)
    site.log.clear()
    service.polls(5)
    assert len(first) > 20
    assert not site.writes
    assert not [path for _, path, _ in site.log if "png" in path or "attachedfile" in path]

    # The server goes down in the middle of the work.
    site.fault = lambda _, path: "fail" if any("window" in own for _, own, _ in site.log[:]) else None
    site.draw(site.image, SECOND)
    service.wait("outage", len(service.events("outage")) + 1)
    site.fault = lambda *_: None
    service.wait("slide_done", 2)
    service.idle()
    assert state(site) > first
    assert set(state(site).values()) == {1}

    del site.annotations[nuclei(site)[0]["id"]]
    until(lambda: "corrected" in service.rows["case_ER.svs"]["flags"])
    image = site.add_image("new_PR.svs", scan[:300, :300], 0.25)
    service.wait("slide_skipped")
    site.draw(image, shapely.box(20, 20, 280, 280), user=site.bot)
    assert service.wait("slide_done", 3)["slide"] == "new_PR.svs"
    assert not service.idle().events("slide_failed")
    service.stop()
    assert not watch(site.project["id"], histolink.cytomine_watch).idle().events("slide_started")


def test_wrong_cytomine_keys_end_the_watch_at_once(site, cytomine):
    result = cytomine("sync", "--private-key", "wrong-key", *QUICKLY, status=2)
    assert "does not accept the keys" in result.err
    assert "wrong-key" not in result.out + result.err


@linux_only
def test_sigterm_is_heeded_while_the_server_hangs_and_no_key_is_written(process, site):
    site.delay, site.fault = 30, lambda _, path: "slow" if "png" in path else None
    hurried = "from histolink import cli; cli.watch._GRACE_SECONDS = 0.5; raise SystemExit(cli.main())"
    service = process("cytomine", "sync", "--project", site.project["id"], program=("-c", hurried))
    until(lambda: any("png" in path for _, path, _ in site.log[:]))
    written = service.get("/metrics").content
    assert service.terminate() == (0, "")
    assert (service.log[-1]["event"], service.log[-1]["level"]) == ("stopped", "warning")
    written += json.dumps(service.log).encode() + b"".join(snapshot(service.out).values())
    assert b"key-of-bot" not in written
