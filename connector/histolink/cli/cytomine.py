import argparse
from pathlib import Path
from typing import Any

import histolink
from histolink.cli.console import conclude
from histolink.cli.options import (
    add_analysis_options,
    add_command,
    add_pull_options,
    add_push_options,
    add_sync_options,
)
from histolink.cli.watch import add_watch_options
from histolink.platforms.cytomine.apps import SET_BY_SERVER, parameters_of


def _add_login(parser: argparse.ArgumentParser, *, needs_project: bool = True) -> None:
    parser.add_argument("--project", type=int, required=needs_project, metavar="ID")
    add = parser.add_argument_group(
        "login", "By default from CYTOMINE_HOST, CYTOMINE_PUBLIC_KEY and so on, which others on the machine cannot see."
    ).add_argument
    add("--host", help="a bare name means https")
    add("--public-key", metavar="KEY")
    add("--private-key", metavar="KEY")
    add("--token", help="a bearer token, for current servers")


def _add_choice(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("regions", "Give names or ids; each option may be repeated.").add_argument
    add("--image", dest="images", action="append", default=[], metavar="NAME", help="only this image")
    add(
        "--roi-term",
        dest="roi_terms",
        action="append",
        default=[],
        metavar="NAME",
        help="only regions with this term, as tumour",
    )
    add(
        "--roi-user",
        dest="roi_users",
        action="append",
        default=[],
        metavar="NAME",
        help="only regions that this user drew",
    )
    add("--reviewed-only", action="store_true", help="only reviewed regions")


def _sync(**options: Any) -> int:
    return conclude(histolink.cytomine_sync(**options), None if options["dry_run"] else "report.html")


def _pull(progress: bool, **options: Any) -> int:
    return conclude(histolink.cytomine_pull(**options), "")


def _push(progress: bool, **options: Any) -> int:
    return conclude(histolink.cytomine_push(**options), None)


def _check(progress: bool, **options: Any) -> int:
    findings = histolink.cytomine_check(**options)
    for subject, is_fine, detail in findings:
        print(f"{'ok' if is_fine else 'NO':3} {subject + ':':16}{detail}")
    return int(not all(finding.is_fine for finding in findings))


def _job(progress: bool, **arguments: str | None) -> int:
    from histolink.platforms.cytomine.job import run_job

    return conclude(run_job({name: value for name, value in arguments.items() if value}), None)


def _task(**options: Any) -> int:
    from histolink.platforms.cytomine.task import run_task

    return conclude(run_task(**options), None)


def add_to(commands: Any) -> None:
    parser = commands.add_parser("cytomine", help="Sync or pull a Cytomine project, or run as its job or task.")
    actions = parser.add_subparsers(title="actions", metavar="ACTION", required=True)
    sync = add_command(actions, "sync", "Analyse a project's regions and push nuclei and scores to it.", _sync)
    _add_login(sync)
    add_sync_options(sync, "in your data folder")
    sync.add_argument(
        "--push", choices=("auto", "all", "scores"), default="auto", help="auto leaves out very many nuclei"
    )
    sync.add_argument("--whole-tissue", action="store_true", help="analyse all tissue of images with no region")
    sync.add_argument(
        "--all-tumour",
        "--all-tumor",
        action="store_true",
        help="give that tissue clinical scores, any control included",
    )
    _add_choice(sync)
    add_analysis_options(sync)
    add_watch_options(sync, "cytomine_watch", has_files=False)

    pull = add_command(
        actions, "pull", "Write regions, corrected nuclei and readers' scores as a dataset folder.", _pull
    )
    _add_login(pull)
    pull.add_argument("-o", "--output", required=True, metavar="OUT", help="the dataset folder")
    add_pull_options(pull)
    _add_choice(pull)

    push = add_command(actions, "push", "Add a review's changed terms, or predicted regions.", _push)
    _add_login(push)
    add_push_options(push)

    _add_login(
        add_command(actions, "check", "Say what a server supports, changing nothing.", _check), needs_project=False
    )

    job = add_command(actions, "job", "Run as a software job of a legacy server.", _job)
    # The server passes its whole command line, program name included.
    job.set_defaults(takes_any_words=True)
    job.allow_abbrev = False
    for name, summary in (
        *dict.fromkeys(SET_BY_SERVER, "set by the server").items(),
        *((item.id, item.description) for item in parameters_of("job")),
    ):
        job.add_argument(f"--{name}", nargs="?", metavar="VALUE", help=summary)

    task = add_command(actions, "task", "Run as an App Engine task.", _task)
    task.add_argument("--inputs", type=Path, default=Path("/inputs"), metavar="DIR")
    task.add_argument("--outputs", type=Path, default=Path("/outputs"), metavar="DIR")
