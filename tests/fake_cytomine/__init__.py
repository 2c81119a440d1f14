"""A strict stand-in for a Cytomine server, in three generations, written from what their source does."""

from fake_cytomine.api import CURRENT, GENERATIONS, LEGACY, Cytomine
from fake_cytomine.http import serve

__all__ = ["CURRENT", "GENERATIONS", "LEGACY", "Cytomine", "serve"]
