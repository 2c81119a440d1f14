"""Copies a stream with parts replaced.

Back-references are numbered by position, so every one is renumbered. Whatever is met first, a definition
or a reference to it, is written as the definition: a kept object may share a class or a string with a
removed one.
"""

from collections.abc import Callable

import numpy as np

from histolink.arrays import Array, kernel
from histolink.platforms.qupath.java.scan import (
    AFTER,
    ARRAY,
    CLASS,
    END,
    ENUM,
    FIRST_HANDLE,
    LINK,
    OBJECT,
    REFERENCE,
    START,
    Stream,
    StreamError,
)

_STACK = 1 << 14
_FINISHED, _TOO_DEEP = -1, -2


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
def _copy(
    data: Array, tokens: Array, handles: Array, edits: Array, place: Array, stack: Array, out: Array, tally: Array
) -> int:
    """Copy a range of one stream to `out`, until it ends or meets an edit. Returns the edit's row, or why it stopped.

    `place` is the position, stop, next token, next edit and stack depth, and `tally` the bytes written and
    the next handle; both are left as they stand, so that the copy can go on. A frame on the stack is a range
    still to be copied; one with stop -1 marks the moment, just after its class, when an object gets its handle.
    """
    position, stop, token, edit, depth = place[0], place[1], place[2], place[3], place[4]
    written, next_handle = tally[0], tally[1]
    outcome = _TOO_DEEP
    while depth < len(stack) - 3:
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
                outcome = _FINISHED
                break
            depth -= 1
            position, stop, token, edit = stack[depth, 0], stack[depth, 1], stack[depth, 2], stack[depth, 3]
            continue
        if position == edit_at:
            position, token = edits[edit, 1], _first_from(tokens, edits[edit, 1])
            edit += 1
            if edits[edit - 1, 2] == edits[edit - 1, 3]:
                continue
            outcome = edit - 1
            break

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
    place[0], place[1], place[2], place[3], place[4] = position, stop, token, edit, depth
    tally[0], tally[1] = written, next_handle
    return int(outcome)


def splice(stream: Stream, additions: Stream, edits: Array) -> Array:
    """The stream with each edit's bytes (start, end) replaced by those of the additions (start, end).

    Edits cover whole items and do not overlap; those at one position are applied in the order given.
    """
    edits = np.asarray(edits, np.int64).reshape(-1, 4)
    edits = edits[np.lexsort((edits[:, 1], edits[:, 0]))]
    # Nothing is defined twice, but a reference can be longer than the definition whose place it takes.
    out = np.empty(sum(len(source.data) + 5 * len(source.tokens) for source in (stream, additions)), np.uint8)
    tally = np.array([0, FIRST_HANDLE], np.int64)

    def copier(source: Stream, own_edits: Array) -> Callable[[Array], int]:
        handles, stack = np.zeros(len(source.tokens), np.int32), np.empty((_STACK, 4), np.int64)

        def copy(place: Array) -> int:
            if (
                outcome := _copy(source.data, source.tokens, handles, own_edits, place, stack, out, tally)
            ) == _TOO_DEEP:
                raise StreamError("its objects are nested too deeply")
            return outcome

        return copy

    copy_old, copy_new = copier(stream, edits), copier(additions, edits[:0])
    place = np.array([0, len(stream.data), 0, 0, 0], np.int64)
    while (edit := copy_old(place)) != _FINISHED:
        start, stop = edits[edit, 2:].tolist()
        copy_new(np.array([start, stop, _first_from(additions.tokens, start), 0, 0], np.int64))
    return out[: tally[0]]
