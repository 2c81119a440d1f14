"""Times writing detections into a QuPath project, natively and with paquo. Run it on an idle machine.

paquo needs a QuPath installation, named by PAQUO_QUPATH_DIR.
"""

import argparse
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import shapely

import histolink
from histolink.cells import Cells
from histolink.kinds import NUCLEAR
from histolink.platforms.qupath.image import Image
from histolink.platforms.qupath.native_store import NativeStore
from histolink.platforms.qupath.objects import READINGS
from histolink.platforms.qupath.project import Project
from histolink.platforms.qupath.stores import push
from histolink.segment.stars import DIRECTIONS
from histolink.slides.synthetic import write_pyramid

MPP = (0.25, 0.25)
SIDE = 60_000


def nuclei(count: int) -> Cells:
    rng = np.random.default_rng(0)
    across = int(np.ceil(np.sqrt(count)))
    centres = 50 + np.column_stack(np.divmod(np.arange(count), across)) * (SIDE - 100) / across
    outlines = rng.uniform(12, 16, (count, len(DIRECTIONS), 1)) * DIRECTIONS
    outlines += centres[:, None]
    cells = Cells.unmeasured(outlines, centres, rng.integers(0, 4, count, np.uint8), NUCLEAR)
    cells.measurements.update({name: rng.uniform(30, 40, count).astype(np.float32) for name in READINGS})
    return cells


def empty_project(work: Path) -> Path:
    """One image, with one annotation around all the nuclei."""
    write_pyramid(work / "glass.tif", np.full((512, 512, 3), 240, np.uint8), MPP[0])
    (work / "all.geojson").write_text(shapely.to_geojson(shapely.box(0, 0, SIDE, SIDE)))
    histolink.prelabel(work / "glass.tif", work / "results", marker="er", rois=work / "all.geojson")
    return histolink.qupath_create(work / "results", work / "empty").output


def natively(project: Path, cells: Cells, fingerprint: str = "new") -> None:
    """All that a sync does to the project: read, reconcile, back up, write, read back and rename."""
    opened, store = Project(project), NativeStore()
    data = store.read(opened.entries[0])
    image = Image(data, (0, 0), MPP)
    plan = image.plan((), fingerprint)
    push(store, opened, opened.entries[0], image, plan.finish(cells, image.store, "er", MPP), plan, [])


def with_paquo(project: Path, cells: Cells) -> float:
    """Starting Java is left out of the time."""
    from paquo.classes import QuPathPathClass
    from paquo.projects import QuPathProject

    started = time.perf_counter()
    classes = [QuPathPathClass(name) for name in NUCLEAR.qupath_classes]
    values = np.column_stack([cells.measurements[name] for name in READINGS]).tolist()
    with QuPathProject(project, "r+") as opened:
        hierarchy = opened.images[0].hierarchy
        with hierarchy.no_autoflush():
            for shape, kind, own in zip(shapely.polygons(cells.outlines), cells.classes, values, strict=True):
                hierarchy.add_detection(shape, classes[kind], dict(zip(READINGS.values(), own, strict=True)))
    return time.perf_counter() - started


def one_run(how: str, count: int, project: Path) -> None:
    cells, started = nuclei(count), time.perf_counter()
    if how == "paquo":
        seconds = with_paquo(project, cells)
    else:
        natively(project, cells, fingerprint=how)
        seconds = time.perf_counter() - started
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    entry = Project(project).entries[0]
    written = len(NativeStore().read(entry).hierarchy.kinds) - 1
    print(
        f"{how}: {written:,} detections in {seconds:.2f} s, peak {peak:.2f} GB, "
        f"file {entry.data_file.stat().st_size / 1e6:.0f} MB"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--one", nargs=3, help=argparse.SUPPRESS)
    if one := parser.parse_args().one:
        return one_run(one[0], int(one[1]), Path(one[2]))
    with tempfile.TemporaryDirectory() as work:
        empty = empty_project(Path(work))
        for count, ways in (
            (200_000, ["paquo"]),
            (200_000, ["native", "native, replacing"]),
            (1_000_000, ["native", "native, replacing"]),
        ):
            project = shutil.copytree(empty, Path(work, f"{ways[0]}{count}"))
            for how in ways:
                subprocess.run(
                    [sys.executable, __file__, "--one", how, str(count), project], check=True, stderr=subprocess.DEVNULL
                )
    return None


if __name__ == "__main__":
    main()
