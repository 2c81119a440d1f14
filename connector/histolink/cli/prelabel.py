import argparse
from typing import Any

import histolink
from histolink.cli.console import conclude
from histolink.cli.options import add_analysis_options

NAME = "prelabel"
SUMMARY = "Find, classify and score the nuclei of slides."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("slides", nargs="+", metavar="SLIDE_OR_FOLDER", help="folders are searched to any depth")
    parser.add_argument("-o", "--output", required=True, metavar="OUT", help="the result folder")
    parser.add_argument(
        "--rois", metavar="GEOJSON_OR_FOLDER", help="regions to analyse; in a folder, named after their slides"
    )
    parser.add_argument(
        "--roi-class",
        dest="roi_classes",
        action="append",
        default=[],
        metavar="NAME",
        help="analyse only regions of this class, as tumour; may be repeated",
    )
    add_analysis_options(parser)


def run(**options: Any) -> int:
    return conclude(histolink.prelabel(**options))
