"""Finds the parts of every object in a scanned `data.qpdata`, without decoding any."""

import numpy as np

from histolink.arrays import Array, kernel
from histolink.platforms.qupath.java.scan import (
    AFTER,
    BLOCK,
    END,
    END_BLOCK,
    LINK,
    LONG_BLOCK,
    NULL,
    OBJECT,
    REFERENCE,
    START,
    number_at,
)

(TOKEN, PARENT, ITEM_START, ITEM_END, NAME, COLOUR, METADATA, MEASUREMENTS, LOCKED, CLASS, ROI, NUCLEUS) = range(12)
(METADATA_AT, COUNT_AT, CHILDREN, TAIL_AT) = range(12, 16)
"""Columns of the table of bodies: tokens (-1 for null), except the parent's row, a count and byte positions."""

OTHER, METADATA_MAP, PLAIN_OBJECT, CELL_OBJECT = range(4)
"""What a class is to `walk`."""

_NOT_A_VALUE = -2


@kernel
def _slot(data: Array, tokens: Array, position: int, token: int) -> tuple[int, int, int]:
    """The token of the value at `position`, and the position and token after it. It never moves past a non-value."""
    if position < len(data) and data[position] == NULL:
        return -1, position + 1, token
    if token >= len(tokens) or tokens[token, START] != position or data[position] in (BLOCK, LONG_BLOCK, END_BLOCK):
        return _NOT_A_VALUE, position, token
    value = tokens[token, LINK] if data[position] == REFERENCE else token
    return int(value), int(tokens[token, END]), int(tokens[token, AFTER])


@kernel
def _role(data: Array, tokens: Array, roles: Array, token: int) -> int:
    return int(roles[tokens[token, LINK]]) if token >= 0 and data[tokens[token, START]] == OBJECT else OTHER


@kernel
def walk(data: Array, tokens: Array, roles: Array, root: int, table: Array) -> int:
    """Fill a row for the root and each object below it, level by level. Returns their number, or -1 if malformed."""
    seen = np.zeros(len(tokens), np.bool_)
    table[0, TOKEN], table[0, PARENT] = root, -1
    row, count = 0, 1
    while row < count:
        own = table[row, TOKEN]
        position, token = int(tokens[own + 1, END]), int(tokens[own + 1, AFTER])
        for column in (NAME, COLOUR):
            table[row, column], position, token = _slot(data, tokens, position, token)
        table[row, METADATA_AT] = position
        value, position, token = _slot(data, tokens, position, token)
        if _role(data, tokens, roles, value) == METADATA_MAP:
            table[row, METADATA] = value
            value, position, token = _slot(data, tokens, position, token)
        table[row, MEASUREMENTS], table[row, COUNT_AT] = value, position
        children = number_at(data, position + 2, 4)
        if value == _NOT_A_VALUE or number_at(data, position, 2) != BLOCK << 8 | 4 or count + children > len(table):
            return -1
        table[row, CHILDREN] = children
        position += 6
        for _ in range(children):
            table[count, PARENT], table[count, ITEM_START] = row, position
            child, position, token = _slot(data, tokens, position, token)
            if _role(data, tokens, roles, child) < PLAIN_OBJECT or seen[child]:
                return -1
            table[count, TOKEN], table[count, ITEM_END], seen[child] = child, position, True
            count += 1
        if row:
            for column in (LOCKED, CLASS, ROI):
                table[row, column], position, token = _slot(data, tokens, position, token)
            if table[row, ROI] < 0 or number_at(data, position, 1) != BLOCK or number_at(data, position + 1, 1) < 8:
                return -1
            table[row, TAIL_AT] = position
            if _role(data, tokens, roles, own) == CELL_OBJECT:
                table[row, NUCLEUS] = max(_slot(data, tokens, position + 2 + data[position + 1], token)[0], -1)
        row += 1
    return count


@kernel
def leading_values(data: Array, tokens: Array, owners: Array, skip: int, out: Array) -> None:
    """The tokens of each owner's first values, after `skip` bytes of primitives; negative where there is none."""
    for row in range(len(owners)):
        position, token = tokens[owners[row] + 1, END] + skip, int(tokens[owners[row] + 1, AFTER])
        for column in range(out.shape[1]):
            out[row, column], position, token = _slot(data, tokens, position, token)


@kernel
def gather_floats(data: Array, starts: Array, offsets: Array, out: Array) -> None:
    """Copy runs of big-endian floats, end to end, as their bits."""
    for row in range(len(starts)):
        position = np.uint64(starts[row])
        for index in range(offsets[row], offsets[row + 1]):
            bits = np.uint32(0)
            for _ in range(4):
                bits = np.uint32(bits << 8 | data[position])
                position += np.uint64(1)
            out[index] = bits
