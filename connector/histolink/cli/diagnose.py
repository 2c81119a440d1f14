import argparse
from typing import Any

import histolink
from histolink.cli.console import conclude
from histolink.cli.options import add_command, add_model_mpp, add_mpp, add_workers, succeeding


def _add_shared(parser: argparse.ArgumentParser, output: str) -> Any:
    parser.add_argument("-o", "--output", required=True, metavar=output)
    group = parser.add_argument_group("details", argument_default=argparse.SUPPRESS)
    add_mpp(group)
    add_model_mpp(group)
    group.add_argument("--stride", type=int, metavar="PIXELS", help="the step from one patch to the next")
    group.add_argument("--tumour-class", metavar="NAME", help="the class proposed as tumour (default: by its name)")
    return group


def _predict(**options: Any) -> int:
    return conclude(histolink.diagnose_predict(**options))


def add_to(commands: Any) -> None:
    parser = commands.add_parser("diagnose", help="Train a classifier of patches, or map slides with one.")
    actions = parser.add_subparsers(title="actions", metavar="ACTION", required=True)
    train = add_command(actions, "train", "Train a patch classifier, judged by patient.", succeeding("diagnose_train"))
    train.add_argument("dataset", metavar="DATASET", help="a folder for each class, or a dataset folder")
    add = _add_shared(train, "MODEL").add_argument
    add("--preset", metavar="default|patchsight", help="patchsight is the published recipe, for a GPU")
    add("--backbone", metavar="NAME", help="a network from timm, in place of the preset's")
    add("--patch", type=int, metavar="PIXELS", help="(default: 224, or 300 with patchsight)")
    add("--folds", type=int, metavar="N", help="0 trains without judging (default: 5)")
    add("--minutes", type=float, help="bounds patchsight's training, over all folds (default: until it stops early)")
    add("--seed", type=int)

    predict = add_command(actions, "predict", "Give slides' probabilities, heat maps and regions.", _predict)
    predict.add_argument("slides", nargs="+", metavar="SLIDE_OR_FOLDER")
    predict.add_argument("--model", required=True, metavar="MODEL", help="the -o folder of diagnose train")
    group = _add_shared(predict, "OUT")
    group.add_argument("--threshold", type=float, help="the least probability in a region (default: 0.5)")
    group.add_argument("--slides-table", metavar="TABLE", help="names each slide's patient, for prognose")
    add_workers(group)
