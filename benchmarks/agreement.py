"""How often `agree`'s intervals hold the truth in a seeded simulation, and how long a large table takes."""

import argparse
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np

from common import histolink
from histolink.agreement.cases import Case, Panel
from histolink.agreement.comparison import Comparison
from histolink.agreement.measures import MEASURES

_READERS = 3
_FOLLOWED = {
    "allred": (
        ("exact", "within_1", "treatment_concordance", "sensitivity", "cohen_kappa", "weighted_kappa"),
        ("fleiss_kappa", "krippendorff_alpha", "icc_2_1"),
    ),
    "percent_positive": (
        ("icc_2_1", "lin_ccc", "bias", "mean_absolute_difference", "lower_limit", "upper_limit"),
        ("icc_2_1", "krippendorff_alpha"),
    ),
}


def simulated(rng: np.random.Generator, measure: str, patients: int, readers: int) -> np.ndarray:
    """Two alike slides for each patient. Readers have their own bias, and miss a tenth of the readings."""
    truth = np.repeat(rng.uniform(-0.2, 1.2, patients), 2) + rng.normal(0, 0.08, 2 * patients)
    seen = np.clip(truth[:, None] + rng.normal(np.linspace(-0.04, 0.04, readers), 0.11, (len(truth), readers)), 0, 1)
    values = (
        (100 * seen).round()
        if measure == "percent_positive"
        else np.array([0.0, *range(2, 9)])[(7 * seen).round().astype(int)]
    )
    values[:, 2:][rng.random(values[:, 2:].shape) < 0.1] = np.nan
    return values


def estimates(rng: np.random.Generator, measure: str, patients: int) -> dict:
    values = simulated(rng, measure, patients, _READERS + 1)
    cases = [Case(str(row), str(row // 2), None) for row in range(len(values))]
    comparison = Comparison(Panel("", measure, MEASURES[measure], cases, list("abc"), values[:, 1:], values[:, 0]))
    found = {"excess": comparison.closeness()["overall"]["excess"]}
    for part, names in zip(("software", "readers"), _FOLLOWED[measure], strict=True):
        own = getattr(comparison, part)()
        found |= {f"{part} {name}": own[name] for name in names}
    return found


def coverage(measure: str, patients: int, studies: int) -> None:
    rng = np.random.default_rng(patients)
    truths, hits = estimates(rng, measure, 100_000), defaultdict(list)
    for _ in range(studies):
        for name, found in estimates(rng, measure, patients).items():
            hits[name].append(found.low is not None and found.low <= truths[name].value <= found.high)
    print(f"{measure}, {patients} patients: " + ", ".join(f"{name} {np.mean(own):.1%}" for name, own in hits.items()))


def timing(measure: str) -> None:
    with tempfile.TemporaryDirectory() as work:
        values = simulated(np.random.default_rng(0), measure, 5000, 20)
        header = ",".join(["case", *(f"reader {number}" for number in range(20))])
        np.savetxt(
            table := Path(work, "scores.csv"),
            np.column_stack([np.arange(10_000), values]),
            "%g",
            ",",
            header=header,
            comments="",
        )
        usage = histolink("agree", table, "--score", measure, "-o", Path(work, "out"))
        print(f"{measure}, 10,000 cases x 20 readers: {usage.seconds:.1f} s, {usage.peak_gb:.2f} GB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--studies", type=int, default=1000)
    parser.add_argument("--patients", type=int, nargs="*", default=[50, 100])
    arguments = parser.parse_args()
    for name in _FOLLOWED:
        timing(name)
        for size in arguments.patients:
            coverage(name, size, arguments.studies)
