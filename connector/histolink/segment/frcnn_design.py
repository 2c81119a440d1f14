"""The choices that shape a Faster R-CNN. The defaults are the published ones."""

from collections.abc import Sequence
from typing import NamedTuple

from histolink.errors import InputError
from histolink.segment.model_folder import Settings

FRCNN = "frcnn"
BACKBONES = ("resnet18", "resnet34", "resnet50", "resnet101", "resnet152")
LYMPHOCYTE_UM = 7.0
READ_MPP = 0.25
"""Slides are read at 40x, and then enlarged."""

_SMALLEST_ANCHOR, _LARGEST_FIRST_ANCHOR = 32, 128


class Design(NamedTuple):
    backbone: str = "resnet101"
    anchors: tuple[int, ...] = (64, 128, 256)

    @property
    def mpp(self) -> float:
        """Of what the network sees, in which a lymphocyte fills the smallest anchor."""
        return LYMPHOCYTE_UM / self.anchors[0]

    def changed(self, backbone: str | None, anchors: str | Sequence[int] | None) -> Design:
        name = self.backbone if backbone is None else backbone.strip().lower()
        if name not in BACKBONES:
            raise InputError(f"unknown backbone {backbone!r}: choose from {', '.join(BACKBONES)}")
        parts = anchors.split(",") if isinstance(anchors, str) else self.anchors if anchors is None else anchors
        sizes = sorted({int(part) if str(part).strip().isdecimal() else 0 for part in parts})
        if not sizes or not _SMALLEST_ANCHOR <= sizes[0] <= _LARGEST_FIRST_ANCHOR:
            raise InputError(
                f"anchors must be whole numbers of pixels, as in 64,128,256, and the smallest from "
                f"{_SMALLEST_ANCHOR} to {_LARGEST_FIRST_ANCHOR}, not {anchors!r}"
            )
        return Design(name, tuple(sizes))


def stored_design(settings: Settings) -> Design:
    return Design().changed(settings["backbone"], settings["anchors"])
