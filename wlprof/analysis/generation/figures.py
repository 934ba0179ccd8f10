"""The figures that open a report on generation."""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from wlprof.analysis.accounting.figures import Latency
from wlprof.analysis.accounting.intervals import Intervals
from wlprof.analysis.accounting.measured import Measured
from wlprof.analysis.accounting.windows import has_device, split_by
from wlprof.analysis.generation.growth import Growth, measure_growth
from wlprof.analysis.generation.requests import Request, find_phases
from wlprof.data.generation import PREFILL
from wlprof.data.profile import of_kind, process_of
from wlprof.data.spans import NONE, UNKNOWN, Ints


@dataclass(frozen=True)
class TokenTimes:
    request: Latency
    first_token: Latency
    per_token: Latency
    """Between one token of a sequence and the next. The mean is over tokens, and the percentiles over requests."""
    tokens_per_s: float | None
    """Output tokens over the requests' whole time, so a batch multiplies it and a long prompt lowers it."""


@dataclass(frozen=True)
class Generation:
    """Of the requests whose passes all count. Tokens are totals, and times are means."""

    requests: int
    models: tuple[str, ...]
    prompt_tokens: int | None
    output_tokens: int
    times: TokenTimes
    unprofiled: TokenTimes | None
    outside_model_ns: float
    """In a request, the time that no pass took."""
    steps_ns: dict[str, float]
    """By name and longest first, the parts of that time which steps took."""
    growth: Growth | None
    by_model: tuple["Generation", ...] = ()
    """Where the requests went to several models, the figures of each. Those above are then of all together."""


def measure_generation(measured: Measured) -> Generation | None:
    if not (requests := measured.selection.requests):
        return None
    profile, prefill = measured.profile, find_phases(measured.profile.spans, PREFILL)
    # By the prefill, as an export's decodes may be in another file, which a short request never reaches.
    apart: dict[str, list[Request]] = defaultdict(list)
    for request in requests:
        first = request.passes[prefill[request.passes].argmax()]
        apart[profile.workloads[profile.spans.workload[first]].name].append(request)
    together = _measure_requests(measured, requests, alone=False)
    if len(apart) == 1:
        return together
    return replace(
        together, by_model=tuple(_measure_requests(measured, own, alone=True) for own in apart.values())
    )


def _measure_requests(measured: Measured, requests: Sequence[Request], *, alone: bool) -> Generation:
    """`alone` leaves the decodes of other models out of the growth."""
    profile = measured.profile
    prompts = [request.prompt_tokens for request in requests]
    names = [profile.workloads[profile.spans.workload[r.passes[-1]]].name for r in requests]
    outside_ns = statistics.fmean(_time_outside_model(measured, request) for request in requests)
    return Generation(
        requests=len(requests),
        models=tuple(dict.fromkeys(names)),
        prompt_tokens=None if None in prompts else sum(tokens or 0 for tokens in prompts),
        output_tokens=sum(request.output_tokens for request in requests),
        times=_summarise(requests, [(r.duration_ns, r.first_token_ns, r.later_ns) for r in requests]),
        unprofiled=_summarise_unprofiled(measured, requests),
        outside_model_ns=outside_ns,
        steps_ns=_time_steps(measured, requests),
        growth=measure_growth(measured, set(names) if alone else None),
    )


def _summarise(requests: Sequence[Request], times_ns: Sequence[tuple[int, int, int]]) -> TokenTimes:
    """For each request: its whole time, that to its first token, and that from there to its last."""
    whole_ns, first_ns, later_ns = np.array(times_ns, np.int64).T
    later = np.array([request.later_tokens for request in requests])
    tokens, went_on = sum(request.output_tokens for request in requests), later > 0
    return TokenTimes(
        request=_describe(whole_ns),
        first_token=_describe(first_ns),
        per_token=_describe(later_ns[went_on] / later[went_on], later[went_on]),
        tokens_per_s=tokens / int(whole_ns.sum()) * 1e9 if whole_ns.any() else None,
    )


def _describe(values_ns: np.ndarray, weights: np.ndarray | None = None) -> Latency:
    if not len(values_ns):
        return Latency()
    return Latency(
        float(np.average(values_ns, weights=weights)), *np.quantile(values_ns, (0.5, 0.95, 0.99)).tolist()
    )


def _summarise_unprofiled(measured: Measured, requests: Sequence[Request]) -> TokenTimes | None:
    """The harness ran each request once more with profiling off, so they pair up unless some are left out."""
    profile = measured.profile
    places = dict.fromkeys(process_of(profile)[[request.passes[0] for request in requests]].tolist())
    times_ns = [
        (whole_ns, first_ns, whole_ns - first_ns)
        for process in (profile.processes[place] for place in places)
        for whole_ns, first_ns in list(
            zip(process.unprofiled_ns, process.unprofiled_first_token_ns, strict=False)
        )[measured.skip :]
    ]
    return _summarise(requests, times_ns) if len(times_ns) == len(requests) else None


def _time_outside_model(measured: Measured, request: Request) -> int:
    """On a device a pass goes on after its call has returned, and so overlaps the steps that follow."""
    selection, spans = measured.selection, measured.profile.spans
    later_ns = (
        selection.duration_ns[selection.run[request.passes]].sum() - spans.duration_ns[request.passes].sum()
    )
    return max(request.outside_model_ns - int(later_ns), 0)


def _time_steps(measured: Measured, requests: Sequence[Request]) -> dict[str, float]:
    profile, spans = measured.profile, measured.profile.spans
    own = np.isin(spans.inference, [request.row for request in requests if request.row != NONE])
    own &= ~of_kind(profile, "inference", "kernel", "wait") & (spans.track == spans.track[spans.inference])
    if not own.any():
        return {}
    self_ns = spans.self_ns()
    own &= self_ns != UNKNOWN
    if has_device(profile):
        self_ns = np.maximum(self_ns - _time_behind_passes(measured, requests), 0)
    totals_ns = np.bincount(spans.workload[own], self_ns[own])
    named: dict[str, float] = defaultdict(float)
    for index in np.flatnonzero(totals_ns).tolist():
        named[profile.workloads[index].layer] += float(totals_ns[index]) / len(requests)
    return dict(sorted(named.items(), key=lambda item: -item[1]))


def _time_behind_passes(measured: Measured, requests: Sequence[Request]) -> Ints:
    """For each span of a request, how much of its own time went by while the device still worked on a pass."""
    spans, selection = measured.profile.spans, measured.selection
    passes = np.concatenate([request.passes for request in requests])
    rows = np.flatnonzero(np.isin(spans.inference, [request.row for request in requests]) & spans.timed())
    behind_ns = np.zeros(len(spans) + 1, np.int64)  # the extra entry takes NONE
    for own in split_by(spans.track[rows], rows):
        runs = selection.run[passes[spans.track[passes] == spans.track[own[0]]]]
        busy = Intervals.unite(
            selection.start_ns[runs], selection.start_ns[runs] + selection.duration_ns[runs]
        )
        inside_ns = busy.within_ns(spans.start_ns[own], spans.start_ns[own] + spans.duration_ns[own])
        behind_ns[own] += inside_ns
        np.subtract.at(behind_ns, spans.parent[own], inside_ns)
    return behind_ns[:-1]
