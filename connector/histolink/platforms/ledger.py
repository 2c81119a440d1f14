"""The record, kept on the platform itself, of what we pushed to one image.

It is what tells a nucleus that a person deleted from one that was never there. Positions are level-0 pixels.
"""

import base64
import io
import json
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

import numpy as np
import shapely

from histolink.arrays import Array
from histolink.cells import Cells
from histolink.errors import SlideError
from histolink.kinds import KINDS, Kind
from histolink.profile import Profile
from histolink.settings import stored_profile

FORMAT_VERSION = 1

PUSHED, OUTDATED, DELETED, PENDING = range(4)
"""An outdated nucleus came from other settings, and is still there only because a person changed or reviewed it.

A pending one was about to be sent, and may never have arrived.
"""

ENTRY = np.dtype(
    [
        ("key", "<u8"),
        ("centre", "<f4", 2),
        ("radius", "<f2"),
        ("class", "u1"),
        ("grade", "u1"),
        ("state", "u1"),
        ("parent", "<i4"),
        ("dab", "<f4"),
        ("dab_corrected", "<f4"),
        ("colour", "u1"),
    ]
)
"""`key` is the nucleus's id and the hash of its outline and class. `parent` indexes the regions, or is -1.

`class` is what it was pushed as, and `grade` what the latest model finds at its place.
"""

KEPT_MEASUREMENTS = ("dab", "dab_corrected", "colour")
"""What a rescore needs, and a platform does not hold for us or holds as it was under an earlier profile."""


def pack(arrays: dict[str, Any]) -> bytes:
    buffer = io.BytesIO()
    np.savez(buffer, **arrays)
    return buffer.getvalue()


def unpack(content: bytes) -> dict[str, Array]:
    with np.load(io.BytesIO(content), allow_pickle=False) as archive:
        return dict(archive)


class SignedOff(NamedTuple):
    """The part of a region that its review covers, and the fingerprint of the nuclei there."""

    shape: shapely.Geometry
    fingerprint: str
    mark: str = ""
    """What tells this mark from a later one; empty for that of a whole image."""


@dataclass(frozen=True)
class Ledger:
    marker: str
    fingerprint: str
    """Of the slide, model and settings that the `PUSHED` entries came from."""
    regions: dict[str, shapely.Geometry]
    """By id: the regions whose nuclei are all accounted for, as they were then."""
    entries: Array
    reserve: Cells
    """Found but not shown: excluded objects, and nuclei that a person drew over."""
    added: Array
    """Outline hashes of objects taken to be a person's."""
    foreign: Array
    """Outline hashes of objects that look hand-made, but came in bulk or before we did."""
    profile: Profile | None = None
    """The last sync's, which the next one carries on with unless it is given another."""
    signed_off: dict[str, SignedOff] = field(default_factory=dict)
    """By id: reviewed regions whose shape or fingerprint was not the one above when they were signed off."""
    model: str = ""
    """What the last sync's model was called."""

    @property
    def kind(self) -> Kind:
        """That of the nuclei pushed. A sync that withheld its own leaves its marker here, but not its columns."""
        return self.reserve.kind if len(self.entries) else KINDS[self.marker]

    def to_text(self) -> str:
        def encoded(arrays: dict[str, Array]) -> str:
            return base64.b64encode(pack(arrays)).decode()

        header = {
            "format_version": FORMAT_VERSION,
            "marker": self.marker,
            "fingerprint": self.fingerprint,
            "model": self.model,
            "profile": self.profile and asdict(self.profile),
            "regions": {name: shape.wkb_hex for name, shape in self.regions.items()},
        }
        if self.signed_off:
            header["signed_off"] = {name: (shape.wkb_hex, *rest) for name, (shape, *rest) in self.signed_off.items()}
        nuclei = encoded({"entries": self.entries, "added": self.added, "foreign": self.foreign})
        return "\n".join([json.dumps(header), nuclei, encoded(dict(sorted(self.reserve.to_arrays().items())))])

    @classmethod
    def from_text(cls, text: str) -> Ledger:
        try:
            lines = text.split("\n")
            header = json.loads(lines[0])
            if header["format_version"] > FORMAT_VERSION:
                raise SlideError("a newer histolink has synced it: upgrade")
            nuclei, reserve = (unpack(base64.b64decode(line)) for line in lines[1:])
            regions = {name: shapely.from_wkb(shape) for name, shape in header["regions"].items()}
            entries = nuclei["entries"].astype(ENTRY, casting="no")
            return cls(
                header["marker"],
                header["fingerprint"],
                regions,
                entries,
                Cells.from_arrays(reserve),
                nuclei["added"],
                nuclei["foreign"],
                header["profile"] and stored_profile(header["profile"]),
                {
                    name: SignedOff(shapely.from_wkb(shape), *rest)
                    for name, (shape, *rest) in header.get("signed_off", {}).items()
                },
                header.get("model", ""),
            )
        except SlideError:
            raise
        except Exception as error:  # Archives, JSON and WKB each fail in their own ways.
            raise SlideError(f"histolink's record in it is damaged ({error}): restore it from a backup") from error
