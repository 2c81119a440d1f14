"""A trained model's card and learning curves. Neither names a patient, a slide or a path."""

from datetime import date
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from histolink import __version__
from histolink.learn.record import Record
from histolink.learn.splits import Split, groups_of
from histolink.learn.subjects import Subject
from histolink.learn.trainer import Trainer
from histolink.results.files import write_atomically
from histolink.segment.engine import Engine
from histolink.segment.loading import Model

CARD, CURVES = "card.md", "curves.png"


def draw_curves(folder: Path, record: Record, subject: Subject, checked_on: str) -> None:
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    losses, checks = figure.subplots(1, 2)
    losses.plot(*np.transpose(record.losses))
    losses.set(title="Training loss", xlabel="minutes", yscale="log")
    for name, label in subject.shown.items() if record.checks else ():
        checks.plot(*([check[key] for check in record.checks] for key in ("minutes", name)), ".-", label=label)
    for check in record.checks:
        if check["steps"] == record.best_steps:
            checks.axvline(check["minutes"], color="grey", linestyle=":", label="kept")
    checks.set(title=f"On {checked_on} fields" if record.checks else "No field was held out", xlabel="minutes")
    if record.checks:
        checks.legend()
    figure.savefig(folder / CURVES, dpi=110)


def write_card(
    folder: Path,
    record: Record,
    split: Split,
    start: Model | None,
    trainer: Trainer,
    new: Engine,
    subject: Subject,
    imagenet: str | None,
) -> None:
    origin = start.label if start else imagenet
    verdict = record.verdict or {}
    kept = "the last step" if record.best_steps is None else f"step {record.best_steps:,}, the best by validation Dice"
    lines = [
        "# Model card",
        "",
        f"A `{new.name}` model that finds {subject.many} at {new.mpp:g} µm per pixel, trained with histolink "
        f"{__version__} on {date.today()}. It is for research, and for stains and scanners like those that it "
        "learned from.",
        "",
        f"**{verdict['sentence']}**",
    ]
    if "new" in verdict:
        lines += ["", "| held out | this model | compared with |", "| --- | --- | --- |"]
        lines += [
            f"| {label} | {verdict['new'][name]:.3f} | {verdict['start'][name]:.3f} |"
            for name, label in subject.shown.items()
        ]
    lines += [
        "",
        "## Data",
        "",
        f"| use | groups | fields | partly labelled | {subject.many} |",
        "| --- | --- | --- | --- | --- |",
    ]
    for use, fields in split._asdict().items():
        sizes = len(groups_of(fields)), len(fields), sum(not own.is_complete for own in fields)
        lines.append(
            f"| {use.replace('_', ' ')} | {' | '.join(map(str, sizes))} | {sum(own.nuclei for own in fields):,} |"
        )
    lines += [
        "",
        "In reviewed regions of a pulled dataset, outlines that nobody changed are model-labelled.",
        "",
        "## Training",
        "",
        f"- Start: {f'`{origin}`, whose licence passes on to this model' if origin else 'random weights'}."
        + " The built-in weights are for non-commercial use." * (start is not None and start.engine == "builtin"),
        f"- {trainer.method}",
        f"- {record.steps:,} steps in {record.seconds / 60:.1f} minutes ({trainer.device}). The weights are of {kept}.",
        f"- SHA-256 of the model: `{new.digest}`.",
        "",
        f"![Learning curves]({CURVES})",
    ]
    write_atomically(folder / CARD, "\n".join([*lines, ""]).encode())
