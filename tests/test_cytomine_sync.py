"""What a sync pushes, that it arrives exactly once, and that people's work is never undone."""

import copy
import io
import random
import subprocess
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import shapely
from pyarrow import parquet
from shapely.affinity import translate

import histolink
from cytomine_support import ROI, SECOND, assert_on_the_nuclei, counts, every_generation, nuclei, state
from fake_cytomine import LEGACY, Cytomine, serve
from fake_cytomine.api import Refusal
from histolink.cells import Cells
from histolink.dataset import read_dataset
from histolink.kinds import OUTLINES
from histolink.pipeline import Analysis
from histolink.platforms.cytomine import push, sync, transport
from histolink.platforms.cytomine.frame import acceptable, well_known_text
from histolink.segment.stars import DIRECTIONS
from support import disc, tissue

OTHER_MODEL = ("--mpp", 0.23)


def files(site):
    return {
        item["filename"].split("-", 3)[-1]: site.contents[item["id"]]
        for item in site.files.values()
        if "result" in item["filename"]
    }


def graded(site, name):
    return [
        item
        for item in nuclei(site)
        if item["given"][0][0] == site.term(name) and ROI.buffer(-40).contains(site.shape(item))
    ]


@every_generation
def test_nuclei_scores_and_files_arrive(site, cytomine, local):
    result = cytomine("sync")
    assert_on_the_nuclei([site.shape(item) for item in nuclei(site)], local)
    assert Counter(name for _, name in state(site)) == counts(result.row())
    for owner in (site.roi, site.image):
        scores = site.properties_of(owner)
        assert [scores[f"histolink.{name}"] for name in ("allred", "h_score", "marker")] == [
            result.row()["allred"],
            result.row()["h_score"],
            "er",
        ]
    assert files(site)["scores.csv"] == (result.folder / "scores.csv").read_bytes()
    assert b"histolink report" in files(site)["report.html"]
    assert (len(site.files), len(site.terms)) == (3, 25 + 4)


@every_generation
def test_an_unchanged_rerun_writes_and_infers_nothing(site, cytomine, monkeypatch):
    site.draw(site.image, SECOND, "Stroma")
    first = cytomine("sync")
    rows, writes = first.rows, site.writes
    monkeypatch.delattr(Analysis, "nuclei")
    for out in (first.folder, first.folder, None):
        assert (cytomine("sync", out=out).rows, site.writes) == (rows, writes)


def test_a_dry_run_only_reads(site, cytomine):
    result = cytomine("sync", "--dry-run")
    assert (site.writes, result.folder.exists(), "to analyse" in result.out) == ([], False, True)


def test_regions_come_and_go_with_their_nuclei_and_scores(site, cytomine):
    cytomine("sync")
    first = {item["id"] for item in nuclei(site)}
    second = site.draw(site.image, SECOND)
    cytomine("sync")
    assert first < {item["id"] for item in nuclei(site)}
    del site.annotations[site.roi["id"]]
    assert (
        int(cytomine("sync").row()["cells"]) == len(nuclei(site)) == int(site.properties_of(second)["histolink.cells"])
    )
    second["given"].append((site.term("Ignore"), site.ben["id"]))
    cytomine("sync")
    assert (nuclei(site), site.properties_of(second)) == ([], {})


@pytest.mark.parametrize("option", [("--roi-term", "invasive"), ("--roi-user", "ben"), ("--reviewed-only",)])
def test_regions_are_chosen_and_the_others_left_alone(option, site, cytomine):
    second = site.draw(site.image, SECOND, "Invasive", user=site.ben)
    site.review(second, "Invasive")
    assert [row["region"] for row in cytomine("sync", *option).rows] == [f"Invasive {second['id']}", "all"]
    assert all(SECOND.intersects(site.shape(item)) for item in nuclei(site))
    cytomine("sync")
    before = state(site), site.properties_of(site.roi)
    assert "regions_left_out" in cytomine("sync", *option).row()["flags"]
    assert (state(site), site.properties_of(site.roi)) == before


@pytest.mark.parametrize("option", ["--roi-term", "--roi-user", "--image"])
def test_an_unknown_name_is_bad_input(option, cytomine):
    assert "it has: " in cytomine("sync", option, "typo", status=2).err


def test_a_control_that_someone_else_drew_is_still_cut_out(site, cytomine):
    control = shapely.box(700, 100, 1000, 300)
    site.draw(site.image, control, "Control", user=site.ben)
    cytomine("sync", "--roi-user", "ann")
    assert not any(control.contains(site.shape(item).centroid) for item in nuclei(site))


@every_generation
def test_whole_tissue_skips_the_glass_and_gives_no_clinical_score(site, cytomine):
    drawn = tissue(disc((2600, 3400), 2500, 700, 330))
    image = site.add_image("big_PR.svs", drawn.pixels(), 0.5)
    assert "skipped" in cytomine("sync", "--image", "big_PR.svs").out
    row = cytomine("sync", "--image", image["id"], "--whole-tissue").row()
    assert (len(nuclei(site)), row["allred"]) == (int(row["cells"]), "")
    assert len(nuclei(site)) == pytest.approx(len(drawn.centres), rel=0.02)
    windows = [path.removesuffix(".png").split("-")[-2:] for _, path, _ in site.log if "window" in path]
    assert sum(int(width) * int(height) for width, height in windows) < 0.3 * 2600 * 3400
    writes = site.writes
    cytomine("sync", "--image", image["id"], "--whole-tissue")
    cytomine("sync", "--image", image["id"])
    assert site.writes == writes


@pytest.mark.parametrize("as_one_account", [False, True])
def test_peoples_work_stays_and_counts_under_any_model(as_one_account, site, cytomine):
    expected = counts(cytomine("sync").row())
    reader = site.bot if as_one_account else site.ben
    regraded, outvoted, split, reviewed, reshaped, deleted, discussed, covered = graded(site, "Negative")[:8]
    regraded["given"] = [(site.term("Strong"), reader["id"])]
    outvoted["given"] += [
        (site.term(name), user["id"]) for name, user in (("Weak", site.ann), ("Weak", site.ben), ("Strong", site.cat))
    ]
    split["given"] += [(site.term("Weak"), site.ann["id"]), (site.term("Strong"), site.ben["id"])]
    reviewed["given"] += [(site.term("Weak"), site.ben["id"])]
    site.review(reviewed, "Moderate")
    reshaped["location"] = translate(shapely.from_wkt(reshaped["location"]), 6).wkt
    discussed["nbComments"] = 1
    gone = site.shape(site.annotations.pop(deleted["id"])).centroid
    drawn = [
        site.draw(site.image, site.shape(covered).buffer(size), "Strong", user=user)
        for size, user in ((1, reader), (2, site.cat))
    ]
    kept = copy.deepcopy([site.roi, regraded, outvoted, split, reviewed, reshaped, discussed, *drawn])
    expected += Counter({"Strong": 2, "Weak": 1, "Moderate": 1})
    expected -= Counter({"Negative": 5})
    for options in ((), OTHER_MODEL, ()):
        row = cytomine("sync", *options).row()
        assert [site.annotations[item["id"]] for item in kept] == kept
        assert not any(site.shape(item).contains(gone) for item in nuclei(site))
        assert int(row["cells"]) == pytest.approx(expected.total(), abs=2)
        assert {"corrected", "readers_disagree"} <= set(row["flags"].split(";"))
    assert counts(row) == expected
    writes = site.writes
    cytomine("sync")
    assert site.writes == writes


@every_generation
def test_a_reviewed_region_keeps_its_nuclei_until_the_review_is_rejected(site, cytomine):
    def in_roi():
        return copy.deepcopy([item for item in nuclei(site) if ROI.contains(site.shape(item).centroid)])

    name = f"region {site.roi['id']}"
    site.draw(site.image, shapely.box(400, 300, 900, 700))
    cytomine("sync")
    del site.annotations[graded(site, "Negative")[0]["id"]]
    review = site.review(site.roi)
    expected, signed, before = cytomine("sync").row(name), in_roi(), state(site)
    assert "reviewed_kept" not in expected["flags"]
    result = cytomine("sync", *OTHER_MODEL)
    assert (in_roi(), counts(result.row(name)), state(site) != before) == (signed, counts(expected), True)
    assert "reviewed_kept" in site.properties_of(site.roi)["histolink.flags"]
    assert int(result.row()["cells"]) == len(nuclei(site)) == pytest.approx(before.total(), abs=2)
    writes = site.writes
    cytomine("sync", *OTHER_MODEL, "--forget-deletions")
    assert "take the reviewed mark off" in cytomine("sync", "--marker", "none", status=1).err
    assert site.writes == writes
    del site.reviews[review["id"]]
    assert "reviewed_kept" not in cytomine("sync", *OTHER_MODEL).row(name)["flags"]
    assert not {item["id"] for item in in_roi()} & {item["id"] for item in signed}


def reviewed_fields(cytomine):
    return {field.is_reviewed for field in read_dataset(cytomine("pull").folder)}


def test_a_review_from_before_the_nuclei_covers_none_until_it_is_made_again(site, cytomine):
    review = site.review(site.roi)
    assert "came before the nuclei" in cytomine("sync", "--reviewed-only").out
    before = state(site)
    assert "are replaced, because" in cytomine("sync", "--reviewed-only", *OTHER_MODEL).out
    assert (state(site) != before, reviewed_fields(cytomine)) == (True, {False})
    del site.reviews[review["id"]]
    site.review(site.roi)
    before = state(site)
    assert "are replaced" not in cytomine("sync", "--reviewed-only").out
    assert (state(site), reviewed_fields(cytomine)) == (before, {True})


@pytest.mark.parametrize("is_early", [True, False])
def test_an_interrupted_first_upload_to_a_reviewed_region_is_finished(is_early, site, cytomine, expected, monkeypatch):
    regions = [site.roi, site.draw(site.image, SECOND)]
    for region in regions * is_early:
        site.review(region)
    annotate = site._annotate

    def fill_up(*arguments):
        if len(nuclei(site)) >= 30:
            raise Refusal(400, "The layer is full")
        return annotate(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(site, "_annotate", fill_up)
        cytomine("sync", status=1)
    for region in regions * (not is_early):
        site.review(region)
    cytomine("sync")
    assert (state(site), site.properties_of(site.roi)) == expected
    assert reviewed_fields(cytomine) == ({False} if is_early else {False, True})


def test_a_review_made_during_the_analysis_holds(site, cytomine, monkeypatch):
    cytomine("sync")
    before, original = state(site), Analysis.nuclei
    monkeypatch.setattr(Analysis, "nuclei", lambda *arguments: site.review(site.roi) and original(*arguments))
    cytomine("sync", *OTHER_MODEL)
    assert state(site) == before


def test_pull_records_deletions_and_what_most_readers_call_an_artefact(site, cytomine):
    cytomine("sync")
    deleted, artefact, split = graded(site, "Negative")[:3]
    del site.annotations[deleted["id"]]
    artefact["given"].append((site.term("Artefact"), site.ann["id"]))
    split["given"] += [(site.term("Artefact"), site.ann["id"]), (site.term("Weak"), site.ben["id"])]
    folder = cytomine("pull").folder
    [field] = read_dataset(folder)
    found = np.loadtxt(folder / "deleted" / f"{field.name}.csv", delimiter=",", skiprows=1)
    expected = sorted(site.shape(item).centroid.coords[0] for item in (deleted, artefact))
    assert np.allclose(found[:, :2] + (620, 60), expected, atol=0.02)
    assert field.instances().max() == len(nuclei(site)) - 1


def test_a_correction_made_during_the_analysis_is_kept(site, cytomine, monkeypatch):
    cytomine("sync")
    item, original = nuclei(site)[0], Analysis.nuclei
    monkeypatch.setattr(
        Analysis,
        "nuclei",
        lambda *arguments: item["given"].append((site.term("Other 1"), site.ben["id"])) or original(*arguments),
    )
    cytomine("sync", *OTHER_MODEL)
    assert item["id"] in site.annotations


def test_a_property_that_a_person_changed_stays_theirs(site, cytomine):
    cytomine("sync")
    next(
        item
        for item in site.properties.values()
        if (item["domainIdent"], item["key"]) == (site.roi["id"], "histolink.allred")
    )["value"] = "3"
    cytomine("sync", "--marker", "ki67")
    assert (site.properties_of(site.roi)["histolink.allred"], site.properties_of(site.roi)["histolink.marker"]) == (
        "3",
        "ki67",
    )
    assert "histolink.allred" not in site.properties_of(site.image)


def test_a_nucleus_that_holds_a_note_is_never_replaced(site, cytomine):
    cells = int(cytomine("sync").row()["cells"])
    noted = [item["id"] for item in graded(site, "Negative")[:4]]
    site._new("meta.Property", site.properties, domainIdent=noted[0], key="note", value="mitosis")
    site._new("meta.AttachedFile", site.files, domainIdent=noted[1], filename="photo.png")
    site.descriptions[noted[2]], site.tags[noted[3]] = "Ask Ann", ["check"]
    for options in (OTHER_MODEL, ()):
        row = cytomine("sync", *options).row()
        assert set(noted) <= site.annotations.keys()
    writes = site.writes
    assert (int(row["cells"]), len(nuclei(site)), cytomine("sync").row(), site.writes) == (cells, cells, row, writes)


def test_renaming_or_deleting_a_grade_term_changes_no_score(site, cytomine):
    row, before = cytomine("sync").row(), state(site)
    strong, negative = site.terms[site.term("Strong")], site.term("Negative")
    strong["name"] = "Strong positive"
    assert cytomine("sync").row() == row
    strong["name"] = "Strong"
    del site.terms[negative]
    for item in nuclei(site):
        item["given"] = [vote for vote in item["given"] if vote[0] != negative]
    assert (cytomine("sync").row(), state(site)) == (row, before)


def test_reviewed_copies_count_without_their_drafts(site, cytomine):
    region = site.review(site.roi)
    expected = counts(cytomine("sync", "--reviewed-only").row())
    item = graded(site, "Negative")[0]
    site.review(item, "Strong")
    del site.annotations[item["id"]], site.annotations[site.roi["id"]]
    row = cytomine("sync", "--reviewed-only").row()
    assert counts(row) == expected + Counter(Strong=1) - Counter(Negative=1)
    assert site.properties_of(region)["histolink.cells"] == row["cells"]


@pytest.mark.parametrize("action", ["sync", "pull"])
def test_our_nuclei_are_not_taken_for_a_readers_when_the_ledger_is_deleted(action, site, cytomine):
    cytomine("sync")
    site.files.clear()
    writes = site.writes
    assert ("histolink-ledger-*" in cytomine(action, status=None).err, site.writes) == (True, writes)


def test_scores_alone_leave_the_nuclei_on_the_server(site, cytomine):
    cytomine("sync")
    before = copy.deepcopy(nuclei(site))
    row = cytomine("sync", *OTHER_MODEL, "--push", "scores").row()
    assert (nuclei(site), site.properties_of(site.roi)["histolink.area_mm2"]) == (before, row["area_mm2"])


def test_of_two_runs_at_once_only_one_pushes(site, cytomine, tmp_path):
    for name in ("Negative", "Weak", "Moderate", "Strong"):
        site.term(name)
    both, posts = threading.Barrier(2), []

    def line_up(method, path):
        if (method, path) == ("POST", "/api/attachedfile.json") and len(posts) < 2:
            posts.append(path)
            both.wait(20)

    site.fault = line_up
    with ThreadPoolExecutor() as pool:
        runs = list(pool.map(lambda name: histolink.cytomine_sync(site.project["id"], tmp_path / name), "ab"))
    [failure] = [failure for run in runs for failure in run.failures]
    assert "another histolink run" in str(failure.error)
    assert (len(nuclei(site)), len(site.files)) == (int(cytomine("sync").row()["cells"]), 3)


def test_a_hidden_layer_is_not_taken_for_deletions(site, cytomine):
    cytomine("sync")
    before, site.project["hideUsersLayers"] = site.writes, True
    result = cytomine("sync", "--public-key", site.ann["publicKey"], "--private-key", site.ann["privateKey"], status=1)
    assert ("hides the layer" in result.err, site.writes) == (True, before)
    assert "pull as a manager" in cytomine("pull", status=2).err


@pytest.fixture
def expected(generation, scan, tmp_path):
    """The nuclei and scores of both regions after a run in which nothing goes wrong."""
    with serve(Cytomine(generation)) as calm:
        image = calm.add_image("case_ER.svs", scan, 0.25)
        regions = [calm.draw(image, shape) for shape in (ROI, SECOND)]
        keys = {"public_key": calm.bot["publicKey"], "private_key": calm.bot["privateKey"]}
        histolink.cytomine_sync(calm.project["id"], tmp_path / "calm", host=calm.host, **keys)
        return state(calm), calm.properties_of(regions[0])


@every_generation
@pytest.mark.parametrize("seed", range(2))
def test_exactly_once_when_a_fifth_of_requests_go_wrong(seed, site, cytomine, expected, monkeypatch):
    site.draw(site.image, SECOND)
    monkeypatch.setattr(transport, "TIMEOUT", (2, 0.25))
    monkeypatch.setattr(push, "_BATCH", 7)
    monkeypatch.setattr(push, "_BATCH_ON_CURRENT", 7)
    rng, site.delay = random.Random(seed), 0.4
    site.fault = lambda *_: rng.choice(["fail", "drop", "lost", "slow", "late"]) if rng.random() < 0.2 else None
    cytomine("sync", status=None)
    while site.in_flight:
        time.sleep(0.05)
    site.fault = lambda *_: None
    cytomine("sync")
    assert (state(site), site.properties_of(site.roi)) == expected
    assert len(site.files) == 3
    writes = site.writes
    cytomine("sync")
    assert site.writes == writes


@pytest.mark.parametrize("is_replacing", [False, True])
def test_a_run_cut_off_at_any_write_is_finished_by_another_machine(is_replacing, site, cytomine, expected, monkeypatch):
    site.draw(site.image, SECOND)
    if is_replacing:
        cytomine("sync", *OTHER_MODEL)
    tables = ("annotations", "properties", "files", "contents", "terms")
    moments, start = [], len(site.writes)

    def remember(method, path):
        # Deletions are many and alike.
        if (
            method != "GET"
            and ("annotation/" not in path or len(site.writes) % 40 == 0)
            and ("property/" not in path or len(site.writes) % 20 == 0)
        ):
            with site._lock:
                moments.append({name: copy.deepcopy(getattr(site, name)) for name in tables})

    site.fault = remember
    cytomine("sync")
    site.fault = lambda *_: None
    assert len(site.writes) - start >= len(moments) >= 10
    for moment in moments:
        vars(site).update(moment)
        cytomine("sync")
        assert (state(site), site.properties_of(site.roi), len(site.files)) == (*expected, 3)


def test_a_process_killed_mid_upload_loses_neither_nuclei_nor_earlier_deletions(site, cytomine, expected, tmp_path):
    cytomine("sync")
    before = state(site)
    del site.annotations[nuclei(site)[5]["id"]]
    deleted = before - state(site)
    site.draw(site.image, SECOND)
    script = (
        "import sys, histolink.platforms.cytomine.push\n"
        "histolink.platforms.cytomine.push._BATCH_ON_CURRENT = 3\n"
        "histolink.cytomine_sync(*sys.argv[1:])"
    )
    process, posts = subprocess.Popen([sys.executable, "-c", script, str(site.project["id"]), tmp_path / "killed"]), []

    def kill_at_the_fifth(method, path):
        if (method, path) == ("POST", "/api/annotation.json"):
            posts.append(path)
            if len(posts) >= 5:
                process.kill()
                return "drop"
        return None

    site.fault = kill_at_the_fifth
    assert process.wait() != 0
    while site.in_flight:
        time.sleep(0.05)
    site.fault = lambda *_: None
    assert before.total() < state(site).total() < expected[0].total() - 1
    cytomine("sync")
    assert state(site) == expected[0] - deleted


@every_generation
def test_a_refusal_behind_http_200_is_a_failure_with_its_reason(site, cytomine, monkeypatch):
    def refuse(*_):
        raise Refusal(400, "The layer is full")

    with monkeypatch.context() as patch:
        patch.setattr(site, "_annotate", refuse)
        assert "The layer is full" in cytomine("sync", status=1).err
    assert site.properties == {}
    assert int(cytomine("sync").row()["cells"]) == len(nuclei(site)) > 50


def test_concurrency_is_bounded(site, cytomine, monkeypatch):
    monkeypatch.setattr(push, "_BATCH_ON_CURRENT", 2)
    site.latency = 0.01
    cytomine("sync", "--workers", 8)
    assert 2 < site.most_in_flight <= transport.CONNECTIONS


def test_slivers_that_the_server_would_refuse_become_dots(site):
    outlines = (
        np.array([[300, 0.3], [500, 500.0]])[:, None] + DIRECTIONS * np.array([[4, 0.3], [0.001, 0.001]])[:, None]
    )
    cells, _ = acceptable(Cells.unmeasured(outlines, outlines.mean(axis=1), np.zeros(2), OUTLINES), (1200, 1000))
    stored = [
        site._annotate(site.bot, {"image": site.image["id"], "location": text}) for text in well_known_text(cells, 1000)
    ]
    assert [site.shape(item).centroid.coords[0] for item in stored] == [
        pytest.approx((300, 1)),
        pytest.approx((500, 500)),
    ]


def test_past_the_limit_a_heat_map_and_a_cell_file_stand_in(site, cytomine, monkeypatch):
    monkeypatch.setattr(sync, "MOST_NUCLEI_ON_CURRENT", 50)
    result = cytomine("sync")
    assert (nuclei(site), "--push all" in result.out) == ([], True)
    assert (
        parquet.read_table(io.BytesIO(files(site)["cells.parquet"])).num_rows
        == int(site.properties_of(site.roi)["histolink.cells"])
        > 50
    )
    assert files(site)["heat-map.jpg"].startswith(b"\xff\xd8")
    writes = site.writes
    cytomine("sync")
    assert site.writes == writes
    assert int(cytomine("sync", "--push", "all").row()["cells"]) == len(nuclei(site))
    assert set(files(site)) == {"scores.csv", "report.html"}
    before = state(site)
    cytomine("sync")
    assert state(site) == before


@pytest.mark.parametrize("generation", [LEGACY])
def test_a_window_that_was_silently_shrunk_is_an_error(site, cytomine):
    site.largest_window = 500
    assert "Cytomine sent 500 x" in cytomine("sync", status=1).err
    assert nuclei(site) == []


@pytest.mark.parametrize("generation", [LEGACY])
def test_the_oldest_servers_fields(site, cytomine, scan):
    site.draw(site.add_image("old_ER.svs", scan, 0.25, old_fields=True), ROI)
    assert int(cytomine("sync", "--image", "old_ER.svs").row()["cells"]) > 50


def test_pull_gives_the_dataset_and_each_readers_own_labels(site, cytomine, scan):
    site.roi["given"] += [(site.term("Tumor"), site.ann["id"]), (site.term("Tumor"), site.ben["id"])]
    cytomine("sync")
    item = graded(site, "Negative")[0]
    item["given"] += [
        (site.term("Weak"), site.ann["id"]),
        (site.term("Weak"), site.ben["id"]),
        (site.term("Strong"), site.cat["id"]),
    ]
    site._new("meta.Property", site.properties, domainIdent=site.roi["id"], key="Allred", value="=5+3")
    site.review(site.roi, "Tumor")
    writes, folder = site.writes, cytomine("pull").folder
    [field] = read_dataset(folder)
    assert np.array_equal(field.pixels(), scan[60:520, 620:1180])
    assert (field.instances().max(), site.writes) == (len(nuclei(site)), writes)
    centre = site.shape(item).centroid
    label = field.instances()[int(centre.y) - 60, int(centre.x) - 620]
    assert [line for line in (folder / "classes" / f"{field.name}.csv").read_text().split() if "reader" in line] == [
        f"{label},weak,reader"
    ]
    assert ",er,True,ann," in (folder / "manifest.csv").read_text()

    def table(name, *columns):
        return sorted(
            tuple(line.split(",")[column] for column in columns)
            for line in (folder / name).read_text().splitlines()[1:]
        )

    assert table("readings.csv", 3, 4, 5) == [
        ("ann", "Allred", "'=5+3"),
        ("ann", "term", "Tumor"),
        ("ben", "term", "Tumor"),
    ]
    assert table("cell_readings.csv", 5, 6) == [("ann", "weak"), ("ben", "weak"), ("cat", "strong")]
