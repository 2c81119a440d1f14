"""Times the whole command, and stock StarDist on the same pixels. Run it on an idle machine."""

import json
import statistics
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image
from pyarrow import parquet

from common import Usage, apart, histolink, measured, parser, read_csv
from histolink.agreement.matching import match_points
from histolink.learn.crops import WIDE, random_batch
from histolink.learn.recipe import training_examples
from histolink.slides.opening import open_slide
from histolink.slides.view import View
from mosaic import MPP, real_block, write_mosaic

_SIDE = 20_480
_REFERENCE = Path(__file__).with_name("stock_stardist.py")


def prelabel(slide: Path, *options: object) -> tuple[Usage, dict[str, str], np.ndarray]:
    """The usage, the slide's row of scores, and each nucleus's x, y and DAB."""
    with tempfile.TemporaryDirectory(dir=slide.parent) as out:
        usage = histolink("prelabel", slide, "-o", out, "--marker", "ki67", "--all-tumour", "-q", *options)
        cells = parquet.read_table(Path(out, slide.name, "cells.parquet"), columns=["x", "y", "dab"])
        return usage, read_csv(Path(out, "scores.csv"))[-1], np.column_stack(cells.columns)


def prepare(data: Path, work: Path, reference_python: str) -> None:
    work.mkdir(parents=True, exist_ok=True)
    if not (work / "field.png").exists():
        block = real_block(data)
        write_mosaic(work / "mosaic.tif", block, _SIDE, _SIDE, lambda column, row: True)
        write_mosaic(work / "huge.tif", block, 80_000, 200_000, lambda column, row: 1 <= column <= 7 and row % 3 == 1)
        with open_slide(work / "mosaic.tif") as slide:
            view = View(slide, (MPP, MPP), 0.5)
            np.save(work / "pixels.npy", view.read(view.extent, np.full(3, 255.0)))
        Image.fromarray(block[:512, :512]).save(work / "field.png")
    if not (work / "stardist" / "thresholds.json").exists():
        crops = random_batch(np.random.default_rng(0), training_examples(data), 2000, 0.5, WIDE)
        np.savez(work / "crops.npz", pixels=crops.pixels, labels=crops.labels)
        measured(reference_python, _REFERENCE, "train", work)


def against_stardist(work: Path, reference_python: str) -> None:
    runs, references = [], []
    # In turns, so that a slow spell of the machine falls on both.
    for _ in range(3):
        runs.append(prelabel(work / "mosaic.tif"))
        measured(reference_python, _REFERENCE, "run", work)
        references.append(json.loads((work / "stardist.json").read_text()))
        print(f"  {runs[-1][0].seconds:.2f} s against {references[-1]['seconds']:.1f} s", flush=True)
    usage, row, cells = sorted(runs, key=lambda run: run[0].seconds)[1]
    stock = sorted(references, key=lambda run: run["seconds"])[1]
    area = float(row["area_mm2"])
    print(
        f"histolink: {usage.seconds:.2f} s, {usage.seconds / area:.3f} s per mm² of {area:.1f} mm², "
        f"{row['cells']} nuclei, {usage.peak_gb:.2f} GB"
    )
    print(
        f"stock StarDist: {stock['seconds']:.1f} s, {stock['seconds'] / area:.2f} s per mm², {stock['nuclei']} nuclei"
    )
    print(f"ratio: {stock['seconds'] / usage.seconds:.1f}")
    for tile in (256, 2048):
        other = prelabel(work / "mosaic.tif", "--tile-size", tile)[2]
        same = match_points(cells[:, :2], other[:, :2], 0.05)
        alike = np.count_nonzero(abs(cells[same.found, 2] - other[same.reference, 2]) < 1e-3)
        print(f"--tile-size {tile}: {alike / max(len(cells), len(other)):.3%} the same nuclei ({len(other)} found)")


def main() -> None:
    command = parser(__doc__)
    command.add_argument("work", type=Path, help="keeps the slides (2 GB) and the trained reference between runs")
    command.add_argument("--reference-python", default=sys.executable, help="a Python with stardist and TensorFlow")
    arguments = command.parse_args()
    work = arguments.work
    apart(partial(prepare, arguments.data, work, arguments.reference_python))
    print(f"--help: {statistics.median(histolink('--help').seconds for _ in range(9)):.2f} s")
    print(
        f"one field: {statistics.median(prelabel(work / 'field.png', '--mpp', MPP)[0].seconds for _ in range(5)):.2f} s"
    )
    against_stardist(work, arguments.reference_python)
    usage, row, _ = prelabel(work / "huge.tif")
    print(
        f"80,000 x 200,000: {usage.seconds:.0f} s, {float(row['area_mm2']):.0f} mm², "
        f"{row['cells']} nuclei, {usage.peak_gb:.2f} GB"
    )


if __name__ == "__main__":
    main()
