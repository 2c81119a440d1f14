"""Each adapter against its package called directly, on one real field: the same nuclei, and at what speed.

It needs Cellpose 3.
"""

import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import shapely
from cellpose.models import CellposeModel
from csbdeep.utils import normalize
from PIL import Image
from stardist.models import StarDist2D

from common import parser
from histolink.agreement.matching import match_outlines
from histolink.cells import Cells
from histolink.dataset import read_dataset
from histolink.parallel import default_workers
from histolink.pipeline import Analysis
from histolink.segment.loading import load_engine
from histolink.settings import Settings
from histolink.slides.opening import open_slide


def timed(work: Callable[[], Any]) -> tuple[Any, float]:
    """The median of seven runs, after one to warm up."""
    result, seconds = work(), []
    for _ in range(7):
        started = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - started)
    return result, statistics.median(seconds)


def main() -> None:
    command = parser(__doc__)
    command.add_argument("work", type=Path, help="the folder of engines.py")
    arguments = command.parse_args()
    work = arguments.work
    field = next(field for field in read_dataset(arguments.data / "monuseg") if field.mpp == 0.5)
    pixels = field.pixels()
    stardist = StarDist2D(None, "stardist", str(work))
    cellpose = CellposeModel(pretrained_model=str(work / "cellpose" / "cellpose.pt"), nchan=3)
    direct = {
        "stardist": timed(lambda: stardist.predict_instances(normalize(pixels, 1, 99.8, axis=(0, 1)))[0]),
        "cellpose": timed(lambda: cellpose.eval(pixels, channel_axis=2, min_size=5)[0]),
    }
    with tempfile.TemporaryDirectory() as scratch:
        Image.fromarray(pixels).save(path := Path(scratch, "field.png"))
        with open_slide(path) as slide:
            for name in ("stardist", "exported", "cellpose"):
                engine = load_engine(model=work / name)

                def analyse(engine: Any = engine) -> Cells:
                    analysis = Analysis(slide, None, engine, Settings(mpp=(0.5, 0.5)), default_workers())
                    return Cells.join([cells for _, cells in analysis.nuclei(None)])

                (cells, seconds), (labels, their_seconds) = timed(analyse), direct[engine.name]
                f1 = match_outlines(shapely.polygons(cells.outlines), labels).f1
                print(f"{name}: F1 {f1:.4f} on {len(cells)} nuclei, {seconds:.2f} s, {their_seconds / seconds:.2f}x")


if __name__ == "__main__":
    main()
