from typing import Any

import histolink
from histolink.cli.console import conclude
from histolink.cli.options import add_command


def _run(folder: str, export: str | None, apply: bool, progress: bool, **options: Any) -> int:
    if export is not None:
        histolink.review_export(folder, export, slides=options["slides"])
    if apply:
        return conclude(histolink.review_apply(folder, progress=progress))
    if export is None:
        histolink.review(folder, **options)
    return 0


def add_to(commands: Any) -> None:
    parser = add_command(commands, "review", "Review doubtful nuclei in the browser.", _run)
    add = parser.add_argument
    add("folder", metavar="OUT", help="a revalidation folder, or a result folder")
    add(
        "--reviewer", dest="reviewers", action="append", default=[], metavar="NAME", help="gets a link; may be repeated"
    )
    add("--host", default="127.0.0.1", help="the address to listen on; 0.0.0.0 opens it to the network")
    add("--port", type=int, help="(default: 8765)")
    add("--blind", action="store_true", help="hide the models from every reviewer")
    add("--all", dest="everything", action="store_true", help="queue every nucleus, and not only the doubtful ones")
    add("--slides", action="append", default=[], metavar="FOLDER", help="where the slides or the dataset have moved")
    add = parser.add_argument_group("instead of serving the page").add_argument
    add("--export", metavar="DATASET", help="write the decisions as a new dataset folder")
    add("--apply", action="store_true", help="put the decisions into the result folder's scores")
