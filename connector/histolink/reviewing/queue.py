"""The nuclei that are put before reviewers, whatever they come from."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from histolink.arrays import Array
from histolink.platforms.relabel import Relabel
from histolink.slides.slide import Slide

Bounds = tuple[float, float, float, float]


class Item(NamedTuple):
    key: str
    """Names the nucleus for good: stored decisions refer to it."""
    label: str
    choices: Sequence[str]
    place: str
    source: str
    """Of its pixels."""
    mpp: tuple[float, float]
    outline: Array
    """In the source's level-0 pixels."""
    region: Bounds | None
    """None is the whole source."""


class Verdict(NamedTuple):
    """What the reviewers of one nucleus decided between them."""

    was: str
    label: str
    reviewers: tuple[str, ...]


class Queue(ABC):
    """Ranks run from the likeliest error."""

    title: str
    keys: list[str]

    @abstractmethod
    def item(self, rank: int) -> Item: ...

    @abstractmethod
    def evidence(self, rank: int) -> dict[str, Any]:
        """What the models make of it, which blind reviewers are not sent."""

    @abstractmethod
    def open(self, source: str) -> AbstractContextManager[Slide]: ...

    @abstractmethod
    def relabels(self, verdicts: Mapping[str, Verdict]) -> list[Relabel]:
        """The changed labels, with their places on their slides."""
