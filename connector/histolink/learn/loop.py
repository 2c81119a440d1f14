"""The one training loop: a budget, checks along the way, and checkpoints that survive a kill at any moment."""

import math
import shutil
import tempfile
import time
from collections.abc import Callable
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from histolink.errors import InputError
from histolink.learn.record import Record
from histolink.learn.trainer import Trainer
from histolink.progress import refresh_seconds
from histolink.results.files import flush_to_disk
from histolink.segment.model_folder import SETTINGS, loading

CHECKPOINTS = "checkpoint"

_CHECKS, _LOSS_POINTS = 10, 100
_LONGEST_UNSAVED = 30.0
_MOST_OVERHEAD = 0.15
"""The share of the time that checks may take, and saving too."""


class Budget(NamedTuple):
    """Training stops at whichever comes first."""

    minutes: float = math.inf
    steps: float = math.inf

    def spent(self, record: Record) -> float:
        return min(max(record.seconds / 60 / self.minutes, record.steps / self.steps), 1)


class _Chore:
    """Something to do at intervals, but never so often that it eats the budget."""

    def __init__(self, share: float, longest: float = math.inf) -> None:
        self._share, self._longest = share, longest
        self._progress, self._ended, self._took = 0.0, time.perf_counter(), 0.0

    def when_due(self, progress: float, work: Callable[[], None]) -> None:
        waited = (started := time.perf_counter()) - self._ended
        is_time = progress - self._progress >= self._share or waited >= self._longest
        if progress < 1 and is_time and self._took <= _MOST_OVERHEAD * waited:
            work()
            self._progress, self._ended = progress, time.perf_counter()
            self._took = self._ended - started


class Loop:
    """`check` gives a model folder's figures. With `select_by`, the best draft by that one becomes the model."""

    def __init__(
        self,
        trainer: Trainer,
        folder: Path,
        record: Record,
        check: Callable[[Path], dict[str, float]] | None = None,
        select_by: str | None = None,
    ) -> None:
        self._trainer, self._folder, self._record = trainer, folder, record
        self._check, self._select_by = check, select_by
        self._checkpoints = folder / CHECKPOINTS
        self._losses: list[float] = []

    @property
    def _state(self) -> Path:
        return self._checkpoints / f"state-{self._record.steps}"

    @property
    def _best(self) -> Path:
        return self._checkpoints / f"model-{self._record.best_steps}"

    def _save(self) -> None:
        """The record is written last, and names files that are already whole."""
        self._trainer.save(self._state)
        flush_to_disk(self._state)
        self._record.write(self._folder)
        for path in set(self._checkpoints.iterdir()) - {self._state, self._best}:
            shutil.rmtree(path) if path.is_dir() else path.unlink()

    def _draft(self, *, is_last: bool) -> Path:
        draft = Path(tempfile.mkdtemp(dir=self._checkpoints))
        self._trainer.write_model(draft, is_draft=not is_last)
        record = self._record
        if self._check and record.steps not in (check["steps"] for check in record.checks):
            figures = self._check(draft)
            record.checks.append({"steps": record.steps, "minutes": record.seconds / 60, **figures})
        if self._select_by and max(record.checks, key=itemgetter(self._select_by))["steps"] == record.steps:
            record.best_steps = record.steps
            if not self._best.exists():
                shutil.copytree(draft, draft.with_suffix(".best")).rename(self._best)
        return draft

    def _interim_check(self) -> None:
        if self._check:
            shutil.rmtree(self._draft(is_last=False))

    def _note_loss(self) -> None:
        if self._losses:
            self._record.losses.append([self._record.seconds / 60, float(np.mean(self._losses))])
            self._losses.clear()

    def _publish(self) -> None:
        """Without its settings a folder is no model, so none is ever loaded with the files of two."""
        last = self._draft(is_last=True)
        source = self._best if self._select_by else last
        (self._folder / SETTINGS).unlink(missing_ok=True)
        for path in sorted(source.iterdir(), key=lambda own: own.name == SETTINGS):
            flush_to_disk(Path(shutil.copyfile(path, self._folder / path.name)))
        self._save()

    def run(self, budget: Budget, seed: int, *, progress: bool) -> None:
        """Carry on until the budget is spent, and put the model in the folder."""
        record = self._record
        self._checkpoints.mkdir(exist_ok=True)
        if record.steps:
            if not self._state.exists():
                raise InputError(
                    f"{self._folder} has no checkpoint to carry on from: give it with --model, and a new -o"
                )
            with loading(self._folder):
                self._trainer.restore(self._state)
        record.verdict = None
        chores = [
            (_Chore(1 / _LOSS_POINTS), self._note_loss),
            (_Chore(1 / _CHECKS), self._interim_check),
            (_Chore(1 / _CHECKS, _LONGEST_UNSAVED), self._save),
        ]
        began = time.perf_counter() - record.seconds
        with tqdm(
            desc="training",
            total=1,
            initial=budget.spent(record),
            bar_format="{desc} {percentage:3.0f}%|{bar}| {remaining} left{postfix}",
            disable=not progress,
            leave=False,
            mininterval=refresh_seconds(),
            miniters=0,
        ) as bar:
            while (spent := budget.spent(record)) < 1:
                loss = self._trainer.step(np.random.default_rng([seed, record.steps]), record.steps, spent)
                if not math.isfinite(loss):
                    raise InputError(f"training diverged at step {record.steps + 1}: give a lower --learning-rate")
                self._losses.append(loss)
                record.steps, record.seconds = record.steps + 1, time.perf_counter() - began
                for chore, work in chores:
                    chore.when_due(budget.spent(record), work)
                latest = "".join(f", F1 {check['instance_f1']:.3f}" for check in record.checks[-1:])
                bar.set_postfix_str(f"step {record.steps}, loss {loss:.3f}{latest}", refresh=False)
                bar.update(budget.spent(record) - spent)
        self._note_loss()
        self._publish()
