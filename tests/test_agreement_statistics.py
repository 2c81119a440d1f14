"""The statistics against published answers, and against scikit-learn and statsmodels."""

import itertools

import numpy as np
import pytest
from sklearn.metrics import cohen_kappa_score, f1_score, recall_score
from statsmodels.stats.inter_rater import aggregate_raters, fleiss_kappa
from statsmodels.stats.proportion import proportion_confint

import histolink
from histolink.agreement.cases import Case, Panel
from histolink.agreement.cell_statistics import cell_statistics
from histolink.agreement.cells import CellCounts
from histolink.agreement.comparison import Comparison
from histolink.agreement.continuous import ICCS
from histolink.agreement.intervals import Bootstrap
from histolink.agreement.measures import MEASURES


@pytest.fixture
def published(data, tmp_path):
    return lambda name, **options: (
        histolink.agree(data / "agreement" / f"{name}.csv", output=tmp_path, **options).statistics
    )


def compare(measure, readings, software=None, marker="er"):
    readings = np.array(readings, float)
    cases = [Case(str(row), str(row), None) for row in range(len(readings))]
    names = [f"reader {number}" for number in range(readings.shape[1])]
    ours = None if software is None else np.array(software, float)
    return Comparison(Panel(marker, measure, MEASURES[measure], cases, names, readings, ours))


def test_published_answers(published):
    assert published("fleiss1971_diagnoses", scale="nominal")["fleiss_kappa"]["value"] == pytest.approx(0.430, abs=5e-4)
    found = published("holmquist_carcinoma")
    pair = found["scores"][0]["pairs"][0]
    assert pair["readers"] == ["A", "B"]
    assert [found["fleiss_kappa"]["value"], pair["cohen_kappa"]["value"]] == pytest.approx([0.354, 0.498], abs=5e-4)
    found = published("shrout_fleiss1979", scale="continuous")
    assert [round(found[name]["value"], 2) for name in ICCS] == [0.17, 0.29, 0.71, 0.44, 0.62, 0.91]
    assert published("pdl1_tnbc_sp263")["fleiss_kappa_complete"]["value"] == pytest.approx(0.4659, abs=1e-4)


def test_a_long_table_that_is_not_fully_crossed(published):
    found = published("htt_tils_long")
    assert (found["scores"][0]["score"], "percentStroma" in found["notes"][0]) == ("tils", True)
    assert found["icc_2_1"]["value"] == pytest.approx(found["krippendorff_alpha"]["value"], abs=0.02)


@pytest.mark.parametrize("seed", range(5))
def test_class_statistics_equal_the_libraries(seed):
    rng = np.random.default_rng(seed)
    codes = np.array([0, *range(2, 9)])[np.clip(rng.integers(0, 8, (60, 1)) + rng.integers(-2, 3, (60, 4)), 0, 7)]
    reference, ours = codes.T[:2]
    found = compare("allred", codes[:, :1], ours).software()
    for name, weights in (("cohen_kappa", None), ("weighted_kappa", "quadratic"), ("linear_weighted_kappa", "linear")):
        assert found[name].value == pytest.approx(cohen_kappa_score(reference, ours, labels=range(9), weights=weights))
        assert found[name].low < found[name].value < found[name].high
    assert found["within_1"].value == pytest.approx(np.mean(abs(reference - ours) <= 1))
    assert found["treatment_concordance"].value == pytest.approx(np.mean((reference > 2) == (ours > 2)))
    assert found["sensitivity"].value == pytest.approx(recall_score(reference > 2, ours > 2))
    assert found["specificity"].value == pytest.approx(recall_score(reference <= 2, ours <= 2))
    assert compare("allred", codes).readers()["fleiss_kappa"].value == pytest.approx(
        fleiss_kappa(aggregate_raters(codes)[0])
    )

    confusion = np.zeros((6, 4, 4), int)
    np.add.at(confusion, (np.arange(60) % 6, reference % 3, ours % 3), 1)
    confusion[:, 0, 3], confusion[:, 3, 1] = 1, 2
    cells = cell_statistics(CellCounts(list("abcdef"), list("abcdef"), list("xyz"), confusion, []))
    assert cells["macro_f1"].value == pytest.approx(f1_score(reference % 3, ours % 3, average="macro"))
    assert (cells["detection_recall"].value, cells["detection_precision"].value) == pytest.approx((60 / 66, 60 / 72))


@pytest.mark.parametrize("measure", ["allred_proportion", "percent_positive"])
def test_krippendorffs_alpha_follows_its_definition_with_missing_readings(measure):
    rng = np.random.default_rng(0)
    readings = np.clip(rng.integers(0, 6, (25, 1)) + rng.integers(-1, 2, (25, 4)), 0, 5).astype(float)
    readings[:, 1:][rng.random((25, 3)) < 0.5] = np.nan
    cases = [own for row in readings if len(own := row[~np.isnan(row)]) > 1]
    pooled = np.concatenate(cases)

    def apart(values):
        if measure == "allred_proportion":
            values = [np.sum(pooled < value) + np.sum(pooled == value) / 2 for value in values]
        return np.mean([(one - other) ** 2 for one, other in itertools.permutations(values, 2)])

    expected = 1 - sum(len(own) * apart(own) for own in cases) / len(pooled) / apart(pooled)
    assert compare(measure, readings).readers()["krippendorff_alpha"].value == pytest.approx(expected)


def test_numbers_and_cut_offs():
    reference, ours = np.array([[0, 0.5, 1, 10, 11, 50, 90], [0, 1, 1, 11, 11, 60, 70]])
    found, gaps = compare("percent_positive", reference[:, None], ours).software(), ours - reference
    moments = np.cov(reference, ours, bias=True)
    assert found["lin_ccc"].value == pytest.approx(2 * moments[0, 1] / (moments.trace() + gaps.mean() ** 2))
    assert found["upper_limit"].value == pytest.approx(gaps.mean() + 1.96 * gaps.std(ddof=1))
    assert [own["agreement"].value for own in found["cut_offs"].values()] == pytest.approx([6 / 7, 6 / 7])


def test_what_is_undefined_says_why():
    found = compare("allred", [[8, 8]] * 20, [8] * 20)
    for estimate in (
        found.software()["cohen_kappa"],
        found.software()["specificity"],
        *(found.readers()[name] for name in ("fleiss_kappa", "icc_2_1", "krippendorff_alpha")),
    ):
        assert (estimate.value, bool(estimate.reason)) == (None, True)
    assert found.software()["exact"][:3] == pytest.approx((1, *proportion_confint(20, 20, method="wilson")))


def test_a_tied_consensus_is_split_and_not_dropped():
    found = compare("allred", [[2, 3], [8, 8]], [3, 8]).software()
    assert (found["cases"], found["exact"].value) == (2, 0.75)


def test_copies_of_a_patients_slide_do_not_narrow_an_interval():
    values = np.random.default_rng(0).normal(size=30)
    once, often = (
        Bootstrap(np.repeat(range(30), copies).tolist()).mean(np.repeat(values, copies)) for copies in (1, 10)
    )
    assert often[:3] == pytest.approx(once[:3])


@pytest.mark.parametrize(("noise", "verdict"), [(0, "closer"), (15, "further")])
def test_closeness(noise, verdict):
    rng = np.random.default_rng(0)
    truth = rng.uniform(20, 80, 80)
    found = compare("percent_positive", rng.normal(truth[:, None], 5, (80, 3)), rng.normal(truth, noise)).closeness()
    assert {own["verdict"] for own in (found["overall"], *found["readers"].values())} == {verdict}
