"""Trains the lymphocyte detector on model-labelled boxes: those that the default rule puts on the LYSTO patches."""

import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

import histolink
from common import parser
from histolink.agreement.detection import lymphocytes_in
from histolink.agreement.truth import Labelled
from histolink.dataset import Field, read_dataset
from histolink.segment.loading import load_engine

SHOWN = "instance_precision", "instance_recall", "instance_f1", "miss_rate", "false_positives_per_image"


def copied(fields: Sequence[Field], folder: Path) -> Path:
    (folder / "images").mkdir(parents=True)
    for field in fields:
        shutil.copyfile(field.image_path, folder / "images" / field.image_path.name)
    rows = [f"{field.name},{field.group},{field.mpp},{field.label}" for field in fields]
    (folder / "manifest.csv").write_text("\n".join(["name,group,mpp,label", *rows]), encoding="utf-8")
    return folder


def model_labelled(fields: Sequence[Field], folder: Path) -> Path:
    (copied(fields, folder) / "labels").mkdir()
    for own, cells, _ in lymphocytes_in(load_engine(), [Labelled(field, 0, 0, True) for field in fields]):
        boxes = np.hstack([cells.outlines.min(axis=1), cells.outlines.max(axis=1)])
        path = folder / "labels" / f"{own.field.name}.csv"
        np.savetxt(path, boxes, "%.1f", ",", header="left,top,right,bottom", comments="")
    return folder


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
        counts = copied([field for field in fields if field.group in after.held_out], work / "counts")
        models = [work / "before", work / "after"]
        for row in histolink.evaluate([boxes, counts], work / "report", marker="til", model=models).rows:
            names = (*SHOWN, "count_error", "spearman", "seconds_per_mm2")
            figures = ", ".join(f"{name} {row[name]:.3f}" for name in names if row[name] is not None)
            print(f"{row['dataset']} ({row['images']} images, {row['labelled']} labelled), {row['model']}: {figures}")


if __name__ == "__main__":
    main()
