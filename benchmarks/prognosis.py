"""Cross-validates survival models on METABRIC: from baseline columns, with shuffled outcomes, and with leaks."""

import json
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from sksurv.linear_model import CoxPHSurvivalAnalysis
from sksurv.util import Surv

from common import histolink, parser
from histolink.outcome.survival.curves import ENSEMBLE, MEMBERS

_PENALTY = 10


def run(title: str, table: Path, out: Path, *options: object, time: str = "os_months", event: str = "os_event") -> None:
    usage = histolink("prognose", "fit", table, "--time", time, "--event", event, "-o", out, "--quiet", *options)
    print(f"{title}: {usage.seconds:.0f} s, {usage.peak_gb:.1f} GB", flush=True)
    for name, own in json.loads((out / "metrics.json").read_bytes()).items():
        measure = "c_index" if name in (*MEMBERS, ENSEMBLE) else "auc"
        print("  {} {}: {value:.4f} ({low:.3f} to {high:.3f})".format(name, measure, **own[measure]), flush=True)


def library_cox(patients: pd.DataFrame) -> float:
    """The mean C-index of scikit-survival on the folds and predictors in a fit's `patients.csv`."""
    table = patients.drop(columns=["patient", "time", "event", "fold", *patients.filter(like="risk: ")])
    numbers, words = table.select_dtypes("number"), table.select_dtypes(exclude="number")
    outcome, scores = Surv.from_arrays(patients["event"], patients["time"]), []
    for fold in patients["fold"].unique():
        known = (patients["fold"] != fold).to_numpy()
        filled = numbers.fillna(numbers[known].median())
        parts = [(filled - filled[known].mean()) / filled[known].std(ddof=0)]
        for name in words:
            levels = pd.get_dummies(words[name], dtype=float).drop(columns=words[name][known].mode()[0])
            levels[words[name].isna()] = np.nan
            parts.append(levels.fillna(levels[known].mean()))
        inputs = np.hstack(parts)
        model = CoxPHSurvivalAnalysis(alpha=_PENALTY, ties="efron").fit(inputs[known], outcome[known])
        scores.append(model.score(inputs[~known], outcome[~known]))
    return float(np.mean(scores))


def main(data: Path, work: Path) -> None:
    table, out = data / "metabric.csv", work / "out"
    run("baseline columns", table, out)
    run(f"penalty {_PENALTY}", table, out, "--models", "cox", "--penalty", _PENALTY)
    print(f"  scikit-survival called directly: {library_cox(pd.read_csv(out / 'patients.csv')):.4f}")
    shuffled = pd.read_csv(table).dropna(subset="os_months")
    outcomes = ["os_months", "os_event", "rfs_months", "rfs_event", "vital_status"]
    shuffled[outcomes] = shuffled[outcomes].sample(frac=1, random_state=0).set_axis(shuffled.index)
    shuffled.to_csv(work / "shuffled.csv", index=False)
    run("shuffled outcomes", work / "shuffled.csv", out)
    run("with relapse status", table, out, "--include", "rfs_event")
    run("with relapse status and time", table, out, "--include", "rfs_event,rfs_months")
    exported = data / "brca_metabric_clinical_data.tsv"
    run("cBioPortal's export", exported, out, time="Overall Survival (Months)", event="Overall Survival Status")
    run("relapse-free survival", table, out, time="rfs_months", event="rfs_event")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(parser(__doc__).parse_args().data / "metabric", Path(folder))
