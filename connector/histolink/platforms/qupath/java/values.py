"""Decodes single objects of a scanned stream into plain Python values."""

import struct
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from histolink.arrays import Array
from histolink.platforms.qupath.java import scan
from histolink.platforms.qupath.java.scan import AFTER, END, LINK, START, Stream

PRIMITIVES = {"B": "b", "Z": "?", "C": "H", "S": "h", "I": "i", "F": "f", "J": "q", "D": "d"}
"""Java's type codes as `struct`'s."""


def decode_text(data: bytes) -> str:
    """From Java's modified UTF-8, in which NUL takes two bytes and an emoji is two surrogates."""
    if data.isascii():
        return data.decode()
    halves = data.replace(b"\xc0\x80", b"\0").decode("utf-8", "surrogatepass")
    return halves.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


class Item(NamedTuple):
    """A value with the bytes that it takes up. Block data is `bytes`."""

    value: Any
    start: int
    end: int


class _Layout(NamedTuple):
    name: str
    primitives: struct.Struct
    fields: list[str]


class Reader:
    def __init__(self, stream: Stream) -> None:
        self.stream = stream
        self.bytes = stream.data.data
        self._layouts: dict[int, _Layout] = {}

    def _text_at(self, position: int) -> tuple[str, int]:
        end = position + 2 + int.from_bytes(self.bytes[position : position + 2])
        return decode_text(bytes(self.bytes[position + 2 : end])), end

    def layout(self, kind: int) -> _Layout:
        if kind not in self._layouts:
            token = int(self.stream.classes[kind, scan.TOKEN])
            start = int(self.stream.tokens[token, START])
            name, codes, fields = "", ">", []
            if self.bytes[start] == scan.CLASS_DESCRIPTOR:
                name, position = self._text_at(start + 1)
                cursor = Cursor(self, position + 11, token + 1)
                for _ in range(int.from_bytes(self.bytes[position + 9 : position + 11])):
                    code = chr(self.bytes[cursor.position])
                    field, cursor.position = self._text_at(cursor.position + 1)
                    fields.append(field)
                    if code in PRIMITIVES:
                        codes += PRIMITIVES[code]
                    else:
                        cursor.read()
            self._layouts[kind] = _Layout(name, struct.Struct(codes), fields)
        return self._layouts[kind]

    @cached_property
    def class_names(self) -> list[str]:
        return [self.layout(kind).name for kind in range(len(self.stream.classes))]

    def value(self, token: int) -> Any:
        """None for -1; else a string, a NumPy array of primitives, or an `Instance`, which is decoded lazily."""
        if token < 0:
            return None
        start, end, _, kind = self.stream.tokens[token].tolist()
        tag = self.bytes[start]
        if tag in (scan.STRING, scan.LONG_STRING):
            return decode_text(bytes(self.bytes[start + (3 if tag == scan.STRING else 9) : end]))
        if tag == scan.ARRAY and self.stream.classes[kind, scan.ITEM_BYTES]:
            first = int(self.stream.tokens[token + 1, END]) + 4
            return np.frombuffer(self.bytes[first:end], ">" + PRIMITIVES[self.layout(kind).name[1]])
        return Instance(self, token) if tag in (scan.OBJECT, scan.ARRAY, scan.ENUM) else None

    def top_level(self) -> list[Item]:
        return list(Cursor(self, len(scan.MAGIC), 0).read_all(len(self.bytes)))


@dataclass
class Cursor:
    reader: Reader
    position: int
    token: int
    """The first token at or after `position`."""

    def read(self) -> Item:
        data, start = self.reader.bytes, self.position
        tag = data[start]
        if tag == scan.NULL:
            self.position += 1
            return Item(None, start, self.position)
        if tag in (scan.BLOCK, scan.LONG_BLOCK):
            first = start + (2 if tag == scan.BLOCK else 5)
            self.position = first + int.from_bytes(data[start + 1 : first])
            return Item(bytes(data[first : self.position]), start, self.position)
        row: Array = self.reader.stream.tokens[self.token]
        target = int(row[LINK]) if tag == scan.REFERENCE else self.token
        self.position, self.token = int(row[END]), int(row[AFTER])
        return Item(self.reader.value(target), start, self.position)

    def read_all(self, stop: int) -> Iterator[Item]:
        """Items up to `stop` or the end of the block."""
        while self.position < stop and self.reader.bytes[self.position] != scan.END_BLOCK:
            yield self.read()


@dataclass(frozen=True)
class Instance:
    """An object, an enum constant or an array of objects."""

    reader: Reader
    token: int

    @property
    def class_name(self) -> str:
        return self.reader.layout(int(self.reader.stream.tokens[self.token, LINK])).name

    @cached_property
    def _contents(self) -> tuple[dict[str, Any], list[Item]]:
        reader, classes = self.reader, self.reader.stream.classes
        (start, end, _, kind), (_, body, first, _) = reader.stream.tokens[self.token : self.token + 2].tolist()
        tag = reader.bytes[start]
        cursor = Cursor(reader, body + 4 * (tag == scan.ARRAY), first)
        if tag != scan.OBJECT or classes[kind, scan.FLAGS] & scan.EXTERNALIZABLE:
            return {}, list(cursor.read_all(end))
        ancestry = [kind]
        while (parent := int(classes[ancestry[0], scan.PARENT])) >= 0:
            ancestry.insert(0, parent)
        fields: dict[str, Any] = {}
        items: list[Item] = []
        for kind in ancestry:
            layout = reader.layout(kind)
            values = list(layout.primitives.unpack_from(reader.bytes, cursor.position))
            cursor.position += layout.primitives.size
            values += [cursor.read().value for _ in layout.fields[len(values) :]]
            fields.update(zip(layout.fields, values, strict=True))
            if classes[kind, scan.FLAGS] & scan.WRITES_MORE:
                items += cursor.read_all(end)
                cursor.position += 1
        return fields, items

    def __getitem__(self, field: str) -> Any:
        return self._contents[0][field]

    @property
    def fields(self) -> dict[str, Any]:
        return self._contents[0]

    @property
    def items(self) -> list[Item]:
        """What it wrote besides its fields, an array's elements, or an enum's name."""
        return self._contents[1]

    @property
    def elements(self) -> list[Any]:
        """The objects among `items`: the contents of an array or a collection."""
        return [item.value for item in self.items if not isinstance(item.value, bytes)]
