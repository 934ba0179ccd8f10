"""Who leads a sweep, who has clearly lost, and who needs another process.

Nothing is remembered from round to round. So if the leader turns out to miss the budget, the configurations that
were dropped for losing to it come back.

A whole process can run at half speed and show no sign of it, as when another program uses the other half of its core.
So a configuration is judged by its quickest runs, with an allowance that shrinks as it has more processes.
"""

import functools
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from wlprof.analysis.accounting.usage import find_starvation
from wlprof.analysis.budget import Judgement, combine_verdicts, count_runs_needed, judge_budget
from wlprof.analysis.compare.gate import Gate, judge_accuracy
from wlprof.analysis.compare.significance import Samples, estimate
from wlprof.analysis.sweep.trials import Trial

TIE = 0.03
"""A smaller difference in speed counts as none."""
LEAST_PROCESSES = 3
"""For the winner, unless fewer are allowed."""

_SLOWDOWNS = (3, 2, 1.1, 1 + TIE)  # by which all its runs may have been slowed, by its trusted processes
_QUICK_RUNS, _SLOW_RUNS = 0.1, 0.75  # quantiles of latency
_LOSSLESS_DB = 80  # above it, outputs differ only as two orders of adding floats do
_TIE_DB = 1
_UNKNOWN_DB = -1000


class Verdict(NamedTuple):
    verdict: str
    """"passed", "failed" or "inconclusive"."""
    reason: str


@dataclass(frozen=True)
class Race:
    """The standings of the trials as they are. A place is an index into `trials`."""

    trials: Sequence[Trial]
    limits: Gate
    """Its budget, its least SQNR and the differences that it allows."""

    @functools.cached_property
    def judgements(self) -> list[list[Judgement]]:
        return [
            judge_budget(self.limits.budget, [process.unprofiled_ns for process in trial.processes.values()])
            for trial in self.trials
        ]

    @functools.cached_property
    def leader(self) -> int | None:
        """Of those that meet the limits, the one with the most items a second."""
        able = [place for place in range(len(self.trials)) if self.meets(place)]
        return max(able, key=lambda place: self.trials[place].items_per_s, default=None)

    def meets(self, place: int) -> bool:
        """By the figures measured, however few the runs. `judge` says whether that is sure."""
        return self.trials[place].is_measured and self.is_accurate(place) and self.is_in_budget(place)

    def is_accurate(self, place: int) -> bool:
        return (judged := self.accuracy_verdicts[place]) is None or judged.verdict == "passed"

    @functools.cached_property
    def accuracy_verdicts(self) -> list[Verdict | None]:
        """Those that the gate of `compare` gives. Each is None without a limit on SQNR, or without figures."""

        def judge(trial: Trial) -> Verdict | None:
            if (
                not trial.is_measured
                or (one := next(judge_accuracy(self.limits, trial.accuracy), None)) is None
            ):
                return None
            return Verdict(one.verdict, trial.why_unscored or f"{reword_sides(one.reason)}.")

        return [judge(trial) for trial in self.trials]

    def is_in_budget(self, place: int) -> bool:
        return all((one.measured_ns or 0) <= one.limit.limit_ns for one in self.judgements[place])

    def judge(self, place: int) -> str:
        """Against the budget: "passed" or "failed" if that is sure, and otherwise "inconclusive"."""
        return combine_verdicts(one.verdict for one in self.judgements[place])

    def list_ties(self) -> list[int]:
        """Those that meet the limits, and are not clearly slower than the leader."""
        return [place for place in self._contenders if place != self.leader and self.meets(place)]

    def list_doubtful(self) -> list[int]:
        """Those that could be the fastest, and are over the budget as measured, but not surely."""
        return [place for place in self._contenders if not self.meets(place) and self._can_lead(place)]

    def choose_next(self, most_processes: int) -> list[int]:
        """Those to run in one more process. It is empty when the race is decided."""
        open_places = [
            place
            for place in self._contenders
            if (_count_trusted(self.trials[place]) < 2 or self._can_still_meet(place, most_processes))
            and not self._is_settled(place, most_processes)
        ]
        # Where only the leader's spread keeps a rival in, it is the leader that needs more processes.
        chosen = set(filter(self._can_lead, open_places))
        if open_places and self.leader is not None:  # its rivals are compared with it round by round
            chosen.add(self.leader)
        return [place for place in sorted(chosen) if len(self.trials[place].processes) < most_processes]

    @property
    def percentile(self) -> str:
        """The one that counts: the budget's highest, or else p50."""
        return self.limits.budget[-1].name if self.limits.budget else "p50"

    def get_latency_ns(self, place: int) -> float:
        """At `percentile`, of one that is measured."""
        judged = self.judgements[place]
        return (judged[-1].measured_ns if judged else self.trials[place].latency.p50_ns) or 0

    def list_unbeaten(self) -> list[int]:
        """Those that no other matches in latency, items a second and accuracy, while being better in one.

        A difference that would be a tie counts as none, in either direction.
        """
        merits = {
            place: _Merits(
                self.get_latency_ns(place),
                trial.items_per_s,
                self._rate_accuracy(place),
            )
            for place, trial in enumerate(self.trials)
            if trial.is_measured
        }
        return [place for place, own in merits.items() if not any(one.beat(own) for one in merits.values())]

    def _rate_accuracy(self, place: int) -> float:
        """An SQNR that is missing, or that the gate did not go by, is the lowest."""
        least, sqnr_db = self.limits.min_sqnr, self.trials[place].sqnr_db
        if sqnr_db is None or (least is not None and sqnr_db >= least and not self.is_accurate(place)):
            return _UNKNOWN_DB
        return min(max(sqnr_db, _UNKNOWN_DB), _LOSSLESS_DB)

    @functools.cached_property
    def _contenders(self) -> list[int]:
        leader = None if self.leader is None else self.trials[self.leader]
        return [
            place
            for place, trial in enumerate(self.trials)
            if trial.is_measured
            and self.is_accurate(place)
            and not self._is_surely_late(place)
            and (leader is None or trial is leader or not _is_clear_loser(trial, leader))
        ]

    def _is_surely_late(self, place: int) -> bool:
        """One process may have been slowed, so then even its quickest runs must be late by more than that."""
        trial = self.trials[place]
        at_best_ns = np.quantile(trial.latencies_ns, _QUICK_RUNS) / _get_slowdown(trial)
        return any(
            one.verdict == "failed" and (_count_trusted(trial) > 1 or at_best_ns > one.limit.limit_ns)
            for one in self.judgements[place]
        )

    def _can_lead(self, place: int) -> bool:
        return self.leader is None or _can_catch_up(self.trials[place], self.trials[self.leader])

    def _can_still_meet(self, place: int, most_processes: int) -> bool:
        """Whether it would be within the budget if all the runs of its remaining processes were."""
        trial = self.trials[place]
        runs_each = max(
            count_runs_needed(self.limits.budget) / (LEAST_PROCESSES - 1),
            *(len(process.unprofiled_ns) for process in trial.processes.values()),
        )
        runs = len(trial.latencies_ns) + runs_each * (most_processes - len(trial.processes))
        return all(
            np.count_nonzero(trial.latencies_ns > limit.limit_ns)
            <= math.ceil(runs * (100 - limit.percentile) / 100)
            for limit in self.limits.budget
        )

    def _is_settled(self, place: int, most_processes: int) -> bool:
        trial = self.trials[place]
        if len(trial.processes) >= most_processes:
            return True
        if len(trial.processes) < LEAST_PROCESSES or self.judge(place) != "passed" or self.leader is None:
            return False
        return place == self.leader or _compare_speed(trial, self.trials[self.leader]) == "same"


def reword_sides(text: str) -> str:
    """What a comparison says of its two sides, in a sweep's terms."""
    return re.sub(
        r"\b(old|new)(?= (model|one)\b)", lambda side: {"old": "first", "new": "other"}[side[0]], text
    )


def _count_trusted(trial: Trial) -> int:
    """Its processes, less one if any was starved. With more threads than cores all are, and that must end too."""
    is_any_starved = any(find_starvation([process]) is not None for process in trial.processes.values())
    return len(trial.processes) - is_any_starved


def _find_rate(trial: Trial, quantile: float) -> float:
    """Its items a second at that quantile of its latencies."""
    return 1e9 * trial.items / max(float(np.quantile(trial.latencies_ns, quantile)), 1)


def _get_slowdown(trial: Trial) -> float:
    return _SLOWDOWNS[min(_count_trusted(trial), len(_SLOWDOWNS) - 1)]


def _can_catch_up(trial: Trial, leader: Trial) -> bool:
    """Whether it may only have been slowed. A busy machine never speeds a run up."""
    return _find_rate(trial, _QUICK_RUNS) * _get_slowdown(trial) >= leader.items_per_s


def _is_clear_loser(trial: Trial, leader: Trial) -> bool:
    """A test on so few processes has little power, so a wide gap is enough too.

    That gap must also clear the leader's slow runs: if it has many, its median may be luck.
    """
    if not _can_catch_up(trial, leader) and _find_rate(trial, _QUICK_RUNS) < _find_rate(leader, _SLOW_RUNS):
        return True
    return (
        _count_trusted(trial) >= LEAST_PROCESSES
        and trial.items_per_s < leader.items_per_s
        and _compare_speed(trial, leader) == "slower"
    )


def _compare_speed(trial: Trial, leader: Trial) -> str:
    """The verdict that `compare` would give on the time for one item.

    It takes every process of both: the rounds that they share may be just the leader's lucky ones.
    """
    paired = trial.processes.keys() == leader.processes.keys()

    def sample(side: Trial) -> Samples:
        medians_ns = [np.median(process.unprofiled_ns) for process in side.processes.values()]
        return np.array([medians_ns], np.float64) / max(side.items, 1)

    return estimate(sample(leader), sample(trial), paired=paired, threshold=TIE)[0].verdict


class _Merits(NamedTuple):
    latency_ns: float
    items_per_s: float
    sqnr_db: float

    def beat(self, other: "_Merits") -> bool:
        gains = [  # each in ties
            math.log(max(other.latency_ns, 1) / max(self.latency_ns, 1), 1 + TIE),
            math.log(self.items_per_s / other.items_per_s, 1 + TIE),
            (self.sqnr_db - other.sqnr_db) / _TIE_DB,
        ]
        return min(gains) >= -1 and max(gains) > 1 and sum(gains) > 0  # the last, so that none beat in a ring
