"""The options that several commands share."""

import argparse
from collections.abc import Callable
from typing import Any

import histolink

ENGINES = "builtin|stardist|cellpose|bunet|frcnn"


def add_command(commands: Any, name: str, summary: str, run: Callable[..., int]) -> argparse.ArgumentParser:
    """`run` gets the options as keywords, and `progress`; it returns the exit status."""
    parser: argparse.ArgumentParser = commands.add_parser(name, help=summary, description=summary)
    parser.add_argument("-q", "--quiet", action="store_true", help="print only warnings and errors")
    parser.set_defaults(run=run)
    return parser


def succeeding(function: str) -> Callable[..., int]:
    """The `run` of a command whose Python function prints its own outcome, and either finishes or raises."""

    def run(**options: Any) -> int:
        getattr(histolink, function)(**options)
        return 0

    return run


def add_roi_class(parser: argparse.ArgumentParser) -> None:
    summary = "take only regions of this class, as tumour; may be repeated"
    parser.add_argument("--roi-class", dest="roi_classes", action="append", default=[], metavar="NAME", help=summary)


def add_sync_options(parser: argparse.ArgumentParser, default_folder: str) -> None:
    parser.add_argument("-o", "--output", metavar="OUT", help=f"the result folder (default: {default_folder})")
    parser.add_argument("--dry-run", action="store_true", help="print the plan and write nothing")
    parser.add_argument("--forget-deletions", action="store_true", help="bring back the nuclei that people deleted")


def add_mpp(parser: Any) -> None:
    parser.add_argument("--mpp", help="µm per pixel, as in 0.25 or 0.25x0.5; overrides the stated size")


def add_workers(parser: Any) -> None:
    parser.add_argument("--workers", type=int, metavar="N", help="threads (default: one for each core, up to 8)")


def add_push_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="FOLDER", help="one that was reviewed, or that diagnose predict wrote")
    parser.add_argument("--dataset", metavar="FOLDER", help="where a revalidated dataset has moved")
    add_mpp(parser)
    parser.add_argument("--dry-run", action="store_true", help="print the plan and write nothing")


def add_pull_options(parser: argparse.ArgumentParser) -> None:
    add_mpp(parser)
    parser.add_argument("--marker", help="that of images that were never synced (default: from the name)")


def add_model_options(parser: Any, model_help: str) -> None:
    parser.add_argument(
        "--engine", metavar=ENGINES, help="what finds the nuclei (default: the model's own, or builtin)"
    )
    parser.add_argument("--model", metavar="NAME_OR_PATH", help=model_help)
    add_model_mpp(parser)


def add_model_mpp(parser: Any) -> None:
    parser.add_argument(
        "--model-mpp", metavar="MPP", help="the µm per pixel that the model works at (default: its own)"
    )


def add_analysis_options(parser: argparse.ArgumentParser, *, for_calibration: bool = False) -> None:
    """Options that are not given are left out, so that their defaults live in the Python API alone."""
    group = parser.add_argument_group("analysis", argument_default=argparse.SUPPRESS)
    add = group.add_argument
    add(
        "--marker",
        metavar="er|pr|ki67|her2|til|none",
        help="what to score; none gives outlines only (default: from the name)",
    )
    add("--profile", help="default, published, or a TOML file of settings for each marker")
    add_model_options(group, "a model folder or file, or the name of a published model")
    add("--tile-size", type=int, metavar="PIXELS", help="changes speed and memory")
    add_workers(group)
    if not for_calibration:
        add_mpp(group)
        add("--slides-table", metavar="TABLE", help="CSV or xlsx with the columns slide, patient, marker, profile")
        add("--classifier", metavar="FOLDER", help="one from revalidate --save, in place of the thresholds")
        add("--borderline-only", action="store_true", help="ask the classifier only about nuclei near a threshold")
        add("--scheduler", metavar="ADDRESS", help="run on the workers of this Dask scheduler")
