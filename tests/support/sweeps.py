"""Stands in for a sweep's workers, with made-up latencies."""

import contextlib
import json
from collections import Counter, defaultdict
from dataclasses import replace

import numpy as np

from tests.support.profiles import Builder
from wlprof.analysis.accuracy.result import Accuracy, OutputScore
from wlprof.data.builder import ProfileBuilder
from wlprof.data.tables import FED_SHAPES, ITEMS, ITEMS_SOURCE, Process
from wlprof.harness import sweep_scores, sweeping


class Machine:
    """`latency_ms(job, n)` gives a number or an array for that job's nth process, from 0, or raises.

    `layers_ms(job)` gives a profile's times by layer, and `sqnr_db(job)` its score. `starved(job)` is of a profile.
    `sqnr_db` may give a whole `Accuracy`, or raise. `fixed_shape(job)` is the input's, if it has no batch dimension.
    `slowdown(job, n)` stretches that job's nth profile, from 0, and `overhead` is the profiler's.
    """

    def __init__(
        self,
        monkeypatch,
        latency_ms,
        *,
        sqnr_db=lambda job: 40,
        layers_ms=lambda job: {"all": 1},
        starved=lambda job: False,
        fixed_shape=lambda job: None,
        slowdown=lambda job, n: 1,
        overhead=1,
    ):
        self.latency_ms, self._sqnr_db, self._layers_ms = latency_ms, sqnr_db, layers_ms
        self._starved, self._fixed_shape, self._slowdown = starved, fixed_shape, slowdown
        self._overhead = overhead
        self.references = []
        self.timed, self.scored, self.profiled = [], [], []
        self._counts, self._timed_ns = Counter(), defaultdict(list)
        monkeypatch.setattr(sweeping, "send_on_errand", self._time)
        monkeypatch.setattr(sweeping, "run_in_worker", self._profile)
        monkeypatch.setattr(sweep_scores, "Reference", self._open_reference)

    def _open_reference(self, job):
        self.references.append(job)
        return contextlib.nullcontext(self)

    def score_itself(self):
        return Accuracy((OutputScore("y", 200),), 1)

    def score(self, job, gated):
        self.scored.append(job)
        found = self._sqnr_db(job)
        return found if isinstance(found, Accuracy) else Accuracy((OutputScore("y", found),), 1)

    def _time(self, job, progress, errand, least_ns, items):
        key = identify(job)
        self._counts[key] += 1
        latencies_ms = np.resize(self.latency_ms(job, self._counts[key] - 1), job.iterations)
        self.timed.append(job)
        latencies_ns = tuple(round(1e6 * ms) for ms in latencies_ms.tolist())
        self._timed_ns[key] += latencies_ns
        fixed, batch = self._fixed_shape(job), job.dims.get("batch", 1)
        waits = {"queued_share": 0.5, "unprofiled_switches": 9} if self._starved(job) else {}
        process = Process(
            threads=job.threads,
            unprofiled_ns=latencies_ns,
            unprofiled_cpu_ns=job.threads * sum(latencies_ns),
            peak_rss_bytes=10**8,
            attributes={
                ITEMS: str(items or batch),
                ITEMS_SOURCE: "" if fixed or items else "batch",
                FED_SHAPES: json.dumps({"x": fixed or [batch, 4]}),
            },
            **waits,
        )
        return ProfileBuilder(process).finish()

    def _profile(self, job, progress):
        slowdown = self._slowdown(job, sum(identify(each) == identify(job) for each in self.profiled))
        plain_ns = (round(slowdown * np.median(self._timed_ns[identify(job)])),) * job.iterations
        times_ns = {layer: round(1e6 * ms * slowdown) for layer, ms in self._layers_ms(job).items()}
        self.profiled.append(job)
        builder, start_ns = Builder(), 0
        for _ in range(job.iterations):
            run = builder.inference(start_ns, sum(times_ns.values()))
            for layer, time_ns in times_ns.items():
                builder.span(layer, start_ns, time_ns, parent=run)
                start_ns += time_ns
        profile = builder.build()
        waits = {"queued_share": 0.5, "profiled_switches": 9} if self._starved(job) else {}
        latencies = {"unprofiled_ns": plain_ns, "profiled_ns": tuple(self._overhead * ns for ns in plain_ns)}
        return replace(profile, processes=(replace(profile.processes[0], **latencies, **waits),))


def identify(job):
    return str((job.model, job.engine, job.providers, job.threads, job.dims))


def make_noisy_ms(true_ms, random, *, slow_share=0.0):
    """A `latency_ms` with drift, 3% noise between processes, and stalls. `true_ms` is by model.

    `slow_share` of the processes run 1.3 to 2 times as long throughout, and show no other sign of it.
    """
    drift = np.exp(random.normal(0, 0.02, 5))

    def latency_ms(job, n):
        runs = random.normal(0, 0.03, job.iterations) + (random.random(job.iterations) < 0.05)
        slowdown = random.uniform(1.3, 2) if slow_share and random.random() < slow_share else 1
        return true_ms[job.name] * drift[n] * slowdown * np.exp(random.normal(0, 0.03) + runs)

    return latency_ms


def typical_ms(job, n=0):
    """int8 halves the time, a second thread saves 40%, and a batch of 8 takes 5 times as long as one item."""
    batch = job.dims.get("batch", 1)
    return 10 * (0.5 if "int8" in job.name else 1) * (0.6 if job.threads > 1 else 1) * (3 + 4 * batch) / 7
