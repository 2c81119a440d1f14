"""BreakHis, benign against malignant: by patient, with the leak of a split by patch, and with shuffled diagnoses."""

import tempfile
import time
from pathlib import Path

import numpy as np

from common import parser
from histolink.learn.folds import assign_folds
from histolink.outcome.patches.examples import Examples, gather
from histolink.outcome.patches.judging import held_out_probabilities, judge
from histolink.outcome.patches.learner import Learner
from histolink.outcome.patches.pictures import read_pictures
from histolink.outcome.patches.texture import Texture
from histolink.outcome.patches.training import PRESETS, plan_cut

_SEEDS, _SHUFFLES = 5, 20


def figures(learner: Learner, examples: Examples, groups: np.ndarray | None, seed: int) -> list[float]:
    folds = assign_folds(examples.labels, groups, 5, seed)
    levels = judge(examples, np.arange(len(folds)), held_out_probabilities(learner, examples, folds), folds)
    image = levels["image"]
    aucs = [levels[level]["auc"]["value"] for level in ("patch", "image", "patient")]
    return [*aucs, image["auc_within_folds"], image["accuracy"]["value"], image["f1"]["value"]]


def shuffled(examples: Examples, seed: int) -> Examples:
    """Patients swap diagnoses."""
    labels = examples.labels[np.unique(examples.patients, return_index=True)[1]]
    return examples._replace(labels=np.random.default_rng(seed).permutation(labels)[examples.patients])


def main() -> None:
    started, preset = time.perf_counter(), PRESETS["default"]
    pictures, cut = plan_cut(
        read_pictures(parser(__doc__).parse_args().data / "breakhis", []), preset, None, None, None
    )
    learner = Texture(preset.backbone, cut.side)
    with tempfile.TemporaryDirectory() as scratch:
        examples = gather(pictures, cut, learner, Path(scratch), [], progress=False)
    print(f"{len(examples.labels)} patches in {time.perf_counter() - started:.0f} s")
    print("patch AUC, image AUC, patient AUC, image AUC within folds, image accuracy, image F1")
    for name, rows in {
        "by patient": [figures(learner, examples, examples.patients, seed) for seed in range(_SEEDS)],
        "by patch": [figures(learner, examples, None, seed) for seed in range(_SEEDS)],
        "shuffled": [figures(learner, shuffled(examples, seed), examples.patients, seed) for seed in range(_SHUFFLES)],
    }.items():
        print(f"{name}:", *(f"{own.mean():.3f} (SD {own.std():.3f})" for own in np.array(rows).T))


if __name__ == "__main__":
    main()
