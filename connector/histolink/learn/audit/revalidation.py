"""`revalidate`: which labels a panel of classifiers does not believe."""

import json
import logging
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from histolink import __version__
from histolink.agreement.cells import Notes
from histolink.arrays import Array
from histolink.classifier import saved
from histolink.errors import InputError, needing
from histolink.learn.audit.folder import EVIDENCE, SUMMARY, read_summary
from histolink.learn.audit.nuclei import Nuclei, content_digest, ordered_classes, read_nuclei
from histolink.options import AnyPath, as_classes
from histolink.profile import load_profiles
from histolink.progress import refresh_seconds
from histolink.results.archives import write_arrays
from histolink.results.files import UNFINISHED, write_json
from histolink.results.new_folder import held, new_folder
from histolink.slides.pixel_size import parse_mpp

with needing("revalidate", "learn"):
    from histolink.learn.audit import outputs
    from histolink.learn.audit.members import Member, UnavailableError, panel_of
    from histolink.learn.audit.panel import STACK, Opinion, cache_file, cross_validate, fit_stack, stacked, votes_of
    from histolink.learn.folds import assign_folds

_CACHE, _CLASSIFIER = "cache", "classifier"

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Revalidation:
    output: Path
    nuclei: int
    flagged: int
    models: list[dict[str, Any]]
    """The `model`, `accuracy`, `f1` by class, `confusion` and `seconds` of each."""
    unavailable: dict[str, str]
    """The networks that did not vote, and why."""
    classifier: Path | None


def _claim(output: Path, identity: dict[str, Any]) -> None:
    """Reviewers' decisions lie in the folder, so it stays with the labels that it was made from."""
    if (output / SUMMARY).exists():
        if any(read_summary(output)[name] != identity[name] for name in ("content", "reading")):
            raise InputError(
                f"{output} is the revalidation of other labels, or of these read otherwise: choose a new folder"
            )
    elif any(not path.name.startswith(".histolink") for path in output.iterdir()):
        raise InputError(f"{output} holds files that would be lost: choose a new or empty folder")


def _nuclei(dataset: Path, output: Path, identity: dict[str, Any]) -> tuple[Nuclei, list[str]]:
    path = output / _CACHE / __version__ / "nuclei.npz"
    if not path.exists():
        notes = Notes()
        nuclei = read_nuclei(dataset, notes, **identity["reading"])
        if not (output / SUMMARY).exists():
            write_json(output / SUMMARY, identity | {"finished": False})
        path.parent.mkdir(parents=True, exist_ok=True)
        write_arrays(path, notes=np.array(notes.sentences(), str), **nuclei.to_arrays())
    with np.load(path) as stored:
        columns = dict(stored)
    sentences = columns.pop("notes").tolist()
    return Nuclei(**columns), sentences


def _groups(nuclei: Nuclei, fold_by: str, notes: list[str]) -> Array | None:
    if fold_by == "group" and len(set(nuclei.groups.tolist())) > 1 and all(nuclei.groups.tolist()):
        return nuclei.groups
    if fold_by == "group" and 1 < len(set(nuclei.names.tolist())) < len(nuclei.names):
        notes.append(
            "There is only one group, so the folds are by field, and the accuracies are too high for a new patient."
        )
        return nuclei.names
    cause = "The nuclei have no groups to go by, so folds" if fold_by == "group" else "Folds"
    notes.append(
        f"{cause} are by nucleus. Models then learn from a nucleus's neighbours, and the accuracies are too high."
    )
    return None


def _save(
    name: str,
    members: Sequence[Member],
    voters: Sequence[Opinion],
    nuclei: Nuclei,
    labels: Array,
    seed: int,
    output: Path,
) -> Path:
    """Its models learn from all the nuclei."""
    by_name, weights = {member.name: member for member in members}, None
    if name == STACK:
        best, weights = fit_stack(np.stack([own.probabilities for own in voters]), labels)
    chosen = [by_name[voters[place].name] for place in best] if name == STACK else [by_name[name]]
    with new_folder(output / _CLASSIFIER, "contents") as folder:
        for number, member in enumerate(chosen):
            inputs = member.inputs(nuclei, cache_file(output / _CACHE / __version__, member.name))
            member.fit(inputs, labels, seed).export(folder / saved.model_file(number))
        settings = {
            "format_version": saved.FORMAT_VERSION,
            "classes": ordered_classes(nuclei.labels),
            "models": [{"name": member.name, "takes": member.takes} for member in chosen],
            "stack": None if weights is None else weights.tolist(),
        }
        (folder / saved.SETTINGS).write_text(json.dumps(settings, indent=1), encoding="utf-8")
    return output / _CLASSIFIER


def _poll(
    members: Sequence[Member], nuclei: Nuclei, labels: Array, folds: Array, seed: int, cache: Path, *, progress: bool
) -> tuple[list[Opinion], dict[str, str]]:
    voters, unavailable, total = [], {}, len(members) * (folds.max() + 1)
    with tqdm(total=total, unit="fold", leave=False, disable=not progress, mininterval=refresh_seconds()) as bar:
        for member in members:
            bar.set_description(member.name, refresh=False)
            try:
                voters.append(cross_validate(member, nuclei, labels, folds, seed, cache, bar.update))
            except UnavailableError as error:
                unavailable[member.name] = str(error)
                _log.warning("%s does not vote: %s", member.name, error)
    if not voters:
        raise InputError("no model of the panel could be loaded; --panel offline needs no download")
    return voters, unavailable


def revalidate(
    dataset: AnyPath,
    output: AnyPath,
    *,
    panel: str | Sequence[str] = "default",
    fine_tune: bool = False,
    folds: int = 10,
    fold_by: str = "group",
    save: str | None = None,
    tumour: bool = False,
    machine_labels: bool = False,
    mpp: str | float | None = None,
    profile: AnyPath = "default",
    seed: int = 0,
    progress: bool = False,
) -> Revalidation:
    """Cross-validate a panel of classifiers on labelled nuclei, and flag those that most of them get wrong.

    The options are those of `histolink revalidate`. The same call carries on where an interrupted one stopped.
    """
    dataset, output, members = Path(dataset), Path(output), panel_of(as_classes(panel), fine_tune=fine_tune)
    names = [member.name for member in members] + [STACK] * (len(members) > 1)
    if save is not None:
        wanted = save.removeprefix("timm/")
        if (save := next((name for name in names if name in (wanted, f"{wanted} tuned")), None)) is None:
            raise InputError(f"--save must name one of the panel: {', '.join(names)}")
    if fold_by not in ("group", "nucleus") or seed < 0:
        raise InputError("--fold-by must be group or nucleus, and --seed cannot be negative")
    if not dataset.is_dir() or dataset.resolve() in (output.resolve(), *output.resolve().parents):
        raise InputError(f"{dataset} must be a folder, and -o must lie outside it")
    thresholds = load_profiles(profile)["er"]
    reading = {"mpp": None if mpp is None else min(parse_mpp(mpp)), "machine_labels": machine_labels, "tumour": tumour}
    identity = {"dataset": str(dataset.resolve()), "content": content_digest(dataset), "reading": reading}
    with held(output):
        _claim(output, identity)
        nuclei, notes = _nuclei(dataset, output, identity)
        classes = ordered_classes(nuclei.labels)
        labels = np.array([classes.index(name) for name in nuclei.labels.tolist()])
        assigned = assign_folds(labels, _groups(nuclei, fold_by, notes), folds, seed)
        for number, name in enumerate(classes):
            if len(set(assigned[labels == number].tolist())) == 1:
                notes.append(f"All nuclei of class {name!r} lie in one fold, so no model can get them right.")
        for note in notes:
            _log.warning("%s", note)
        cache = output / _CACHE / __version__
        voters, unavailable = _poll(members, nuclei, labels, assigned, seed, cache, progress=progress)
        stack = stacked(voters, labels, assigned) if voters[1:] else None
        votes, opinions = votes_of(voters, labels, classes), [*voters, *filter(None, [stack])]
        compared = [*opinions, *filter(None, [outputs.by_thresholds(nuclei, classes, thresholds)])]
        summary: dict[str, Any] = identity | {
            "classes": classes,
            "nuclei": len(labels),
            "flagged": int(votes.is_flagged.sum()),
            "folds": int(assigned.max() + 1),
            "voters": [own.name for own in voters],
            "models": [outputs.figures_of(own, labels, classes) for own in compared],
            "unavailable": unavailable,
            "notes": notes,
        }
        write_json(output / SUMMARY, summary | {"finished": False})
        outputs.write_tables(output, nuclei, classes, opinions, votes)
        shutil.rmtree(draft := output / UNFINISHED, ignore_errors=True)
        outputs.write_crops(draft, dataset, nuclei, votes)
        shutil.rmtree(output / "flagged", ignore_errors=True)
        draft.rename(output / "flagged")
        places = {name: getattr(nuclei, name) for name in ("names", "ids", "images", "groups", "mpp", "outlines")}
        shares = np.stack([own.probabilities for own in opinions])
        write_arrays(
            output / EVIDENCE,
            **places,
            labels=labels,
            probabilities=shares,
            flagged=votes.is_flagged,
            doubt=votes.doubt,
        )
        (output / "report.html").write_bytes(outputs.render(summary, nuclei, voters, votes))
        write_json(output / SUMMARY, summary | {"finished": True})
        for model in summary["models"]:
            _log.info("%s: accuracy %.3f", model["model"], model["accuracy"])
        _log.info(
            "%s of %s nuclei are flagged. To see them: histolink review %s",
            f"{summary['flagged']:,}",
            f"{len(labels):,}",
            output,
        )
        if save not in (None, *(own.name for own in opinions)):
            raise InputError(f"{save} cannot be saved, since not enough of the panel could be loaded")
        classifier = _save(save, members, voters, nuclei, labels, seed, output) if save else None
    if classifier:
        _log.info("Classifier: %s", classifier)
    return Revalidation(output, len(labels), summary["flagged"], summary["models"], unavailable, classifier)
