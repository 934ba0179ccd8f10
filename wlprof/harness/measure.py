"""The measuring loop."""

import math
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field

from wlprof.engines.interface import Runner, Timings, Unprofiled
from wlprof.harness import interrupts
from wlprof.harness.job import Progress
from wlprof.harness.usage import CoreWatch, count_switches

_MOST_FILLING_RUNS = 5000
_TURN_NS = 250_000_000
_REFILL_NS = 30_000_000  # a small model's weights can take twenty runs to win their place back


@dataclass
class _Pass:
    """The runs of one kind, profiled or unprofiled."""

    before: Callable[[], None]
    run: Callable[[], object]
    surround: Callable[[], AbstractContextManager[object]] = nullcontext
    samples: list[tuple[int, int, int]] = field(default_factory=list)
    """Each run's latency, and the CPU time and the switches up to its end."""

    def time_once(self) -> None:
        _, cpu_ns, switches = self.samples[-1] if self.samples else (0, 0, 0)
        self.before()
        with self.surround():
            switches -= count_switches() or 0
            cpu_ns -= time.process_time_ns()
            latency_ns = time_ns(self.run)
            cpu_ns += time.process_time_ns()
            self.samples.append((latency_ns, cpu_ns, switches + (count_switches() or 0)))

    def list_latencies(self, runs: int) -> tuple[int, ...]:
        return tuple(sample[0] for sample in self.samples[:runs])

    def add_up_usage(self, name: str, runs: int) -> dict[str, int | None]:
        """Over the first `runs`, as the fields of `Process` that begin with `name`."""
        if not (runs := min(runs, len(self.samples))):
            return {}
        _, cpu_ns, switches = self.samples[runs - 1]
        return {f"{name}_cpu_ns": cpu_ns, f"{name}_switches": None if count_switches() is None else switches}


def count_turn(runner: Runner, run_ns: int | None, runs: int) -> int:
    """How many of its `runs` one kind of run makes before the other kind has its turn.

    Two copies of a model push each other's weights out of the caches, and would both seem up to three times as slow
    if they alternated run by run. That is too little to matter in a run that fills a turn alone.
    """
    if runner.loaded_copies < 2 or run_ns is None:
        return 1
    return min(math.ceil(runs / 2), math.ceil(_TURN_NS / max(run_ns, 1)))


def refill_caches(run: Callable[[], object]) -> None:
    """Call it before a turn of several runs, if another copy of the model ran last."""
    spent_ns = 0
    while spent_ns < _REFILL_NS:
        spent_ns += max(time_ns(run), 1000)


def measure(
    runner: Runner,
    warmup: int,
    iterations: int,
    progress: Progress,
    *,
    before_counting: Callable[[], object] = lambda: None,
) -> Timings:
    """The two passes take turns, so that drift hits both alike. Ctrl-C keeps the finished iterations."""
    profiled = _Pass(runner.before_run, runner.run_profiled)
    unprofiled = _Pass(runner.before_run, runner.run_unprofiled, runner.pause_profiling)
    passes = [profiled, unprofiled] if runner.interleaves else [profiled]
    run_ns = None
    for _ in range(warmup):
        runner.prepare(warmup=True)
        run_ns = time_ns(runner.warm_up) // 2
        progress()
    before_counting()
    cores, interrupted = CoreWatch(), False

    def end_iteration() -> None:
        progress()
        interrupts.allow()  # a library may have swallowed the first KeyboardInterrupt

    def take_turn(each: _Pass, runs: int, *, refills: bool) -> None:
        """Its last iteration ends only when both passes have had their turn."""
        if refills and each is unprofiled is passes[-1]:  # when it is first, it also ran last
            with runner.pause_profiling():
                refill_caches(runner.warm_up_unprofiled)
        for number in range(runs):
            if number and each is profiled:
                end_iteration()
                if not runner.prepare(warmup=False):
                    return
            each.time_once()

    try:
        if not runner.interleaves:
            for _ in range(iterations):
                unprofiled.time_once()
        while (left := iterations - len(profiled.samples)) and runner.prepare(warmup=False):
            turn = count_turn(runner, run_ns, iterations)
            for each in passes:
                take_turn(each, min(turn, left), refills=turn > 1)
            passes.reverse()  # whichever runs second finds the caches warmer
            run_ns = profiled.samples[-1][0]
            end_iteration()
        interrupts.hold()
    except KeyboardInterrupt:
        if not profiled.samples:
            raise
        interrupted = True
    runs = len(profiled.samples)
    usage = {
        **cores.read(),
        **profiled.add_up_usage("profiled", runs),
        **unprofiled.add_up_usage("unprofiled", runs),
    }
    return Timings(profiled.list_latencies(runs), unprofiled.list_latencies(runs), interrupted, usage)


def measure_unprofiled(
    loaded: Unprofiled,
    warmup: int,
    iterations: int,
    progress: Progress,
    *,
    before_counting: Callable[[], object] = lambda: None,
    least_ns: int = 0,
) -> Timings:
    """As `measure`, with no profiled runs. Ctrl-C keeps nothing.

    If the iterations take less than `least_ns` together, more follow, which `progress` is not told of.
    """

    def repeat(runs: int) -> _Pass:
        done = _Pass(lambda: None, loaded.run, loaded.surround)
        for _ in range(runs):
            done.time_once()
            progress()
            interrupts.allow()  # as in `measure`
        return done

    repeat(warmup)
    before_counting()
    cores = CoreWatch()
    counted = repeat(iterations)
    total_ns = sum(counted.list_latencies(iterations))
    while total_ns < least_ns and len(counted.samples) < _MOST_FILLING_RUNS:
        counted.time_once()
        total_ns += counted.samples[-1][0]
    runs = len(counted.samples)
    usage = {**cores.read(), **counted.add_up_usage("unprofiled", runs)}
    return Timings((), counted.list_latencies(runs), False, usage)


def time_ns(run: Callable[[], object]) -> int:
    start_ns = time.perf_counter_ns()
    run()
    return time.perf_counter_ns() - start_ns
