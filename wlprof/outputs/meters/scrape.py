"""One Prometheus scrape for a whole tree of processes.

The first process listens, and leaves the address of a private socket in the environment. Its descendants send
what they have newly measured there. So the totals never fall, whichever workers come and go.
"""

import itertools
import os
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from multiprocessing.connection import Client, Connection, Listener

import msgspec
import prometheus_client
from prometheus_client import samples
from prometheus_client.registry import Collector

from wlprof.errors import Error
from wlprof.outputs.meters.totals import Instrument, Point, Totals, add_totals

_VARIABLE = "WLPROF_SCRAPE_{port}"
_ANSWER_S = 5

_servers: dict[str, "_Server"] = {}  # those of this process, by their private address


def find_or_start_server(host: str, port: int) -> str:
    """The private address of an ancestor's server for this port, else of one that lasts as long as this process."""
    variable = _VARIABLE.format(port=port)
    if variable not in os.environ:
        server = _Server(host, port)
        _servers[server.address] = server
        os.environ[variable] = server.address
    return os.environ[variable]


class ScrapeExporter:
    """An `Exporter`."""

    name = "the process that serves Prometheus"
    interval_s = 1.0

    def __init__(self, address: str) -> None:
        self._address = address
        self._unsent: Totals = {}

    def export(self, new: Totals, stop: threading.Event) -> str:
        if server := _servers.get(self._address):
            server.add(new)
            return ""
        add_totals(self._unsent, new)
        if not self._unsent:
            return ""
        try:
            with Client(self._address) as connection:
                connection.send_bytes(msgspec.msgpack.encode(self._unsent))
                self._unsent = {}  # even with no answer, or they could count twice
                return "" if connection.poll(_ANSWER_S) else "it did not answer"
        except OSError as error:
            return f"it has ended, or cannot be reached ({error.strerror})"


class _Server(Collector):
    def __init__(self, host: str, port: int) -> None:
        self._totals: Totals = {}
        self._lock = threading.Lock()
        registry = prometheus_client.CollectorRegistry()
        registry.register(self)
        try:
            self._listener = Listener(backlog=128)  # a socket in a folder of this user's, or a named pipe
            self._http, _ = prometheus_client.start_http_server(port, host, registry)
        except (OSError, ValueError) as error:
            raise Error(
                f"cannot serve metrics at {host}:{port}: {getattr(error, 'strerror', error)}. Choose another "
                "address. Workers share one if the process that starts them has opened it."
            ) from error
        self.address = str(self._listener.address)
        threading.Thread(target=self._accept, name="wlprof-scrape", daemon=True).start()

    def add(self, new: Totals) -> None:
        with self._lock:
            add_totals(self._totals, new)

    def collect(self) -> list[prometheus_client.Metric]:
        with self._lock:
            return [_describe(instrument, self._totals) for instrument in self._totals]

    def close_copies(self) -> None:
        """In a forked child, which must not keep the port taken."""
        self._http.socket.close()
        self._listener.close()

    def _accept(self) -> None:
        while True:
            try:
                threading.Thread(target=self._receive, args=[self._listener.accept()], daemon=True).start()
            except (OSError, RuntimeError):  # out of descriptors, or exiting
                time.sleep(0.1)

    def _receive(self, connection: Connection) -> None:
        with suppress(OSError, EOFError), connection:  # its sender was killed
            self.add(msgspec.msgpack.decode(connection.recv_bytes(), type=Totals))
            connection.send_bytes(b"")


def _describe(instrument: Instrument, totals: Totals) -> prometheus_client.Metric:
    """Names are those that OpenTelemetry's exporter gives."""
    name = instrument.name.replace(".", "_") + ("_seconds" if instrument.unit == "s" else "")
    kind = "counter" if instrument.bounds is None else "histogram"
    metric = prometheus_client.Metric(name, instrument.description, kind)
    ends = [*map(str, instrument.bounds or ()), "+Inf"]
    for pairs, point in totals[instrument].items():
        labels = {key.replace(".", "_"): str(value) for key, value in pairs}
        if instrument.bounds is None:
            metric.add_sample(f"{name}_total", labels, point.total)
        else:
            metric.samples.extend(_describe_buckets(name, labels, point, ends))
    return metric


def _describe_buckets(
    name: str, labels: dict[str, str], point: Point, ends: list[str]
) -> Iterator[samples.Sample]:
    exemplars = {
        bucket: samples.Exemplar({"trace_id": e.trace_id, "span_id": e.span_id}, e.value, e.time_ns / 1e9)
        for bucket, e in point.exemplars.items()
    }
    for bucket, (end, count) in enumerate(zip(ends, itertools.accumulate(point.counts), strict=True)):
        yield samples.Sample(f"{name}_bucket", labels | {"le": end}, count, None, exemplars.get(bucket))
    yield samples.Sample(f"{name}_count", labels, sum(point.counts))
    yield samples.Sample(f"{name}_sum", labels, point.total)


def _leave_servers_to_parent() -> None:
    while _servers:
        _servers.popitem()[1].close_copies()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_servers_to_parent)
