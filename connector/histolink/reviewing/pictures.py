"""A nucleus close up, in its surroundings, and on a map of its region."""

import threading
from collections import OrderedDict
from contextlib import ExitStack
from functools import lru_cache
from typing import Any

import cv2
import numpy as np

from histolink.results.pictures import data_uri
from histolink.reviewing.queue import Bounds, Item, Queue
from histolink.slides.slide import Slide
from histolink.slides.view import View

_CLOSE_UM, _AROUND_UM = 36, 180
_CLOSE_PIXELS, _AROUND_PIXELS, _MAP_PIXELS = 288, 480, 320
_MOST_OPEN = 24
_UNSCANNED = np.full(3, 226.0)


class Camera:
    def __init__(self, queue: Queue) -> None:
        self._queue, self._lock = queue, threading.RLock()
        self._open: OrderedDict[str, tuple[Slide, ExitStack]] = OrderedDict()
        self._map = lru_cache(256)(self._picture)

    def _slide(self, source: str) -> Slide:
        if source not in self._open:
            stack = ExitStack()
            self._open[source] = stack.enter_context(self._queue.open(source)), stack
            if len(self._open) > _MOST_OPEN:
                self._open.popitem(last=False)[1][1].close()
        self._open.move_to_end(source)
        return self._open[source][0]

    def close(self) -> None:
        with self._lock:
            while self._open:
                self._open.popitem()[1][1].close()

    def _picture(self, source: str, mpp: tuple[float, float], bounds: Bounds | None, pixels: int) -> dict[str, Any]:
        """Its `box` is the left, top, width and height that it shows, in µm from the source's corner."""
        with self._lock:
            slide = self._slide(source)
            left, top, right, bottom = bounds = bounds or slide.bounds
            longest = max((right - left) * mpp[0], (bottom - top) * mpp[1])
            view = View(slide, mpp, max(longest / pixels, min(mpp)), tolerance=0.2)
            picture = view.read(box := view.box_around(bounds), _UNSCANNED)
        if (zoom := pixels / max(picture.shape)) > 1.4:
            picture = cv2.resize(picture, None, fx=zoom, fy=zoom, interpolation=cv2.INTER_CUBIC)
        placed = np.array([box.left, box.top, box.width, box.height]) * np.tile(view.mpp, 2)
        return {"picture": data_uri(picture, 92), "box": placed.round(3).tolist()}

    def shots(self, item: Item, *, close_only: bool) -> dict[str, Any]:
        middle = (item.outline.min(axis=0) + item.outline.max(axis=0)) / 2

        def around(side_um: float, pixels: int) -> dict[str, Any]:
            reach = side_um / 2 / np.array(item.mpp)
            return self._picture(item.source, item.mpp, (*(middle - reach), *(middle + reach)), pixels)

        shots = {"outline": (item.outline * item.mpp).round(2).tolist(), "close": around(_CLOSE_UM, _CLOSE_PIXELS)}
        if not close_only:
            shots |= {
                "around": around(_AROUND_UM, _AROUND_PIXELS),
                "map": self._map(item.source, item.mpp, item.region, _MAP_PIXELS),
            }
        return shots
