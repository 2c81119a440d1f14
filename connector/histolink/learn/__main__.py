"""Reproduces the shipped weights."""

import argparse
from pathlib import Path

from histolink.errors import HistolinkError, needing
from histolink.learn.loop import Budget, Loop
from histolink.learn.recipe import STEPS, training_examples
from histolink.learn.record import Record, read_record
from histolink.learn.trainer import SCRATCH_MPP, Course


def reproduce(data: Path, output: Path, steps: int) -> None:
    with needing("training", "learn"):
        from histolink.learn.builtin_trainer import BuiltinTrainer
    trainer = BuiltinTrainer(Course(training_examples(data), None, SCRATCH_MPP))
    output.mkdir(parents=True, exist_ok=True)
    Loop(trainer, output, read_record(output) or Record()).run(Budget(steps=steps), 0, progress=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m histolink.learn", description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of datasets (see docs/model-card.md)")
    parser.add_argument("-o", "--output", type=Path, required=True, help="the model folder; training resumes from it")
    parser.add_argument("--steps", type=int, default=STEPS)
    try:
        reproduce(**vars(parser.parse_args()))
    except HistolinkError as error:
        parser.exit(2, f"histolink: {error}\n")
