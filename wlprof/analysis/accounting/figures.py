"""The figures of some inferences: of a whole profile, or of one of its sections."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from wlprof.analysis.accounting.clock_step import ShortCalls, find_short_calls
from wlprof.analysis.accounting.grouping import Groups, group_workloads
from wlprof.analysis.accounting.measured import Measured
from wlprof.analysis.accounting.occupancy import Occupancy
from wlprof.analysis.accounting.rows import Row, make_rows, with_rated_amounts, work_fields
from wlprof.analysis.accounting.stalls import mark_stalls
from wlprof.analysis.accounting.sums import percentiles
from wlprof.analysis.accounting.totals import Totals, add_up
from wlprof.analysis.accounting.tree import Node, build_tree
from wlprof.analysis.accounting.usage import Cpu, find_starvation, measure_cpu, unprofiled_latencies
from wlprof.analysis.folding.outliers import LEAST_SHARE
from wlprof.analysis.folding.rows import fold_rows
from wlprof.analysis.folding.samples import sample_times
from wlprof.analysis.folding.tree import fold_tree
from wlprof.analysis.training import Training, measure_training
from wlprof.data.labels import INPUTS, Label
from wlprof.data.spans import NONE, UNKNOWN, Ints
from wlprof.data.tables import Process, Workload


@dataclass(frozen=True)
class Latency:
    mean_ns: float | None = None
    p50_ns: float | None = None
    p95_ns: float | None = None
    p99_ns: float | None = None


@dataclass(frozen=True)
class Figures:
    """Times are means per counted inference."""

    inferences: int
    inputs: str | None
    """The shapes of the inputs, if the inferences are labelled with them and all have the same."""
    latency: Latency
    """With profiling on."""
    unprofiled_latency: Latency | None
    cpu: Cpu | None
    starvation: float | None
    """The share of their time that its threads waited for a core, if that is so high that times mislead."""
    short_calls: ShortCalls | None
    """Those under the clock's step, if they are so many that the layers' times mislead."""
    overhead: float | None
    """The median, over iterations, of latency with profiling on over that with it off."""
    whole_ns: float
    """The rows' time plus unattributed time, which shares are fractions of. 0 if there are no shares."""
    unattributed_ns: float | None
    rows: tuple[Row, ...]
    folded: tuple[Row, ...]
    """The same, with one row for each set of repeats. Only layers, modules and kernels have repeats."""
    families: tuple[Row, ...]
    """Empty if no layer's family is known."""
    backends: tuple[Row, ...]
    occupancy: Occupancy
    totals: Totals
    training: Training | None
    tree: Node | None
    """None unless it was asked for, as is `folded_tree`."""
    folded_tree: Node | None

    @property
    def workloads(self) -> tuple[Workload, ...]:
        """The first of each row's."""
        return tuple(row.workloads[0] for row in self.rows if row.workloads)

    @property
    def unattributed_share(self) -> float | None:
        return (
            self.unattributed_ns / self.whole_ns
            if self.unattributed_ns is not None and self.whole_ns
            else None
        )


def compute_figures(measured: Measured, by: str, depth: int | None = None, *, tree: bool = False) -> Figures:
    """For any grouping but by inference."""
    profile, inferences = measured.profile, measured.inferences
    charged = measured.charged(by != "kernel")
    totals = charged.totals.by("workload")
    unattributed_ns = mean_ns(measured.unattributed_ns[measured.runs], inferences)
    whole_ns = int(totals["time_ns"].sum()) / max(inferences, 1) + (unattributed_ns or 0)
    whole_ns = whole_ns if measured.has_shares else 0
    per_run = None if measured.averaged else charged.per_run

    def rows_of(groups: Groups, *, spread: bool = True, own_runs: list[int] | None = None) -> dict[int, Row]:
        rows = make_rows(
            profile,
            totals,
            groups,
            per_run=per_run if spread else None,
            inferences=inferences,
            whole_ns=whole_ns,
            own_inferences=own_runs,
        )
        return mark_stalls(rows, groups, measured, per_run) if spread and per_run is not None else rows

    def side_table(of: str, *, spread: bool) -> tuple[Row, ...]:
        return tuple((rows if of == by else rows_of(group_workloads(profile, of), spread=spread)).values())

    groups = group_workloads(profile, by, depth)
    rows = rows_of(groups, own_runs=_inferences_by_process(measured) if by == "process" else None)
    cpu, starvation = measure_cpu(processes_of(measured)), find_starvation(processes_of(measured))
    # In a starved run, which member was slow is chance. So it is if they differ by a step of the clock.
    short_calls = find_short_calls(measured)
    least_ns = (
        math.inf if starvation else max(LEAST_SHARE * whole_ns, short_calls.hidden_ns if short_calls else 0)
    )
    folded = fold_rows(rows, groups, by, rows_of, sample_times(measured, per_run), least_ns)
    known = any(workload.family for row in rows.values() for workload in row.workloads)
    root = build_tree(measured, whole_ns) if tree else None
    inputs: list[Label | None] = measured.selection.descriptions.take(measured.runs).values_of(INPUTS)[0]
    return Figures(
        inferences=inferences,
        inputs=inputs[0] if len(inputs) == 1 and isinstance(inputs[0], str) else None,
        latency=latencies(measured, np.zeros(len(measured.runs), np.int32), 1)[0],
        unprofiled_latency=unprofiled_latency(measured, measured.runs),
        cpu=cpu,
        starvation=starvation,
        short_calls=short_calls,
        overhead=_overhead(processes_of(measured)),
        whole_ns=whole_ns,
        unattributed_ns=unattributed_ns,
        rows=tuple(rows.values()),
        folded=folded,
        families=side_table("family", spread=False) if known else (),
        backends=side_table("backend", spread=True),
        occupancy=measured.occupancy(measured.runs),
        totals=add_up(profile, totals, inferences),
        training=measure_training(measured),
        tree=root,
        folded_tree=root and fold_tree(root, whole_ns, least_ns),
    )


def processes_of(measured: Measured) -> list[Process]:
    """Those that the inferences ran in."""
    return [
        measured.profile.processes[place] for place in np.unique(measured.selection.process[measured.runs])
    ]


def mean_ns(values_ns: Ints, count: int) -> float | None:
    return int(values_ns.sum()) / count if count and (values_ns != UNKNOWN).all() else None


def latencies(measured: Measured, group: Ints, size: int) -> list[Latency]:
    """For each of `size` groups of the measured inferences."""
    duration_ns, count = measured.duration_ns, measured.selection.count[measured.runs]
    total_ns, runs = np.zeros((2, size), np.int64)
    np.add.at(total_ns, group, np.maximum(duration_ns, 0))
    np.add.at(runs, group, count)
    known = (runs > 0) & (np.bincount(group[duration_ns == UNKNOWN], minlength=size) == 0)
    quantiles_ns = percentiles(group, np.maximum(duration_ns, 0), size, (0.5, 0.95, 0.99)).T.tolist()
    return [
        Latency(
            total / its_runs,
            *(
                _timed_percentiles(measured, measured.runs[group == place])
                if measured.averaged
                else quantiles
            ),
        )
        if is_known
        else _stated_latency(measured, measured.runs[group == place])
        for place, (total, its_runs, is_known, quantiles) in enumerate(
            zip(total_ns.tolist(), runs.tolist(), known, quantiles_ns, strict=True)
        )
    ]


def _timed_percentiles(measured: Measured, runs: Ints) -> list[float]:
    """Where an engine gives only its layers' means, the harness has still timed each whole inference."""
    processes, selection = measured.profile.processes, measured.selection
    timed_ns = [processes[place].profiled_ns for place in selection.process[runs].tolist()]
    if [len(own) for own in timed_ns] != selection.count[runs].tolist():
        return []
    return list(np.quantile(np.concatenate(timed_ns), (0.5, 0.95, 0.99)).tolist())


def _stated_latency(measured: Measured, runs: Ints) -> Latency:
    """What other tools' files say of these inferences. Their means combine, and their percentiles do not."""
    processes, selection = measured.profile.processes, measured.selection
    stated = [processes[place].stated_latency_ns for place in selection.process[runs].tolist()]
    if len(stated) == 1:
        return Latency(*map(stated[0].get, ("mean", "p50", "p95", "p99")))
    if not stated or not all("mean" in each for each in stated):
        return Latency()
    return Latency(float(np.average([each["mean"] for each in stated], weights=selection.count[runs])))


def unprofiled_latency(measured: Measured, runs: Ints) -> Latency | None:
    if (values_ns := unprofiled_latencies(measured, runs)) is None:
        return None
    return summarise_latencies(values_ns)


def summarise_latencies(values_ns: Ints) -> Latency:
    return Latency(float(values_ns.mean()), *np.quantile(values_ns, (0.5, 0.95, 0.99)).tolist())


def section_rows(measured: Measured) -> list[Row]:
    """A row for each section, in their order. Its calls are inferences, and its time is their latency.

    Where the source gives no latency, the time is that of the layers.
    """
    sections, size = measured.sections, len(measured.sections.headings)
    runs = np.bincount(sections.of_run, measured.selection.count, size).astype(int).tolist()
    totals = with_rated_amounts(measured.charged(True).totals).by("section")
    sums = {entry["section"]: entry for entry in totals.entries()}
    nothing = dict.fromkeys(totals.values, 0)
    found = latencies(measured, sections.of_run, size)
    times_ns = [
        sums[place]["time_ns"] / runs[place] if latency.mean_ns is None and place in sums else latency.mean_ns
        for place, latency in enumerate(found)
    ]
    whole_ns = sum((time_ns or 0) * count for time_ns, count in zip(times_ns, runs, strict=True))
    return [
        Row(
            layer=heading.title,
            op=None,
            backend=None,
            guid=None,
            kind="inference",
            origins=(),
            calls=runs[place],
            time_ns=time_ns,
            share=time_ns * runs[place] / whole_ns if time_ns is not None and whole_ns else None,
            p50_ns=found[place].p50_ns,
            p95_ns=found[place].p95_ns,
            samples=0 if measured.averaged else runs[place],
            weight_bytes=None,
            output_bytes=None,
            **work_fields(sums.get(place, nothing), runs[place])
            | _known_work(sums.get(place, nothing), runs[place]),
        )
        for place, (heading, time_ns) in enumerate(zip(sections.headings, times_ns, strict=True))
    ]


def _known_work(sums: dict[str, int], runs: int) -> dict[str, Any]:
    """As in `Totals`, an inference's work is that of the layers whose work is known."""
    return {name: round(sums[name] / runs) for name in ("flops", "bytes") if sums[name]}


def _inferences_by_process(measured: Measured) -> list[int]:
    selection, processes = measured.selection, len(measured.profile.processes)
    if (selection.head == NONE).any():  # none is marked, so each process is part of one
        return [1] * processes
    runs = np.bincount(selection.process[measured.runs], selection.count[measured.runs], processes)
    return list(runs.astype(int).tolist())


def _overhead(processes: Sequence[Process]) -> float | None:
    """Each ratio is of two runs from turns side by side, so that the machine's drift cancels out.

    In a generation the runs are whole requests, whose ratio is that of neither phase.
    """
    plain = (p for p in processes if not p.unprofiled_first_token_ns)
    pairs = (pair for p in plain for pair in zip(p.profiled_ns, p.unprofiled_ns, strict=False))
    ratios = [on_ns / off_ns for on_ns, off_ns in pairs if off_ns]
    return statistics.median(ratios) if ratios else None
