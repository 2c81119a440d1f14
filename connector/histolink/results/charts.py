"""Matplotlib charts for reports."""

import base64
import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure


@contextmanager
def chart() -> Iterator[tuple[Axes, dict[str, Any]]]:
    """Axes to draw on, and a dictionary that afterwards holds the `picture`."""
    drawn: dict[str, Any] = {}
    # A dollar sign in a user's name is not mathematics.
    with matplotlib.rc_context({"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}):
        figure = Figure(figsize=(6, 4.2), layout="constrained")
        yield figure.subplots(), drawn
        figure.savefig(file := io.BytesIO(), format="png", dpi=130)
    drawn["picture"] = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
