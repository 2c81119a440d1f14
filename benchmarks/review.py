"""The time from a key to the next nucleus on screen, in Chromium, with every nucleus of a large slide queued."""

import argparse
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from playwright.sync_api import sync_playwright

from common import histolink

_DECIDE = """async (pause) => {
  await new Promise((done) => setTimeout(done, pause));
  const view = document.getElementById("single"), before = view.dataset.rank, started = performance.now();
  dispatchEvent(new KeyboardEvent("keydown", { key: "1" }));
  while (view.dataset.rank === before) await new Promise(requestAnimationFrame);
  await Promise.all([...view.querySelectorAll("image")].map((image) => image.decode()));
  await new Promise(requestAnimationFrame);
  return performance.now() - started;
}"""


def main() -> None:
    command = argparse.ArgumentParser(description=__doc__)
    command.add_argument("slide", type=Path, help="mosaic.tif from speed.py")
    with tempfile.TemporaryDirectory() as results, sync_playwright() as playwright:
        histolink("prelabel", command.parse_args().slide, "-o", results, "--marker", "ki67", "-q")
        serve = [sys.executable, "-m", "histolink", "review", results, "--all", "--port", "0"]
        with subprocess.Popen(serve, stdout=subprocess.PIPE, text=True) as server:
            assert server.stdout is not None
            print(server.stdout.readline().partition(".")[0])
            page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
            page.goto(server.stdout.readline().split()[-1])
            page.wait_for_selector("#single image")
            for pause in (300, 0):
                times = [page.evaluate(_DECIDE, pause) for _ in range(100)]
                print(f"after a pause of {pause} ms: median {np.median(times):.0f} ms, slowest {max(times):.0f} ms")
            server.terminate()


if __name__ == "__main__":
    main()
