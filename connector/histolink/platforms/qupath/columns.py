"""Reads what a sync needs of every object at once. Usual layouts are read in bulk, and others one by one."""

from collections.abc import Callable

import numpy as np

from histolink.arrays import Array
from histolink.platforms.outline_keys import Outlines
from histolink.platforms.qupath import bodies, java_objects
from histolink.platforms.qupath.java import scan
from histolink.platforms.qupath.java.compose import FLOATS, OBJECTS
from histolink.platforms.qupath.java.values import Reader
from histolink.platforms.qupath.objects import JAVA_CLASSES, OBJECT_ID, READINGS, Hierarchy, PathObject, keys_in
from histolink.platforms.qupath.parts import (
    read_class_name,
    read_collection,
    read_measurements,
    read_metadata,
    read_number,
    read_text,
)


class _Bulk:
    def __init__(self, reader: Reader) -> None:
        self.reader, self.data, self.tokens = reader, reader.stream.data, reader.stream.tokens

    def classes_of(self, tokens: Array, name: str, tag: int = scan.OBJECT) -> Array:
        """Each token's class where it is an instance of the named one, and otherwise -1."""
        kinds = np.where(
            (tokens >= 0) & (self.data[self.tokens[tokens, scan.START]] == tag), self.tokens[tokens, scan.LINK], -1
        )
        return np.where(np.array([own == name for own in self.reader.class_names] + [False])[kinds], kinds, -1)

    def values(self, owners: Array, skip: int, count: int) -> Array:
        out = np.empty((len(owners), count), np.int32)
        bodies.leading_values(self.data, self.tokens, np.ascontiguousarray(owners, np.int32), skip, out)
        return out

    def bytes_at(self, starts: Array, length: int) -> Array:
        return np.asarray(np.lib.stride_tricks.sliding_window_view(self.data, length)[starts])

    def bodies_at(self, tokens: Array) -> Array:
        return np.asarray(self.tokens[tokens + 1, scan.END])

    def lengths(self, tokens: Array, name: str) -> Array:
        """Of arrays of the named class; -1 for anything else."""
        is_array = self.classes_of(tokens, name, scan.ARRAY) >= 0
        lengths = np.full(len(tokens), -1)
        lengths[is_array] = self.bytes_at(self.bodies_at(tokens[is_array]), 4).view(">i4")[:, 0]
        return lengths

    def floats(self, tokens: Array, lengths: Array) -> Array:
        """The first `lengths` values of float arrays, end to end."""
        offsets = np.append(0, np.cumsum(lengths))
        out = np.empty(offsets[-1], np.uint32)
        bodies.gather_floats(self.data, self.bodies_at(np.where(lengths > 0, tokens, 0)) + 4, offsets, out)
        return out.view(np.float32)


def _keys(bulk: _Bulk, maps: Array) -> tuple[Array, Array]:
    """Each object's key, and whether it has metadata besides an id."""
    ids, has_more = np.zeros((len(maps), 36), np.uint8), np.zeros(len(maps), bool)
    rows = np.flatnonzero(maps >= 0)
    arrays = bulk.values(maps[rows], 0, 3)[:, 2]
    is_single = bulk.lengths(arrays, OBJECTS.name) == 1
    texts = bulk.values(arrays[is_single], 4, 1)[:, 0]
    starts, ends = bulk.tokens[texts, scan.START], bulk.tokens[texts, scan.END]
    is_id = (texts >= 0) & (bulk.data[starts] == scan.STRING) & (ends - starts == 39)
    ids[rows[is_single][is_id]] = bulk.bytes_at(starts[is_id] + 3, 36)
    for row in np.concatenate([rows[~is_single], rows[is_single][~is_id]]):
        metadata = read_metadata(bulk.reader.value(int(maps[row])))
        ids[row] = list((metadata.pop(OBJECT_ID, None) or "").encode("ascii", "replace")[:36].ljust(36))
        has_more[row] = bool(metadata)
    return keys_in(ids), has_more


def _outlines(bulk: _Bulk, rois: Array) -> Outlines:
    kinds = bulk.classes_of(rois, java_objects.POLYGON.name)
    arrays = np.full((len(rois), 2), -1, np.int32)
    for kind in np.unique(kinds[kinds >= 0]).tolist():
        layout = bulk.reader.layout(kind)
        if (
            layout.primitives.format == ">iii"
            and layout.fields[:3] == ["c", "t", "z"]
            and layout.fields[-2:] == ["x", "y"]
        ):
            rows = np.flatnonzero(kinds == kind)
            rows = rows[~bulk.bytes_at(bulk.bodies_at(rois[rows]) + 4, 8).any(axis=1)]
            arrays[rows] = bulk.values(rois[rows], 12, len(layout.fields) - 3)[:, -2:]
    xs, ys = arrays.T
    lengths = np.minimum(bulk.lengths(xs, FLOATS.name), bulk.lengths(ys, FLOATS.name)).clip(0)
    return Outlines(bulk.floats(xs, lengths), bulk.floats(ys, lengths), np.append(0, np.cumsum(lengths)))


def _readings(bulk: _Bulk, lists: Array) -> tuple[Array, Array]:
    """Our measurements, and which objects have others."""
    ours = list(READINGS.values())
    readings, has_others = np.full((len(lists), len(ours)), np.nan, np.float32), np.zeros(len(lists), bool)
    rows = np.flatnonzero(bulk.classes_of(lists, java_objects.FLOAT_LIST.name) >= 0)
    _, names, arrays = bulk.values(lists[rows], 1, 3).T
    lengths = bulk.lengths(arrays, FLOATS.name)
    remaining = lists >= 0
    order = np.argsort(names, kind="stable")
    for group in np.split(order, np.flatnonzero(np.diff(names[order])) + 1) if len(rows) else []:
        own = [read_text(name) for name in read_collection(bulk.reader.value(int(names[group[0]])))]
        group = group[lengths[group] >= len(own)]
        remaining[rows[group]], has_others[rows[group]] = False, not set(own) <= set(ours)
        if shared := [name for name in own if name in ours]:
            values = bulk.floats(arrays[group], np.full(len(group), len(own))).reshape(len(group), len(own))
            readings[rows[group, None], [ours.index(name) for name in shared]] = values[
                :, [own.index(name) for name in shared]
            ]
    for row in np.flatnonzero(remaining):
        measured = read_measurements(bulk.reader.value(int(lists[row])))
        readings[row], has_others[row] = [measured.get(name, np.nan) for name in ours], not measured.keys() <= set(ours)
    return readings, has_others


def read_columns(reader: Reader, table: Array, describe: Callable[[int], PathObject]) -> Hierarchy:
    """`table` is that of the bodies, less the root's row."""
    bulk = _Bulk(reader)
    kinds = np.array([JAVA_CLASSES.index(name) if name in JAVA_CLASSES else -1 for name in reader.class_names], np.int8)
    class_tokens, classes = np.unique(table[:, bodies.CLASS], return_inverse=True)
    lock_tokens, locks = np.unique(table[:, bodies.LOCKED], return_inverse=True)
    is_locked = np.array([bool(read_number(reader.value(token))) for token in lock_tokens.tolist()], bool)[locks]
    keys, has_metadata = _keys(bulk, table[:, bodies.METADATA])
    readings, has_others = _readings(bulk, table[:, bodies.MEASUREMENTS])
    return Hierarchy(
        kinds=kinds[bulk.tokens[table[:, bodies.TOKEN], scan.LINK]],
        parents=table[:, bodies.PARENT] - 1,
        keys=keys,
        classes=classes,
        class_names=[read_class_name(reader.value(token)) for token in class_tokens.tolist()],
        is_marked=is_locked
        | has_metadata
        | (table[:, bodies.CHILDREN] > 0)
        | (table[:, [bodies.NAME, bodies.COLOUR]] >= 0).any(axis=1),
        outlines=_outlines(
            bulk, np.where(table[:, bodies.NUCLEUS] >= 0, table[:, bodies.NUCLEUS], table[:, bodies.ROI])
        ),
        readings=readings,
        has_other_measurements=has_others,
        describe=describe,
    )
