"""From `--engine` and `--model` to a model's files, and to the engine that runs them. Nothing is ever substituted."""

import logging
import os
from pathlib import Path
from typing import NamedTuple

from histolink.errors import InputError, needing
from histolink.segment.builtin import SHIPPED, BuiltinEngine
from histolink.segment.engine import Engine
from histolink.segment.model_folder import SETTINGS, Settings, loading, read_settings
from histolink.slides.pixel_size import parse_mpp

ENGINES = ("builtin", "stardist", "cellpose", "bunet", "frcnn")

_log = logging.getLogger(__name__)


class Model(NamedTuple):
    engine: str
    path: Path
    settings: Settings
    label: str
    """Its name, without the folders that it lies in."""


def engine_name(text: str) -> str:
    if (name := text.strip().lower()) not in ENGINES:
        raise InputError(f"unknown engine {text!r}: choose from {', '.join(ENGINES)}")
    return name


def _on_disk(engine: str | None, path: Path) -> Model:
    settings = read_settings(path)
    own = settings.get("engine") or ("cellpose" if path.is_file() else (path / "config.json").exists() and "stardist")
    if own not in ENGINES:
        cause = (
            f"its engine, {own!r}, is unknown" if own else f"it has neither our {SETTINGS} nor StarDist's config.json"
        )
        raise InputError(f"{path} is not a usable model folder: {cause}")
    if engine not in (None, own):
        raise InputError(f"{path} is not a model for {engine}" + f", but one for {own}" * path.is_dir())
    if own == "cellpose" and not settings:
        from histolink.segment.cellpose import published_settings

        settings = published_settings(path.name) or {}
    return Model(own, path, settings, path.resolve().name)


def _by_name(engine: str, name: str | None) -> Model:
    if engine == "builtin" and name in (None, SHIPPED.name):
        return Model(engine, SHIPPED, read_settings(SHIPPED), SHIPPED.name)
    if engine == "stardist":
        from histolink.segment import stardist

        return Model(engine, *stardist.published(name or stardist.DEFAULT), name or stardist.DEFAULT)
    if engine == "cellpose":
        from histolink.segment import cellpose

        return Model(engine, *cellpose.published(name or cellpose.DEFAULT), name or cellpose.DEFAULT)
    if name is None:
        raise InputError(
            f"{engine} has no published weights: make a model with histolink train, and give it with --model"
        )
    raise InputError(f"there is no model {name}: give a folder, or a published model's name with its --engine")


def find_model(engine: str | None, model: str | os.PathLike[str] | None, mpp: str | float | None = None) -> Model:
    """A folder or file says which engine runs it. `mpp` overrides the pixel size that the model is run at."""
    engine = None if engine is None else engine_name(engine)
    size = None if mpp is None else min(parse_mpp(mpp, "--model-mpp"))
    if model is not None and Path(model).exists():
        found = _on_disk(engine, Path(model))
    else:
        found = _by_name(engine or "builtin", None if model is None else str(model))
    return found._replace(settings=found.settings | {"mpp": size or found.settings.get("mpp")})


def engine_for(model: Model) -> Engine:
    with loading(model.path):
        if model.engine == "stardist":
            from histolink.segment.stardist import stardist_engine

            return stardist_engine(model.path, model.settings)
        if model.engine == "cellpose":
            from histolink.segment.cellpose import CellposeEngine

            return CellposeEngine(model.path, model.settings)
        if model.engine == "bunet":
            from histolink.segment.bunet import BUNetEngine

            return BUNetEngine(model.path, model.settings)
        if model.engine == "frcnn":
            with needing("frcnn", "learn"):
                from histolink.segment.frcnn import FrcnnEngine

            return FrcnnEngine(model.path, model.settings)
        return BuiltinEngine(model.path, model.settings)


def load_engine(
    engine: str | None = None, model: str | os.PathLike[str] | None = None, mpp: str | float | None = None
) -> Engine:
    loaded = engine_for(found := find_model(engine, model, mpp))
    if loaded.mpp is None:
        _log.warning("%s states no pixel size, so it runs at each slide's own; --model-mpp gives it one", found.label)
    return loaded
