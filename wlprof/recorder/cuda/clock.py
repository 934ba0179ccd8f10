"""`Clock`: this process's one use of CUPTI. It is on while any recording wants it, and hands each its records."""

import os
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from wlprof.data.notes import Code
from wlprof.data.tables import Note
from wlprof.errors import Error, first_line
from wlprof.recorder.capture import Capture
from wlprof.recorder.cuda import buffers
from wlprof.recorder.cuda.cupti import Cupti, Drained
from wlprof.recorder.cuda.follower import Follower
from wlprof.recorder.cuda.pairing import Pairing
from wlprof.recorder.cuda.rivals import make_way_for_pytorch
from wlprof.recorder.waiting import start_thread

_MOST_QUEUED = 100_000  # records. A recording in memory has no thread that would collect them before its end
_MOST_WAITING = 2000  # inferences, of about 2 KB each, which may have launched nothing
_POLL_S = 0.005


class Clock:
    def __init__(self, cupti: Cupti) -> None:
        self.pairing = Pairing(cupti.call_names)
        self.obstacle: str | None = None
        """Why it cannot be on now."""
        self._cupti, self._followers = cupti, list[Follower]()
        self._switching, self._collecting = threading.RLock(), threading.RLock()
        self._connected = self._on = self._has_helper = False
        self._wanted = self._capturing = 0
        self._freed: deque[tuple[int, list[int]]] = deque()  # when each graph was freed, and its nodes

    def add(self, follower: Follower) -> None:
        self._followers = [*self._followers, follower]

    def want(self, change: int) -> bool:
        """Counts one more or one fewer reason to be on. Returns whether it is."""
        with self._switching:
            self._wanted += change
            self._cupti.listen(self._wanted > 0)
            # Off, later replays of a graph would spoil the records that recordings still wait for.
            must_stay_on = self._on and bool(self._followers) and self._cupti.has_run_graph()
            wanted = (self._wanted > 0 or must_stay_on) and self.obstacle is None
            if wanted != self._on and not self._capturing:
                try:
                    self._connect()
                    self._cupti.switch(wanted)
                    self._on = wanted
                except Error as error:
                    self._on, self.obstacle = False, str(error)
            return self._on

    def make_way(self, obstacle: str | None) -> None:
        """For another profiler, which is about to start. With None, that has ended."""
        if obstacle is not None and self._connected:
            self.collect()
        with self._switching:
            self.obstacle = obstacle
            self.want(0)
            if obstacle is not None and self._connected:
                self._drain(force=True)  # or the other profiler would be given our buffers
                self._cupti.disconnect()
                self._connected = False
        for follower in self._followers if obstacle else ():
            follower.give_up(obstacle or "")

    def collect(self, *, deadline_s: float | None = None) -> None:
        """Hands on what the device has finished. With a deadline, it waits until then for all that was launched."""
        with self._collecting:
            begun_ns = time.perf_counter_ns()
            while (drained := self._drain()) is not None:
                self._hand_on(drained)
                if deadline_s is None or drained.whole_until_ns >= begun_ns:
                    break
                if time.monotonic() >= deadline_s:
                    if (drained := self._drain(force=True)) is not None:
                        self._hand_on(drained)
                    break
                time.sleep(_POLL_S)

    def collect_if_full(self, waiting: int) -> None:
        """`waiting` is how many inferences the caller holds back."""
        if (waiting > _MOST_WAITING or buffers.count_queued() > _MOST_QUEUED) and not self._has_helper:
            self._has_helper = True
            start_thread(self._help, "wlprof-cuda")

    def remove(self, follower: Follower) -> None:
        self._followers = [other for other in self._followers if other is not follower]
        self.want(0)

    @contextmanager
    def watching_nodes(self) -> Iterator[None]:
        """Around the capture of a graph, which other calls of CUPTI could break. Afterwards `pairing` has its nodes."""
        with ExitStack() as undo:
            with self._switching:
                if self.obstacle is not None:
                    raise Error(self.obstacle)
                self._connect()
                undo.enter_context(self._cupti.watching_nodes())
                self._capturing += 1
            try:
                yield
            finally:
                with self._switching:
                    self._capturing -= 1
                    self.want(0)
        with self._collecting:
            self._hand_on(self._cupti.drain(flush=False))

    def free_nodes(self, nodes: list[int]) -> None:
        """Their graph is gone, but the records of its last replays may still come. It takes no lock, as the garbage
        collector calls it."""
        self._freed.append((time.perf_counter_ns(), nodes))

    def _connect(self) -> None:
        if not self._connected:
            self._cupti.connect()
            self._connected = True

    def _drain(self, *, force: bool = False) -> Drained | None:
        if not self._connected or self._capturing:
            return None
        try:
            return self._cupti.drain(force=force)
        except Error as error:
            self.obstacle = str(error)
            for follower in self._followers:
                follower.give_up(self.obstacle)
            return None

    def _hand_on(self, drained: Drained) -> None:
        launches, lost = self.pairing.pair(drained)
        for follower in self._followers:
            follower.take(launches, lost, drained.whole_until_ns)
        while self._freed and (self._freed[0][0] < drained.whole_until_ns or not self._followers):
            for node in self._freed.popleft()[1]:
                self.pairing.captured.pop(node, None)

    def _help(self) -> None:
        try:
            self.collect()
        finally:
            self._has_helper = False


_making = threading.Lock()
_made: list[Clock | str] = []


def find_clock() -> Clock:
    """Raises `Error` with the reason if there can be none."""
    with _making:
        if not _made:
            try:
                make_way_for_pytorch(clock := Clock(Cupti()))
                _made.append(clock)
            except Exception as error:  # the library may fail to load, or lack a function
                _made.append(first_line(error))
        if isinstance(clock_or_reason := _made[0], str):
            raise Error(clock_or_reason)
        return clock_or_reason


def follow(recording: Capture) -> None:
    """Sets its `follower`, or notes why it can have none."""
    try:
        clock = find_clock()
    except Error as error:
        recording.may_follow = False
        recording.note(
            Note(Code.NO_CUDA_CLOCK, f"CUDA kernels are not timed, as CUPTI cannot be used: {error}.")
        )
        return
    with _making:
        if recording.follower is None and not recording.log.closed:
            recording.follower = Follower(recording, clock)


def _leave_to_parent() -> None:
    """A forked child cannot use its parent's CUDA."""
    global _making
    _making = threading.Lock()
    if _made:
        _made[:] = ["this process was forked from one that used it"]


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_to_parent)
