"""What changed between two profiles, and how sure that is."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from wlprof.analysis.accuracy.result import Accuracy
from wlprof.analysis.budget import combine_verdicts
from wlprof.analysis.compare.changes import Change, by_size, find_odd_changes, find_repeats
from wlprof.analysis.compare.errors import attach_errors, find_odd_errors
from wlprof.analysis.compare.gate import (
    Gate,
    Outcome,
    judge_gate,
    note_unchecked_shapes,
    note_ungated_outputs,
)
from wlprof.analysis.compare.likeness import find_unlike_shapes, note_differences
from wlprof.analysis.compare.matching import OVERHEADS, Match, match
from wlprof.analysis.compare.mixes import find_unlike_mix
from wlprof.analysis.compare.sides import Side
from wlprof.analysis.compare.significance import Estimate, Samples, estimate
from wlprof.analysis.folding.outliers import LEAST_SHARE, Outlier
from wlprof.analysis.summary import Summary
from wlprof.data.notes import Code
from wlprof.data.tables import HEAVY_FAMILIES, Note, Process, Workload
from wlprof.errors import Error

PAIR = "pair"
"""The attribute that two processes share if they ran back to back, one for each side."""

_FEW_MATCHED = 0.8
_MOST_STALLS = 3


@dataclass(frozen=True)
class Difference:
    old: Summary
    new: Summary
    processes: tuple[int, int]
    paired: bool
    by_median: bool
    """Rows are of each process's median. Otherwise a side has one process, and they are means."""
    basis: str
    """What `latency` is of: "unprofiled latency", "profiled latency" or "the layers' total"."""
    statistic: str
    """What `medians_ns` are: "median", or "mean" where a side has only averages or fewer than three inferences."""
    medians_ns: tuple[float, float]
    latency: Estimate
    limits: tuple[Outcome, ...]
    """The gate's. It is empty if there is no gate."""
    matched: float
    rows: tuple[Change, ...]
    folded: tuple[Change, ...]
    """The same, with one row for each set of repeats."""
    notes: tuple[Note, ...]
    accuracy: Accuracy | None = None
    """None if the outputs were not compared."""

    @property
    def gate(self) -> str | None:
        return combine_verdicts(limit.verdict for limit in self.limits) if self.limits else None


def difference(
    old: Side,
    new: Side,
    *,
    same_profile: bool,
    threshold: float,
    gate: Gate,
    accuracy: Accuracy | None = None,
) -> Difference:
    """`threshold` is a percentage. `same_profile` says that a profile is compared with itself."""
    sides = old, new
    if {p.uid for p in old.processes} & {p.uid for p in new.processes} and not same_profile:
        raise Error("some runs are on both sides. Give each side only its own files.")
    hashes = {process.model_hash for side in sides for process in side.processes} - {None}
    matches = match(old.layers, new.layers, same_graph=len(hashes) < 2)
    both = [m for m in matches if m.old and m.new]
    if all(m.label in OVERHEADS for m in both):
        raise Error(
            f"the two sides share no layer (the old has '{old.layers[0].layer}', the new '{new.layers[0].layer}'). "
            "Are they runs of the same network?"
        )
    order = _pairing(old.processes, new.processes)

    def estimated(before: Samples, after: Samples) -> list[Estimate]:
        after = after[:, order] if len(order) > 1 else after
        return estimate(before, after, paired=bool(order), threshold=threshold / 100)

    basis, before, after = _latencies(old, new)
    (latency,) = estimated(before, after)
    # Medians keep one stalled iteration from topping the table. With no verdict to give, means agree with `report`.
    by_median = min(len(old.processes), len(new.processes)) > 1
    old_times, new_times = (
        side.medians(groups) if by_median else side.means(groups)
        for side, groups in ((old, [m.old for m in matches]), (new, [m.new for m in matches]))
    )
    rows = [
        _change(found, old, new, _typical(old_row), _typical(new_row), one)
        for found, old_row, new_row, one in zip(
            matches, old_times, new_times, estimated(old_times, new_times), strict=True
        )
    ]
    steady = rows = attach_errors(rows, matches, old.layers, accuracy)
    if not by_median:  # a mean may be one stall, so it says that, and members are compared by their medians
        rows = [_mark_stalls(row, found, old, new) for row, found in zip(rows, matches, strict=True)]
        medians = zip(
            old.medians([m.old for m in matches]), new.medians([m.new for m in matches]), strict=True
        )
        steady = [_with_times(row, *map(_typical, pair)) for row, pair in zip(rows, medians, strict=True)]
    folded = _fold(rows, steady, old_times, new_times, estimated)
    remainder = list(_remainder(old, new, rows, by_median))
    matched = min(
        sum(side.mean_ns[index] for indices in taken for index in indices) / (sum(side.mean_ns) or 1)
        for side, taken in ((old, [m.old for m in both]), (new, [m.new for m in both]))
    )
    return Difference(
        old=old.summary,
        new=new.summary,
        processes=(len(old.processes), len(new.processes)),
        paired=bool(order),
        by_median=by_median,
        basis=basis,
        statistic="median" if all(side.has_medians for side in sides) else "mean",
        medians_ns=(_typical(before), _typical(after)),
        latency=latency,
        limits=judge_gate(gate, old, new, latency, accuracy, paired=bool(order)),
        matched=matched,
        rows=tuple(sorted([*rows, *remainder], key=by_size)),
        folded=tuple(sorted([*folded, *remainder], key=by_size)),
        notes=(
            *note_ungated_outputs(gate, accuracy),
            *note_unchecked_shapes(gate, old, new),
            *_notes(old, new, latency, matched),
            *(accuracy.notes if accuracy else ()),
        ),
        accuracy=accuracy,
    )


def _mark_stalls(row: Change, found: Match, old: Side, new: Side) -> Change:
    sides = [
        name
        for name, side, own in (("old", old, found.old), ("new", new, found.new))
        if side.stalled & set(own)
    ]
    stalls = (Outlier("stall", (row.layer,), f"one stall raises the {name} mean") for name in sides)
    return replace(row, outliers=tuple(stalls))


def _with_times(row: Change, old_ns: float, new_ns: float) -> Change:
    return replace(row, old_ns=old_ns, new_ns=new_ns, ratio=new_ns / old_ns if old_ns and new_ns else None)


def _fold(
    rows: Sequence[Change],
    steady: Sequence[Change],
    old_times: Samples,
    new_times: Samples,
    estimated: Callable[[Samples, Samples], list[Estimate]],
) -> list[Change]:
    """A folded row's times are the sums of its members', and its verdict is of those sums, process by process."""
    found = find_repeats(rows)
    inside = {place for siblings in found for place in siblings.places}
    single = [place for place in range(len(rows)) if place not in inside]
    folded = [replace(rows[place], repeats=1) for place in single]
    # The single rows keep their verdicts, and are here so that the correction is for all of the table's rows.
    groups = [*(list(siblings.places) for siblings in found), *([place] for place in single)]
    before, after = (
        np.array([times[group].sum(axis=0) for group in groups]) for times in (old_times, new_times)
    )
    least_ns = LEAST_SHARE * sum(row.old_ns or 0 for row in rows)
    for siblings, one in zip(found, estimated(before, after), strict=False):
        members = [rows[place] for place in siblings.places]
        first = members[0]
        stalls = [
            replace(stall, text=f"{stall.text} of {name}")
            for member, name in zip(members, siblings.short_names, strict=True)
            for stall in member.outliers
        ]
        odd = find_odd_changes(
            [steady[place] for place in siblings.places],
            siblings.short_names,
            tested=one.interval is not None,
            least_ns=least_ns,
        )
        folded.append(
            Change(
                siblings.label,
                None if first.old_ns is None else sum(member.old_ns or 0 for member in members),
                None if first.new_ns is None else sum(member.new_ns or 0 for member in members),
                one.ratio,
                one.interval,
                first.verdict if first.verdict in ("added", "removed") else one.verdict,
                backends=first.backends if len({member.backends for member in members}) == 1 else None,
                precisions=first.precisions if len({member.precisions for member in members}) == 1 else None,
                repeats=len(members),
                members=tuple(members),
                outliers=(*odd, *find_odd_errors(members, siblings.short_names), *stalls[:_MOST_STALLS]),
                errors=tuple(score for member in members for score in member.errors),
            )
        )
    return folded


def _typical(samples: Samples) -> float:
    """The geometric mean, which is what the ratio is of."""
    return float(np.exp(np.log(samples).mean()) if samples.size > 1 and samples.all() else samples.mean())


def _pairing(old: Sequence[Process], new: Sequence[Process]) -> list[int]:
    """For each old process, the new one that ran beside it. Empty unless all have one."""
    places = {process.attributes.get(PAIR): place for place, process in enumerate(new)}
    wanted = [process.attributes.get(PAIR) for process in old]
    whole = None not in places and len(new) == len(places) == len(wanted) and set(wanted) == set(places)
    return [places[key] for key in wanted] if whole else []


def _latencies(old: Side, new: Side) -> tuple[str, Samples, Samples]:
    for basis, measure in (("unprofiled latency", Side.unprofiled), ("profiled latency", Side.profiled)):
        if (before := measure(old)) is not None and (after := measure(new)) is not None:
            return basis, before, after
    return "the layers' total", old.medians([range(len(old.layers))]), new.medians([range(len(new.layers))])


def _change(found: Match, old: Side, new: Side, old_ns: float, new_ns: float, estimated: Estimate) -> Change:
    if not found.old:
        return Change(found.label, None, new_ns, None, None, "added", workload=_main(new, found.new))
    if not found.new:
        return Change(found.label, old_ns, None, None, None, "removed", workload=_main(old, found.old))

    def moved(describe: Callable[[Workload], str | None]) -> tuple[str, str] | None:
        before, after = (
            describe(_main(side, indices)) for side, indices in ((old, found.old), (new, found.new))
        )
        return (before, after) if before and after and before != after else None

    return Change(
        found.label,
        old_ns,
        new_ns,
        **vars(estimated),
        backends=moved(lambda workload: workload.backend),
        precisions=moved(lambda workload: workload.precision),
        workload=_main(new, found.new),
    )


def _main(side: Side, indices: Sequence[int]) -> Workload:
    return side.layers[
        max(indices, key=lambda index: (side.layers[index].family in HEAVY_FAMILIES, side.mean_ns[index]))
    ]


def _remainder(old: Side, new: Side, rows: Sequence[Change], by_median: bool) -> Iterator[Change]:
    """What makes the rows add up to the profiled latency: unattributed time, waits less overlap, and, as
    medians do not add, the difference between their sum and the latency's."""
    rest = []
    for side, times in ((old, [row.old_ns for row in rows]), (new, [row.new_ns for row in rows])):
        if (latencies := side.profiled()) is None or (mean_ns := side.summary.latency.mean_ns) is None:
            return
        rest.append((_typical(latencies) if by_median else mean_ns) - sum(ns or 0 for ns in times))
    yield Change("(in no layer)", rest[0], rest[1], None, None, "inconclusive", remainder=True)


def _notes(old: Side, new: Side, latency: Estimate, matched: float) -> Iterator[Note]:
    if min(len(old.processes), len(new.processes)) < 2:
        if not _pairing(old.processes, new.processes):
            remedy = (
                "compare the models themselves, profiles made with `wlprof run --processes 10`, or folders with a "
                "file per run"
            )
        elif all(process.model_hash for side in (old, new) for process in side.processes):
            remedy = "use more --processes"
        else:
            remedy = "save the module as a .pt2 or .onnx file, and use more processes"
        yield Note(
            Code.ONE_PROCESS,
            f"A side has only one process, so a change cannot be told from noise. For a verdict, {remedy}.",
        )
    elif latency.verdict == "inconclusive":
        yield Note(
            Code.NOISY, "The runs vary too much for a verdict. Use more processes, or a quieter machine."
        )
    yield from note_differences(old, new)
    if not find_unlike_shapes(old, new) and (mix := find_unlike_mix(old, new)) and mix.moves_latency:
        yield Note(
            Code.DIFFERENT_MIX,
            f"The sides ran unlike mixes, which moves every figure here: {mix.how}. Compare one kind with --where.",
        )
    if matched < _FEW_MATCHED:
        yield Note(Code.FEW_MATCHED, f"Only {matched:.0%} of the time is in layers that both sides have.")
    shared = [n for n in old.summary.all_notes if n.code == Code.SAMPLE_TIMED and n in new.summary.all_notes]
    yield from shared
    for name, side in (("Old", old), ("New", new)):
        for note in (note for note in side.summary.all_notes if note not in shared):
            whose = f"{name}, against itself" if note.code == Code.CHECK_PASSED else name
            yield Note(note.code, f"{whose}: {note.message}")
    if any(note.code == Code.CHECK_PASSED for side in (old, new) for note in side.summary.all_notes):
        yield Note(
            Code.CHECK_IS_PER_SIDE,
            "--check tests each side against itself, in an independent run of its own model. It does not say "
            "that the new outputs are like the old: --min-sqnr tests that.",
        )
