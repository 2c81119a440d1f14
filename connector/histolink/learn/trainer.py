"""What the training loop asks of each engine."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

from numpy.random import Generator

from histolink.learn.examples import Example
from histolink.segment.loading import Model

SCRATCH_MPP = 0.5
_WARM_UP_STEPS = 50


class Course(NamedTuple):
    """What a model is to learn, and from where."""

    examples: Sequence[Example]
    start: Model | None
    """None trains from scratch."""
    mpp: float
    seed: int = 0
    rate: float | None = None
    """None is the engine's own."""
    is_plain: bool = False


class Trainer(Protocol):
    device: str
    method: str
    """A sentence for the card."""

    def step(self, rng: Generator, number: int, progress: float) -> float:
        """Learn from one batch, and return its loss. `progress` is the share of the budget that is spent."""

    def write_model(self, folder: Path, *, is_draft: bool) -> None:
        """Into an empty folder. A draft may skip slow refinements."""

    def save(self, path: Path) -> None:
        """All that is needed to carry on."""

    def restore(self, path: Path) -> None: ...


def ramp(number: int, progress: float) -> float:
    """The share of the learning rate to use: rising briefly, and then falling to nothing as the budget ends."""
    return max(min((number + 1) / _WARM_UP_STEPS, 1 - progress), 0)
