"""Splits a live log so that each part is a whole profile: a span waits for the open span that it is in."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wlprof.data.spans import NONE, Mask, Spans
from wlprof.recorder import layout
from wlprof.recorder.collect import RECORD, Batch, compacted, has_flag, joined, match_tickets, rows_at
from wlprof.recorder.launches import find_launchers


@dataclass
class Holdback:
    """An open inference's spans wait until it ends and its tickets are closed, within `limit_bytes`. Any other span
    waits for one flush, and for the device work that it may have launched.

    If a span's children leave without it, its self time would be too long, so it is marked partial.
    """

    limit_bytes: int
    _held: Batch = field(default_factory=lambda: Batch(np.empty(0, RECORD), (), ()))
    _parted: set[int] = field(default_factory=set)

    @property
    def held_bytes(self) -> int:
        return _size_bytes(self._held)

    def release(
        self,
        new: Batch,
        open_inferences: list[int],
        *,
        everything: bool = False,
        awaited_ns: int | None = None,
    ) -> Batch:
        """`open_inferences` has the id of each inference that no earlier call released. Device work that was
        launched outside any inference has not all come from the time `awaited_ns` on."""
        batch = joined([self._held, new])
        tickets, spoiled = match_tickets(batch.records)
        self._parted.update(spoiled.tolist())
        order = np.argsort(batch.records["id"], kind="stable")
        # A closed ticket has done its work.
        order = order[(tickets | ~batch.has(layout.MARK) | batch.has(layout.LATE))[order]]
        records, tickets, fresh = batch.records[order], tickets[order], order >= len(self._held.records)
        ids = records["id"].astype(np.int64)
        head = has_flag(records, layout.HEAD)
        inference = np.where(head | (records["inference"] == 0), 0, ids - records["inference"])
        awaited = {*open_inferences}.difference(ids[head].tolist()).union(inference[tickets].tolist()) - {0}
        in_open = np.isin(np.where(head, ids, inference), list(awaited))

        parent = rows_at(ids, records["link"])
        orphan = (records["link"] != 0) & ~has_flag(records, layout.CAUSED) & (parent == NONE)
        outside = ~head & (inference == 0)
        waiting = in_open
        holds = outside & (tickets | (orphan & fresh))
        if awaited_ns is not None:
            late = has_flag(records, layout.LATE)
            launches = np.flatnonzero(outside & late & has_flag(records, layout.MARK))
            parent[launches] = find_launchers(compacted(batch, order).records, parent, launches)
            holds[launches] = fresh[launches] & (parent[launches] == NONE)  # its span may still be open
            may_get_work = ~late | has_flag(records, layout.MARK)  # a graph's work may come in parts
            holds |= outside & may_get_work & (records["end_ns"] >= awaited_ns)
        if holds.any():
            top = Spans.build(np.zeros(len(ids)), parent=parent).nearest(parent == NONE)
            waiting = in_open | (outside & np.isin(top, top[holds]))
        self._held = compacted(Batch(records, batch.events, batch.tracks), waiting)
        if everything or self.held_bytes > self.limit_bytes:
            waiting = np.zeros(len(ids), bool)
            self._held = Batch(records[waiting], (), ())

        leaving = ~waiting
        waiting_parent = np.append(waiting, False)[parent]
        self._parted.update((ids - records["link"])[leaving & (orphan | waiting_parent)].tolist())
        self._parted.update(np.unique(inference[leaving & in_open & ~head]).tolist())
        self._mark_partial(records, leaving & np.isin(ids, list(self._parted)))
        return Batch(records[leaving], batch.events, batch.tracks)

    def _mark_partial(self, records: NDArray[Any], rows: Mask) -> None:
        records["lane_flags"][rows] |= layout.PARTIAL
        self._parted.difference_update(records["id"][rows].tolist())


def _size_bytes(batch: Batch) -> int:
    events_bytes = sum(event.size_bytes or layout.ENTRY_BYTES for event in batch.events)
    return batch.records.nbytes + events_bytes + layout.ENTRY_BYTES * len(batch.tracks)
