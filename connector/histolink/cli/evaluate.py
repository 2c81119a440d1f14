from typing import Any

from histolink.cli.options import ENGINES, add_command, add_model_mpp, succeeding


def add_to(commands: Any) -> None:
    parser = add_command(commands, "evaluate", "Compare engines and models on labelled fields.", succeeding("evaluate"))
    add = parser.add_argument
    add("dataset", nargs="+", metavar="DATASET", help="dataset folders; each gets its own rows")
    add("-o", "--output", required=True, metavar="OUT", help="the folder for the report and tables")
    add("--engine", action="append", default=[], metavar=ENGINES, help="an engine with its own model; may be repeated")
    add("--model", action="append", default=[], metavar="NAME_OR_PATH", help="a model; may be repeated")
    add_model_mpp(parser)
    add("--marker", metavar="til", help="judge lymphocytes, beside the default rule (default: judge nuclei)")
    add("--split", metavar="NAME|all", help="the fields to use (default: test, and none that a model learned from)")
