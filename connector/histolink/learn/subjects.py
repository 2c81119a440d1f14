"""What a model learns to find, which decides its labels and how it is judged."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from histolink.agreement import detection, segmentation
from histolink.agreement.boxes import boxed_fields, boxes_of
from histolink.agreement.cells import Notes
from histolink.agreement.trial import trial
from histolink.agreement.truth import Labelled, labelled_fields
from histolink.arrays import Array
from histolink.dataset import Field
from histolink.segment.engine import Engine


class Subject(NamedTuple):
    one: str
    many: str
    default: str
    """What finds them with no training."""
    fields: Callable[[Sequence[Field], Notes], list[Labelled]]
    labels: Callable[[Labelled], Sequence[Array]]
    """All that a field teaches, for a fingerprint."""
    counts_on: Callable[[Engine, Sequence[Labelled]], Array]
    figure: Callable[[str, Array], Array]
    shown: Mapping[str, str]
    """The figures in curves and cards, with their names."""
    checked_mm2: float
    """The area that a check during training can afford."""

    def figures_of(self, counts: Array) -> dict[str, float]:
        return {name: float(np.nan_to_num(self.figure(name, counts.sum(axis=0)))) for name in self.shown}


NUCLEI = Subject(
    "nucleus",
    "nuclei",
    "the built-in model",
    labelled_fields,
    lambda own: ((truth := own.truth()).instances, truth.points, truth.known),
    lambda engine, fields: np.stack([outcome.counts for outcome in trial(engine, fields)]),
    segmentation.figure,
    {"instance_f1": "nucleus F1", "pq": "PQ", "pixel_f1": "Dice", "pixel_iou": "IoU"},
    0.3,
)
LYMPHOCYTES = Subject(
    "lymphocyte",
    "lymphocytes",
    "the default lymphocyte rule",
    boxed_fields,
    lambda own: boxes_of(own.field)[:2],
    detection.counts_on,
    detection.figure,
    {"instance_f1": "lymphocyte F1", "instance_precision": "precision", "instance_recall": "recall"},
    0.03,
)
