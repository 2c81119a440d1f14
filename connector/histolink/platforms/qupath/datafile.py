"""Reads a `data.qpdata`, and makes the bytes of the same file with changes."""

import hashlib
import re
import struct
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import shapely

from histolink.arrays import Array
from histolink.errors import HistolinkError, SlideError
from histolink.platforms.qupath import bodies, java_objects
from histolink.platforms.qupath.columns import read_columns
from histolink.platforms.qupath.java import scan
from histolink.platforms.qupath.java.compose import Composer, New, hash_map
from histolink.platforms.qupath.java.splice import splice
from histolink.platforms.qupath.java.values import Instance, Item, Reader
from histolink.platforms.qupath.objects import (
    CELL,
    CORE,
    JAVA_CLASSES,
    LEDGER,
    OBJECT_ID,
    Changes,
    ImageData,
    PathObject,
)
from histolink.platforms.qupath.parts import read_class_name, read_measurements, read_metadata, read_number, read_text
from histolink.platforms.qupath.rois import read_roi

_KNOWN_VERSIONS = (2, 3)


@contextmanager
def _decoding() -> Iterator[None]:
    """A stream can be valid and still hold anything in any place."""
    try:
        yield
    except HistolinkError:
        raise
    except scan.StreamError as error:
        raise SlideError(f"its data.qpdata is damaged or only half saved: {error}") from error
    except (
        LookupError,
        TypeError,
        ValueError,
        AttributeError,
        StopIteration,
        struct.error,
        shapely.errors.ShapelyError,
    ) as error:
        raise SlideError(f"its data.qpdata is not laid out as expected ({error}): try --via paquo") from error


class DataFile:
    """Making one checks the whole stream and the shape of its hierarchy."""

    def __init__(self, content: bytes) -> None:
        self.content = content
        if (version := re.search(rb"Data file version (\d+)", content[:64])) and int(version[1]) not in _KNOWN_VERSIONS:
            raise SlideError(f"its data file has version {int(version[1])}, which is new to histolink: use --via paquo")
        with _decoding():
            self._stream = scan.scan(content)
            self._reader = Reader(self._stream)
            self._items = self._reader.top_level()
            if not version or self._items[-1].value != "EOF":
                raise scan.StreamError("it does not end as QuPath's files do" if version else "it is not QuPath's")
            self._table = self._walk()
            self._properties = next((item.value for item in self._items if self._is_map(item.value)), None)

    @staticmethod
    def _is_map(value: Any) -> bool:
        return isinstance(value, Instance) and value.class_name in ("java.util.HashMap", "java.util.LinkedHashMap")

    def _top(self, class_name: str) -> Instance | None:
        values = (item.value for item in self._items)
        return next((value for value in values if isinstance(value, Instance) and value.class_name == class_name), None)

    def _walk(self) -> Array:
        """The table of bodies, in the order of the file. Row 0 is the root."""
        stream, names = self._stream, self._reader.class_names
        known = dict.fromkeys(JAVA_CLASSES, bodies.PLAIN_OBJECT)
        known |= {JAVA_CLASSES[CELL]: bodies.CELL_OBJECT, java_objects.METADATA.name: bodies.METADATA_MAP}
        roles = np.array([known.get(name, bodies.OTHER) for name in names], np.int8)
        roles[stream.classes[:, scan.FLAGS] & scan.EXTERNALIZABLE == 0] = bodies.OTHER
        hierarchy = self._top(java_objects.HIERARCHY.name)
        if hierarchy is None or hierarchy["rootObject"].class_name != java_objects.ROOT.name:
            raise ValueError("it has no hierarchy")
        # An object takes at least 24 bytes.
        table = np.full((min(len(stream.data) // 24, len(stream.tokens) // 4) + 2, 16), -1, np.int32)
        count = bodies.walk(stream.data, stream.tokens, roles, hierarchy["rootObject"].token, table)
        if count < 0:
            raise ValueError("an object has parts that are not known")
        order = np.argsort(table[:count, bodies.ITEM_START], kind="stable")
        table = table[order]
        table[1:, bodies.PARENT] = np.argsort(order)[table[1:, bodies.PARENT]]
        return table

    def __len__(self) -> int:
        return len(self._table) - 1

    def property_item(self, name: str) -> Item | None:
        pairs = self._properties.items[1:] if self._properties else []
        return next(
            (
                value
                for key, value in zip(pairs[::2], pairs[1::2], strict=True)
                if isinstance(key.value, str) and key.value == name
            ),
            None,
        )

    def describe(self, row: int) -> PathObject:
        body, value = self._table[row + 1].tolist(), self._reader.value
        with _decoding():
            kind = JAVA_CLASSES.index(value(body[bodies.TOKEN]).class_name)
            metadata, path_class = read_metadata(value(body[bodies.METADATA])), value(body[bodies.CLASS])
            name, nucleus, tail = value(body[bodies.NAME]), value(body[bodies.NUCLEUS]), body[bodies.TAIL_AT]
            return PathObject(
                kind=kind,
                id=metadata.pop(OBJECT_ID, None),
                name=None if name is None else read_text(name),
                colour=read_number(value(body[bodies.COLOUR])),
                class_name=read_class_name(path_class),
                class_colour=path_class and read_number(path_class["colorRGB"]),
                is_locked=bool(read_number(value(body[bodies.LOCKED]))),
                roi=read_roi(value(body[bodies.ROI])),
                nucleus=nucleus and read_roi(nucleus),
                measurements=read_measurements(value(body[bodies.MEASUREMENTS])),
                metadata=metadata,
                is_missing=kind == CORE and self.content[tail + 1] == 9 and self.content[tail + 10] != 0,
            )

    def image_data(self) -> ImageData:
        with _decoding():
            image_type, stains, ledger = (
                self._top(java_objects.IMAGE_TYPE.name),
                self._top(java_objects.STAINS.name),
                self.property_item(LEDGER),
            )
            return ImageData(
                read_columns(self._reader, self._table[1:], self.describe),
                read_text(image_type.elements[0]) if image_type else "UNSET",
                read_text(stains.elements[0]) if stains else None,
                read_text(ledger.value) if ledger else None,
                hashlib.sha256(self.content).hexdigest(),
            )

    def _property_edit(self, composer: Composer, name: str, text: str) -> tuple[int, ...]:
        if item := self.property_item(name):
            return item.start, item.end, *composer.write(text)
        if self._properties is None:
            end = self._items[-1].start
            return end, end, *composer.write(hash_map({name: text}))
        sizes = self._properties.items[0]
        buckets, size = struct.unpack(">2i", sizes.value)
        return sizes.start, sizes.end, *composer.write(struct.pack(">2i", buckets, size + 1), name, text)

    def annotated(self, annotations: Sequence[New], image_property: tuple[str, str]) -> Array:
        """With more annotations at the top level, and a property's name and text. All else is copied as it is."""
        (at, children), composer = self._table[0, [bodies.COUNT_AT, bodies.CHILDREN]].tolist(), Composer()
        with _decoding():
            # They go last, since an annotation from before QuPath 0.4 may be known only by its row.
            end = max(at + 6, int(self._table[1:, bodies.ITEM_END].max(initial=0)))
            count = composer.write(java_objects.child_count(children + len(annotations)))
            edits: list[tuple[int, ...]] = [(at, at + 6, *count), (end, end, *composer.write(*annotations))]
            edits.append(self._property_edit(composer, *image_property))
            return splice(self._stream, composer.finish(), np.array(edits, np.int64))

    def reclassified(self, classes: Mapping[int, tuple[str, int]], ledger: str | None) -> Array:
        """With a new class name and colour for some rows, and perhaps a new ledger. All else is copied as it is."""
        table, tokens, composer = self._table, self._stream.tokens, Composer()
        starts = np.ascontiguousarray(tokens[:, scan.START])

        def after(position: int) -> int:
            is_null = self.content[position] == scan.NULL
            return position + 1 if is_null else int(tokens[starts.searchsorted(starts.dtype.type(position)), scan.END])

        with _decoding():
            edits = [self._property_edit(composer, LEDGER, ledger)] if ledger else []
            spans = {own: composer.write(java_objects.path_class(*own)) for own in dict.fromkeys(classes.values())}
            # The class follows the children and the lock.
            children_end = table[:, bodies.COUNT_AT] + 6
            np.maximum.at(children_end, table[1:, bodies.PARENT], table[1:, bodies.ITEM_END])
            for row, own in classes.items():
                start = after(int(children_end[row + 1]))
                edits.append((start, after(start), *spans[own]))
            return splice(self._stream, composer.finish(), np.array(edits, np.int64))

    def changed(self, changes: Changes, colours: list[int]) -> Array:
        """Everything that the changes do not name is copied as it is."""
        table, composer, add = self._table, Composer(), changes.add
        with _decoding():
            edits = [self._property_edit(composer, LEDGER, changes.ledger)]
            for row, (measurements, metadata) in changes.annotate.items():
                span = table[row + 1, [bodies.METADATA_AT, bodies.COUNT_AT]].tolist()
                edits.append(
                    (
                        *span,
                        *composer.write(
                            java_objects.metadata_map(metadata), java_objects.measurement_list(measurements)
                        ),
                    )
                )
            removed = table[changes.remove + 1]
            gained = np.bincount(add.parents + 1, minlength=len(table))
            children = table[:, bodies.CHILDREN] + gained - np.bincount(removed[:, bodies.PARENT], minlength=len(table))
            for row in np.flatnonzero(children != table[:, bodies.CHILDREN]).tolist():
                at = table[row, bodies.COUNT_AT]
                edits.append((at, at + 6, *composer.write(java_objects.child_count(int(children[row])))))
            if len(add.keys):
                offsets = java_objects.write_detections(composer, add, colours)
                starts = np.flatnonzero(np.diff(add.parents, prepend=-2))
                for first, stop in zip(starts, [*starts[1:], len(add.keys)], strict=True):
                    at = table[add.parents[first] + 1, bodies.COUNT_AT] + 6
                    edits.append((at, at, offsets[first], offsets[stop]))
            removals = np.pad(removed[:, [bodies.ITEM_START, bodies.ITEM_END]], [(0, 0), (0, 2)])
            return splice(self._stream, composer.finish(), np.concatenate([np.array(edits, np.int64), removals]))
