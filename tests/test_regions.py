import json

import numpy as np
import pytest
import shapely

from histolink.slides.synthetic import write_pyramid
from support import assert_same_nuclei, disc, feature, save_field, save_regions, tissue

SIZE = (1300, 1900)
CASE, CONTROL = shapely.Point(600, 650).buffer(560), shapely.Point(1600, 500).buffer(260)
CLINICAL = ("allred_proportion", "allred_intensity", "allred", "allred_call", "h_score", "status", "hot_spot_percent")


@pytest.fixture(scope="module")
def slide(tmp_path_factory):
    """A negative case, with a strongly positive control core on the same glass."""
    case = tissue(disc(SIZE, 600, 650, 520), shares=(1, 0, 0, 0))
    control = tissue(disc(SIZE, 1600, 500, 220), shares=(0, 0, 0, 1))
    path = tmp_path_factory.mktemp("slide") / "case_ER.tif"
    write_pyramid(path, np.minimum(case.pixels(), control.pixels()), 0.5)
    return path


@pytest.fixture
def with_rois(tmp_path, prelabel):
    def run(slide, *features, options=()):
        return prelabel(slide, "--marker", "er", "--rois", save_regions(tmp_path / "rois.geojson", *features), *options)

    return run


def test_a_slide_without_regions_has_pieces_and_no_clinical_scores(slide, prelabel):
    result = prelabel(slide)
    assert result.row("tissue 1")["percent_positive"] == "0"
    assert float(result.row("tissue 2")["percent_positive"]) > 97
    assert int(result.row()["cells"]) == sum(int(row["cells"]) for row in result.rows[:-1])
    assert {row[column] for row in result.rows for column in CLINICAL} == {""}
    assert "--all-tumour" in result.out


def test_all_tumour_scores_and_says_that_pieces_disagree(slide, prelabel):
    row = prelabel(slide, "--all-tumour").row()
    assert row["status"] == "positive"
    assert "regions_disagree" in row["flags"]


def test_a_large_plain_picture_is_a_slide(tmp_path, mixed, prelabel):
    pixels = np.full((4200, 4200, 3), 243, np.uint8)
    pixels[:512, :512] = mixed.pixels()
    assert prelabel(save_field(tmp_path / "a.tif", pixels), "--marker", "er").row()["allred"] == ""


@pytest.mark.parametrize(
    "tumour", [feature(CASE, kind="Tumor"), feature(CASE, kind="TUMOUR"), feature(shapely.box(0, 0, 1900, 1300))]
)
def test_a_control_never_turns_a_negative_case_positive(tumour, slide, with_rois):
    result = with_rois(slide, tumour, feature(CONTROL, "core", "Control"))
    assert (result.row()["status"], result.row()["allred"]) == ("negative", "0")
    assert float(result.row("core")["percent_positive"]) > 97
    assert {result.row("core")[column] for column in CLINICAL} == {""}


@pytest.mark.parametrize(
    "regions",
    [
        [
            feature(shapely.box(900, 300, 1700, 700), kind="Tumor"),
            feature(shapely.box(1300, 0, 1900, 1300), kind="Control"),
        ],
        [feature(CASE), feature(CONTROL, kind="Tumor: DCIS")],
        [feature(CASE), feature(CONTROL, "pos. control")],
    ],
)
def test_what_is_not_tumour_stays_out_however_it_is_marked(regions, slide, with_rois):
    assert with_rois(slide, *regions).row()["status"] == "negative"


def test_tumour_drawn_inside_stroma_is_still_tumour(slide, with_rois):
    result = with_rois(slide, feature(shapely.box(0, 0, 1900, 1300), "around", "Stroma"), feature(CONTROL, "nest"))
    assert (
        result.row()["cells"] == result.row("nest")["cells"] == str(np.count_nonzero(result.cells["region"] == "nest"))
    )
    assert result.row()["allred"] == "8"


def test_roi_class_chooses_the_tumour(slide, with_rois):
    regions = feature(CASE, "a", "Invasive"), feature(CONTROL, "b")
    result = with_rois(slide, *regions, options=["--roi-class", "invasive"])
    assert [(row["region"], row["status"]) for row in result.rows] == [("a", "negative"), ("all", "negative")]
    assert "Invasive" in with_rois(slide, *regions, options=["--roi-class", "typo"]).err


def test_nuclei_belong_by_centre_and_count_once(field, prelabel, with_rois):
    everything = prelabel(field, "--marker", "er")
    shapes = {
        "holed": shapely.box(20, 20, 330, 330).difference(shapely.Point(150, 150).buffer(70)),
        "parts": shapely.MultiPolygon([shapely.box(250, 250, 600, 400), shapely.box(-50, 420, 100, 500)]),
    }
    result = with_rois(field, *(feature(shape, name) for name, shape in shapes.items()))
    inside = {name: shapely.contains_xy(shape, *everything.centres.T) for name, shape in shapes.items()}
    assert (inside["holed"] & inside["parts"]).any()
    inside["all"] = inside["holed"] | inside["parts"]
    assert {row["region"]: int(row["cells"]) for row in result.rows} == {
        name: mask.sum() for name, mask in inside.items()
    }
    assert sorted(result.cells["dab"]) == sorted(everything.cells["dab"][inside["all"]])
    assert float(result.row("holed")["area_mm2"]) == pytest.approx(shapes["holed"].area * 0.25e-6, rel=0.02)


def test_a_regions_result_does_not_depend_on_the_others(slide, with_rois):
    small = feature(shapely.box(1500, 400, 1700, 560), "small")
    assert with_rois(slide, small).row("small") == with_rois(slide, small, feature(CASE)).row("small")


def test_ignore_regions_are_cut_out(slide, with_rois):
    result = with_rois(slide, feature(shapely.box(0, 0, 1900, 1300), "box"), feature(CONTROL, kind="Ignore*"))
    assert [(row["region"], row["percent_positive"]) for row in result.rows] == [("box", "0"), ("all", "0")]


def test_a_region_on_glass_has_no_score(slide, with_rois):
    row = with_rois(slide, feature(shapely.box(1400, 1000, 1800, 1250))).row()
    assert (row["cells"], row["allred"], row["area_mm2"]) == ("0", "", "0")


def test_regions_of_another_slide_are_refused(field, with_rois):
    result = with_rois(field, feature(shapely.box(5000, 5000, 6000, 6000)))
    assert result.status == 2
    assert "outside" in result.err


def test_region_names_are_unique(field, with_rois):
    boxes = [shapely.box(100 * index, 0, 100 * index + 90, 500) for index in range(3)]
    result = with_rois(field, *map(feature, boxes, ["all", "a", "a"], strict=True))
    assert [row["region"] for row in result.rows] == ["all (2)", "a", "a (2)", "all"]


def test_a_folder_of_regions_is_matched_by_name(tmp_path, mixed, prelabel):
    for name in ("One.png", "two.png"):
        save_field(tmp_path / "slides" / name, mixed.pixels())
    save_regions(tmp_path / "rois" / "one.GeoJSON", feature(shapely.box(0, 0, 200, 200)))
    result = prelabel(tmp_path / "slides", "--rois", tmp_path / "rois", "--marker", "er")
    assert result.row(slide="One.png")["allred"] != ""
    assert result.row(slide="two.png")["allred"] == ""
    assert "no_roi_file" in result.row(slide="two.png")["flags"]
    save_field(tmp_path / "slides" / "one.tif", mixed.pixels())
    assert "fits both" in prelabel(tmp_path / "slides", "--rois", tmp_path / "rois").err


def test_ki67_hot_spot_lies_on_the_hot_area(tmp_path, prelabel):
    hot = disc((1400, 1400), 950, 450, 380)
    pixels = np.minimum(tissue(hot, shares=(0.3, 0, 0, 0.7)).pixels(), tissue(~hot, shares=(0.95, 0, 0, 0.05)).pixels())
    row = prelabel(save_field(tmp_path / "Ki-67.png", pixels)).row()
    assert (row["marker"], row["status"], row["allred"]) == ("ki67", "intermediate", "")
    assert float(row["hot_spot_percent"]) == pytest.approx(70, abs=6)
    assert (int(row["hot_spot_x"]), int(row["hot_spot_y"])) == pytest.approx((950, 450), abs=70)


@pytest.mark.parametrize("mpp", [0.5, 0.44])
def test_no_nucleus_is_cut_doubled_or_lost_at_a_seam(mpp, slide, prelabel):
    results = [
        prelabel(slide, "--mpp", mpp, "--tile-size", size, "--workers", workers)
        for size, workers in ((2048, 1), (128, 3), (333, 2))
    ]
    for result in results[1:]:
        assert_same_nuclei(result.centres, results[0].centres, within=0.5, share=0.998)
        assert result.cells["area_um2"].sum() == pytest.approx(results[0].cells["area_um2"].sum(), rel=1e-3)


def test_real_tissue_is_the_same_in_any_tiling(data, prelabel):
    small, large = (
        prelabel(data / "wsi_formats" / "CMU-1-Small-Region.svs", "--tile-size", size) for size in (160, 2048)
    )
    assert_same_nuclei(small.centres, large.centres, within=0.01, share=0.998)


def test_outlines_are_valid_and_inside_the_picture(mixed, tmp_path, prelabel):
    result = prelabel(save_field(tmp_path / "a.png", mixed.pixels()[17:407, 21:333]), "--marker", "er")
    outlines = shapely.from_wkb(result.cells["geometry"])
    assert shapely.is_valid(outlines).all()
    assert shapely.total_bounds(outlines) == pytest.approx([0, 0, 312, 390], abs=1e-9)
    assert shapely.get_coordinates(shapely.centroid(outlines)) == pytest.approx(result.centres)
    assert shapely.area(outlines) / 4 == pytest.approx(result.cells["area_um2"])
    features = json.loads(result.file("cells.geojson").read_text())["features"]
    names = {"negative": "Negative", "weak": "1+", "moderate": "2+", "strong": "3+"}
    assert [item["properties"]["classification"]["name"] for item in features] == [
        names[name] for name in result.cells["class"]
    ]
