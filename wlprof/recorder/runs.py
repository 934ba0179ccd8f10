"""`Run`: one use of an inference, in one capture. It is where sampling and `slow_ms` take effect."""

from typing import TYPE_CHECKING, Any, NamedTuple

from wlprof.data.labels import PHASE
from wlprof.data.notes import Code
from wlprof.data.parent import RemoteParent
from wlprof.data.tables import Note
from wlprof.recorder import core, cuda
from wlprof.recorder.capture import NOWHERE, Lane, Origin
from wlprof.recorder.layout import FAILED, HEAD, PARTIAL, SKIPPED, TALLY_BYTES, UNSAMPLED, WARMUP
from wlprof.recorder.sampling import find_application_span, to_parent

if TYPE_CHECKING:
    from wlprof.recorder.cuda.follower import Followed
    from wlprof.recorder.events import Inference

_INTERLEAVED = Note(
    Code.INTERLEAVED_INFERENCES,
    "Inferences outlived the span that they began in, so they were cut short, and others may have taken their "
    "events. Give each its own thread or task, or put `with wlprof.inference()` directly in its generator.",
)


class Details(NamedTuple):
    """What is known of one kept inference, besides its span."""

    parent: RemoteParent | None
    slow: bool
    extra: bool
    """It was kept only for being slow."""
    cut: bool
    """The recording ended first, so its latency is not known."""


Tally = tuple[str, str | None, int | None, bool]
"""Of an inference that was not kept: its name, its phase, its latency if it ended, and whether it failed."""


class Run(Origin):
    """An outermost run is also the origin of the tasks that it starts.

    An exception from a signal's handler may stop `begin` or `end` anywhere. Calling `end` then puts all right.
    """

    __slots__ = (
        *("drivers", "followed_on_device", "framed", "lane", "lost_before"),
        *("phases", "scope", "span", "start_ns", "tallied"),
    )

    def __init__(self, scope: "Inference", lane: Lane, head: "Run | None") -> None:
        """`head` is the outermost run that this one is inside."""
        self.capture, self.position, self.head, self.open = lane.capture, NOWHERE, head, True
        self.scope, self.lane = scope, lane
        self.followed = self.framed = self.tallied = False
        self.start_ns: int | None = None
        self.span: Any = None
        self.followed_on_device: Followed | None = None
        self.phases: tuple[Any, ...] = ()
        self.drivers: set[int] | None = None
        """If a generator holds it, the tasks and threads that run between that one's yields."""

    def begin(self, in_setup: bool) -> None:
        scope, lane, capture = self.scope, self.lane, self.capture
        if (head := self.head) is not None:
            if head.tallied and scope.labels and scope.labels.get(PHASE) not in (None, *head.phases):
                head.phases = (*head.phases[:1], scope.labels[PHASE])
            self.framed = lane.begin(scope, scope._flags, self, None)
            return
        self.head, self.lost_before = self, capture.count_lost_to_limit()
        sampling, flags, draft = capture.sampling, scope._flags | HEAD, None
        counts = not flags & WARMUP and not in_setup
        if not sampling.draw():
            if sampling.slow_ns is not None and counts:
                draft = core.Draft()
            else:
                flags |= UNSAMPLED
        if not flags & UNSAMPLED:
            self.span = find_application_span()
        follower = None if flags & UNSAMPLED else cuda.find_follower(capture)
        if follower is not None:
            follower.switch_on()
        capture.runs.add(self)
        self.framed = lane.begin(scope, flags, self, draft)
        self.position = position = lane.position()
        if follower is not None:
            self.followed_on_device = follower.begin(lane, position)
        if capture.heads is not None and self.framed and draft is None and position[0]:
            capture.heads.add(position[0])
        if counts and (sampling.slow_ns is not None or capture.tallies is not None):
            self.start_ns = capture.clock()
            self.tallied = capture.tallies is not None

    def cut(self) -> None:
        self.end(PARTIAL)

    def end(self, flags: int) -> None:
        """Only the first call has an effect."""
        capture, lane, scope = self.capture, self.lane, self.scope
        self.open = False
        if self.followed:
            core.forget_lane()
        if capture.forsaken:
            return
        written = scope
        if self.head is self:
            if self not in capture.runs:
                return
            if self.span is not None or self.start_ns is not None or flags & PARTIAL or not self.framed:
                written = self._judge(flags)
            if (
                capture.count_lost_to_limit() > self.lost_before
            ):  # the loss may be on the track of one of its tasks
                flags |= PARTIAL
        framed, self.framed = self.framed, False
        if not lane.end(scope, flags, self, written) and framed and not capture.log.closed:
            lane.mark_partial()
            capture.note(_INTERLEAVED)
        if self.followed_on_device is not None and capture.follower is not None:
            capture.follower.end(self.followed_on_device)
        capture.runs.discard(self)
        self.head = None  # or only the garbage collector could free it, which a service may have turned off

    def _judge(self, flags: int) -> "Inference":
        """Decides whether an outermost run was slow, and keeps or tallies it. Returns what to write it as."""
        capture, scope, cut = self.capture, self.scope, bool(flags & PARTIAL)
        span_id, _, skipped, draft = self.position if self.position is not NOWHERE else self.lane.position()
        duration_ns = None if self.start_ns is None else capture.clock() - self.start_ns
        limit_ns = capture.sampling.slow_ns
        slow = duration_ns is not None and limit_ns is not None and duration_ns > limit_ns
        kept = not skipped & SKIPPED
        if draft is not None:
            if slow and kept and capture.heads is not None:
                capture.heads.add(span_id)
            slow = capture.log.settle(draft, slow)
            kept &= slow
            if kept and self.followed_on_device is not None:
                self.followed_on_device.keep()
        if kept:
            details = Details(to_parent(self.span), slow, draft is not None, cut)
            return scope._with_details(details) if any(details) else scope
        if self.tallied and (tallies := capture.tallies) is not None:
            own = scope.labels.get(PHASE) if scope.labels else None
            phase: Any = self.phases[0] if own is None and len(self.phases) == 1 else own
            tally = scope.workload.name, phase, None if cut else duration_ns, bool(flags & FAILED)
            fits = len(tallies) * TALLY_BYTES < capture.log.limit_bytes // 4
            self.tallied = False
            if fits:
                capture.tallied[0] += 1
                tallies.append(tally)
            else:
                capture.untallied += 1
        return scope
