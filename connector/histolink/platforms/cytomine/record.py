"""Our ledger for an image, kept as a file attached to it, with what else a push must remember."""

import base64
import gzip
import json
import secrets
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from histolink import limits
from histolink.arrays import Array
from histolink.cells import READINGS
from histolink.errors import SlideError
from histolink.platforms.cytomine.metadata import (
    PREFIX,
    RESULT_FILES,
    Owner,
    attach,
    attachments,
    keep_only,
    properties,
)
from histolink.platforms.cytomine.server import Item, Server
from histolink.platforms.ledger import FORMAT_VERSION, Ledger, pack, unpack

_FAMILY = "histolink-ledger-"

_BUSY = "another histolink run is syncing it: run again when that has finished"
_GONE = (
    f"its attached file {_FAMILY}*, which tells our nuclei from people's, was deleted: attach it again, or start "
    f"afresh by deleting our nuclei, the {PREFIX}* properties and the {RESULT_FILES}* files"
)

PUSH = np.dtype(
    [
        ("key", "<u8"),
        ("id", "<i8"),
        ("user", "<i8"),
        ("term", "<i8"),
        ("class", "u1"),
        ("has_notes", "?"),
        ("readings", "<f4", len(READINGS)),
    ]
)
"""A nucleus's annotation (0 until it is seen to have arrived), who sent it with what term, and its measurements."""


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
    def from_bytes(cls, content: bytes) -> PushRecord:
        header, pushes, ledger = content.decode().split("\n", 2)
        return cls(
            Ledger.from_text(ledger),
            unpack(base64.b64decode(pushes))["pushes"].astype(PUSH, casting="no"),
            json.loads(header)["written"],
        )


class VersionedFile:
    """A new version is attached before the old one is removed, so there is always a whole one."""

    def __init__(self, server: Server, owner: Owner, family: str) -> None:
        self._server, self._owner, self._family = server, owner, family
        self._listed = attachments(server, owner)
        self._name, number = self._latest(self._listed)
        self._has_leftovers = sum(item["filename"].startswith(family) for item in self._listed) > 1
        self._packed = server.http.request("GET", f"attachedfile/{number}/download", follow=True) if self._name else b""
        self.content = b""

    def _version(self, name: str) -> int:
        return int(name.removeprefix(self._family)[:6] or 0)

    def _latest(self, listed: Sequence[Item]) -> tuple[str, int]:
        """Its name and id. Of two runs that attached the same version, the first wins."""
        own = [(item["filename"], item["id"]) for item in listed if item["filename"].startswith(self._family)]
        return max(own, key=lambda file: (self._version(file[0]), -file[1]), default=("", 0))

    def parse[Parsed](self, parser: Callable[[bytes], Parsed]) -> Parsed | None:
        """None if there is no such file."""
        if not self._name:
            return None
        try:
            self.content = zlib.decompressobj(31).decompress(self._packed, limits.REPLY_MB * limits.MB + 1)
            limits.check_bytes(len(self.content), limits.REPLY_MB, f"its attached file {self._family}*")
            return parser(self.content)
        except SlideError:
            raise
        except Exception as error:  # Archives and JSON each fail in their own ways.
            raise SlideError(f"its attached file {self._name} is damaged ({error})") from error

    def write(self, content: bytes) -> None:
        """Nothing is written if it is unchanged, unless an interrupted run left older versions to remove."""
        name = self._name
        if content == self.content and not self._has_leftovers:
            return
        if self._latest(attachments(self._server, self._owner))[0] != name:
            raise SlideError(_BUSY)
        if content != self.content:
            name = f"{self._family}{self._version(name) + 1:06}-{secrets.token_hex(4)}.gz"
        listed = attach(self._server, self._owner, {name: gzip.compress(content, 1, mtime=0)})
        if self._latest(listed)[0] != name:
            keep_only(self._server, listed, (), name)
            raise SlideError(_BUSY)
        keep_only(self._server, listed, [name], self._family)
        self._name, self.content, self._has_leftovers = name, content, False


class RecordFile(VersionedFile):
    def __init__(self, server: Server, owner: Owner) -> None:
        super().__init__(server, owner, _FAMILY)
        if not self._name and (
            any(item["filename"].startswith(RESULT_FILES) for item in self._listed)
            or any(item["key"].startswith(PREFIX) for item in properties(server, owner))
        ):
            raise SlideError(_GONE)
        self.record = self.parse(PushRecord.from_bytes) or PushRecord()

    def save(self, record: PushRecord) -> None:
        self.write(record.to_bytes())
        self.record = record
