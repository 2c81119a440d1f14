"""Finding and placing a project's slides, and `pull` and `create`."""

import json
import shutil
import sys

import numpy as np
import pytest
import shapely
import tifffile

from histolink.agreement.matching import match_outlines
from histolink.dataset import read_dataset
from histolink.pipeline import Analysis
from histolink.platforms.geojson import read_regions
from histolink.platforms.qupath.objects import ANNOTATION, PREFIX
from histolink.slides.synthetic import write_pyramid
from pathologist import BIO_FORMATS, FIXTURES, VERSIONS, Pathologist, builder, detection, make_project
from scanners import write_mrxs
from support import assert_same_nuclei, disc, feature, save_field, save_regions, snapshot, tissue

BOX = shapely.box(60, 40, 400, 300)


@pytest.fixture
def slide(mixed, tmp_path):
    (tmp_path / "slides").mkdir()
    write_pyramid(tmp_path / "slides" / "Zoë 1.tif", mixed.pixels(), 0.5)
    return tmp_path / "slides" / "Zoë 1.tif"


@pytest.fixture
def mrxs(mixed, tmp_path):
    """The tissue fills its bounds, which start at (512, 256)."""
    pixels, scanned = np.full((1024, 1280, 3), 243, np.uint8), np.zeros((4, 5), bool)
    pixels[256:768, 512:1024], scanned[1:3, 2:4] = mixed.pixels(), True
    return write_mrxs(tmp_path / "case.mrxs", pixels, scanned, 0.5, levels=2)


@pytest.fixture
def check(tmp_path, mixed, qupath):
    """Syncs one image, in which the tissue starts at `corner`, and checks that the nuclei lie on it."""

    def run(entry, *options, corner=(0, 0), **project):
        person = make_project(tmp_path / "project", entry, **project)
        person.draw("box", shapely.transform(BOX, lambda points: points + corner))
        result = qupath("sync", person.project, *options)
        if result.status == 0:
            assert_same_nuclei(
                person.centres - corner, mixed.centres[shapely.contains_xy(BOX, *mixed.centres.T)], share=0.96
            )
        return result

    return run


def test_qupaths_origin_is_the_corner_of_the_bounds(check, mrxs):
    result = check(builder(mrxs, (512, 512)))
    assert shapely.contains_xy(BOX, *(result.centres - (512, 256)).T).all()


def test_no_crop(check, mrxs):
    result = check(builder(mrxs, (1280, 1024), args=["--no-crop"]), corner=(512, 256))
    exported = shapely.get_parts(shapely.from_geojson(result.file("cells.geojson").read_text()))
    assert shapely.get_coordinates(shapely.centroid(exported)) == pytest.approx(result.centres, abs=0.01)


def test_cropped_and_pyramidized_images(check, slide):
    region = {"x": 50, "y": 20, "width": 400, "height": 400}
    cropped = {"builderType": "cropped", "builder": builder(slide, (512, 512)), "region": region}
    assert check({"builderType": "pyramidize", "builder": cropped}, corner=(-50, -20)).status == 0


@pytest.mark.parametrize("kind", ["rotated", "flipped", "affine", "sparse", "swapRedBlue", "new in 2030"])
def test_other_transformed_images_are_refused_by_name(kind, check, slide):
    assert f"transformed image ({kind})" in check({"builderType": kind, "builder": builder(slide, (512, 512))}).err


def test_a_series_is_read_from_its_own_image(check, mixed, tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.ome.tif", ome=True) as file:
        for pixels in (mixed.pixels()[::-1], mixed.pixels(), np.tile(mixed.pixels(), (2, 1, 1))):
            file.write(pixels)
    assert check(builder(tmp_path / "a.ome.tif", (512, 512), provider=BIO_FORMATS, args=["--series", "1"])).status == 0


def test_a_slide_of_another_size_is_refused(check, slide):
    assert "the file has 512 x 512" in check(builder(slide, (600, 512))).err


def test_the_projects_pixel_size_comes_before_the_files(check, slide, mixed):
    write_pyramid(slide, mixed.pixels(), 2.0)
    assert float(check(builder(slide, (512, 512), mpp=0.5)).row()["area_mm2"]) == pytest.approx(BOX.area / 4e6)


def test_an_uncalibrated_image_has_the_files_pixel_size(check, slide):
    assert check(builder(slide, (512, 512), mpp=None)).status == 0


@pytest.mark.parametrize(
    ("values", "background", "haematoxylin", "white"),
    [
        ("0.6 0.8 0 ", " 250 240 230", [0.6, 0.8, 0], [250, 240, 230]),
        ("0.65111 0.70119 0.29049", "255 255 255", None, None),
    ],
)
def test_stains_set_in_qupath_are_used_and_its_defaults_are_not(values, background, haematoxylin, white, check, slide):
    stains = {
        "Stain 1": "Hematoxylin",
        "Values 1": values,
        "Stain 2": "DAB",
        "Values 2": "0.26917 0.56824 0.77759",
        "Background": background,
    }
    result = check(builder(slide, (512, 512)), stains=json.dumps(stains))
    profile = json.loads(result.file("slide.json").read_text())["settings"]["profile"]
    assert (profile["haematoxylin"], profile["dab"], profile["white"]) == (haematoxylin, None, white)


def test_a_project_that_moved_with_its_slides_needs_no_help(slide, tmp_path, tmp_path_factory, qupath):
    make_project(tmp_path / "project", builder(slide, (512, 512))).draw("box", BOX)
    home = tmp_path_factory.mktemp("new home")
    for name in ("project", "slides"):
        shutil.move(tmp_path / name, home)
    assert qupath("sync", home / "project").status == 0


@pytest.mark.parametrize(
    "uri", ["file:/C:/Users/a/slides/ZO%C3%8B%201.tif", "file://server/share/slides/Zo%C3%AB%201.tif"]
)
def test_slides_relinks_windows_paths(uri, check, slide, tmp_path, qupath):
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "elsewhere" / slide.name).write_bytes(b"another slide of that name")
    assert "--slides" in check(builder(slide, (512, 512)) | {"uri": uri}).err
    assert qupath("sync", tmp_path / "project", "--slides", tmp_path).status == 0
    shutil.copytree(tmp_path / "slides", tmp_path / "copy" / "slides")
    assert "could be" in qupath("sync", tmp_path / "project", "--slides", tmp_path).err


def test_two_entries_of_one_slide_have_their_own_results(slide, tmp_path, qupath):
    make_project(tmp_path / "project", *[builder(slide, (512, 512))] * 3).draw("a", BOX)
    Pathologist(tmp_path / "project", 2).draw("b", shapely.box(0, 0, 100, 100))
    result = qupath("sync", tmp_path / "project")
    assert (result.status, len({row["slide"] for row in result.rows})) == (0, 2)
    assert "skipped" in result.out


@pytest.mark.parametrize("content", [None, "", "[]", '{"images": [{}]}'])
def test_what_is_not_a_project_is_bad_input(content, tmp_path, qupath):
    if content is not None:
        (tmp_path / "project.qpproj").write_text(content)
    result = qupath("sync", tmp_path)
    assert (result.status, "QuPath project" in result.err) == (2, True)


def test_paquo_without_its_extra_is_one_line(check, slide, monkeypatch):
    monkeypatch.setitem(sys.modules, "jpype", None)
    result = check(builder(slide, (512, 512)), "--via", "paquo")
    assert (result.status, result.err.count("\n"), '".[paquo]"' in result.err) == (2, 1, True)


@pytest.mark.parametrize("version", VERSIONS)
def test_pull_writes_every_object_as_qupath_exports_it_without_slides(version, tmp_path, qupath):
    before = snapshot(FIXTURES / version)
    result = qupath("pull", FIXTURES / version, "-o", tmp_path / "out")
    assert (result.status, snapshot(FIXTURES / version)) == (1, before)
    assert json.loads((result.folder / "5.geojson").read_text())["features"] == []
    for entry in (1, 2, 3, 4, 6, 7):
        ours = json.loads((result.folder / f"{entry}.geojson").read_text())["features"]
        theirs = json.loads((FIXTURES / "v0.7.0" / "expected" / f"{entry}.geojson").read_bytes())["features"]
        for found, wanted in zip(ours, theirs, strict=True):
            for name in ("objectType", "name", "measurements"):
                assert found["properties"].get(name) == wanted["properties"].get(name)
            for key in ("name", "names"):
                assert found["properties"].get("classification", {}).get(key) == wanted["properties"].get(
                    "classification", {}
                ).get(key)
            for part in {"geometry", "nucleusGeometry"} & wanted.keys():
                shapes = [shapely.geometry.shape(item[part]) for item in (found, wanted)]
                assert shapely.hausdorff_distance(*shapes) < 0.02
                assert found[part].get("plane") == wanted[part].get("plane")
    assert len(read_regions(result.folder / "1.geojson")) == len(
        read_regions(FIXTURES / version / "expected" / "1.geojson")
    )


def test_pull_writes_a_dataset_of_corrected_nuclei(mrxs, mixed, tmp_path, qupath, monkeypatch):
    monkeypatch.setattr("histolink.results.dataset_writer.FIELD_SIDE", 300)
    person = make_project(tmp_path / "project", builder(mrxs, (512, 512)), metadata={"marker": "ER", "reader": "=Dr A"})
    person.draw("box", shapely.box(60, 40, 400, 300).difference(shapely.box(0, 0, 100, 100)))
    qupath("sync", person.project)
    project = json.loads((person.project / "project.qpproj").read_bytes())
    project["images"][0]["metadata"]["reviewed"] = "yes"
    (person.project / "project.qpproj").write_text(json.dumps(project))
    first, second = [
        row for row, item in person.detections.items() if shapely.box(120, 60, 300, 280).contains(item.roi.shape)
    ][:2]
    changed = person.change(first, class_name="Immune cells")
    person.draw("dot", person.detections[second].roi.shape.centroid, "Positive")
    person.edit(add=[detection(shapely.Point(200, 200).buffer(9), "3+", measurements={"theirs": 1})])
    result = qupath("pull", person.project, "-o", tmp_path / "dataset")
    field, rest = read_dataset(result.folder)
    assert (field.mpp, field.pixels().shape, rest.pixels().shape) == (0.5, (260, 300, 3), (260, 40, 3))
    assert abs(field.pixels().astype(int) - mixed.pixels()[40:300, 60:360]).mean() < 3
    shapes = shapely.transform(
        [item.roi.shape for item in person.detections.values() if "theirs" not in item.measurements],
        lambda points: points - (60, 40),
    )
    assert len(match_outlines(shapes, field.instances(), 0.99).found) == field.instances().max() > 50
    classes = [
        line.split(",")[1:] for line in (result.folder / "classes" / f"{field.name}.csv").read_text().splitlines()[1:]
    ]
    centre = changed.roi.shape.centroid
    assert classes[field.instances()[int(centre.y) - 40, int(centre.x) - 60] - 1] == ["Immune cells", "reader"]
    assert sorted(name for name, origin in classes if origin != "machine") == ["Immune cells", "positive"]
    assert ",er,True,'=Dr A," in (result.folder / "manifest.csv").read_text()


def test_pull_leaves_out_what_has_not_been_synced(check, slide, tmp_path, qupath):
    check(builder(slide, (512, 512)))
    Pathologist(tmp_path / "project").move("box", shapely.box(0, 0, 512, 512))
    [field] = read_dataset(qupath("pull", tmp_path / "project", "-o", tmp_path / "dataset").folder)
    assert field.pixels().shape == (260, 340, 3)


def test_pull_replaces_only_its_own_unchanged_folder(check, slide, tmp_path, qupath):
    check(builder(slide, (512, 512)))
    arguments = "pull", tmp_path / "project", "-o", tmp_path / "dataset"
    assert qupath(*arguments).status == qupath(*arguments).status == 0
    before = snapshot(tmp_path / "dataset")
    slide.unlink()
    assert (qupath(*arguments).status, snapshot(tmp_path / "dataset")) == (1, before)
    (tmp_path / "dataset" / "notes.txt").write_text("mine")
    assert (qupath(*arguments).status, (tmp_path / "dataset" / "notes.txt").exists()) == (2, True)


def test_a_created_project_holds_the_results_and_syncs_without_inference(
    mrxs, mixed, tmp_path, prelabel, qupath, monkeypatch
):
    pieces = disc((700, 1300), 330, 350, 280) | disc((700, 1300), 1000, 300, 220)
    write_pyramid(tmp_path / "pieces.tif", tissue(pieces).pixels(), 0.5)
    save_field(tmp_path / "field.png", mixed.pixels())
    save_field(tmp_path / "glass.png", np.full((99, 99, 3), 240, np.uint8))
    rois = save_regions(tmp_path / "a.geojson", feature(BOX - shapely.Point(200, 200).buffer(50), "holed", "Invasive"))
    out = prelabel(mrxs, "--rois", rois, "--roi-class", "Invasive", "--marker", "pr").folder
    expected = prelabel(
        *(tmp_path / name for name in ("field.png", "glass.png", "pieces.tif")), "--marker", "er", out=out
    ).rows
    assert qupath("create", out, "-o", tmp_path / "project").status == 0
    for entry, key in enumerate(("case.mrxs", "field.png", "glass.png", "pieces.tif"), 1):
        person, rows = Pathologist(tmp_path / "project", entry), [row for row in expected if row["slide"] == key]
        assert [len(person.children(row["region"])) for row in rows[:-1]] == [int(row["cells"]) for row in rows[:-1]]
        assert [item.measurements[f"{PREFIX}Nuclei"] for item in person.objects(ANNOTATION).values()] == [
            int(row["cells"]) for row in rows[:-1]
        ]
    assert shapely.contains_xy(BOX, *Pathologist(tmp_path / "project").centres.T).all()
    monkeypatch.delattr(Analysis, "nuclei")
    synced = qupath("sync", tmp_path / "project")
    assert [(row["cells"], row["allred"], row["marker"]) for row in synced.rows] == [
        (row["cells"], row["allred"], row["marker"]) for row in expected
    ]
    assert "already in a project" in qupath("create", synced.folder, "-o", tmp_path / "another").err
    before = snapshot(tmp_path / "project")
    assert (qupath("create", out, "-o", tmp_path / "project").status, snapshot(tmp_path / "project")) == (2, before)
