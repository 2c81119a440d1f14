"""The analysis options that every command shares, checked before any slide is read."""

import os
import platform
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict, Unpack

import numpy as np
import onnxruntime
import openslide

from histolink import __version__
from histolink.classifier.saved import Classifier
from histolink.errors import InputError
from histolink.markers.names import parse_marker
from histolink.meanings import AS_FOUND, NOT_COUNTED, meaning_of
from histolink.parallel import default_workers
from histolink.platforms.slides_table import Entry, read_slides_table
from histolink.profile import load_profiles
from histolink.segment.loading import load_engine
from histolink.settings import Settings
from histolink.slides.pixel_size import parse_mpp
from histolink.slides.tiling import check_tile

if TYPE_CHECKING:
    from histolink.cluster.connection import Cluster

type AnyPath = str | os.PathLike[str]


class AnalysisOptions(TypedDict, total=False):
    """The keywords for the command line's options of the same names."""

    marker: str | None
    roi_classes: str | Sequence[str]
    mpp: str | float | Sequence[float] | None
    profile: AnyPath
    slides_table: AnyPath | None
    engine: str | None
    model: AnyPath | None
    model_mpp: str | float | None
    classifier: AnyPath | None
    borderline_only: bool
    tile_size: int
    workers: int | None
    scheduler: str | None
    progress: bool


def as_paths(paths: AnyPath | Iterable[AnyPath]) -> list[Path]:
    return [Path(path) for path in ([paths] if isinstance(paths, str | os.PathLike) else paths)]


def as_classes(names: str | Sequence[str]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)


def as_names(given: str | Sequence[str], whole: Collection[str] = ()) -> list[str]:
    """Each may be a list with commas, unless it is among the names that stay `whole`."""
    parts = (part for own in as_classes(given) for part in ([own] if own in whole else own.split(",")))
    return [part.strip() for part in parts if part.strip()]


def checked_workers(workers: int | None) -> int:
    if workers is not None and workers < 1:
        raise InputError(f"--workers must be 1 or more, not {workers}")
    return workers or default_workers()


class Options:
    """`slides` are the paths that the rows of a slides table are matched to; None leaves that to `match_table`."""

    def __init__(self, slides: Sequence[Path] | None, **given: Unpack[AnalysisOptions]) -> None:
        if unknown := given.keys() - AnalysisOptions.__optional_keys__:
            raise TypeError(f"unexpected keyword {min(unknown)!r}")
        self._given = given
        self.progress = given.get("progress", False)
        self.workers = checked_workers(given.get("workers"))
        folder, borderline_only = given.get("classifier"), given.get("borderline_only", False)
        classifier = None if folder is None else Classifier(Path(folder))
        if borderline_only and not (
            classifier and all(meaning_of(name) not in (NOT_COUNTED, AS_FOUND) for name in classifier.classes)
        ):
            raise InputError("--borderline-only needs a --classifier whose classes are all grades")
        self.settings = Settings(
            classifier=(str(Path(folder).absolute()), classifier.digest) if folder and classifier else None,
            classes=classifier.classes if classifier else (),
            borderline_only=borderline_only,
            mpp=None if (mpp := given.get("mpp")) is None else parse_mpp(mpp),
            tile=given.get("tile_size"),
            roi_classes=as_classes(given.get("roi_classes", ())),
        )
        """Lacks the marker and profile, which differ by slide."""
        if self.settings.tile is not None:
            check_tile(self.settings.tile)
        self._marker = None if (marker := given.get("marker")) is None else parse_marker(marker)
        self._profiles = load_profiles(given.get("profile", "default"))
        self.table = None if (table := given.get("slides_table")) is None else Path(table)
        self.match_table(slides or [], more_to_come=slides is None)
        self.engine = load_engine(given.get("engine"), given.get("model"), given.get("model_mpp"))
        self.model_name = Path(model).resolve().name if (model := given.get("model")) else self.engine.name
        self.cluster = None if (address := given.get("scheduler")) is None else self._connect(address)

    def _connect(self, address: str) -> Cluster:
        from histolink.cluster.connection import Cluster
        from histolink.cluster.tasks import ModelName

        given = self._given.get("model")
        model = None if given is None else str(Path(given).absolute() if Path(given).exists() else given)
        name = ModelName(
            self._given.get("engine"), model, self._given.get("model_mpp"), self.engine.digest, __version__
        )
        return Cluster(address, name)

    def match_table(self, slides: Sequence[Path], *, more_to_come: bool) -> None:
        self._entries = read_slides_table(self.table, slides, more_to_come=more_to_come) if self.table else {}

    def has_row(self, slide: Path) -> bool:
        return slide in self._entries

    def entry(self, slide: Path) -> Entry:
        """The slide's row of the table, with its gaps filled from the other options."""
        row = self._entries.get(slide, Entry())
        return Entry(row.patient, row.marker or self._marker, row.profiles or self._profiles)

    def names_profile(self, slide: Path) -> bool:
        """Whether the slide's profile was asked for, and is not just the default."""
        return "profile" in self._given or bool(self._entries.get(slide, Entry()).profiles)

    def describe(self, **more: object) -> dict[str, Any]:
        """For `run.json`."""
        engine = self.engine
        settings = {
            **self._given,
            **more,
            "tile_size": self.settings.tile or engine.tiling.side,
            "workers": self.workers,
        }
        return {
            "settings": {
                name: value if isinstance(value, int | float | None) else str(value) for name, value in settings.items()
            }
            | {"roi_classes": self.settings.roi_classes},
            "model": {"engine": engine.name, "sha256": engine.digest, "mpp": engine.mpp, "device": engine.device},
            "versions": {"histolink": __version__, "python": platform.python_version()}
            | {library.__name__: library.__version__ for library in (np, onnxruntime, openslide)},
        }
