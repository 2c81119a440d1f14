"""Every error that histolink raises on purpose. Messages name the cause and, where there is one, the fix."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any


class HistolinkError(Exception):
    """Base of all histolink errors."""


class InputError(HistolinkError, ValueError):
    """An option, table, profile, region file or output folder cannot be used."""


class SlideError(HistolinkError):
    """One slide cannot be analysed. A batch goes on without it."""


class UnsuitableSlideError(SlideError, InputError):
    """The slide is readable, but not what was asked for: no pixel size, fluorescence or the wrong stain."""


class LimitError(UnsuitableSlideError):
    """An input is past a stated limit. Where it is a file for the whole run, its reader raises `InputError`."""


class MissingExtraError(HistolinkError, ImportError):
    """An optional dependency is not installed."""

    def __init__(self, purpose: str, extra: str) -> None:
        super().__init__(f'{purpose} needs the {extra} extra: run pip install ".[{extra}]" in the source folder')


def check_format(stored: Mapping[str, Any], newest: int) -> None:
    """The caller adds which file it was."""
    if stored["format_version"] > newest:
        raise ValueError("a newer histolink wrote it")


@contextmanager
def needing(purpose: str, extra: str) -> Iterator[None]:
    """Import an extra's packages within this."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise MissingExtraError(purpose, extra) from error
