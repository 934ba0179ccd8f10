"""Ties the end of a `with inference` block to its own beginning, wherever and however the block ends.

One `Inference` serves many blocks at once, and `__exit__` is not told which of them it ends. But a `with`
statement looks `__exit__` up just before it calls `__enter__`, and keeps the result until the block is over.
So each look-up makes a new `Block`, which that `__enter__` takes. A block therefore ends rightly on another
thread, or out of order. And if an exception from a signal's handler stops `__enter__` or `__exit__` short, the
statement lets go of what it looked up, which ends the block.
"""

import functools
import sys
import threading
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from types import FrameType
from typing import TYPE_CHECKING, Any

from wlprof.recorder import capture, core, cuda, tasks
from wlprof.recorder.capture import HeldByGenerator, Lane, Origin
from wlprof.recorder.layout import FAILED
from wlprof.recorder.runs import Run

if TYPE_CHECKING:
    from wlprof.recorder.events import Inference


class Block:
    """One use of an inference, with a `Run` in each capture."""

    __slots__ = ("borrowed", "earlier", "generator", "inner", "mark", "outer", "runs", "scope", "watch")

    def __init__(self, scope: "Inference") -> None:
        self.scope = scope
        self.runs: list[Run] | None = None  # until it is entered
        self.inner: tuple[Origin, ...] | None = None
        self.generator: FrameType | None = None
        self.watch: object = None
        self.earlier: Block | None = None

    def begin(self, caller: FrameType | None) -> None:
        self.runs = []
        if (lane := core.current_lane()) is None:
            return
        self.outer = inner = capture.origins.get() or lane.inherited
        generator, own_lanes = tasks.find_yielding_frame(caller), {}
        if generator is not None and generator not in capture.generators:
            self.borrowed: list[tuple[Lane, Lane]] = []
            self.mark: int | None = None
            """By which the CUDA clock tells its generator's launches from others on the same thread."""
            self.generator = generator
        while lane is not None:
            head, own = find_head(lane, self.outer) if self.outer else None, lane
            if self.generator is not None and (head is None or not lane.depth):
                own = own_lanes[lane.capture] = self._borrow_lane(lane, head)
            self.runs.append(run := Run(self.scope, own, head))
            if head is None:
                inner = (
                    (run, *[o for o in inner if o.open and o.capture is not run.capture]) if inner else (run,)
                )
            run.begin(lane.depth > 0 and head is None and is_in_setup(lane))
            lane = lane.under
        if self.generator is not None and own_lanes:
            drivers = {capture.identify_driver(tasks.find_task())}
            for run in self.runs:
                run.drivers = drivers
            capture.generators[self.generator] = HeldByGenerator(self, own_lanes, inner, drivers)
            core.forget_lane()
        if inner is not self.outer:
            self.inner = inner
            capture.origins.set(inner)
        if self.generator is not None and own_lanes and cuda.is_in_use():
            self.mark = cuda.buffers.mark_generator(self.generator)
            core.current_lane()  # which tells the clock whose launches those are

    def _borrow_lane(self, lane: Lane, head: Run | None) -> Lane:
        own = (
            lane.spares.pop()
            if lane.spares
            else lane.capture.new_lane(f"{lane.track.name}, generator", "task")
        )
        own.follow(lane.position() if head is not None or lane.depth else capture.NOWHERE)
        self.borrowed.append((lane, own))
        return own

    def end(self, flags: int) -> None:
        """Calling it again finishes whatever an interrupted call left undone."""
        for run in self.runs or ():
            run.end(flags)
        if (generator := self.generator) is not None:
            if (held := capture.generators.get(generator)) is not None and held.block is self:
                capture.generators.pop(generator, None)
            self.generator = None
            if self.mark is not None:
                cuda.buffers.unmark_generator(self.mark)
            for lane, own in self.borrowed:
                lane.spares.append(own)
            core.forget_lane()
        if self.inner is not None and capture.origins.get() is self.inner:
            capture.origins.set(self.outer)
        self.watch = None

    def __exit__(self, *exception: object) -> None:
        if self.runs is not None:
            self.end(FAILED if exception and exception[0] is not None else 0)
        else:  # it was looked up for a call by hand
            self._abandon(None)
            _leave_by_hand(self.scope, *exception, caller=sys._getframe().f_back)

    def _abandon(self, _reference: object) -> None:
        self.watch = None
        if _next.block is self:
            _next.block = self.earlier
        self.end(FAILED)


def find_head(lane: Lane, origins: tuple[Origin, ...]) -> Run | None:
    """The outermost run that an inference which began now on this lane would be part of."""
    if (origin := lane.capture.find_origin(origins)) is None or (head := origin.head) is None:
        return None
    suspended = origin is head and head.drivers is not None and lane is not head.lane
    return None if suspended and capture.identify_driver(tasks.find_task()) in (head.drivers or ()) else head


def is_in_inference() -> bool:
    return any(origin.open and origin.head is not None for origin in capture.origins.get())


def is_in_setup(lane: Lane) -> bool:
    return any(scope.workload.kind == "setup" for scope in lane.open_scopes())


class _Next(threading.local):
    block: Block | None = None
    """The block whose `__exit__` this thread has just looked up."""


_next = _Next()
_by_hand: ContextVar[tuple[Block, ...]] = ContextVar("wlprof.by_hand", default=())
"""The open blocks that no `with` statement holds, as under an ExitStack."""


def enter(scope: "Inference") -> "Inference":
    block = _next.block
    if block is not None and block.scope is scope and block.watch is not None:
        _next.block, block.earlier = block.earlier, None
    else:
        _by_hand.set((*_by_hand.get(), block := Block(scope)))
    block.begin(sys._getframe().f_back)
    return scope


class Exit:
    """The descriptor that stands for `__exit__`."""

    def __get__(self, scope: "Inference | None", owner: Any = None) -> Callable[..., None]:
        if scope is None:
            return _leave_by_hand
        block = Block(scope)
        leave = functools.partial(
            Block.__exit__, block
        )  # unlike a bound method, it is not kept alive by a traceback
        block.watch = weakref.ref(leave, block._abandon)
        block.earlier, _next.block = _next.block, block  # a signal's handler may come in between
        return leave


def _leave_by_hand(scope: "Inference", *exception: object, caller: FrameType | None = None) -> None:
    generator, blocks = tasks.find_yielding_frame(caller or sys._getframe().f_back), _by_hand.get()
    own = [block for block in blocks if block.scope is scope]
    held = capture.generators.get(generator) if generator is not None else None
    if held is not None and held.block.scope is scope and held.block.watch is None:
        # Other generators' blocks may have come later, and its own may be in the context of another thread.
        own = [*own[own.index(held.block) :]] if held.block in own else [held.block]
        own = [block for block in own if block is held.block or block.generator is None]
    if own:
        _by_hand.set(tuple(block for block in blocks if block is not own[-1]))
        own[-1].end(FAILED if exception and exception[0] is not None else 0)
