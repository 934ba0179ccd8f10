"""`Follower`: gives one recording the device work that its inferences launched.

It knows only a launch's track and inference. `recorder/launches.py` finds the span later, from the times.
"""

import bisect
import itertools
import operator
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from wlprof.data.notes import Code
from wlprof.data.spans import Ints
from wlprof.data.tables import Note
from wlprof.recorder import late
from wlprof.recorder.capture import NOWHERE, Capture, Lane, Position
from wlprof.recorder.cuda import buffers
from wlprof.recorder.cuda.pairing import Launched, list_runs
from wlprof.recorder.cuda.records import mark_from_graph
from wlprof.recorder.layout import CAUSED, LATE, MARK

if TYPE_CHECKING:
    from wlprof.recorder.cuda.clock import Clock

_NEVER_NS = 2**63 - 1

_UNSEEN_LAUNCHES = Note(
    Code.UNSEEN_LAUNCHES,
    "During inferences, a thread that never opened an event launched CUDA work, which is left out. If that work is "
    "theirs, put a wlprof.event around it on that thread, or for a backward pass, instrument the model.",
)

Queue = tuple[int, int]
"""A device, and a stream on it."""


@dataclass(slots=True, eq=False)
class Followed:
    """An outermost inference, which is held back until the device has finished what it launched."""

    lane: Lane
    position: Position
    ticket: late.Ticket | None = None
    """None unless it is known to be kept. `slow_ms` decides that only as it ends."""
    end_ns: int = _NEVER_NS
    is_whole: bool = True
    why_lost: str | None = None

    def keep(self) -> None:
        if self.ticket is None:
            self.ticket = late.Ticket([(self.lane, self.position)], None)
        if self.why_lost is not None:
            self.ticket.lose(self.why_lost, events=0)

    @property
    def is_dropped(self) -> bool:
        return self.end_ns != _NEVER_NS and self.ticket is None


class _Sighting(NamedTuple):
    """From this time on, a thread's task wrote to this lane."""

    time_ns: int
    task: int
    lane: Lane
    inference: Followed | None


class Follower:
    def __init__(self, recording: Capture, clock: "Clock") -> None:
        self._recording, self._clock = recording, clock
        self._sightings: defaultdict[int, list[_Sighting]] = defaultdict(list)  # by thread, in order of time
        self._seen_threads: set[int] = set()
        self._waiting: dict[Followed, None] = {}
        self._tracks: dict[Queue, Lane] = {}
        self._replayed: dict[tuple[int, Lane, int], Position] = {}
        """The spans of a graph's modules, by the replay's time and lane, and the number of the captured call. They
        are kept because one replay's work may come in parts."""
        self._has_inferences, self._whole_until_ns = False, 0
        self._holds_clock = recording.sampling.chance is None and recording.sampling.in_traces == "ignore"
        """If all is kept the clock stays on, so that events outside any inference get their kernels too."""
        clock.add(self)
        if self._holds_clock:
            self.switch_on()

    @property
    def is_timing(self) -> bool:
        return self._clock.obstacle is None

    @property
    def awaited_ns(self) -> int | None:
        """From when on events outside any inference may yet get device work. None if they get none."""
        is_wanted = self._holds_clock and not self._has_inferences and self.is_timing
        return self._whole_until_ns if is_wanted else None

    def switch_on(self) -> None:
        """Call it just before an inference that may be kept begins, and then `begin`."""
        if not self._clock.want(+1) and (obstacle := self._clock.obstacle):
            self._recording.note(Note(Code.NO_CUDA_CLOCK, f"Some CUDA kernels are not timed: {obstacle}."))

    def begin(self, lane: Lane, position: Position) -> Followed | None:
        self._has_inferences = True
        if not self.is_timing:  # no records will come, and only those end an inference's wait
            self._clock.want(-1)
            return None
        inference = Followed(lane, position)
        if position[3] is None:  # it is no draft
            inference.keep()
        self._waiting[inference] = None
        self.see(lane, inference)
        return inference

    def end(self, inference: Followed) -> None:
        if inference.end_ns == _NEVER_NS:
            inference.end_ns = time.perf_counter_ns()
            self._clock.want(-1)
            self._clock.collect_if_full(len(self._waiting))

    def see(self, lane: Lane, inference: Followed | None) -> None:
        """What the calling thread's task launches from now on belongs to this lane."""
        if inference is not None or (self._holds_clock and not self._has_inferences):
            thread, task = buffers.identify_caller()
            self._seen_threads.add(thread)
            if not self.is_timing:  # only the last matters, for when the clock comes back
                self._sightings[thread] = []  # a new list, as `take` may be reading the old one
            sightings = self._sightings[thread]
            if not sightings or sightings[-1][1:] != (task, lane, inference):
                sightings.append(_Sighting(time.perf_counter_ns(), task, lane, inference))

    def collect(self, deadline_s: float | None) -> None:
        """With a deadline the recording is ending."""
        if self._waiting or self._sightings or self._holds_clock or deadline_s is not None:
            self._clock.collect(deadline_s=deadline_s)
        if deadline_s is not None:
            self._clock.remove(self)
            if self._holds_clock:
                self._holds_clock = False
                self._clock.want(-1)

    def take(self, launched: Sequence[Launched], lost: int, whole_until_ns: int) -> None:
        for thread, groups in itertools.groupby(launched, operator.attrgetter("thread")):
            sightings = self._sightings.get(thread, [])
            seen_ns = np.array([sighting.time_ns for sighting in sightings], np.int64)
            for group in groups:
                if thread not in self._seen_threads:
                    self._note_unseen(group)
                self._take_group(group, sightings, np.searchsorted(seen_ns, group.returned_ns, "right"))
        if lost:
            self._lose(
                "Some CUDA kernels had not ended, or CUPTI had no room or no sound times for them.", lost
            )
        for inference in list(self._waiting):
            if inference.end_ns < whole_until_ns:
                del self._waiting[inference]
                if inference.ticket is not None:
                    inference.ticket.close(partial=not inference.is_whole)
        self._whole_until_ns = max(self._whole_until_ns, whole_until_ns)
        self._replayed = {key: span for key, span in self._replayed.items() if key[0] >= whole_until_ns}
        for thread in list(self._sightings):
            self._forget_before(thread, whole_until_ns)

    def give_up(self, why: str) -> None:
        self._recording.note(Note(Code.NO_CUDA_CLOCK, f"Some CUDA kernels are not timed: {why}."))
        self._lose("The CUDA clock had to stop.", 0)

    def _lose(self, why: str, events: int) -> None:
        """It is not known whose they were, so all that wait are partial."""
        message, waiting = f"{why} The inferences that they may belong to are partial.", list(self._waiting)
        for inference in waiting:
            self._waiting.pop(inference, None)
            inference.why_lost = message  # for one that is yet to be kept
            if inference.ticket is not None:
                inference.ticket.lose(message, events=0)
        if events and not all(inference.is_dropped for inference in waiting):
            self._recording.lose_for_engine(events, message)
        elif events and not self._has_inferences:
            self._recording.lose_for_engine(events, why)

    def _note_unseen(self, group: Launched) -> None:
        """Under sampling such a thread is usually serving the unsampled inferences, so that gets no note."""
        if not self._holds_clock or _UNSEEN_LAUNCHES in self._recording.notes:
            return
        *_, queues, _ = group.columns
        launched_ns = group.returned_ns[[queue is not None for queue in queues]]
        for inference in list(self._waiting):
            if inference.ticket is not None:
                first, end = np.searchsorted(launched_ns, (inference.ticket.start_ns, inference.end_ns))
                if first < end:
                    self._recording.note(_UNSEEN_LAUNCHES)

    def _take_group(self, group: Launched, sightings: list[_Sighting], counts: Ints) -> None:
        """`counts` tells how many of its thread's sightings came before each row."""
        for first, end in list_runs(counts):
            if (sighting := self._find_sighting(sightings, int(counts[first]), group.task)) is None:
                continue
            if (inference := sighting.inference) is not None:
                if inference.is_dropped:
                    continue
                end = min(end, int(np.searchsorted(group.returned_ns, inference.end_ns, "right")))
            rows = zip(*(column[first:end] for column in group.columns), strict=True)
            self._write(rows, sighting.lane, inference)

    def _find_sighting(self, sightings: list[_Sighting], count: int, task: int) -> _Sighting | None:
        """Of the first `count`, the last of this task, or else the last. None if its launches are not to be kept."""
        if not count:
            return None
        found = sightings[count - 1]
        if found.task != task:
            earlier = (sightings[place] for place in reversed(range(count)))
            if (own := next((one for one in earlier if one.task == task), None)) is not None:
                found = own
            elif found.lane.track.kind == "task":  # the task that launched is in no sampled inference
                return None
        if found.inference is None:
            return None if self._has_inferences else found
        return found if found.inference in self._waiting else None

    def _write(self, rows: Iterable[tuple[Any, ...]], lane: Lane, inference: Followed | None) -> None:
        """Each call gets a mark, from which its wait and its work hang."""
        position = NOWHERE if inference is None else inference.position
        _, head, flags, draft = position
        captured, tracks, kept, last_call = self._clock.pairing.captured, self._tracks, True, None
        modules = self._replayed
        for call, time_ns, event, start_ns, end_ns, queue, node in rows:
            if call != last_call:
                mark = lane.add(late.MARK_EVENT, time_ns, time_ns, position, MARK | LATE)
                marked: Position = mark, head, flags, draft
                last_call = call
            above = marked
            if node and (source := captured.get(node)) is not None:  # its module gets a span of no length
                if (key := (time_ns, lane, source[0])) not in modules:
                    modules[key] = lane.add(source[1], time_ns, time_ns, marked, LATE), head, flags, draft
                above = modules[key]
            elif node:
                event = mark_from_graph(event.workload)
            if queue is None:
                added = mark and lane.add(event, start_ns, end_ns, marked, LATE)
            else:
                track = tracks.get(queue) or self._add_track(queue)
                added = track.add(event, start_ns, end_ns, above, LATE | CAUSED)
            if not (added and above[0]):
                kept = False
        if inference is not None and not kept:
            inference.is_whole = False

    def _add_track(self, queue: Queue) -> Lane:
        lane = self._tracks[queue] = self._recording.new_lane("cuda:{} stream {}".format(*queue), "device")
        return lane

    def _forget_before(self, thread: int, time_ns: int) -> None:
        """Other threads may be adding to the end."""
        sightings = self._sightings[thread]
        count = bisect.bisect_left(sightings, time_ns, key=operator.itemgetter(0))
        last = sightings[count - 1 : count] if not self._has_inferences else []
        latest = {one.task: one for one in sightings[:count] if one.inference in self._waiting}
        sightings[:count] = sorted({*latest.values(), *last}, key=operator.itemgetter(0))
        if not sightings and not self._waiting:
            self._sightings.pop(thread, None)
