"""A stand-in for CUPTI that plays back records from a real card, and the script that captured them.

On a machine with a GPU, `python -m tests.support.cuda_card FILE` captures them anew.
"""

import json
import sys
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import wlprof
from wlprof.recorder.cuda import buffers, clock, graphs
from wlprof.recorder.cuda.cupti import Cupti, Drained
from wlprof.recorder.cuda.records import (
    CLONE,
    DRIVER_CALL,
    KERNEL,
    NODE,
    RECORD,
    RUNTIME_CALL,
    SWITCH,
    Record,
)

CAPTURED = Path(__file__).with_name("cuda_records.json")
_ON_HOST = (DRIVER_CALL, RUNTIME_CALL, NODE, CLONE)


class Card:
    """`play` makes a captured step's calls now. Its work runs after all earlier work, and comes after `finish`.

    As on the real one, a replay while it is off moves the ends in the records of earlier replays.
    """

    def __init__(self):
        self.captured = json.loads(CAPTURED.read_text())
        self.call_names = {(kind, number): name for kind, number, name in self.captured["calls"]}
        self.is_on, self.dropped, self.finishes_at_once = False, 0, False
        self._ready, self._running, self._since_ns = [], [], None
        self._free_ns = self._correlation = self._switched_off_ns = 0
        self.sees_replays, self._listens, self._ran_graph = True, False, False

    def play(self, step):
        records = [Record(*fields) for fields in self.captured["steps"][step]]
        thread, task = buffers.identify_caller()
        self._ready.append(Record(SWITCH, 0, time.perf_counter_ns(), 0, 0, thread, 0, 0, task, 0))
        self._correlation += 10**6
        if step == "replay" and not self.is_on:
            self._running = [
                one._replace(end_ns=one.end_ns + 10**9 * bool(one.detail)) for one in self._running
            ]
        self._ran_graph |= step == "replay" and self.is_on and self.sees_replays
        is_on = self.is_on and self._listens
        for record in records:
            record = record._replace(correlation=record.correlation + self._correlation)
            now_ns = time.perf_counter_ns()
            if record.kind in _ON_HOST and (is_on or record.kind in (NODE, CLONE)):
                self._ready.append(
                    record._replace(start_ns=now_ns, end_ns=time.perf_counter_ns(), place=thread)
                )
            elif is_on:
                start_ns = max(now_ns, self._free_ns)
                self._free_ns = start_ns + record.end_ns - record.start_ns
                self._running.append(record._replace(start_ns=start_ns, end_ns=self._free_ns))
                self._since_ns = self._since_ns or self._ready[-1].start_ns - 10**6

    def work_ns(self, step):
        records = (Record(*fields) for fields in self.captured["steps"][step])
        return sum(record.end_ns - record.start_ns for record in records if record.kind not in _ON_HOST)

    def finish(self):
        self._ready, self._running, self._since_ns = self._running + self._ready, [], None

    def finish_first(self):
        self._ready.insert(0, self._running.pop(0))

    def connect(self):
        pass

    disconnect = connect

    def switch(self, on):
        self.is_on = on
        self._switched_off_ns = self._switched_off_ns if on else time.perf_counter_ns()

    def listen(self, on):
        self._listens = on

    def has_run_graph(self):
        return self._ran_graph

    def drain(self, *, flush=True, force=False):
        if self.finishes_at_once:
            self.finish()
        elif force:
            self._running = [record._replace(start_ns=0, end_ns=0) for record in self._running]
            self.finish()
        records, self._ready, dropped, self.dropped = self._ready, [], self.dropped, 0
        symbols = {int(number): name.encode() for number, name in self.captured["symbols"].items()}
        whole_until_ns = (self._since_ns or time.perf_counter_ns()) * flush
        self._ran_graph |= any(record.kind == KERNEL and record.detail for record in records)
        data = b"".join(RECORD.pack(*record) for record in records)
        return Drained(data, symbols, dropped, whole_until_ns, self._switched_off_ns)

    @contextmanager
    def watching_nodes(self):
        yield


def capture_graph(card):
    """Of the events "product" and "relu", whose kernels the step "replay" then runs."""
    graph = threading.Event()  # any object stands for it
    with graphs.capturing(clock.find_clock(), graph):
        with wlprof.inference("net"):
            for step in ("product", "relu"):
                with wlprof.event(step):
                    card.play(f"capture {step}")
        card.play("instantiate")
    return graph


def capture(path):
    import torch

    images, matrix = torch.ones(64, 64, 56, 56, device="cuda"), torch.ones(2048, 2048, device="cuda")
    filters, graph = torch.ones(64, 64, 3, 3, device="cuda"), torch.cuda.CUDAGraph()
    eager = {
        "conv": lambda: torch.nn.functional.conv2d(images, filters),
        "product": lambda: matrix @ matrix,
        "relu": images.relu,
        "fetch": matrix.cpu,
    }
    for call in eager.values():
        call()
    torch.cuda.synchronize()
    cupti, steps, symbols = Cupti(), {}, {}

    def keep(step, **how):
        drained = cupti.drain(**how)
        steps[step] = [fields for fields in RECORD.iter_unpack(drained.records) if fields[0] != SWITCH]
        symbols.update({number: name.decode() for number, name in drained.symbols.items()})

    cupti.connect()
    with cupti.watching_nodes():
        with torch.cuda.graph(graph):
            for step in ("product", "relu"):
                eager[step]()
                keep(f"capture {step}", flush=False)
        keep("instantiate", flush=False)
    cupti.listen(True)
    for step, call in (eager | {"replay": graph.replay}).items():
        cupti.switch(True), call(), cupti.switch(False), torch.cuda.synchronize()
        keep(step)
    cupti.disconnect()
    profiled_ns = {}
    for step, call in eager.items():
        with torch.profiler.profile() as profiler:
            call(), torch.cuda.synchronize()
        on_device = (
            event for event in profiler.events() if event.device_type == torch.autograd.DeviceType.CUDA
        )
        profiled_ns[step] = round(sum(event.self_device_time_total for event in on_device) * 1000)
    used = {fields[:2] for records in steps.values() for fields in records}
    captured = {
        "card": f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}",
        "calls": [[*key, name] for key, name in cupti.call_names.items() if key in used],
        "symbols": symbols,
        "steps": steps,
        "torch_profiler_ns": profiled_ns,
    }
    Path(path).write_text(json.dumps(captured) + "\n")


if __name__ == "__main__":
    capture(sys.argv[1])
