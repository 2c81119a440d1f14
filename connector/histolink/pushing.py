"""`push`: carries a review's decisions, or a prediction's regions, to a platform."""

from collections.abc import Sequence
from pathlib import Path
from typing import Unpack

from histolink.options import AnyPath
from histolink.outcome.patches.prediction import proposals_in
from histolink.platforms.cytomine.credentials import Login
from histolink.platforms.cytomine.propose import propose_to_images
from histolink.platforms.cytomine.relabel import relabel_images
from histolink.platforms.qupath.propose import propose_to_project
from histolink.platforms.qupath.relabel import relabel_project
from histolink.results.diagnosis_files import SUMMARY
from histolink.reviewing.commands import relabels_in
from histolink.runs import Run


def qupath_push(
    project: AnyPath,
    folder: AnyPath,
    *,
    dataset: AnyPath | None = None,
    slides: AnyPath | Sequence[AnyPath] = (),
    mpp: str | float | None = None,
    dry_run: bool = False,
) -> Run:
    """Give a QuPath project the classes that were changed in a reviewed folder, or a prediction folder's regions."""
    if Path(folder, SUMMARY).is_file():
        return propose_to_project(project, proposals_in(Path(folder)), slides=slides, mpp=mpp, dry_run=dry_run)
    return relabel_project(project, relabels_in(Path(folder), dataset), slides=slides, mpp=mpp, dry_run=dry_run)


def cytomine_push(
    project: int,
    folder: AnyPath,
    *,
    dataset: AnyPath | None = None,
    mpp: str | float | None = None,
    dry_run: bool = False,
    **login: Unpack[Login],
) -> Run:
    """Give a Cytomine project the terms that were changed in a reviewed folder, or a prediction folder's regions."""
    if Path(folder, SUMMARY).is_file():
        return propose_to_images(project, proposals_in(Path(folder)), mpp=mpp, dry_run=dry_run, **login)
    return relabel_images(project, relabels_in(Path(folder), dataset), mpp=mpp, dry_run=dry_run, **login)
