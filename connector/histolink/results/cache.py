"""The model's nuclei for the parts of a slide that have been analysed, so that no part is analysed twice."""

import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import shapely

from histolink.cells import Cells
from histolink.results.archives import write_arrays
from histolink.results.files import FORMAT_VERSION


@dataclass
class NucleusCache:
    path: Path
    fingerprint: str
    covered: shapely.Geometry
    cells: Cells

    @classmethod
    def load(cls, results: Path, key: str, fingerprint: str | None, empty: Cells) -> NucleusCache:
        """A cache that is absent, damaged or from other settings is an empty one: it only saves time.

        With no fingerprint, it is taken whatever its settings.
        """
        path = results / ".histolink-cache" / f"{key}.npz"
        try:
            with np.load(path, allow_pickle=False) as archive:
                stored = str(archive["fingerprint"])
                if fingerprint in (None, stored) and archive["format_version"] == FORMAT_VERSION:
                    columns = {name: archive[name] for name in empty.to_arrays()}
                    return cls(path, stored, shapely.from_wkb(archive["covered"].tobytes()), Cells.from_arrays(columns))
        except OSError, ValueError, KeyError, EOFError, NotImplementedError, zipfile.BadZipFile:
            pass
        return cls(path, fingerprint or "", shapely.Polygon(), empty)

    def extend(self, shape: shapely.Geometry, cells: Cells) -> None:
        """Add the nuclei of a part that was not covered."""
        self.covered, self.cells = shapely.union(self.covered, shape), Cells.join([self.cells, cells])
        about: dict[str, Any] = {
            "format_version": FORMAT_VERSION,
            "fingerprint": self.fingerprint,
            "covered": np.frombuffer(self.covered.wkb, np.uint8),
        }
        self.path.parent.mkdir(exist_ok=True)
        write_arrays(self.path, **about, **self.cells.to_arrays())
