"""Checks a whole stream against the grammar, and indexes it as a table of tokens.

A token is anything that has a handle, or a back-reference to one. Tokens are in stream order, so those
inside an object follow it directly.
"""

from dataclasses import dataclass

import numpy as np

from histolink.arrays import Array, kernel

MAGIC = b"\xac\xed\x00\x05"
NULL, REFERENCE, CLASS_DESCRIPTOR, OBJECT, STRING, ARRAY, CLASS, BLOCK, END_BLOCK = range(0x70, 0x79)
LONG_BLOCK, LONG_STRING, PROXY_DESCRIPTOR, ENUM = 0x7A, 0x7C, 0x7D, 0x7E
FIRST_HANDLE = 0x7E0000
WRITES_MORE, SERIALIZABLE, EXTERNALIZABLE, BLOCK_DATA = 1, 2, 4, 8

START, END, AFTER, LINK = range(4)
"""Token columns: its bytes, the first token past it, and a reference's target or anything else's class."""
TOKEN, FLAGS, PRIMITIVE_BYTES, OBJECT_FIELDS, PARENT, ANCESTRY, ITEM_BYTES = range(7)
"""Class columns."""

LARGEST_STREAM = 2**31 - 1
_MOST_CLASSES, _LONGEST_ANCESTRY, _STACK = 1 << 14, 32, 1 << 12

_DONE, _FULL, _TRUNCATED, _TOO_DEEP, _BAD_TAG, _BAD_REFERENCE, _BAD_CLASS = range(7)
_CAUSES = {
    _TRUNCATED: "it ends in the middle of an object",
    _TOO_DEEP: "its objects are nested too deeply",
    _BAD_TAG: "it holds a byte that starts no object",
    _BAD_REFERENCE: "it refers to an object that it does not hold",
    _BAD_CLASS: "it describes a class wrongly",
}
_VALUES, _EXTRAS, _SKIP, _FIELDS, _PARENT_NEXT, _PARENT_READ, _BODY, _CLOSE = range(8)

_SIZES = np.full(256, -1, np.int32)
_SIZES[list(b"BZCSIFJDL[")] = (1, 1, 2, 2, 4, 4, 8, 8, 0, 0)


class StreamError(ValueError):
    """The bytes are not a whole, valid stream."""


@kernel
def number_at(data: Array, position: int, size: int) -> int:
    """A big-endian unsigned number. Past the end it is too large for any length, so later checks fail."""
    if position + size > len(data):
        return 1 << 40
    value = 0
    for index in range(position, position + size):
        value = min(value << 8 | int(data[index]), 1 << 40)
    return int(value)


@kernel
def _class_of(data: Array, tokens: Array, count: int, token: int, position: int) -> int:
    """The finished class described or referred to at `position`, where `token` would start; else -1."""
    if token >= count or tokens[token, START] != position:
        return -1
    if data[position] == REFERENCE:
        token = tokens[token, LINK]
    tag = data[tokens[token, START]]
    return int(tokens[token, LINK]) if tag in (CLASS_DESCRIPTOR, PROXY_DESCRIPTOR) and tokens[token, END] else -1


@kernel
def _push(stack: Array, depth: int, task: int, first: int, second: int) -> int:
    stack[depth, 0], stack[depth, 1], stack[depth, 2] = task, first, second
    return depth + 1


@kernel
def _scan(data: Array, tokens: Array, classes: Array) -> tuple[int, int, int, int]:
    """The outcome, the position reached, and the numbers of tokens and classes.

    A stack of tasks stands in for recursion, so depth is bounded by its size.
    """
    stack = np.empty((_STACK + 3 * _LONGEST_ANCESTRY + 8, 3), np.int64)
    handles = np.empty(len(tokens), np.int32)
    position, size = 4, len(data)
    depth = count = class_count = handle_count = 0
    while position <= size and (depth or position < size):
        if depth > _STACK:
            return _TOO_DEEP, position, 0, 0
        task, first, second = _EXTRAS, 0, 0
        is_top = depth == 0
        if not is_top:
            depth -= 1
            task, first, second = stack[depth, 0], stack[depth, 1], stack[depth, 2]

        if task == _SKIP:
            position += first
        elif task == _CLOSE:
            tokens[first, END], tokens[first, AFTER] = position, count
        elif task == _FIELDS:
            if second:
                field_size = _SIZES[number_at(data, position, 1) & 255]
                # Java writes primitive fields first, and the readers of this table count on it.
                if position < size and (field_size < 0 or (field_size and classes[first, OBJECT_FIELDS])):
                    return _BAD_CLASS, position, 0, 0
                position += 3 + number_at(data, position + 1, 2)
                classes[first, PRIMITIVE_BYTES] += field_size
                depth = _push(stack, depth, _FIELDS, first, second - 1)
                if field_size == 0:
                    classes[first, OBJECT_FIELDS] += 1
                    depth = _push(stack, depth, _VALUES, 1, 0)
        elif task == _PARENT_NEXT:
            if number_at(data, position, 1) != NULL:
                depth = _push(stack, depth, _PARENT_READ, first, position << 31 | count)
            depth = _push(stack, depth, _VALUES, 1, 0)
        elif task == _PARENT_READ:
            parent = _class_of(data, tokens, count, second & LARGEST_STREAM, second >> 31)
            if parent < 0 or classes[parent, ANCESTRY] >= _LONGEST_ANCESTRY:
                return _BAD_CLASS, position, 0, 0
            classes[first, PARENT], classes[first, ANCESTRY] = parent, classes[parent, ANCESTRY] + 1
        elif task == _BODY:
            kind = _class_of(data, tokens, count, first + 1, tokens[first, START] + 1)
            if kind < 0:
                return _BAD_CLASS, position, 0, 0
            tokens[first, LINK], handles[handle_count] = kind, first
            handle_count += 1
            depth = _push(stack, depth, _CLOSE, first, 0)
            if second == ENUM:
                depth = _push(stack, depth, _VALUES, 1, 0)
            elif second == ARRAY:
                length, item_bytes = number_at(data, position, 4), classes[kind, ITEM_BYTES]
                if item_bytes < 0:
                    return _BAD_CLASS, position, 0, 0
                position += 4 + length * item_bytes
                if length and not item_bytes:
                    depth = _push(stack, depth, _VALUES, length, 0)
            elif second == OBJECT and classes[kind, FLAGS] & EXTERNALIZABLE:
                if not classes[kind, FLAGS] & BLOCK_DATA:
                    return _BAD_CLASS, position, 0, 0
                depth = _push(stack, depth, _EXTRAS, 0, 0)
            elif second == OBJECT:
                while kind >= 0:
                    if classes[kind, FLAGS] & WRITES_MORE:
                        depth = _push(stack, depth, _EXTRAS, 0, 0)
                    if classes[kind, OBJECT_FIELDS]:
                        depth = _push(stack, depth, _VALUES, classes[kind, OBJECT_FIELDS], 0)
                    if classes[kind, PRIMITIVE_BYTES]:
                        depth = _push(stack, depth, _SKIP, classes[kind, PRIMITIVE_BYTES], 0)
                    kind = classes[kind, PARENT]
        else:
            if position == size:
                return _TRUNCATED, position, 0, 0
            start, tag = position, data[position]
            position += 1
            if task == _EXTRAS and tag == END_BLOCK and not is_top:
                continue
            if not is_top and (task == _EXTRAS or first > 1):
                depth = _push(stack, depth, task, first - 1, 0)
            if tag == NULL:
                continue
            if task == _EXTRAS and tag in (BLOCK, LONG_BLOCK):
                width = 1 if tag == BLOCK else 4
                position += width + number_at(data, position, width)
                continue
            if count == len(tokens):
                return _FULL, position, 0, 0
            token = count
            count += 1
            tokens[token, START], tokens[token, END], tokens[token, AFTER], tokens[token, LINK] = start, 0, count, -1
            if tag == REFERENCE:
                handle = number_at(data, position, 4) - FIRST_HANDLE
                position += 4
                if not 0 <= handle < handle_count:
                    return _TRUNCATED if position > size else _BAD_REFERENCE, start, 0, 0
                tokens[token, END], tokens[token, LINK] = position, handles[handle]
            elif tag in (OBJECT, ARRAY, ENUM, CLASS):
                depth = _push(stack, _push(stack, depth, _BODY, token, int(tag)), _VALUES, 1, 0)
            elif tag in (STRING, LONG_STRING):
                width = 2 if tag == STRING else 8
                position += width + number_at(data, position, width)
                tokens[token, END], handles[handle_count] = min(position, size), token
                handle_count += 1
            elif tag in (CLASS_DESCRIPTOR, PROXY_DESCRIPTOR):
                if class_count == len(classes):
                    return _BAD_CLASS, start, 0, 0
                kind, tokens[token, LINK], handles[handle_count] = class_count, class_count, token
                class_count += 1
                handle_count += 1
                classes[kind, TOKEN], classes[kind, PARENT], classes[kind, ITEM_BYTES] = token, -1, -1
                depth = _push(stack, _push(stack, depth, _CLOSE, token, 0), _PARENT_NEXT, kind, 0)
                depth = _push(stack, depth, _EXTRAS, 0, 0)
                if tag == PROXY_DESCRIPTOR:
                    interfaces = number_at(data, position, 4)
                    position += 4
                    while interfaces and position <= size:
                        position += 2 + number_at(data, position, 2)
                        interfaces -= 1
                else:
                    if number_at(data, position + 2, 1) == ord("["):
                        classes[kind, ITEM_BYTES] = _SIZES[number_at(data, position + 3, 1) & 255]
                    position += 2 + number_at(data, position, 2) + 8
                    classes[kind, FLAGS] = number_at(data, position, 1) & 255
                    depth = _push(stack, depth, _FIELDS, kind, number_at(data, position + 1, 2))
                    position += 3
            else:
                return _BAD_TAG, start, 0, 0
    return _TRUNCATED if position > size else _DONE, min(position, size), count, class_count


@dataclass(frozen=True)
class Stream:
    data: Array
    tokens: Array
    classes: Array


def scan(content: bytes | Array) -> Stream:
    data = np.frombuffer(content, np.uint8)
    # Numba compiles read-only and writable arrays apart; one kind halves the first run's wait.
    data.flags.writeable = False
    if data[:4].tobytes() != MAGIC:
        raise StreamError("it does not start as a Java stream does" if len(data) else "it is empty")
    if len(data) > LARGEST_STREAM:
        raise StreamError("it is larger than 2 GB")
    room = len(data) // 16 + 1024
    while True:
        tokens, classes = np.empty((room, 4), np.int32), np.zeros((_MOST_CLASSES, 7), np.int32)
        outcome, position, count, class_count = _scan(data, tokens, classes)
        if outcome == _DONE:
            return Stream(data, tokens[:count], classes[:class_count])
        if outcome != _FULL:
            raise StreamError(f"{_CAUSES[outcome]} (byte {position:,})")
        room *= 3
