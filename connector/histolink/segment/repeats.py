"""Lymphocytes that were found twice."""

import numpy as np
import scipy

from histolink.arrays import Array

CLOSEST_UM = 5.0
"""No two lymphocytes' centres are closer than this. Thick brown rings are often outlined twice."""


def repeats_among(centres: Array, strength: Array, distance: float) -> list[int]:
    """The rows that lie too close to a stronger one that stays."""
    pairs = scipy.spatial.KDTree(centres).query_pairs(distance, output_type="ndarray")
    pairs = np.take_along_axis(pairs, np.argsort(-strength[pairs], axis=1, kind="stable"), axis=1)
    dropped: set[int] = set()
    for stronger, weaker in pairs[np.argsort(-strength[pairs[:, 0]], kind="stable")].tolist():
        if stronger not in dropped:
            dropped.add(weaker)
    return list(dropped)
