"""Pixels: readers, pixel size, tissue, tiling and stains."""
