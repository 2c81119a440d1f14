"""`train`: from dataset folders to a judged model folder."""

import hashlib
import logging
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout

from histolink.agreement.cells import Notes
from histolink.agreement.truth import Labelled
from histolink.dataset import read_dataset
from histolink.errors import InputError, needing
from histolink.learn.examples import load_examples
from histolink.learn.loop import CHECKPOINTS, Budget, Loop
from histolink.learn.record import Record, group_digest, groups_seen, read_record
from histolink.learn.splits import Split, groups_of, split_fields
from histolink.learn.subjects import LYMPHOCYTES, NUCLEI, Subject
from histolink.learn.trainer import SCRATCH_MPP, Course, Trainer
from histolink.learn.verdict import judge, judging
from histolink.options import AnyPath, as_paths
from histolink.results.files import UNFINISHED, file_digest
from histolink.segment.frcnn_design import FRCNN, READ_MPP, Design, stored_design
from histolink.segment.loading import Model, engine_for, engine_name, find_model
from histolink.segment.model_folder import loading
from histolink.slides.pixel_size import parse_mpp

MOST_PIXELS = 800_000_000
"""Training fields are held in memory, at six bytes a pixel."""

_QUICK_MINUTES, _USUAL_MINUTES = 3.0, 30.0
_SELECTS_BY = {"cellpose": "pixel_f1", "bunet": "pixel_f1"}
"""The others' learning rate falls to nothing, so their last weights are their best."""
_LOCK = ".histolink-lock"

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Training:
    output: Path
    is_better: bool | None
    """Whether it beat its starting point; None if no group could be held out."""
    verdict: str
    held_out: list[str]
    """The groups that judged it."""
    figures: dict[str, float]
    start_figures: dict[str, float]
    steps: int


def _extra_for(engine: str | None) -> str:
    return engine if engine in ("stardist", "cellpose") else "learn"


def _trainer(engine: str, course: Course) -> Trainer:
    with needing(f"training {engine}", _extra_for(engine)):
        if engine == "stardist":
            from histolink.learn.stardist_trainer import StarDistTrainer

            return StarDistTrainer(course)
        if engine == "cellpose":
            from histolink.learn.cellpose_trainer import CellposeTrainer

            return CellposeTrainer(course)
        if engine == "bunet":
            from histolink.learn.bunet_trainer import BUNetTrainer

            return BUNetTrainer(course)
        from histolink.learn.builtin_trainer import BuiltinTrainer

        return BuiltinTrainer(course)


def _detector_trainer(course: Course, fields: Sequence[Labelled], design: Design, imagenet: str | None) -> Trainer:
    with needing(f"training {FRCNN}", "learn"):
        from histolink.learn.frcnn_trainer import FrcnnTrainer

    return FrcnnTrainer(course, fields, design, imagenet)


def _design(
    engine: str, start: Model | None, backbone: str | None, anchors: str | Sequence[int] | None
) -> Design | None:
    """None for an engine that finds nuclei."""
    if engine != FRCNN:
        if (backbone, anchors) != (None, None):
            raise InputError(f"--backbone and --anchors go with --engine {FRCNN}")
        return None
    if start is None:
        return Design().changed(backbone, anchors)
    with loading(start.path):
        own = stored_design(start.settings)
    if own.changed(backbone, anchors) != own:
        raise InputError(f"{start.label} has {own.backbone} and anchors {own.anchors}, which training cannot change")
    return own


def _starting_point(engine: str | None, model: AnyPath | None, mpp: str | float | None, scratch: bool) -> Model | None:
    if scratch and model is not None:
        raise InputError("--from-scratch and --model contradict each other")
    if model is not None:
        return find_model(engine, model, mpp)
    try:
        return None if scratch or engine in ("bunet", FRCNN) else find_model(engine, None, mpp)
    except InputError as error:
        raise InputError(f"{error}; or train with --from-scratch") from error


def _usable_fields(datasets: Sequence[Path], subject: Subject) -> list[Labelled]:
    notes = Notes()
    fields = subject.fields([field for dataset in datasets for field in read_dataset(dataset)], notes)
    for own in fields:
        if not own.is_complete:
            notes.field(own.field, "not reviewed, where only the corrections teach")
    for sentence in notes.sentences():
        _log.warning("%s", sentence)
    if not any(own.nuclei for own in fields):
        raise InputError(
            f"no field has a {subject.one} that a person drew, changed or reviewed, so there is nothing to learn; "
            "deletions teach only beside some of those"
        )
    return fields


def _check_teachable(fields: Sequence[Labelled], start: Model | None) -> None:
    if not any(own.is_complete for own in fields) and not (start and start.engine == "builtin"):
        raise InputError(
            "no training field is labelled throughout, and only fine-tuning builtin can learn from corrections alone: "
            "mark regions as reviewed, and pull again"
        )
    if (pixels := sum(own.pixels for own in fields)) > MOST_PIXELS:
        raise InputError(
            f"the training fields have {pixels / 1e6:,.0f} million pixels; the limit is {MOST_PIXELS // 10**6}"
        )


def _fingerprint(split: Split, subject: Subject, *settings: object) -> str:
    digest = hashlib.sha256(ascii(settings).encode())
    for use, fields in enumerate(split):
        for own in fields:
            digest.update(ascii((use, own.field.mpp, own.is_complete, file_digest(own.field.image_path))).encode())
            for array in subject.labels(own):
                digest.update(array.tobytes())
    return digest.hexdigest()


def _record_in(output: Path, inputs: str) -> Record | None:
    record = read_record(output)
    if record is not None and record.inputs != inputs:
        raise InputError(f"{output} holds a model of other data or settings, which would be lost: choose a new folder")
    if record is None and any(not path.name.startswith((UNFINISHED, _LOCK)) for path in output.glob("*")):
        raise InputError(f"{output} holds files that would be lost: choose a new or empty folder")
    return record


def _few(fields: Sequence[Labelled], area_mm2: float) -> list[Labelled]:
    """Enough for a curve, from as many groups as may be."""
    shuffled = [fields[index] for index in np.random.default_rng(0).permutation(len(fields))]
    shuffled.sort(key=lambda own: not own.nuclei)
    return shuffled[: np.searchsorted(np.cumsum([own.area_mm2 for own in shuffled]), area_mm2) + 1]


def _verdict(output: Path, start: Model | None, split: Split, subject: Subject) -> dict[str, Any]:
    if not split.held_out:
        return {"is_better": None, "sentence": "No group was held out, so the new model is not judged."}
    old = start or find_model("builtin", None)
    fields, seen = judging(split.held_out), groups_seen(old.path)
    return judge(
        subject,
        engine_for(find_model(None, output)),
        engine_for(old),
        "its starting point" if start else subject.default,
        fields,
        old_saw_them=any(group_digest(group) in seen for group in groups_of(fields)),
    )


def _budget(minutes: float | None, steps: int | None, start: Model | None) -> Budget:
    for option, value in (("--minutes", minutes), ("--steps", steps)):
        if value is not None and not 0 < value < math.inf:
            raise InputError(f"{option} must be above 0, not {value}")
    usual = _QUICK_MINUTES if start and start.engine == "builtin" else _USUAL_MINUTES
    return Budget(minutes or (math.inf if steps else usual), steps or math.inf)


def train(
    dataset: AnyPath | Iterable[AnyPath],
    output: AnyPath,
    *,
    engine: str | None = None,
    model: AnyPath | None = None,
    model_mpp: str | float | None = None,
    from_scratch: bool = False,
    plain: bool = False,
    backbone: str | None = None,
    anchors: str | Sequence[int] | None = None,
    minutes: float | None = None,
    steps: int | None = None,
    hold_out: float = 0.2,
    learning_rate: float | None = None,
    seed: int = 0,
    progress: bool = False,
) -> Training:
    """Train or fine-tune a model on one or more dataset folders, and judge it on held-out groups.

    The same call carries on where an interrupted one stopped, or trains further if it gives a larger budget.
    """
    output, engine = Path(output), engine and engine_name(engine)
    if not 0 <= hold_out < 1 or seed < 0 or not 0 < (1e-4 if learning_rate is None else learning_rate) < 1:
        raise InputError("--hold-out and --learning-rate must be from 0 to under 1, and --seed cannot be negative")
    with needing("training", _extra_for(engine)):
        from histolink.learn.card import draw_curves, write_card
    start = _starting_point(engine, model, model_mpp, from_scratch)
    engine, budget = start.engine if start else engine or "builtin", _budget(minutes, steps, start)
    if plain and (engine != "bunet" or (start and not start.settings.get("plain"))):
        raise InputError("--plain goes with --engine bunet, and not with a --model that has dense blocks")
    design = _design(engine, start, backbone, anchors)
    subject = LYMPHOCYTES if design else NUCLEI
    imagenet = f"timm/{design.backbone}.a1_in1k" if design and not (start or from_scratch) else None
    seen = groups_seen(start.path) if start else set()
    split = split_fields(_usable_fields(as_paths(dataset), subject), hold_out, seen, validates=engine in _SELECTS_BY)
    _check_teachable(split.training, start)
    if start is None:
        mpp = (READ_MPP if design else SCRATCH_MPP) if model_mpp is None else min(parse_mpp(model_mpp, "--model-mpp"))
    else:
        mpp = start.settings["mpp"] or float(np.median([own.field.mpp for own in split.training]))
    shape = (design, imagenet) if design else plain
    inputs = _fingerprint(split, subject, engine, start and engine_for(start).digest, mpp, shape, learning_rate, seed)
    for use, fields in split._asdict().items():
        if fields:
            names = f" ({', '.join(groups_of(fields))})" * (use == "held_out")
            _log.info(
                "%s: fields %d, groups %d%s",
                use.replace("_", " ").capitalize(),
                len(fields),
                len(groups_of(fields)),
                names,
            )

    _record_in(output, inputs)
    course = Course(() if design else load_examples(split.training), start, mpp, seed, learning_rate, plain)
    trainer = _detector_trainer(course, split.training, design, imagenet) if design else _trainer(engine, course)
    output.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(output / _LOCK, timeout=0):
            seen |= {group_digest(group) for group in groups_of(split.training + split.validation)}
            record = _record_in(output, inputs) or Record(inputs, sorted(seen))
            if record.verdict is None or budget.spent(record) < 1:
                if record.steps:
                    _log.info("Carrying on from step %d, after %.1f minutes.", record.steps, record.seconds / 60)
                else:
                    record.write(output)
                checked = _few(judging(split.validation or split.held_out), subject.checked_mm2)

                def check(folder: Path) -> dict[str, float]:
                    return subject.figures_of(subject.counts_on(engine_for(find_model(None, folder)), checked))

                select_by = _SELECTS_BY.get(engine) if split.validation else None
                Loop(trainer, output, record, check if checked else None, select_by).run(
                    budget, seed, progress=progress
                )
                record.verdict = _verdict(output, start, split, subject)
                draw_curves(output, record, subject, "validation" if split.validation else "held-out")
                write_card(
                    output, record, split, start, trainer, engine_for(find_model(None, output)), subject, imagenet
                )
                record.write(output)
    except Timeout as error:
        raise InputError(f"another run is training into {output}") from error
    verdict = record.verdict
    _log.log(logging.INFO if verdict["is_better"] else logging.WARNING, "%s", verdict["sentence"])
    _log.info("Model: %s (its %s folder is needed only to train further)", output, CHECKPOINTS)
    figures = verdict.get("new", {}), verdict.get("start", {})
    return Training(
        output, verdict["is_better"], verdict["sentence"], groups_of(split.held_out), *figures, record.steps
    )
