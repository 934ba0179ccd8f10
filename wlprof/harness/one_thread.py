"""A short trial on one thread, which shows whether the others help.

CPU time cannot show that: a thread that spins while it waits for work looks as busy as one that works.
"""

import statistics

from wlprof.engines.interface import Runner, Timings
from wlprof.harness import interrupts
from wlprof.harness.job import Job
from wlprof.harness.measure import count_turn, refill_caches, time_ns
from wlprof.recorder.machine import usable_cores

_MOST_PAIRS = 10
_LEAST_PAIRS = 3
_CLEAR_GAIN = 1.4
_USUAL_RUNS = 10  # as long as this many runs on all threads
_BRIEF_NS = 200_000_000
_SMALL_SHARE = 0.15


def is_worth_trying(job: Job, runner: Runner, timings: Timings, load_ns: int) -> bool:
    """Most engines must load the model again for it. It is made only if it adds little to the wait."""
    if not job.tries_one_thread or job.threads == 1 or timings.interrupted:
        return False
    if not runner.loaded_copies or job.threads > usable_cores():
        return True
    measuring_ns = sum(timings.profiled_ns) + sum(timings.unprofiled_ns)
    trial_ns = load_ns / runner.loaded_copies + _USUAL_RUNS * min(timings.profiled_ns)
    return trial_ns <= max(_BRIEF_NS, _SMALL_SHARE * measuring_ns)


def try_one_thread(runner: Runner, iterations: int) -> dict[str, tuple[int, ...]]:
    """As fields of `Process`. The counted iterations are worth more, so whatever stops it loses only the trial."""
    one_ns: list[int] = []
    all_ns: list[int] = []
    try:
        with runner.pause_profiling(), interrupts.allowed():
            if (single := runner.load_on_one_thread()) is None:
                return {}

            def time_single() -> None:
                runner.before_run()
                with single.surround():
                    one_ns.append(time_ns(single.run))

            def time_all() -> None:
                runner.before_run()
                all_ns.append(time_ns(runner.run_unprofiled))

            passes, pairs = [(time_single, one_ns), (time_all, all_ns)], min(iterations, _MOST_PAIRS)
            time_single()  # its warm-up
            turn = count_turn(runner, one_ns.pop(), pairs)
            while (done := len(all_ns)) < pairs and not _is_clear_gain(one_ns, all_ns):
                for place, (time_pass, times_ns) in enumerate(passes):
                    if turn > 1 and (place or not done):  # otherwise it also ran last
                        refill_caches(time_pass)
                        del times_ns[done:]
                    for _ in range(min(turn, pairs - done)):
                        time_pass()
                passes.reverse()
    except (Exception, KeyboardInterrupt):  # each engine has exceptions of its own
        return {}
    return {"one_thread_ns": tuple(one_ns), "all_threads_ns": tuple(all_ns)}


def _is_clear_gain(one_ns: list[int], all_ns: list[int]) -> bool:
    """Then the trial can stop, and it is just then that its runs are long."""
    return len(one_ns) >= _LEAST_PAIRS and min(one_ns) > _CLEAR_GAIN * statistics.median(all_ns)
