"""Finds the span that was open at each launch. A device's clock knows only the track and the time of one."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from wlprof.data.spans import NONE, UNKNOWN, Ints
from wlprof.recorder.layout import CAUSED, FLAG_BITS, LATE, MARK


def place_launches(records: NDArray[Any], link: Ints) -> tuple[Ints, Ints]:
    """For records in order of id, and the row that each links to.

    Returns those links with each launch's mark replaced by its span, and when each device span was launched.
    """
    flags = records["lane_flags"]
    is_mark = flags & (MARK | LATE) == MARK | LATE
    from_mark = np.append(is_mark, False)[link]
    # A module of a replayed graph stands between the mark and its kernels, at the mark's time.
    launched = (flags & (CAUSED | MARK) == CAUSED) & (from_mark | np.append(from_mark, False)[link])
    launched_ns = np.where(launched, records["end_ns"][link], UNKNOWN)
    target, marks = link.copy(), np.flatnonzero(is_mark)
    found = find_launchers(records, link, marks)
    target[marks] = np.where(found == NONE, link[marks], found)
    return np.where(from_mark, target[link], link), launched_ns


def find_launchers(records: NDArray[Any], link: Ints, marks: Ints) -> Ints:
    """The last span to have begun on a mark's track, or else the nearest around that one which had not ended."""
    parent = np.where(records["lane_flags"] & CAUSED, NONE, link)
    track, end_ns = records["lane_flags"] >> FLAG_BITS, records["end_ns"]
    rows = np.concatenate([np.flatnonzero(records["lane_flags"] & (MARK | LATE) == 0), marks])
    is_span = np.arange(len(rows)) < len(rows) - len(marks)
    order = np.lexsort((~is_span, records["start_ns"][rows], track[rows]))
    last_place = np.maximum.accumulate(np.where(is_span[order], np.arange(len(rows)), NONE))
    last = np.empty(len(rows), np.int64)
    last[order] = np.where(last_place == NONE, NONE, rows[order][last_place])
    found = np.where(track[last[~is_span]] == track[marks], last[~is_span], NONE)
    while (ended := (found != NONE) & (end_ns[found] < end_ns[marks])).any():
        found[ended] = parent[found[ended]]
    return found
