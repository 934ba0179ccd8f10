"""What the harness measures besides latency: cores, memory, weights, and the trial on one thread."""

import json
import os
import subprocess
import sys
import time
from contextlib import contextmanager

import onnx
import pytest

import wlprof
from tests.support import graphs
from tests.support.clock import Clock
from tests.support.tflite import partitioned
from wlprof.data.profile import merge
from wlprof.engines.interface import OneThread, Runner, Timings
from wlprof.harness import measure, one_thread, usage
from wlprof.harness.job import make_job

MIB = 1 << 20
linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has these counters")


def product(rows=64):
    text = f"(float[{rows}, 256] x) => (float[{rows}, 256] y) {{ h = MatMul(x, w)\n y = MatMul(h, w) }}"
    return graphs.parse(text, w=(256, 256))


class Scripted(Runner):
    """Every kind of call takes a time of its own, and as much CPU time again on a second thread."""

    def __init__(self, monkeypatch, *, single_ns=100, fail_at=None, failure=KeyboardInterrupt):
        self.clock, self.switches, self.calls = Clock(), 0, 0
        self.single_ns, self.fail_at, self.failure = single_ns, fail_at, failure
        monkeypatch.setattr(time, "perf_counter_ns", self.clock)
        monkeypatch.setattr(time, "process_time_ns", lambda: 2 * self.clock())
        monkeypatch.setattr(measure, "count_switches", lambda: self.switches)

    def spend(self, duration_ns, switches=0):
        self.clock.advance(duration_ns)
        self.switches += switches
        self.calls += 1
        if self.calls == self.fail_at:
            raise self.failure

    def prepare(self, *, warmup):
        self.clock.advance(10_000)
        return True

    def warm_up(self):
        self.spend(5000, 50)

    def run_profiled(self):
        self.spend(130, 3)

    def run_unprofiled(self):
        self.spend(100, 1)

    def load_on_one_thread(self):
        @contextmanager
        def surround():
            self.clock.advance(7000)
            yield

        return OneThread(lambda: self.spend(self.single_ns), surround)

    def finish(self, timings):
        raise NotImplementedError


@pytest.mark.parametrize(("fail_at", "runs"), [(None, 4), (6, 1), (7, 2)])
def test_usage_is_of_the_counted_runs_alone(monkeypatch, fail_at, runs):
    timings = measure.measure(Scripted(monkeypatch, fail_at=fail_at), 2, 4, lambda: None)
    assert (timings.profiled_ns, timings.unprofiled_ns) == ((130,) * runs, (100,) * runs)
    names = ("profiled_cpu_ns", "unprofiled_cpu_ns", "profiled_switches", "unprofiled_switches")
    assert [timings.usage[name] for name in names] == [260 * runs, 200 * runs, 3 * runs, runs]


class Evicting(Scripted):
    """A copy takes three times as long until it has run 20 times since another copy did."""

    loaded_copies = 2

    def __init__(self, monkeypatch, run_ns):
        super().__init__(monkeypatch)
        self.run_ns, self.order = run_ns, ""

    def run(self, copy):
        self.spend(self.run_ns * (1 if self.order.endswith(copy * 20) else 3))
        self.order += copy

    def warm_up(self):
        self.run("p"), self.run("u")

    def run_profiled(self):
        self.run("p")

    def run_unprofiled(self):
        self.run("u")

    def load_on_one_thread(self):
        return OneThread(lambda: self.run("1"))


@pytest.mark.parametrize("iterations", [3, 20, 21, 1001])
def test_two_copies_of_a_model_do_not_slow_its_unprofiled_runs(monkeypatch, iterations):
    runner, ticks = Evicting(monkeypatch, 500_000), []
    timings = measure.measure(runner, 3, iterations, lambda: ticks.append(len(runner.order)))
    assert (timings.unprofiled_ns, len(timings.profiled_ns)) == ((500_000,) * iterations, iterations)
    assert (len(ticks), ticks[-1]) == (3 + iterations, len(runner.order)), (
        "the last tick lets other work begin"
    )
    assert timings.usage["unprofiled_cpu_ns"] == 2 * 500_000 * iterations
    one = one_thread.try_one_thread(runner, 20)
    assert one == {"one_thread_ns": (500_000,) * 10, "all_threads_ns": (500_000,) * 10}


def test_long_runs_alternate_and_none_is_added(monkeypatch):
    runner = Evicting(monkeypatch, 10**8)
    measure.measure(runner, 1, 4, lambda: None)
    assert runner.order == "pu" + "puuppuup"


@pytest.mark.parametrize(("single_ns", "pairs"), [(100, 10), (60, 10), (190, 3)])
def test_the_trial_stops_once_threads_clearly_help(monkeypatch, single_ns, pairs):
    found = one_thread.try_one_thread(Scripted(monkeypatch, single_ns=single_ns), 20)
    assert found == {"one_thread_ns": (single_ns,) * pairs, "all_threads_ns": (100,) * pairs}


@pytest.mark.parametrize("failure", [KeyboardInterrupt, MemoryError])
def test_a_trial_that_is_stopped_loses_only_itself(monkeypatch, failure):
    assert one_thread.try_one_thread(Scripted(monkeypatch, fail_at=4, failure=failure), 20) == {}


@pytest.mark.parametrize(
    ("threads", "load_s", "measuring_s", "tried"),
    [
        (2, 0.05, 0.01, True),
        (2, 0.3, 1, False),
        (2, 0.3, 7, True),
        (2, 0.15, 1.5, False),
        (5, 9, 1, True),
        (1, 0, 1, False),
    ],
)
def test_a_large_model_is_not_loaded_again_for_a_short_run(monkeypatch, threads, load_s, measuring_s, tried):
    monkeypatch.setattr(one_thread, "usable_cores", lambda: 4)
    timings = Timings((int(measuring_s * 1e9 / 100),) * 100, (), False)
    job, runner = make_job(product(), threads=threads), Scripted(monkeypatch)
    assert one_thread.is_worth_trying(job, runner, timings, int(load_s * 1e9)) == tried


def test_shares_from_the_systems_counters(tmp_path, monkeypatch):
    def write(threads, ticks):
        for thread, text in threads.items():
            (folder := tmp_path / "self" / "task" / thread).mkdir(parents=True, exist_ok=True)
            (folder / "schedstat").write_text(text)
        (tmp_path / "stat").write_text(f"cpu 9 9 9 9 9 9 9 9\ncpu0 9 9 9 9 9 9 9 9\ncpu1 {ticks}\nctxt 5\n")

    monkeypatch.setattr(usage, "_PROC", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {1}, raising=False)
    assert usage.CoreWatch().read() == {"queued_share": None, "stolen_share": None}
    write({"1": "1000 500 1"}, "100 0 0 7 0 0 0 5 0 0")
    watch = usage.CoreWatch()
    write({"1": "1200 550 2", "2": "100 50 1"}, "103 0 0 7 0 0 0 9 0 0")
    assert watch.read() == {"queued_share": 0.25, "stolen_share": None}
    write({}, "180 0 10 999 0 0 0 15 0 0")
    assert watch.read()["stolen_share"] == 0.1


@linux
@pytest.mark.slow
def test_a_run_that_shares_its_core_was_queued():
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    try:
        with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as rival:
            try:
                (process,) = graphs.run(product(8192), iterations=10).processes
            finally:
                rival.kill()
    finally:
        os.sched_setaffinity(0, cores)
    assert process.queued_share > 0.3 and process.profiled_switches + process.unprofiled_switches > 5
    assert (
        0
        < process.profiled_cpu_ns + process.unprofiled_cpu_ns
        < 0.8 * sum(process.profiled_ns + process.unprofiled_ns)
    )


_TWO_RUNS = """
import json, resource, numpy as np, wlprof
from tests.support import graphs
model = graphs.parse("(float[1] x) => (float y) { e = Expand(x, n) \\n y = ReduceSum<keepdims=0>(e) }", n=[2**24])
def run():
    (process,) = graphs.run(model, engine="wlprof", backends=["CpuRef"], warmup=20).processes
    return process.base_rss_bytes, process.peak_rss_bytes
first = run()
held = np.ones(2**25); np.ones(2**26)
mark = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
print(json.dumps([first, run(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - mark]))
"""


@linux
@pytest.mark.slow
def test_peak_memory_is_the_runs_also_in_a_process_that_was_larger():
    """The model needs 64 MiB. Before the second run, the process takes 256 MiB for good, and 512 for a moment."""
    output = subprocess.run([sys.executable, "-c", _TWO_RUNS], capture_output=True, check=True).stdout
    first, second, change_of_mark = json.loads(output)
    assert second[0] - first[0] > 250 * MIB and change_of_mark == 0
    for base_bytes, peak_bytes in (first, second):
        assert 60 * MIB < peak_bytes - base_bytes < 250 * MIB


def test_weights_count_once_and_only_if_used(tmp_path):
    text = """(int64[3] ids, bool c) => (float[3, 100] y) {
        rows = Gather(table, ids)
        tied = Transpose(table)
        scale = Constant<value = float[2] {1, 2}>()
        filled = ConstantOfShape(size)
        mean = ReduceMean<keepdims=0>(scale)
        scores = MatMul(rows, tied)
        y = If(c) <then_branch = a () => (float[3, 100] p) { p = Add(scores, filled) },
                   else_branch = b () => (float[3, 100] q) { q = Add(scores, mean) }>
    }"""
    model = graphs.parse(text, table=(100, 64), size=[100], unused=(1000,))
    assert graphs.run(model).processes[0].weight_bytes == 4 * 6400 + 4 * 2 + 4 * 100 + 8

    model = graphs.parse(
        "(float[1, 64] x) => (float[1, 64] y) { h = MatMul(x, a)\n y = MatMul(h, b) }", a=(64, 64), b=(64, 64)
    )
    onnx.save(model, path := tmp_path / "m.onnx", save_as_external_data=True)
    assert graphs.run(path).processes[0].weight_bytes == 2 * 4 * 64 * 64
    first, second = model.graph.initializer
    del second.external_data[:]
    second.external_data.extend(first.external_data)
    path.write_bytes(model.SerializeToString())
    assert graphs.run(path).processes[0].weight_bytes == 4 * 64 * 64


@pytest.mark.slow
def test_a_modules_tied_weights_count_once_and_the_trial_has_one_thread():
    import torch

    module = torch.nn.Sequential(torch.nn.Embedding(100, 16), torch.nn.Linear(16, 100))
    module[1].weight = module[0].weight
    module.register_buffer("view", module[0].weight.data[:5], persistent=False)
    threads = []
    module.register_forward_hook(lambda *_: threads.append(torch.get_num_threads()))
    (process,) = wlprof.run(module, inputs=torch.arange(3), threads=2, iterations=2, peaks="skip").processes
    assert (process.weight_bytes, process.loaded_copies) == (4 * (1600 + 100), 0)
    assert threads.count(1) == 1 + len(process.one_thread_ns) == 3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("engine", "copies"), [("onnxruntime", 2), ("openvino", 2), ("wlprof", 1), ("litert", 2)]
)
def test_every_engine_is_tried_on_one_thread(engine, copies, tmp_path, monkeypatch):
    monkeypatch.setattr(one_thread, "usable_cores", lambda: 1)
    model = partitioned(tmp_path) if engine == "litert" else product()
    profile = graphs.run(model, engine=engine, threads=2, iterations=3)
    (process,) = profile.processes
    assert (
        len(process.one_thread_ns)
        == len(process.all_threads_ns)
        == wlprof.report(profile).to_dict()["inferences"]
        == 3
    )
    assert process.loaded_copies == copies


@linux
@pytest.mark.slow
def test_measures_survive_workers_the_file_and_merging(tmp_path):
    profile = graphs.run(product(), threads=2, iterations=3, processes=2)
    assert [len(process.one_thread_ns) for process in profile.processes] == [3, 0]
    for process in profile.processes:
        assert process.weight_bytes == 4 * 256 * 256
        assert process.peak_rss_bytes > process.base_rss_bytes > 20 * MIB
        assert (
            process.profiled_cpu_ns > 0 and process.unprofiled_cpu_ns > 0 and process.unprofiled_switches >= 0
        )
    wlprof.save(profile, tmp_path / "a.parquet")
    other = graphs.run(product())
    assert (
        merge([wlprof.load(tmp_path / "a.parquet"), other]).processes == profile.processes + other.processes
    )
