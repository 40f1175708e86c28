"""How far the results of one experiment differ between seeds."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np


def spread(summaries: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """The summaries' nested keys, with the mean, least and greatest value in place of a number.

    A value that is NaN or missing for one seed gives NaN.
    """
    result = {}
    for key in dict.fromkeys(key for summary in summaries for key in summary):
        if any(isinstance(summary.get(key), dict) for summary in summaries):
            result[key] = spread([summary.get(key, {}) for summary in summaries])
        else:
            values = np.array([summary.get(key, math.nan) for summary in summaries], dtype=float)
            result[key] = {"mean": values.mean(), "min": values.min(), "max": values.max()}
    return result
