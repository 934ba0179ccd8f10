"""A sweep of 16 configurations, against timing every one as long, and in as many processes, as a finalist.

That is at least 100 runs each, where a p95 needs 90. The exhaustive side uses the sweep's own unprofiled workers, and
only times. The sweep also scores accuracy and profiles for scaling. It runs between the exhaustive rounds, so that the
machine's drift hits both alike.

The exhaustive measurement is noisy too. So the benchmark also says how often it would pass its own test.
"""

import copy
import itertools
import math
import time

import numpy as np

import wlprof
from benchmarks.harness import Results
from tests.support.models import minilm
from wlprof.analysis.accounting.usage import find_starvation
from wlprof.analysis.sweep.race import LEAST_PROCESSES
from wlprof.harness.errands import send_on_errand
from wlprof.harness.grid import make_grid
from wlprof.harness.sweeping import LATER_TIMED_NS
from wlprof.harness.unprofiled import time_unprofiled

PROCESSES = 5
ROUNDS_BEFORE = 2
RESAMPLES = 1000
NEAR = 0.95
AXES = {
    "engines": ["onnxruntime", "openvino"],
    "providers": None,
    "threads": [1, 2],
    "dims": {"batch_size": [1, 8], "sequence_length": 32},
}


class Exhaustive:
    def __init__(self, models):
        self.jobs = [job for _, job in make_grid(models, **AXES, options={})]
        self.processes = [[] for _ in self.jobs]
        self.round_seconds = []

    def run_round(self, number):
        start = time.perf_counter()
        for place in sorted(range(len(self.jobs)), reverse=number % 2 == 1):
            (process,) = send_on_errand(
                self.jobs[place], lambda: None, time_unprofiled, least_ns=LATER_TIMED_NS
            ).processes
            self.processes[place].append(process)
        self.round_seconds.append(time.perf_counter() - start)

    def pool_latencies_ns(self, place):
        return np.concatenate([process.unprofiled_ns for process in self.processes[place]])

    def find_p95_ms(self, place):
        return np.percentile(self.pool_latencies_ns(place), 95) / 1e6

    def find_rate(self, place):
        return 1e9 * self.jobs[place].dims["batch_size"] / np.median(self.pool_latencies_ns(place))

    def rate_within(self, budget_ms):
        """Each one's items a second, or 0 if it is over the budget."""
        places = range(len(self.jobs))
        return np.array([self.find_rate(place) * (self.find_p95_ms(place) <= budget_ms) for place in places])

    def resample(self, random):
        """Another measurement like this one, with each configuration's processes drawn from its own."""
        other = copy.copy(self)
        other.processes = [
            [own[i] for i in random.integers(len(own), size=len(own))] for own in self.processes
        ]
        return other

    def choose_budget_ms(self):
        """One that rules out a quarter to three quarters of them on any machine, and is far from every p95."""
        ordered = sorted(map(self.find_p95_ms, range(len(self.jobs))))
        quarter = len(ordered) // 4
        low, high = max(
            itertools.pairwise(ordered[quarter - 1 : 1 - quarter]), key=lambda two: two[1] / two[0]
        )
        return math.sqrt(low * high)


def main():
    results = Results()
    models = [minilm(), minilm(quantised=True)]
    exhaustive = Exhaustive(models)
    for number in range(ROUNDS_BEFORE):
        exhaustive.run_round(number)
    budget_ms = exhaustive.choose_budget_ms()
    start = time.perf_counter()
    swept = wlprof.sweep(models, **AXES, budget={"p95_ms": budget_ms}, processes=PROCESSES)
    seconds = time.perf_counter() - start
    for number in range(ROUNDS_BEFORE, PROCESSES):
        exhaustive.run_round(number)

    print(swept, end="\n\n")
    rates, ties = exhaustive.rate_within(budget_ms), swept.to_dict()["ties"]
    best = rates.max() or math.nan
    picked = 0 if swept.winner is None else rates[swept.winner]
    results.add(
        "the winner's items a second, over the exhaustive best's",
        picked / best,
        at_least=NEAR,
        detail=f"{picked:.1f} and {best:.1f}, both as measured exhaustively",
    )
    results.add(
        "the same, for the best of the winner and its ties",
        max([picked, *rates[ties]]) / best,
        detail=f"{len(ties)} tied",
    )
    random = np.random.default_rng(0)
    winners = [exhaustive.resample(random).rate_within(budget_ms).argmax() for _ in range(RESAMPLES)]
    results.add(
        "resampled exhaustive measurements with a winner that near",
        100 * np.mean(rates[winners] >= NEAR * best),
        "%",
        detail="far under 100, the machine cannot settle the first figure",
    )
    results.add(
        "the sweep's time, over the exhaustive measurement's",
        seconds / sum(exhaustive.round_seconds),
        at_most=0.5,
        detail=f"{seconds:.0f} s and {sum(exhaustive.round_seconds):.0f} s",
    )
    results.add(
        f"the same, over {LEAST_PROCESSES} processes each, a winner's fewest",
        seconds / (LEAST_PROCESSES * np.mean(exhaustive.round_seconds)),
    )
    medians_ns = [[np.median(process.unprofiled_ns) for process in own] for own in exhaustive.processes]
    results.add(
        "a configuration's slowest exhaustive process over its quickest",
        float(np.median([max(own) / min(own) for own in medians_ns])),
        detail="the median",
    )
    starved = [find_starvation([process]) is not None for own in exhaustive.processes for process in own]
    results.add(
        "exhaustive processes that were starved of CPU",
        100 * sum(starved) / len(starved),
        "%",
        detail="the figures above need an idle machine",
    )
    results.exit()


if __name__ == "__main__":
    main()
