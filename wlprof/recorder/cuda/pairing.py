"""Pairs the work that a device did with the calls that launched it. The two come apart, and in any order.

The program waits for the GIL meanwhile, and may launch 100,000 kernels a second. So this works on whole columns.
"""

import bisect
import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from wlprof.data.spans import Ints
from wlprof.recorder.cuda.records import (
    CLONE,
    COPY,
    DRIVER_CALL,
    FILL,
    KERNEL,
    NODE,
    RECORD,
    RUNTIME_CALL,
    SWITCH,
    Record,
    make_copy,
    make_kernel,
    make_wait,
)
from wlprof.recorder.events import Event

if TYPE_CHECKING:
    from wlprof.recorder.cuda.cupti import Drained

Records = NDArray[np.void]

_RECORDS = np.dtype(list(zip(Record._fields, RECORD.format.removeprefix("="), strict=True)))
_LONGEST_CALL_NS = 60 * 10**9  # a copy can end before its call returns


class Launched(NamedTuple):
    """The work that one task of one thread launched, and its waits for the device, in the order of its calls.

    A graph's work may come in several of these.
    """

    thread: int
    task: int
    returned_ns: Ints
    """When the call behind each returned."""
    columns: list[list[Any]]
    """For each: a number for its call; `returned_ns`; its event, start and end; its queue, which is a device and a
    stream on that, or None for a wait; and its node in a CUDA graph, or 0."""


class Pairing:
    def __init__(self, call_names: Mapping[tuple[int, int], str]) -> None:
        self.new_nodes: list[tuple[int, int]] = []
        """When each was made, and its id. Whoever has captured a graph takes these and the next."""
        self.new_clones: list[tuple[int, int]] = []
        """The id of each, and that of its original."""
        self.captured: dict[int, tuple[int, Event]] = {}
        """By a node's id, the span that was open when it was captured: a number for that call, and its event."""
        self._waits = {key: wait for key, name in call_names.items() if (wait := make_wait(name))}
        self._followed = np.array([kind << 32 | name for kind, name in call_names], np.int64)
        self._waiting = np.array([kind << 32 | name for kind, name in self._waits], np.int64)
        self._symbols: dict[int, bytes] = {}
        self._kernels: dict[tuple[int, int], Event] = {}
        self._calls: Records = np.empty(0, _RECORDS)  # whose work may yet come
        self._work: Records = np.empty(0, _RECORDS)  # whose call may yet come
        self._switches: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)

    def pair(self, drained: "Drained") -> tuple[list[Launched], int]:
        """What is new, and how many records were lost."""
        self._symbols |= drained.symbols
        records = np.frombuffer(drained.records, _RECORDS)
        self._keep_context(records)
        # Work has no times if it had not ended, or if there was no room for them on the device.
        is_timed = (records["start_ns"] > 0) & (records["start_ns"] <= records["end_ns"])
        is_work = np.isin(records["kind"], (KERNEL, COPY, FILL))
        new_calls = records[is_timed & np.isin(_join(records["kind"], records["name"]), self._followed)]
        calls = np.concatenate([self._calls, new_calls])
        work = np.concatenate([self._work, records[is_timed & is_work]])

        # A call of the runtime and those of the driver inside it share a correlation. The first has the work.
        correlations, firsts = np.unique(calls["correlation"], return_index=True)
        is_paired = np.isin(work["correlation"], correlations)
        launchers = firsts[np.searchsorted(correlations, work["correlation"][is_paired])]
        paired = work[is_paired]
        is_sound = (paired["detail"] == 0) | (calls["end_ns"][launchers] > drained.switched_off_ns)
        is_wait = np.isin(_join(new_calls["kind"], new_calls["name"]), self._waiting)
        waits = len(self._calls) + np.flatnonzero(is_wait)
        done = np.concatenate([calls[waits], paired[is_sound]])
        launched = list(self._group_by_task(done, calls, np.concatenate([waits, launchers[is_sound]])))

        self._calls, self._work = calls, work[~is_paired]
        self._forget_before(drained.whole_until_ns)
        return launched, drained.dropped + int((is_work & ~is_timed).sum() + (~is_sound).sum())

    def _keep_context(self, records: Records) -> None:
        """The records that are neither calls nor work."""
        kinds = records["kind"]
        for thread, time_ns, task in records[kinds == SWITCH][["place", "start_ns", "detail"]].tolist():
            self._switches[thread].append((time_ns, task))
        self.new_nodes += records[kinds == NODE][["start_ns", "detail"]].tolist()
        self.new_clones += records[kinds == CLONE][["detail", "size_bytes"]].tolist()

    def _group_by_task(self, done: Records, calls: Records, call_of: Ints) -> Iterator[Launched]:
        """`done` is work and waits, and `call_of` gives each one's place among `calls`."""
        threads, returned_ns = calls["place"][call_of], calls["end_ns"][call_of]
        tasks = self._find_tasks(threads, returned_ns)
        columns = [
            call_of,
            returned_ns,
            self._find_events(done),
            done["start_ns"],
            done["end_ns"],
            _find_queues(done),
            done["detail"],
        ]
        order = np.lexsort((call_of, returned_ns, tasks, threads))
        for first, end in list_runs(threads[order], tasks[order]):
            rows = order[first:end]
            own = [column[rows].tolist() for column in columns]
            yield Launched(int(threads[rows[0]]), int(tasks[rows[0]]), returned_ns[rows], own)

    def _find_tasks(self, threads: NDArray[Any], times_ns: Ints) -> NDArray[np.uint64]:
        """Before a thread's first known switch it was running that task too. With none, the task is 0."""
        tasks, order = np.zeros(len(threads), np.uint64), np.argsort(threads, kind="stable")
        for first, end in list_runs(threads[order]):
            rows = order[first:end]
            if switches := self._switches.get(int(threads[rows[0]])):
                since_ns, running = zip(*switches, strict=True)
                places = np.searchsorted(since_ns, times_ns[rows], "right") - 1
                tasks[rows] = np.array(running, np.uint64)[np.maximum(places, 0)]
        return tasks

    def _find_events(self, done: Records) -> NDArray[np.object_]:
        keys = _join(done["kind"] << 16 | done["device"], done["name"])
        _, firsts, places = np.unique(keys, return_index=True, return_inverse=True)
        events = [self._find_event(*key) for key in done[firsts][["kind", "name", "device"]].tolist()]
        return np.fromiter(events, object, len(events))[places]

    def _find_event(self, kind: int, name: int, device: int) -> Event:
        if kind in (RUNTIME_CALL, DRIVER_CALL):
            return self._waits[kind, name]
        if kind != KERNEL:
            return make_copy(kind, name & 255, device)
        if (event := self._kernels.get((name, device))) is None:
            event = self._kernels[name, device] = make_kernel(self._symbols.get(name, b""), device)
        return event

    def _forget_before(self, time_ns: int) -> None:
        """Work that still has no call long after that was launched while the clock was being switched."""
        self._calls = self._calls[self._calls["end_ns"] >= time_ns]
        self._work = self._work[self._work["start_ns"] >= time_ns - _LONGEST_CALL_NS]
        for switches in self._switches.values():
            del switches[: max(bisect.bisect_left(switches, (time_ns, 0)) - 1, 0)]


def list_runs(*columns: NDArray[Any]) -> list[tuple[int, int]]:
    """The first row and the end of each run of rows that are equal in all the columns."""
    changes = np.flatnonzero(np.any([column[1:] != column[:-1] for column in columns], axis=0)) + 1
    return list(itertools.pairwise([0, *changes.tolist(), len(columns[0])])) if len(columns[0]) else []


def _find_queues(done: Records) -> NDArray[np.object_]:
    is_wait = np.isin(done["kind"], (RUNTIME_CALL, DRIVER_CALL))
    keys, places = np.unique(np.where(is_wait, -1, _join(done["device"], done["place"])), return_inverse=True)
    queues = (None if key < 0 else divmod(key, 2**32) for key in keys.tolist())
    return np.fromiter(queues, object, len(keys))[places]


def _join(high: NDArray[Any], low: NDArray[Any]) -> Ints:
    """One key from two columns of 32 bits."""
    keys: Ints = high.astype(np.int64) << 32 | low.astype(np.int64)
    return keys
