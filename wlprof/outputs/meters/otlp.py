"""Pushes one process's metrics to an OTLP endpoint."""

import os
import threading
import time
from typing import Any

from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.metrics.v1 import metrics_pb2

from wlprof.data.attributes import resource_attributes
from wlprof.outputs.meters.totals import Instrument, Point, Totals, add_totals
from wlprof.outputs.otlp.encoder import encode_resource
from wlprof.outputs.otlp.sender import Sender
from wlprof.outputs.otlp.settings import Settings
from wlprof.outputs.otlp.transport import Failed
from wlprof.recorder.machine import this_process, wlprof_version


class OtlpExporter:
    """An `Exporter`. What one export fails to deliver is part of the next."""

    def __init__(self, settings: Settings, interval_s: float, *, delta: bool) -> None:
        self.name, self.interval_s = settings.name, interval_s
        self._sender = Sender(settings)
        self._delta = delta
        self._process = this_process()
        self._totals: Totals = {}
        self._start_ns = time.time_ns()
        resource_attributes(self._process, ())  # an import on the exporting thread could hang a forked child

    def export(self, new: Totals, stop: threading.Event) -> str:
        add_totals(self._totals, new)
        if not self._totals:
            return ""
        now_ns = time.time_ns()
        answer, _ = self._sender.deliver(self._encode(now_ns), stop)
        if isinstance(answer, Failed):
            return ". ".join(filter(None, (answer.cause, answer.advice)))
        if self._delta:
            self._totals, self._start_ns = {}, now_ns
        for series in self._totals.values():
            for point in series.values():
                point.exemplars.clear()
        return f"it rejected {answer.rejected} series: {answer.message}" if answer.rejected else ""

    def _encode(self, now_ns: int) -> bytes:
        resource = resource_attributes(self._process, ())
        # Workers that shared an id would overwrite one another's totals, so a given one is not enough.
        given = resource.get("service.instance.id")
        resource["service.instance.id"] = f"{given}-{os.getpid()}" if given else self._process.uid
        request = ExportMetricsServiceRequest()
        group = request.resource_metrics.add()
        group.MergeFromString(encode_resource(resource))
        scope = group.scope_metrics.add(scope={"name": "wlprof", "version": wlprof_version()})
        for instrument, series in self._totals.items():
            points = self._add_metric(scope, instrument)
            for labels, point in series.items():
                encoded = points.add(start_time_unix_nano=self._start_ns, time_unix_nano=now_ns)
                for key, value in labels:
                    encoded.attributes.add(key=key).value.string_value = str(value)
                _fill_point(encoded, instrument, point)
        return bytes(request.SerializeToString())

    def _add_metric(self, scope: metrics_pb2.ScopeMetrics, instrument: Instrument) -> Any:
        """Returns its list of points."""
        metric = scope.metrics.add(
            name=instrument.name, unit=instrument.unit, description=instrument.description
        )
        if instrument.bounds is None:
            metric.sum.is_monotonic = True
        data = metric.sum if instrument.bounds is None else metric.histogram
        data.aggregation_temporality = (
            metrics_pb2.AGGREGATION_TEMPORALITY_DELTA
            if self._delta
            else metrics_pb2.AGGREGATION_TEMPORALITY_CUMULATIVE
        )
        return data.data_points


def _fill_point(encoded: Any, instrument: Instrument, point: Point) -> None:
    if instrument.bounds is None:
        setattr(encoded, "as_int" if isinstance(point.total, int) else "as_double", point.total)
        return
    encoded.count, encoded.sum = sum(point.counts), point.total
    encoded.min, encoded.max = point.least, point.most
    encoded.explicit_bounds.extend(instrument.bounds)
    encoded.bucket_counts.extend(point.counts)
    for exemplar in point.exemplars.values():
        encoded.exemplars.add(
            time_unix_nano=exemplar.time_ns,
            as_double=exemplar.value,
            trace_id=bytes.fromhex(exemplar.trace_id),
            span_id=bytes.fromhex(exemplar.span_id),
        )
