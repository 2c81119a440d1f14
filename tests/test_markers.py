"""HER2 and lymphocytes: from drawn cells and real patches to scores, on both platforms."""

import csv
import json
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import spearmanr

import histolink
from cytomine_support import nuclei
from histolink.agreement.matching import match_points
from histolink.kinds import MEMBRANE
from histolink.markers.names import guess_marker
from histolink.slides.synthetic import ringed_cells, write_pyramid
from pathologist import Pathologist, builder, make_project
from support import feature, save_field, save_regions, snapshot

GRID = np.mgrid[50:560:84, 50:560:84].reshape(2, -1).T + 0.0
SMALL = (2.8, 3.5)
"""The radii of a lymphocyte's nucleus and ring."""


def cells(completeness, dab, centres=GRID, **options):
    return ringed_cells((604, 604), 0.25, centres, completeness, dab, **options)


@pytest.fixture
def analyse(tmp_path, prelabel):
    def run(drawn, marker, *options, out=None):
        pixels = drawn if isinstance(drawn, np.ndarray) else drawn.pixels()
        return prelabel(save_field(tmp_path / "field.png", pixels, 0.25), "--marker", marker, *options, out=out)

    return run


def in_drawn_order(result, column, centres=GRID):
    matching = match_points(result.centres, centres, 12)
    assert matching.f1 == 1
    return result.cells[column][matching.found[np.argsort(matching.reference)]]


@pytest.mark.parametrize(("dab", "cytoplasm"), [(0.15, 0), (0.4, 0.15), (1.2, 0.4)])
def test_completeness_is_within_a_twentieth(dab, cytoplasm, analyse):
    shares = np.resize(np.linspace(0, 1, 11), len(GRID))
    result = analyse(cells(shares, dab, cytoplasm=cytoplasm), "her2")
    assert np.quantile(abs(in_drawn_order(result, "completeness") - shares), 0.95) <= 0.05
    assert float(result.row()["mean_completeness"]) == pytest.approx(shares.mean(), abs=0.025)
    assert in_drawn_order(result, "area_um2")[shares == 1] == pytest.approx(np.pi * 8**2, rel=0.08)
    assert in_drawn_order(result, "intensity")[shares == 1] == pytest.approx(dab, rel=0.2)


@pytest.mark.parametrize(
    ("completeness", "dab", "expected"),
    [
        (0, 0, ("0", "negative", "HER2-null")),
        (np.where(np.arange(49) < 3, 0.5, 0), 0.15, ("0", "negative", "HER2-ultralow")),
        (0.5, 0.15, ("1+", "negative", "HER2-low")),
        (1, 0.4, ("2+", "equivocal", "HER2-low unless amplified")),
        (0.62, 1.2, ("2+", "equivocal", "HER2-low unless amplified")),
        (1, 1.2, ("3+", "positive", "HER2-positive")),
    ],
)
def test_each_pattern_gets_its_score(completeness, dab, expected, analyse):
    row = analyse(cells(completeness, dab), "her2").row()
    assert (row["her2_score"], row["status"], row["her2_category"]) == expected
    assert ("needs_ish" in row["flags"]) == (expected[0] == "2+")
    assert row["allred"] == row["h_score"] == ""


@pytest.mark.parametrize("amount", [0.3, 0.9])
def test_brown_cytoplasm_is_no_membrane(amount, analyse):
    drawn = cells(0, 0, cytoplasm=amount)
    around_nuclei = drawn.dab * cv2.GaussianBlur((drawn.labels == 0).astype(np.float32), (0, 0), 1.2)
    grainy = around_nuclei * (1 + 0.1 * np.random.default_rng(0).standard_normal(drawn.dab.shape, np.float32))
    row = analyse(replace(drawn, dab=grainy), "her2").row()
    assert (row["cells"], row["her2_score"]) == ("49", "0")


@pytest.mark.parametrize("grain", [0, 0.3])
def test_brown_cytoplasm_round_an_off_centre_nucleus_is_no_membrane(grain, analyse):
    drawn, dab = cells(0, 0), np.zeros((604, 604), np.float32)
    for number, (x, y) in enumerate(GRID.astype(int).tolist()):
        cv2.ellipse(dab, (x + 5, y), (36, 29), 37 * number, 0, 360, (0.5,), cv2.FILLED)
    dab *= (drawn.labels == 0) * (1 + grain * np.random.default_rng(0).standard_normal(dab.shape, np.float32))
    row = analyse(replace(drawn, dab=cv2.GaussianBlur(dab, (0, 0), 1.5)), "her2").row()
    assert (row["cells"], row["her2_score"], float(row["mean_completeness"]) < 0.05) == ("49", "0", True)


@pytest.mark.parametrize("pitch_um", [16, 22])
def test_shared_membranes_are_complete_into_their_corners(pitch_um, analyse):
    columns, rows = np.mgrid[-1:16, -1:16].reshape(2, -1)
    lattice = 4 * pitch_um * np.column_stack([columns + rows % 2 / 2, 0.87 * rows])
    walls = np.zeros((604, 604), np.float32)
    for edge in shapely.voronoi_polygons(shapely.multipoints(lattice), only_edges=True).geoms:
        cv2.polylines(walls, [shapely.get_coordinates(edge).round().astype(np.int32)], False, (0.5,), 3)
    centres = lattice[(abs(lattice - 302) < 240).all(axis=1)]
    centres += np.random.default_rng(0).uniform(-4, 4, centres.shape)
    drawn = replace(cells(0, 0, centres, radii_um=(3.2, 4)), dab=cv2.GaussianBlur(walls, (0, 0), 1))
    result = analyse(drawn, "her2")
    assert set(in_drawn_order(result, "class", centres)) == {"2+"}
    assert float(result.row()["mean_completeness"]) >= 0.97


def test_nuclei_under_dense_stain_are_found(analyse):
    result = analyse(cells(1, 1.6, cytoplasm=1.0), "her2")
    assert set(in_drawn_order(result, "class")) == {"3+"}


def test_a_red_chromogen_is_refused(analyse):
    assert analyse(cells(1, 0.8).pixels(chromogen=(0.21, 0.85, 0.48)), "her2").status == 2


@pytest.mark.parametrize(
    ("counts", "score", "flag"),
    [
        ((890, 0, 0, 110), "3+", None),
        ((900, 0, 0, 100), "2+", "unusual_pattern"),
        ((880, 0, 60, 60), "2+", "needs_ish"),
        ((900, 0, 100, 0), "0", "near_cutoff"),
        ((850, 100, 50, 0), "1+", None),
        ((999, 0, 0, 1), "0", "few_intense_cells"),
    ],
)
def test_the_ten_percent_rules(counts, score, flag):
    scored = histolink.score_counts(
        **dict(zip(("negative", "weak", "moderate", "strong"), counts, strict=True)), marker="her2"
    )
    assert scored.her2_score == score
    assert flag in (None, *scored.flags)


@given(st.lists(st.integers(0, 60), min_size=4, max_size=4), st.integers(0, 2))
def test_a_stronger_cell_never_lowers_the_score(counts, grade):
    def score():
        named = dict(zip(("negative", "weak", "moderate", "strong"), counts, strict=True))
        return histolink.score_counts(**named, marker="her2").her2_score

    counts[grade] += 1
    before = score()
    counts[grade] -= 1
    counts[grade + 1] += 1
    assert score() >= before


def test_the_published_method_needs_centres_for_a_score(analyse, tmp_path):
    def drawn(completeness, dab):
        return cells(completeness, dab, radii_um=(4.5, 5.8))

    assert analyse(drawn(0, 0), "her2", "--profile", "published").row()["her2_score"] == "0"
    patterns = {"1+": (0.4, 0.3), "2+": (1, 0.4), "3+": (1, 1.2)}
    rows = [analyse(drawn(*own), "her2", "--profile", "published").row() for own in patterns.values()]
    assert all(row["her2_score"] == "" and "not_calibrated" in row["flags"] and row["cells"] == "49" for row in rows)
    assert [float(row["mean_completeness"]) for row in rows] == pytest.approx([0.4, 1, 1], abs=0.1)
    centres = [float(row[name]) for row in rows for name in ("mean_completeness", "mean_intensity")]
    (tmp_path / "lab.toml").write_text(f'[her2]\nmethod = "published"\nmembrane_centres = {centres}')
    for score, (completeness, dab) in patterns.items():
        result = analyse(drawn(0.95 * completeness, 1.1 * dab), "her2", "--profile", tmp_path / "lab.toml")
        assert result.row()["her2_score"] == score
    # Membranes far outside the window are still seen.
    for dab in (0.4, 1.2):
        assert analyse(cells(1, dab), "her2", "--profile", tmp_path / "lab.toml").row()["her2_score"] in ("2+", "3+")


def test_lymphocytes_are_counted_apart_from_other_nuclei_large_cells_and_deposits(analyse):
    cluster = np.mgrid[330:540:31, 60:240:31].reshape(2, -1).T + 0.0
    scattered = GRID[GRID[:, 0] < 260]
    is_stained = np.arange(len(scattered)) % 3 == 0
    small = cells(
        1, np.append(0.9 * is_stained, np.full(len(cluster), 0.9)), np.vstack([scattered, cluster]), radii_um=SMALL
    )
    large = cells(1, 0.9, np.array([[380.0, 380]]), radii_um=(6.5, 7.3))
    deposits = np.zeros_like(small.dab)
    for centre, radius in (((500, 360), 14), ((400, 520), 40), ((520, 500), 4)):
        cv2.circle(deposits, centre, radius, (1.0,), cv2.FILLED)
    blue = np.maximum(small.haematoxylin, large.haematoxylin)
    row = analyse(replace(small, haematoxylin=blue, dab=small.dab + large.dab + deposits), "til").row()
    assert int(row["lymphocytes"]) == is_stained.sum() + len(cluster)
    assert float(row["lymphocytes_per_mm2"]) == pytest.approx(
        int(row["lymphocytes"]) / float(row["area_mm2"]), rel=1e-3
    )
    assert row["status"] == row["percent_positive"] == ""


@pytest.mark.parametrize(("marker", "column"), [("her2", "her2_score"), ("til", "lymphocytes_per_mm2")])
def test_a_region_with_no_cells_has_no_score(marker, column, analyse, tmp_path):
    regions = feature(shapely.box(0, 0, 300, 604), "cells"), feature(shapely.box(400, 0, 604, 604), "empty")
    drawn = cells(0, 0, GRID[GRID[:, 0] < 260])
    result = analyse(drawn, marker, "--rois", save_regions(tmp_path / "rois.geojson", *regions))
    assert (result.row("cells")[column], result.row("empty")[column]) == ("0", "")
    assert "no_cells" in result.row("empty")["flags"]


@pytest.mark.parametrize(
    ("marker", "radii", "setting"),
    [("her2", (4, 8), "membrane_intense = 0.3"), ("til", SMALL, "lymphocyte_dab = 0.8")],
)
def test_tiles_and_rescoring_change_nothing(marker, radii, setting, analyse, tmp_path, command):
    drawn = cells(1, np.resize([0, 0.5, 1.2], len(GRID)), radii_um=radii)
    (profile := tmp_path / "lab.toml").write_text(setting)
    first, fresh = analyse(drawn, marker, "--tile-size", 128), analyse(drawn, marker, "--profile", profile)
    assert first.rows != fresh.rows
    command("rescore", first.folder, "--profile", profile)
    for rescored, row in zip(first.rows, fresh.rows, strict=True):
        # A membrane may reach past a tile's halo.
        for name in ("mean_completeness", "mean_intensity"):
            assert float(rescored.pop(name) or 0) == pytest.approx(float(row.pop(name) or 0), abs=1e-4)
        assert rescored == row
    assert in_drawn_order(first, "class").tolist() == in_drawn_order(fresh, "class").tolist()
    names = {
        own["properties"]["classification"]["name"]
        for own in json.loads(first.file("cells.geojson").read_bytes())["features"]
    }
    assert names == {"Negative", "3+" if marker == "her2" else "Lymphocyte"}


@pytest.mark.parametrize(
    ("name", "marker"),
    [("B1_HER2", "her2"), ("b1 c-erbB-2", "her2"), ("B1-CD8", "til"), ("cd3_b1", "til")]
    + [(name, "none") for name in ("B1_CD34", "B1 HER2 FISH", "B1_CD3_ER", "B1_CD138", "until")],
)
def test_the_marker_comes_from_the_name(name, marker):
    assert guess_marker(name)[0] == marker


PUSHED = [("her2", (4, 8), "3+", "strong"), ("til", SMALL, "Lymphocyte", "lymphocytes")]


@pytest.mark.parametrize(("marker", "radii", "name", "column"), PUSHED)
def test_through_qupath(marker, radii, name, column, tmp_path, qupath, prelabel):
    write_pyramid(slide := tmp_path / "case.tif", cells(1, np.resize([0, 1.2], 49), radii_um=radii).pixels(), 0.25)
    person = make_project(tmp_path / "project", builder(slide, (604, 604), 0.25), metadata={"Marker": marker})
    person.draw("tumour", shapely.box(0, 0, 604, 604))
    assert qupath("sync", person.project).row()[column] == "24"
    assert Counter(item.class_name for item in person.detections.values()) == {"Negative": 25, name: 24}
    annotation = person.annotation("tumour")[1]
    assert (
        annotation.metadata.get("histolink: HER2 score") == "3+"
        or annotation.measurements["histolink: Lymphocytes"] == 24
    )
    before = snapshot(person.project)
    assert qupath("sync", person.project, "-o", tmp_path / "elsewhere").row()[column] == "24"
    assert snapshot(person.project) == before

    person.change(
        next(row for row, item in person.detections.items() if item.class_name == "Negative"), class_name=name
    )
    row = qupath("sync", person.project).row()
    assert (row[column], row["cells"], "corrected" in row["flags"]) == ("25", "49", True)
    assert (row["mean_completeness"] != "") == (marker == "her2")
    [classes] = qupath("pull", person.project, "-o", tmp_path / "data").folder.glob("classes/*.csv")
    assert classes.read_text().count(f",{name.lower()},") == 25

    qupath("create", prelabel(slide, "--marker", marker, "--all-tumour").folder, "-o", tmp_path / "new")
    assert Counter(item.class_name for item in Pathologist(tmp_path / "new").detections.values())[name] == 24


@pytest.mark.parametrize(("marker", "radii", "name", "column"), PUSHED)
def test_through_cytomine(marker, radii, name, column, site, cytomine):
    image = site.add_image("case.svs", cells(1, np.resize([0, 1.2], 49), radii_um=radii).pixels(), 0.25)
    site.draw(image, shapely.box(1, 1, 603, 603))
    options = "--image", image["id"]
    assert cytomine("sync", "--marker", marker, *options).row()[column] == "24"
    terms = [site.terms[item["given"][0][0]]["name"] for item in nuclei(site)]
    assert Counter(terms) == {"Negative": 25, name: 24}
    nuclei(site)[terms.index("Negative")]["given"] = [(site.term(name), site.ann["id"])]
    site.draw(image, shapely.Point(92, 92), name)
    result = cytomine("sync", *options)
    assert (result.row()[column], len(nuclei(site))) == ("26", 49)
    assert "nuclei unchanged" in result.out


@pytest.fixture(params=["qupath", "cytomine"])
def platform(request, tmp_path):
    """A tumour of 24 stained and 25 unstained small cells, and what a person can do to it."""
    pixels, whole = cells(1, np.resize([0, 1.2], 49), radii_um=SMALL).pixels(), shapely.box(1, 1, 603, 603)
    run = request.getfixturevalue(request.param)
    if request.param == "qupath":
        write_pyramid(slide := tmp_path / "case.tif", pixels, 0.25)
        person = make_project(tmp_path / "project", builder(slide, (604, 604), 0.25))
        person.draw("tumour", whole)
        folders = (tmp_path / f"machine{number}" for number in range(10))
        return SimpleNamespace(
            sync=lambda *options, status=0: run("sync", person.project, "-o", next(folders), "--marker", *options),
            review=lambda: person.mark_reviewed("tumour"),
            mark=lambda name: person.draw("mark", shapely.Point(92, 92).buffer(9), name),
            state=lambda: snapshot(person.project),
            shown=lambda: len(person.detections),
        )
    site = request.getfixturevalue("site")
    region = site.draw(image := site.add_image("case.svs", pixels, 0.25), whole)
    return SimpleNamespace(
        sync=lambda *options, status=0: run("sync", "--image", image["id"], "--marker", *options, status=status),
        review=lambda: site.review(region),
        mark=lambda name: site.draw(image, shapely.Point(92, 92), name),
        state=lambda: site.writes,
        shown=lambda: len(nuclei(site)),
    )


def test_untouched_cells_follow_the_marker(platform):
    for marker in ("er", "her2", "til", "her2", "none", "til"):
        row = platform.sync(marker).row()
        assert (row["marker"], row["cells"], platform.shown()) == (marker, "49", 49)
        assert "corrected" not in row["flags"]
    assert row["lymphocytes"] == "24"


@pytest.mark.parametrize(("first", "second"), [("er", "her2"), ("her2", "til"), ("til", "ki67")])
def test_reviewed_cells_are_not_scored_as_another_kind(first, second, platform):
    platform.sync(first)
    platform.review()
    before, result = platform.state(), platform.sync(second, status=1)
    assert (result.status, "take the reviewed mark off" in result.err, platform.state()) == (1, True, before)


def test_corrections_pass_to_another_kind_only_on_request(platform):
    platform.sync("til")
    platform.mark("Lymphocyte")
    before, result = platform.state(), platform.sync("her2", status=1)
    assert (result.status, "--marker none first" in result.err, platform.state()) == (1, True, before)
    platform.sync("none")
    assert platform.sync("her2").row()["cells"] == "49"
    platform.sync("none")
    assert platform.sync("til").row()["lymphocytes"] == "25"


@pytest.mark.parametrize(
    ("marker", "settings", "changes"),
    [
        ("her2", "", "membrane_intense = 1.5"),
        ("her2", "method = 'published'\nmembrane_centres = [0.4, 0.3, 1, 0.5, 1, 0.9]", "min_cells = 10"),
        ("til", "", "lymphocyte_dab = 0.3\nlymphocyte_largest = 70"),
    ],
    ids=["her2", "published", "til"],
)
def test_cells_that_stay_on_the_platform_keep_their_measurements(
    marker, settings, changes, platform, command, tmp_path
):
    def scores(result):
        row = result.row()
        counts = [row[name] for name in ("negative", "weak", "moderate", "strong", "her2_score", "lymphocytes")]
        return [*counts, *(pytest.approx(float(row[f"mean_{name}"] or 0), abs=1e-3) for name in MEMBRANE.readings[:2])]

    (before := tmp_path / "before.toml").write_text(f"[{marker}]\n{settings}")
    (after := tmp_path / "after.toml").write_text(f"[{marker}]\n{settings}\n{changes}")
    first, again = (platform.sync(marker, "--profile", before) for _ in range(2))
    assert scores(again) == scores(first)
    for result in (first, again):
        command("rescore", result.folder, "--profile", after)
    assert scores(again) == scores(first)


def scored_patches(folder, marker, mpp, prelabel):
    result = prelabel(folder / "images", "--marker", marker, "--mpp", mpp)
    with (folder / "manifest.csv").open(encoding="utf-8") as lines:
        return [(own["label"], result.row(slide=own["name"])) for own in csv.DictReader(lines)]


def test_real_her2_patches(data, prelabel):
    rows = scored_patches(data / "her2_warwick", "her2", 0.23, prelabel)
    errors = np.array([int(row["her2_score"][0]) - int(label[0]) for label, row in rows])
    assert np.sum(errors == 0) >= 12
    assert abs(errors).max() <= 1


def test_real_lymphocyte_patches(data, prelabel):
    rows = scored_patches(data / "lysto", "til", 0.25, prelabel)
    true, found = np.array([(int(label), int(row["lymphocytes"])) for label, row in rows]).T
    assert abs(found - true).mean() <= 2
    assert spearmanr(found, true)[0] >= 0.85
    assert found[true == 0].mean() <= 1
