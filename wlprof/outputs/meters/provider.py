"""A meter provider for wlprof's own counters and histograms.

The SDK's will not do for a pre-forking server: a child starts with a copy of its parent's totals, and its
Prometheus exporter serves one process, with no exemplars. It also takes values only one at a time.
"""

import bisect
import functools
import logging
import math
import os
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray
from opentelemetry import metrics, trace
from opentelemetry.context import Context

from wlprof.errors import first_line
from wlprof.outputs.meters.totals import Exemplar, Instrument, Labels, Point, Totals, add_point
from wlprof.recorder.waiting import start_thread

logger = logging.getLogger("wlprof")

_WARN_EVERY_S = 60
_GIVING_UP_S = 1.0  # enough for an exporter that was told to stop to say what went wrong


class Exporter(Protocol):
    """One process's way to a destination. Only one thread calls it at a time."""

    name: str
    """For messages, so with no secret in it."""
    interval_s: float

    def export(self, new: Totals, stop: threading.Event) -> str:
        """`new` is what was measured since the last call. Returns what went wrong, if anything did.

        It gives up retrying once `stop` is set.
        """


class ExportingProvider(metrics.MeterProvider):
    """Each process that measures opens exporters of its own, and counts from zero."""

    def __init__(self, openers: Sequence[Callable[[], Exporter]]) -> None:
        self._openers = openers
        self._schedules: dict[int, list[_Schedule]] = {}  # by pid

    def get_meter(self, name: str, *arguments: Any, **keywords: Any) -> metrics.Meter:
        """Instruments other than counters, and histograms with advised buckets, measure nothing."""
        return _Meter(name, self)

    def force_flush(self, timeout_millis: float = 10_000) -> bool:
        """Exports now, and waits. False if that failed, or was not done in time."""
        deadline_s = time.monotonic() + timeout_millis / 1000
        done = [schedule.flush(deadline_s) for schedule in self._schedules.get(os.getpid(), ())]
        return all(done)

    def shutdown(self, timeout_millis: float = 10_000) -> bool:
        """Like `force_flush`, and then ends this process's exporting threads, with any retries.

        The totals are kept. A later measurement starts the exports again, so another recording can follow.
        """
        done = self.force_flush(timeout_millis)
        for schedule in self._schedules.get(os.getpid(), ()):
            schedule.stop()
        return done

    def add(self, instrument: Instrument, attributes: Any, point: Point) -> None:
        if (schedules := self._schedules.get(pid := os.getpid())) is None:
            schedules = self._schedules.setdefault(pid, [_Schedule(opener()) for opener in self._openers])
        labels = tuple(sorted(attributes.items())) if attributes else ()
        for schedule in schedules:
            schedule.add(instrument, labels, point)


class _Schedule:
    """Gathers measurements for one exporter, and calls it from a thread, at its interval, until `stop`."""

    def __init__(self, exporter: Exporter) -> None:
        self._exporter = exporter
        self._new: Totals = {}
        self._adding, self._exporting = threading.Lock(), threading.Lock()
        self._timed = False
        self._stop = threading.Event()
        self._threads: list[threading.Thread] = []  # those that `_stop` ends
        self._warned_s = -math.inf

    def add(self, instrument: Instrument, labels: Labels, point: Point) -> None:
        with self._adding:
            add_point(self._new, instrument, labels, point)
            if not self._timed:
                self._timed = True
                with suppress(RuntimeError):  # Python 3.12 starts no thread during exit
                    self._start(self._export_at_intervals)

    def flush(self, deadline_s: float) -> bool:
        results: list[bool] = []
        try:
            with self._adding:
                thread = self._start(lambda stop: results.append(self._export(stop)))
        except RuntimeError:
            return self._export(self._stop)
        thread.join(max(deadline_s - time.monotonic(), 0))
        if not results:
            logger.warning("wlprof: the latest metrics had not reached %s in time", self._exporter.name)
        return results == [True]

    def stop(self) -> None:
        with self._adding:
            self._stop.set()
            threads = self._threads
            self._stop, self._threads, self._timed = threading.Event(), [], False
        deadline_s = time.monotonic() + _GIVING_UP_S
        for thread in threads:
            thread.join(max(deadline_s - time.monotonic(), 0))

    def _start(self, work: Callable[[threading.Event], None]) -> threading.Thread:
        """Call it with `_adding` held. `work` gets the event that tells it to end."""
        thread = start_thread(functools.partial(work, self._stop), "wlprof-metrics")
        self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]
        return thread

    def _export_at_intervals(self, stop: threading.Event) -> None:
        while not stop.wait(self._exporter.interval_s):
            self._export(stop)

    def _export(self, stop: threading.Event) -> bool:
        with self._exporting:
            with self._adding:
                new, self._new = self._new, {}
            try:
                problem = self._exporter.export(new, stop)
            except Exception as error:  # this thread must go on
                problem = first_line(error)
            if problem and time.monotonic() - self._warned_s >= _WARN_EVERY_S:
                self._warned_s = time.monotonic()
                logger.warning("wlprof: metrics did not reach %s: %s", self._exporter.name, problem)
            return not problem


class _Meter(metrics.NoOpMeter):
    def __init__(self, name: str, provider: ExportingProvider) -> None:
        super().__init__(name)
        self._provider = provider

    def create_counter(self, name: str, unit: str = "", description: str = "", **_: Any) -> metrics.Counter:
        return _Counter(self._provider, Instrument(name, unit, description))

    def create_histogram(
        self,
        name: str,
        unit: str = "",
        description: str = "",
        *,
        explicit_bucket_boundaries_advisory: Sequence[float] | None = None,
        **_: Any,
    ) -> metrics.Histogram:
        if (bounds := explicit_bucket_boundaries_advisory) is None:
            return metrics.NoOpHistogram(name)
        return Histogram(self._provider, Instrument(name, unit, description, tuple(map(float, bounds))))


class _Counter(metrics.Counter):
    def __init__(self, provider: ExportingProvider, instrument: Instrument) -> None:
        self._provider, self._instrument = provider, instrument

    def add(self, amount: float, attributes: Any = None, context: Context | None = None) -> None:
        self._provider.add(self._instrument, attributes, Point(amount))


class Histogram(metrics.Histogram):
    def __init__(self, provider: ExportingProvider, instrument: Instrument) -> None:
        self._provider, self._instrument = provider, instrument
        self._bounds = instrument.bounds or ()

    def record(self, amount: float, attributes: Any = None, context: Context | None = None) -> None:
        point = Point(amount, [0] * (len(self._bounds) + 1), amount, amount)
        point.counts[bucket := bisect.bisect_left(self._bounds, amount)] = 1
        span = trace.get_current_span(context).get_span_context()
        if span.trace_flags.sampled:
            ids = trace.format_trace_id(span.trace_id), trace.format_span_id(span.span_id)
            point.exemplars[bucket] = Exemplar(time.time_ns(), amount, *ids)
        self._provider.add(self._instrument, attributes, point)

    def record_many(self, amounts: NDArray[np.float64], attributes: Any) -> None:
        """At least one value. None of them becomes an exemplar."""
        counts = np.bincount(np.searchsorted(self._bounds, amounts), minlength=len(self._bounds) + 1)
        point = Point(float(amounts.sum()), counts.tolist(), float(amounts.min()), float(amounts.max()))
        self._provider.add(self._instrument, attributes, point)
