"""Engines by name."""

import os
from pathlib import Path

from histolink.errors import InputError
from histolink.segment.builtin import SHIPPED, BuiltinEngine
from histolink.segment.engine import Engine


def load_engine(name: str, model: str | os.PathLike[str] | None) -> Engine:
    if name != BuiltinEngine.name:
        raise InputError(f"unknown engine {name!r}: this release has {BuiltinEngine.name}")
    return BuiltinEngine(SHIPPED if model in (None, SHIPPED.name) else Path(str(model)))
