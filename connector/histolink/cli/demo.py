import argparse
from typing import Any

import histolink
from histolink.cli.console import conclude

NAME = "demo"
SUMMARY = "Analyse a bundled IHC picture and a synthetic slide."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-o", "--output", default=argparse.SUPPRESS, metavar="OUT", help="the result folder (default: histolink-demo)"
    )


def run(**options: Any) -> int:
    return conclude(histolink.demo(**options))
