"""The review page in a real browser, its server's guards, and what becomes of the decisions."""

import csv
import re
import sqlite3
import subprocess
import sys
from collections import Counter
from contextlib import closing, contextmanager

import numpy as np
import pytest
import requests
import shapely
from PIL import Image
from playwright.sync_api import expect

import histolink
from cytomine_support import nuclei
from histolink.dataset import read_dataset
from histolink.reviewing.borderline import Borderline
from histolink.reviewing.pictures import Camera
from histolink.reviewing.revalidated import Revalidated
from histolink.reviewing.store import Decision, Store
from histolink.slides.synthetic import write_pyramid
from pathologist import builder, make_project
from support import mislabelled, save_field, snapshot


@contextmanager
def serving(folder, *options, port=0):
    """The process, and each reviewer's link."""
    command = [
        sys.executable,
        "-m",
        "histolink",
        "review",
        folder,
        "--port",
        str(port),
        "--reviewer",
        "Ann",
        "--reviewer",
        "<b>Ben",
    ]
    with subprocess.Popen([*command, *options], stdout=subprocess.PIPE, text=True) as process:
        try:
            lines = [process.stdout.readline() for _ in range(3)]
            yield process, dict(line.strip().split(": ") for line in lines[1:])
        finally:
            process.kill()


def press(page, *keys):
    for key in keys:
        expect(page.locator("body")).to_have_attribute("aria-busy", "false")
        page.keyboard.press(key)
    expect(page.locator("body")).to_have_attribute("aria-busy", "false")


def stored(folder, table="standing"):
    with closing(sqlite3.connect(folder / "review.sqlite")) as database:
        return database.execute(f"SELECT reviewer, label, blind FROM {table} ORDER BY id").fetchall()


@pytest.fixture
def audited(tmp_path):
    """Fifteen nuclei are flagged."""
    dataset, _ = mislabelled(tmp_path / "data")
    for path in (dataset / "classes").iterdir():
        path.write_text(path.read_text().replace("weak", "negative").replace("moderate", "strong"))
    return histolink.revalidate(dataset, tmp_path / "out", panel="linear,forest").output


def test_a_review_by_keyboard_outlives_its_server(page, audited):
    requested = []
    page.on("request", lambda request: requested.append(request.url))
    with serving(audited) as (process, links):
        page.goto(links["Ann"])
        expect(page.locator("#count")).to_have_text("0 of 15 decided, 0 changed")
        expect(page.locator("#evidence td.top")).to_have_count(3)
        assert page.locator("#single svg image").count() == 3
        press(page, "0", "3", "x", "ArrowRight", "1", "u", "b", "2")
        expect(page.locator("#evidence")).to_be_empty()
        kept = page.locator("#label").inner_text()
        press(page, "Enter")
        process.kill()
        process.wait()
        press(page, "1")
        expect(page.get_by_role("alert")).to_contain_text("NOT saved")
    decided = [("negative", 0), ("strong", 0), ("not a nucleus", 0), ("moderate", 1), (kept, 1)]
    assert stored(audited) == [("Ann", *own) for own in decided]
    assert len(stored(audited, "decisions")) == 6

    with serving(audited, port=re.search(r":(\d+)/", links["Ann"])[1]) as (_, again):
        assert again == links
        press(page, "1")
        page.reload()
        expect(page.locator("#count")).to_contain_text("6 of 15 decided")
        expect(page.locator("#place")).to_contain_text("4. field")
        for label in ("not a nucleus", "strong", "negative"):
            press(page, "ArrowLeft")
            expect(page.locator("#decision")).to_have_text(label)
    assert {url.split("/")[2] for url in requested if not url.startswith("data:")} == {links["Ann"].split("/")[2]}
    with closing(sqlite3.connect(audited / "review.sqlite")) as database, pytest.raises(sqlite3.IntegrityError):
        database.execute("UPDATE decisions SET label = 'weak'")


def test_two_reviewers_use_the_grid_and_see_their_agreement(page, audited):
    other = page.context.new_page()
    with serving(audited, "--blind") as (_, links):
        for own, link in zip((page, other), links.values(), strict=True):
            own.goto(link)
            press(own, "g")
            expect(own.locator("#grid figure")).to_have_count(15)
            assert "panel" not in own.inner_text("#grid")
        press(page, "x", "x", "Enter")
        expect(page.locator("#finished")).to_be_visible()
        press(other, "ArrowRight", "x", "Enter", "u")
        expect(other.locator("#count")).to_contain_text("0 of 15")
        press(other, "x", "Enter")
        expect(other.locator("#others")).to_contain_text("<b>Ben and Ann agree on 14 of 15 (kappa 0.")
    assert Counter(stored(audited))["Ann", "not a nucleus", 1] == 2


def test_the_server_admits_only_its_reviewers_and_serves_only_its_page(audited):
    with serving(audited, "--blind") as (_, links):
        origin, token = links["Ann"].split("/#")
        assert origin.startswith("http://127.0.0.1:")
        own = {"Authorization": f"Bearer {token}"}
        nucleus = requests.get(f"{origin}/api/nuclei/0", headers=own).json()
        assert nucleus["evidence"] is None
        good = {"labels": {nucleus["key"]: "weak"}}

        def posted(headers, body=good):
            return requests.post(f"{origin}/api/decisions", headers=headers, json=body).status_code

        assert [
            posted({}),
            posted({"Authorization": "Bearer é"}),
            requests.get(f"{origin}/api/nuclei/0").status_code,
        ] == [401] * 3
        foreign = (
            {"Origin": "http://example.org"},
            {"Sec-Fetch-Site": "cross-site"},
            {"Host": "example.org"},
            {"Origin": "null"},
        )
        assert [posted(own | header) for header in foreign] == [403] * 4
        bodies = (
            [],
            {"labels": 3},
            {"labels": {nucleus["key"]: "purple"}},
            {"labels": {"no#1": "weak"}},
            {"labels": "x" * 99_999},
        )
        assert [posted(own, body) for body in bodies] == [400, 400, 400, 404, 413]
        for path in ("review.sqlite", "votes.csv", "..%2fserver.py", "%2e%2e/store.py", "api/nuclei/15"):
            assert requests.get(f"{origin}/{path}", headers=own).status_code == 404
        assert stored(audited) == []
        assert posted(own) == 200


def decide(folder, queue, labels, reviewer="Ann"):
    """`labels` are by rank."""
    with closing(Store(folder)) as store:
        store.decide(reviewer, [Decision(*queue.item(rank)[:2], label) for rank, label in labels.items()], blind=False)


@pytest.mark.parametrize("points", [False, True])
def test_export_makes_a_corrected_copy(points, tmp_path, command):
    dataset, _ = mislabelled(tmp_path / "data", points)
    out, before = histolink.revalidate(dataset, tmp_path / "out", panel="linear").output, snapshot(dataset)
    assert "nobody has reviewed" in command("review", out, "--export", tmp_path / "new", status=2).err
    queue = Revalidated(out, None, everything=False)
    decide(out, queue, {rank: queue.evidence(rank)["majority"]["label"] for rank in range(10)} | {0: "not a nucleus"})
    decide(out, queue, {1: queue.item(1).label}, "Ben")
    assert "evenly split over 1" in command("review", out, "--export", tmp_path / "new").err
    assert snapshot(dataset) == before
    old, new = (
        Counter(name for own in read_dataset(path) for name in own.reference().classes)
        for path in (dataset, tmp_path / "new")
    )
    old.subtract(queue.item(rank).label for rank in (0, *range(2, 10)))
    assert new == old + Counter(queue.evidence(rank)["majority"]["label"] for rank in range(2, 10))
    assert (tmp_path / "new" / "deleted").exists() != points
    with (tmp_path / "new" / "label_scores.csv").open(encoding="utf-8") as lines:
        assert any(row["percent_positive"] != row["percent_positive_before"] for row in csv.DictReader(lines))


def test_keys_and_exports_keep_a_datasets_own_spellings(tmp_path):
    dataset, _ = mislabelled(tmp_path / "data")
    for path in (dataset / "classes").iterdir():
        text = path.read_text().replace("negative", "Negative").replace("weak", "=a")
        path.write_text(text.replace("moderate", "not a nucleus").replace("strong", "3+"))
    out = histolink.revalidate(dataset, tmp_path / "out", panel="linear").output
    queue = Revalidated(out, None, everything=True)
    assert queue.item(0).choices[:5] == ["Negative", "1+", "2+", "3+", "=a"]
    decide(out, queue, {rank: queue.item(rank).label for rank in range(30)})
    old, new = (
        [own.reference().classes.tolist() for own in read_dataset(path)]
        for path in (dataset, histolink.review_export(out, tmp_path / "new"))
    )
    assert new == old


def test_crops_of_any_kind_are_read_as_they_are_shown(tmp_path):
    for number in range(6):
        for name, colour in (("brown", (120, 70, 30)), ("blue", (90, 100, 190))):
            (folder := tmp_path / "crops" / name).mkdir(parents=True, exist_ok=True)
            pixels = np.zeros((41, 47, 4), np.uint8)
            pixels[10:30, 13:33] = (*colour, 255)
            picture = Image.fromarray(pixels)
            Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture).convert("RGB").save(
                folder / f"{number}.bmp"
            )
            picture.save(folder / f"{number}.png")
    Image.new("P", (1, 3)).save(folder / "odd.tif")
    Image.new("I;16", (700, 30), 30000).save(folder / "odd.png")
    out = histolink.revalidate(tmp_path / "crops", tmp_path / "out", panel="linear", folds=2).output
    with np.load(next(out.glob("cache/*/nuclei.npz"))) as read:
        assert all(
            crop.min() > 20 for name, crop in zip(read["names"], read["crops"], strict=True) if "odd" not in name
        )
    queue = Revalidated(out, None, everything=True)
    with closing(Camera(queue)) as camera:
        assert all(camera.shots(queue.item(rank), close_only=False) for rank in range(26))


def test_undo_and_a_stale_tab_lose_no_decision(page, audited):
    other = page.context.new_page()
    with serving(audited) as (_, links):
        for own in (page, other):
            own.goto(links["Ann"])
            press(own, "g")
        press(other, "g", "x")
        press(page, "ArrowRight", "1", "2", "u")
        expect(page.locator("#grid .changed")).to_have_count(1)
        press(page, "Enter")
        expect(page.get_by_role("alert")).to_contain_text("another tab")
        assert stored(audited) == [("Ann", "not a nucleus", 0)]
        press(page, "Enter")
        assert [label for _, label, _ in stored(audited)[1:3]] == ["not a nucleus", "weak"]
    decide(audited, Revalidated(audited, None, everything=True), {99: "weak"})
    with serving(audited) as (_, links):
        page.goto(links["Ann"])
        press(page, "u")
        expect(page.get_by_role("alert")).to_contain_text("outside this queue")
    assert len(stored(audited)) == 17


@pytest.fixture
def near(tmp_path):
    """A profile under which the weak nuclei are borderline."""
    (tmp_path / "near.toml").write_text("weak = 0.04")
    return "--profile", tmp_path / "near.toml"


def test_decisions_update_a_result_folder(page, mixed, near, tmp_path, prelabel, command):
    options = save_field(tmp_path / "field.png", mixed.pixels()), "--marker", "er", *near
    result = prelabel(*options)
    before = result.row()
    with serving(result.folder) as (_, links):
        page.goto(links["Ann"])
        expect(page.locator("#evidence")).to_contain_text("DAB0.04")
        press(page, "3", "3", "x")
    assert "3 decisions applied" in command("review", result.folder, "--apply").out
    for _ in range(2):
        row = result.row()
        assert (int(row["strong"]) - int(before["strong"]), int(before["cells"]) - int(row["cells"])) == (2, 1)
        assert "corrected" in row["flags"]
        prelabel(*options, out=result.folder)
    command("review", result.folder, "--export", tmp_path / "data")
    classes = "".join(path.read_text() for path in (tmp_path / "data" / "classes").iterdir())
    assert (classes.count("strong,reader"), len(list((tmp_path / "data" / "deleted").iterdir()))) >= (2, 1)

    with closing(Store(result.folder)) as store:
        while store.undo("Ann"):
            pass
    command("review", result.folder, "--apply")
    assert result.row() == before


def test_a_new_analysis_says_that_it_dropped_the_decisions(field, near, tmp_path, prelabel, command):
    result = prelabel(field, "--marker", "er", *near)
    decide(result.folder, Borderline(result.folder, [], everything=False), {0: "not a nucleus"})
    command("review", result.folder, "--apply")
    applied = result.row()
    for marker in ("pr", "er"):
        assert "review_not_applied" in prelabel(field, "--marker", marker, *near, out=result.folder).row()["flags"]
    command("rescore", result.folder, "--profile", "default")
    assert "review_not_applied" in result.row()["flags"]
    command("review", result.folder, "--apply")
    command("rescore", result.folder, *near)
    assert result.row() == applied


def test_a_tumour_review_reaches_qupath(mixed, tmp_path, qupath, command):
    write_pyramid(slide := tmp_path / "case.tif", mixed.pixels(), 0.5)
    person = make_project(tmp_path / "project", builder(slide, (512, 512)))
    person.draw("tumour", shapely.box(40, 60, 300, 300))
    qupath("sync", person.project, "--marker", "er")
    for detection in list(person.detections)[:12]:
        person.change(detection, class_name="Stroma")
    before = qupath("sync", person.project, "--marker", "er").row()
    dataset = qupath("pull", person.project, "-o", tmp_path / "data").folder
    out = histolink.revalidate(dataset, tmp_path / "out", panel="linear", machine_labels=True, tumour=True).output
    queue = Revalidated(out, None, everything=True)
    decide(out, queue, {next(at for at in range(len(queue.keys)) if queue.item(at).label == "tumour"): "other"})
    command("qupath", "push", person.project, out)
    assert int(qupath("sync", person.project, "--marker", "er").row()["cells"]) == int(before["cells"]) - 1


def test_decisions_reach_qupath(mixed, near, tmp_path, qupath, command):
    write_pyramid(slide := tmp_path / "case.tif", mixed.pixels(), 0.5)
    person = make_project(tmp_path / "project", builder(slide, (512, 512)))
    person.draw("tumour", shapely.box(40, 60, 500, 500))
    result = qupath("sync", person.project, *near)
    before, queue = result.row(), Borderline(result.folder, [], everything=False)
    with queue.open(queue.item(0).source) as opened:
        assert opened.bounds.width == 512
    decide(result.folder, queue, {0: "strong", 1: "not a nucleus"})
    assert "push the decisions" in command("review", result.folder, "--apply", status=2).err
    command("qupath", "push", person.project, result.folder)
    row = qupath("sync", person.project).row()
    assert (int(row["strong"]) - int(before["strong"]), int(before["cells"]) - int(row["cells"])) == (1, 1)


def test_decisions_reach_cytomine(site, cytomine, tmp_path, command):
    before = cytomine("sync").row()
    out = histolink.revalidate(cytomine("pull").folder, tmp_path / "out", panel="linear", machine_labels=True).output
    queue = Revalidated(out, None, everything=True)
    ranks = np.flatnonzero([queue.item(rank).label == "negative" for rank in range(len(queue.keys))])[:3]
    decide(out, queue, dict.fromkeys(ranks.tolist(), "strong"))
    count = len(nuclei(site))
    command("cytomine", "push", "--project", site.project["id"], out)
    assert (int(cytomine("sync").row()["strong"]) - int(before["strong"]), len(nuclei(site))) == (3, count)
