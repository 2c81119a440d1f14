"""Reads and writes `data.qpdata` itself, with no Java."""

import os
import shutil
from collections import Counter
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from histolink.arrays import Array
from histolink.errors import SlideError
from histolink.platforms.qupath import java_objects
from histolink.platforms.qupath.datafile import DataFile
from histolink.platforms.qupath.java.compose import New
from histolink.platforms.qupath.java.scan import LARGEST_STREAM
from histolink.platforms.qupath.objects import DETECTION, Changes, ImageData
from histolink.platforms.qupath.project import Entry, adjust_summary
from histolink.platforms.qupath.safety import back_up, check_unchanged, has_data
from histolink.results.files import flush_to_disk, replacing


class NativeStore:
    def read(self, entry: Entry) -> ImageData | None:
        try:
            if not has_data(entry):
                return None
            if entry.data_file.stat().st_size > LARGEST_STREAM:
                raise SlideError("its data.qpdata is larger than 2 GB: use --via paquo")
            self._file = DataFile(entry.data_file.read_bytes())
        except OSError as error:
            raise SlideError(f"{entry.data_file} cannot be read: {error.strerror}") from error
        return self._file.image_data()

    def check_writable(self, entry: Entry) -> None:
        if not (os.access(entry.folder, os.W_OK) and os.access(entry.data_file, os.W_OK)):
            raise SlideError(f"{entry.data_file} is read-only")

    def _replace(self, entry: Entry, digest: str, content: Callable[[], Array], growth: int) -> None:
        back_up(entry, digest)
        with replacing(entry.data_file) as draft:
            draft.write_bytes(content().data)
            shutil.copymode(entry.data_file, draft)
            if len(DataFile(draft.read_bytes())) != len(self._file) + growth:
                raise SlideError("the new data file did not read back whole, so the old one was kept")
            # The slow step goes first, to leave QuPath the least time between the check and the rename.
            flush_to_disk(draft)
            check_unchanged(entry, digest)

    def has_property(self, name: str) -> bool:
        """Of the data that `read` last gave."""
        return self._file.property_item(name) is not None

    def annotate(
        self, entry: Entry, digest: str | None, annotations: Sequence[New], image_property: tuple[str, str]
    ) -> None:
        """Add to the data that `read` last gave, which has that digest; with None, make the image's first data file."""
        if digest:
            self.check_writable(entry)
            self._replace(entry, digest, lambda: self._file.annotated(annotations, image_property), len(annotations))
            return
        # With no image type, QuPath still asks for one when the image is first opened.
        empty = DataFile(java_objects.data_file(java_objects.server_text(entry.builder), "UNSET", None, []))
        try:
            entry.folder.mkdir(parents=True, exist_ok=True)
            with replacing(entry.data_file) as draft:
                draft.write_bytes(empty.annotated(annotations, image_property).data)
                DataFile(draft.read_bytes())
                flush_to_disk(draft)
                check_unchanged(entry, None)
        except OSError as error:
            raise SlideError(f"{entry.data_file} cannot be written: {error.strerror}") from error

    def reclassify(
        self, entry: Entry, data: ImageData, classes: Mapping[int, tuple[str, int]], ledger: str | None
    ) -> None:
        """`classes` are names and colours, by rows of the data that `read` last gave."""
        self._replace(entry, data.digest, lambda: self._file.reclassified(classes, ledger), 0)
        hierarchy = data.hierarchy
        rows = [row for row in classes if hierarchy.kinds[row] >= DETECTION]
        by_class = Counter(classes[row][0] for row in rows)
        by_class.subtract(hierarchy.class_names[hierarchy.classes[row]] for row in rows)
        adjust_summary(entry, 0, by_class)

    def write(self, entry: Entry, data: ImageData, changes: Changes, colours: list[int]) -> None:
        growth = len(changes.add.keys) - len(changes.remove)
        self._replace(entry, data.digest, lambda: self._file.changed(changes, colours), growth)
        removed = np.array(data.hierarchy.class_names, object)[data.hierarchy.classes[changes.remove]]
        by_class = {
            name: int(np.count_nonzero(changes.add.classes == index) - np.count_nonzero(removed == name))
            for index, name in enumerate(dict.fromkeys(changes.add.kind.qupath_classes))
        }
        adjust_summary(entry, growth, by_class)
