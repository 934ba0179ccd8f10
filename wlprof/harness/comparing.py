"""Runs a comparison: as many processes as it takes, and none that cannot change the answer."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from wlprof.analysis.accuracy.result import Accuracy
from wlprof.analysis.budget import count_runs_needed
from wlprof.analysis.compare.difference import Difference, difference
from wlprof.analysis.compare.gate import (
    Gate,
    find_obstacle,
    note_few_processes,
    refuse_unlike_shapes,
    settle_by_stored_side,
    withhold_pass,
)
from wlprof.analysis.compare.sides import Side
from wlprof.analysis.summary import View
from wlprof.data.notes import Code
from wlprof.data.profile import Profile
from wlprof.data.tables import Note
from wlprof.errors import CheckError, Error
from wlprof.harness import interrupts
from wlprof.harness.accuracy import Reference, refuse_bad_samples
from wlprof.harness.alternating import Alternation
from wlprof.harness.baseline import follow_baseline, spell_options
from wlprof.harness.job import Job

ACCURACY_LEVELS = ("layers", "outputs", "none")

_NAMES = ("old", "new")
_MEANT_BY = {
    "shapes": {"shapes", "dims", "inputs", "prompt", "generate", "signature"},
    "device": {"engine", "backends", "providers", "provider_options", "device"},
}

logger = logging.getLogger("wlprof")


@dataclass(frozen=True)
class Model:
    """A side that is to be run."""

    job: Job
    given: Mapping[str, Any]
    """The options that the caller gave, from which `job` was made."""
    own: frozenset[str]
    """Which of them are for this side only."""


@dataclass(frozen=True)
class Plan:
    view: View
    threshold: float
    gate: Gate
    processes: int
    max_processes: int
    accuracy: str
    """Where values are compared: one of `ACCURACY_LEVELS`."""


class _Steps:
    """One count of progress, for the timed runs and for the runs over a folder of samples."""

    def __init__(self, progress: Callable[[int, int], object] | None, sample_runs: int) -> None:
        self._progress, self._sample_runs = progress, sample_runs
        self._timed, self._sampled = (0, 0), 0

    def count_timed(self, done: int, total: int) -> None:
        self._timed = done, total
        if self._progress is not None:
            self._progress(done + self._sampled, total + self._sample_runs)

    def count_sample(self) -> None:
        if self._sampled < self._sample_runs:
            self._sampled += 1
            self.count_timed(*self._timed)


def run_comparison(
    sides: Sequence[Model | Profile], plan: Plan, progress: Callable[[int, int], object] | None
) -> tuple[Difference, bool]:
    """Also tells whether Ctrl-C cut the runs short."""
    stored = {
        n: Side.of(s, n, plan.view) for n, s in zip(_NAMES, sides, strict=True) if isinstance(s, Profile)
    }
    plan = replace(plan, gate=_allow_what_was_asked(plan.gate, sides))
    doubts = [note for name, side in stored.items() if (note := note_few_processes(plan.gate, side, name))]
    if len(stored) == len(sides):
        found = difference(
            *stored.values(), same_profile=sides[0] == sides[1], threshold=plan.threshold, gate=plan.gate
        )
        return _add_notes(found, [*doubts, *_note_stored_side(found, plan)]), False
    for note in doubts:  # now, and not only after minutes of runs
        logger.warning("wlprof: %s", note.message)
    if stored and plan.gate.min_sqnr is not None:
        logger.warning("wlprof: The gate cannot pass, as --min-sqnr needs a model on each side.")
    baseline = next(iter(stored.values()), None)
    if baseline is not None and len(baseline.processes) < 2 and doubts and not plan.gate.budget:
        plan = replace(plan, processes=1)

    def read(profiles: Sequence[Profile]) -> tuple[Side, Side]:
        old, new = (stored.get(n) or Side.of(p, n, plan.view) for n, p in zip(_NAMES, profiles, strict=True))
        return old, new

    unscored = [
        side.job for side in sides if isinstance(side, Model) and not stored and plan.accuracy != "none"
    ]
    if plan.gate.min_sqnr is not None:
        refuse_bad_samples(unscored)
    steps = _Steps(progress, sum(len(job.samples) for job in unscored))
    alternation, notes = _start_alternation(sides, baseline, plan, steps.count_timed)
    processes = plan.processes
    if plan.gate or plan.view.where:  # unlike shapes, or a filter that matches nothing, are refused now
        first = read(alternation.extend_to(1, planned=processes))
        refuse_unlike_shapes(plan.gate, *first)
        if plan.gate.fail_above is not None and (obstacle := find_obstacle(plan.gate, *first)):
            logger.warning("wlprof: The gate cannot pass, as %s.", obstacle)
    old, new = read(alternation.extend_to(processes))
    interrupted, accuracy = _is_interruption(alternation.stopped), None
    if unscored and not interrupted:  # before any further rounds, which a failed limit on it makes needless
        accuracy, lacking = _measure_accuracy(unscored, plan, steps)
        notes += lacking
        interrupted = any(map(_is_interruption, [*lacking, *(accuracy.notes if accuracy else ())]))
    while True:
        found = difference(
            old, new, same_profile=False, threshold=plan.threshold, gate=plan.gate, accuracy=accuracy
        )
        if (
            interrupted
            or alternation.stopped
            or alternation.runs_here
            or processes >= plan.max_processes
            or not _needs_runs(found, plan.gate, stored)
        ):
            break
        processes = min(math.ceil(1.5 * processes), plan.max_processes)  # few looks, as each can err
        old, new = read(alternation.extend_to(processes))
    notes += _note_stored_side(found, plan) if stored else []
    if interrupted := interrupted or _is_interruption(alternation.stopped) or interrupts.has_come():
        found = replace(found, limits=withhold_pass(found.limits))
    return _add_notes(found, [*doubts, *notes]), interrupted


def _is_interruption(note: Note | None) -> bool:
    return note is not None and note.code == Code.INTERRUPTED


def _measure_accuracy(jobs: Sequence[Job], plan: Plan, steps: _Steps) -> tuple[Accuracy | None, list[Note]]:
    """Nothing that goes wrong here loses the times. Without a result, a note says why."""
    old, new = jobs
    try:
        with Reference(old, steps.count_sample) as reference:
            gated = plan.gate.min_sqnr is not None
            return reference.score(new, layers=plan.accuracy == "layers", gated=gated), []
    except Error as error:
        return None, [Note(Code.NO_ACCURACY, f"The outputs were not compared: {error}")]
    except KeyboardInterrupt:
        return None, [Note(Code.INTERRUPTED, "Interrupted before the outputs were compared.")]


def _note_stored_side(found: Difference, plan: Plan) -> list[Note]:
    """Only where the outputs matter: there is a limit on them, or the model is known to have changed."""
    old, new = ({p.model_hash for p in side.processes} - {None} for side in (found.old, found.new))
    if plan.gate.min_sqnr is None and not (old and new and old != new and plan.accuracy != "none"):
        return []
    message = "The outputs were not compared, as a profile holds none. For accuracy, compare the two models."
    return [Note(Code.NO_ACCURACY, message)]


def _allow_what_was_asked(gate: Gate, sides: Sequence[Model | Profile]) -> Gate:
    """An option for one side alone, such as --new-backend, says that the difference it makes is meant."""
    own = {name for side in sides if isinstance(side, Model) for name in side.own}
    return replace(
        gate, allowed=gate.allowed | {what for what, options in _MEANT_BY.items() if own & options}
    )


def _start_alternation(
    sides: Sequence[Model | Profile],
    baseline: Side | None,
    plan: Plan,
    progress: Callable[[int, int], object] | None,
) -> tuple[Alternation, list[Note]]:
    def start(runs: Sequence[Job | Profile], notes: list[Note]) -> tuple[Alternation, list[Note]]:
        runs, more = _make_room_for_budget(runs, plan)
        alternation = Alternation(runs, progress)
        if baseline is not None:  # whose options the model may not run with
            alternation.extend_to(1, planned=plan.processes)
        return alternation, notes + more

    def with_job(job: Job | None) -> list[Job | Profile]:
        return [job or side.job if isinstance(side, Model) else side for side in sides]

    if baseline is None:
        return start(with_job(None), [])
    (model,) = (side for side in sides if isinstance(side, Model))
    strict = bool(plan.gate) and "options" not in plan.gate.allowed
    job, notes = follow_baseline(
        model.job, model.given, baseline.processes, baseline.list_inputs(), strict=strict
    )
    try:
        return start(with_job(job), notes)
    except Error as error:
        if isinstance(error, CheckError) or not (flags := spell_options(job, model.job)):
            raise
        if plan.gate:
            raise Error(f"{error} It ran as the stored side did, with {flags}.") from error
        note = Note(Code.BASELINE_LEFT_OUT, f"The model does not run with the stored side's {flags}: {error}")
        return start(with_job(replace(model.job, default_shapes=job.default_shapes)), [note])


def _make_room_for_budget(
    runs: Sequence[Job | Profile], plan: Plan
) -> tuple[list[Job | Profile], list[Note]]:
    """Both models get the iterations that the new one needs, so that they stay alike."""
    needed = count_runs_needed(plan.gate.budget)
    iterations = math.ceil(needed / plan.processes) + plan.view.skip
    if not needed or not isinstance(new := runs[-1], Job) or new.iterations >= iterations:
        return list(runs), []
    message = (
        f"Each process ran {iterations:,} iterations, as {plan.gate.budget[-1].name} needs {needed:,} runs."
    )
    return (
        [
            replace(run, iterations=max(run.iterations, iterations)) if isinstance(run, Job) else run
            for run in runs
        ],
        [Note(Code.MORE_ITERATIONS, message)],
    )


def _needs_runs(found: Difference, gate: Gate, stored: Mapping[str, Side]) -> bool:
    limits = found.limits
    if "new" in stored:  # only the rise in latency depends on the old side's runs
        limits = tuple(limit for limit in limits if limit.name == "latency")
    for side in stored.values():
        limits = tuple(settle_by_stored_side(gate, limit, side) for limit in limits)
    return found.gate == "inconclusive" and any(limit.needs_runs for limit in limits)


def _add_notes(found: Difference, notes: Sequence[Note]) -> Difference:
    """They come first. One that has the code of a general note says more, and takes its place."""
    codes = {note.code for note in notes}
    return replace(found, notes=(*notes, *(note for note in found.notes if note.code not in codes)))
