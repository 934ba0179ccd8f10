"""Turns the records of a log into a `Profile`."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wlprof.data.builder import ProfileBuilder
from wlprof.data.notes import Code
from wlprof.data.profile import Profile
from wlprof.data.spans import NONE, UNKNOWN, Ints, Mask
from wlprof.data.tables import Note, Process, Track
from wlprof.recorder import layout
from wlprof.recorder.capture import Lane
from wlprof.recorder.events import Event
from wlprof.recorder.fitting import fit_late_spans
from wlprof.recorder.launches import place_launches
from wlprof.recorder.runs import Details

RECORD = np.dtype(list(layout.RECORD))

_CLIPPED = Note(
    Code.LATE_SPANS_CLIPPED,
    "An engine's times for some layers did not fit the run that they belong to. They were cut to fit, and their "
    "inferences are partial.",
)


@dataclass(frozen=True)
class Batch:
    """Records, with the tables that their `scope` and lane index."""

    records: NDArray[Any]
    events: Sequence[Event]
    tracks: Sequence[Track]

    @classmethod
    def of(cls, chunks: list[bytearray], events: Collection[Event], lanes: Collection[Lane]) -> "Batch":
        records = np.frombuffer(bytearray().join(chunks), RECORD)
        chunks.clear()
        return cls(records, list(events), [lane.track for lane in lanes])

    def has(self, flag: int) -> Mask:
        return has_flag(self.records, flag)


def has_flag(records: NDArray[Any], flag: int) -> Mask:
    return np.asarray(records["lane_flags"] & flag, bool)


def match_tickets(records: NDArray[Any]) -> tuple[Mask, Ints]:
    """Which records are the marks of open tickets, and the ids of the spans whose tickets were lost."""
    marks = np.flatnonzero(has_flag(records, layout.MARK) & ~has_flag(records, layout.LATE))
    ids, closes = records["id"][marks].astype(np.int64), has_flag(records[marks], layout.CAUSED)
    linked = ids - records["link"][marks]
    still_open = np.zeros(len(records), bool)
    still_open[marks] = ~closes & ~np.isin(ids, linked[closes])
    lost = ~closes & np.isin(ids, linked[closes & has_flag(records[marks], layout.PARTIAL)])
    return still_open, _list_ids_above(records[marks[lost]])


def find_open_tickets(records: NDArray[Any]) -> Ints:
    """The ids of their marks."""
    return np.asarray(records["id"][match_tickets(records)[0]], np.int64)


def _list_ids_above(records: NDArray[Any]) -> Ints:
    """Of the spans that these link to, and of their inferences."""
    ids = records["id"].astype(np.int64)
    return np.concatenate([(ids - records[name])[records[name] != 0] for name in ("link", "inference")])


def joined(batches: Sequence[Batch]) -> Batch:
    """Batches of one log, as one."""
    records = np.concatenate([np.empty(0, RECORD), *(batch.records for batch in batches)])
    events: list[Event] = []
    tracks: list[Track] = []
    rest = records
    for batch in batches:
        part, rest = np.split(rest, [len(batch.records)])
        part["scope"] += len(events)
        part["lane_flags"] += len(tracks) << layout.FLAG_BITS
        events += batch.events
        tracks += batch.tracks
    return Batch(records, events, tracks)


def to_profile(batch: Batch, process: Process, notes: Sequence[Note]) -> Profile:
    """Spans come in the order in which they began. A link to a span outside the batch is dropped."""
    still_open, spoiled = match_tickets(batch.records)
    spoiled = np.append(spoiled, _list_ids_above(batch.records[still_open]))
    batch, launched_ns = _place_launches(batch)
    batch = compacted(batch, order := _order_spans(batch))
    records, flagged = batch.records, batch.has
    ids = records["id"].astype(np.int64)
    rows = np.arange(len(ids))

    builder = ProfileBuilder(process)
    builder.notes += notes

    def by_event(values: Sequence[int | None], unknown: int = NONE) -> Ints | int:
        known = [unknown if value is None else value for value in values]
        return np.array(known, np.int64)[records["scope"]] if set(known) != {unknown} else unknown

    tracks = np.array([builder.keep_track(track) for track in batch.tracks], np.int32)
    track = tracks[records["lane_flags"] >> layout.FLAG_BITS]
    link, caused = rows_at(ids, records["link"]), flagged(layout.CAUSED)
    inference = np.where(flagged(layout.HEAD), rows, rows_at(ids, records["inference"]))
    parent, partial = np.where(caused, NONE, link), flagged(layout.PARTIAL)
    partial[np.isin(ids, spoiled)] = True
    start_ns, end_ns = records["start_ns"], records["end_ns"]
    if (late := flagged(layout.LATE) & (parent != NONE)).any():
        start_ns, end_ns, clipped = fit_late_spans(start_ns, end_ns, parent, late)
        partial |= clipped
        builder.notes += [_CLIPPED] * bool(clipped.any())
    partial[inference[partial & (inference != NONE)]] = True  # an inference is no more whole than its parts
    spans = builder.spans_from_columns(
        workload=by_event([builder.keep_workload(event.workload) for event in batch.events]),
        own_flops=by_event([event.flops for event in batch.events], UNKNOWN),
        own_bytes=by_event([event.bytes for event in batch.events], UNKNOWN),
        labels=by_event([builder.label_set(event.labels) for event in batch.events]),
        track=track,
        start_ns=start_ns,
        duration_ns=end_ns - start_ns,
        launched_ns=UNKNOWN if launched_ns is None else launched_ns[order],
        parent=parent,
        cause=np.where(caused & (track[link] != track), link, NONE),
        warmup=flagged(layout.WARMUP),
        failed=flagged(layout.FAILED),
        partial=partial,
        **_make_detail_columns(batch),
    )
    return builder.finish(spans, inference=inference)


def _place_launches(batch: Batch) -> tuple[Batch, Ints | None]:
    """Links what hangs from a launch's mark to the span that launched it. Also gives each record's time of launch."""
    if not (batch.has(layout.MARK) & batch.has(layout.LATE)).any():
        return batch, None
    batch = compacted(batch, np.argsort(batch.records["id"], kind="stable"))  # so that a track has one number
    records = batch.records
    ids = records["id"].astype(np.int64)
    link, launched_ns = place_launches(records, before := rows_at(ids, records["link"]))
    records["link"] = np.where(link == before, records["link"], np.where(link == NONE, 0, ids - ids[link]))
    # A wait or a replay outside any event of its own thread is left under its inference, which is on another track.
    track = records["lane_flags"] >> layout.FLAG_BITS
    records["lane_flags"][(link != before) & (link != NONE) & (track[link] != track)] |= layout.CAUSED
    return batch, launched_ns


def list_details(batch: Batch) -> dict[int, Details]:
    """By row of the profile that `to_profile` makes of the batch."""
    detailed = np.array([event.details is not None for event in batch.events], bool)
    places = batch.records["scope"][_order_spans(batch)]
    rows = np.flatnonzero(detailed[places])
    found = (batch.events[place].details for place in places[rows].tolist())
    return {row: details for row, details in zip(rows.tolist(), found, strict=True) if details is not None}


def _order_spans(batch: Batch) -> Ints:
    """The records that are spans, in the order in which they began."""
    order = np.argsort(batch.records["id"], kind="stable")
    return order[~marks[order]] if (marks := batch.has(layout.MARK)).any() else order


def _make_detail_columns(batch: Batch) -> dict[str, Any]:
    if all(event.details is None for event in batch.events):
        return {}
    table = np.zeros((len(batch.events), 4), np.uint64)
    for place, event in enumerate(batch.events):
        if (details := event.details) is not None:
            trace_id = details.parent.trace_id if details.parent else 0
            table[place] = details.slow, details.extra, trace_id >> 64, trace_id % 2**64
    columns = zip(("slow", "extra", "trace_high", "trace_low"), table.T, strict=True)
    return {name: values[batch.records["scope"]] for name, values in columns if values.any()}


def rows_at(ids: Ints, distance: Ints) -> Ints:
    """Among sorted ids, the row of the span that is `distance` before each, else NONE."""
    wanted = ids - distance
    found = np.searchsorted(ids, wanted)
    return np.where((distance != 0) & (ids[found] == wanted), found, NONE)


def compacted(batch: Batch, rows: Ints | Mask) -> Batch:
    """The given records, with tables that hold only what they refer to, once each."""
    records, lane_flags = batch.records[rows], batch.records["lane_flags"][rows]
    events, records["scope"] = _distinct(batch.events, list(map(id, batch.events)), records["scope"])
    tracks, track = _distinct(batch.tracks, [t.id for t in batch.tracks], lane_flags >> layout.FLAG_BITS)
    records["lane_flags"] = track << layout.FLAG_BITS | lane_flags % (1 << layout.FLAG_BITS)
    return Batch(records, events, tracks)


def _distinct(table: Sequence[Any], keys: list[int], used: Ints) -> tuple[tuple[Any, ...], Ints]:
    """The entries in use, each key once and in the table's order, and `used` renumbered to match."""
    places: dict[int, tuple[int, Any]] = {}
    renumbered = np.zeros(len(table), np.int32)
    for index in np.flatnonzero(np.bincount(used, minlength=len(table))).tolist():
        renumbered[index] = places.setdefault(keys[index], (len(places), table[index]))[0]
    return tuple(entry for _, entry in places.values()), renumbered[used]
