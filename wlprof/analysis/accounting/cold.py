"""Finds a first inference that counts, though it looks like warm-up."""

from typing import NamedTuple

import numpy as np

from wlprof.analysis.accounting.measured import Measured
from wlprof.data.labels import INPUTS
from wlprof.data.spans import UNKNOWN

_COLD_FACTOR = 1.25


class ColdStart(NamedTuple):
    factor: float
    """The first inference's time over the median of the rest, in the process where that is largest."""
    extra_ns: float
    """What the first inferences add to the mean latency."""


def measure_cold_start(measured: Measured, *, same_inputs: bool) -> ColdStart | None:
    """With `same_inputs`, it is set against only those whose inputs have the shapes of its own."""
    if measured.averaged or measured.selection.warmups or UNKNOWN in measured.duration_ns:
        return None
    starts = np.flatnonzero(np.diff(measured.selection.process[measured.runs])) + 1
    shapes = measured.selection.descriptions.take(measured.runs).values_of(INPUTS)[1] * same_inputs
    each = zip(np.split(measured.duration_ns, starts), np.split(shapes, starts), strict=True)
    cold = [
        (float(runs[0]), float(typical))
        for runs in (times_ns[shape == shape[:1]] for times_ns, shape in each)
        if len(runs) >= 3
        and (typical := np.median(runs[1:]))
        and runs[0] > np.percentile(runs[1:], 90)
        and runs[0] >= _COLD_FACTOR * typical
    ]
    if not cold:
        return None
    extra_ns = sum(first - typical for first, typical in cold) / len(measured.duration_ns)
    return ColdStart(max(first / typical for first, typical in cold), extra_ns)
