"""Reproduces the shipped weights."""

import argparse
from pathlib import Path

from histolink.errors import HistolinkError, MissingExtraError
from histolink.learn.recipe import STEPS, training_examples


def reproduce(data: Path, output: Path, steps: int) -> None:
    try:
        from histolink.learn.export import export
        from histolink.learn.training import train
    except ModuleNotFoundError as error:
        raise MissingExtraError("training", "learn") from error
    examples = training_examples(data)
    output.mkdir(parents=True, exist_ok=True)
    export(train(examples, steps, output / "checkpoint.pt"), examples, output)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m histolink.learn", description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of datasets (see docs/model-card.md)")
    parser.add_argument("-o", "--output", type=Path, required=True, help="the model folder; training resumes from it")
    parser.add_argument("--steps", type=int, default=STEPS)
    try:
        reproduce(**vars(parser.parse_args()))
    except HistolinkError as error:
        parser.exit(2, f"histolink: {error}\n")
