"""Puts an image's scores on the server: properties on its regions and on itself, and attached files."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path

from histolink.parallel import ordered_map
from histolink.platforms.cytomine.metadata import PREFIX, RESULT_FILES, Owner, attach, keep_only, set_properties
from histolink.platforms.cytomine.record import RecordFile
from histolink.platforms.cytomine.server import Server
from histolink.platforms.cytomine.transport import CONNECTIONS
from histolink.results.files import cell_text
from histolink.results.folder import REPORT, Record
from histolink.results.slide_files import heat_map
from histolink.runs import fingerprint, scores_csv
from histolink.tally import Row

_NOT_SCORES = ("slide", "patient", "region", "region_class")


def publish_scores(server: Server, file: RecordFile, rows: Mapping[Owner, Row], cleared: Collection[Owner]) -> None:
    """`cleared` are the regions whose scores no longer hold."""
    wanted: dict[Owner, dict[str, str]] = {owner: {} for owner in cleared}
    for owner, row in rows.items():
        wanted[owner] = {
            PREFIX + name: str(cell_text(value))
            for name, value in row.items()
            if name not in _NOT_SCORES and value not in (None, [])
        }
    # Each value is recorded before it is written, so that none of ours is ever taken for a person's.
    written = {owner: dict(own) for owner, own in file.record.written.items()}
    for owner, values in wanted.items():
        for key, value in values.items():
            earlier = written.setdefault(str(owner.id), {}).get(key, [])
            written[str(owner.id)][key] = [*(old for old in earlier if old != value), value][-4:]
    file.save(replace(file.record, written=written))

    def publish(owner: Owner) -> None:
        set_properties(server, owner, wanted[owner], written.get(str(owner.id), {}))

    for _ in ordered_map(publish, wanted, CONNECTIONS):
        pass


def publish_files(server: Server, image: Owner, folder: Path, record: Record, *, with_cells: bool) -> None:
    """Their names hold a hash of the scores, so the same result is not sent twice."""
    stem = (
        RESULT_FILES
        + fingerprint([{name: value for name, value in row.items() if name != "slide"} for row in record["rows"]])[:8]
    )
    files = {f"{stem}-scores.csv": scores_csv(record["rows"]), f"{stem}-{REPORT}": (folder / REPORT).read_bytes()}
    if with_cells:
        files |= {
            f"{stem}-heat-map.jpg": heat_map(folder),
            f"{stem}-cells.parquet": (folder / "cells.parquet").read_bytes(),
        }
    keep_only(server, attach(server, image, files), files, RESULT_FILES)
