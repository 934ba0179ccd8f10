"""The gate: a list of limits, each with a verdict and a reason. It passes only if all of them do.

A new kind of limit is a field of `Gate`, and a function that `judge_gate` calls for its `Outcome`.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace

from wlprof.analysis.accounting.usage import find_starvation
from wlprof.analysis.accuracy.noise import MAX_SQNR_DB
from wlprof.analysis.accuracy.result import Accuracy
from wlprof.analysis.budget import Budget, check_budget, judge_budget
from wlprof.analysis.compare.counts import QUANTITIES, Count, CountLimit, check_count_limit
from wlprof.analysis.compare.likeness import can_compare_shapes, find_other_hardware, find_unlike_shapes
from wlprof.analysis.compare.mixes import find_unlike_mix
from wlprof.analysis.compare.sides import Side
from wlprof.analysis.compare.significance import Estimate, count_processes_needed, find_own_margin, judge_rise
from wlprof.data.notes import Code
from wlprof.data.tables import Note
from wlprof.errors import Error

DIFFERENCES = ("shapes", "machine", "device", "options", "outputs")
"""What a gate does not accept between the sides, unless it is told to."""

_RISES = {"passed": "not more than", "failed": "more than", "inconclusive": "cannot tell if more than"}
_USUAL_PROCESSES = 10


@dataclass(frozen=True, kw_only=True)
class Gate:
    """The limits that were asked for. It is false if there are none."""

    fail_above: float | None = None
    """A percentage."""
    budget: Budget = ()
    counts: tuple[CountLimit, ...] = ()
    min_sqnr: float | None = None
    """In dB, for the worst output."""
    allowed: frozenset[str] = frozenset()
    """Those of `DIFFERENCES` that are meant."""

    def __bool__(self) -> bool:
        return any(getattr(self, f.name) != f.default for f in fields(self) if f.name != "allowed")


@dataclass(frozen=True)
class Outcome:
    """How the new side did against one limit."""

    name: str
    """"latency", a percentile such as "p95", "sqnr", or one of `QUANTITIES`."""
    verdict: str
    """"passed", "failed" or "inconclusive"."""
    reason: str
    """For people. It reads on from the verdict and a colon."""
    value: float | None
    limit: float | None
    """In the unit of `value`: a ratio for "latency", nanoseconds for a percentile, dB for "sqnr", else a count."""
    needs_runs: bool = False
    """It is inconclusive, and more processes could settle it."""


def make_gate(
    *,
    fail_above: float | None,
    budget: Mapping[str, float] | None,
    counts: Mapping[str, object],
    allow_different: str | Iterable[str] | None,
    min_sqnr: float | None = None,
) -> Gate:
    """Checks what a caller gave. `counts` has a limit, or None, by the names in `QUANTITIES`."""
    given = allow_different or ()
    names = given if isinstance(given, Iterable) and not isinstance(given, str) else str(given).split(",")
    allowed = frozenset(str(name).strip().lower() for name in names)
    if unknown := allowed.difference(DIFFERENCES):
        raise Error(f"--allow-different cannot be '{min(unknown)}'. Choose from {', '.join(DIFFERENCES)}.")
    if min_sqnr is not None and (not isinstance(min_sqnr, int | float) or not math.isfinite(min_sqnr)):
        raise Error(f"min_sqnr must be a number of dB, not {min_sqnr!r}.")
    return Gate(
        fail_above=fail_above,
        budget=check_budget(budget),
        counts=tuple(check_count_limit(name, limit) for name, limit in counts.items() if limit is not None),
        min_sqnr=min_sqnr,
        allowed=allowed,
    )


def refuse_unlike_shapes(gate: Gate, old: Side, new: Side) -> None:
    if not gate or "shapes" in gate.allowed:
        return
    if unlike := find_unlike_shapes(old, new):
        raise Error(
            f"the sides ran on unlike shapes ({unlike}), so a gate would say nothing of the change. Run both on "
            "the same, or add --allow-different shapes if the difference is meant."
        )
    if gate.fail_above is not None and (mix := find_unlike_mix(old, new)) and mix.moves_latency:
        raise Error(
            f"the sides ran unlike mixes of inferences ({mix.how}), so a gate would judge the mix and not the "
            "change. Gate one kind at a time with --where, or add --allow-different shapes if that is meant."
        )


def note_unchecked_shapes(gate: Gate, old: Side, new: Side) -> Iterator[Note]:
    if gate and "shapes" not in gate.allowed and not can_compare_shapes(old, new):
        yield Note(
            Code.UNCHECKED_SHAPES,
            "A side does not tell its inputs' shapes, so the gate could not check that both ran on the same.",
        )


def note_ungated_outputs(gate: Gate, accuracy: Accuracy | None) -> Iterator[Note]:
    if gate and gate.min_sqnr is None and accuracy is not None and accuracy.differs_badly:
        yield Note(
            Code.UNGATED_OUTPUTS,
            "The outputs DIFFER BADLY, and the gate did not judge them. Add --min-sqnr to gate on them.",
        )


def judge_gate(
    gate: Gate, old: Side, new: Side, latency: Estimate, accuracy: Accuracy | None, *, paired: bool
) -> tuple[Outcome, ...]:
    """`paired` says that the sides' processes alternated, and so met the same load."""
    refuse_unlike_shapes(gate, old, new)
    return (
        *_judge_rise(gate, old, new, latency, paired),
        *_judge_budget(gate.budget, new),
        *(_judge_count(limit, old, new, "shapes" in gate.allowed) for limit in gate.counts),
        *judge_accuracy(gate, accuracy),
    )


def find_obstacle(gate: Gate, old: Side, new: Side) -> str | None:
    """Why the sides' times say nothing of the change, however often they run."""
    for name, how in find_other_hardware(old, new).items():
        if name not in gate.allowed:
            return (
                f"the sides ran on different {'CPUs' if name == 'machine' else 'devices'} ({how}). Compare the "
                f"models themselves, or add --allow-different {name} if that is meant"
            )
    return None


def note_few_processes(gate: Gate, stored: Side, name: str) -> Note | None:
    """If a side that cannot be run again is too uncertain for an unchanged model ever to pass."""
    if gate.fail_above is None:
        return None
    processes, limit = len(stored.processes), gate.fail_above / 100
    if processes < 2:
        why, needed = f"one process, so a gate of {gate.fail_above:g}% can never be decided", 0
    elif limit and (margin := find_own_margin(stored.latencies())) > math.log1p(limit):
        why = (
            f"{processes} processes, which leave its latency uncertain by {math.expm1(margin):.1%}, "
            f"so an unchanged model can never pass a gate of {gate.fail_above:g}%"
        )
        needed = count_processes_needed(stored.latencies(), limit)
    else:
        return None
    needed = max(needed, _USUAL_PROCESSES)
    are_files = all(p.unprofiled_ns and (p.model_hash or p.engine != "torch") for p in stored.processes)
    remedy = (
        f"Save it again with `wlprof run MODEL --processes {needed} -o FILE`, or compare the models themselves."
        if are_files
        else f"Run its program {needed} times, save each run's profile into one folder, and give that folder."
    )
    code = Code.ONE_PROCESS if processes < 2 else Code.FEW_PROCESSES
    return Note(code, f"The {name} side has {why}. {remedy}")


def settle_by_stored_side(gate: Gate, outcome: Outcome, stored: Side) -> Outcome:
    """No runs of the other side can help where the stored side's own uncertainty reaches the limit."""
    if outcome.name != "latency" or not outcome.needs_runs or not note_few_processes(gate, stored, "stored"):
        return outcome
    gap = abs(math.log(outcome.value / outcome.limit)) if outcome.value and outcome.limit else 0
    return replace(outcome, needs_runs=gap > find_own_margin(stored.latencies()))


def withhold_pass(outcomes: Sequence[Outcome]) -> tuple[Outcome, ...]:
    """A gate that was interrupted can fail, but not pass: what did not run might have failed it."""
    if any(one.verdict != "passed" for one in outcomes):
        return tuple(outcomes)
    return tuple(
        replace(one, verdict="inconclusive", reason=f"interrupted. Until then: {one.reason}")
        for one in outcomes
    )


def _judge_rise(gate: Gate, old: Side, new: Side, latency: Estimate, paired: bool) -> Iterator[Outcome]:
    if gate.fail_above is None:
        return
    obstacle = find_obstacle(gate, old, new)
    if not obstacle and not paired and "machine" not in gate.allowed:
        obstacle = _doubt_starved_baseline(old, new, latency, gate.fail_above / 100)
    verdict = "inconclusive" if obstacle else judge_rise(latency, gate.fail_above / 100)
    reason = f"{_RISES[verdict]} {gate.fail_above:g}% slower" + (f", as {obstacle}" if obstacle else "")
    needs_runs = verdict == "inconclusive" and not obstacle
    yield Outcome("latency", verdict, reason, latency.ratio, 1 + gate.fail_above / 100, needs_runs)


def _doubt_starved_baseline(old: Side, new: Side, latency: Estimate, limit: float) -> str | None:
    """If the rise is within `limit` only thanks to the time in which the old side waited for a core."""
    before, after = (find_starvation(side.processes) or 0 for side in (old, new))
    strict_limit = (1 + limit) * (1 - before) / (1 - after) - 1
    if judge_rise(latency, limit) != "passed" or judge_rise(latency, strict_limit) == "passed":
        return None
    return (
        f"the old side was starved of CPU for {before:.0%} of its time, which can hide a rise. Measure it again "
        "on an idle machine, or add --allow-different machine if that is meant"
    )


def _judge_budget(budget: Budget, new: Side) -> Iterator[Outcome]:
    for one in judge_budget(budget, new.list_unprofiled()):
        needs_runs = one.verdict == "inconclusive" and one.runs > 0
        reason = one.reason
        if not one.runs and any(process.unprofiled_ns for process in new.processes):
            reason = (
                f"{one.limit.name} is unknown: unprofiled runs have no labels, so --where cannot choose some"
            )
        elif not one.runs:
            reason += ". Give the model as the new side, or a profile from `wlprof run`"
        yield Outcome(one.limit.name, one.verdict, reason, one.measured_ns, one.limit.limit_ns, needs_runs)


def judge_accuracy(gate: Gate, accuracy: Accuracy | None) -> Iterator[Outcome]:
    """What was not measured never passes."""
    if (least := gate.min_sqnr) is None:
        return
    if accuracy is None:
        yield Outcome(
            "sqnr", "inconclusive", "SQNR is unknown, as the outputs were not compared", None, least
        )
        return
    verdict, doubt = accuracy.judge(least, may_lack_outputs="outputs" in gate.allowed)
    if (worst := accuracy.worst) is None:
        reason = f"SQNR is unknown, as {doubt}"
    else:
        if worst.sqnr_db is None:
            reason = f"output '{worst.name}' has no SQNR: {worst.problem}"
        elif worst.sqnr_db == MAX_SQNR_DB >= least:
            reason = f"output '{worst.name}' is equal on both sides"
        else:
            is_close = worst.sqnr_db != least and abs(worst.sqnr_db - least) < 0.1
            reason = (
                f"SQNR of '{worst.name}' {worst.sqnr_db:.{4 if is_close else 1}f} dB, "
                f"{'at least' if worst.sqnr_db >= least else 'under'} {least:g} dB"
            )
        if not worst.problem and (accuracy.generated or accuracy.examples):
            reason += f", on {'example' if accuracy.examples else 'generated'} inputs"
        reason += f", but {doubt}" if doubt else ""
    if doubt and not accuracy.judge(least, may_lack_outputs=True).doubt:
        reason += ". Add --allow-different outputs if that is meant"
    yield Outcome("sqnr", verdict, reason, accuracy.sqnr_db, least)


def _judge_count(limit: CountLimit, old: Side, new: Side, any_mix: bool) -> Outcome:
    quantity = QUANTITIES[limit.name]
    if limit.kind == "most":
        before, after = Count(0), quantity.count_largest(new)
    else:
        before, after = quantity.count_old(old, new), quantity.count(new)
    most = None if before.value is None else limit.resolve(before.value)
    if limit.kind != "most" and quantity.is_mean and not any_mix and (mix := find_unlike_mix(old, new)):
        reason = f"{quantity.title}: {mix.how}. Gate one kind at a time with --where"
        return Outcome(limit.name, "inconclusive", reason, after.value, most)
    # A count that lacks a part is too low. So it can show that the new side is over, or the old one high enough.
    over = after.value is not None and most is not None and after.value > most
    doubts = [("old", before)] if over else [("new", after), *[("old", before)] * (most is None)]
    doubt = next((f"the {name} side {count.lacks}" for name, count in doubts if count.lacks), None)
    if after.value is None or before.value is None or most is None:
        return Outcome(limit.name, "inconclusive", f"{quantity.title}: {doubt}", after.value, most)
    spell = quantity.spell
    if after.value != most and spell(after.value) == spell(most):
        spell = quantity.spell_exactly
    figures = spell(after.value) if limit.kind == "most" else f"{spell(before.value)} -> {spell(after.value)}"
    if doubt:
        return Outcome(
            limit.name, "inconclusive", f"{quantity.title} {figures}, but {doubt}", after.value, most
        )
    reason = f"{quantity.title} {figures}, {'over' if over else 'within'} {spell(most)}"
    return Outcome(limit.name, "failed" if over else "passed", reason, after.value, most)
