"""Puts the times that a device measured into the recording, on the host's clock."""

import bisect
import contextlib
import threading
import time
import weakref
from collections import deque
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import pyopencl as cl

from wlprof.recorder import late
from wlprof.recorder.capture import Capture
from wlprof.recorder.events import Event
from wlprof.runtime.backends.gpu_acc.device import Device

_START, _END = cl.profiling_info.START, cl.profiling_info.END
_PROBES = 5
_PROBE_EVERY_NS = 10**9
_MOST_PENDING = 4096

_Command = tuple[Any, Event, late.Place]
"""OpenCL's event for it, what it is, and where it was launched."""


class _Batch(NamedTuple):
    """Commands in a row, of one inference, whose times have not been read."""

    ticket: late.Ticket
    commands: list[_Command]


@dataclass(frozen=True)
class Offset:
    """The host's clock less the device's, give or take `error_ns`."""

    value_ns: int
    error_ns: int
    taken_ns: int


def probe(device: Device, queue: Any) -> Offset:
    """Brackets tiny commands between two readings of the host's clock.

    `clGetDeviceAndHostTimer` would do this, but common drivers refuse it.
    """
    buffer, lows, highs = device.buffer(4), [], []
    for _ in range(_PROBES):
        before_ns = time.perf_counter_ns()
        command = cl.enqueue_fill_buffer(queue, buffer, bytes(4), 0, 4)
        command.wait()
        highs.append(time.perf_counter_ns() - command.get_profiling_info(_END))
        lows.append(before_ns - command.get_profiling_info(_START))
    low, high = max(lows), min(highs)
    return Offset((low + high) // 2, abs(high - low) // 2 + 1, before_ns)


class Timeline:
    """One queue's track in one recording.

    Reading a command's times costs about as much as launching it, so that is put off until the host would
    otherwise be waiting for the device, or the recording is read. The offset is measured at both ends of the
    recording and every second between; the track's error covers how far it moved from one to the next.
    """

    def __init__(self, recording: Capture, device: Device, name: str) -> None:
        self.recording = weakref.ref(recording)
        self._pending: deque[_Batch] = deque()
        self._unread = 0
        self._device = device
        self._track = late.SideTrack(name, "device")
        self._lock = threading.RLock()  # a signal's handler may stop the recording
        self._queue = cl.CommandQueue(device.context, properties=cl.command_queue_properties.PROFILING_ENABLE)
        self._offset = probe(device, self._queue)
        self._error_ns = self._offset.error_ns
        self._track.describe(clock_offset_ns=self._offset.value_ns, clock_error_ns=self._error_ns)

    def expect(self, command: Any, scope: Event, place: late.Place) -> None:
        """Holds the caller's inference back for the command's times. Commands in a row share a ticket."""
        with self._lock:
            batch = self._pending[-1] if self._pending else None
            if batch is None or not batch.ticket.covers(place):
                if (ticket := late.leave_ticket(self._settle)) is None:
                    return
                self._pending.append(batch := _Batch(ticket, []))
            batch.commands.append((command, scope, place))
            self._unread += 1
        if self._unread % _MOST_PENDING == 0:
            self.gather_finished()

    def gather_finished(self) -> None:
        """Never waits. The queue is in order, so all before a complete command are complete."""
        with self._lock:
            while self._pending:
                ticket, commands = self._pending[0]
                count = bisect.bisect_left(commands, True, key=_is_unfinished)
                finished, commands[:count] = commands[:count], []
                self._unread -= count
                ticket.add_launched(self._read_times(finished), self._track)
                if commands:
                    return
                self._pending.popleft().ticket.close()

    def _read_times(self, commands: list[_Command]) -> list[tuple[Event, int, int, late.Place]]:
        offset_ns, spans = self._offset.value_ns, []
        for command, scope, place in commands:
            start_ns = command.get_profiling_info(_START) + offset_ns
            end_ns = command.get_profiling_info(_END) + offset_ns
            spans.append((scope, start_ns, end_ns if end_ns > start_ns else start_ns, place))
        return spans

    def keep_time(self, *, force: bool = False) -> None:
        if force or time.perf_counter_ns() - self._offset.taken_ns > _PROBE_EVERY_NS:
            old, new = self._offset, probe(self._device, self._queue)
            moved_ns = abs(new.value_ns - old.value_ns)
            # A probe of a busy device is vague: it replaces the last one only if it is better or rules it out.
            keep_old = new.error_ns > old.error_ns and moved_ns <= new.error_ns
            self._offset = replace(old, taken_ns=new.taken_ns) if keep_old else new
            self._error_ns = max(self._error_ns, 0 if keep_old else new.error_ns + moved_ns)
            self._track.describe(clock_offset_ns=self._offset.value_ns, clock_error_ns=self._error_ns)

    def _settle(self, final: bool) -> None:
        if not final:
            self.gather_finished()
            return
        with self._lock:
            last = next((batch.commands[-1] for batch in reversed(self._pending) if batch.commands), None)
        with contextlib.suppress(cl.Error):  # whoever waited for it has been told
            if last is not None:
                last[0].wait()
        with self._lock:
            self.gather_finished()
            if any(entry is last for batch in self._pending for entry in batch.commands):
                for ticket, commands in self._pending:
                    ticket.lose(
                        "The device failed some of its work, which has no times.", events=len(commands)
                    )
                self._pending.clear()
                self._unread = 0
        with contextlib.suppress(cl.Error):
            self.keep_time(force=True)


def _is_unfinished(entry: _Command) -> bool:
    return bool(entry[0].command_execution_status != cl.command_execution_status.COMPLETE)
