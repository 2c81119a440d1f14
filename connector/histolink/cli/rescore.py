from typing import Any

import histolink
from histolink.cli.console import conclude
from histolink.cli.options import add_command


def _run(**options: Any) -> int:
    return conclude(histolink.rescore(**options))


def add_to(commands: Any) -> None:
    parser = add_command(commands, "rescore", "Apply a profile to stored measurements, without the slides.", _run)
    parser.add_argument("results", metavar="RESULTS", help="the result folder of a prelabel or a sync")
    parser.add_argument("--profile", required=True, help="default, published, or a TOML file of settings")
    parser.add_argument(
        "--geojson", action="store_true", help="rewrite cells.geojson.gz even for very large slides, which is slow"
    )
