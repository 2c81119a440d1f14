"""Copies a stream with parts replaced.

Back-references are numbered by position, so every one is renumbered. Whatever is met first, a definition
or a reference to it, is written as the definition: a kept object may share a class or a string with a
removed one.
"""

import numpy as np

from histolink.arrays import Array, kernel
from histolink.platforms.qupath.java.scan import (
    AFTER,
    ARRAY,
    CLASS,
    END,
    ENUM,
    FIRST_HANDLE,
    LARGEST_STREAM,
    LINK,
    OBJECT,
    REFERENCE,
    RESET,
    START,
    Stream,
    StreamError,
    scan,
)

_STACK = 1 << 14


@kernel
def _first_from(table: Array, position: int) -> int:
    """The first row that starts at or after `position`."""
    low, high = 0, len(table)
    while low < high:
        middle = (low + high) // 2
        if table[middle, 0] < position:
            low = middle + 1
        else:
            high = middle
    return low


@kernel
def _copy(data: Array, tokens: Array, edits: Array, length: int, out: Array) -> int:
    """Write `data[:length]` with its edits into `out`, and return the size; -1 if it nests too deeply."""
    handles = np.zeros(len(tokens), np.int32)
    # A frame is a range still to be copied: position, stop, next token, next edit. One with stop -1 instead
    # marks the moment, just after its class, at which an object gets its handle.
    stack = np.empty((_STACK + 2, 4), np.int64)
    position, stop, token, edit = 0, length, 0, 0
    depth = written = 0
    next_handle = FIRST_HANDLE
    while depth < _STACK:
        token_at = tokens[token, START] if token < len(tokens) else stop
        edit_at = edits[edit, 0] if edit < len(edits) else stop
        until = min(token_at, edit_at, stop)
        for offset in range(until - position):
            out[np.uint64(written + offset)] = data[np.uint64(position + offset)]
        written += until - position
        position = until
        if position == stop:
            while depth and stack[depth - 1, 1] < 0:
                depth -= 1
                handles[stack[depth, 2]] = next_handle
                next_handle += 1
            if depth == 0:
                return written
            depth -= 1
            position, stop, token, edit = stack[depth, 0], stack[depth, 1], stack[depth, 2], stack[depth, 3]
            continue
        if position == edit_at:
            resume = edits[edit, 1]
            stack[depth, 0], stack[depth, 1], stack[depth, 3] = resume, stop, edit + 1
            stack[depth, 2] = _first_from(tokens, resume)
            depth += 1
            position, stop, edit = edits[edit, 2], edits[edit, 3], len(edits)
            token = _first_from(tokens, position)
            continue

        target = tokens[token, LINK] if data[position] == REFERENCE else token
        after, end = tokens[token, AFTER], tokens[token, END]
        after_edit = edit if edit_at >= end or edit == len(edits) else _first_from(edits, end)
        if handles[target]:
            out[written] = REFERENCE
            for shift in range(4):
                out[written + 4 - shift] = handles[target] >> 8 * shift & 255
            written += 5
            position, token, edit = end, after, after_edit
            continue
        stack[depth, 0], stack[depth, 1], stack[depth, 2], stack[depth, 3] = end, stop, after, after_edit
        depth += 1
        if target != token:
            edit = _first_from(edits, tokens[target, START] + 1)
        tag = data[tokens[target, START]]
        out[written] = tag
        written += 1
        position, stop, token = tokens[target, START] + 1, tokens[target, END], target + 1
        if tag in (OBJECT, ARRAY, ENUM, CLASS):
            body = tokens[token, END]
            stack[depth, 0], stack[depth, 1], stack[depth, 2], stack[depth, 3] = body, stop, tokens[token, AFTER], edit
            stack[depth + 1, 1], stack[depth + 1, 2] = -1, target
            depth += 2
            stop = body
        else:
            handles[target] = next_handle
            next_handle += 1
    return -1


def splice(stream: Stream, additions: list[bytes | Array], edits: Array) -> Array:
    """The stream with each edit's bytes (start, end) replaced by those of the additions (start, end).

    The additions are the items of a stream of their own, in pieces. Edits cover whole items and do not
    overlap; those at one position are applied in the order given.
    """
    length = len(stream.data)
    pieces = [stream.data, np.array([RESET], np.uint8), *(np.frombuffer(piece, np.uint8) for piece in additions)]
    if sum(map(len, pieces)) > LARGEST_STREAM:
        raise StreamError("it would be larger than 2 GB")
    both = scan(np.concatenate(pieces))
    edits = np.asarray(edits, np.int64).reshape(-1, 4) + np.array([0, 0, length + 1, length + 1])
    # Nothing is defined twice, but a reference can be longer than the definition whose place it takes.
    out = np.empty(len(both.data) + 5 * len(both.tokens), np.uint8)
    size = _copy(both.data, both.tokens, edits[np.lexsort((edits[:, 1], edits[:, 0]))], length, out)
    if size < 0:
        raise StreamError("its objects are nested too deeply")
    return out[:size]
