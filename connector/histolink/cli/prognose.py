import argparse
from typing import Any

from histolink.cli.options import add_command, succeeding


def _add_table(parser: argparse.ArgumentParser) -> Any:
    parser.add_argument("table", metavar="TABLE", help="a clinical table: CSV, TSV, xlsx, or a cBioPortal export")
    parser.add_argument("-o", "--output", required=True, metavar="OUT")
    add = parser.add_argument_group("details", argument_default=argparse.SUPPRESS).add_argument
    add("--patient", metavar="COL", help="the column that names the patients (default: by its heading)")
    add("--results", action="append", metavar="FOLDER", help="image features from a result or prediction folder")
    return add


def add_to(commands: Any) -> None:
    parser = commands.add_parser("prognose", help="Fit survival models to a clinical table, or predict from one.")
    actions = parser.add_subparsers(title="actions", metavar="ACTION", required=True)
    fit = add_command(actions, "fit", "Cross-validate survival models, and save them.", succeeding("prognose_fit"))
    add = _add_table(fit)
    fit.add_argument("--time", required=True, metavar="COL", help="the time to the event, or to the last follow-up")
    fit.add_argument("--event", required=True, metavar="COL", help="whether the event happened")
    add("--event-value", dest="event_values", action="append", metavar="TEXT", help="a value that means an event")
    add("--predictors", action="append", metavar="COLS", help="only these columns, even if they are outcomes")
    add("--include", action="append", metavar="COLS", help="these columns too, even if they are outcomes")
    add("--exclude", action="append", metavar="COLS", help="leave these columns out")
    add("--images-only", action="store_true", help="predict from the image features alone")
    add("--models", metavar="cox,forest,deephit", help="(default: all three)")
    add("--select", metavar="lasso|pca", help="reduce the predictors in each fold")
    add("--penalty", type=float, help="Cox's ridge penalty (default: tuned in each fold)")
    add("--time-unit", metavar="days|weeks|months|years", help="(default: from the heading)")
    add("--horizon", type=float, metavar="TIME", help="for the classifiers and calibration (default: five years)")
    add("--folds", type=int, metavar="N", help="(default: 5)")
    add("--seed", type=int)

    predict = add_command(actions, "predict", "Give each patient's survival curve.", succeeding("prognose_predict"))
    add = _add_table(predict)
    predict.add_argument("--model", required=True, metavar="FOLDER", help="the -o folder of prognose fit")
    add("--use", metavar="cox|forest|deephit", help="one model in place of the ensemble")
