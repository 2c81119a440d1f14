"""A model's regions reach the right place once, stay apart from people's, and are scored by the next sync."""

import csv
import logging
import shutil

import numpy as np
import pytest
import shapely
from shapely.affinity import translate

import histolink
from cytomine_support import ROI, every_generation
from fake_cytomine.api import Refusal
from histolink.platforms.cytomine.propose import propose_to_images
from histolink.platforms.proposals import Proposal
from histolink.platforms.qupath import java_objects, native_store
from histolink.platforms.qupath.objects import ANNOTATION
from histolink.platforms.qupath.project import Project
from histolink.platforms.qupath.propose import propose_to_project
from histolink.regions import Region
from histolink.slides.synthetic import write_pyramid
from pathologist import FIXTURES, VERSIONS, builder, make_project
from scanners import write_mrxs
from support import snapshot

RING = shapely.box(20, 30, 280, 240).difference(shapely.box(100, 100, 180, 160))
DISC = shapely.Point(400.123, 110).buffer(80, quad_segs=80)
"""With more points than a Cytomine server keeps."""
CORNER = shapely.box(0, 300, 130, 400)
SHAPES = (RING, DISC, CORNER)


def proposal(slide, size, shapes=SHAPES, origin=(0, 0)):
    regions = [Region(f"Predicted tumour {number}", shape, "Tumor") for number, shape in enumerate(shapes, 1)]
    return Proposal(slide, size, regions, origin)


def table(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def origins(dataset):
    return {row["region"]: row["region_origin"] for row in table(dataset / "manifest.csv")}


def assert_fill(centres, shapes):
    assert all(shapely.contains_xy(shape, *centres.T).any() for shape in shapes)
    assert shapely.contains_xy(shapely.union_all(shapes).buffer(0.5), *centres.T).all()


@pytest.fixture
def person(mixed, tmp_path, caplog):
    caplog.set_level(logging.INFO, "histolink")
    write_pyramid(tmp_path / "case.tif", mixed.pixels(), 0.5)
    return make_project(tmp_path / "project", builder(tmp_path / "case.tif", (512, 512)))


def to_qupath(person, shapes=SHAPES, size=(512, 512), **options):
    return propose_to_project(person.project, [proposal("case.tif", size, shapes)], **options).failures


@pytest.mark.parametrize("was_opened", [False, True])
def test_qupath_scores_inside_the_regions_of_a_slide_with_bounds(mixed, tmp_path, was_opened):
    pixels, scanned = np.full((1024, 1280, 3), 243, np.uint8), np.zeros((4, 5), bool)
    pixels[256:768, 512:1024], scanned[1:3, 2:4] = mixed.pixels(), True
    slide = write_mrxs(tmp_path / "case.mrxs", pixels, scanned, 0.5, levels=2)
    person = make_project(tmp_path / "project", builder(slide, (512, 512)))
    if not was_opened:
        shutil.rmtree(person.project / "data")
    proposals, files = [proposal("case.mrxs", (512, 512), origin=(512, 256))], snapshot(person.project)
    assert not propose_to_project(person.project, proposals, dry_run=True).failures
    assert snapshot(person.project) == files
    assert not propose_to_project(person.project, proposals).failures
    assert person.path.with_name("data.qpdata.before-histolink").exists() == was_opened
    assert "Model-labelled" in person.annotation("Predicted tumour 1")[1].metadata["ANNOTATION_DESCRIPTION"]
    scores = histolink.qupath_sync(person.project).scores[-1]
    assert scores["allred"] is not None
    assert scores["cells"] == len(person.centres)
    assert_fill(person.centres, SHAPES)
    person.move("Predicted tumour 2", translate(DISC, 1, 0))
    histolink.qupath_pull(person.project, tmp_path / "dataset")
    assert list(origins(tmp_path / "dataset").values()) == ["machine", "reader", "machine"]
    assert not [row for row in table(tmp_path / "dataset" / "readings.csv") if row["region"] != "all"]


def test_deleted_regions_stay_out_of_qupath(person, caplog):
    assert not to_qupath(person)
    person.edit(remove=list(person.objects(ANNOTATION)))
    files = snapshot(person.project)
    assert not to_qupath(person)
    assert "proposed on it before" in caplog.messages[-1]
    assert snapshot(person.project) == files


@pytest.mark.parametrize(("class_name", "count"), [("", 1), ("Tumour", 1), ("Stroma", 4)])
def test_a_persons_tumour_in_qupath_is_not_mixed_with_ours(person, caplog, class_name, count):
    person.draw("mine", shapely.box(300, 300, 500, 500), class_name)
    histolink.qupath_sync(person.project)
    mine, nuclei = person.annotation("mine"), person.detections
    assert not to_qupath(person)
    assert ("already has a tumour region" in caplog.messages[-1]) == (count == 1)
    assert (len(person.objects(ANNOTATION)), person.annotation("mine"), person.detections) == (count, mine, nuclei)


@pytest.mark.parametrize("version", VERSIONS)
def test_objects_of_every_qupath_version_are_kept(person, version):
    shutil.copy(FIXTURES / version / "data" / "1" / "data.qpdata", person.path)
    before, store = person.objects(ANNOTATION), native_store.NativeStore()
    entry = Project(person.project).entries[0]
    new = java_objects.annotation("id", "new", "Tumor", 0, RING)
    store.annotate(entry, store.read(entry).digest, [new], ("name", "text"))
    assert person.annotation("new")[0] == len(person.hierarchy.kinds) - 1
    assert repr(list(person.objects(ANNOTATION).values())[:-1]) == repr(list(before.values()))


def test_another_size_is_refused_and_a_speck_left_out(person, caplog):
    assert "here it has (512, 512)" in str(to_qupath(person, size=(512, 600))[0])
    assert not to_qupath(person, [RING, shapely.box(400, 400, 420, 420)])
    assert "1 model-labelled region added; 1 of 500 µm² or less left out" in caplog.messages[-1]


@pytest.mark.parametrize("was_opened", [False, True])
def test_a_save_in_qupath_meanwhile_is_kept(person, monkeypatch, was_opened):
    empty = person.path.read_bytes()
    person.draw("mine", CORNER)
    saved = person.path.read_bytes()
    person.path.write_bytes(empty) if was_opened else person.path.unlink()
    monkeypatch.setattr(native_store, "flush_to_disk", lambda _: person.path.write_bytes(saved))
    assert "saved in QuPath meanwhile" in str(to_qupath(person)[0])
    assert person.path.read_bytes() == saved


@pytest.fixture
def bare(site):
    del site.annotations[site.roi["id"]]
    return site


def to_cytomine(site, size=(1200, 1000), origin=(0, 0), **options):
    return propose_to_images(site.project["id"], [proposal("case_ER.svs", size, origin=origin)], **options).failures


def assert_holds(site, shapes):
    held = [site.shape(item) for item in site.annotations.values() if item["user"] == site.bot["id"]]
    assert len(held) == len(shapes)
    assert (shapely.hausdorff_distance(held, shapes) < 0.5).all()


@every_generation
def test_cytomine_scores_inside_the_regions_of_a_slide_with_bounds(bare, tmp_path):
    bounds, shapes = {"size": (512, 512), "origin": (300, 100)}, [translate(shape, 300, 100) for shape in SHAPES]
    assert not to_cytomine(bare, **bounds, dry_run=True)
    assert not bare.writes
    assert not to_cytomine(bare, **bounds)
    assert_holds(bare, shapes)
    first, second, third = regions = list(bare.annotations.values())
    assert "Model-labelled" in bare.properties_of(first)["histolink.proposed_as"]
    scores = histolink.cytomine_sync(bare.project["id"], tmp_path / "out").scores[-1]
    nuclei = [bare.shape(item) for item in bare.annotations.values() if item not in regions]
    assert scores["allred"] is not None
    assert scores["cells"] == len(nuclei)
    assert_fill(shapely.get_coordinates(shapely.centroid(nuclei)), shapes)
    first["location"] = bare.flip(bare.image, translate(shapes[0], 1, 0)).wkt
    third["given"].append((bare.term("Stroma"), bare.ann["id"]))
    histolink.cytomine_pull(bare.project["id"], tmp_path / "dataset")
    assert list(origins(tmp_path / "dataset").values()) == ["reader", "machine", "reader"]
    readings = table(tmp_path / "dataset" / "readings.csv")
    assert {row["score"] for row in readings} == {"term"}
    assert f"Tumor {second['id']}" not in {row["region"] for row in readings}


def test_cytomine_is_left_alone_for_another_size_or_a_persons_tumour(site):
    assert "here it has (1200, 1000)" in str(to_cytomine(site, size=(1100, 1000))[0])
    assert to_cytomine(site, size=(1100, 900), origin=(200, 0))
    assert not to_cytomine(site)
    assert not site.writes


def test_deleted_regions_stay_out_of_cytomine(bare):
    assert not to_cytomine(bare)
    bare.annotations.clear()
    bare.log.clear()
    assert not to_cytomine(bare)
    assert not bare.writes


def interrupt(site, monkeypatch, writes):
    """Whether the push was cut short, by a server that refuses all after that many writes."""
    handle = site.handle

    def refuse(method, *rest):
        if method != "GET" and len(site.writes) > writes:
            raise Refusal(400, "The server is full")
        return handle(method, *rest)

    with monkeypatch.context() as patch:
        patch.setattr(site, "handle", refuse)
        return bool(to_cytomine(site))


@pytest.mark.parametrize("writes", range(14))
def test_a_push_cut_short_anywhere_is_completed(bare, monkeypatch, writes):
    assert interrupt(bare, monkeypatch, writes)
    assert not to_cytomine(bare)
    assert_holds(bare, SHAPES)
    assert all(len(bare.properties_of(item)) == 2 for item in bare.annotations.values())


def test_lost_replies_make_no_copies(bare):
    bare.fault = lambda method, _: "lost" if method == "POST" else None
    assert not to_cytomine(bare)
    assert_holds(bare, SHAPES)


@pytest.mark.parametrize("has_drawn", [False, True])
def test_what_people_did_after_an_interruption_holds(bare, monkeypatch, tmp_path, has_drawn):
    assert interrupt(bare, monkeypatch, 7)
    histolink.cytomine_pull(bare.project["id"], tmp_path / "dataset")
    assert list(origins(tmp_path / "dataset").values()) == ["machine"] * 2
    del bare.annotations[min(bare.annotations)]
    if has_drawn:
        bare.draw(bare.image, ROI)
    assert not to_cytomine(bare)
    assert_holds(bare, [DISC] if has_drawn else [DISC, CORNER])
