"""Finds, classifies and scores nuclei in breast-cancer pathology slides."""

import importlib
from typing import TYPE_CHECKING, Any

from histolink.errors import HistolinkError, InputError, SlideError

if TYPE_CHECKING:
    from histolink.agreement.study import Agreement, agree
    from histolink.batch import prelabel
    from histolink.demonstration import demo
    from histolink.learn.audit.revalidation import Revalidation, revalidate
    from histolink.learn.calibration import calibrate
    from histolink.learn.evaluation import Evaluation, evaluate
    from histolink.learn.stardist_export import export
    from histolink.learn.training import Training, train
    from histolink.outcome.patches.prediction import diagnose_predict
    from histolink.outcome.patches.training import Diagnosis, diagnose_train
    from histolink.outcome.survival.prediction import SurvivalCurves, prognose_predict
    from histolink.outcome.survival.study import Prognosis, prognose_fit
    from histolink.platforms.cytomine.check import cytomine_check
    from histolink.platforms.cytomine.pull import cytomine_pull
    from histolink.platforms.cytomine.sync import cytomine_sync
    from histolink.platforms.qupath.create import qupath_create
    from histolink.platforms.qupath.pull import qupath_pull
    from histolink.platforms.qupath.sync import qupath_sync
    from histolink.profile import Profile
    from histolink.pushing import cytomine_push, qupath_push
    from histolink.rescoring import rescore
    from histolink.reviewing.commands import review, review_apply, review_export
    from histolink.runs import Run
    from histolink.score import Score, score_counts
    from histolink.service.cytomine import cytomine_watch
    from histolink.service.folder import prelabel_watch
    from histolink.service.qupath import qupath_watch

__version__ = "0.1.0"
__all__ = [
    "Agreement",
    "Diagnosis",
    "Evaluation",
    "HistolinkError",
    "InputError",
    "Profile",
    "Prognosis",
    "Revalidation",
    "Run",
    "Score",
    "SlideError",
    "SurvivalCurves",
    "Training",
    "agree",
    "calibrate",
    "cytomine_check",
    "cytomine_pull",
    "cytomine_push",
    "cytomine_sync",
    "cytomine_watch",
    "demo",
    "diagnose_predict",
    "diagnose_train",
    "evaluate",
    "export",
    "prelabel",
    "prelabel_watch",
    "prognose_fit",
    "prognose_predict",
    "qupath_create",
    "qupath_pull",
    "qupath_push",
    "qupath_sync",
    "qupath_watch",
    "rescore",
    "revalidate",
    "review",
    "review_apply",
    "review_export",
    "score_counts",
    "train",
]

# Imported on first use, so that `histolink --help` loads no numerical library.
_HOMES = {
    "Agreement": "agreement.study",
    "agree": "agreement.study",
    "Training": "learn.training",
    "train": "learn.training",
    "export": "learn.stardist_export",
    "Evaluation": "learn.evaluation",
    "evaluate": "learn.evaluation",
    "Revalidation": "learn.audit.revalidation",
    "revalidate": "learn.audit.revalidation",
    "review": "reviewing.commands",
    "review_apply": "reviewing.commands",
    "review_export": "reviewing.commands",
    "qupath_push": "pushing",
    "cytomine_push": "pushing",
    "Prognosis": "outcome.survival.study",
    "prognose_fit": "outcome.survival.study",
    "SurvivalCurves": "outcome.survival.prediction",
    "prognose_predict": "outcome.survival.prediction",
    "Diagnosis": "outcome.patches.training",
    "diagnose_train": "outcome.patches.training",
    "diagnose_predict": "outcome.patches.prediction",
    "calibrate": "learn.calibration",
    "Profile": "profile",
    "Run": "runs",
    "Score": "score",
    "cytomine_check": "platforms.cytomine.check",
    "cytomine_pull": "platforms.cytomine.pull",
    "cytomine_sync": "platforms.cytomine.sync",
    "demo": "demonstration",
    "prelabel": "batch",
    "qupath_create": "platforms.qupath.create",
    "qupath_pull": "platforms.qupath.pull",
    "qupath_sync": "platforms.qupath.sync",
    "rescore": "rescoring",
    "score_counts": "score",
    "cytomine_watch": "service.cytomine",
    "prelabel_watch": "service.folder",
    "qupath_watch": "service.qupath",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
