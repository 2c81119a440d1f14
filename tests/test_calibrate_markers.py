"""`calibrate` for HER2 and lymphocytes, on drawn cells."""

import numpy as np
import pytest
import shapely
from PIL import Image

import histolink
from histolink import InputError, Profile
from histolink.dataset import read_dataset
from histolink.her2_score import LABELS
from histolink.profile import load_profiles
from histolink.slides.synthetic import ringed_cells, write_pyramid
from pathologist import builder, make_project
from support import save_dataset, save_field

SIZE = (210, 210)
CENTRES = np.mgrid[25:200:40, 25:200:40].reshape(2, -1).T + 0.0
PALE = np.array([0, 0.17, 0.3, 0.7])
"""The DAB of 0 to 3+ in a laboratory whose 3+ the default thresholds call 2+."""


def membranes(classes, seed=0, dab=PALE, radii=(4.0, 8.0)):
    classes = np.resize(classes, len(CENTRES))
    return ringed_cells(SIZE, 0.5, CENTRES, np.array([0, 0.6, 1, 1])[classes], dab[classes], radii, seed=seed)


def tight(score, seed=0):
    """With membranes inside the published method's window."""
    return membranes(score, seed, np.array([0, 0.2, 0.28, 0.5]), (4.5, 7.0))


def lymphocytes(count, seed=0):
    """The other cells have rings too, which the default threshold takes for stain."""
    dab = np.where(np.arange(len(CENTRES)) < count, 1.2, 0.6)
    return ringed_cells(SIZE, 0.5, CENTRES, 1, dab, (3.3, 3.8), seed=seed)


def scored(folder, fields, labels):
    """An image-level dataset."""
    for number, drawn in enumerate(fields):
        save_field(folder / "images" / f"s{number}.png", drawn.pixels())
    rows = [f"s{number}.png,{label},case{number},0.5" for number, label in enumerate(labels)]
    (folder / "manifest.csv").write_text("\n".join(["name,label,group,mpp", *rows]))
    return folder


def mark_pixels(folder, name, drawn):
    marks = np.select([drawn.dab > 0.7 * drawn.dab.max(), drawn.haematoxylin > 0.3, drawn.dab < 0.01], [1, 2, 3])
    (folder / "pixels").mkdir(exist_ok=True)
    Image.fromarray(marks.astype(np.uint8)).save(folder / "pixels" / f"{name}.png")


@pytest.mark.parametrize("points", [False, True])
def test_labelled_cells_set_the_membrane_thresholds(points, tmp_path, prelabel):
    names = np.resize(LABELS, len(CENTRES))
    fields = [membranes(range(4), seed) for seed in range(3)]
    folder = save_dataset(tmp_path / "set", [(own, names) for own in fields], points=points)
    result = histolink.calibrate(folder, tmp_path / "lab.toml", marker="her2")
    assert result.cross_validated.before["macro-F1"] < 0.8 < 0.95 < result.cross_validated.after["macro-F1"]
    assert load_profiles(result.output)["er"] == Profile()
    unseen = save_field(tmp_path / "new.png", membranes(3, 9).pixels())
    assert prelabel(unseen, "--marker", "her2", "--profile", result.output).row()["her2_score"] == "3+"


def test_scored_slides_set_the_membrane_thresholds_from_a_dataset_or_results(tmp_path, prelabel):
    scores = [0, 1, 2, 3] * 2
    folder = scored(tmp_path / "set", [membranes(own, seed) for seed, own in enumerate(scores)], scores)
    result = histolink.calibrate(folder, tmp_path / "lab.toml", marker="her2")
    before, after = (own["mean error of her2_score"] for own in result.cross_validated)
    assert after == 0 < before
    results = prelabel(folder / "images", "--marker", "her2").folder
    assert histolink.calibrate(results, tmp_path / "lab.toml", scores=folder / "manifest.csv").profile == result.profile

    status = ("negative", "negative", "equivocal", "positive")
    (table := tmp_path / "status.csv").write_text(
        "slide,HER2 status\n" + "".join(f"s{row},{status[own]}\n" for row, own in enumerate(scores))
    )
    result = histolink.calibrate(results, tmp_path / "lab.toml", scores=table)
    assert (result.undetermined, result.fitted.after) == (("membrane_faint",), {"mean error of her2_status": 0})
    with pytest.raises(InputError, match="with --marker her2 or til"):
        histolink.calibrate(folder, tmp_path / "lab.toml")


def test_the_published_method_is_fitted_to_marks_and_scores_together_or_in_turn(tmp_path, prelabel):
    scores = [1, 2, 3] * 2
    fields = [tight(own, seed) for seed, own in enumerate(scores)]
    folder, output = scored(tmp_path / "set", fields, [LABELS[own] for own in scores]), tmp_path / "lab.toml"

    def scores_with(profile):
        run = prelabel(folder / "images", "--marker", "her2", "--profile", profile)
        return run.folder, [row for row in run.rows if row["region"] == "all"]

    alone = histolink.calibrate(folder, output, marker="her2", profile="published")
    assert alone.profile.membrane_weights is None
    assert [row["her2_score"] for row in scores_with(output)[1]] == ["1+", "2+", "3+"] * 2

    for number in (1, 2, 4, 5):
        mark_pixels(folder, f"s{number}", fields[number])
    both = histolink.calibrate(folder, output, marker="her2", profile="published")
    assert min(both.fits[0].cross_validated.after.values()) > 0.9
    assert both.cross_validated.after["share exact"] == 1
    # The centres lie in the very features that the pipeline measures.
    features = [
        [float(row[name]) for name in ("mean_completeness", "mean_intensity")] for row in scores_with(output)[1]
    ]
    assert np.reshape(features, (2, 6)).mean(axis=0) == pytest.approx(both.profile.membrane_centres, abs=1e-4)

    (table := tmp_path / "scores.csv").write_text((folder / "manifest.csv").read_text())
    scored(folder, fields, [""] * 6)
    marks = histolink.calibrate(folder, output, marker="her2", profile=output)
    assert (marks.profile.membrane_weights, marks.profile.membrane_centres) == (both.profile.membrane_weights, None)
    results, rows = scores_with(output)
    assert "not_calibrated" in rows[0]["flags"]
    with pytest.raises(InputError, match="another membrane_"):
        histolink.calibrate(results, tmp_path / "other.toml", scores=table, profile="published")
    in_turn = histolink.calibrate(results, output, scores=table, profile=output)
    assert in_turn.profile.membrane_centres == pytest.approx(both.profile.membrane_centres, abs=1e-4)
    assert any("only the centres" in note for note in in_turn.notes)


def test_the_published_method_says_what_it_lacks(tmp_path):
    def refused(labels, message):
        folder = scored(tmp_path / "set", [tight(2)] * 3, labels)
        with pytest.raises(InputError, match=message):
            histolink.calibrate(folder, tmp_path / "lab.toml", marker="her2", profile="published")

    refused(["", "", ""], "has neither")
    refused(["0", "1+", "3+"], r"no usable slide is scored 2\+")
    refused(["1+", "2+", "HER2-low"], r"s2: the label 'HER2-low'.* 1\+ or 2\+")
    refused(["1+", "2+", "3+"], "intensity does not rise")
    (tmp_path / "set" / "pixels").mkdir()
    for value, message in ((1, "0 nucleus, 0 other"), (255, "holds 255")):
        Image.fromarray(np.full(SIZE, value, np.uint8)).save(tmp_path / "set" / "pixels" / "s0.png")
        refused(["", "", ""], message)


def test_a_class_that_one_group_holds_is_wrong_when_held_out(tmp_path):
    scores = [1, 1, 2, 2, 3]
    folder = scored(tmp_path / "set", [tight(own, seed) for seed, own in enumerate(scores)], scores)
    result = histolink.calibrate(folder, tmp_path / "lab.toml", marker="her2", profile="published")
    assert (result.fitted.after["share exact"], result.by_group["case4"].after["share exact"]) == (1, 0)
    assert any("Only one group is scored 3+" in note for note in result.notes)


@pytest.mark.parametrize("other", ["Negative", "left out"])
def test_lymphocyte_points_set_the_threshold(other, tmp_path):
    names = np.where(np.arange(len(CENTRES)) < 10, "Lymphocyte", other)
    folder = save_dataset(tmp_path / "set", [(lymphocytes(10, seed), names) for seed in range(2)], points=True)
    for path in (folder / "labels").iterdir():
        path.write_text("\n".join(line for line in path.read_text().splitlines() if "left out" not in line))
    result = histolink.calibrate(folder, tmp_path / "lab.toml", marker="til")
    assert result.cross_validated.before["macro-F1"] < 0.6 < 0.95 < result.cross_validated.after["macro-F1"]
    assert any("counts as negative" in note for note in result.notes) == (other == "left out")


def test_counts_set_the_lymphocyte_threshold(tmp_path, prelabel):
    counts = [0, 4, 9, 15]
    folder = scored(tmp_path / "set", [lymphocytes(own, own) for own in counts], counts)
    result = histolink.calibrate(folder, tmp_path / "lab.toml", marker="til")
    before, after = (own["mean error of lymphocytes"] for own in result.cross_validated)
    assert after < 1 < 10 < before
    results = prelabel(folder / "images", "--marker", "til").folder
    assert histolink.calibrate(results, tmp_path / "lab.toml", scores=folder / "manifest.csv").profile == result.profile
    (table := tmp_path / "tils.csv").write_text("slide,sTILs\ns0,5\ns1,10\ns2,30\ns3,60\n")
    with pytest.raises(InputError, match="not used: tils"):
        histolink.calibrate(results, tmp_path / "lab.toml", scores=table)


MARKS = {
    "Membrane": shapely.LineString([(20, 20.2), (120, 20.2)]),
    "Nucleus": shapely.box(60, 60, 70, 70),
    "Background": shapely.box(100, 100, 160, 160),
}


def assert_marks(folder):
    [field] = read_dataset(folder)
    assert np.bincount(field.marked_pixels().ravel())[1:] == pytest.approx([100, 100, 3600], abs=2)
    assert len(field.reference().classes) == 0


def test_a_qupath_pull_writes_marks_as_pixels_only(tmp_path, qupath):
    write_pyramid(slide := tmp_path / "case.tif", tight(3).pixels(), 0.5)
    person = make_project(tmp_path / "project", builder(slide, SIZE), metadata={"marker": "HER2"})
    person.draw("box", shapely.box(10, 10, 190, 190))
    for name, shape in MARKS.items():
        person.draw(name, shape, name)
    person.draw("stray", shapely.box(195, 195, 200, 200), "Nucleus")
    pulled = qupath("pull", person.project, "-o", tmp_path / "set")
    assert_marks(pulled.folder)
    assert "no region is drawn around them: 1" in pulled.err
    synced = qupath("sync", person.project)
    assert [(row["region"], "corrected" in row["flags"]) for row in synced.rows] == [("box", False), ("all", False)]


def test_a_cytomine_pull_writes_marks_as_pixels_only(site, cytomine):
    image = site.add_image("case_HER2.svs", tight(3).pixels(), 0.5)
    site.draw(image, shapely.box(10, 10, 190, 190))
    for name, shape in MARKS.items():
        site.draw(image, shape, name)
    assert_marks(cytomine("pull", "--image", image["id"]).folder)
