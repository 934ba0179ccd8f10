"""Finds which span was open as each node of a CUDA graph was captured, so that its replays can be charged."""

import struct
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from wlprof.recorder import capture, layout
from wlprof.recorder.cuda.clock import Clock
from wlprof.recorder.events import Event, Inference, new_guid
from wlprof.recorder.sampling import Sampling

_RECORD = struct.Struct("=" + "".join(code for _, code in layout.RECORD))
_LIMIT_BYTES = 64 * 2**20


class _Span(NamedTuple):
    start_ns: int
    end_ns: int
    event: Event
    number: int


@dataclass
class Captured:
    inference: Inference | None = None
    """The first that began during the capture."""


@contextmanager
def capturing(clock: Clock, graph: object) -> Iterator[Captured]:
    """Around the capture and instantiation of a graph. It raises `Error` on entry if nodes cannot be watched.

    Nothing runs during a capture, so its spans go to a log of its own and to no recording. What it learns is kept
    until `graph` is gone and its last records have come.
    """
    private, result = capture.Capture(_LIMIT_BYTES, Sampling()), Captured()
    private.may_follow = False
    with ExitStack() as undo:
        undo.enter_context(clock.watching_nodes())
        undo.enter_context(capture.paused())
        capture.start(private, alone=True)
        undo.callback(capture.stop, private)
        yield result
    chunks, scopes, _ = private.log.drain()
    events = list(scopes)
    records = sorted(_RECORD.iter_unpack(b"".join(chunks)))  # by id, and so by start
    spans = [
        _Span(start_ns, end_ns, events[scope], new_guid()) for _, start_ns, end_ns, _, _, scope, _ in records
    ]
    result.inference = next((span.event for span in spans if isinstance(span.event, Inference)), None)
    pairing = clock.pairing
    nodes, clones, pairing.new_nodes, pairing.new_clones = pairing.new_nodes, pairing.new_clones, [], []
    found = dict(_find_sources([span for span in spans if not isinstance(span.event, Inference)], nodes))
    for clone, original in clones:
        if original in found:
            found[clone] = found[original]
    pairing.captured.update(found)
    weakref.finalize(graph, clock.free_nodes, list(found)).atexit = False


def _find_sources(
    spans: list[_Span], nodes: list[tuple[int, int]]
) -> Iterator[tuple[int, tuple[int, Event]]]:
    """For each node that was made inside a span, the innermost."""
    waiting, begun = spans[::-1], list[_Span]()
    for time_ns, node in sorted(nodes):
        while waiting and waiting[-1].start_ns <= time_ns:
            begun.append(waiting.pop())
        while begun and begun[-1].end_ns < time_ns:
            begun.pop()
        if begun:
            yield node, (begun[-1].number, begun[-1].event)
