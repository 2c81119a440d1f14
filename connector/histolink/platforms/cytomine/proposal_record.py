"""What we proposed on an image and how far its push has come, kept as a file attached to the image."""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field

import shapely

from histolink.platforms.cytomine.frame import flipped
from histolink.platforms.cytomine.image import read_shapes
from histolink.platforms.cytomine.metadata import Owner
from histolink.platforms.cytomine.record import VersionedFile
from histolink.platforms.cytomine.server import Item, Server
from histolink.platforms.proposals import seal
from histolink.results.files import FORMAT_VERSION
from histolink.shape_limits import repaired

# A server may simplify an outline, so what arrives is only nearly what was sent.
_MOST_DIFFERENCE = 0.1


@dataclass
class ProposalRecord:
    waiting: list[list[str]] = field(default_factory=list)
    """Each region's name, class and outline in Cytomine's frame. They go one by one, so only the first is in doubt."""
    sender: int = 0
    """The account that may have sent that one."""
    arrived: dict[str, str] = field(default_factory=dict)
    """Seals by annotation id."""
    format_version: int = FORMAT_VERSION

    def to_bytes(self) -> bytes:
        return json.dumps(asdict(self)).encode()

    def unrecorded(self, items: Iterable[Item]) -> list[Item]:
        """The annotations that are the first waiting region, oldest first."""
        if not self.waiting:
            return []
        sent = shapely.from_wkt(self.waiting[0][2])
        return [
            item
            for item in sorted(items, key=lambda item: item["id"])
            if item["user"] == self.sender
            and str(item["id"]) not in self.arrived
            and sent.symmetric_difference(_outline(item)).area < _MOST_DIFFERENCE * sent.area
        ]

    def seal_of(self, item: Item, height: int) -> str:
        """Of the first waiting region, as the server holds it."""
        return seal(shapely.transform(_outline(item), lambda points: flipped(points, height)), self.waiting[0][1])

    def seals(self, items: Iterable[Item], height: int) -> set[str]:
        """Of all that we sent, with any that an interrupted push has not recorded."""
        return {*self.arrived.values(), *(self.seal_of(item, height) for item in self.unrecorded(items))}


def _outline(item: Item) -> shapely.Geometry:
    return repaired(read_shapes([item])[0])


class ProposalFile(VersionedFile):
    def __init__(self, server: Server, image: Item) -> None:
        super().__init__(server, Owner.of(image), "histolink-proposed-")
        self.record = self.parse(lambda content: ProposalRecord(**json.loads(content))) or ProposalRecord()

    def save(self) -> None:
        self.write(self.record.to_bytes())
