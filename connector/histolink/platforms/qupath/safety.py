"""QuPath takes no lock, so these checks and backups are all that stand between its saves and ours."""

import shutil
from pathlib import Path

from histolink.errors import SlideError
from histolink.platforms.qupath.project import Entry
from histolink.results.files import file_digest, replacing

FIRST_BACKUP, LAST_BACKUP = "data.qpdata.before-histolink", "data.qpdata.before-last-sync"


def spare_files(entry: Entry) -> list[Path]:
    """Where QuPath keeps the old data during a save."""
    return [entry.folder / (entry.data_file.name + suffix) for suffix in (".bkp", ".backup")]


def has_data(entry: Entry) -> bool:
    """False for an image that has never been saved. One whose save is under way, or was cut short, is an error."""
    for spare in spare_files(entry):
        if spare.exists():
            raise SlideError(f"{spare} shows that QuPath is saving it or was interrupted: open and save it in QuPath")
    return entry.data_file.exists()


def check_unchanged(entry: Entry, digest: str | None) -> None:
    """None stands for no data file."""
    if (file_digest(entry.data_file) if has_data(entry) else None) != digest:
        raise SlideError("it was saved in QuPath meanwhile, so nothing was written: close it there and run again")


def back_up(entry: Entry, digest: str) -> Path:
    """Keep the file as it was before our first write, and before our latest."""
    backup = entry.folder / (LAST_BACKUP if (entry.folder / FIRST_BACKUP).exists() else FIRST_BACKUP)
    with replacing(backup) as draft:
        shutil.copyfile(entry.data_file, draft)
        check_unchanged(entry, digest)
    return backup
