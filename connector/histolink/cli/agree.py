import argparse
import logging
from typing import Any

import histolink
from histolink.agreement.measures import MEASURES, SCALES
from histolink.cli.options import add_command

_log = logging.getLogger(__name__)


def _agree(progress: bool, results: str | None, table: str, **options: Any) -> int:
    agreement = histolink.agree(*([table] if results is None else [results, table]), **options)
    _log.info("Report: %s", agreement.output / "report.html")
    return 0


def add_to(commands: Any) -> None:
    summary = "Compare results with pathologists, or pathologists with each other."
    parser: argparse.ArgumentParser = add_command(commands, "agree", summary, _agree)
    parser.add_argument("results", nargs="?", metavar="RESULTS", help="a result folder")
    parser.add_argument("table", metavar="TABLE", help="scores as CSV, TSV or xlsx, or a dataset folder")
    parser.add_argument("-o", "--output", required=True, metavar="OUT", help="the folder for the report")
    parser.add_argument("--scale", choices=SCALES, help="of scores that are none of the known kinds")
    parser.add_argument("--score", choices=list(MEASURES), metavar="KIND", help="of unnamed columns: %(choices)s")
    parser.add_argument("--column", metavar="HEADING", help="read only this column of scores")
    parser.add_argument(
        "--marker", metavar="er|pr|ki67|her2|til", help="only this marker, also that of unnamed columns"
    )
