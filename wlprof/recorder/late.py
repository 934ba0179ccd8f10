"""For engines: spans that join an inference later, and maybe from another thread.

    with inference(name):
        ticket = late.leave_ticket()      # None unless this inference is sampled
        result = run(profile=ticket is not None)
    ...
    ticket.fill([LateSpan(conv, start_ns, end_ns), LateSpan(kernel, start_ns, end_ns, parent=0, track=gpu)])

Every recording holds the inference back until its tickets are closed. If one is lost, is dropped unfilled, is
still open after `PATIENCE_S` or at the end of the recording's `stop`, or no longer fits the memory limit, that
is counted, and the inference is partial, so that it cannot pull down the means of the others.
"""

import time
import weakref
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, NamedTuple

from wlprof.data.tables import Note, Workload
from wlprof.errors import first_line
from wlprof.recorder import blocks, capture, core, cuda
from wlprof.recorder.capture import Capture, Lane, Position
from wlprof.recorder.events import Event, Inference
from wlprof.recorder.layout import CAUSED, FAILED, LATE, LOST, MARK, PARTIAL, SKIPPED
from wlprof.recorder.runs import Run
from wlprof.recorder.waiting import wait_until

PATIENCE_S = 60.0
"""How long a live recording waits for a ticket."""

Place = list[tuple[Lane, Position]]
"""An open span, in each recording that has sampled it."""
Hurry = Callable[[bool], None]
"""Asks an engine to close the tickets that it can. With True the recording is ending: it should close them all."""

MARK_EVENT = Event(Workload(guid=0, name="ticket", layer="ticket", kind="scope"))
MARK_EVENT.size_bytes = 1


class SideTrack:
    """A track other than the caller's, such as a pool's thread or a device's queue. It serves every recording."""

    def __init__(self, name: str, kind: str = "thread") -> None:
        """`kind` is one of `tables.TRACK_KINDS`."""
        self._name, self._kind = name, kind
        self._fields: dict[str, Any] = {}
        self._lanes: list[weakref.ref[Lane]] = []

    def describe(self, **fields: Any) -> None:
        """Sets further fields of its `Track`, such as `clock_offset_ns`."""
        self._fields = self._fields | fields
        for reference in self._lanes:
            if (lane := reference()) is not None:
                lane.track = replace(lane.track, **fields)

    def _find_lane(self, recording: Capture) -> Lane:
        if (lane := recording.side_lanes.get(self)) is None:
            lane = recording.side_lanes.setdefault(self, recording.new_lane(self._name, self._kind))
            self._lanes = [*(other for other in self._lanes if other() is not None), weakref.ref(lane)]
            lane.track = replace(lane.track, **self._fields)
        return lane


class LateSpan(NamedTuple):
    event: Event
    """`Event(workload, flops, bytes)`, with the costs of this call. A workload keeps its GUID from run to run, and
    no other in the process has it: see `events.new_guid`. Where its shapes differ between runs, they are merged."""
    start_ns: int
    """By `time.perf_counter_ns`. On its parent's track a span is trimmed to fit that, and its siblings."""
    end_ns: int
    parent: int | None = None
    """The place in the same list of an earlier span that holds or launched it. None is the ticket's own span."""
    track: SideTrack | None = None
    """None is the track of the ticket's own span."""
    failed: bool = False


class Stub:
    """A ticket's part in one capture."""

    def __init__(
        self, ticket: "Ticket", lane: Lane, position: Position, mark: int, hurry: Hurry | None
    ) -> None:
        self.ticket, self.lane, self.position, self.mark = weakref.ref(ticket), lane, position, mark
        self.hurry, self.due_s = hurry, time.monotonic() + PATIENCE_S
        self.inside_span = bool(lane.depth)  # else its position is that of a span on another track
        self.flags = 0
        self._unclosed = [True]

    @property
    def open(self) -> bool:
        return bool(self._unclosed) and not self.lane.capture.forsaken

    def close(self, why_lost: str | None = None, events: int = 0) -> None:
        recording = self.lane.capture
        try:
            self._unclosed.pop()  # only one thread succeeds
        except IndexError:
            return
        if recording.forsaken:
            return
        if why_lost is not None:
            recording.lose_for_engine(events, why_lost)
        flags = MARK | CAUSED | (self.flags if why_lost is None else PARTIAL)
        self.lane.add(MARK_EVENT, 0, 0, (self.mark, *self.position[1:]), flags)
        recording.tickets.pop(self.mark, None)

    def give_up(self, why: str) -> None:
        self.close(f"An engine's layers for some inferences {why}. Those inferences are partial.", 1)


class Ticket:
    """Any thread may close it, also before its span ends. Once it is closed, its methods do nothing."""

    def __init__(self, place: Place, hurry: Hurry | None) -> None:
        self._stubs: dict[Capture, Stub] = {}
        for lane, position in place:
            if mark := lane.add(MARK_EVENT, 0, 0, position, MARK):
                stub = Stub(self, lane, position, mark, hurry)
                lane.capture.tickets[mark] = self._stubs[lane.capture] = stub
            else:  # the log is full, and has counted it
                lane.mark_partial()
        self.start_ns = time.perf_counter_ns()
        """A time inside its span, just before `leave_ticket` returned: an anchor for times that are relative."""

    @property
    def open(self) -> bool:
        """False once nothing waits for it, when the work of filling it can be spared."""
        return any(stub.open for stub in self._stubs.values())

    def fill(self, spans: Iterable[LateSpan]) -> None:
        """Adds the spans under the ticket's own, and closes it. Parents come before their children."""
        spans = list(spans)
        if any(span.parent is not None and not 0 <= span.parent < at for at, span in enumerate(spans)):
            raise ValueError("a late span's parent must come before it")
        for recording, stub in self._stubs.items():
            added: list[tuple[int, Lane]] = []
            host, inference, flags, _ = stub.position
            for event, start_ns, end_ns, parent, track, failed in spans:
                if not stub.open:
                    break
                lane = stub.lane if track is None else track._find_lane(recording)
                link, above = (
                    (host, stub.lane if stub.inside_span else None) if parent is None else added[parent]
                )
                position = link, inference, flags | (LOST if parent is not None and not link else 0), None
                own = LATE | (0 if lane is above else CAUSED) | (FAILED if failed else 0)
                added.append((lane.add(event, start_ns, max(start_ns, end_ns), position, own), lane))
                stub.flags |= 0 if added[-1][0] else PARTIAL
        self.close()

    def lose(self, why: str, *, events: int = 1) -> None:
        """Closes it, counting that many events as lost. `why` becomes a note: a sentence, the same every time."""
        for stub in self._stubs.values():
            stub.close(why, events)

    def note(self, note: Note) -> None:
        """For the recordings that wait for it, which may have stopped taking events."""
        for recording in self._stubs:
            recording.note(note)

    def wait_longer(self, seconds: float) -> None:
        """For an engine that knows it will be late: adds to `PATIENCE_S`."""
        for stub in self._stubs.values():
            stub.due_s += seconds

    def close_if_cut(self) -> None:
        """For an engine whose run is still going: a recording that has ended cut its span short, and need not wait."""
        for recording, stub in self._stubs.items():
            if recording.log.closed:
                stub.close()

    def covers(self, place: Place) -> bool:
        """Whether it has not been closed, and holds back the inference of that place."""
        for lane, position in place:
            stub = self._stubs.get(lane.capture)
            if stub is None or stub.position[1] != position[1] or not stub._unclosed:
                return False
        return True

    def add_launched(self, spans: list[tuple[Event, int, int, Place]], track: SideTrack) -> None:
        """Adds spans, each with its start, its end and the covered place that launched it. Stays open until `close`."""
        for recording, stub in self._stubs.items():
            if stub.open:
                add, flags = track._find_lane(recording).add, LATE | CAUSED
                for event, start_ns, end_ns, place in spans:
                    for lane, position in place:
                        if lane.capture is recording and not add(event, start_ns, end_ns, position, flags):
                            stub.flags |= PARTIAL

    def close(self, *, partial: bool = False) -> None:
        for stub in self._stubs.values():
            stub.flags |= PARTIAL * partial
            stub.close()


def find_place() -> Place:
    """Where the caller is. It is empty unless a recording has sampled that."""
    place, lane = [], core.current_lane()
    while lane is not None:
        position = lane.position()
        if (
            not position[2] & SKIPPED and position[3] is None
        ):  # `_is_sampled`, in line: every launch comes here
            place.append((lane, position))
        lane = lane.under
    return place


def _is_sampled(position: Position) -> bool:
    return not position[2] & SKIPPED and position[3] is None


def is_sampled() -> bool:
    """Whether the caller's inference is in a recording's sample. One that only `slow_ms` may yet keep is not."""
    return bool(find_place())


def leave_ticket(hurry: Hurry | None = None) -> Ticket | None:
    """A ticket for the caller's innermost open span. None if that is not sampled, or there is no room.

    While the ticket is open, `hurry` is called before each flush and at the end, on the recorder's thread.
    """
    return _make_ticket(find_place(), hurry)


def _make_ticket(place: Place, hurry: Hurry | None) -> Ticket | None:
    return ticket if place and (ticket := Ticket(place, hurry))._stubs else None


class Detached:
    """An inference that begins now, on a track of its own, and that any thread may `end`: for a call that returns
    before its work is done. Inside another inference it is part of that one, and holds it back."""

    def __init__(self, inference: Inference) -> None:
        self._runs: list[Run] = []
        holding: Place = []
        for lane in capture.list_lanes():
            head = blocks.find_head(lane, capture.origins.get() or lane.inherited)
            own = (
                lane.spares.pop()
                if lane.spares
                else lane.capture.new_lane(f"{lane.track.name}, beside", "task")
            )
            own.follow(position := lane.position() if head is not None or lane.depth else capture.NOWHERE)
            holding += [(lane, position)] if head is not None and _is_sampled(position) else []
            self._runs.append(run := Run(inference, own, head))
            run.begin(blocks.is_in_setup(lane))
        self._lenders = capture.list_lanes()
        self._hold = _make_ticket(holding, None)

    def leave_ticket(self, hurry: Hurry | None = None) -> Ticket | None:
        """As the function of that name, for this inference's span."""
        place = [(run.lane, run.lane.position()) for run in self._runs if run.framed]
        return _make_ticket([spot for spot in place if _is_sampled(spot[1])], hurry)

    def end(self, *, failed: bool = False) -> None:
        runs, self._runs = self._runs, []
        for run, lender in zip(runs, self._lenders, strict=False):
            run.end(FAILED if failed else 0)
            lender.spares.append(run.lane)
        if self._hold is not None:
            self._hold.close()


def chase_tickets(recording: Capture, *, final: bool = False) -> None:
    """For a recording: hurries its open tickets, and gives up those that will not come."""
    if not final and (follower := cuda.find_follower(recording)) is not None:
        follower.collect(None)
    stubs = list(recording.tickets.copy().values())
    for hurry in dict.fromkeys(stub.hurry for stub in stubs if stub.hurry is not None):
        try:
            hurry(final)
        except Exception as error:  # an engine's fault must cost only its own spans
            for stub in stubs:
                if stub.hurry == hurry:
                    stub.give_up(f"could not be read ({first_line(error)})")
    for stub in stubs:
        if stub.ticket() is None:
            stub.give_up("never came")
        elif not final and time.monotonic() > stub.due_s:
            stub.give_up(f"had not come after {PATIENCE_S:g} s")


def close_tickets(recording: Capture, deadline_s: float) -> None:
    """For a recording that is ending: waits for its tickets until the monotonic clock reaches the deadline."""
    if recording.follower is not None:
        recording.follower.collect(deadline_s)
    chase_tickets(recording, final=True)
    wait_until(lambda: all(stub.ticket() is None for stub in recording.tickets.copy().values()), deadline_s)
    for stub in recording.tickets.copy().values():
        stub.give_up("never came" if stub.ticket() is None else "had not come when the recording ended")
