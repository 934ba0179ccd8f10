"""Where a device's time goes, as means over some inferences. docs/gpu-time.md defines the terms."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from wlprof.analysis.accounting.selection import Selection
from wlprof.analysis.accounting.windows import split_by
from wlprof.data.profile import Profile
from wlprof.data.spans import Ints

_LEAST_LEAD_SHARE = 0.05  # of the latency, for a rank to be called the straggler
_COUNTS = ("measured", "spans", "launches", "replayed", "collectives")
_TIMES = ("busy_ns", "any_busy_ns", "starved_ns", "cpu_work_ns", "communication_ns", "exposed_ns")

DeviceRuns = NDArray[np.void]
"""A record for each counted inference, with the fields above. `measured` is 0 where the others mean nothing."""


@dataclass(frozen=True)
class Gap:
    """One stretch of starved time."""

    duration_ns: int
    host: str | None
    """The event in whose own code the host spent most of it. None if that was in no event."""
    host_ns: int
    before: str | None
    """The event whose launch ended it. None if that was no event's, or if the inference ended first."""
    inferences: int = 1
    """How many have a gap in that event which is at least half as long, among those of the longest gaps."""


@dataclass(frozen=True)
class Straggler:
    rank: str
    ranks: int
    """How many it was compared with, itself included."""
    waited_ns: float
    """How much longer the others' collectives take in an inference, on average."""


@dataclass(frozen=True)
class DeviceTime:
    """Means per inference. Busy, other work, queued and starved time add up to the latency of those that used it."""

    inferences: int
    """How many gave the device work. The others count in the means, with 0 for every time."""
    busy_ns: float
    other_work_ns: float
    """The device ran only work that is not this inference's."""
    queued_ns: float | None
    """It was idle, though work had been launched. None, as are the next three, if no launch's time is known."""
    starved_ns: float | None
    """It was idle, and the host had launched nothing."""
    starved_by_cpu_work_ns: float | None
    """The part of that in which the host ran layers of another backend, and so was not launching."""
    replayed_share: float | None
    """Of the kernels and copies, those that one call launched along with others, as the replay of a graph does."""
    communication_ns: float
    exposed_communication_ns: float
    """A collective ran, and no other kernel did."""
    gaps: tuple[Gap, ...]
    """The longest ones, each with other host code."""
    straggler: Straggler | None


def make_device_runs(size: int) -> DeviceRuns:
    return np.zeros(size, [(name, np.int64) for name in (*_COUNTS, *_TIMES)])


def average_device_time(
    profile: Profile, selection: Selection, totals: DeviceRuns, runs: Ints
) -> DeviceTime | None:
    """With no gaps. None if no device worked for these inferences, or if its work has no place on their timeline."""
    inferences = int(selection.count[runs].sum())
    runs = runs[totals["measured"][runs] > 0]
    if not len(runs):
        return None

    def mean(values_ns: Ints) -> float:
        return int(values_ns[runs].sum()) / inferences

    known, starved_ns = bool(totals["launches"][runs].any()), totals["starved_ns"]
    replayed_share = int(totals["replayed"][runs].sum()) / int(totals["spans"][runs].sum())
    return DeviceTime(
        inferences=int(selection.count[runs].sum()),
        busy_ns=mean(totals["busy_ns"]),
        other_work_ns=mean(totals["any_busy_ns"] - totals["busy_ns"]),
        queued_ns=mean(selection.duration_ns - totals["any_busy_ns"] - starved_ns) if known else None,
        starved_ns=mean(starved_ns) if known else None,
        starved_by_cpu_work_ns=mean(np.minimum(totals["cpu_work_ns"], starved_ns)) if known else None,
        replayed_share=replayed_share if known else None,
        communication_ns=mean(totals["communication_ns"]),
        exposed_communication_ns=mean(totals["exposed_ns"]),
        gaps=(),
        straggler=_find_straggler(profile, selection, totals, runs),
    )


def _find_straggler(
    profile: Profile, selection: Selection, totals: DeviceRuns, runs: Ints
) -> Straggler | None:
    """A collective lasts until every rank has joined it, so the rank that comes last spends least time in it.

    That needs no common clock, but holds only among ranks that run the same collectives.
    """
    parts = split_by(selection.process[runs], runs)
    ranks = [profile.processes[selection.process[own[0]]].attributes.get("rank") for own in parts]
    counts = {float(totals["collectives"][own].mean()) for own in parts}
    if len(ranks) < 2 or None in ranks or len(set(ranks)) < len(ranks) or len(counts) > 1:
        return None
    times_ns = np.array([totals["communication_ns"][own].mean() for own in parts])
    last = int(times_ns.argmin())
    longer_ns = np.delete(times_ns, last) - times_ns[last]
    if (
        longer_ns.min() <= _LEAST_LEAD_SHARE * selection.duration_ns[runs].mean()
    ):  # another comes about as late
        return None
    return Straggler(str(ranks[last]), len(ranks), float(longer_ns.mean()))
