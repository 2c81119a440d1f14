"""Slides and their region files in folders."""

import hashlib
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from histolink.errors import InputError, SlideError
from histolink.platforms import geojson
from histolink.platforms.slides_table import comparable, spellings
from histolink.results.diagnosis_files import MAPS, SUMMARY
from histolink.slides.opening import SUFFIXES, dicom_series

_MARKED_BYTES = 1 << 18


def _refuse(error: OSError) -> None:
    raise InputError(f"{error.filename} cannot be listed: {error.strerror}")


def slides_below(
    folder: Path, on_error: Callable[[OSError], None] = _refuse, outside: Path | None = None
) -> Iterator[Path]:
    """Absolute paths, of which none is in the real folder `outside`."""
    visited = {outside} - {folder.resolve()}
    for parent, folders, names in os.walk(folder, onerror=on_error, followlinks=True):
        if (real := Path(parent).resolve()) in visited:
            folders.clear()
            continue
        visited.add(real)
        paths = [real / name for name in sorted(names) if not name.startswith(".")]
        # A QuPath project's thumbnails, our heat maps and the parts of a Hamamatsu set are pictures, but not slides.
        passed = ["data"] * any(path.suffix == ".qpproj" for path in paths) + [MAPS] * (SUMMARY in names)
        folders[:] = sorted(name for name in folders if not name.startswith(".") and name not in passed)
        sets = tuple(path.stem for path in paths if path.suffix.lower() in (".vms", ".vmu"))
        for path in paths:
            suffix = path.suffix.lower()
            if suffix in SUFFIXES and not (suffix == ".jpg" and path.name.startswith(sets)):
                yield path


def find_slides(inputs: Sequence[Path]) -> list[Path]:
    """Absolute paths of the files given and of the slides in and below the folders given, each slide once."""
    found: list[Path] = []
    for given in inputs:
        if not given.exists():
            raise InputError(f"{given} does not exist")
        # A link keeps its own name, which is the one that the user knows the slide by.
        inside = list(slides_below(given)) if given.is_dir() else [given.parent.resolve() / given.name]
        if not inside:
            raise InputError(f"{given} holds no slide ({', '.join(sorted(SUFFIXES))})")
        found += inside
    return [files[0] for files in by_slide(found)]


def by_slide(paths: Iterable[Path], series_of: Callable[[Path], str | None] = dicom_series) -> list[list[Path]]:
    """The files of a DICOM series go together, and any other stands alone."""
    slides: dict[object, list[Path]] = {}
    for path in dict.fromkeys(paths):
        series = series_of(path) if path.suffix.lower() == ".dcm" else None
        slides.setdefault((path.parent, series) if series else path, []).append(path)
    return list(slides.values())


def files_of(slide: Path) -> list[Path]:
    """Those that may hold its pixels."""
    files = [slide]
    if slide.suffix.lower() == ".mrxs":
        files += sorted(slide.with_suffix("").glob("*"))
    elif slide.suffix.lower() in (".dcm", ".vms", ".vmu"):
        files = sorted(
            path for path in slide.parent.iterdir() if path.suffix.lower() in (".dcm", ".jpg", slide.suffix.lower())
        )
    return files


def source_stamp(slide: Path) -> list[tuple[str, int, int]]:
    """The name, size and time of each file that holds a slide's pixels."""
    files = files_of(slide)
    try:
        return [(file.name, (status := file.stat()).st_size, status.st_mtime_ns) for file in files]
    except OSError as error:
        raise SlideError(f"it cannot be read: {error.strerror}") from error


def content_mark(slide: Path) -> str:
    """Recognises a slide that has moved, by its name, size and both ends, without reading gigabytes."""
    mark = hashlib.sha256(os.fsencode(slide.name))
    # The .mrxs file itself is only a preview.
    for part in [slide, *(sorted(slide.with_suffix("").glob("Data*.dat")) if slide.suffix.lower() == ".mrxs" else ())]:
        # A slide that cannot be read is reported when its turn comes.
        with suppress(OSError), part.open("rb") as file:
            size = file.seek(0, os.SEEK_END)
            for start in (0, max(size - _MARKED_BYTES, 0)):
                file.seek(start)
                mark.update(b"%d" % size + file.read(_MARKED_BYTES))
    return mark.hexdigest()


def list_region_files(folder: Path) -> list[Path]:
    if not folder.is_dir():
        raise InputError(f"--rois {folder} does not exist")
    return sorted(path for path in folder.rglob("*") if path.name.lower().endswith(tuple(geojson.SUFFIXES)))


def match_region_files(
    folder: Path, listed: Sequence[Path], slides: Sequence[Path]
) -> tuple[dict[Path, Path], dict[Path, str]]:
    """A slide's file has its name, with or without its extension. Also says for which slides that is ambiguous."""
    by_name = defaultdict(list)
    for path in listed:
        name = comparable(path.relative_to(folder).as_posix())
        suffix = next(suffix for suffix in geojson.SUFFIXES if name.endswith(suffix))
        by_name[name.removesuffix(suffix)].append(path)
    files: dict[Path, Path] = {}
    owners: dict[Path, Path] = {}
    doubts: dict[Path, str] = {}
    for slide in slides:
        matches = next((by_name[name] for name in spellings(slide) if name in by_name), [])
        if len(matches) > 1:
            doubts[slide] = f"both {matches[0]} and {matches[1]} could be the regions of {slide.name}"
        elif matches:
            files[slide] = matches[0]
            if (owner := owners.setdefault(matches[0], slide)) != slide:
                doubts[slide] = doubts[owner] = (
                    f"{matches[0]} fits both {owner} and {slide}: add the slide's extension or folder to its path"
                )
    return files, doubts


def find_region_files(rois: Path, slides: Sequence[Path]) -> dict[Path, Path]:
    """One file serves every slide, and a folder has one for each."""
    if rois.is_file():
        return dict.fromkeys(slides, rois)
    files, doubts = match_region_files(rois, list_region_files(rois), slides)
    if doubts:
        raise InputError(next(iter(doubts.values())))
    if not files:
        raise InputError(f"no file in {rois} is named after a slide, as {slides[0].stem}.geojson would be")
    return files
