"""The CUDA clock beside torch.profiler, on ResNet-50 and a Llama-shaped decoder. It needs a GPU and torchvision.

`python -m benchmarks.cuda [eager] [graph] [compiled]`; `python -m benchmarks.cuda soak SECONDS` for the long recording.

A profiler slows later launches even after it has stopped, so each mode has a process of its own. They take turns
with one that stays bare, first with no profiler and then with theirs. That cancels both the machine's drift and the
difference between processes.
"""

import array
import contextlib
import ctypes
import json
import multiprocessing
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

import wlprof
from benchmarks.harness import Results, interleaved, ratio, timed
from tests.support.decoder import Decoder

MODELS = ("resnet50", "decoder")
MODES = ("bare", "all", "sampled", "clock", "ended", "kineto", "live", "slow")
"""With "clock", a recording times kernels, but the model is not instrumented. With "ended", such a recording is over,
so only what CUPTI leaves behind is timed. The other profilers read their records after they have been timed, but
those of `LIVE` are charged for that, and for writing them to a folder."""
LIVE: dict[str, dict[str, Any]] = {"live": {}, "slow": {"sample": 0.01, "slow_ms": 1000}}
SIZES: dict[str, tuple[str, dict[str, float | None]]] = {
    "small": (
        "launch-bound",
        {"bare": None, "all": 1.3, "sampled": 1.1, "clock": None, "ended": None, "kineto": None},
    ),
    "large": ("GPU-bound", {"bare": None, "all": 1.02, "kineto": None}),
}
"""What bounds each size of input, and the target of each mode that runs it."""
WARM, RUNS, ROUNDS = 1, {"small": 16, "large": 3}, {"small": 15, "large": 4}
LIVE_RUNS, LIVE_ROUNDS = 100, 3
FIGURE_RUNS, FIGURE_ROUNDS, REST_S = 3, 7, 0.3


def build(name: str) -> tuple[torch.nn.Module, dict[str, torch.Tensor]]:
    """The model, and an input of each size."""
    torch.manual_seed(0)
    with torch.device("cuda"):
        if name == "decoder":
            tokens = {"small": torch.randint(32000, (1, 1)), "large": torch.randint(32000, (8, 2048))}
            return Decoder().bfloat16().eval(), tokens
        from torchvision.models import resnet50

        return resnet50().eval(), {
            "small": torch.randn(1, 3, 224, 224),
            "large": torch.randn(64, 3, 224, 224),
        }


def time_runs_ns(call: Callable[[], object], runs: int) -> list[int]:
    times_ns = []
    for _ in range(runs):
        start_ns = time.perf_counter_ns()
        call()
        torch.cuda.synchronize()
        times_ns.append(time.perf_counter_ns() - start_ns)
    return times_ns


class Contender:
    """One model in one process, which is timed bare until `attach` gives it its profiler."""

    def __init__(self, name: str, mode: str) -> None:
        torch.set_grad_enabled(False)
        torch.set_num_threads(1)
        self._model, self._inputs = build(name)
        if mode not in SIZES["large"][1]:  # all the processes must fit on the card
            del self._inputs["large"]
        torch.cuda.empty_cache()
        self._mode, self._attached, self._scopes = mode, False, contextlib.ExitStack()

    def attach(self) -> None:
        self._attached = True
        if self._mode in ("all", "sampled", *LIVE):
            self._scopes.enter_context(wlprof.instrument(self._model))
        if self._mode in ("all", "sampled", "ended", *LIVE):
            with wlprof.record():  # which describes the modules, and starts CUPTI
                for x in self._inputs.values():
                    time_runs_ns(lambda: self._model(x), 2)  # noqa: B023
        if self._mode == "sampled":
            self._scopes.enter_context(wlprof.record(sample=0.01))
        if self._mode in LIVE:
            folder = self._scopes.enter_context(tempfile.TemporaryDirectory())
            self._live = self._scopes.enter_context(wlprof.record(to=folder, **LIVE[self._mode]))

    def detach(self) -> None:
        self._scopes.close()

    def time_turn(self, size: str, runs: int) -> float:
        """The mean, so that the sampled runs are in it."""
        times_ns = self._run(size, runs)[0]
        if self._attached and self._mode in LIVE:
            return (sum(times_ns) + 1e9 * timed(self._live.flush)()) / runs
        return statistics.fmean(times_ns)

    def read_figures(self, size: str, runs: int) -> dict[str, float]:
        time.sleep(REST_S)  # or a side that follows the other's slow reading finds the cooler card
        times_ns, profiler = self._run(size, runs)
        if self._mode == "kineto":
            events = (e for e in profiler.events() if e.device_type == torch.autograd.DeviceType.CUDA)
            return {"device_ns": sum(e.self_device_time_total for e in events) * 1000 / (WARM + runs)}
        report = wlprof.report(profiler.profile).to_dict()
        return {
            "device_ns": sum(row["device_ns"] or 0 for row in report["rows"]),
            "latency_ns": report["latency"]["p50_ns"],
            "timer_ns": statistics.median(times_ns),
        }

    def _run(self, size: str, runs: int) -> tuple[list[int], Any]:
        starts = {"kineto": torch.profiler.profile, "all": wlprof.record, "clock": wlprof.record}
        with starts.get(self._mode if self._attached else "", contextlib.nullcontext)() as profiler:
            return time_runs_ns(lambda: self._model(self._inputs[size]), WARM + runs)[WARM:], profiler


_contenders: list[Contender] = []  # the one of a pool's process


def start_contender(name: str, mode: str) -> None:
    _contenders.append(Contender(name, mode))


def call_contender(method: str, *arguments: object) -> Any:
    return getattr(_contenders[0], method)(*arguments)


def measure_mapping(name: str, mode: str) -> dict[str, float]:
    """The share of kernel time that is under a module other than the root."""
    model, inputs = build(name)
    x = inputs["small"]
    target = model if mode == "graph" else torch.compile(model, mode=None if mode == "compiled" else mode)
    with wlprof.instrument(target):
        with wlprof.record():
            time_runs_ns(lambda: target(x), 4)
        call = lambda: target(x)  # noqa: E731
        if mode == "graph":
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                model(x)
            call = graph.replay
        with wlprof.record() as recording:
            time_runs_ns(call, 10)
    rows = wlprof.report(recording.profile).to_dict()["rows"]
    under_ns = sum(row["device_ns"] or 0 for row in rows if row["kind"] == "layer" and row["module"])
    return {"share": under_ns / sum(row["device_ns"] or 0 for row in rows)}


class _HeapCounts(ctypes.Structure):
    """glibc's `struct mallinfo2`."""

    _fields_ = tuple(
        (name, ctypes.c_size_t)
        for name in "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost".split()  # noqa: SIM905
    )


def read_allocated_mib() -> float:
    """What malloc has handed out, to CUPTI too. Unlike resident memory, it leaves out what has been freed."""
    read_counts = ctypes.CDLL(None).mallinfo2
    read_counts.restype = _HeapCounts
    counts = read_counts()
    return (counts.uordblks + counts.hblkhd) / 2**20


def measure_soak(seconds: str) -> dict[str, Any]:
    """In each tenth of the run: the median of resident memory, and the least that was allocated, which is between
    two flushes."""
    model, inputs = build("resnet50")
    x = inputs["small"]
    samples, runs, end_s = array.array("d"), 0, time.monotonic() + float(seconds)
    with (
        tempfile.TemporaryDirectory() as folder,
        wlprof.instrument(model),
        wlprof.record(to=folder) as recording,
    ):
        while time.monotonic() < end_s:
            runs += len(time_runs_ns(lambda: model(x), 100))
            resident_mib = int(Path("/proc/self/statm").read_text().split()[1]) / 256
            samples.extend((resident_mib, read_allocated_mib(), sys.getallocatedblocks()))
    tenths = np.array_split(np.reshape(samples, (-1, 3)), 10)
    return {
        "resident MiB": [np.median(tenth[:, 0]) for tenth in tenths],
        "allocated MiB": [tenth[:, 1].min() for tenth in tenths],
        "Python's blocks": [tenth[:, 2].min() for tenth in tenths],
        "runs": runs,
        "lost": recording.events_lost + recording.spans_unsent,
    }


def report_soak(results: Results, seconds: str) -> None:
    found = in_fresh_process(measure_soak, seconds)
    results.add("spans lost", found.pop("lost"), "", at_most=0, detail=f"in {found.pop('runs'):,} inferences")
    for name, tenths in found.items():
        growth, detail = sum(tenths[8:]) / sum(tenths[2:4]), " ".join(f"{each:.0f}" for each in tenths)
        results.add(f"{name}, in the last fifth / in the second", growth, at_most=1.02, detail=detail)


def in_fresh_process(function: Callable[..., object], *arguments: str) -> dict[str, Any]:
    command = [sys.executable, "-m", "benchmarks.cuda", "--case", function.__name__, *arguments]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout.splitlines()[-1])


def start_pools(name: str) -> dict[str, ProcessPoolExecutor]:
    """A process for each mode. They load side by side."""
    context = multiprocessing.get_context("spawn")
    pools = {mode: ProcessPoolExecutor(1, context, start_contender, (name, mode)) for mode in MODES}
    for future in [pool.submit(call_contender, "time_turn", "small", 1) for pool in pools.values()]:
        future.result()
    return pools


def report_eager(results: Results, name: str, pools: dict[str, ProcessPoolExecutor]) -> None:
    def ask(mode: str, *call: object) -> Any:
        return pools[mode].submit(call_contender, *call).result()

    def take_turns(size: str, modes: Iterable[str], runs: int, rounds: int) -> dict[str, list[float]]:
        return interleaved({mode: partial(ask, mode, "time_turn", size, runs) for mode in modes}, rounds)

    def add_slowdown(size: str, mode: str, after: dict[str, list[float]]) -> None:
        bound, targets = SIZES[size]
        own, now = (ratio(turns[mode], turns["bare"]) for turns in (before[size], after))
        detail = f"of {statistics.median(after['bare']) / 1e6:.2f} ms; {own:.3f} of the bare one before"
        results.add(f"{name}, {bound}: slowdown, {mode}", now / own, at_most=targets.get(mode), detail=detail)

    modes = {"small": MODES, "large": SIZES["large"][1]}
    before = {size: take_turns(size, modes[size], RUNS[size], ROUNDS[size]) for size in SIZES}
    for mode in pools:
        ask(mode, "attach")
    for size, (bound, targets) in SIZES.items():
        after = take_turns(size, targets, RUNS[size], ROUNDS[size])
        for mode in [mode for mode in targets if mode != "bare"]:
            add_slowdown(size, mode, after)
        # These take turns too: at its power limit a card's clock, and so each kernel's time, moves by several percent.
        turns = {mode: partial(ask, mode, "read_figures", size, FIGURE_RUNS) for mode in ("all", "kineto")}
        figures: dict[str, list[Any]] = interleaved(turns, FIGURE_ROUNDS)
        ours, theirs = ([one["device_ns"] for one in side] for side in figures.values())
        detail = f"of {min(theirs) / 1e6:.3f} to {max(theirs) / 1e6:.3f} ms"
        error = 100 * abs(ratio(ours, theirs) - 1)
        results.add(
            f"{name}, {bound}: device total, off torch.profiler's", error, "%", at_most=1, detail=detail
        )
        if size == "large":
            error = 100 * statistics.median(
                abs(one["latency_ns"] / one["timer_ns"] - 1) for one in figures["all"]
            )
            results.add(f"{name}, {bound}: latency, off a synchronised timer", error, "%", at_most=3)
    after = take_turns("small", ["bare", *LIVE], LIVE_RUNS, LIVE_ROUNDS)
    for mode in LIVE:
        add_slowdown("small", mode, after)
    for mode, pool in pools.items():
        ask(mode, "detach")
        pool.shutdown()


def main(parts: list[str]) -> None:
    results = Results()
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    if parts[0] == "soak":
        report_soak(results, parts[1])
    if "eager" in parts:
        with ThreadPoolExecutor() as threads:
            started = list(threads.map(start_pools, MODELS))
        for name, pools in zip(MODELS, started, strict=True):
            report_eager(results, name, pools)
    for name in MODELS:
        for mode in ["graph"] * ("graph" in parts) + ["compiled", "reduce-overhead"] * ("compiled" in parts):
            share = 100 * in_fresh_process(measure_mapping, name, mode)["share"]
            results.add(f"{name}, {mode}: kernel time under modules", share, "%", at_least=95)
    results.exit()


if __name__ == "__main__":
    if not torch.cuda.is_available():
        print("There is no CUDA device, so nothing was measured.")
    elif sys.argv[1:2] == ["--case"]:
        with torch.no_grad():
            print(json.dumps(globals()[sys.argv[2]](*sys.argv[3:])))
    else:
        main(sys.argv[1:] or ["eager", "graph", "compiled"])
