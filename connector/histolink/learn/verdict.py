"""Whether a new model beats an old one on patients that neither has learned from."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from histolink.agreement.cells import Notes
from histolink.agreement.intervals import Bootstrap
from histolink.agreement.trial import by_slide
from histolink.agreement.truth import Labelled
from histolink.learn.subjects import Subject
from histolink.segment.engine import Engine


def judging(fields: Sequence[Labelled]) -> list[Labelled]:
    """Only complete fields show false detections, so the others count only where there are none."""
    complete = [own for own in fields if own.is_complete]
    return complete if any(own.nuclei for own in complete) else list(fields)


def judging_noted(fields: Sequence[Labelled], notes: Notes) -> list[Labelled]:
    usable = judging(fields)
    for own in fields:
        if not own.is_complete:
            use = "where only the corrected places are judged" if own in usable else "left out"
            notes.field(own.field, f"not labelled throughout, {use}")
    return usable


def judge(
    subject: Subject, new: Engine, old: Engine, old_name: str, fields: Sequence[Labelled], *, old_saw_them: bool
) -> dict[str, Any]:
    counts = np.stack([subject.counts_on(new, fields), subject.counts_on(old, fields)], axis=1)
    groups = [own.field.group for slide in by_slide(fields) for own in slide]
    after, before = subject.figures_of(counts[:, 0]), subject.figures_of(counts[:, 1])
    gain = Bootstrap(groups).estimate(
        counts, lambda sums: -np.diff(subject.figure("instance_f1", sums))[:, 0], f"no {subject.many}"
    )
    is_better = after["instance_f1"] > before["instance_f1"]
    count = len(set(groups))
    sentence = (
        f"The new model {'beat' if is_better else 'did not beat'} {old_name} on {count} held-out "
        f"group{'s' * (count > 1)}: {subject.one} F1 {after['instance_f1']:.3f} against {before['instance_f1']:.3f}."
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
