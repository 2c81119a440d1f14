import argparse
from typing import Any

from histolink.cli.options import add_command, succeeding


def add_to(commands: Any) -> None:
    parser = add_command(
        commands, "revalidate", "Find the labels that most classifiers doubt.", succeeding("revalidate")
    )
    parser.add_argument("dataset", metavar="DATASET", help="a dataset folder, or a folder of crops for each class")
    parser.add_argument(
        "-o", "--output", required=True, metavar="OUT", help="the revalidation folder; a rerun carries on"
    )
    add = parser.add_argument_group("panel", argument_default=argparse.SUPPRESS).add_argument
    add("--panel", action="append", metavar="NAMES", help="default, offline, paper, linear, forest, cnn or timm names")
    add("--fine-tune", action="store_true", help="train timm networks throughout, and not only a head")
    add("--folds", type=int, metavar="N", help="(default: 10)")
    add("--fold-by", metavar="group|nucleus", help="nucleus is the paper's way, which leaks (default: group)")
    add("--save", metavar="NAME|stack", help="write that model to OUT/classifier, for --classifier")
    add("--tumour", action="store_true", help="take the classes as just tumour and other")
    add("--machine-labels", action="store_true", help="also take our own labels that nobody has reviewed")
    add("--mpp", help="the µm per pixel of crops (default: 0.25)")
    add("--profile", help="the thresholds to compare with")
    add("--seed", type=int)
