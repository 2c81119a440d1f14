import argparse
from typing import Any

import histolink
from histolink.cli.console import conclude
from histolink.cli.options import add_command


def _run(**options: Any) -> int:
    return conclude(histolink.demo(**options))


def add_to(commands: Any) -> None:
    parser = add_command(commands, "demo", "Analyse a bundled IHC picture and a synthetic slide.", _run)
    parser.add_argument(
        "-o", "--output", default=argparse.SUPPRESS, metavar="OUT", help="the result folder (default: histolink-demo)"
    )
