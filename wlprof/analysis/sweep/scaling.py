"""Which layers stop scaling as the threads or a dimension grow."""

import itertools
import math
import statistics
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from wlprof.analysis.accounting.usage import find_starvation
from wlprof.analysis.summary import Summary, summarise
from wlprof.analysis.sweep.trials import Configuration, Trial
from wlprof.data.profile import Profile

_LEAST_SHARE = 0.03
_MOST_SLOWDOWN = 1.2
_MOST_EXPONENT = {"threads": -0.3, "batch": 0.9, "size": 1.25}
"""A layer scales while its time grows by no more than this power of the value."""


@dataclass(frozen=True)
class Series:
    """Configurations that differ in one number."""

    axis: tuple[str, ...]
    kind: str
    """"threads", "batch" for a dimension that counts the items, or "size" for any other."""
    places: Mapping[int, int]
    """The trial for each value, from the lowest."""


@dataclass(frozen=True)
class StoppedLayer:
    layer: str
    repeats: int | None
    stops_at: int
    """It scales in no step from this value on."""
    times_ns: tuple[float, ...]
    share: float
    """Of the layers' time, at the highest value."""


@dataclass(frozen=True)
class Scaling:
    series: Series
    around: Configuration
    layers: tuple[StoppedLayer, ...]
    """Those with most time come first."""
    starved: tuple[int, ...]
    """The values whose profiles were starved of CPU. A layer that was kept waiting seems not to scale."""
    latencies_ns: tuple[float, ...]
    """The median that the sweep timed at each value, with no profiler."""
    overheads: tuple[float | None, ...]
    """At each value, how many times as long the profiler made a run. That is in the layers' times."""


def list_series(trials: Sequence[Trial], around: Configuration) -> Iterator[Series]:
    """For the threads and each dimension, the measured configurations that differ from `around` only in that."""
    for axis in (axis for axis in around.axes if axis[0] in ("threads", "dims")):
        places = {
            int(value): place
            for place, trial in enumerate(trials)
            if trial.is_measured
            and (value := trial.configuration.axes[axis])
            and trial.configuration.axes | {axis: around.axes[axis]} == around.axes
        }
        if len(places) > 1:
            counts_items = len({trials[place].items for place in places.values()}) > 1
            kind = "threads" if axis == ("threads",) else "batch" if counts_items else "size"
            yield Series(axis, kind, dict(sorted(places.items())))


def find_slowed(series: Series, trials: Sequence[Trial], profiles: Mapping[int, Profile]) -> list[int]:
    """The places whose profiles fell in a slow spell of the machine, going by the sweep's own timing of each.

    A slowdown that all of the series share leaves their ratios as they are, so it does not count.
    """
    slowdowns = {place: _find_slowdown(trials[place], profiles[place]) for place in series.places.values()}
    return [place for place, own in slowdowns.items() if own > _MOST_SLOWDOWN * min(slowdowns.values())]


def _find_slowdown(trial: Trial, profile: Profile) -> float:
    """If the profile's process was the quicker one, it was the sweep's that was slowed."""
    return max(time_plain_run(profile) / max(trial.latency.p50_ns or 0, 1), 1)


def time_plain_run(profile: Profile) -> float:
    """The median, in nanoseconds, of the unprofiled runs that its process made beside the profiled ones."""
    return statistics.median(profile.processes[0].unprofiled_ns or [0])


def measure_scaling(
    series: Series, around: Configuration, trials: Sequence[Trial], profiles: Mapping[int, Profile]
) -> Scaling:
    """`profiles` is by place, and has one for each value of the series."""
    places = series.places.values()
    summaries = [summarise(profiles[place]) for place in places]
    slowdowns = [_find_slowdown(trials[place], profiles[place]) for place in places]
    return Scaling(
        series,
        around,
        _find_stopped_layers(series, summaries, slowdowns),
        tuple(
            v for v, place in series.places.items() if find_starvation(profiles[place].processes) is not None
        ),
        tuple(trials[place].latency.p50_ns or 0 for place in places),
        tuple(summary.overhead for summary in summaries),
    )


def _find_stopped_layers(
    series: Series, summaries: Sequence[Summary], slowdowns: Sequence[float]
) -> tuple[StoppedLayer, ...]:
    """A layer that some of the profiles lack is left out. So is a rise that a slowed profile could explain."""
    times = [_time_layers(summary) for summary in summaries]
    whole_ns, found = sum(times[-1].values()), []
    for key, last_ns in times[-1].items():
        times_ns = tuple(each.get(key, 0) for each in times)
        if not all(times_ns) or last_ns < _LEAST_SHARE * whole_ns:
            continue
        stops_at = None
        steps = itertools.pairwise(zip(series.places, times_ns, slowdowns, strict=True))
        for (low, low_ns, low_slowdown), (high, high_ns, high_slowdown) in steps:
            growth = high_ns / low_ns / max(high_slowdown / low_slowdown, 1)
            scales = math.log(growth) / math.log(high / low) <= _MOST_EXPONENT[series.kind]
            stops_at = None if scales else stops_at or low
        if stops_at is not None:
            found.append(StoppedLayer(*key, stops_at, times_ns, last_ns / whole_ns))
    return tuple(sorted(found, key=lambda layer: -layer.share))


def _time_layers(summary: Summary) -> dict[tuple[str, int | None], float]:
    """By a folded row's title and repeats: its median time, or its mean where the engine gives no more."""
    times_ns: dict[tuple[str, int | None], float] = defaultdict(float)
    for row in summary.folded:
        in_every_run = row.samples == summary.inferences
        times_ns[row.title, row.repeats] += (row.p50_ns if in_every_run else None) or row.time_ns or 0
    return times_ns
