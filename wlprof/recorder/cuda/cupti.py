"""`Cupti`: NVIDIA's profiling library, through ctypes.

Three of its habits, all seen with CUDA 13.0, shape this code:

- After cuptiFinalize, a program with a captured graph alive dies with a launch failure. It is never called.
- If the callback for a function is switched while another thread is inside that function, the process may crash, or
  that thread's later launches all get one correlation. So callbacks go on once, and `_buffers.c` ignores them.
- A graph that was replayed while it was on goes on writing its end times to the same records after it is switched
  off. So `Clock` leaves it on once a graph has run.
"""

import ctypes
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from wlprof.errors import Error
from wlprof.recorder.cuda import buffers
from wlprof.recorder.cuda.records import COPY, DRIVER_CALL, FILL, FOLLOWED_CALLS, KERNEL, RUNTIME_CALL

KNOWN_VERSIONS = range(24, 30), range(130000, 130600)
"""Of CUPTI's interface: those of CUDA 12.6 to 12.9 and of 13.0 to 13.5, whose records `_buffers.c` can read."""

_DOMAINS = {DRIVER_CALL: 1, RUNTIME_CALL: 2}
_RESOURCES, _NODE_CREATED, _NODE_CLONED = 3, 13, 20
_WORK_KINDS = (KERNEL, COPY, FILL, 22)  # the last is for copies between devices
_MOST_FUNCTIONS = 2000
_INJECTIONS = ("CUDA_INJECTION64_PATH", "NV_COMPUTE_PROFILER_PERFWORKS_DIR", "NSYS_PROFILING_SESSION_ID")


class Drained(NamedTuple):
    records: bytes
    symbols: dict[int, bytes]
    """The kernels' names that are new, by number."""
    dropped: int
    whole_until_ns: int
    """Every call that began before this, and all the work that it launched, has now been given."""
    switched_off_ns: int = 0
    """When that last happened. The times of a graph that was launched earlier cannot be trusted."""


class Cupti:
    def __init__(self) -> None:
        """Raises `Error` with the reason if it cannot be used."""
        if any(os.environ.get(name) for name in _INJECTIONS):
            raise Error("Nsight or another tool is attached to this process")
        self._library = ctypes.CDLL(_find_library())
        self._call("GetVersion", ctypes.byref(version := ctypes.c_uint32()))
        if not any(version.value in known for known in KNOWN_VERSIONS):
            raise Error(f"its version, {version.value}, is not one that wlprof knows (CUDA 12.6 to 13.5)")
        self.call_names = dict(self._list_calls())
        """By kind and id, the functions that launch work or wait for it."""
        self._subscriber: ctypes.c_void_p | None = None
        self._refusal, self._switched_off_ns = "", 0

    def connect(self) -> None:
        """Makes us its client. It has only one."""
        self._call("GetThreadIdType", ctypes.byref(thread_ids := ctypes.c_int()))
        functions = self._library.cuptiActivityGetNextRecord, self._library.cuptiGetGraphNodeId
        next_record, find_node_id = (ctypes.cast(each, ctypes.c_void_p).value or 0 for each in functions)
        callbacks = buffers.connect(next_record, find_node_id, thread_ids.value != 0)
        lend, take, clock, see_event = map(ctypes.c_void_p, callbacks)
        self._call("ActivityRegisterTimestampCallback", clock)
        self._call("ActivityRegisterCallbacks", lend, take)
        try:
            self._call("Subscribe", ctypes.byref(subscriber := ctypes.c_void_p()), see_event, None)
            self._subscriber = subscriber
        except Error as error:  # torch.profiler keeps the one subscription after it has stopped
            self._refusal = f"another profiler has been used in this process ({error})"
            return
        for kind, number in self.call_names:
            if kind == DRIVER_CALL:  # the runtime's calls end in these
                self._library.cuptiEnableCallback(1, subscriber, _DOMAINS[kind], number)

    def disconnect(self) -> None:
        if self._subscriber is not None:
            self._library.cuptiUnsubscribe(self._subscriber)
            self._subscriber = None
        buffers.disconnect()

    def switch(self, on: bool) -> None:
        """Work that was launched while it was on is still timed afterwards.

        Without the subscription, calls come as records, and CUPTI then spends time on every call of CUDA's.
        """
        for kind in (*_WORK_KINDS, *(_DOMAINS if self._subscriber is None else ())):
            self._call("ActivityEnable" if on else "ActivityDisable", kind)
        if not on:
            self._switched_off_ns = time.perf_counter_ns()

    def listen(self, on: bool) -> None:
        """Whether calls are wanted, and their work. That is cheap to change, and CUPTI knows nothing of it."""
        buffers.listen(on)

    def has_run_graph(self) -> bool:
        """Without the subscription, that is known only once its records have come."""
        return buffers.has_run_graph()

    def drain(self, *, flush: bool = True, force: bool = False) -> Drained:
        """It does not wait for the device. With `force`, work that has not ended comes too, with no times."""
        now_ns, dropped = time.perf_counter_ns(), ctypes.c_size_t()
        if flush:
            self._call("ActivityFlushAll", int(force))
            self._library.cuptiActivityGetNumDroppedRecords(None, 0, ctypes.byref(dropped))
        records, symbols, unqueued, oldest_ns = buffers.drain()
        whole_until_ns = min(now_ns, oldest_ns) if flush else 0
        return Drained(records, symbols, dropped.value + unqueued, whole_until_ns, self._switched_off_ns)

    @contextmanager
    def watching_nodes(self) -> Iterator[None]:
        """Queues a record as each node of a CUDA graph is made or copied."""
        if (subscriber := self._subscriber) is None:
            raise Error(self._refusal)
        try:
            for event in (_NODE_CREATED, _NODE_CLONED):
                self._call("EnableCallback", 1, subscriber, _RESOURCES, event)
            yield
        finally:
            for event in (_NODE_CREATED, _NODE_CLONED):
                self._library.cuptiEnableCallback(0, subscriber, _RESOURCES, event)

    def _list_calls(self) -> Iterator[tuple[tuple[int, int], str]]:
        name = ctypes.c_char_p()
        for kind, domain in _DOMAINS.items():
            for number in range(1, _MOST_FUNCTIONS):
                failed = self._library.cuptiGetCallbackName(domain, number, ctypes.byref(name))
                if not failed and FOLLOWED_CALLS.match(text := (name.value or b"").decode()):
                    yield (kind, number), text

    def _call(self, function: str, *arguments: object) -> None:
        if status := getattr(self._library, f"cupti{function}")(*arguments):
            self._library.cuptiGetResultString(status, ctypes.byref(text := ctypes.c_char_p()))
            raise Error(f"cupti{function} gave {(text.value or b'').decode() or status}")


def _find_library() -> str:
    """The copy that the program has loaded, if any: two would disturb each other. Else one for its CUDA."""
    loaded = {
        Path(line.split(maxsplit=5)[-1])
        for line in Path("/proc/self/maps").read_text(errors="replace").splitlines()
    }
    if own := next((path for path in loaded if path.name.startswith("libcupti")), None):
        return str(own)
    majors = [
        path.name.split(".")[2] for path in loaded if path.name.startswith(("libcudart.so.", "libnvrtc.so."))
    ]
    toolkit = Path(os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH") or "/usr/local/cuda")
    folders = [
        *(Path(entry, "nvidia", package, "lib") for entry in sys.path for package in ("cu13", "cuda_cupti")),
        *(Path(sys.prefix, "lib"), toolkit / "lib64", toolkit / "extras/CUPTI/lib64"),
    ]
    for major in majors or ("13", "12"):
        for folder in folders:
            if os.path.isfile(path := folder / f"libcupti.so.{major}"):
                return str(path)
    raise Error("libcupti was not found. Install nvidia-cuda-cupti, or nvidia-cuda-cupti-cu12 for CUDA 12")
