"""Times the features through each interface, on small and large inputs. Run it on an idle machine."""

import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import shapely
from distributed import LocalCluster

import histolink as api
from common import Usage, apart, histolink, parser, read_csv
from histolink.parallel import default_workers
from histolink.slides.opening import open_slide
from inputs import FIELD_SIZES, LARGE, USUAL, prepare
from mosaic import MPP
from watch import Watch

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from fake_cytomine import CURRENT, LEGACY, Cytomine, serve
from pathologist import builder, make_project

_SIDES = {"small": 2048, "usual": USUAL, "large": LARGE}
_REPEATS = {"small": 5, "usual": 3}


def timed(work: Callable[[], object]) -> Usage:
    started = time.perf_counter()
    work()
    return Usage(time.perf_counter() - started, np.nan)


class Bench:
    def __init__(self, data: Path, work: Path, scratch: Path) -> None:
        self.data, self.work, self.scratch = data, work, scratch
        self.out = scratch / "out"

    def show(self, what: str, usage: Usage, results: Path | None = None) -> None:
        line = f"{what}: {usage.seconds:.2f} s" + f", {usage.peak_gb:.2f} GB" * bool(usage.peak_gb > 0)
        if results:
            rows = [row for row in read_csv(results / "scores.csv") if row["region"] == "all"]
            area, cells = (sum(float(row[name]) for row in rows) for name in ("area_mm2", "cells"))
            size = sum(path.stat().st_size for path in results.rglob("*") if path.is_file())
            line += f"; {area:.1f} mm², {usage.seconds / area:.3f} s per mm², {cells:,.0f} nuclei, {size / 1e6:.0f} MB"
        print(line, flush=True)

    def afresh(self, what: str, run: Callable[[], Usage], repeats: int = 1) -> None:
        """The median of runs that each start with no results."""
        usages = []
        for _ in range(repeats):
            shutil.rmtree(self.out, ignore_errors=True)
            os.sync()
            usages.append(run())
        self.show(what, sorted(usages)[repeats // 2], self.out)

    def prelabel(self, name: str, *options: object, marker: str = "er") -> Callable[[], Usage]:
        """A few of the fields are refused for their colour."""
        words = "prelabel", self.work / name, "-o", self.out, "--marker", marker, "-q", *options
        return lambda: histolink(*words, allowed=(0, 1) if name in FIELD_SIZES else (0,))

    def command_line(self) -> None:
        for size in _SIDES:
            self.afresh(f"prelabel, {size}", self.prelabel(f"{size}.tif", "--all-tumour"), _REPEATS.get(size, 1))
        self.show("... unchanged", self.prelabel("large.tif", "--all-tumour")())
        self.show("... rescore", histolink("rescore", self.out, "--profile", "published", "-q"))
        for name in ("20x", "biopsies"):
            self.afresh(f"prelabel, {name}", self.prelabel(f"{name}.tif", "--all-tumour"), 3)
        self.afresh("prelabel, 3,000 regions", self.prelabel("usual.tif", "--rois", self.work / "regions.geojson"))

    def markers(self) -> None:
        for marker in ("er", "ki67", "her2", "til", "none"):
            self.afresh(f"{marker}, usual", self.prelabel("usual.tif", "--all-tumour", marker=marker), 3)

    def fields(self) -> None:
        for name, (_, mpp) in FIELD_SIZES.items():
            self.afresh(f"1,000 {name}", self.prelabel(name, "--mpp", mpp))
            self.afresh("... as one slide", self.prelabel(f"{name}.tif", "--all-tumour"))

    def python(self) -> None:
        for size in _SIDES:

            def run(slide: Path = self.work / f"{size}.tif") -> Usage:
                return timed(lambda: api.prelabel(slide, self.out, marker="er", all_tumour=True))

            self.afresh(f"Python, {size}", run, _REPEATS.get(size, 1))

    def qupath(self) -> None:
        project = self.scratch / "project"
        for size, side in _SIDES.items():

            def sync(slide: Path = self.work / f"{size}.tif", side: int = side) -> Usage:
                shutil.rmtree(project, ignore_errors=True)
                make_project(project, builder(slide, (side, side), MPP)).draw("tumour", shapely.box(0, 0, side, side))
                return histolink("qupath", "sync", project, "-o", self.out, "-q")

            self.afresh(f"qupath sync, {size}", sync, _REPEATS.get(size, 1))
            self.show("... unchanged", histolink("qupath", "sync", project, "-o", self.out, "-q"))
            if size != "large":
                self.show("... pull", histolink("qupath", "pull", project, "-o", self.scratch / f"pulled {size}", "-q"))

    def cytomine(self) -> None:
        """The stand-in server shares the cores, and encodes every window as PNG."""
        for side in (2048, 6144):
            with open_slide(self.work / "usual.tif") as slide:
                pixels = slide.levels[0].read(slide.bounds._replace(right=side, bottom=side))
            for generation in (CURRENT, LEGACY):
                with serve(Cytomine(generation)) as site:
                    site.draw(site.add_image("a.svs", pixels, MPP), shapely.box(0, 0, side, side))
                    user = site.bot if generation == CURRENT else site.users[site.launch(site.ann)["userJob"]]
                    os.environ.update(
                        CYTOMINE_HOST=site.host,
                        CYTOMINE_PUBLIC_KEY=user["publicKey"],
                        CYTOMINE_PRIVATE_KEY=user["privateKey"],
                        XDG_DATA_HOME=str(self.scratch / f"home {side}"),
                    )
                    if generation == CURRENT:
                        sync = "cytomine", "sync", "--project", site.project["id"], "-o", self.out, "--marker", "er"
                        self.afresh(f"cytomine sync, {side}", lambda sync=sync: histolink(*sync, "--push", "all", "-q"))
                        continue
                    given = {"host": site.host, "public_key": user["publicKey"], "private_key": user["privateKey"]}
                    words = [
                        f"--cytomine_{name}={own}" for name, own in (given | {"id_project": site.project["id"]}).items()
                    ]
                    self.show(f"cytomine job, {side}", histolink("cytomine", "job", *words, "--marker", "er", "-q"))

    def task(self) -> None:
        for size in _SIDES:
            (inputs := self.scratch / f"task {size}").mkdir()
            (inputs / "image").symlink_to(self.work / f"{size}.tif")
            for name, value in (("marker", "er"), ("mpp", MPP)):
                (inputs / name).write_text(str(value))
            self.show(f"task, {size}", histolink("cytomine", "task", "--inputs", inputs, "--outputs", inputs / "out"))
            shutil.rmtree(inputs)

    def watch(self) -> None:
        (inbox := self.scratch / "inbox").mkdir()
        watch = Watch(inbox, self.scratch / "watched")
        try:
            for size in _SIDES:
                (inbox / f"{size}_ER.tif").symlink_to(self.work / f"{size}.tif")
            for _ in _SIDES:
                done = watch.next("slide_done")
                self.show(f"watch, {done['slide']}", Usage(float(done["seconds"]), np.nan))
        finally:
            watch.process.terminate()
            watch.process.wait()

    def dask(self) -> None:
        options = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
        # Starting the workers limits every later child process to one thread.
        with mock.patch.dict(os.environ), LocalCluster(n_workers=default_workers(), **options) as cluster:
            spread = "--scheduler", cluster.scheduler_address
            for size in _SIDES:
                run = self.prelabel(f"{size}.tif", "--all-tumour", *spread)
                self.afresh(f"Dask, {size}", run, _REPEATS.get(size, 1))
            self.afresh("Dask, 1,000 fields", self.prelabel("fields", "--mpp", 2 * MPP, *spread))

    def learning(self) -> None:
        """On public sets; the benchmarks of their own have larger inputs."""
        data, made, survival = self.data, self.scratch, ("--time", "os_months", "--event", "os_event")
        for what, *words in (
            ("agree", "agree", next((data / "agreement").glob("holmquist*.csv"))),
            ("calibrate", "calibrate", data / "bcdata_ki67_points", "--marker", "ki67"),
            ("evaluate", "evaluate", data / "glioma_ki67"),
            ("diagnosis", "diagnose", "train", data / "breakhis"),
            *(
                (
                    f"diagnose predict, {size}",
                    "diagnose",
                    "predict",
                    self.work / f"{size}.tif",
                    "--model-mpp",
                    0.5,
                    "--model",
                    made / "diagnosis",
                )
                for size in ("small", "usual")
            ),
            ("prognosis", "prognose", "fit", data / "metabric" / "metabric.csv", *survival),
            (
                "prognose predict",
                "prognose",
                "predict",
                data / "metabric" / "metabric.csv",
                "--model",
                made / "prognosis",
            ),
        ):
            self.show(what, histolink(*words, "-o", made / (what + ".toml" * (what == "calibrate")), "-q"))

    def limit(self) -> None:
        from limit import limits

        limits(self.work / "usual.tif")


PARTS = (
    "command_line",
    "markers",
    "fields",
    "python",
    "qupath",
    "cytomine",
    "task",
    "watch",
    "dask",
    "learning",
    "limit",
)


def main() -> None:
    command = parser(__doc__)
    command.add_argument("work", type=Path, help="keeps the inputs (3 GB) between runs")
    command.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    given = command.parse_args()
    apart(partial(prepare, given.data, given.work))
    for part in given.only:
        with tempfile.TemporaryDirectory(dir=given.work) as scratch:
            apart(getattr(Bench(given.data, given.work.resolve(), Path(scratch).resolve()), part))


if __name__ == "__main__":
    main()
