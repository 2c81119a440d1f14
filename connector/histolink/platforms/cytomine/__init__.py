"""Cytomine servers: syncing and pulling a project, and running as a job or a task."""
