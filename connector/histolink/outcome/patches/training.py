"""`diagnose train`: judges a patch classifier on held-out patients, and saves it."""

import json
import logging
import math
import tempfile
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from histolink import __version__
from histolink.arrays import Array
from histolink.errors import InputError, SlideError, needing
from histolink.options import AnyPath
from histolink.outcome.patches.grid import Cut
from histolink.outcome.patches.leaks import kept_apart
from histolink.outcome.patches.pictures import Picture, read_pictures
from histolink.outcome.patches.saved import SMALLEST_PATCH, check_cut, tumour_class_among
from histolink.results.diagnosis_files import NETWORK, SETTINGS
from histolink.results.files import csv_bytes, file_digest, write_json
from histolink.results.new_folder import new_folder
from histolink.results.report import template
from histolink.slides.opening import open_slide
from histolink.slides.pixel_size import is_believable, parse_mpp

with needing("diagnose train", "learn"):
    from histolink.learn.folds import assign_folds
    from histolink.outcome.patches.examples import Examples, gather
    from histolink.outcome.patches.judging import held_out_probabilities, judge, pooled
    from histolink.outcome.patches.learner import Learner, export
    from histolink.outcome.patches.patchsight import PatchSight
    from histolink.outcome.patches.texture import Texture


class Preset(NamedTuple):
    backbone: str
    side: int
    stride_share: float
    reinhard: bool


PRESETS = {
    "default": Preset("resnet18.a1_in1k", 224, 1, reinhard=False),
    "patchsight": Preset("inception_resnet_v2.tf_in1k", 300, 0.5, reinhard=True),
}

_FINEST_MPP = 0.5
_SIZED = 50

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Diagnosis:
    output: Path
    classes: list[str]
    metrics: dict[str, dict[str, Any]]
    """As in `metrics.json`; empty if no patient could be held out."""
    notes: list[str]


def _sized(picture: Picture, mpp: float | None) -> tuple[Picture, int]:
    """With its pixel size if anything gives one, and its shorter side."""
    try:
        with open_slide(picture.path) as slide:
            stated = slide.mpp[0] if slide.mpp and is_believable(slide.mpp) else None
            return replace(picture, mpp=mpp or picture.mpp or stated), min(slide.bounds.width, slide.bounds.height)
    except SlideError as error:
        raise InputError(f"{picture.path}: {error}") from error


def plan_cut(
    pictures: Sequence[Picture], preset: Preset, mpp: float | None, model_mpp: float | None, side: int | None
) -> tuple[list[Picture], Cut]:
    sample = [_sized(own, mpp) for own in pictures[:: len(pictures) // _SIZED + 1]]
    if any(own.mpp for own, _ in sample) or any(own.mpp for own in pictures):
        pictures = [replace(own, mpp=mpp or own.mpp) if mpp or own.mpp else _sized(own, None)[0] for own in pictures]
        if unknown := [own for own in pictures if not own.mpp]:
            raise InputError(f"{unknown[0].path} has no pixel size, while other pictures have: give it, or --mpp")
        model_mpp = model_mpp or max(round(float(np.median([own.mpp or 0 for own in pictures])), 4), _FINEST_MPP)
    elif model_mpp:
        raise InputError("--model-mpp needs the pictures' own pixel size: give --mpp")
    if side is None:
        sides = [own_side * (own.mpp / model_mpp if own.mpp and model_mpp else 1) for own, own_side in sample]
        side = int(np.clip(np.quantile(sides, 0.75), SMALLEST_PATCH, preset.side))
    return list(pictures), Cut(side, round(side * preset.stride_share), model_mpp, preset.reinhard)


def _as_read(pictures: Sequence[Picture]) -> str:
    """Shows at once when folders were taken for something that they are not."""
    classes = ", ".join(f"{count:,} {name}" for name, count in Counter(own.label for own in pictures).items())
    patients = sorted({own.patient for own in pictures} - {""})
    known = f"{len(patients):,}, such as {', '.join(patients[:3])}" if patients else "unknown"
    return f"Pictures: {classes}. Patients: {known}."


def _folds(examples: Examples, pictures: Sequence[Picture], count: int, seed: int) -> Array | str:
    """Or why there are none."""
    if not all(own.patient for own in pictures):
        return "the pictures' patients are unknown; put them in CLASS/PATIENT/ folders, or in a manifest's group"
    if count == 0:
        return "--folds is 0"
    folds = assign_folds(examples.labels, examples.patients, count, seed)
    for number, name in enumerate(examples.classes):
        if len(set(folds[examples.labels == number].tolist())) < 2:
            return f"the class {name} has too few patients to hold one out"
    return folds


def _verdict(metrics: dict[str, dict[str, Any]]) -> str:
    image = metrics["image"]
    accuracy, (auc, low, high) = image["accuracy"]["value"], image["auc"].values()
    sentence = f"On {image['count']:,} images of held-out patients, accuracy is {accuracy:.3f}"
    if auc is None:
        return f"{sentence}."
    return f"{sentence} and AUC {auc:.3f} ({low:.3f} to {high:.3f})" + ", which may be chance" * bool(low <= 0.5) + "."


def _images_table(examples: Examples, rows: Array, probabilities: Array, folds: Array) -> bytes:
    means, firsts = pooled(probabilities, examples.images[rows])
    chances = [f"probability: {name}" for name in examples.classes]
    return csv_bytes(
        ("image", "label", "fold", *chances),
        (
            {"image": examples.image_names[examples.images[row]], "label": examples.classes[examples.labels[row]]}
            | {"fold": int(fold) + 1, **dict(zip(chances, own, strict=True))}
            for row, fold, own in zip(rows[firsts], folds[firsts], means.tolist(), strict=True)
        ),
    )


def _learn(
    folder: Path, learner: Learner, examples: Examples, folds: Array | str, side: int, *, progress: bool
) -> tuple[dict[str, dict[str, Any]], str]:
    """Saves the network, and returns the metrics with their gist. A test split takes the place of folds."""
    seen, rows = np.flatnonzero(~examples.is_test), np.flatnonzero(examples.is_test)
    if lacking := set(examples.labels.tolist()) - set(examples.labels[seen].tolist()):
        raise InputError(f"the class {examples.classes[min(lacking)]} is only in the test split")
    fitted = learner.fit(examples.inputs, seen, examples.labels, examples.patients)
    export(fitted, side, folder / NETWORK)
    if len(rows):
        probabilities, folds = fitted.probabilities(examples.inputs, rows), np.zeros(len(rows), int)
    elif isinstance(folds, str):
        return {}, f"The model has not been judged: {folds}."
    else:
        rows, probabilities = seen, held_out_probabilities(learner, examples, folds, progress=progress)
    (folder / "images.csv").write_bytes(_images_table(examples, rows, probabilities, folds))
    return (metrics := judge(examples, rows, probabilities, folds)), _verdict(metrics)


def diagnose_train(
    dataset: AnyPath,
    output: AnyPath,
    *,
    preset: str = "default",
    backbone: str | None = None,
    tumour_class: str | None = None,
    mpp: str | float | None = None,
    model_mpp: str | float | None = None,
    patch: int | None = None,
    stride: int | None = None,
    folds: int = 5,
    minutes: float | None = None,
    seed: int = 0,
    progress: bool = False,
) -> Diagnosis:
    """Train a classifier of patches, judge it by patient, and save it. The options are those of the command."""
    if (chosen := PRESETS.get(preset.lower())) is None:
        raise InputError(f"--preset takes {', '.join(PRESETS)}")
    if minutes is not None and not (minutes > 0 and chosen is PRESETS["patchsight"]):
        raise InputError("--minutes must be above 0, and is for --preset patchsight")
    if seed < 0 or folds < 0 or folds == 1:
        raise InputError("--folds must be 0, or 2 or more, and --seed cannot be negative")
    sizes = [
        None if own is None else parse_mpp(own, name)[0] for own, name in ((mpp, "--mpp"), (model_mpp, "--model-mpp"))
    ]
    notes: list[str] = []
    pictures = kept_apart(read_pictures(Path(dataset), notes), notes)
    _log.info("%s", _as_read(pictures))
    pictures, cut = plan_cut(pictures, chosen, sizes[0], sizes[1], patch)
    check_cut(cut := cut._replace(stride=cut.stride if stride is None else stride))
    tumour_class = tumour_class_among(sorted({own.label for own in pictures}), tumour_class)
    if cut.mpp is None:
        notes.append("The pictures' pixel size is unknown (--mpp), so the model takes pictures as they are.")
    with (
        new_folder(Path(output), "diagnosis-files") as folder,
        tempfile.TemporaryDirectory(dir=folder.parent) as scratch,
    ):
        backbone, fits = backbone or chosen.backbone, 1 if any(own.is_test for own in pictures) else folds + 1
        learner: Learner = (
            Texture(backbone, cut.side)
            if chosen is PRESETS["default"]
            else PatchSight(backbone, cut.side, 60 * (minutes or math.inf) / fits, seed)
        )
        examples = gather(pictures, cut, learner, Path(scratch), notes, progress=progress)
        for note in notes:
            _log.warning("%s", note)
        assigned = _folds(examples, pictures, folds, seed)
        metrics, verdict = _learn(folder, learner, examples, assigned, cut.side, progress=progress)
        settings = {
            "classes": examples.classes,
            "tumour_class": tumour_class,
            "cut": cut._asdict(),
            "sha256": file_digest(folder / NETWORK),
            "method": learner.method,
            "patches": np.bincount(examples.labels[~examples.is_test]).tolist(),
            "verdict": verdict,
        }
        del examples
        write_json(folder / SETTINGS, settings)
        (folder / "metrics.json").write_text(json.dumps(metrics, indent=1), encoding="utf-8")
        page = template("diagnosis").render(**settings, metrics=metrics, notes=notes, version=__version__)
        (folder / "report.html").write_bytes(page.encode(errors="replace"))
    _log.log(logging.INFO if metrics else logging.WARNING, "%s", verdict)
    _log.info("Results: %s", Path(output, "report.html"))
    return Diagnosis(Path(output), sorted({own.label for own in pictures}), metrics, notes)
