"""`evaluate --marker til`: detectors and the default rule, against boxes, points or counts."""

import logging
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from scipy.stats import spearmanr

from histolink.agreement.boxes import Boxes, boxed_fields, boxes_of, lymphocyte_stained
from histolink.agreement.cells import Notes
from histolink.agreement.detection import FIGURES, count, counts_of, figure, lymphocytes_in
from histolink.agreement.truth import Labelled, Truth
from histolink.arrays import Array
from histolink.dataset import Field
from histolink.errors import InputError
from histolink.learn.evaluation_report import Gallery, defined, page, write_tables
from histolink.learn.verdict import judging_noted
from histolink.progress import counted
from histolink.results.new_folder import new_folder
from histolink.segment.engine import Engine
from histolink.segment.loading import Model, engine_for

_log = logging.getLogger(__name__)


def _counted(fields: Sequence[Field], notes: Notes) -> list[Labelled]:
    usable = []
    for field in lymphocyte_stained(fields, notes):
        if not field.label:
            notes.field(field, "left out because they have neither a file in labels/ nor a label")
        elif not field.label.isdecimal():
            raise InputError(f"{field.folder}: the label of {field.name} must be a count, not {field.label!r}")
        else:
            usable.append(Labelled(field, int(field.label), field.labelled_area().size, True))
    return usable


def _usable(name: str, fields: Sequence[Field], notes: Notes) -> tuple[list[Labelled], bool]:
    """The fields to judge by, and whether their lymphocytes have places, or only a number."""
    has_places = any(field.reference() is not None for field in fields)
    usable = judging_noted(boxed_fields(fields, notes), notes) if has_places else _counted(fields, notes)
    if not usable:
        raise InputError(" ".join([f"{name} has no field with boxes, points or a count.", *notes.sentences()]))
    return usable, has_places


def _figures(counts: Array) -> dict[str, Any]:
    figures = {name: defined(float(figure(name, counts))) for name in FIGURES}
    return {"labelled": int(counts[2]), "found": int(counts[1])} | figures


def _measure(
    engine: Engine, fields: Sequence[Labelled], has_places: bool, gallery: Gallery, label: str
) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """The summary, and a row for each image."""
    # The first run compiles and allocates.
    next(lymphocytes_in(engine, [min(fields, key=lambda own: own.pixels)]))
    images, parts, seconds = [], [], 0.0
    for own, cells, took in lymphocytes_in(engine, fields):
        field = own.field
        if has_places:
            truth = boxes_of(field)
            counts = count(truth, cells.centres, field.mpp)
        else:
            truth = Boxes(np.empty((0, 4)), field.labelled_area(), True)
            counts = counts_of(math.nan, int(count(truth, cells.centres, field.mpp)[1]), own.nuclei)
        parts.append(counts)
        seconds += took
        images.append({"image": field.name, "group": field.group} | _figures(counts))
        no_outlines = np.zeros(truth.known.shape, np.uint16)
        gallery.add(label, Truth(field, no_outlines, truth.centres, truth.known, truth.is_complete), cells, images[-1])
    engine.release()
    found, labelled = np.transpose(parts)[1:3]
    rank = float(spearmanr(found, labelled)[0]) if np.ptp(found) and np.ptp(labelled) else None
    speed = seconds / sum(own.area_mm2 for own in fields)
    summary = {"images": len(images), **_figures(np.sum(parts, axis=0)), "spearman": rank, "seconds_per_mm2": speed}
    return summary, images


def evaluate_lymphocytes(
    output: Path, models: Mapping[str, Model], datasets: Mapping[str, Sequence[Field]], notes: Notes, progress: bool
) -> list[dict[str, Any]]:
    """Write the result folder, and return the rows of its summary. Both mappings are by the names to show."""
    sets = {name: _usable(name, fields, notes) for name, fields in datasets.items()}
    for sentence in notes.sentences():
        _log.warning("%s", sentence)
    rows, images = [], []
    with new_folder(output, "contents") as folder:
        engines = {label: engine_for(model) for label, model in models.items()}
        # A field with no lymphocyte is worth a picture too: it shows the artefacts.
        galleries = {
            name: Gallery(folder / "overlays" / name, [own._replace(nuclei=1) for own in fields])
            for name, (fields, _) in sets.items()
        }
        for name, label in counted([(name, label) for name in sets for label in engines], "trial", shown=progress):
            about = {"dataset": name, "model": label, "engine": engines[label].name}
            summary, own = _measure(engines[label], *sets[name], galleries[name], label)
            rows.append(about | {"truth": "places" if sets[name][1] else "counts"} | summary)
            images += [about | image for image in own]
            shown = {"F1": "instance_f1", "count error": "count_error", "Spearman": "spearman"}
            figures = [f"{word} {summary[key]:.3f}" for word, key in shown.items() if summary[key] is not None]
            _log.info("%s, %s: %s", name, label, ", ".join(figures))
        write_tables(folder, rows, images, engines, notes.sentences())
        report = page("lymphocyte_evaluation", galleries, notes.sentences(), rows=rows, images=images)
        (folder / "report.html").write_bytes(report)
    return rows
