from typing import Any

import histolink
from histolink.cli.console import conclude
from histolink.cli.options import add_analysis_options, add_command, add_roi_class
from histolink.cli.watch import add_watch_options


def _run(**options: Any) -> int:
    return conclude(histolink.prelabel(**options))


def add_to(commands: Any) -> None:
    parser = add_command(commands, "prelabel", "Find, classify and score the nuclei of slides.", _run)
    parser.add_argument("slides", nargs="+", metavar="SLIDE_OR_FOLDER", help="folders are searched to any depth")
    parser.add_argument("-o", "--output", required=True, metavar="OUT", help="the result folder")
    parser.add_argument(
        "--rois", metavar="GEOJSON_OR_FOLDER", help="regions to analyse; in a folder, named after their slides"
    )
    add_roi_class(parser)
    parser.add_argument(
        "--all-tumour",
        "--all-tumor",
        action="store_true",
        help="give clinical scores to slides without regions; a control on the glass is then counted too",
    )
    add_analysis_options(parser)
    add_watch_options(parser, "prelabel_watch")
