import argparse
from typing import Any

import histolink
from histolink.cli.console import conclude
from histolink.cli.options import (
    add_analysis_options,
    add_command,
    add_pull_options,
    add_push_options,
    add_roi_class,
    add_sync_options,
)
from histolink.cli.watch import add_watch_options


def _add_project(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("project", metavar="PROJECT", help="the project's folder or its .qpproj file")
    parser.add_argument(
        "--slides",
        action="append",
        default=[],
        metavar="DIR",
        help="where to look for slides that have moved; may be repeated",
    )


def _add_reading(parser: argparse.ArgumentParser) -> None:
    _add_project(parser)
    parser.add_argument("--via", choices=("native", "paquo"), default="native", help="paquo uses an installed QuPath")
    add_roi_class(parser)


def _sync(**options: Any) -> int:
    return conclude(histolink.qupath_sync(**options), None if options["dry_run"] else "report.html")


def _pull(progress: bool, **options: Any) -> int:
    return conclude(histolink.qupath_pull(**options), "")


def _push(progress: bool, **options: Any) -> int:
    return conclude(histolink.qupath_push(**options), None)


def _create(progress: bool, **options: Any) -> int:
    return conclude(histolink.qupath_create(**options), "")


def add_to(commands: Any) -> None:
    parser = commands.add_parser("qupath", help="Sync a QuPath project, pull its labels, or create one from results.")
    actions = parser.add_subparsers(title="actions", metavar="ACTION", required=True)
    sync = add_command(actions, "sync", "Analyse a project's annotations and write nuclei and scores into it.", _sync)
    _add_reading(sync)
    add_sync_options(sync, "PROJECT-histolink, beside it")
    add_analysis_options(sync)
    add_watch_options(sync, "qupath_watch")

    pull = add_command(actions, "pull", "Write regions and corrected nuclei as a dataset folder.", _pull)
    _add_reading(pull)
    pull.add_argument("-o", "--output", required=True, metavar="OUT", help="the dataset folder")
    add_pull_options(pull)

    push = add_command(actions, "push", "Add a review's changed classes, or predicted regions.", _push)
    _add_project(push)
    add_push_options(push)

    create = add_command(actions, "create", "Make a new project from a result folder.", _create)
    create.add_argument("results", metavar="RESULTS", help="the -o folder of histolink prelabel")
    create.add_argument(
        "-o", "--output", dest="project", required=True, metavar="PROJECT", help="a new or empty folder"
    )
