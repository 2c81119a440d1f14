"""`evaluate`: engines side by side on labelled fields."""

import logging
import math
import os
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from histolink.agreement.cells import Notes
from histolink.agreement.segmentation import FIGURES, figure, roc
from histolink.agreement.trial import trial
from histolink.agreement.truth import Labelled, labelled_fields
from histolink.dataset import Field, read_dataset
from histolink.errors import InputError
from histolink.learn.evaluation_report import Gallery, defined, render, write_tables
from histolink.learn.lymphocyte_evaluation import evaluate_lymphocytes
from histolink.learn.record import group_digest, groups_seen
from histolink.learn.splits import TEST
from histolink.learn.verdict import judging_noted
from histolink.markers.names import parse_marker
from histolink.options import AnyPath, as_paths
from histolink.progress import counted
from histolink.results.new_folder import new_folder
from histolink.segment.engine import Engine
from histolink.segment.frcnn_design import FRCNN
from histolink.segment.loading import Model, engine_for, engine_name, find_model

COLUMNS = (*FIGURES, "pixel_auc", "seconds_per_mm2")

_SHOWN = {"instance_f1": "nucleus F1", "pq": "PQ", "aji": "AJI", "pixel_f1": "pixel F1"}

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Evaluation:
    output: Path
    rows: list[dict[str, Any]]
    """One for each dataset and model, as in `summary.csv`."""
    notes: list[str]


def _listed(given: AnyPath | Iterable[AnyPath]) -> list[str]:
    return [str(one) for one in ([given] if isinstance(given, str | os.PathLike) else given)]


def _models(engines: Sequence[str], models: Sequence[str], mpp: str | float | None) -> list[Model]:
    """A model that is a name goes with the one engine that publishes models. An engine with none gets its own."""
    engines = [engine_name(engine) for engine in engines]
    publishers = [engine for engine in engines if engine in ("stardist", "cellpose")]
    found = []
    for model in models:
        is_name = not Path(model).exists()
        if is_name and publishers[1:]:
            raise InputError(f"{model} is no folder or file, and could name a model of several engines: give its path")
        found.append(find_model(publishers[0] if is_name and publishers else None, model, mpp))
    if len(engines) == len(found) == 1 and engines[0] not in ("builtin", found[0].engine):
        raise InputError(f"{models[0]} is not a model for {engines[0]}, but one for {found[0].engine}")
    # The built-in model is what a new one is compared with, so asking for it always gives it.
    bare = [own for own in engines if own == "builtin" or own not in {model.engine for model in found}]
    found = [find_model(engine, None, mpp) for engine in bare or ["builtin"] * (not found)] + found
    return list({model.path.resolve(): model for model in found}.values())


def _distinct(names: Sequence[str]) -> list[str]:
    counts = Counter(names)
    return [f"{name} ({place})" if counts[name] > 1 else name for place, name in enumerate(names, 1)]


def _candidates(folder: Path, split: str | None, seen: set[str], notes: Notes) -> list[Field]:
    fields: list[Field] = read_dataset(folder)
    names = (split.lower(),) if split else TEST
    if split and names != ("all",) and not any(field.split in names for field in fields):
        raise InputError(f"{folder} has no split {split!r}, only {', '.join(sorted({own.split for own in fields}))}")
    if in_split := [field for field in fields if field.split in names]:
        _log.info("%s: taking the %d fields of the split %r", folder, len(in_split), in_split[0].split)
    kept = []
    for field in in_split or fields:
        is_seen = group_digest(field.group) in seen
        if is_seen and not split:
            notes.field(field, "left out because a model learned from their group (--split all takes them)")
        else:
            kept.append(field)
            if is_seen:
                notes.field(field, "whose group a model learned from, so that its figures are too high")
    return kept


def _chosen(folder: Path, split: str | None, seen: set[str], notes: Notes) -> list[Labelled]:
    usable = judging_noted(labelled_fields(_candidates(folder, split, seen, notes), notes), notes)
    if not any(own.nuclei for own in usable):
        raise InputError(" ".join([f"{folder} has no field with true nuclei to judge by.", *notes.sentences()]))
    return usable


def _figures(counts: Any, histograms: Any, seconds: float, area_mm2: float) -> dict[str, float]:
    figures = {name: float(figure(name, counts)) for name in FIGURES}
    return figures | {"pixel_auc": roc(histograms)[2], "seconds_per_mm2": seconds / area_mm2}


def _measure(engine: Engine, fields: Sequence[Labelled], gallery: Gallery, label: str) -> tuple[Any, list[Any], Any]:
    """The summary, a row for each image, and the ROC."""
    # The first run compiles and allocates.
    next(trial(engine, [min(fields, key=lambda own: (not own.nuclei, own.pixels))]))
    images: list[dict[str, Any]] = []
    parts = []
    for outcome in trial(engine, fields):
        field = outcome.truth.field
        parts.append((outcome.counts, outcome.histograms, outcome.seconds, outcome.is_found.size * field.mpp**2 / 1e6))
        images.append({"image": field.name, "group": field.group} | _figures(*parts[-1]))
        gallery.add(label, outcome.truth, outcome.cells, images[-1])
    totals: list[Any] = [np.sum(part, axis=0) for part in zip(*parts, strict=True)]
    summary: dict[str, object] = {"images": len(images), "nuclei": sum(own.nuclei for own in fields)}
    for name, pooled in _figures(*totals).items():
        values = [image[name] for image in images if not math.isnan(image[name])]
        summary[name] = float(np.mean(values)) if values else None
        summary[f"{name}_sd"] = float(np.std(values, ddof=1)) if values[1:] else None
        summary[f"{name}_pooled"] = defined(float(pooled))
    engine.release()
    return summary, [{name: defined(value) for name, value in image.items()} for image in images], roc(totals[1])[:2]


def evaluate(
    dataset: AnyPath | Iterable[AnyPath],
    output: AnyPath,
    *,
    engine: str | Iterable[str] = (),
    model: AnyPath | Iterable[AnyPath] = (),
    model_mpp: str | float | None = None,
    marker: str | None = None,
    split: str | None = None,
    progress: bool = False,
) -> Evaluation:
    """Measure each model on each dataset, and write tables, overlays and a report. The default is the built-in one.

    With `marker="til"`, lymphocytes are judged and not nuclei, and the default rule is always among the models.
    """
    if marker is not None and parse_marker(marker) != "til":
        raise InputError(f"evaluate judges nuclei, or lymphocytes with --marker til, and not {marker}")
    models, folders = _models(_listed(engine), _listed(model), model_mpp), as_paths(dataset)
    if marker is None and any(own.engine == FRCNN for own in models):
        raise InputError(f"an {FRCNN} model detects stained lymphocytes, and so needs --marker til")
    labels = _distinct([f"{own.engine}: {own.label}" for own in models])
    seen, notes = set().union(*(groups_seen(own.path) for own in models)), Notes()
    names = _distinct([folder.resolve().name for folder in folders])
    if marker is not None:
        rule = find_model("builtin", None)
        judged = {"default rule": rule} | {label: own for label, own in zip(labels, models, strict=True) if own != rule}
        fields = {name: _candidates(folder, split, seen, notes) for name, folder in zip(names, folders, strict=True)}
        results = evaluate_lymphocytes(Path(output), judged, fields, notes, progress)
        return Evaluation(Path(output), results, notes.sentences())
    sets = {name: _chosen(folder, split, seen, notes) for name, folder in zip(names, folders, strict=True)}
    for sentence in notes.sentences():
        _log.warning("%s", sentence)
    rows, images, curves = [], [], []
    with new_folder(Path(output), "contents") as folder:
        engines = dict(zip(labels, map(engine_for, models), strict=True))
        galleries = {name: Gallery(folder / "overlays" / name, fields) for name, fields in sets.items()}
        for name, label in counted([(name, label) for name in sets for label in labels], "trial", shown=progress):
            about = {"dataset": name, "model": label, "engine": engines[label].name}
            summary, own, curve = _measure(engines[label], sets[name], galleries[name], label)
            rows.append(about | {"mpp": engines[label].mpp, "device": engines[label].device} | summary)
            images += [about | image for image in own]
            curves.append(curve)
            shown = ", ".join(
                f"{title} {summary[key]:.3f}" for key, title in _SHOWN.items() if summary[key] is not None
            )
            _log.info("%s, %s: %s, %.2f s per mm²", name, label, shown, summary["seconds_per_mm2_pooled"])
        write_tables(folder, rows, images, engines, notes.sentences())
        (folder / "report.html").write_bytes(render(rows, curves, galleries, notes.sentences()))
    _log.info("Results: %s", Path(output, "report.html"))
    return Evaluation(Path(output), rows, notes.sentences())
