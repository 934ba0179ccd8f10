"""The recorder's core in Python, for installs with no compiler or no GIL. `_core.pyi` documents it.

A signal's handler can run after any call, and may raise, use events or wait for another thread. So each change
is worked out first, and then made under the lock by statements that call nothing and have no loop. If the lane
or the batch has changed in between, it is worked out again.
"""

import _thread
import inspect
import struct
import sys
import time
from collections import deque
from collections.abc import Callable, Collection
from typing import Any, Self

from wlprof.recorder import layout
from wlprof.recorder.layout import CAUSED, FAILED, HEAD, LOST, MARK, PARTIAL, SKIPPED, UNSAMPLED, WARMUP

_Position = tuple[int, int, int, "Draft | None"]

_pack = struct.Struct("=" + "".join(code for _, code in layout.RECORD)).pack
_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_find_lane: "Callable[[], Lane | None] | None" = None


def activate(find_lane: "Callable[[], Lane | None] | None", generator_lanes: dict[Any, Any], /) -> None:
    global _find_lane
    _find_lane = find_lane


def current_lane() -> Any:
    return None if (find := _find_lane) is None else find()


def forget_lane() -> None:
    """This core asks for the lane every time, so there is nothing to forget."""


def plain_labels_bytes(labels: object, /) -> int:
    """In Python a short cut would be no quicker than the full check, so this core asks for that."""
    return 0


def _find_calling_generator() -> int:
    """Stands for the generator or coroutine whose `with` block called the caller. It is 0 for a function."""
    frame = sys._getframe(1).f_back
    return id(frame) if frame is not None and frame.f_code.co_flags & _SUSPENDS else 0


class Scope:
    size_bytes = 0

    def __enter__(self) -> Self:
        if (find := _find_lane) is not None:
            lane, owner = find(), _find_calling_generator()
            while lane is not None:
                lane._push(self, 0, owner, None)
                lane = lane.under
        return self

    def __exit__(self, *exception: object) -> None:
        if (find := _find_lane) is not None:
            lane, owner = find(), _find_calling_generator()
            while lane is not None:
                lane._end_event(self, FAILED if exception and exception[0] is not None else 0, owner)
                lane = lane.under


class Draft:
    def __init__(self) -> None:
        self.spans: list[tuple[Lane, list[_Frame], int]] = []
        self.lost = 0
        self.kept: bool | None = None


class _Frame:
    __slots__ = ("draft", "flags", "id", "inference", "link", "owner", "reserved_bytes", "scope", "start_ns")

    def __init__(self, scope: Scope, owner: int, position: _Position, flags: int, start_ns: int) -> None:
        self.link, self.inference, self.flags, self.draft = position
        self.scope, self.owner, self.start_ns = scope, owner, start_ns
        self.flags |= flags
        self.id = self.reserved_bytes = 0


class _Batch:
    def __init__(self) -> None:
        self.records = bytearray()
        self.scopes: dict[Any, int] = {}
        self.lanes: dict[Any, int] = {}
        self.scope_count = self.lane_count = 0


class Lane:
    under: Any = None
    depth = 0
    _too_deep = 0  # open scopes past MAX_DEPTH, which have no frame
    _outside: _Position = (0, 0, 0, None)
    _changes = 0
    _cuts: "deque[tuple[Scope, int]] | None" = None

    def __init__(self, log: "Log", /) -> None:
        self._log = log
        self._frames: list[_Frame] = []

    def lie_on(self, under: "Lane | None", /) -> None:
        self.under = under

    def position(self) -> _Position:
        for top in self._frames[-1:]:
            flags = top.flags & (WARMUP | SKIPPED) | (LOST if self._too_deep else 0)
            return top.id, top.id if top.flags & HEAD else top.inference, flags, top.draft
        return self._outside

    def follow(self, position: _Position, /) -> None:
        self._outside = position

    def open_scopes(self) -> list[Any]:
        return [frame.scope for frame in self._frames[:]]

    def mark_partial(self) -> None:
        for frame in self._frames[:]:
            frame.flags |= PARTIAL

    def begin(self, scope: Scope, flags: int, owner: object, draft: Draft | None, /) -> bool:
        return self._push(scope, flags, id(owner), draft)

    def end(self, scope: Scope, flags: int, owner: object, written_as: Scope, /) -> bool:
        if (frame := self._find(scope, id(owner))) is None:
            self._too_deep -= self._too_deep > 0
            return False
        return self._pop_through(frame, flags, written_as)

    def add(self, scope: Scope, start_ns: int, end_ns: int, position: _Position, flags: int, /) -> int:
        frame = _Frame(scope, 0, position, flags, start_ns)
        self._log._admit(frame, None, 0)
        self._log._finish(self, frame, end_ns, 0, scope, [frame])
        return frame.id

    def cut(self) -> None:
        for bottom in self._frames[:1]:
            self._pop_through(bottom, PARTIAL, bottom.scope)

    def _push(self, scope: Scope, flags: int, owner: int, draft: Draft | None) -> bool:
        log = self._log
        while not log.closed:
            changes, depth, position = self._changes, self.depth, self.position()
            if flags & HEAD:  # its fate is its own, so it cannot lean on a span whose fate is different
                apart = position[3] is not None or position[2] & SKIPPED
                position = (0, 0, position[2] & WARMUP, draft) if apart else (*position[:3], draft)
            placed = (0 if depth and position[0] else CAUSED) | (LOST if depth == layout.MAX_DEPTH else 0)
            frame = _Frame(scope, owner, position, flags | placed, log._clock())
            if log._admit(frame, self, changes):
                if frame.flags & SKIPPED == LOST and not position[2] & LOST:
                    self.mark_partial()
                return depth < layout.MAX_DEPTH
        return False

    def _find(self, scope: Scope, owner: int | None) -> _Frame | None:
        for frame in reversed(self._frames):
            if frame.scope is scope and (owner is None or frame.owner == owner):
                return frame
        return None

    def _end_event(self, scope: Scope, flags: int, owner: int) -> None:
        if self._too_deep:
            self._too_deep -= 1
        elif (frame := self._find(scope, owner)) is not None:
            self._pop_through(frame, flags, scope)
        elif self._cuts and (scope, owner) in self._cuts:
            self._cuts.remove((scope, owner))
        elif (frame := self._find(scope, None)) is not None:  # it began in another generator
            self._pop_through(frame, flags, scope)

    def _pop_through(self, last: _Frame, flags: int, written_as: Scope) -> bool:
        """Ends `last`, after those above it, which were left open, as by a suspended generator."""
        log, frames, end_ns, changes = self._log, self._frames, 0, -1
        self._too_deep = 0
        while True:
            if changes != self._changes:
                changes, end_ns = self._changes, log._clock()
            if not (tops := frames[-1:]) or (tops[0] is not last and last not in frames):
                return False
            if (top := tops[0]) is last:
                if log._finish(self, top, end_ns, flags, written_as, frames, changes):
                    return True
            elif log._finish(self, top, end_ns, PARTIAL, top.scope, frames, changes):
                changes += 1
                self._cuts = self._cuts or deque(maxlen=layout.REMEMBERED_CUTS)
                self._cuts.append((top.scope, top.owner))


class _Lock(_thread.RLock):  # type: ignore[misc]
    """It is taken by `held = True` and released by `del held`, since neither is a call.

    `with` is one on Python 3.14, where a handler can run just after it has the lock, and raise, or wait.
    """

    held: Any = property(fset=_thread.RLock.acquire, fdel=_thread.RLock.release)  # type: ignore[arg-type]


class Log:
    closed = False

    def __init__(
        self, limit_bytes: int, clock: Callable[[], int] | None, counter: memoryview | None, /
    ) -> None:
        self.limit_bytes = limit_bytes
        self.written_bytes = self.open = self.lost = self._reserved_bytes = self._last_id = 0
        self._clock = clock or time.perf_counter_ns
        self._begun = [0] if counter is None else counter
        self._lock = _Lock()
        self._batch = _Batch()

    def lose(self, events: int, /) -> None:
        self._lock.held = True
        try:
            self.lost += events
            self._begun[0] += events
        finally:
            del self._lock.held

    def settle(self, draft: Draft, keep: bool, /) -> bool:
        self._lock.held = True
        try:
            if draft.kept is None:
                draft.kept = keep
                self.lost += draft.lost * keep
                self._begun[0] += draft.lost * keep
        finally:
            del self._lock.held
        for lane, waiting, end_ns in draft.spans:
            for frame in waiting[:]:  # none, if a call that was interrupted has written it
                self._finish(lane, frame, end_ns, 0, frame.scope, waiting)
        draft.spans = []
        return draft.kept

    def drain(self) -> tuple[list[bytearray], Collection[Any], Collection[Any]]:
        batch = _Batch()
        self._lock.held = True
        try:
            batch, self._batch = self._batch, batch
            self.written_bytes = 0
        finally:
            del self._lock.held
        return [batch.records] if batch.records else [], batch.scopes, batch.lanes

    def _admit(self, frame: _Frame, lane: Lane | None, changes: int) -> bool:
        """Decides whether a new span is kept, and puts it on `lane`. False if that has changed meanwhile."""
        pushed = (frame,)
        self._lock.held = True
        try:
            if lane is not None and (lane._changes != changes or self.closed):
                return False
            if (draft := frame.draft) is not None and draft.kept is not None:
                frame.flags |= 0 if draft.kept else UNSAMPLED
                draft = frame.draft = None
            size_bytes = (
                layout.RECORD_BYTES if draft is None else layout.DRAFTED_BYTES + frame.scope.size_bytes
            )
            full = self.written_bytes + self._reserved_bytes + size_bytes > self.limit_bytes
            full |= self._batch.lane_count >= layout.MAX_LANES
            if frame.flags & UNSAMPLED:
                pass
            elif frame.flags & LOST or (full and frame.flags & (MARK | CAUSED) != MARK | CAUSED):
                frame.flags |= LOST
                if draft is not None:
                    draft.lost += 1
                else:
                    self.lost += 1
                    self._begun[0] += 1
            else:
                frame.id = self._last_id = self._last_id + 1
                frame.reserved_bytes = size_bytes
                self._reserved_bytes += size_bytes
                if draft is None and not frame.flags & MARK:
                    self.open += 1
                    self._begun[0] += 1
            if lane is not None and lane.depth == layout.MAX_DEPTH:
                lane._too_deep += 1
            elif lane is not None:
                lane._frames += pushed
                lane.depth += 1
                lane._changes += 1
        finally:
            del self._lock.held
        return True

    def _finish(
        self,
        lane: Lane,
        frame: _Frame,
        end_ns: int,
        flags: int,
        written_as: Scope,
        stack: list[_Frame],
        changes: int | None = None,
    ) -> bool:
        """Takes a span off the end of `stack` to the log, to its draft, or nowhere.

        `changes` is given if that is the lane's stack. False if the lane has changed meanwhile.
        """
        draft = frame.draft
        while True:
            batch, kept = self._batch, True if draft is None else draft.kept
            all_flags = frame.flags | flags | (PARTIAL if self.closed and changes is not None else 0)
            skipped = all_flags & SKIPPED
            record = (
                self._encode(batch, lane, frame, end_ns, all_flags, written_as)
                if kept and not skipped
                else b""
            )
            drafted = ((lane, [frame], end_ns),) if kept is None else ()
            self._lock.held = True
            try:
                if not stack or stack[-1] is not frame or (changes is not None and changes != lane._changes):
                    return False
                if batch is not self._batch or (draft is not None and draft.kept is not kept):
                    continue
                del stack[-1]
                if changes is not None:
                    lane.depth -= 1
                    lane._changes += 1
                if skipped:
                    return True
                if draft is not None and kept is None:
                    frame.flags, frame.scope = all_flags, written_as
                    draft.spans += drafted
                    return True
                self._reserved_bytes -= frame.reserved_bytes
                if kept:
                    batch.records += record
                    self.written_bytes += layout.RECORD_BYTES
                    self._begun[0] += draft is not None and not all_flags & MARK
                    self.open -= draft is None and not all_flags & MARK
                return True
            finally:
                del self._lock.held

    def _encode(
        self, batch: _Batch, lane: Lane, frame: _Frame, end_ns: int, flags: int, scope: Scope
    ) -> bytes:
        """Lists the span's scope and lane in the batch. The record is empty if that has been drained."""
        if scope not in batch.scopes or lane not in batch.lanes:
            self._lock.held = True
            try:
                if batch is not self._batch:
                    return b""
                if scope not in batch.scopes:
                    batch.scopes[scope] = batch.scope_count
                    batch.scope_count += 1
                    self.written_bytes += scope.size_bytes or layout.ENTRY_BYTES
                if lane not in batch.lanes:
                    batch.lanes[lane] = batch.lane_count
                    batch.lane_count += 1
                    self.written_bytes += layout.ENTRY_BYTES
            finally:
                del self._lock.held
        link, inference = frame.id - frame.link, frame.id - frame.inference
        return _pack(
            frame.id,
            frame.start_ns,
            end_ns,
            link if frame.link and link < 2**32 else 0,
            inference if frame.inference and inference < 2**32 else 0,
            batch.scopes[scope],
            batch.lanes[lane] << layout.FLAG_BITS | flags,
        )
