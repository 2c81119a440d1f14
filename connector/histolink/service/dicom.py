"""Sorts DICOM files into slides as they arrive, opening each only when it has changed."""

from collections import defaultdict
from collections.abc import Container, Sequence
from pathlib import Path

from histolink.platforms.folder import by_slide, files_of
from histolink.service.files import Files, states_of
from histolink.service.suspects import Suspects
from histolink.slides.opening import dicom_series
from histolink.stopping import checkpoint


def is_dicom(path: Path) -> bool:
    return path.suffix.lower() == ".dcm"


class DicomFolders:
    def __init__(self, results: Path) -> None:
        self._suspects = Suspects(results)
        self._series: dict[Path, tuple[Files, str | None]] = {}

    def _series_of(self, path: Path, folder: Files) -> str | None:
        seen, series = self._series.get(path, ((), None))
        # A label opens only once a level of its slide is beside it.
        if seen != (states_of([path]) if series else folder):
            checkpoint()
            own, series = states_of([path]), self._suspects.read(path, dicom_series)
            self._series[path] = own if series else folder, series
        return series

    def slides(self, paths: Sequence[Path], known: Container[str]) -> dict[Path, tuple[Files, Files]]:
        """Each slide's files, and those beside it that do not open yet.

        A slide keeps the file that it is `known` by, or its result would stay behind under that name.
        """
        folders = defaultdict(list)
        for path in paths:
            folders[path.parent].append(path)
        slides = {}
        for inside in folders.values():
            states = states_of(inside)
            series = {path: self._series_of(path, states) for path in inside}
            unopened = states_of(path for path in inside if not series[path])
            for files in by_slide(inside, series.get):
                slides[next((path for path in files if str(path) in known), files[0])] = states_of(files), unopened
        return slides

    def files_of_any(self, slide: Path) -> tuple[Files, Files]:
        """The same for one slide, of any format."""
        try:
            files = files_of(slide)
        except OSError:
            # Whoever reads the slide will say why.
            return (), ()
        beside = [path for path in files if is_dicom(path) and not path.name.startswith(".")]
        return self.slides(beside, [str(slide)]).get(slide) or (states_of(files), ())

    def keep_only(self, paths: Sequence[Path]) -> None:
        self._series = {path: self._series[path] for path in paths if path in self._series}
