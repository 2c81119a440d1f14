"""The labelled patches of a set of pictures."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from histolink.arrays import Array
from histolink.errors import InputError, SlideError, UnsuitableSlideError
from histolink.outcome.patches.grid import Cut, Grid
from histolink.outcome.patches.learner import Learner
from histolink.outcome.patches.pictures import Picture
from histolink.parallel import default_workers, ordered_map
from histolink.progress import counted
from histolink.slides.opening import open_slide

MOST_PATCHES = 50_000
"""Past this, each picture gives a sample."""

_MOST_OF_ONE_PICTURE = 500
"""Those of several pictures are in memory together."""
_BATCH = 8
_LEAST_LABELLED = 0.7


class Examples(NamedTuple):
    """A row for each patch. All but `inputs` are places in the lists of classes, patients and images."""

    inputs: Array
    labels: Array
    patients: Array
    images: Array
    is_test: Array
    classes: list[str]
    image_names: list[str]


def _patches(picture: Picture, cut: Cut, most: int) -> list[Array]:
    try:
        with open_slide(picture.path) as slide:
            grid = Grid(slide, (picture.mpp, picture.mpp) if picture.mpp else None, cut, 1)
            cells = grid.cells
            if (area := picture.area()) is not None:
                cells = cells[grid.shares_of(area)[*cells.T] >= _LEAST_LABELLED]
            # The sliver at the end of a pulled region would be mostly its own mirror image.
            if picture.field and picture.field.corner and min(grid.view.extent[2:]) < cut.side / 2:
                return []
            return [grid.patch(cell) for cell in np.random.default_rng(0).permutation(cells)[:most]]
    except UnsuitableSlideError:
        # Sets of tiles hold a few of ink or of a scan's black border.
        return []
    except SlideError as error:
        raise InputError(f"{picture.path}: {error}") from error


def gather(
    pictures: Sequence[Picture], cut: Cut, learner: Learner, scratch: Path, notes: list[str], *, progress: bool
) -> Examples:
    counts, most = [], min(max(MOST_PATCHES // len(pictures), 1), _MOST_OF_ONE_PICTURE)

    def batches() -> Iterator[Array]:
        waiting: list[Array] = []
        cut_up = ordered_map(lambda own: _patches(own, cut, most), pictures, default_workers())
        for _, patches in zip(counted(pictures, "picture", shown=progress), cut_up, strict=True):
            counts.append(len(patches))
            waiting += patches
            while len(waiting) > _BATCH:
                yield np.stack(waiting[:_BATCH])
                del waiting[:_BATCH]
        cut_from = {own.label for own, count in zip(pictures, counts, strict=True) if count}
        if empty := {own.label for own in pictures} - cut_from:
            raise InputError(f"no picture of the class {min(empty)} has a patch of tissue: try a smaller --patch")
        yield np.stack(waiting)

    inputs = learner.inputs(batches(), scratch)
    if bare := counts.count(0):
        notes.append(f"{bare:,} pictures are left out, as they are dark or have no patch of labelled tissue.")
    (classes, labels), (_, patients), (names, images) = (
        np.unique(np.repeat(own, counts), return_inverse=True)
        for own in zip(*((own.label, own.patient or own.image, own.image) for own in pictures), strict=True)
    )
    is_test = np.repeat([own.is_test for own in pictures], counts)
    return Examples(inputs, labels, patients, images, is_test, classes.tolist(), names.tolist())
