"""How large an input may be. Each limit is well above real use, and is stated in docs/limits.md."""

import json
from typing import Any

from histolink.errors import LimitError

SLIDE_SIDE = 2_000_000
SLIDE_SIDE_MM = 200
MEGAPIXELS_AT_ONCE = 100
GIGAPIXELS_WITHOUT_PYRAMID = 100

VERTICES = 2_000_000
CROSSINGS = 20_000
REGIONS = 100_000
OVERLAPS = 1_000_000
NESTING = 64

# Excel's own, so that no sheet is refused for its shape alone.
TABLE_ROWS, TABLE_COLUMNS = 1_048_576, 16_384
TABLE_CELLS = 30_000_000

TABLE_MB = GEOJSON_MB = 64
UNPACKED_WORKBOOK_MB = PROJECT_MB = 256
PROFILE_MB = 1
REPLY_MB = 1024
MB = 1 << 20


def check(count: float, limit: int, what: str, advice: str = "") -> None:
    """`what` says what is wrong, with {} in place of the limit."""
    if count > limit:
        raise LimitError(f"{what.format(f'{limit:,}')}, which is the limit" + f": {advice}" * bool(advice))


def check_bytes(size: int, limit_mb: int, what: str = "it", advice: str = "") -> None:
    check(size / MB, limit_mb, f"{what} holds more than {{}} MB", advice)


def check_nesting(depth: int, what: str) -> None:
    check(depth, NESTING, f"{what} is nested more than {{}} deep")


def parse_json(text: str | bytes) -> Any:
    """Python's parser sets the limit here, by its own stack."""
    try:
        return json.loads(text)
    except RecursionError:
        raise LimitError("its JSON is nested too deeply") from None
