"""Writing named arrays for `np.load`."""

import zipfile
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from histolink.results.files import replacing


def write_arrays(path: Path, /, **arrays: ArrayLike) -> None:
    """Atomically. On a full disk, NumPy 2.0's `savez` leaves its archive open, which later prints a traceback."""
    with replacing(path) as draft, zipfile.ZipFile(draft, "w") as archive:
        for name, values in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, values, allow_pickle=False)
