"""Trains every engine from scratch on the same fields for the same time, and prints them side by side.

Run it on an idle machine, with Cellpose 3. It carries on where it stopped.
"""

import os
from pathlib import Path

from common import histolink, parser, read_csv, subset
from histolink.dataset import read_dataset
from histolink.learn.recipe import training_fields

TRAINED = {
    "builtin": ["--engine", "builtin"],
    "stardist": ["--engine", "stardist"],
    "cellpose": ["--engine", "cellpose"],
    "bunet": ["--engine", "bunet"],
    "unet": ["--engine", "bunet", "--plain"],
}
SHOWN = {
    "instance_f1": "nucleus F1",
    "pq": "PQ",
    "aji": "AJI",
    "pixel_f1": "pixel F1, foreground",
    "class_averaged_f1": "pixel F1, class-averaged",
    "seconds_per_mm2_pooled": "s per mm²",
}


def judging_sets(data: Path, work: Path) -> list[Path]:
    tnbc = subset([field for field in read_dataset(data / "tnbc") if field.group >= "patient09"], work / "tnbc_09-11")
    return [data / "monuseg", tnbc, data / "deepliif_ki67", data / "glioma_ki67", data / "breast_epcam_ihc"]


def main() -> None:
    command = parser(__doc__)
    command.add_argument("work", type=Path, help="keeps the models and the report")
    command.add_argument("--minutes", type=float, default=8, help="for each engine, on one core")
    arguments = command.parse_args()
    data, work = arguments.data, arguments.work
    fields = subset(training_fields(data), work / "training")
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {max(cores)})
    for name, options in TRAINED.items():
        budget = ["--minutes", arguments.minutes, "--hold-out", 0]
        histolink("train", fields, "-o", work / name, "--from-scratch", *budget, *options)
    os.sched_setaffinity(0, cores)
    if not (work / "exported").exists():
        histolink("export", work / "stardist", "-o", work / "exported")
    models = [part for name in (*TRAINED, "exported") for part in ("--model", work / name)]
    histolink("evaluate", *judging_sets(data, work), "-o", work / "evaluation", "--engine", "builtin", *models)
    print("| set | model |", " | ".join(SHOWN.values()), "|\n|", " --- |" * (len(SHOWN) + 2))
    for row in read_csv(work / "evaluation" / "summary.csv"):
        figures = (f"{float(row[name]):.{2 if name.startswith('seconds') else 3}f}" for name in SHOWN)
        print(f"| {row['dataset']} | {row['model']} |", " | ".join(figures), "|")


if __name__ == "__main__":
    main()
