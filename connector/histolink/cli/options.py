"""The analysis options, which are the same in every command that analyses."""

import argparse


def add_analysis_options(parser: argparse.ArgumentParser) -> None:
    """Options that are not given are left out, so that their defaults live in the Python API alone."""
    add = parser.add_argument_group("analysis", argument_default=argparse.SUPPRESS).add_argument
    add(
        "--marker",
        metavar="er|pr|ki67|none",
        help="what to score; none gives outlines only (default: from the slide's name)",
    )
    add("--mpp", help="µm per pixel, as in 0.25 or 0.25x0.5; overrides the file's own")
    add("--profile", help="default, published, or a TOML file of settings for each marker")
    add("--slides-table", metavar="TABLE", help="CSV or xlsx with the columns slide, patient, marker, profile")
    add(
        "--all-tumour",
        "--all-tumor",
        action="store_true",
        help="give clinical scores to slides without regions; a control on the glass is then counted too",
    )
    add("--engine", metavar="builtin", help="what finds the nuclei")
    add("--model", metavar="NAME_OR_PATH", help="a model folder in place of the shipped model")
    add("--tile-size", type=int, metavar="PIXELS", help="changes speed and memory, not results")
    add("--workers", type=int, metavar="N", help="threads (default: one for each core, up to 8)")
