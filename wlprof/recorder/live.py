"""`LiveRecording`: a recording that never ends up in memory, as a thread keeps handing it to its destinations."""

import contextlib
import os
import shutil
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NoReturn

import numpy as np

from wlprof.data.notes import Code
from wlprof.data.scratch import make_folder
from wlprof.data.tables import Note
from wlprof.errors import Error
from wlprof.recorder import capture, layout, ledger
from wlprof.recorder.collect import Batch, find_open_tickets, list_details, to_profile
from wlprof.recorder.delivery import Delivery, Part, Sink
from wlprof.recorder.holdback import Holdback
from wlprof.recorder.machine import this_process
from wlprof.recorder.recording import list_notes
from wlprof.recorder.sampling import Sampling
from wlprof.recorder.streaming import StreamingRecording, logger

FLUSH_S = 2.0
_FLUSH_BYTES = 2 * 2**20  # small parts keep each pause of the application short

_PROCESS_DIED = Note(
    Code.PROCESS_DIED,
    "A process was killed, or ended otherwise, before it had sent all its spans. They count as lost.",
)


@dataclass(frozen=True)
class Plan:
    """How to record. It is carried out afresh in each forked child."""

    limit_bytes: int
    sampling: Sampling
    open_sinks: Callable[[], Sequence[Sink]]
    on_unsent: Callable[[int], None]
    spool: Path | None = None
    """The launcher's folder, for the ledgers of all its processes. With one, the recording lies underneath."""


class LiveRecording(StreamingRecording):
    """Use it as a `with` block, or call `start`. It stops, and flushes, when the process exits."""

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan.limit_bytes, underneath=plan.spool is not None)
        self._plan = plan
        self._ledgers = _Ledgers(plan.spool)
        self._flusher: _Flusher | None = None

    @property
    def spans_unsent(self) -> int:
        """Spans that a destination did not take, added up over the destinations.

        They are this process's, and those of forked processes that it has found dead.
        """
        return sum(delivery.unsent for delivery in self._flusher.deliveries) if self._flusher else 0

    @property
    def profile(self) -> NoReturn:
        raise Error("a live recording keeps no profile. Record to a folder, and read it with wlprof.load.")

    def _open(self) -> "_Flusher":
        self._flusher = _Flusher(self._plan, self._ledgers)
        return self._flusher

    def _before_fork(self) -> None:
        self._ledgers.make_folder()


class _Ledgers:
    """Where the processes of one recording keep their ledgers, so that any can count what a dead one never sent."""

    def __init__(self, spool: Path | None) -> None:
        self.folder = spool
        self._maker: int | None = None

    def make_folder(self) -> None:
        if self.folder is None:
            with contextlib.suppress(Error):
                self.folder, self._maker = make_folder(), os.getpid()

    def remove_folder(self) -> None:
        if self.folder is not None and self._maker == os.getpid():
            shutil.rmtree(self.folder, ignore_errors=True)


class _Flusher:
    """One process's share of a live recording, as an `Outlet`. Half the limit is for the log, and a quarter each
    for spans that wait for their inference to end and for the destinations' queues."""

    def __init__(self, plan: Plan, ledgers: _Ledgers) -> None:
        self._limit_bytes, self._ledgers = plan.limit_bytes, ledgers
        self._process = plan.sampling.describe(this_process())
        sinks = plan.open_sinks()
        self._ledger = ledger.Ledger(ledgers.folder, self._process.uid, len(sinks))
        self.capture = capture.Capture(plan.limit_bytes // 2, plan.sampling, counter=self._ledger.counts)
        self.capture.is_live = True
        self._heads = self.capture.heads = set[int]()
        self._holdback = Holdback(plan.limit_bytes // 4)
        self._told_lost = self._told_untallied = 0
        self.deliveries = [
            Delivery(
                sink,
                plan.limit_bytes // 4 // len(sinks),
                plan.on_unsent,
                self._ledger.counts[ledger.place_of(place)],
            )
            for place, sink in enumerate(sinks)
        ]
        if any(delivery.wants_every_inference for delivery in self.deliveries):
            self.capture.tallies = deque()
            self.capture.tallied = self._ledger.counts[ledger.TALLIED :]

    def is_due(self, elapsed_s: float) -> bool:
        waiting_bytes = self.capture.log.written_bytes + layout.TALLY_BYTES * len(self.capture.tallies or ())
        return elapsed_s >= FLUSH_S or waiting_bytes >= min(_FLUSH_BYTES, self._limit_bytes // 16)

    def is_idle(self) -> bool:
        return all(delivery.is_idle() for delivery in self.deliveries)

    def hand_on(self, *, last: bool = False) -> None:
        self._count_untallied()
        found_dead = self._count_dead()
        if (part := self._make_part(last or found_dead, everything=last)) is not None:
            for delivery in self.deliveries:
                delivery.put(part, last=last)
        self._ledger.save()

    def close(self, deadline_s: float) -> None:
        try:
            self.hand_on(last=True)
        finally:
            for delivery in self.deliveries:
                delivery.hurry()
            for delivery in self.deliveries:  # they work side by side, so none waits for another
                delivery.close(deadline_s)
            # A loss that a destination could not be told of is left for another process to tell.
            if not any(delivery.has_untold_losses() for delivery in self.deliveries):
                self._ledger.remove()
            self._ledgers.remove_folder()
        if lost := self.capture.log.lost + self.capture.log.open:
            reasons = (note.message for note in list_notes(self.capture, self._limit_bytes))
            logger.warning("wlprof: %d events were lost. %s", lost, " ".join(reasons))

    def _count_untallied(self) -> None:
        if new := self.capture.untallied - self._told_untallied:
            self._told_untallied += new
            for delivery in self.deliveries:
                if delivery.wants_every_inference:
                    delivery.count_unsent(
                        new, "unsampled inferences came faster than limit_bytes has room for"
                    )

    def _count_dead(self) -> bool:
        """Takes on the count of what other processes did not live to send. Returns whether there was any."""
        found = False
        for counts in ledger.claim_dead(self._ledgers.folder) if self._ledgers.folder else ():
            for place, delivery in enumerate(self.deliveries):
                told, reported = counts[ledger.place_of(place)] or (0, 0)
                due = counts[ledger.BEGUN] + counts[ledger.TALLIED] * delivery.wants_every_inference - told
                delivery.take_on(reported)
                if due > reported:
                    self.capture.note(_PROCESS_DIED)
                    delivery.count_unsent(due - reported, "the process that had them has ended")
                found |= due > 0
        return found

    def _make_part(self, even_if_empty: bool, *, everything: bool) -> Part | None:
        log, tallies = self.capture.log, self.capture.tallies
        unkept = [tallies.popleft() for _ in range(len(tallies))] if tallies else []
        awaited_ns = None if (follower := self.capture.follower) is None else follower.awaited_ns
        batch = Batch.of(*log.drain())
        if len(batch.records) or self._holdback.held_bytes:
            heads = list(self._heads.copy())
            batch = self._holdback.release(batch, heads, everything=everything, awaited_ns=awaited_ns)
        for mark in find_open_tickets(batch.records).tolist():
            if (stub := self.capture.tickets.get(mark)) is not None:
                stub.give_up("had not come when the memory limit was reached")
        self._heads.difference_update(batch.records["id"][batch.has(layout.HEAD)].tolist())
        lost = log.lost + (log.open if everything else 0) - self._told_lost
        if not (len(batch.records) or lost or unkept or even_if_empty):
            return None
        # The anchor is taken again, as the wall clock is adjusted while a service runs.
        process = replace(
            self._process, events_lost=lost, epoch_offset_ns=time.time_ns() - time.perf_counter_ns()
        )
        notes = list_notes(self.capture, self._limit_bytes)
        try:
            profile = to_profile(batch, process, [n for n in notes if lost or n.code != Code.RECORDING_LIMIT])
        except Exception:  # out of memory, say
            log.lose(int(np.count_nonzero(~batch.has(layout.MARK))))
            raise
        self._told_lost += lost
        details = list_details(batch)
        parents = {row: each.parent for row, each in details.items() if each.parent is not None}
        cut = frozenset(row for row, each in details.items() if each.cut)
        return Part(profile, parents, unkept, cut, uses_cuda=self.capture.follower is not None)
