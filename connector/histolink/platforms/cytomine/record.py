"""Our ledger for an image, kept as a file attached to it, with what else a push must remember."""

import base64
import gzip
import hashlib
import json
import zlib
from dataclasses import dataclass, field

import numpy as np

from histolink.arrays import Array
from histolink.cells import READINGS
from histolink.errors import SlideError
from histolink.platforms.cytomine.metadata import Owner, attach, attachments
from histolink.platforms.cytomine.server import Server
from histolink.platforms.ledger import FORMAT_VERSION, Ledger, pack, unpack

_FAMILY = "histolink-ledger-"
_LARGEST = 1 << 30

PUSH = np.dtype([("key", "<u8"), ("id", "<i8"), ("user", "<i8"), ("readings", "<f4", len(READINGS))])
"""A nucleus's annotation (0 until it is seen to have arrived), who sent it, and its measurements."""


@dataclass(frozen=True)
class PushRecord:
    ledger: Ledger | None = None
    pushes: Array = field(default_factory=lambda: np.empty(0, PUSH))
    written: dict[str, dict[str, list[str]]] = field(default_factory=dict)
    """By owner's id and key: the latest values that we gave our properties."""

    def to_bytes(self) -> bytes:
        assert self.ledger is not None
        header = json.dumps({"format_version": FORMAT_VERSION, "written": self.written}, sort_keys=True)
        pushes = base64.b64encode(
            pack({"pushes": self.pushes[np.lexsort([self.pushes["id"], self.pushes["key"]])]})
        ).decode()
        return "\n".join([header, pushes, self.ledger.to_text()]).encode()

    @classmethod
    def from_bytes(cls, content: bytes) -> "PushRecord":
        header, pushes, ledger = content.decode().split("\n", 2)
        return cls(
            Ledger.from_text(ledger),
            unpack(base64.b64decode(pushes))["pushes"].astype(PUSH, casting="no"),
            json.loads(header)["written"],
        )


class RecordFile:
    """A new version is attached before the old one is removed, so there is always a whole one."""

    def __init__(self, server: Server, owner: Owner) -> None:
        self._server, self._owner = server, owner
        versions = self._versions()
        self._name, number = max(versions, default=("", 0))
        self._has_leftovers = len(versions) > 1
        self.content = b""
        self.record = PushRecord()
        if self._name:
            packed = server.http.request("GET", f"attachedfile/{number}/download", follow=True)
            try:
                self.content = zlib.decompressobj(31).decompress(packed, _LARGEST)
                self.record = PushRecord.from_bytes(self.content)
            except SlideError:
                raise
            except Exception as error:  # Archives and JSON each fail in their own ways.
                raise SlideError(f"its attached file {self._name} is damaged ({error})") from error

    def _versions(self) -> list[tuple[str, int]]:
        """The names and ids of those attached, oldest first."""
        listed = attachments(self._server, self._owner)
        return sorted((item["filename"], item["id"]) for item in listed if item["filename"].startswith(_FAMILY))

    def save(self, record: PushRecord) -> None:
        """Nothing is written if it is unchanged, unless an interrupted run left older versions to remove."""
        content, name = record.to_bytes(), self._name
        if content == self.content and not self._has_leftovers:
            return
        if max(self._versions(), default=("", 0))[0] != name:
            raise SlideError("another histolink run is syncing it: run again when that has finished")
        if content != self.content:
            version = int(name.removeprefix(_FAMILY)[:6] or 0) + 1
            name = f"{_FAMILY}{version:06}-{hashlib.sha256(content).hexdigest()[:8]}.gz"
        attach(self._server, self._owner, {name: gzip.compress(content, 1, mtime=0)}, _FAMILY)
        self._name, self.content, self.record, self._has_leftovers = name, content, record, False
