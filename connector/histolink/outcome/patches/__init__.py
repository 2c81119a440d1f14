"""A classifier of tissue patches, and its maps of slides."""
