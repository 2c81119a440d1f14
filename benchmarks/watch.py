"""Drops slides into a watched folder, and follows the watch's memory, pace and idle cost. Needs Linux."""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
import time
from datetime import datetime
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import numpy as np
from prometheus_client.parser import text_string_to_metric_families

from common import read_csv
from histolink.slides.synthetic import synthetic_tissue, write_pyramid

MPP, IDLE_SECONDS = 0.5, 30


class Watch:
    def __init__(self, inbox: Path, output: Path) -> None:
        command = [sys.executable, "-m", "histolink", "prelabel", inbox, "-o", output, "--watch", "--metrics-port", "0"]
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE)
        self._address = self.next("started")["address"]

    def next(self, event: str) -> dict[str, str]:
        assert self.process.stdout is not None
        for line in map(json.loads, self.process.stdout):
            if line["level"] != "info":
                raise SystemExit(line["message"])
            if line["event"] == event:
                return line
        raise SystemExit("the watch ended")

    def metric(self, name: str) -> float:
        with build_opener(ProxyHandler({})).open(f"{self._address}/metrics") as reply:
            families = text_string_to_metric_families(reply.read().decode())
        return next(sample.value for family in families for sample in family.samples if sample.name == name)


def measure(watch: Watch, original: Path, inbox: Path, count: int) -> None:
    for number in range(count):
        shutil.copyfile(original, inbox / f"{number:05}_ER.tif")
    ended, megabytes = [], []
    for _ in range(count):
        ended.append(datetime.fromisoformat(watch.next("slide_done")["time"]).timestamp())
        megabytes.append(watch.metric("process_resident_memory_bytes") / 1e6)
    # The first tenth warms up. Times run from one slide's end to the next, and so include scans and summaries.
    tenth = count // 10
    for first in (tenth, count - 2 * tenth):
        last = first + 2 * tenth
        seconds, memory = (ended[last - 1] - ended[first - 1]) / (last - first), np.median(megabytes[first:last])
        print(f"slides {first + 1} to {last}: {seconds:.3f} s each, {memory:.0f} MB resident")

    time.sleep(10)
    used = watch.metric("process_cpu_seconds_total")
    time.sleep(IDLE_SECONDS)
    print(f"idle: {100 * (watch.metric('process_cpu_seconds_total') - used) / IDLE_SECONDS:.1f}% of a core")
    started = time.perf_counter()
    watch.process.terminate()
    print(f"SIGTERM: exit status {watch.process.wait()} after {time.perf_counter() - started:.1f} s")


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--slides", type=int, default=200)
    options.add_argument("--side", type=int, default=1024, help="of each slide, in pixels")
    given = options.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        original, inbox, output = (Path(scratch, name) for name in ("slide.tif", "inbox", "out"))
        write_pyramid(original, synthetic_tissue(np.ones((given.side,) * 2, bool), MPP).pixels(), MPP)
        inbox.mkdir()
        watch = Watch(inbox, output)
        try:
            measure(watch, original, inbox, given.slides)
        finally:
            watch.process.kill()
        rows = [row for row in read_csv(output / "scores.csv") if row["region"] == "all"]
        print(f"scores.csv: {len(rows)} slides of {float(rows[0]['area_mm2']):.3f} mm² and {rows[0]['cells']} nuclei")


if __name__ == "__main__":
    main()
