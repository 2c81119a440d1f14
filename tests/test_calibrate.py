"""Thresholds are recovered from labels or scores, and profiles are written safely."""

import csv
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

import histolink
from histolink import InputError, Profile
from histolink.cells import CLASSES
from histolink.cli import main
from histolink.profile import load_profiles, profiles_text
from support import save_dataset, save_field, tissue

BINARY = ("negative", "positive", "positive", "positive")


def stained(strength, seed, shares=(0.4, 0.2, 0.2, 0.2)):
    """From a laboratory whose DAB is paler or darker than the default thresholds expect."""
    drawn = tissue(np.ones((256, 256), bool), seed=seed, shares=shares)
    return replace(drawn, dab=drawn.dab * np.float32(strength))


def dataset(folder, names, strength=0.5, count=3, **options):
    fields = [stained(strength, seed) for seed in range(count)]
    return save_dataset(folder / "set", [(own, np.array(names)[own.classes]) for own in fields], **options)


def test_graded_nuclei_set_all_three_thresholds(tmp_path, prelabel, capsys):
    profile = tmp_path / "lab.toml"
    assert main(["calibrate", str(dataset(tmp_path, CLASSES)), "-o", str(profile), "--marker", "er"]) == 0
    out = capsys.readouterr().out
    assert "Cross-validated: macro-F1" in out
    assert "  field2: macro-F1" in out
    assert "Allred" not in out
    assert load_profiles(profile)["pr"] == Profile()

    unseen = stained(0.5, seed=9)
    row = prelabel(save_field(tmp_path / "new.png", unseen.pixels()), "--marker", "er", "--profile", profile).row()
    assert [int(row[name]) for name in CLASSES] == pytest.approx(np.bincount(unseen.classes), abs=3)


def test_points_move_only_the_first_threshold_and_other_settings_stay(tmp_path):
    (start := tmp_path / "start.toml").write_text("strong = 0.2\nmin_cells = 7\n[pr]\nweak = 0.04")
    folder = dataset(tmp_path, BINARY, points=True, groups=["a"] * 3)
    result = histolink.calibrate(folder, tmp_path / "lab.toml", marker="ki67", profile=start)
    assert result.undetermined == ("moderate", "strong")
    assert result.cross_validated.before["macro-F1"] < 0.9 < 0.97 < result.cross_validated.after["macro-F1"]
    assert any("the one group 'a'" in note for note in result.notes)
    before = load_profiles(start)
    assert load_profiles(result.output) == before | {"ki67": replace(before["ki67"], weak=result.profile.weak)}


def test_a_threshold_stops_below_one_that_must_stay(tmp_path):
    folder = dataset(tmp_path, ("negative",) * 3 + ("positive",), strength=1, count=1)
    result = histolink.calibrate(folder, tmp_path / "lab.toml")
    assert result.profile.weak < result.profile.moderate == 0.06
    assert result.cross_validated is None
    assert any("weak would fit better at 0.1" in note for note in result.notes)


def test_each_group_is_judged_by_thresholds_fitted_without_it(tmp_path):
    drawn = stained(1, 0)
    readers = [BINARY, ("negative", "negative", "positive", "positive")]
    folder = save_dataset(tmp_path / "set", [(drawn, np.array(names)[drawn.classes]) for names in readers])
    by_group = histolink.calibrate(folder, tmp_path / "lab.toml").by_group
    assert by_group["field0"].before["macro-F1"] > 0.97
    assert max(own.after["macro-F1"] for own in by_group.values()) < 0.9


def test_labels_that_settle_nothing_are_refused(tmp_path):
    folder, output = dataset(tmp_path, ("positive",) * 4, count=1), tmp_path / "lab.toml"
    with pytest.raises(InputError, match="only one class"):
        histolink.calibrate(folder, output)
    rows = [f"{row},{BINARY[row % 2]},{'reader' if row < 5 else 'machine'}" for row in range(1, 60)]
    (folder / "classes" / "field0.csv").write_text("\n".join(["id,class,origin", *rows]))
    with pytest.raises(InputError, match=r"too few labels.*2 negative, 2 positive"):
        histolink.calibrate(folder, output)
    assert not output.exists()


def test_an_image_that_fails_is_listed_and_the_rest_are_used(tmp_path, capsys):
    folder = dataset(tmp_path, BINARY)
    Image.open(image := folder / "images" / "field1.png").convert("L").save(image)
    assert main(["calibrate", str(folder), "-o", str(tmp_path / "lab.toml")]) == 1
    assert "field1.png failed" in capsys.readouterr().err
    assert load_profiles(tmp_path / "lab.toml")["er"].weak < 0.025


def test_only_its_own_unedited_profile_is_replaced(tmp_path):
    folder, output = dataset(tmp_path, BINARY, count=1), tmp_path / "lab.toml"
    histolink.calibrate(folder, output)
    histolink.calibrate(folder, output, profile=output)
    output.write_text(edited := output.read_text() + "min_cells = 5\n")
    for path in (output, folder, folder / "manifest.csv", folder / "images" / "field0.png"):
        with pytest.raises(InputError, match="not written by calibrate"):
            histolink.calibrate(folder, path)
    assert output.read_text() == edited


def test_profiles_survive_being_written(tmp_path):
    text = 'method = "published"\ncheck_stain = false\n[none]\nwhite = [240, 238, 230]\n[er]\nstrong = 0.3'
    (path := tmp_path / "lab.toml").write_text(text)
    profiles = load_profiles(path)
    path.write_text(profiles_text(profiles))
    assert load_profiles(path) == profiles


def test_slide_scores_alone_set_the_thresholds_that_they_bear_on(tmp_path, prelabel):
    truth = []
    for seed, shares in enumerate([(7, 1, 1, 1), (2, 6, 1, 1), (3, 1, 5, 1), (1, 1, 2, 6), (5, 3, 2, 0)]):
        drawn = stained(0.5, seed, np.array(shares) / 10)
        save_field(tmp_path / "slides" / f"case{seed}.png", drawn.pixels())
        truth.append((f"case{seed}.png", "A", 100 * (drawn.classes > 0).mean(), 100 * drawn.classes.mean()))
    results = prelabel(tmp_path / "slides", "--marker", "er").folder

    def calibrated(columns, slides=5, **options):
        with (table := tmp_path / "scores.csv").open("w", newline="") as file:
            rows = [("slide", "reader", "percent_positive", "h_score"), *truth[:slides]]
            csv.writer(file).writerows(row[:columns] for row in rows)
        return histolink.calibrate(results, tmp_path / "lab.toml", scores=table, **options)

    assert calibrated(3).undetermined == ("moderate", "strong")
    (allred := tmp_path / "allred.csv").write_text(
        "slide,reader,allred,status\n"
        + "".join(f"case{seed}.png,A,{total},positive\n" for seed, total in enumerate((5, 6, 7, 8, 5)))
    )
    before, after = histolink.calibrate(results, tmp_path / "lab.toml", scores=allred).fitted
    assert after["mean error of allred"] < before["mean error of allred"]
    assert after["mean error of status"] == 0
    result = calibrated(4)
    before, after = (figures["mean error of h_score"] for figures in result.cross_validated)
    assert after < 8 < 40 < before
    assert load_profiles(result.output)["er"] == result.profile
    with pytest.raises(InputError, match="too few slides"):
        calibrated(4, slides=3)
    with pytest.raises(InputError, match="another method"):
        calibrated(4, profile="published")
    with pytest.raises(InputError, match="--scores"):
        histolink.calibrate(results, tmp_path / "lab.toml")
