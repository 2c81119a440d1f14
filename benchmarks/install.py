"""Install histolink as a user would, outside the checkout, and try it. Linux only."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[1]
AIM_MB = 600
_SLIDE = "demo/inputs/scikit-image_ihc.png"
NEEDING_EXTRAS = (
    ("stardist", f"prelabel {_SLIDE} -o out --engine stardist"),
    ("stardist", "export 2D_versatile_he -o out"),
    ("stardist", "train dataset --engine stardist -o out"),
    ("cellpose", f"prelabel {_SLIDE} -o out --engine cellpose"),
    ("cellpose", "train dataset --engine cellpose -o out"),
    ("cluster", f"prelabel {_SLIDE} -o out --scheduler scheduler.json"),
    ("learn", "train dataset --engine builtin -o out"),
    ("learn", "train dataset --engine bunet -o out"),
    ("learn", "train dataset --engine frcnn -o out"),
    ("learn", "revalidate dataset -o out"),
    ("learn", "diagnose train dataset -o out"),
    ("review", "review demo"),
    ("survival", "prognose fit table.csv --time months --event died -o out"),
    ("paquo", "qupath sync project --via paquo"),
)


def run(*command: object, status: int = 0, **options: object) -> subprocess.CompletedProcess[str]:
    done = subprocess.run([str(part) for part in command], capture_output=True, text=True, check=False, **options)
    if done.returncode != status:
        raise SystemExit(f"{' '.join(done.args)} ended with {done.returncode}:\n{done.stdout}{done.stderr}")
    return done


def install(source: object, folder: Path) -> None:
    run(sys.executable, "-m", "venv", folder)
    run(folder / "bin" / "pip", "install", source)


def report_size(folder: Path) -> None:
    """With pip's compiled files, and pip itself."""
    lines = run("du", "-sm", *folder.glob("lib/*/site-packages/*")).stdout.splitlines()
    largest = sorted(((int(size), Path(path).name) for size, path in (line.split("\t") for line in lines)))[:-13:-1]
    total = int(run("du", "-sm", folder).stdout.split()[0])
    print(f"base install: {total} MB, {'under' if total < AIM_MB else 'OVER'} the aim of {AIM_MB}")
    print("  " + ", ".join(f"{name} {size}" for size, name in largest))


def try_demo(folder: Path, what: str, *, is_confined: bool) -> None:
    """Confined, it can write neither to its environment nor to a home folder, as in a container."""
    work, home = folder.with_name(f"{folder.name}-work"), folder / "home"
    work.mkdir(exist_ok=True)
    home.mkdir(exist_ok=True)
    # Root ignores permissions, unless it gives that right up.
    prefix = ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-all"] * (is_confined and os.geteuid() == 0)
    options = {"cwd": work, "env": {"HOME": str(home), "PATH": os.defpath}}
    try:
        if is_confined:
            run("chmod", "-R", "a-w", folder)
            run(*prefix, "touch", home / "probe", status=1, **options)
        started = time.perf_counter()
        run(*prefix, folder / "bin" / "histolink", "demo", "-o", "demo", **options)
    finally:
        run("chmod", "-R", "u+w", folder)
    if "synthetic_ER" not in (work / "demo" / "scores.csv").read_text(encoding="utf-8"):
        raise SystemExit(f"the demo from {what} scored nothing")
    print(f"demo from {what}: {time.perf_counter() - started:.0f} s")


def try_missing_extras(folder: Path) -> None:
    """In the folder where the demo ran."""
    work, program = folder.with_name(f"{folder.name}-work"), folder / "bin" / "histolink"
    run(program, "qupath", "create", "demo", "-o", "project", cwd=work)
    for extra, command in NEEDING_EXTRAS:
        said = run(program, *command.split(), status=2, cwd=work).stderr
        if len(said.splitlines()) != 1 or f'pip install ".[{extra}]"' not in said:
            raise SystemExit(f"histolink {command} did not ask for the {extra} extra in one line:\n{said}")
    print(f"{len(NEEDING_EXTRAS)} commands ask for their extra in one line")


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--quick", action="store_true", help="only the wheel, and the demo with nothing writable")
    is_quick = options.parse_args().quick
    os.environ.pop("PYTHONPATH", None)
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        run(sys.executable, "-m", "pip", "wheel", "--no-deps", "-w", scratch, CHECKOUT)
        [wheel] = scratch.glob("*.whl")
        print(f"wheel: {wheel.stat().st_size / 2**20:.1f} MB")
        install(wheel, scratch / "wheel")
        report_size(scratch / "wheel")
        try_demo(scratch / "wheel", "the wheel, read-only and with no home", is_confined=True)
        if is_quick:
            return
        try_missing_extras(scratch / "wheel")
        install(f"git+{CHECKOUT.as_uri()}", scratch / "git")
        try_demo(scratch / "git", "a git URL of the last commit", is_confined=False)
        run(scratch / "git" / "bin" / "pip", "install", "--dry-run", f"{CHECKOUT}[all]")
        print("the extra `all` resolves")


if __name__ == "__main__":
    main()
