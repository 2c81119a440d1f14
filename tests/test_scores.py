import csv
import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest

from histolink import InputError, Profile, score_counts
from histolink.cells import CLASSES
from histolink.markers.hotspot import find_hot_spot
from histolink.results.report import percent_text

DATA = Path(__file__).with_name("data")
counts = st.fixed_dictionaries(dict.fromkeys(CLASSES, st.integers(0, 500))).filter(lambda c: any(c.values()))


@pytest.mark.parametrize(
    "row", list(csv.DictReader((DATA / "pr_table9.csv").read_text().splitlines())), ids=lambda row: row["image"]
)
def test_published_allred_table(row):
    score = score_counts(**{name: int(row[name]) for name in CLASSES}, marker="pr")
    # The paper prints proportion 5 for row 50, against its own rule: 66.08% is a 4.
    expected = (
        (4, 3, 7) if row["image"] == "50" else tuple(int(row[name]) for name in ("proportion", "intensity", "allred"))
    )
    assert (score.allred_proportion, score.allred_intensity, score.allred) == expected


@pytest.mark.parametrize(
    "case",
    json.loads((DATA / "qupath" / "scoring.json").read_text())["scores"][1:],
    ids=lambda case: str(case["counts"]),
)
def test_qupath_scores(case):
    profile = Profile(allred_intensity="average", low_positive_floor=case["minPercent"])
    score = score_counts(**dict(zip(CLASSES, case["counts"], strict=True)), profile=profile)
    # QuPath puts exactly 10% and exactly 2/3 on the other side of the published table's limits.
    difference = {10: -1, 200 / 3: 1}.get(score.percent_positive, 0)
    assert score.percent_positive == pytest.approx(case["positivePercent"])
    assert score.h_score == pytest.approx(case["hScore"])
    assert score.allred_proportion == case["allredProportion"] + difference
    assert score.allred_intensity == case["allredIntensity"]
    assert score.allred == case["allred"] + difference


def test_no_cells_is_no_score():
    score = score_counts()
    assert (score.percent_positive, score.allred, score.h_score, score.status) == (None,) * 4
    assert score.flags == ("no_cells",)


@pytest.mark.parametrize(
    ("marker", "positive", "status"),
    [
        *[("er", 9, "negative"), ("er", 10, "low positive"), ("er", 100, "low positive"), ("er", 101, "positive")],
        *[("pr", 9, "negative"), ("pr", 10, "positive")],
        *[("ki67", 50, "low"), ("ki67", 51, "intermediate"), ("ki67", 299, "intermediate"), ("ki67", 300, "high")],
    ],
)
def test_status_at_the_cut_offs(marker, positive, status):
    score = score_counts(negative=1000 - positive, strong=positive, marker=marker)
    assert score.status == status
    assert "near_cutoff" in score.flags


def test_allred_call_and_status_are_independent():
    score = score_counts(negative=995, moderate=5)
    assert (score.allred, score.allred_call, score.status) == (3, "positive", "negative")


def test_floor_is_off_by_default_and_flagged_when_it_acts():
    assert score_counts(negative=985, weak=15).status == "low positive"
    floored = score_counts(negative=985, weak=15, profile=Profile(low_positive_floor=2))
    assert (floored.status, floored.allred, floored.percent_positive) == ("negative", 0, 1.5)
    assert "below_floor" in floored.flags


def test_flags_for_few_cells_and_low_positive():
    assert {"few_cells", "low_positive"} <= set(score_counts(negative=57, strong=3).flags)
    assert score_counts(negative=500, strong=500).flags == ()


@pytest.mark.parametrize("bad", [-1, 2.5, "3", None])
def test_counts_must_be_whole(bad):
    with pytest.raises(InputError, match="whole numbers"):
        score_counts(weak=bad)


@given(counts, st.integers(2, 50))
def test_scores_depend_on_shares_alone(counts, factor):
    small, large = (score_counts(**counts), score_counts(**{name: count * factor for name, count in counts.items()}))
    assert (small.allred, small.status, small.h_score) == (large.allred, large.status, large.h_score)
    assert small.allred in (0, *range(2, 9))
    assert small.percent_low <= large.percent_low <= large.percent_positive <= large.percent_high <= small.percent_high


@given(counts)
def test_interval_is_wilsons(counts):
    score = score_counts(**counts)
    expected = binomtest(score.cells - score.negative, score.cells).proportion_ci(method="wilson")
    assert (score.percent_low, score.percent_high) == pytest.approx(100 * np.array(expected))


def test_a_percentage_is_never_shown_on_a_cut_off_that_it_misses():
    assert [percent_text(value) for value in (0.96, 1.0, 10.04, 0.003, 57.14)] == [
        "0.96",
        "1.0",
        "10.04",
        "0.003",
        "57.1",
    ]


def test_hot_spot_is_close_to_an_exhaustive_search():
    rng = np.random.default_rng(0)
    points = rng.uniform(0, 1200, (6000, 2))
    positive = rng.random(6000) < np.where(np.hypot(*(points - (850, 300)).T) < 200, 0.6, 0.1)
    best = max(positive[np.argsort(((points - centre) ** 2).sum(axis=1))[:500]].mean() for centre in points[::3])
    spot = find_hot_spot(points, positive)
    assert spot.percent == pytest.approx(100 * best, abs=1.5)
    assert spot.centre == pytest.approx((850, 300), abs=40)


def test_hot_spot_needs_500_cells_in_one_field():
    rng = np.random.default_rng(0)
    assert find_hot_spot(rng.uniform(0, 300, (499, 2)), np.ones(499, bool)) is None
    assert find_hot_spot(rng.uniform(0, 20_000, (2000, 2)), np.ones(2000, bool)) is None
