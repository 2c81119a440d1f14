"""`model.json`, which says what a model folder holds and how it is run."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from histolink.errors import HistolinkError, InputError, check_format
from histolink.slides.pixel_size import is_believable

FORMAT_VERSION = 1
SETTINGS = "model.json"
WEIGHTS = "weights.safetensors"
"""For fine-tuning our own networks. The format holds numbers only."""

type Settings = dict[str, Any]


@contextmanager
def loading(model: Path) -> Iterator[None]:
    try:
        yield
    except HistolinkError:
        raise
    except Exception as error:  # No runtime's errors have a base of their own.
        cause = f"{error} is missing from its settings" if isinstance(error, KeyError) else error
        raise InputError(f"{model} is not a usable model {'file' if model.is_file() else 'folder'}: {cause}") from error


def read_settings(folder: Path) -> Settings:
    """Empty for a model that another package saved."""
    if not (folder / SETTINGS).is_file():
        return {}
    with loading(folder):
        settings: Settings = {"engine": "builtin"} | json.loads((folder / SETTINGS).read_bytes())
        check_format(settings, FORMAT_VERSION)
        if settings["mpp"] is not None and not is_believable([settings["mpp"]]):
            raise ValueError(f"{settings['mpp']} µm is not a believable pixel size")
        return settings


def write_settings(folder: Path, engine: str, mpp: float | None, **more: object) -> None:
    settings = {"format_version": FORMAT_VERSION, "engine": engine, "mpp": mpp, **more}
    (folder / SETTINGS).write_text(json.dumps(settings, indent=2) + "\n", encoding="utf-8")


def digest_of(settings: Mapping[str, object], *files: Path) -> str:
    digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode())
    for path in files:
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()
