import json
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pytest
import shapely
from skimage.color import rgb2hed

from histolink.agreement.matching import match_outlines, match_points
from histolink.cells import CLASSES
from histolink.dataset import read_dataset
from histolink.slides.stains import DAB, Stains
from histolink.slides.synthetic import write_pyramid
from support import disc, feature, save_field, save_regions, tissue

FULL = np.ones((512, 512), bool)
NEGATIVE, WEAK, STRONG = (1, 0, 0, 0), (0, 1, 0, 0), (0, 0, 0, 1)
FAST_RED, AEC = (0.21, 0.85, 0.48), (0.27, 0.68, 0.68)


@pytest.fixture
def score(tmp_path, prelabel):
    def run(pixels, *options):
        return prelabel(save_field(tmp_path / "field.png", pixels), "--marker", "er", *options)

    return run


def share(result, name):
    return np.mean(result.cells["class"] == name)


def share_right(result, drawn):
    matching = match_points(result.centres, drawn.centres, 3)
    assert matching.f1 > 0.97
    return np.mean(result.cells["class"][matching.found] == np.array(CLASSES)[drawn.classes[matching.reference]])


def test_published_profile_is_the_published_rule(mixed, score):
    pixels = mixed.pixels(white=(225, 220, 205))
    cells = score(pixels, "--profile", "published").cells
    dab = rgb2hed(pixels)[..., 2]
    ys, xs = np.indices(dab.shape) + 0.5
    means = np.array(
        [dab[shapely.contains_xy(outline, xs, ys)].mean() for outline in shapely.from_wkb(cells["geometry"][:80])]
    )
    # Stored outlines are rounded, which can move one pixel across an edge.
    assert np.median(abs(cells["dab"][:80] - means)) < 1e-6
    assert cells["dab"][:80] == pytest.approx(means, rel=0.02)
    brightness = 1 - cells["dab"].astype(float)
    expected = np.select(
        [brightness < 0.89, brightness < 0.94, brightness < 0.975], ["strong", "moderate", "weak"], "negative"
    )
    assert list(cells["class"]) == list(expected)


def test_qupaths_deconvolution_is_reproduced_for_its_two_stains():
    reference = json.loads((Path(__file__).with_name("data") / "qupath" / "scoring.json").read_text())
    vectors = reference["stains"]
    stains = Stains((255, 255, 255), vectors["Hematoxylin"], vectors["DAB"])
    readable = [case for case in reference["deconvolution"] if min(case["rgb"]) >= 12]
    assert len(readable) == 9
    for case in readable:
        # QuPath's third vector is a residual where ours is eosin, so that part is taken off first.
        density = stains.density_table[case["rgb"], range(3)] - case["residual"] * np.array(vectors["Residual"])
        assert density @ stains.unmixing == pytest.approx([case["hematoxylin"], 0, case["dab"]], abs=1e-5)


def test_default_equals_published_on_a_clean_slide(mixed, score):
    pixels = mixed.pixels(white=(255, 255, 255))
    default, published = score(pixels), score(pixels, "--profile", "published")
    assert np.mean(default.cells["class"] == published.cells["class"]) >= 0.99
    assert default.cells["dab"] == pytest.approx(published.cells["dab"], abs=0.004)
    assert share_right(default, mixed) >= 0.98
    assert set(default.row()["flags"].split(";")) <= {"", "weak_staining"}


@pytest.mark.parametrize(
    "white", [(228, 224, 200), (190, 186, 192), (205, 222, 208), (215, 228, 245), (250, 228, 195), (130, 128, 125)]
)
def test_the_lamp_does_not_change_classes(white, mixed, score):
    assert share_right(score(mixed.pixels(white=white)), mixed) >= 0.97


@pytest.mark.parametrize("counterstain", [0.15, 0.4, 1.3])
def test_all_negative_tissue_gets_no_dab(counterstain, score):
    pixels = tissue(FULL, shares=NEGATIVE, counterstain=counterstain).pixels(white=(226, 222, 205))
    # Stray light in the scanner, which is what makes dark blue read as DAB.
    result = score((pixels * 0.92 + 18).astype(np.uint8))
    assert int(result.row()["cells"]) > 300
    assert (result.row()["percent_positive"], result.row()["allred"], result.row()["status"]) == ("0", "0", "negative")


@pytest.mark.parametrize(("counterstain", "stroma"), [(0.15, 1), (0.4, 1), (0.8, 1), (0.4, 0), (0.8, 0)])
def test_all_weak_tissue_keeps_its_dab(counterstain, stroma, score):
    weak = tissue(FULL, shares=WEAK, counterstain=counterstain)
    weak = replace(weak, haematoxylin=np.where(weak.dab > 0.01, 1, stroma).astype(np.float32) * weak.haematoxylin)
    assert share(score(weak.pixels()), "weak") >= 0.97


@pytest.mark.parametrize("between", [0, 0.3, 0.6])
def test_crowded_strong_tissue_stays_strong(between, score):
    crowded = tissue(FULL, shares=STRONG, spacing_um=8.6)
    result = score(replace(crowded, dab=np.maximum(crowded.dab, between)).pixels())
    assert int(result.row()["cells"]) > 0.9 * len(crowded.centres)
    assert share(result, "strong") >= 0.95
    assert result.row()["allred"] == "8"


def test_brown_cytoplasm_is_flagged_and_not_counted(score):
    drawn = tissue(FULL, shares=(0.8, 0, 0, 0.2))
    cytoplasm = cv2.GaussianBlur(np.where(drawn.labels > 0, 0.2, 0.4).astype(np.float32), (0, 0), 0.7)
    pixels = replace(drawn, dab=drawn.dab + cytoplasm).pixels()
    result = score(pixels)
    assert share_right(result, drawn) >= 0.98
    assert "brown_background" in result.row()["flags"]
    assert share(score(pixels, "--profile", "published"), "negative") < 0.2


@pytest.mark.parametrize(
    ("density", "size"),
    [
        ((1.6, 1.6, 1.6), "grains"),
        ((0.7, 0.7, 0.7), "grains"),
        ((0.45, 0.45, 0.45), "grains"),
        ((1.1, 1.2, 1.3), "grains"),
        ((1, 0.7, 0.15), "stroke"),
        ((0.1, 0.9, 0.8), "stroke"),
        ((0.6, 0.6, 0.6), "stroke"),
        ((1.2, 1.2, 1.2), "stroke"),
        ((0.9, 0.2, 0.6), "stroke"),
        ((0.9, 0.6, 0.1), "stroke"),
        ((0.1, 0.9, 0.7), "stroke"),
    ],
)
def test_pigment_and_pen_are_not_positives(density, size, score):
    pixels = tissue(FULL, shares=NEGATIVE).pixels()
    mark = np.zeros(FULL.shape, np.float32)
    if size == "stroke":
        cv2.line(mark, (60, 0), (200, 512), 1, 90)
    else:
        for centre in np.random.default_rng(0).integers(0, 512, (40, 2)).tolist():
            cv2.circle(mark, centre, 3 + centre[0] % 6, 1, -1)
    result = score((pixels * 10 ** -(cv2.GaussianBlur(mark, (0, 0), 1)[..., None] * density)).astype(np.uint8))
    assert result.status == 0, result.err
    assert result.row()["status"] == "negative"
    assert float(result.row()["percent_positive"]) < 0.7
    assert len(result.cells["id"]) == int(result.row()["cells"]) > 200


def test_excluded_objects_are_counted_and_kept_apart(score):
    drawn = tissue(FULL, shares=(0.9, 0, 0, 0.1))
    result = score(drawn.pixels(chromogen=(1.3, 1.3, 1.3)))
    assert int(result.row()["excluded"]) == pytest.approx(np.count_nonzero(drawn.classes), abs=2)
    assert "pigment_or_ink" in result.row()["flags"]
    assert result.file("excluded.parquet").is_file()


def test_a_fold_is_not_positive(score):
    layers = [tissue(FULL, shares=NEGATIVE, counterstain=0.6, seed=seed) for seed in range(3)]
    fold = np.zeros(FULL.shape, np.float32)
    fold[180:300] = 1
    folded = replace(
        layers[0], haematoxylin=layers[0].haematoxylin + fold * (layers[1].haematoxylin + layers[2].haematoxylin)
    )
    pixels = folded.pixels() * (1 - 0.35 * fold[..., None]) * 0.95 + 12
    assert float(score(pixels.astype(np.uint8)).row()["percent_positive"]) < 0.7


@pytest.mark.parametrize("chromogen", [FAST_RED, AEC])
@pytest.mark.parametrize("positive", [0.04, 0.5, 1])
@pytest.mark.parametrize("profile", ["default", "published"])
def test_red_chromogen_is_refused(chromogen, positive, profile, score):
    result = score(
        tissue(FULL, shares=(1 - positive, 0, 0, positive)).pixels(chromogen=chromogen), "--profile", profile
    )
    assert (result.status, result.rows) == (2, [])
    assert "red" in result.err


def test_a_grey_picture_is_outlined_but_not_scored(mixed, score):
    grey = cv2.cvtColor(mixed.pixels(), cv2.COLOR_RGB2GRAY)
    assert "no colour" in score(grey).err
    assert int(score(grey, "--marker", "none").row()["cells"]) > 250


def test_blur_is_flagged(mixed, score):
    assert "blurred" in score(cv2.GaussianBlur(mixed.pixels(), (0, 0), 3)).row()["flags"]


def test_the_profiles_white_and_stains_replace_the_estimate(tmp_path, score):
    (tmp_path / "lab.toml").write_text("white = [250, 250, 250]\nhaematoxylin = [0.6, 0.8, 0]\ndab = [0, 0.6, 0.8]")
    result = score(tissue(disc(FULL.shape, 256, 256, 200)).pixels(), "--profile", tmp_path / "lab.toml")
    assert json.loads(result.file("slide.json").read_text())["stains"] == {
        "white": [250] * 3,
        "haematoxylin": [0.6, 0.8, 0],
        "dab": [0, 0.6, 0.8],
    }


def test_real_he_is_refused_as_dab(data, prelabel):
    slides = [
        data / "wsi_formats" / "CMU-1-Small-Region.svs",
        *sorted((data / "pannuke_breast" / "images").iterdir())[:8],
    ]
    result = prelabel(*slides, "--marker", "er", "--mpp", 0.4)
    assert (result.status, result.err.count("H&E")) == (2, 9)


def test_real_brown_membranes_give_no_positive_nuclei(data, prelabel):
    rows = [
        row
        for row in prelabel(data / "breast_epcam_ihc" / "images", "--marker", "er", "--mpp", 0.5).rows
        if row["region"] == "all"
    ]
    assert len(rows) == 51
    assert sum(int(row["negative"]) for row in rows) / sum(int(row["cells"]) for row in rows) > 0.99


def test_real_pale_ki67_is_found_and_scored(data, prelabel):
    field = read_dataset(data / "glioma_ki67")[0]
    result = prelabel(field.image_path, "--marker", "ki67", "--mpp", field.mpp)
    assert match_outlines(shapely.from_wkb(result.cells["geometry"]), field.instances()).f1 > 0.72
    assert float(result.row()["percent_positive"]) == pytest.approx(100 * 297 / 551, abs=10)


def stained(drawn, haematoxylin):
    """The tissue under another laboratory's counterstain."""
    density = drawn.haematoxylin[..., None] * haematoxylin + drawn.dab[..., None] * DAB
    return (243 * 10**-density).astype(np.uint8)


@pytest.mark.parametrize("haematoxylin", [(0.72, 0.65, 0.24), (0.8, 0.56, 0.2), (0.5, 0.8, 0.33), (0.62, 0.66, 0.42)])
@pytest.mark.parametrize("shares", [NEGATIVE, (0.5, 0.5, 0, 0)])
def test_other_counterstains_neither_invent_nor_erase_weak_dab(haematoxylin, shares, score):
    drawn = tissue(FULL, shares=shares, counterstain=0.6)
    assert share_right(score(stained(drawn, haematoxylin)), drawn) >= 0.97


@pytest.mark.parametrize("ink", [(0.7, 0.42, 0.06), (0.8, 0.25, 0.4), (0.05, 0.7, 0.55)])
def test_pen_on_the_glass_changes_nothing(ink, tmp_path, prelabel):
    drawn = tissue(disc((900, 1900), 400, 400, 300), shares=(0.8, 0.2, 0, 0))
    pixels = drawn.pixels().astype(float)
    pixels[:, 1100:1700] *= 10 ** -(np.array(ink) * np.random.default_rng(0).normal(1, 0.1, (900, 600, 1)))
    write_pyramid(tmp_path / "a.tif", pixels.astype(np.uint8), 0.5)
    rois = save_regions(tmp_path / "a.geojson", feature(shapely.box(50, 50, 750, 750)))
    assert share_right(prelabel(tmp_path / "a.tif", "--marker", "er", "--rois", rois), drawn) >= 0.98
