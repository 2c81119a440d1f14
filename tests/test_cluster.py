"""`--scheduler`, with a real scheduler and worker processes on loopback."""

import gc
import os
import pickle
import shutil
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import psutil
import pytest
import shapely
from distributed import Client, Future, LocalCluster

import histolink
from cytomine_support import nuclei
from histolink.cluster import connection
from histolink.errors import InputError
from histolink.segment.builtin import SHIPPED
from histolink.slides.synthetic import write_pyramid
from pathologist import builder, make_project
from support import feature, outcome, save_field, save_regions, tissue, until

OPTIONS = {"marker": "er", "tile_size": 128}


@pytest.fixture(scope="module", autouse=True)
def own_environment():
    """Starting Dask's workers limits every later child process to one thread."""
    with mock.patch.dict(os.environ):
        yield


@pytest.fixture(scope="module")
def client():
    options = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(**options) as cluster, Client(cluster, set_as_default=False) as client:
        yield client


@pytest.fixture
def address(client):
    client.wait_for_workers(2)
    return client.scheduler.address


@pytest.fixture(scope="module")
def slides(tmp_path_factory):
    folder = tmp_path_factory.mktemp("slides")
    pixels = tissue(np.ones((2048, 2048), bool)).pixels()
    write_pyramid(folder / "large.tif", pixels, 0.5)
    with (folder / "large.tif").open("ab") as file:
        file.write(bytes(4 << 20))
    for seed in range(16):
        save_field(folder / f"small{seed}.png", pixels[100 * seed : 100 * seed + 200, :200])
    (folder / "torn.png").write_bytes(b"\x89PNG")
    return folder


@pytest.fixture(scope="module")
def local(slides, tmp_path_factory):
    return outcome(histolink.prelabel(slides, tmp_path_factory.mktemp("local"), **OPTIONS).output)


def tasks_done(client):
    return client.run(lambda dask_worker: dask_worker.state.executed_count)


def test_a_large_slide_is_split_among_the_workers(client, address, slides, local, tmp_path, command):
    before = tasks_done(client)
    command(
        "prelabel", slides / "large.tif", "-o", tmp_path, "--marker", "er", "--tile-size", 128, "--scheduler", address
    )
    assert outcome(tmp_path) == {"large.tif": local["large.tif"]}
    assert all(count > before[worker] + 2 for worker, count in tasks_done(client).items())


def test_a_batch_goes_by_whole_slides_and_a_bad_one_fails_alone(client, address, slides, local, tmp_path):
    before = sum(tasks_done(client).values())
    run = histolink.prelabel(slides, tmp_path, scheduler=address, **OPTIONS)
    assert [failure.slide for failure in run.failures] == ["torn.png"]
    assert outcome(tmp_path) == local
    assert sum(tasks_done(client).values()) - before == 18


@pytest.mark.parametrize("given", ["large.tif", ""])
def test_a_killed_worker_changes_nothing(client, address, slides, local, tmp_path, given):
    journal, workers = tmp_path / ".histolink-cache" / "large.tif.tiles", client.run(os.getpid)
    with ThreadPoolExecutor(1) as pool:
        run = pool.submit(histolink.prelabel, slides / given, tmp_path, scheduler=address, **OPTIONS)
        while not (run.done() or (journal.exists() and journal.stat().st_size > 200_000)):
            time.sleep(0.002)
        assert not run.done()
        for process in workers.values():
            os.kill(process, signal.SIGKILL)
        assert "large.tif" in run.result().done
    assert outcome(tmp_path) == {key: own for key, own in local.items() if key == (given or key)}


def test_results_that_are_slow_to_arrive_do_arrive(address):
    def slow_to_send(number):
        class Slow:
            def __reduce__(self):
                time.sleep(0.4)
                return int, (number,)

        return Slow()

    cluster = connection.Cluster(address, None)
    # More at once than the client transfers, so that some have to queue.
    with cluster._client, ThreadPoolExecutor(16) as pool:
        runs = []
        for number in range(16):
            runs.append(pool.submit(cluster.run, slow_to_send, number))
            time.sleep(0.05)
        assert [run.result() for run in runs] == list(range(16))


def test_a_qupath_sync_gives_the_local_nuclei(address, slides, tmp_path):
    people = [make_project(tmp_path / name, builder(slides / "large.tif", (2048, 2048))) for name in "ab"]
    for person, scheduler in zip(people, (address, None), strict=True):
        person.draw("part", shapely.Point(900, 700).buffer(300))
        assert not histolink.qupath_sync(person.project, scheduler=scheduler, **OPTIONS).failures
    assert len(people[0].centres) > 200 and np.array_equal(people[0].centres, people[1].centres)


def test_no_key_or_host_of_cytomine_reaches_the_cluster(client, address, site, tmp_path, monkeypatch):
    sent, submit = [], Client.submit

    def recording(self, function, *arguments, key):
        sent.append(pickle.dumps([key, *(own for own in arguments if not isinstance(own, Future))]))
        return submit(self, function, *arguments, key=key)

    monkeypatch.setattr(Client, "submit", recording)
    histolink.cytomine_sync(site.project["id"], tmp_path / "spread", scheduler=address, **OPTIONS)
    monkeypatch.setattr(Client, "submit", submit)
    assert len(sent) > 3 and len(nuclei(site)) > 50
    seen = b"".join(sent) + repr([client.get_scheduler_logs(), client.get_worker_logs()]).encode()
    assert not any(own.encode() in seen for own in (site.bot["publicKey"], site.bot["privateKey"], site.host))
    [row] = histolink.cytomine_sync(site.project["id"], tmp_path / "local", **OPTIONS).scores[-1:]
    assert row["cells"] == len(nuclei(site))


def test_workers_with_other_weights_are_refused(address, slides, tmp_path, monkeypatch):
    model, submit = shutil.copytree(SHIPPED, tmp_path / "model"), connection.Cluster._submit

    def after_a_change(*given):
        settings = model / "model.json"
        settings.write_text(settings.read_text().replace('"threshold": 0.55', '"threshold": 0.3'))
        return submit(*given)

    monkeypatch.setattr(connection.Cluster, "_submit", after_a_change)
    [failure] = histolink.prelabel(slides / "small0.png", tmp_path / "out", model=model, scheduler=address).failures
    assert "other weights" in str(failure.error)


def test_a_run_leaves_no_connection_behind(client, address, slides, tmp_path):
    def connected():
        return set(client.run_on_scheduler(lambda dask_scheduler: list(dask_scheduler.clients)))

    before = connected()
    assert histolink.prelabel([slides / "small0.png", slides / "torn.png"], tmp_path, scheduler=address).done
    gc.collect()
    assert until(lambda: connected() <= before)


def test_workers_close_the_slides_that_they_have_done(client, address, slides, tmp_path):
    copies = [shutil.copy(slides / "large.tif", tmp_path / f"{number}.tif") for number in range(5)]
    corner = save_regions(tmp_path / "corner.geojson", feature(shapely.box(0, 0, 200, 200)))
    assert len(histolink.prelabel(copies, tmp_path / "out", rois=corner, scheduler=address, **OPTIONS).done) == 5
    for process in client.run(os.getpid).values():
        assert sum(own.path.endswith(".tif") for own in psutil.Process(process).open_files()) <= 2


def test_a_scheduler_without_workers_is_named_and_waited_for(slides, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(connection, "_PATIENT_SECONDS", 0)
    options = {"n_workers": 0, "processes": False, "host": "127.0.0.1", "protocol": "tcp", "dashboard_address": None}
    with ThreadPoolExecutor(1) as pool, LocalCluster(**options) as cluster:
        run = pool.submit(histolink.prelabel, slides / "small0.png", tmp_path, scheduler=cluster.scheduler_address)
        until(lambda: "has no workers" in caplog.text)
        cluster.scale(1)
        assert run.result(60).done
    assert caplog.text.count("has no workers") == 1


def test_an_absent_scheduler_is_named_before_any_work(slides, tmp_path, monkeypatch):
    monkeypatch.setattr(connection, "_CONNECT_SECONDS", 1)
    with socket.socket() as silent, pytest.raises(InputError, match="no Dask scheduler answers"):
        silent.bind(("127.0.0.1", 0))
        histolink.prelabel(slides, tmp_path / "out", scheduler=f"tcp://127.0.0.1:{silent.getsockname()[1]}")
    assert not (tmp_path / "out").exists()


def test_a_scheduler_that_goes_away_stops_the_run_and_keeps_its_tiles(slides, local, tmp_path):
    journal = tmp_path / ".histolink-cache" / "large.tif.tiles"
    with ThreadPoolExecutor(1) as pool:
        with LocalCluster(n_workers=1, threads_per_worker=1, host="127.0.0.1", dashboard_address=None) as cluster:
            run = pool.submit(
                histolink.prelabel, slides / "large.tif", tmp_path, scheduler=cluster.scheduler_address, **OPTIONS
            )
            while not (run.done() or (journal.exists() and journal.stat().st_size > 50_000)):
                time.sleep(0.002)
        with pytest.raises(ConnectionError, match="scheduler"):
            run.result(60)
    assert (
        outcome(histolink.prelabel(slides / "large.tif", tmp_path, **OPTIONS).output)["large.tif"] == local["large.tif"]
    )
