"""Sets a device's spans against each inference's time: when it was busy, when starved, and what the host did then.

The devices of one process count as one, which is busy while any of them is.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from wlprof.analysis.accounting.device_time import DeviceTime, Gap, average_device_time, make_device_runs
from wlprof.analysis.accounting.intervals import Intervals
from wlprof.analysis.accounting.selection import Selection, first_of_source
from wlprof.analysis.accounting.timeline import covered_ns
from wlprof.analysis.accounting.windows import NEVER, find_device_work, find_shortened, has_device, split_by
from wlprof.data.ownership import HOST, find_owners
from wlprof.data.profile import Profile, of_kind, process_of
from wlprof.data.spans import NONE, UNKNOWN, Ints, Mask
from wlprof.graph.names import name_with_module

GAPS_EXAMINED = 50
_GAPS_KEPT = 5
_LEAST_GAP_SHARE = 0.01  # of its inference


class DeviceTimeline:
    """Works out every counted inference's times once, for `measure` to average over some of them."""

    def __init__(self, profile: Profile, selection: Selection) -> None:
        self._profile, self._selection = profile, selection
        spans, size = profile.spans, len(selection.head)
        self._placed = (selection.start_ns != UNKNOWN) & (selection.duration_ns != UNKNOWN)
        self._placed &= ~np.append(find_shortened(profile), False)[selection.head]
        self._from_ns = np.where(self._placed, selection.start_ns, 0)
        self._to_ns = self._from_ns + np.where(self._placed, selection.duration_ns, 0)
        self._end_ns = spans.start_ns + spans.duration_ns
        work, owners = find_device_work(profile), find_owners(profile)
        self._on_host = spans.timed() & ~owners.on_device
        self._launched_ns = _find_launch_times(profile, work)
        self._copy = of_kind(profile, "copy")
        kernel = work & ~self._copy
        collective = np.array([w.family == "communication" for w in profile.workloads], bool)[spans.workload]
        has_backend = np.array([w.backend is not None for w in profile.workloads], bool)[spans.workload]
        self._cpu_work = self._on_host & has_backend & (owners.time_kind == HOST)

        def count(rows: Mask) -> Ints:
            return np.bincount(selection.run[rows & (selection.run != NONE)], minlength=size)

        self.totals = make_device_runs(size)
        self.totals["spans"], self.totals["collectives"] = count(work), count(kernel & collective)
        self.totals["launches"] = count(work & (self._launched_ns != UNKNOWN))
        self.totals["busy_ns"] = covered_ns(profile, selection, work)
        self.totals["communication_ns"] = covered_ns(profile, selection, kernel & collective)
        self._starved: dict[int, tuple[Intervals, Ints]] = {}
        process = process_of(profile)
        if (selection.head == NONE).any():  # all the processes of a file make up its one inference
            process = first_of_source(profile)[process]
        for rows in split_by(process, np.arange(len(spans))):
            runs = np.flatnonzero(selection.process == process[rows[0]])
            if len(runs) and work[rows].any():
                self.totals["measured"][runs] = self._placed[runs] & (self.totals["spans"][runs] > 0)
                self._add_idle_times(int(process[rows[0]]), runs, rows[work[rows]], rows)
                kernels = rows[kernel[rows]]
                self._add_exposed_times(kernels[collective[kernels]], kernels[~collective[kernels]])
                self._count_replayed(rows[work[rows]])

    def measure(self, runs: Ints) -> DeviceTime | None:
        found = average_device_time(self._profile, self._selection, self.totals, runs)
        if found is None or found.starved_ns is None:
            return found
        return replace(found, gaps=self._find_longest_gaps(runs[self.totals["measured"][runs] > 0]))

    def _add_idle_times(self, process: int, runs: Ints, work: Ints, rows: Ints) -> None:
        """`rows` are all the spans of the process, and `work` those of its device, whichever inference they are in."""
        spans, run = self._profile.spans, self._selection.run
        work = work[np.argsort(spans.start_ns[work], kind="stable")]
        start_ns, end_ns, launched_ns = spans.start_ns[work], self._end_ns[work], self._launched_ns[work]
        from_ns, to_ns = self._from_ns[runs], self._to_ns[runs]
        self.totals["any_busy_ns"][runs] = Intervals.unite(start_ns, end_ns).within_ns(from_ns, to_ns)

        # The device is idle before each span, and after the last. It is starved until the first of the later launches.
        idle_ns = np.append(min(from_ns[self._placed[runs]].min(initial=NEVER), start_ns[0]), end_ns)
        idle_ns = np.maximum.accumulate(idle_ns)
        # Without a known launch, a kernel may have been queued all along. A copy is how fresh inputs arrive.
        assumed_ns = np.where(self._copy[work], start_ns, idle_ns[:-1])
        pending_ns = np.where(launched_ns == UNKNOWN, assumed_ns, np.minimum(launched_ns, start_ns))
        fed_ns = np.append(np.minimum.accumulate(pending_ns[::-1])[::-1], to_ns.max())
        starved = Intervals(idle_ns[gap := fed_ns > idle_ns], fed_ns[gap])
        self._starved[process] = starved, np.append(work, NONE)[gap]
        self.totals["starved_ns"][runs] = starved.within_ns(from_ns, to_ns)

        rows = rows[self._on_host[rows] & (run[rows] != NONE)]
        inside_ns = starved.within_ns(*self._clip(rows))
        own = self._cpu_work[rows]
        child = np.append(self._cpu_work, False)[spans.parent[rows]]
        np.add.at(self.totals["cpu_work_ns"], run[rows], inside_ns * own - inside_ns * child)

    def _add_exposed_times(self, collectives: Ints, computing: Ints) -> None:
        spans, run = self._profile.spans, self._selection.run
        collectives = collectives[run[collectives] != NONE]
        if len(collectives):
            compute = Intervals.unite(spans.start_ns[computing], self._end_ns[computing])
            for rows in split_by(run[collectives], collectives):
                own = Intervals.unite(*self._clip(rows))
                hidden_ns = compute.within_ns(own.start_ns, own.end_ns)
                self.totals["exposed_ns"][run[rows[0]]] = (own.end_ns - own.start_ns - hidden_ns).sum()

    def _count_replayed(self, work: Ints) -> None:
        """Spans whose launches returned at one and the same time came from one call."""
        launched_ns, run = self._profile.spans.launched_ns, self._selection.run
        work = work[(launched_ns[work] != UNKNOWN) & (run[work] != NONE)]
        _, call, sizes = np.unique(launched_ns[work], return_inverse=True, return_counts=True)
        np.add.at(self.totals["replayed"], run[work], sizes[call] > 1)

    def _clip(self, rows: Ints) -> tuple[Ints, Ints]:
        """The starts and ends of these spans, within their inferences."""
        run = self._selection.run[rows]
        limits = self._from_ns[run], self._to_ns[run]
        return np.clip(self._profile.spans.start_ns[rows], *limits), np.clip(self._end_ns[rows], *limits)

    def _find_longest_gaps(self, runs: Ints) -> tuple[Gap, ...]:
        found = sorted(self._list_gaps(runs), key=lambda gap: gap[1] - gap[2])[:GAPS_EXAMINED]
        rows = np.flatnonzero(self._on_host & np.isin(self._selection.run, [gap[0] for gap in found]))
        by_host: dict[str | None, tuple[Gap, set[int]]] = {}
        for run, from_ns, to_ns, ending in found:
            gap = self._explain_gap(rows[self._selection.run[rows] == run], from_ns, to_ns, ending)
            longest, alike = by_host.setdefault(gap.host, (gap, set()))
            if 2 * gap.duration_ns >= longest.duration_ns:
                alike.add(run)
        return tuple(replace(gap, inferences=len(alike)) for gap, alike in by_host.values())[:_GAPS_KEPT]

    def _list_gaps(self, runs: Ints) -> Iterator[tuple[int, int, int, int]]:
        """The longest of each process: its inference, start and end, and the device's span that came next."""
        for own in split_by(self._selection.process[runs], runs):
            starved, ending = self._starved[int(self._selection.process[own[0]])]
            place, gap = starved.pair_with(self._from_ns[own], self._to_ns[own])
            run = own[place]
            from_ns = np.maximum(starved.start_ns[gap], self._from_ns[run])
            to_ns = np.minimum(starved.end_ns[gap], self._to_ns[run])
            ending = np.where(starved.end_ns[gap] > to_ns, NONE, ending[gap])
            long = np.flatnonzero(to_ns - from_ns > _LEAST_GAP_SHARE * self._selection.duration_ns[run])
            long = long[np.argsort((from_ns - to_ns)[long], kind="stable")[:GAPS_EXAMINED]]
            yield from zip(*(column[long].tolist() for column in (run, from_ns, to_ns, ending)), strict=True)

    def _explain_gap(self, rows: Ints, from_ns: int, to_ns: int, ending: int) -> Gap:
        """`rows` are the inference's spans on the host. The thread that ends a gap is the one that was awaited."""
        spans = self._profile.spans
        launcher = NONE if ending == NONE else int(spans.cause[ending])
        # A track that holds only the inference is no thread: its reader did not know which one launched.
        known = launcher != NONE and (
            self._name(launcher) is not None
            or np.count_nonzero(spans.track[rows] == spans.track[launcher]) > 1
        )
        rows = rows[(spans.start_ns[rows] < to_ns) & (self._end_ns[rows] > from_ns)]
        if known and (same := spans.track[rows] == spans.track[launcher]).any():
            rows = rows[same]
        start_ns, end_ns = np.maximum(spans.start_ns[rows], from_ns), np.minimum(self._end_ns[rows], to_ns)
        names = {row: self._name(row) for row in rows.tolist()}
        own_ns: dict[str | None, int] = dict.fromkeys(names.values(), 0)
        for row, inside_ns in zip(rows.tolist(), (end_ns - start_ns).tolist(), strict=True):
            own_ns[names[row]] += inside_ns
            if (parent := int(spans.parent[row])) in names:
                own_ns[names[parent]] -= inside_ns
        named = np.array([name is not None for name in names.values()], bool)
        events = Intervals.unite(start_ns[named], end_ns[named])
        own_ns[None] = to_ns - from_ns - int((events.end_ns - events.start_ns).sum())
        host = max(own_ns, key=own_ns.__getitem__)
        return Gap(to_ns - from_ns, host, min(own_ns[host], to_ns - from_ns), self._name(launcher))

    def _name(self, row: int) -> str | None:
        workload = self._profile.workloads[self._profile.spans.workload[row]]
        unnamed = row == NONE or workload.kind == "inference"
        return None if unnamed else name_with_module(workload.layer, workload.module)


def trace_device(profile: Profile, selection: Selection) -> DeviceTimeline | None:
    return DeviceTimeline(profile, selection) if has_device(profile) and len(selection.head) else None


def _find_launch_times(profile: Profile, work: Mask) -> Ints:
    """Where the source does not say when a launch returned, the end of the layer that made it stands in."""
    spans = profile.spans
    is_layer = np.append(of_kind(profile, "layer", "copy", "layout") & spans.timed() & ~work, False)
    layer_end_ns = np.where(is_layer[spans.cause], (spans.start_ns + spans.duration_ns)[spans.cause], UNKNOWN)
    return np.where(spans.launched_ns == UNKNOWN, layer_end_ns, spans.launched_ns)
