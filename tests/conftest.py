import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings
from playwright.sync_api import sync_playwright

from histolink.cli import main
from support import Result, save_field, tissue

# Two test processes share the cores. Training gives the same weights only on the same number of threads.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# The hub's HTTP client overflows on a wait of over 24 days, which a mirror's settings may ask for.
os.environ["HF_HUB_ETAG_TIMEOUT"] = str(min(int(os.environ.get("HF_HUB_ETAG_TIMEOUT", "10")), 2_000_000))
pytest_plugins = ["cytomine_support"]
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """The files that train networks go first, so that neither process is left with one at the end."""
    slowest = ["test_engines", "test_train", "test_revalidate", "test_model", "test_detector", "test_diagnose"]
    items.sort(key=lambda item: slowest.index(item.path.stem) if item.path.stem in slowest else len(slowest))


@pytest.fixture(scope="session")
def data(need):
    """The public datasets, which may not be redistributed."""
    folder = Path(os.environ.get("HISTOLINK_DATA", Path(__file__).parents[2] / "shared" / "data"))
    need(folder.is_dir(), "the public datasets are absent; set HISTOLINK_DATA to their folder")
    return folder


@pytest.fixture(scope="session")
def need():
    """Skips a test whose requirement is missing, except in CI, where that is a failure."""

    def check(is_met, reason):
        if not is_met:
            (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)

    return check


@pytest.fixture(scope="module")
def browser(need):
    program = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    need(program, "Chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def page(browser):
    with browser.new_context() as context:
        yield context.new_page()


@pytest.fixture(scope="session")
def installed_apart(request, need):
    """Installs packages that cannot live beside ours, and gives the environment of a process that sees them."""

    def install(*arguments):
        name = re.sub(r"[^\w.]+", "-", " ".join([sys.implementation.cache_tag, *arguments]))
        folder = request.config.cache.mkdir(name)
        if not any(folder.iterdir()):
            command = [sys.executable, "-m", "pip", "install", "-q", "--target", folder, *arguments]
            need(subprocess.run(command, check=False).returncode == 0, f"{arguments} cannot be installed")
        return os.environ | {"PYTHONPATH": str(folder)}

    return install


@pytest.fixture
def command(capsys):
    """Runs any command, and checks its exit status. The result's folder is the one after `-o`."""

    def run(*arguments, status=0):
        found = main([str(argument) for argument in arguments])
        result = Result("-o" in arguments and arguments[arguments.index("-o") + 1], found, *capsys.readouterr())
        assert found == status, result.err
        return result

    return run


@pytest.fixture
def prelabel(tmp_path, capsys):
    """Runs the command into a new folder, or into `out`."""
    numbers = iter(range(1000))

    def run(*arguments, out=None):
        out = out or tmp_path / f"out{next(numbers)}"
        status = main(["prelabel", *map(str, arguments), "-o", str(out)])
        return Result(out, status, *capsys.readouterr())

    return run


@pytest.fixture
def qupath(capsys):
    """Runs a `qupath` action. The result's folder is the one after `-o`, or a sync's default."""

    def run(action, source, *arguments):
        status = main(["qupath", action, *map(str, (source, *arguments))])
        folder = arguments[arguments.index("-o") + 1] if "-o" in arguments else Path(f"{source}-histolink")
        return Result(folder, status, *capsys.readouterr())

    return run


@pytest.fixture(scope="session")
def mixed():
    """A quarter of a millimetre square, with all four classes."""
    return tissue(np.ones((512, 512), bool))


@pytest.fixture
def field(tmp_path, mixed):
    return save_field(tmp_path / "field.png", mixed.pixels())
