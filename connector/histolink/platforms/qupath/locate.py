"""From a project entry to its slide: where the file is now, and how QuPath's frame lies on it."""

import operator
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property
from itertools import takewhile
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import numpy as np

from histolink import limits
from histolink.errors import InputError, SlideError, UnsuitableSlideError
from histolink.options import AnyPath, as_paths
from histolink.platforms.qupath.project import Entry, Project
from histolink.platforms.slides_table import comparable
from histolink.platforms.syncing import safe_name
from histolink.profile import Profile, with_settings
from histolink.slides.opening import open_slide
from histolink.slides.pixel_size import is_believable
from histolink.slides.slide import Box, Slide
from histolink.slides.stains import DAB, HAEMATOXYLIN

_SAME_PIXELS = ("pyramidize", "cropped")


def _layers(entry: Entry) -> list[dict[str, Any]]:
    """The entry's builder and those that it wraps."""
    layers = [entry.builder]
    while isinstance(layers[-1].get("builder"), dict):
        layers.append(layers[-1]["builder"])
    return layers


def _parts(uri: str) -> list[str]:
    split = urlsplit(uri)
    return [part for part in unquote(f"{split.netloc}/{split.path}").replace("\\", "/").split("/") if part]


def _shared_start(first: Iterable[str], second: Iterable[str]) -> int:
    return len(list(takewhile(bool, map(operator.eq, first, second, strict=False))))


def file_name(entry: Entry) -> str:
    """A name that is safe for a folder."""
    parts = _parts(str(_layers(entry)[-1].get("uri", ""))) or [entry.name]
    return safe_name(parts[-1])


class Locator:
    """Tries the recorded path, then the same path relative to a moved project, then the `folders`."""

    def __init__(self, project: Project, folders: AnyPath | Sequence[AnyPath]) -> None:
        self._project, self._folders = project, as_paths(folders)
        for folder in self._folders:
            if not folder.is_dir():
                raise InputError(f"--slides {folder} is not a folder")

    @cached_property
    def _by_name(self) -> dict[str, set[Path]]:
        files = defaultdict(set)
        for folder in self._folders:
            for parent, _, names in os.walk(folder.resolve()):
                for name in names:
                    files[comparable(name)].add(Path(parent, name))
        return files

    def find(self, entry: Entry) -> Path:
        layers = _layers(entry)
        for layer in layers:
            if (kind := layer.get("builderType")) not in ("uri", *_SAME_PIXELS):
                raise UnsuitableSlideError(
                    f"it is a transformed image ({kind}), which is not supported: add the plain image"
                )
        uri = str(layers[-1].get("uri"))
        split, parts = urlsplit(uri), _parts(uri)
        if split.scheme != "file" or not parts:
            raise UnsuitableSlideError(
                f"its pixels are not in a file, but behind a {split.scheme or 'missing'} address"
            )
        recorded = unquote(f"//{split.netloc}{split.path}" if split.netloc else split.path)
        home = _parts(self._project.saved_at)[:-1]
        shared = _shared_start(home, parts)
        moved = self._project.folder.joinpath(*[".."] * (len(home) - shared), *parts[shared:])
        for path in (Path(recorded[1:] if recorded[2:3] == ":" else recorded), Path(os.path.normpath(moved))):
            if path.is_absolute() and os.path.isfile(path):  # noqa: PTH113 (Path.is_file raises on a malformed name)
                return path

        def likeness(path: Path) -> int:
            return _shared_start(map(comparable, parts[::-1]), map(comparable, path.parts[::-1]))

        matches = sorted(self._by_name.get(comparable(parts[-1]), ()), key=likeness, reverse=True)
        if not matches:
            raise SlideError(f"its slide is not at {recorded}: give the folder that holds it with --slides")
        if matches[1:] and likeness(matches[0]) == likeness(matches[1]):
            raise SlideError(f"its slide could be {matches[0]} or {matches[1]}: give a narrower --slides folder")
        return matches[0]


def _frame(slide: Slide, layers: list[dict[str, Any]]) -> Box:
    source = layers[-1]
    whole = Box(0, 0, slide.levels[0].width, slide.levels[0].height)
    metadata = source.get("metadata")
    size = (metadata["width"], metadata["height"]) if metadata else None
    if "openslide" in str(source.get("providerClassName")).lower():
        is_cropped = "--no-crop" not in (source.get("args") or [])
        frames = [slide.bounds if is_cropped else whole]
        # QuPath shifts by the bounds even where it keeps the full size, which it does if one side is unchanged.
        if (
            is_cropped
            and size == (whole.width, whole.height)
            and (slide.bounds.width == whole.width or slide.bounds.height == whole.height)
        ):
            size = None
    else:
        frames = [whole, slide.bounds]
        if size is None and whole != slide.bounds:
            raise UnsuitableSlideError(
                "the project does not say where this reader puts its origin: add it with OpenSlide"
            )
    frame = next((frame for frame in frames if size in (None, (frame.width, frame.height))), None)
    if frame is None:
        raise SlideError(
            f"the project has it as {size} pixels, but the file has {frames[0].width} x {frames[0].height}"
        )
    for layer in reversed(layers):
        if layer["builderType"] == "cropped":
            region = layer["region"]
            left, top = frame.left + region["x"], frame.top + region["y"]
            frame = Box(left, top, left + region["width"], top + region["height"])
    return frame


def _calibration(layers: list[dict[str, Any]]) -> tuple[float, float] | None:
    for layer in layers:
        if calibration := (layer.get("metadata") or {}).get("pixelCalibration"):
            sizes = [calibration[name] for name in ("pixelWidth", "pixelHeight")]
            if all(size["unit"] in ("µm", "μm", "um") for size in sizes):
                return float(sizes[0]["value"]), float(sizes[1]["value"])
    return None


@contextmanager
def open_entry(entry: Entry, path: Path) -> Iterator[Slide]:
    """The slide as QuPath shows it: its bounds start at QuPath's origin, and its pixel size is the project's."""
    layers = _layers(entry)
    arguments = [part for argument in layers[-1].get("args") or [] for part in str(argument).split("=")]
    with ExitStack() as stack:
        try:
            if unknown := [
                word
                for word in arguments
                if word.startswith("--") and word not in ("--series", "--no-crop", "--classname")
            ]:
                raise UnsuitableSlideError(f"it was added with the option {unknown[0]}, which is not supported")
            series = int(arguments[arguments.index("--series") + 1]) if "--series" in arguments else None
            slide = stack.enter_context(open_slide(path, series))
            calibration = _calibration(layers)
            slide = replace(
                slide, bounds=_frame(slide, layers), mpp=calibration if is_believable(calibration) else slide.mpp
            )
        except UnsuitableSlideError:
            raise
        except (KeyError, IndexError, TypeError, ValueError, AttributeError) as error:
            raise SlideError(f"its entry in the project is malformed ({error!r})") from error
        # Unlike a reader, the stack may be closed twice, so a caller can let go of the slide early.
        yield replace(slide, close=stack.close)


def with_project_stains(profile: Profile, stains: str | None) -> Profile:
    """Fill the profile's gaps with what someone set in QuPath. Its defaults were nobody's choice, and are left out."""
    try:
        stated = limits.parse_json(stains or "{}")
        if not str(stated.get("Stain 1", "")).lower().startswith("h") or str(stated.get("Stain 2")).lower() != "dab":
            return profile
        settings = {}
        for name, key, default in (
            ("haematoxylin", "Values 1", HAEMATOXYLIN),
            ("dab", "Values 2", DAB),
            ("white", "Background", (255,) * 3),
        ):
            values = [float(part.replace(",", ".")) for part in stated[key].split()]
            if getattr(profile, name) is None and not np.allclose(values, default, atol=0.005):
                # QuPath drops digits each time it saves, which must not look like a change of stains.
                settings[name] = [round(max(value, 0), 4) for value in values]
        return with_settings(profile, settings)
    except (KeyError, ValueError, AttributeError) as error:
        raise SlideError(f"its stains in the project cannot be used: {error}") from error
