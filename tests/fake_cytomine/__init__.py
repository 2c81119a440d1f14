"""A strict stand-in for a Cytomine server, in three generations, written from what their source does."""

from fake_cytomine.api import COMMUNITY, CURRENT, GENERATIONS, LEGACY, Cytomine
from fake_cytomine.http import serve

__all__ = ["COMMUNITY", "CURRENT", "GENERATIONS", "LEGACY", "Cytomine", "serve"]
