import argparse
from typing import Any

from histolink.cli.options import add_command, add_model_mpp, add_model_options, succeeding


def add_to(commands: Any) -> None:
    parser = add_command(
        commands, "train", "Train or fine-tune a model on labelled or corrected fields.", succeeding("train")
    )
    parser.add_argument("dataset", nargs="+", metavar="DATASET", help="dataset folders, such as pull writes")
    parser.add_argument("-o", "--output", required=True, metavar="MODEL", help="the model folder; a rerun carries on")
    group = parser.add_argument_group("training", argument_default=argparse.SUPPRESS)
    add_model_options(group, "the model to start from (default: the engine's own)")
    add = group.add_argument
    add("--from-scratch", action="store_true", help="start from random weights")
    add("--plain", action="store_true", help="with bunet: a plain U-Net")
    add("--backbone", metavar="NAME", help="with frcnn: resnet18, 34, 50, 101 or 152 (default: resnet101)")
    add("--anchors", metavar="PIXELS,...", help="with frcnn: the anchors' sides (default: 64,128,256)")
    add("--minutes", type=float, help="the time budget (default: 3 to fine-tune builtin, otherwise 30)")
    add("--steps", type=int, help="a budget in batches, which is repeatable")
    add("--hold-out", type=float, metavar="SHARE", help="the share of groups that judge the model (default: 0.2)")
    add("--learning-rate", type=float, metavar="RATE", help="in place of the engine's own")
    add("--seed", type=int)

    parser = add_command(
        commands, "export", "Convert a StarDist model to run without TensorFlow.", succeeding("export")
    )
    parser.add_argument("model", metavar="NAME_OR_FOLDER", help="a published model's name, or a StarDist folder")
    parser.add_argument("-o", "--output", required=True, metavar="MODEL", help="the new model folder")
    add_model_mpp(parser)
