"""Whether a new model beats an old one on patients that neither has learned from."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from histolink.agreement.intervals import Bootstrap
from histolink.agreement.segmentation import figure
from histolink.agreement.trial import by_slide, trial
from histolink.agreement.truth import Labelled
from histolink.arrays import Array
from histolink.segment.engine import Engine

SHOWN = {"instance_f1": "nucleus F1", "pq": "PQ", "pixel_f1": "Dice", "pixel_iou": "IoU"}


def judging(fields: Sequence[Labelled]) -> list[Labelled]:
    """Only complete fields show false detections, so the others count only where there are none."""
    complete = [own for own in fields if own.is_complete]
    return complete if any(own.nuclei for own in complete) else list(fields)


def counts_on(engine: Engine, fields: Sequence[Labelled]) -> Array:
    return np.stack([outcome.counts for outcome in trial(engine, fields)])


def figures_of(counts: Array) -> dict[str, float]:
    return {name: float(np.nan_to_num(figure(name, counts.sum(axis=0)))) for name in SHOWN}


def judge(new: Engine, old: Engine, old_name: str, fields: Sequence[Labelled], *, old_saw_them: bool) -> dict[str, Any]:
    counts = np.stack([counts_on(new, fields), counts_on(old, fields)], axis=1)
    groups = [own.field.group for slide in by_slide(fields) for own in slide]
    after, before = figures_of(counts[:, 0]), figures_of(counts[:, 1])
    gain = Bootstrap(groups).estimate(counts, lambda sums: -np.diff(figure("instance_f1", sums))[:, 0], "no nuclei")
    is_better = after["instance_f1"] > before["instance_f1"]
    count = len(set(groups))
    sentence = (
        f"The new model {'beat' if is_better else 'did not beat'} {old_name} on {count} held-out "
        f"group{'s' * (count > 1)}: nucleus F1 {after['instance_f1']:.3f} against {before['instance_f1']:.3f}."
    )
    if gain.low is None or gain.high is None:
        sentence += " That is too few to rule out chance." * (count < 5)
    else:
        sentence += f" The 95% interval of the gain is {gain.low:+.3f} to {gain.high:+.3f}."
    if not all(own.is_complete for own in fields):
        sentence += " No held-out field is reviewed, so only corrected places were judged, which favours a new model."
    if old_saw_them:
        sentence += " The starting model had learned from some of them, so both figures are too high."
    return {"is_better": is_better, "sentence": sentence, "new": after, "start": before, "gain": gain._asdict()}
