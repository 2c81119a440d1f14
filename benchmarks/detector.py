"""Trains the lymphocyte detector on model-labelled boxes: those that the default rule puts on the LYSTO patches."""

import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from scipy.stats import spearmanr

import histolink
from common import parser, read_csv
from histolink.agreement.detection import lymphocytes_in
from histolink.agreement.truth import Labelled
from histolink.dataset import Field, read_dataset
from histolink.segment.loading import load_engine

SHOWN = "instance_precision", "instance_recall", "instance_f1", "miss_rate", "false_positives_per_image"


def model_labelled(fields: Sequence[Field], folder: Path) -> Path:
    shutil.copytree(fields[0].folder / "images", folder / "images")
    shutil.copyfile(fields[0].folder / "manifest.csv", folder / "manifest.csv")
    (folder / "labels").mkdir()
    for own, cells, _ in lymphocytes_in(load_engine(), [Labelled(field, 0, 0, True) for field in fields]):
        boxes = np.hstack([cells.outlines.min(axis=1), cells.outlines.max(axis=1)])
        path = folder / "labels" / f"{own.field.name}.csv"
        np.savetxt(path, boxes, "%.1f", ",", header="left,top,right,bottom", comments="")
    return folder


def report(fields: Sequence[Field], work: Path) -> None:
    """On the held-out groups: detection against the rule's boxes, and counts against the true ones."""
    models, counts = [work / "before", work / "after"], {field.name: int(field.label) for field in fields}
    for row in histolink.evaluate(work / "boxes", work / "report", marker="til", model=models).rows:
        images = [own for own in read_csv(work / "report" / "images.csv") if own["model"] == row["model"]]
        found, true = np.transpose([(int(own["found"]), counts[own["image"]]) for own in images])
        figures = ", ".join(f"{name} {row[name]:.3f}" for name in (*SHOWN, "seconds_per_mm2") if row[name] is not None)
        rank = f"{spearmanr(found, true)[0]:.3f}" if np.ptp(found) else "undefined"
        print(f"{row['model']} ({row['images']} images, {row['labelled']} boxes): {figures}")
        print(f"  against the true counts: error {abs(found - true).mean():.2f}, Spearman {rank}")


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--minutes", type=float, default=5)
    options.add_argument("--keep", type=Path, help="a new folder for the models and reports")
    arguments = options.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        work, fields = arguments.keep or Path(scratch), read_dataset(arguments.data / "lysto")
        boxes = model_labelled(fields, work / "boxes")
        design = {"engine": "frcnn", "backbone": "resnet18", "hold_out": 0.3}
        after = histolink.train(boxes, work / "after", minutes=arguments.minutes, **design)
        print(f"{after.steps} steps. Held out: {', '.join(after.held_out)}. {after.verdict}", flush=True)
        histolink.train(boxes, work / "before", steps=1, **design)
        report(fields, work)


if __name__ == "__main__":
    main()
