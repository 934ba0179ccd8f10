"""The records that `_buffers.c` queues, and the events that they become."""

import ctypes
import functools
import re
import struct
from dataclasses import replace
from typing import Any, NamedTuple

from wlprof.data.memo import cache_by_workload
from wlprof.data.tables import FROM_GRAPH, Workload
from wlprof.recorder.events import MAX_LABEL_CHARS, Event, named_workload

SWITCH, COPY, FILL, DRIVER_CALL, RUNTIME_CALL, KERNEL, NODE, CLONE = 0, 1, 2, 4, 5, 10, 100, 101
RECORD = struct.Struct("=IIqqIIIIQQ")


class Record(NamedTuple):
    """The layout of `RECORD`."""

    kind: int
    name: int
    """A kernel's is a number from `drain`, and a call's is CUPTI's for the function. A copy's has its direction."""
    start_ns: int
    end_ns: int
    correlation: int
    """Equal in a call and in all the work that it launched."""
    place: int
    """A call's thread, or the work's stream."""
    device: int
    status: int
    detail: int
    """The work's node in a CUDA graph, or 0. For a SWITCH, the task that the thread runs from now on."""
    size_bytes: int
    """For a CLONE, the node that `detail` is a copy of."""


FOLLOWED_CALLS = re.compile(
    r"cu(da)?(Launch(Cooperative)?Kernel|GraphLaunch|Memcpy|Memset|(Device|Ctx|Stream|Event)Synchronize)"
)
_WAITS = re.compile(r"Synchronize|^cu(da)?Memcpy(?!.*Async)")
_DIRECTIONS = {
    1: "HtoD",
    2: "DtoH",
    3: "HtoA",
    4: "AtoH",
    5: "AtoA",
    6: "AtoD",
    7: "DtoA",
    8: "DtoD",
    9: "HtoH",
    10: "PtoP",
}


@functools.lru_cache(256)
def make_wait(call: str) -> Event | None:
    """None unless a function of this name waits for the device."""
    return (
        Event(named_workload(re.sub(r"_(v\d+|pt[ds][sz])", "", call), "wait"))
        if _WAITS.search(call)
        else None
    )


def make_kernel(symbol: bytes, device: int) -> Event:
    name = _demangle(symbol).decode(errors="replace")[:MAX_LABEL_CHARS] or "(kernel)"
    return Event(named_workload(name, "kernel", backend=f"cuda:{device}"))


@functools.lru_cache(1024)
def make_copy(kind: int, direction: int, device: int) -> Event:
    name = "Memset" if kind == FILL else f"Memcpy {_DIRECTIONS.get(direction, '')}".strip()
    return Event(replace(named_workload(name, "copy", backend=f"cuda:{device}"), family="data movement"))


@cache_by_workload
def mark_from_graph(workload: Workload) -> Event:
    """For work of a CUDA graph whose module is not known. It gets a row of its own."""
    guid = named_workload(workload.name, workload.kind, op=FROM_GRAPH, backend=workload.backend).guid
    return Event(replace(workload, guid=guid, attributes={FROM_GRAPH: "true"}))


def _demangle(symbol: bytes) -> bytes:
    if not symbol.startswith(b"_Z") or (demangle := _find_demangler()) is None:
        return symbol
    if not (text := demangle(symbol, None, None, ctypes.byref(ctypes.c_int()))):
        return symbol
    try:
        return ctypes.string_at(text)
    finally:
        ctypes.CDLL(None).free(ctypes.c_void_p(text))


@functools.cache
def _find_demangler() -> Any:
    try:
        demangle = ctypes.CDLL("libstdc++.so.6")["__cxa_demangle"]
    except OSError:
        return None
    demangle.restype = ctypes.c_void_p
    return demangle
