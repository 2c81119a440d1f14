import subprocess
import sys

import numpy as np
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st

from histolink.agreement.matching import match_outlines, match_points
from histolink.cells import areas_and_centres
from histolink.learn.crops import star_targets
from histolink.learn.recipe import training_fields
from histolink.segment import builtin
from histolink.segment.loading import load_engine
from histolink.segment.stars import RAYS, find_peaks, outlines_of, suppress_overlaps
from histolink.slides.light import balance


def test_targets_decode_back_to_the_nuclei(mixed):
    centredness, rays = star_targets(mixed.labels, 2)
    peaks = find_peaks(centredness, 0.99)
    polygons = shapely.polygons(outlines_of((peaks + 0.5) * 2, rays[peaks[:, 1], peaks[:, 0]]))
    assert len(match_outlines(polygons, mixed.labels, min_iou=0.85).found) == len(mixed.centres)


@given(st.integers(0, 1000))
def test_suppression_agrees_with_exact_overlaps(seed):
    rng = np.random.default_rng(seed)
    centres = rng.uniform(0, 150, (40, 2)).astype(np.float32)
    rays = (rng.uniform(3, 25, (40, 1)) * rng.uniform(0.95, 1.05, (40, RAYS))).astype(np.float32)
    keep = suppress_overlaps(centres, rays, rays.max(axis=1), 150, 0.4)
    stars = shapely.polygons(outlines_of(centres, rays))
    for index, star in enumerate(stars):
        better = stars[:index][keep[:index]]
        overlap = (shapely.area(shapely.intersection(star, better)) / np.minimum(star.area, shapely.area(better))).max(
            initial=0
        )
        assert overlap < 0.5 if keep[index] else overlap > 0.3


def test_a_plateau_has_one_peak():
    plateau = np.zeros((6, 6), np.float32)
    plateau[2:4, 2:4] = 1
    assert find_peaks(plateau, 0.5).tolist() == [[2, 2]]


def test_matching_is_one_to_one():
    matching = match_points(np.array([[0, 1.0], [0, 0.2], [9, 9]]), np.array([[0, 0.0], [30, 30]]), 2)
    assert (matching.found.tolist(), matching.reference.tolist(), matching.f1) == ([1], [0], 0.4)


def test_the_gpus_full_precision_weights_find_the_same_nuclei(mixed, monkeypatch):
    pixels = balance(mixed.pixels(), np.full(3, 243.0))
    small = load_engine().detect(pixels)
    monkeypatch.setattr(builtin, "EIGHT_BIT", builtin.FULL_PRECISION)
    full = load_engine().detect(pixels)
    assert match_points(areas_and_centres(full.outlines)[1], areas_and_centres(small.outlines)[1], 1).f1 > 0.98


def test_a_bad_model_folder_is_named(field, tmp_path, prelabel):
    result = prelabel(field, "--model", tmp_path)
    assert result.status == 2
    assert "not a usable model folder" in result.err


def test_the_training_command_learns_and_its_model_runs(data, mixed, field, tmp_path, prelabel):
    subprocess.run(
        [sys.executable, "-m", "histolink.learn", data, "-o", tmp_path / "model", "--steps", "120"], check=True
    )
    assert match_points(prelabel(field, "--model", tmp_path / "model").centres, mixed.centres, 4).f1 > 0.7


def test_training_reads_no_development_or_test_field(data):
    used = training_fields(data)
    assert {field.folder.name for field in used} == {"monuseg", "tnbc", "pannuke_breast", "deepliif_ki67"}
    assert not [
        field for field in used if field.split == "test" or field.group in ("patient09", "patient10", "patient11")
    ]


@pytest.mark.parametrize(
    ("code", "absent"),
    [
        ("from histolink.cli import _parser; _parser().format_help()", "numpy"),
        ("from histolink import score_counts; score_counts(weak=1)", "numpy"),
        ("from histolink import prelabel, demo, evaluate, train, export", "torch"),
        ("from histolink import prelabel, demo, evaluate, train, export", "tensorflow"),
    ],
)
def test_heavy_libraries_load_only_when_needed(code, absent):
    loaded = subprocess.check_output([sys.executable, "-c", f"{code}; import sys; print(*sys.modules)"], text=True)
    assert absent not in loaded.split()
