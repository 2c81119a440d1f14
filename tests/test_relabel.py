"""A reviewer's decisions reach the right nucleus, change nothing else, and are counted by the next sync."""

import copy
import logging
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import shapely

import histolink
from cytomine_support import ROI, counts, every_generation, nuclei
from fake_cytomine import LEGACY
from histolink.dataset import read_dataset
from histolink.platforms.cytomine.relabel import relabel_images
from histolink.platforms.qupath import native_store
from histolink.platforms.qupath.datafile import DataFile
from histolink.platforms.qupath.objects import ANNOTATION
from histolink.platforms.qupath.relabel import relabel_project
from histolink.platforms.relabel import NOT_A_NUCLEUS, Relabel
from histolink.slides.synthetic import write_pyramid
from pathologist import FIXTURES, VERSIONS, builder, detection, make_project
from scanners import write_mrxs
from support import snapshot

BOX = shapely.box(40, 40, 300, 300)


@pytest.fixture
def said(caplog):
    """The last summary."""
    caplog.set_level(logging.INFO, "histolink")
    return lambda: caplog.messages[-1]


@pytest.fixture
def person(mixed, tmp_path):
    write_pyramid(tmp_path / "case.tif", mixed.pixels(), 0.5)
    person = make_project(tmp_path / "project", builder(tmp_path / "case.tif", (512, 512)))
    person.draw("box", BOX)
    return person


def synced(person, **options):
    run = histolink.qupath_sync(person.project, **options)
    assert not run.failures
    return counts(run.scores[-1])


def shapes_in(person, class_name):
    own = {row: item.roi.shape for row, item in person.detections.items() if item.class_name == class_name}
    return {row: shape for row, shape in own.items() if BOX.buffer(-15).contains(shape)}


def at(shape, old, new, slide="image 1", entry="1"):
    return Relabel(slide, entry, shape.centroid.x, shape.centroid.y, old, new)


def pushed(person, *relabels, **options):
    assert not relabel_project(person.project, relabels, **options).failures


def test_only_classes_change_and_the_next_sync_counts_them(person, said):
    expected = synced(person)
    (first, a), (second, b), (third, c), (edited, d), (_, e), (_, f) = list(shapes_in(person, "Negative").items())[:6]
    person.change(edited, class_name="1+")
    person.change(first, class_name="Tumor: Negative", name="odd")
    relabels = [at(a, "negative", "strong"), at(b, "negative", NOT_A_NUCLEUS), at(c, "negative", "Stroma")]
    relabels += [at(d, "negative", "strong"), at(e, "negative", "negative"), at(shapely.Point(400, 400), "weak", "0")]
    relabels += [at(f, "negative", "weak"), at(f, "negative", "strong")]
    before, files = person.detections, snapshot(person.project)
    pushed(person, *relabels, dry_run=True)
    assert snapshot(person.project) == files
    pushed(person, *relabels)
    assert "3 changed, 1 already so, 1 changed since, 1 not found, 2 with contrary decisions" in said()
    after, names = person.detections, {first: "Tumor: 3+", second: "Not a nucleus", third: "Stroma"}
    for row, name in names.items():
        before[row] = replace(before[row], class_name=name, class_colour=after[row].class_colour)
    assert after == before
    assert person.path.with_name("data.qpdata.before-last-sync").read_bytes() == files[person.path]
    files = snapshot(person.project)
    pushed(person, *relabels)
    assert "0 changed, 4 already so" in said()
    assert snapshot(person.project) == files
    assert synced(person) == expected - Counter(Negative=4) + Counter(Strong=1, Weak=1)
    synced(person, mpp=0.46)
    assert set(names.values()) <= {item.class_name for item in person.detections.values()}


@pytest.mark.parametrize("is_synced", [False, True])
@pytest.mark.parametrize("radius", [0, 7])
def test_a_persons_mark_takes_the_nucleus_under_it_along(person, said, radius, is_synced):
    expected = synced(person) - Counter(Negative=2)
    spots = [shape.centroid for shape in shapes_in(person, "Negative").values()][:2]
    for spot in spots:
        person.draw("mark", spot.buffer(radius) if radius else spot, "1+")
    if is_synced:
        synced(person)
    relabels = at(spots[0], "weak", "strong"), at(spots[1], "weak", NOT_A_NUCLEUS)
    for summary in ("2 changed, 0 already so", "0 changed, 2 already so"):
        pushed(person, *relabels)
        assert summary in said()
        assert synced(person) == expected + Counter(Strong=1)
    pushed(person, at(spots[1], NOT_A_NUCLEUS, "moderate"))
    assert synced(person) == expected + Counter(Strong=1, Moderate=1)


def test_one_of_several_points_is_left(person, said):
    person.draw("points", shapely.MultiPoint([(100, 100), (200, 200)]), "Positive")
    pushed(person, at(shapely.Point(100, 100), "positive", "negative"))
    assert "1 among several points" in said()
    assert person.annotation("points")[1].class_name == "Positive"


def test_every_pulled_nucleus_is_found_on_a_slide_with_bounds(mixed, tmp_path, said):
    pixels, scanned = np.full((1024, 1280, 3), 243, np.uint8), np.zeros((4, 5), bool)
    pixels[256:768, 512:1024], scanned[1:3, 2:4] = mixed.pixels(), True
    slide = write_mrxs(tmp_path / "case.mrxs", pixels, scanned, 0.5, levels=2)
    person = make_project(tmp_path / "project", builder(slide, (512, 512)))
    person.draw("box", BOX)
    synced(person)
    person.draw("theirs", shapely.box(350, 350, 500, 500))
    person.edit(add=[detection(shapely.Point(400, 400).buffer(6), "Positive", measurements={"Area": 1.0})])
    histolink.qupath_pull(person.project, tmp_path / "dataset")
    relabels = [
        Relabel(field.slide, field.entry, *(centre + field.corner), old, "Stroma")
        for field in read_dataset(tmp_path / "dataset")
        for centre, old in zip(*field.reference()[:2], strict=True)
    ]
    pushed(person, *relabels)
    assert f"{len(person.detections)} changed, 0 already so, 0 changed since, 0 not found" in said()
    assert {item.class_name for item in person.detections.values()} == {"Stroma"}


def test_a_lymphocyte_is_spelled_for_its_marker(person):
    histolink.qupath_sync(person.project, marker="til")
    row, shape = next(iter(shapes_in(person, "Negative").items()))
    pushed(person, at(shape, "negative", "positive", "case.tif", ""))
    assert person.detections[row].class_name == "Lymphocyte"


@pytest.mark.parametrize(
    ("slide", "entry", "cause"),
    [("other.tif", "1", "no image of that name"), ("image 1", "2", "another project"), ("a.tif", "", "images 1, 2")],
)
def test_an_image_in_doubt_fails(tmp_path, slide, entry, cause):
    person = make_project(tmp_path / "project", *[builder(tmp_path / "a.tif", (512, 512))] * 2)
    [failure] = relabel_project(person.project, [at(BOX, "weak", "strong", slide, entry)]).failures
    assert cause in str(failure.error)


def test_a_save_in_qupath_meanwhile_wins(person, monkeypatch):
    person.draw("mark", shapely.Point(100, 100), "1+")
    monkeypatch.setattr(native_store, "flush_to_disk", lambda _: person.draw("meanwhile", BOX))
    [failure] = relabel_project(person.project, [at(shapely.Point(100, 100), "weak", "strong")]).failures
    assert "saved in QuPath meanwhile" in str(failure.error)
    assert {item.class_name for item in person.objects(ANNOTATION).values()} == {"", "1+"}


@pytest.mark.parametrize("version", VERSIONS)
def test_any_object_that_qupath_wrote_can_be_reclassified(version):
    for path in (FIXTURES / version).glob("data/*/data.qpdata"):
        old = DataFile(path.read_bytes())
        for start in (0, 1):
            classes = dict.fromkeys(range(start, len(old), 2), ("Tumor: new", 5))
            new = DataFile(old.reclassified(classes, None).tobytes())
            for row in range(len(old)):
                changes = {"class_name": "Tumor: new", "class_colour": 5} if row in classes else {}
                assert repr(new.describe(row)) == repr(replace(old.describe(row), **changes))
            assert np.array_equal(new.image_data().hierarchy.parents, old.image_data().hierarchy.parents)


def negatives(site):
    own = [item for item in nuclei(site) if item["given"][0][0] == site.term("Negative")]
    return [item for item in own if ROI.buffer(-40).contains(site.shape(item))]


def on(site, item, old, new):
    return at(site.shape(item), old, new, "case_ER.svs", str(site.image["id"]))


def voted(site, *relabels, **options):
    """Returns whether anything was written."""
    site.log.clear()
    assert not relabel_images(site.project["id"], relabels, **options).failures
    return bool(site.writes)


def keys_of(user):
    return {"public_key": user["publicKey"], "private_key": user["privateKey"]}


@every_generation
@pytest.mark.parametrize("account", ["bot", "cat"])
def test_decisions_are_votes_that_the_next_sync_counts(site, cytomine, said, account):
    expected, login = counts(cytomine("sync").row()), keys_of(getattr(site, account))
    a, b, c, edited = negatives(site)[:4]
    edited["given"].append((site.term("Weak"), site.ann["id"]))
    relabels = [on(site, a, "negative", "strong"), on(site, b, "negative", NOT_A_NUCLEUS)]
    relabels += [on(site, c, "negative", "Stroma"), on(site, edited, "negative", "strong")]
    assert not voted(site, *relabels, dry_run=True, **login)
    assert "dry run: 3 changed" in said()
    assert "outweighed" not in said()
    assert voted(site, *relabels, **login)
    assert "3 changed, 0 already so, 1 changed since, 0 not found" in said()
    assert (site.term("Not a nucleus"), getattr(site, account)["id"]) in b["given"]
    assert not voted(site, *relabels, **login)
    assert "0 changed, 3 already so" in said()
    assert counts(cytomine("sync").row()) == expected - Counter(Negative=4) + Counter(Strong=1, Weak=1)
    voted(site, on(site, a, "strong", "negative"), on(site, c, "Stroma", "weak"), **login)
    assert counts(cytomine("sync").row()) == expected - Counter(Negative=3) + Counter(Weak=2)


def test_other_readers_terms_stay_and_may_outweigh_a_decision(site, cytomine, said):
    cytomine("sync")
    items = tied, lost, reviewed = negatives(site)[:3]
    tied["given"].append((site.term("Weak"), site.ann["id"]))
    lost["given"] += [(site.term("Weak"), user["id"]) for user in (site.ann, site.ben)]
    site.review(reviewed, "Weak")
    before = copy.deepcopy(items)
    for is_first in (True, False):
        assert voted(site, *(on(site, item, "weak", "strong") for item in items)) == is_first
        for part in (f"{3 * is_first} changed,", "0 changed since", "3 outweighed", "in a tie", "its reviewed copy"):
            assert part in said()
    for old, new in zip(before, items, strict=True):
        assert new["given"] == [*old["given"][1:], (site.term("Strong"), site.bot["id"])]


def test_the_term_that_an_account_sent_is_no_vote(site, cytomine, said):
    cytomine("sync")
    (item := negatives(site)[0])["given"].append((site.term("Weak"), site.ann["id"]))
    assert not voted(site, on(site, item, "weak", "negative"))
    assert "0 changed, 1 already so, 0 changed since, 0 not found; 1 outweighed" in said()


def test_a_reader_takes_their_own_outline_out_of_the_count(site, cytomine, said):
    expected = counts(cytomine("sync").row()) - Counter(Negative=1)
    outline = site.draw(site.image, site.shape(negatives(site)[0]).buffer(1), "Weak")
    cytomine("sync")
    for is_first in (True, False):
        assert voted(site, on(site, outline, "weak", NOT_A_NUCLEUS), **keys_of(site.ann)) == is_first
        assert "0 not found" in said()
        assert counts(cytomine("sync").row()) == expected


@pytest.mark.parametrize("fault", ["lost", "fail"])
def test_a_vote_arrives_once_whatever_becomes_of_a_request(site, cytomine, fault):
    cytomine("sync")
    item, faults = negatives(site)[0], [fault]
    site.fault = lambda method, _: faults.pop() if method == "POST" and faults else None
    voted(site, on(site, item, "negative", "strong"))
    assert item["given"] == [(site.term("Strong"), site.bot["id"])]


@pytest.mark.parametrize("generation", [LEGACY])
def test_a_jobs_nuclei_are_reported(site, said, tmp_path):
    job_user = site.users[site.launch(site.bot)["userJob"]]
    histolink.cytomine_sync(site.project["id"], tmp_path / "out", **keys_of(job_user))
    assert not voted(site, on(site, negatives(site)[0], "negative", "strong"))
    assert "1 in a job's layer" in said()


def test_a_read_only_project_is_refused(site):
    site.project["isReadOnly"] = True
    with pytest.raises(histolink.InputError, match="read-only"):
        voted(site, on(site, site.roi, "negative", "strong"))
