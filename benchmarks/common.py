"""What the benchmarks share: where the data is, and running the real command."""

import argparse
import csv
import multiprocessing
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from histolink.dataset import Field


class Usage(NamedTuple):
    seconds: float
    peak_gb: float


def parser(description: str | None) -> argparse.ArgumentParser:
    options = argparse.ArgumentParser(description=description)
    options.add_argument("data", type=Path, help="the folder of datasets (see docs/model-card.md)")
    return options


def measured(*command: object, allowed: Sequence[int] = (0,)) -> Usage:
    """Run a command to its end. Peak memory is as Linux reports it."""
    started = time.perf_counter()
    process = subprocess.Popen([str(part) for part in command], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if os.waitstatus_to_exitcode(status) not in allowed:
        raise SystemExit(f"failed: {process.args!r}")
    return Usage(time.perf_counter() - started, usage.ru_maxrss * 1024 / 1e9)


def apart(work: Callable[[], None]) -> None:
    """A command's peak memory is reported as no less than that of the process that starts it."""
    process = multiprocessing.get_context("spawn").Process(target=work)
    process.start()
    process.join()
    if process.exitcode:
        raise SystemExit(process.exitcode)


def histolink(*arguments: object, allowed: Sequence[int] = (0,)) -> Usage:
    return measured(sys.executable, "-m", "histolink", *arguments, allowed=allowed)


def read_csv(path: Path) -> list[dict[str, str]]:
    with path.open(newline="", encoding="utf-8") as lines:
        return list(csv.DictReader(lines))


def subset(fields: Sequence[Field], folder: Path) -> Path:
    """A dataset folder of these fields, with no splits."""
    for part in ("images", "labels"):
        (folder / part).mkdir(parents=True, exist_ok=True)
    for field in fields:
        shutil.copyfile(field.image_path, folder / "images" / field.image_path.name)
        shutil.copyfile(field.folder / "labels" / f"{field.name}.png", folder / "labels" / f"{field.name}.png")
    rows = [f"{field.name},{field.group},{field.mpp}" for field in fields]
    (folder / "manifest.csv").write_text("\n".join(["name,group,mpp", *rows]), encoding="utf-8")
    return folder
