"""Trains and runs the engines on a GPU, and compares their nuclei and time with the same machine's CPU.

It needs Cellpose 3, and `onnxruntime-gpu` in the place of `onnxruntime`.
"""

import json
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
from pyarrow import parquet

from common import histolink, measured, parser, read_csv, subset
from histolink.agreement.matching import match_points
from histolink.dataset import read_dataset
from mosaic import MPP, real_block, write_mosaic


class Run(NamedTuple):
    seconds: float
    device: str
    scores: dict[str, str]
    centres: np.ndarray
    classes: np.ndarray


def prelabel(python: list[str], slide: Path, *options: object) -> Run:
    with tempfile.TemporaryDirectory(dir=slide.parent) as out:
        command = "prelabel", slide, "-o", out, "--marker", "er", "--all-tumour", "-q", *options
        seconds = measured(*python, "-m", "histolink", *command).seconds
        cells = parquet.read_table(Path(out, slide.name, "cells.parquet"), columns=["x", "y", "class"])
        device = json.loads(Path(out, "run.json").read_bytes())["model"]["device"]
        centres, classes = np.column_stack([cells["x"], cells["y"]]), cells["class"].to_numpy()
        return Run(seconds, device, read_csv(Path(out, "scores.csv"))[-1], centres, classes)


def compare(name: str, cpu_python: str, slide: Path, *options: object) -> None:
    gpu = prelabel([sys.executable], slide, *options)
    cpu = prelabel(["env", "CUDA_VISIBLE_DEVICES=", cpu_python], slide, *options)
    if gpu.device == cpu.device:
        raise SystemExit(f"{name} ran on {gpu.device} both times")
    same, area = match_points(gpu.centres, cpu.centres, 1 / MPP), float(cpu.scores["area_mm2"])
    alike = np.mean(gpu.classes[same.found] == cpu.classes[same.reference])
    print(f"{name}, {area:.1f} mm²: F1 {same.f1:.4f} within 1 µm, {alike:.2%} in the same class")
    for run in (gpu, cpu):
        print(
            f"  {run.device}: {run.seconds:.1f} s, {run.seconds / area:.3f} s per mm², {run.scores['cells']} nuclei, "
            f"{run.scores['percent_positive']}% positive, H-score {run.scores['h_score']}",
            flush=True,
        )


def main() -> None:
    command = parser(__doc__)
    command.add_argument("work", type=Path, help="keeps the slides and models between runs")
    command.add_argument("--cpu-python", required=True, help="a Python with the plain onnxruntime")
    command.add_argument("--minutes", type=float, default=0.4, help="of training for each engine")
    arguments = command.parse_args()
    work, cpu_python = arguments.work, arguments.cpu_python
    work.mkdir(parents=True, exist_ok=True)
    block = real_block(arguments.data)
    for name, side in {"small": 4096, "usual": 20_480, "large": 65_536}.items():
        if not (work / f"{name}.tif").exists():
            write_mosaic(work / f"{name}.tif", block, side, side, lambda column, row: True)
    # Numba compiles, and CUDA's libraries are read from the disk.
    prelabel([sys.executable], work / "small.tif")
    for name in ("usual", "large"):
        compare("builtin", cpu_python, work / f"{name}.tif")
    fields = subset(read_dataset(arguments.data / "breast_epcam_ihc"), work / "fields")
    for engine in ("builtin", "cellpose", "bunet"):
        start = ["--from-scratch"] * (engine != "builtin")
        histolink("train", fields, "-o", work / engine, "--engine", engine, "--minutes", arguments.minutes, *start)
        card = (work / engine / "card.md").read_text(encoding="utf-8").splitlines()
        print(engine, *(line for line in card if " steps in " in line or "held-out" in line), sep="\n")
        compare(engine, cpu_python, work / "small.tif", "--model", work / engine)


if __name__ == "__main__":
    main()
