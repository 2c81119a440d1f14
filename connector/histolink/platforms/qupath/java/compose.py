"""Writes new items for a stream. Each class is described once, and referred to from then on."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from histolink.arrays import Array
from histolink.platforms.qupath.java import scan
from histolink.platforms.qupath.java.values import PRIMITIVES


@dataclass(frozen=True)
class JavaClass:
    name: str
    version: int = 1
    flags: int = scan.SERIALIZABLE
    fields: tuple[tuple[str, str], ...] = ()
    """Names and type signatures, primitives first."""
    parent: JavaClass | None = None


class New(NamedTuple):
    """An object: its fields, ancestors' first, or for an externalizable class nothing; then what else it writes."""

    java_class: JavaClass
    fields: Sequence[Any] = ()
    items: Sequence[Any] = ()


class Shared(NamedTuple):
    """A reference to something already written."""

    handle: int


def encode_text(text: str) -> bytes:
    """To Java's modified UTF-8."""
    if not text.isascii():
        text = "".join(map(chr, np.frombuffer(text.encode("utf-16-le", "surrogatepass"), "<u2").tolist()))
    return text.encode("utf-8", "surrogatepass").replace(b"\0", b"\xc0\x80")


def short_text(text: str) -> bytes:
    data = encode_text(text)
    return len(data).to_bytes(2) + data


OBJECTS = JavaClass("[Ljava.lang.Object;", -8012369246846506644)
FLOATS = JavaClass("[F", 836686056779680834)
BYTES = JavaClass("[B", -5984413125824719648)
ENUM = JavaClass("java.lang.Enum", 0, 0x12)
INTEGER = JavaClass(
    "java.lang.Integer",
    1360826667806852920,
    fields=(("value", "I"),),
    parent=JavaClass("java.lang.Number", -8742448824652078965),
)
BOOLEAN = JavaClass("java.lang.Boolean", -3665804199014368530, fields=(("value", "Z"),))
_ARRAY_LIST = JavaClass("java.util.ArrayList", 8683452581122892189, 3, (("size", "I"),))
_HASH_MAP = JavaClass("java.util.HashMap", 362498820763181265, 3, (("loadFactor", "F"), ("threshold", "I")))


def array_list(elements: Sequence[Any]) -> New:
    return New(_ARRAY_LIST, [len(elements)], [struct.pack(">i", len(elements)), *elements])


def hash_map(pairs: dict[str, Any]) -> New:
    return New(
        _HASH_MAP, [0.75, 12], [struct.pack(">2i", 16, len(pairs)), *(part for pair in pairs.items() for part in pair)]
    )


class Composer:
    """Takes None, `str`, `bytes` (block data), `list` (an array of objects), float32 or uint8 arrays and the above."""

    def __init__(self) -> None:
        self._pieces: list[bytes | Array] = [scan.MAGIC]
        self._size = len(scan.MAGIC)
        self._handles = scan.FIRST_HANDLE
        self._classes: dict[JavaClass, Shared] = {}

    def _claim(self) -> Shared:
        self._handles += 1
        return Shared(self._handles - 1)

    def _class(self, java_class: JavaClass | None) -> bytes:
        if java_class is None or java_class in self._classes:
            return self.encode(java_class and self._classes[java_class])
        self._classes[java_class] = self._claim()
        head = struct.pack(">qBH", java_class.version, java_class.flags, len(java_class.fields))
        parts = [bytes([scan.CLASS_DESCRIPTOR]), short_text(java_class.name), head]
        for name, signature in java_class.fields:
            parts += [
                signature[0].encode(),
                short_text(name),
                b"" if signature in PRIMITIVES else self.encode(signature),
            ]
        return b"".join([*parts, bytes([scan.END_BLOCK]), self._class(java_class.parent)])

    def _start(self, tag: int, java_class: JavaClass) -> bytes:
        head = bytes([tag]) + self._class(java_class)
        self._last = self._claim()
        return head

    def _object(self, new: New) -> bytes:
        is_enum = new.java_class.parent == ENUM
        parts = [self._start(scan.ENUM if is_enum else scan.OBJECT, new.java_class)]
        own = self._last
        ancestry = [new.java_class]
        while ancestry[0].parent:
            ancestry.insert(0, ancestry[0].parent)
        signatures = [signature for java_class in ancestry for _, signature in java_class.fields]
        for signature, value in zip(signatures, new.fields, strict=True):
            parts.append(
                struct.pack(">" + PRIMITIVES[signature], value) if signature in PRIMITIVES else self.encode(value)
            )
        parts += map(self.encode, new.items)
        if new.java_class.flags & (scan.WRITES_MORE | scan.EXTERNALIZABLE):
            parts.append(bytes([scan.END_BLOCK]))
        self._last = own
        return b"".join(parts)

    def encode(self, value: Any) -> bytes:
        """The bytes of one item. Whatever is encoded must also be written, in the same order."""
        if value is None:
            return bytes([scan.NULL])
        if isinstance(value, Shared):
            return struct.pack(">Bi", scan.REFERENCE, value.handle)
        if isinstance(value, New):
            return self._object(value)
        if isinstance(value, JavaClass):
            return self._class(value)
        if isinstance(value, bytes):
            return bytes([scan.BLOCK, len(value)]) + value
        if isinstance(value, str):
            self._last, data = self._claim(), encode_text(value)
            tag, width = (scan.STRING, 2) if len(data) < 1 << 16 else (scan.LONG_STRING, 8)
            return bytes([tag]) + len(data).to_bytes(width) + data
        if isinstance(value, list):
            head, own = self._start(scan.ARRAY, OBJECTS), self._last
            body = b"".join(map(self.encode, value))
            self._last = own
        else:
            head = self._start(scan.ARRAY, BYTES if value.dtype == np.uint8 else FLOATS)
            body = value.astype(value.dtype.newbyteorder(">")).tobytes()
        return head + len(value).to_bytes(4) + body

    def write(self, *values: Any) -> tuple[int, int]:
        """Returns where their bytes lie."""
        return self.write_raw(b"".join(map(self.encode, values)))

    def write_raw(self, data: bytes | Array) -> tuple[int, int]:
        self._pieces.append(data)
        self._size += len(data)
        return self._size - len(data), self._size

    def share(self, value: Any) -> Shared:
        self.write(value)
        return self._last

    def finish(self) -> scan.Stream:
        """All that was written."""
        self._pieces = [np.concatenate([np.frombuffer(piece, np.uint8) for piece in self._pieces])]
        return scan.scan(self._pieces[0])
