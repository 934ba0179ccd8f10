"""Runs a sweep in workers: every configuration once, and then rounds of those that can still win."""

import itertools
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from wlprof.analysis.budget import count_runs_needed
from wlprof.analysis.compare.gate import Gate
from wlprof.analysis.sweep.outcome import Outcome, note_race, note_some_trials, note_unsaved
from wlprof.analysis.sweep.race import LEAST_PROCESSES, Race, reword_sides
from wlprof.analysis.sweep.scaling import (
    Scaling,
    Series,
    find_slowed,
    list_series,
    measure_scaling,
    time_plain_run,
)
from wlprof.analysis.sweep.trials import (
    NOT_RUN,
    VARIANT,
    Configuration,
    Trial,
    find_fixed_batches,
    list_swept_axes,
)
from wlprof.data.notes import Code
from wlprof.data.profile import Profile
from wlprof.data.tables import Note
from wlprof.errors import Error
from wlprof.harness.errands import send_on_errand
from wlprof.harness.job import Job
from wlprof.harness.recipes import write_recipe
from wlprof.harness.sweep_scores import SampleError, Scorer, is_exact
from wlprof.harness.unprofiled import time_unprofiled
from wlprof.harness.workers import run_in_worker

FIRST_TIMED_NS, LATER_TIMED_NS = 400_000_000, 1_000_000_000
"""The least that is timed in a configuration's first process, and in each later one.

A shared machine has slow and quick spells of some tenths of a second, which can hold all 20 runs of a quick model.
"""

_USUAL_FINALISTS = 3  # for the progress bar, until the first round tells
_LEAST_PROFILED, _PROFILED_NS = 5, 200_000_000  # iterations, and the time that more of them may fill
_MORE_PROFILES = 3  # of one that was slowed
_MOST_REASONS = 5
_OF_THE_REFERENCE = (
    Code.GENERATED_ACCURACY,
    Code.EXAMPLE_ACCURACY,
    Code.INPUTS_FILLED_IN,
    Code.RANDOM_OUTPUTS,
    Code.FIRST_PASS_ACCURACY,
)
_OTHER_SIZES = (
    " Exports of different fixed sizes cannot be given the same inputs. Test the accuracy of one size with "
    "`wlprof compare`, and sweep without --min-sqnr."
)


class Sweeper:
    """Use it for one `run`. A place is an index into the grid."""

    def __init__(
        self,
        grid: Sequence[tuple[Configuration, Job | Error]],
        limits: Gate,
        *,
        processes: int,
        scaling: bool,
        fixed_iterations: bool,
        items: str | int | None,
        progress: Callable[[int, int], object] | None,
    ) -> None:
        self._limits, self._processes, self._scaling, self._progress = limits, processes, scaling, progress
        self._fixed_iterations = fixed_iterations
        self._jobs = {place: job for place, (_, job) in enumerate(grid) if isinstance(job, Job)}
        self._trials = [Trial(own, error=None if isinstance(job, Job) else str(job)) for own, job in grid]
        self._scalings: list[Scaling] = []
        self._notes: list[Note] = []
        self._own_notes: dict[Note, set[int]] = defaultdict(set)
        self._items = items
        self._reference: str | None = None
        self._done = self._planned = 0

    def run(self, inputs: Any) -> Outcome:
        """Ctrl-C keeps the processes that have finished. `inputs` are as the caller gave them, for the recipe."""
        start_s, interrupted = time.monotonic(), False
        try:
            self._run_first_round()
            self._run_later_rounds()
            self._profile_series()
            self._plan(0)
        except KeyboardInterrupt:
            if not any(trial.is_measured for trial in self._trials):
                raise
            interrupted = True
            self._trials = [self._mark_interrupted(trial) for trial in self._trials]
            self._settle_items()
            is_open = any(t.error == NOT_RUN for t in self._trials) or self._judge().choose_next(
                self._processes
            )
            when = "so the winner is only the best so far" if is_open else "when the timing was complete"
            timed = sum(len(trial.processes) for trial in self._trials)
            message = f"Interrupted after timing {timed:,} process{'es' * (timed != 1)}, {when}."
            self._notes.append(Note(Code.INTERRUPTED, message))
        self._refuse_total_failure()
        race = self._judge()
        recipe = None if race.leader is None else write_recipe(self._jobs[race.leader], inputs)
        own_notes = note_some_trials(self._trials, self._own_notes)
        notes = tuple(dict.fromkeys([*note_race(race), *own_notes, *self._notes, *note_unsaved(recipe)]))
        tokens = next((job.generate for job in self._jobs.values()), None)
        elapsed_s = time.monotonic() - start_s
        return Outcome(race, recipe, self._scalings, elapsed_s, interrupted, notes, tokens, self._reference)

    def _run_first_round(self) -> None:
        """A variant is a model on one engine and provider. Threads and sizes leave its weights as they are."""
        variants = [list(own) for _, own in itertools.groupby(self._jobs, self._identify_variant)]
        compares = self._needs_accuracy()
        finals = min(len(self._jobs), _USUAL_FINALISTS) * (self._processes - 1)
        self._plan(len(self._jobs) + len(variants) * compares + finals + self._count_profiles())
        first = self._trials[0].configuration.model
        of_first = [own for own in variants if self._trials[own[0]].configuration.model == first]
        ran = [measured for places in of_first if (measured := self._time_once(places))]
        # Each of the rest is timed only when its turn comes, so that Ctrl-C leaves few without a score.
        rest = (measured for places in variants[len(of_first) :] if (measured := self._time_once(places)))
        if compares and ran:
            with Scorer([[self._jobs[place] for place in own] for own in ran], self._advance) as scorer:
                self._reference = f"{first} on {scorer.engine}, in the model's own precision"
                for places in itertools.chain(ran, rest):
                    self._score(places, scorer)
        for places in rest:
            self._leave_unscored(places, "the first model did not run.")
        self._settle_items()

    def _needs_accuracy(self) -> bool:
        """One variant is compared only if a limit asks for it, with a run of its own at full precision."""
        if len({self._identify_variant(place) for place in range(len(self._trials))}) > 1:
            return True
        if self._limits.min_sqnr is not None and any(map(is_exact, self._jobs.values())):
            raise Error(
                f"--min-sqnr has nothing to compare: {self._trials[0].configuration.model} is the reference, and no "
                "other model, engine or provider is swept. Give the original model first, and then this one."
            )
        return self._limits.min_sqnr is not None

    def _time_once(self, places: Sequence[int]) -> list[int]:
        """Gives those that ran."""
        for place in places:
            self._time(place, 0)
        return [place for place in places if self._trials[place].is_measured]

    def _settle_items(self) -> None:
        if self._items is None:
            self._trials = find_fixed_batches(self._trials)

    def _mark_interrupted(self, trial: Trial) -> Trial:
        if not trial.processes and not trial.error:
            return replace(trial, error=NOT_RUN)
        if trial.accuracy is None and trial.why_unscored is None:
            return replace(trial, why_unscored="the sweep was interrupted before its outputs were compared.")
        return trial

    def _run_later_rounds(self) -> None:
        for number in itertools.count(1):
            if not (places := self._judge().choose_next(self._processes)):
                return
            left = sum(self._processes - len(self._trials[place].processes) for place in places)
            self._plan(left + self._count_profiles())
            for place in sorted(places, reverse=number % 2 == 1):  # none is always first
                self._time(place, number)

    def _time(self, place: int, number: int) -> None:
        trial, job = self._trials[place], self._jobs[place]
        is_first = not trial.processes
        job = replace(job, iterations=self._count_iterations(job, is_first=is_first))
        least_ns = 0
        if not self._fixed_iterations:
            least_ns = FIRST_TIMED_NS if is_first else LATER_TIMED_NS
        try:
            profile = send_on_errand(job, _ignore_tick, time_unprofiled, least_ns=least_ns, items=self._items)
        except Error as error:
            self._trials[place] = replace(trial, error=str(error).removeprefix(f"{job.name}: "))
        else:
            self._trials[place] = replace(trial, processes={**trial.processes, number: profile.processes[0]})
            self._keep_notes(profile.notes, [place])
        self._advance()

    def _count_iterations(self, job: Job, *, is_first: bool) -> int:
        """Only those that outlast the first round get the runs that the budget's percentile needs."""
        needed, later = count_runs_needed(self._limits.budget), min(self._processes, LEAST_PROCESSES) - 1
        if not later:
            return max(job.iterations, needed)
        return (
            job.iterations if is_first else max(job.iterations, math.ceil((needed - job.iterations) / later))
        )

    def _score(self, places: Sequence[int], scorer: Scorer) -> None:
        """Once for a variant."""
        jobs = [self._jobs[place] for place in places]
        try:
            accuracy = scorer.score(jobs, gated=self._limits.min_sqnr is not None)
        except SampleError as error:
            raise Error(f"{self._trials[0].configuration.model}: {error}") from error
        except Error as error:
            self._leave_unscored(places, str(error) + _OTHER_SIZES * self._has_other_batch(places[0]))
            return
        self._update(places, accuracy=accuracy, is_reference=scorer.is_reference(jobs))
        notes = [replace(note, message=reword_sides(note.message)) for note in accuracy.notes]
        self._notes += [note for note in notes if note.code in _OF_THE_REFERENCE]
        self._keep_notes([note for note in notes if note.code not in _OF_THE_REFERENCE], places)
        if accuracy.sqnr_db is None:
            worst = accuracy.worst
            why = "its outputs are all zero, NaN or empty, or only labels, which differ."
            self._note_unscored(places, f"in output {worst.name}, {worst.problem}." if worst else why)

    def _has_other_batch(self, place: int) -> bool:
        """Than the first model, although they were given the same dimensions."""
        own = self._trials[place]
        sizes = [
            [shape[0] for shape in trial.shapes.values()][:1]
            for trial in (*self._trials, own)
            if trial.is_measured and trial.configuration.dims == own.configuration.dims
        ]
        return sizes[0] != sizes[-1]

    def _leave_unscored(self, places: Sequence[int], why: str) -> None:
        self._update(places, why_unscored=why)
        self._note_unscored(places, why)

    def _note_unscored(self, places: Sequence[int], why: str) -> None:
        name = self._trials[places[0]].configuration.describe(
            [axis for axis in list_swept_axes(self._trials) if axis in VARIANT] or VARIANT[:1]
        )
        self._notes.append(Note(Code.NO_SQNR, f"{name} has no SQNR: {reword_sides(why)}"))

    def _keep_notes(self, notes: Iterable[Note], places: Sequence[int]) -> None:
        for note in notes:
            self._own_notes[note].update(places)

    def _update(self, places: Iterable[int], **changes: Any) -> None:
        for place in places:
            self._trials[place] = replace(self._trials[place], **changes)

    def _profile_series(self) -> None:
        """Around the winner. If there is none, it is around the configuration with the most items a second."""
        focus = self._judge().leader
        focus = Race(self._trials, Gate()).leader if focus is None else focus
        if focus is None or not self._scaling:
            return
        around = self._trials[focus].configuration
        every = list(list_series(self._trials, around))
        self._plan(len({place for series in every for place in series.places.values()}))
        profiles: dict[int, Profile] = {}
        for series in every:
            try:
                self._add_profiles(series, profiles)
            except Error as error:
                message = f"Scaling with {series.axis[-1]} is unknown, as a profile failed: {error}"
                self._notes.append(Note(Code.WORKER_FAILED, message))
                continue
            if slowed := find_slowed(series, self._trials, profiles):
                names = "; ".join(
                    self._trials[place].configuration.describe([series.axis]) for place in slowed
                )
                message = (
                    f"Scaling with {series.axis[-1]} is unknown, as every profile at {names} ran much slower than "
                    "the sweep timed it. Sweep again on an idle machine, or look at `wlprof run` for each value."
                )
                self._notes.append(Note(Code.SCALING_UNKNOWN, message))
                continue
            self._scalings.append(measure_scaling(series, around, self._trials, profiles))

    def _add_profiles(self, series: Series, profiles: dict[int, Profile]) -> None:
        """`profiles` is by place, and may have some from another series. Of several tries it keeps the quickest."""
        for place in series.places.values():
            if place not in profiles:
                profiles[place] = self._profile(place)
        for _ in range(_MORE_PROFILES):
            for place in find_slowed(series, self._trials, profiles):
                self._planned += 1
                profiles[place] = min(profiles[place], self._profile(place), key=time_plain_run)

    def _profile(self, place: int) -> Profile:
        job = self._jobs[place]
        fitting = max(_LEAST_PROFILED, int(_PROFILED_NS / max(self._trials[place].latency.p50_ns or 0, 1)))
        brief = replace(job, iterations=min(job.iterations, fitting), tries_one_thread=False)
        profile = run_in_worker(brief, _ignore_tick)
        if any(note.code == Code.INTERRUPTED for note in profile.notes):
            raise KeyboardInterrupt
        self._notes += [note for note in profile.notes if note.code == Code.PROVIDER_FALLBACK]
        self._advance()
        return profile

    def _refuse_total_failure(self) -> None:
        """If all fail, the fault is in what was asked, and a table would have no figures."""
        if any(trial.error in (None, NOT_RUN) for trial in self._trials):
            return
        places: dict[str, list[int]] = defaultdict(list)
        for place, trial in enumerate(self._trials):
            places[str(trial.error)].append(place)
        if len(places) == 1:
            names, (error,) = dict.fromkeys(trial.configuration.model for trial in self._trials), places
            raise Error(f"{', '.join(names)}: {error}" if self._jobs else error)
        swept = list_swept_axes(self._trials)
        reasons = [
            f"{self._trials[own[0]].configuration.describe(swept)}: {why}" for why, own in places.items()
        ]
        more = [f"and {len(reasons) - _MOST_REASONS:,} more reasons."] * (len(reasons) > _MOST_REASONS)
        raise Error(" ".join(["every configuration failed.", *reasons[:_MOST_REASONS], *more]))

    def _judge(self) -> Race:
        return Race(tuple(self._trials), self._limits)

    def _identify_variant(self, place: int) -> tuple[str | None, ...]:
        configuration = self._trials[place].configuration
        return configuration.model, configuration.engine, configuration.provider

    def _count_profiles(self) -> int:
        axes = [trial.configuration.axes for trial in self._trials]
        steps = sum(
            len({own[axis] for own in axes}) - 1 for axis in axes[0] if axis[0] in ("threads", "dims")
        )
        return steps + 1 if steps and self._scaling else 0

    def _plan(self, processes: int) -> None:
        """Says how many more are expected."""
        self._planned = self._done + processes
        self._advance(0)

    def _advance(self, processes: int = 1) -> None:
        self._done += processes
        if self._progress is not None:
            self._progress(self._done, max(self._done, self._planned))


def _ignore_tick() -> None:
    """Progress is counted in processes. Drawing it while one runs would also take a core from it."""
