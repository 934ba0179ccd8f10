"""`create_meter_provider`: OTLP and Prometheus, with workers that come and go."""

import importlib.util
import os
import socket
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest

import wlprof
from tests.support.otlp import Receiver, Reply
from tests.support.prometheus import scrape
from tests.support.servers import eventually, free_ports, serving, unavailable
from wlprof import create_meter_provider

WORKERS = """
import os, subprocess, sys
import wlprof

def infer(count):
    for _ in range(count):
        with wlprof.inference("net"), wlprof.event("conv"):
            pass

recording = wlprof.record(meter_provider=wlprof.create_meter_provider(sys.argv[1])).start()
if len(sys.argv) > 2:
    infer(1000)
    sys.exit()
infer(1)
recording.flush()
for count in (10, 100):
    if os.fork() == 0:
        infer(count)
        sys.exit()
    os.wait()
subprocess.run([sys.executable, *sys.argv, "spawned"], check=True)
recording.stop()
print("done", flush=True)
sys.stdin.read()
"""


@pytest.fixture(autouse=True)
def own_environment(monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())


def resource_metrics(receiver):
    return [
        group
        for request in receiver.requests
        for group in ExportMetricsServiceRequest.FromString(request.body).resource_metrics
    ]


def find_metric(group, name):
    return next(metric for metric in group.scope_metrics[0].metrics if metric.name == name)


def text_of(attributes):
    return {pair.key: pair.value.string_value for pair in attributes}


def run_workers(folder, to):
    (script := folder / "workers.py").write_text(WORKERS)
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    process = subprocess.Popen([sys.executable, script, to], text=True, env=os.environ, **pipes)
    assert process.stdout.readline() == "done\n", process.communicate()
    return process


@pytest.mark.slow
def test_one_scrape_adds_up_forked_and_spawned_workers_that_have_ended(tmp_path):
    (port,) = free_ports(1)
    with run_workers(tmp_path, f"prometheus:{port}") as process:
        values = {s.name: s.value for s in scrape(port) if s.labels.get("wlprof_outcome", "ok") == "ok"}
        assert process.communicate() == ("", "")
    for name in ("inferences_total", "inference_duration_seconds_count", "layer_calls_total"):
        assert values[f"wlprof_{name}"] == 1111


@pytest.mark.slow
def test_each_worker_pushes_its_own_totals_under_its_own_id(tmp_path):
    os.environ.update(OTEL_SERVICE_NAME="shop", OTEL_RESOURCE_ATTRIBUTES="service.instance.id=pod")
    with Receiver() as receiver, run_workers(tmp_path, f"{receiver.url}/v1/traces") as process:
        assert process.communicate() == ("", "")
    assert {request.path for request in receiver.requests} == {"/v1/metrics"}
    counts = {}
    for group in resource_metrics(receiver):
        resource = text_of(group.resource.attributes)
        assert resource["service.name"] == "shop" and resource["service.instance.id"].startswith("pod-")
        (point,) = find_metric(group, "wlprof.inference.duration").histogram.data_points
        counts[resource["service.instance.id"]] = point.count
    assert sorted(counts.values()) == [1, 10, 100, 1000]


@pytest.mark.parametrize(("preference", "expected"), [("", [1, 3, 7]), ("Delta", [1, 2, 6])])
def test_what_an_export_fails_to_deliver_is_in_the_next(caplog, preference, expected):
    os.environ["OTEL_EXPORTER_OTLP_METRICS_TEMPORALITY_PREFERENCE"] = preference
    with Receiver(Reply(), Reply(401)) as receiver:
        provider = create_meter_provider(receiver.url)
        counter = provider.get_meter("test").create_counter("calls")
        assert [counter.add(amount) or provider.force_flush() for amount in (1, 2)] == [True, False]
        counter.add(4)
        assert provider.shutdown()
    sums = [find_metric(group, "calls").sum for group in resource_metrics(receiver)]
    assert [each.data_points[0].as_int for each in sums] == expected
    assert {each.aggregation_temporality for each in sums} == {1 if preference else 2}
    first, _, last = (each.data_points[0] for each in sums)
    assert last.start_time_unix_nano == (first.time_unix_nano if preference else first.start_time_unix_nano)
    assert "401" in caplog.text


def test_the_environment_chooses_destinations_and_their_settings(caplog):
    assert create_meter_provider() is None
    (port,) = free_ports(1)
    with Receiver() as receiver:
        os.environ.update(
            OTEL_METRICS_EXPORTER="otlp, console,prometheus",
            OTEL_EXPORTER_PROMETHEUS_PORT=str(port),
            OTEL_EXPORTER_OTLP_METRICS_ENDPOINT=f"{receiver.url}/mine",
            OTEL_EXPORTER_OTLP_METRICS_HEADERS="key=1",
            OTEL_EXPORTER_OTLP_TRACES_HEADERS="key=2",
            OTEL_EXPORTER_OTLP_COMPRESSION="deflate",
            OTEL_METRIC_EXPORT_INTERVAL="soon",
        )
        provider = create_meter_provider()
        meter = provider.get_meter("test")
        histogram = meter.create_histogram("a.b", "s", explicit_bucket_boundaries_advisory=[1, 2])
        histogram.record(1.0, {"c.d": 'say "é"\n'})
        histogram.record_many(np.array([1.0, 1.5, 9.0]), {"c.d": 'say "é"\n'})
        assert provider.shutdown()
    assert [(request.path, request.headers["key"]) for request in receiver.requests] == [("/mine", "1")]
    (point,) = find_metric(resource_metrics(receiver)[0], "a.b").histogram.data_points
    assert (point.bucket_counts, point.sum, point.min, point.max) == ([2, 1, 1], 12.5, 1, 9)
    assert [sample.value for sample in scrape(port)] == [2, 3, 4, 4, 12.5]
    assert scrape(port)[0][:2] == ("a_b_seconds_bucket", {"c_d": 'say "é"\n', "le": "1.0"})
    assert len(caplog.messages) == 3 and all(word in caplog.text for word in ("console", "deflate", "soon"))


def test_a_bad_destination_is_refused_but_a_bad_variable_only_warns(caplog):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        for to, cause in [
            ("folder", "metrics go to a URL"),
            ("prometheus:99999", "up to 65535"),
            ("prometheus:localhost", "HOST:PORT"),
            (f"prometheus:127.0.0.1:{port}", "in use"),
            ("otlp:", "OTEL_EXPORTER_OTLP_ENDPOINT"),
            (9464, "not int"),
        ]:
            with pytest.raises(wlprof.Error, match=cause):
                create_meter_provider(to)
        os.environ.update(OTEL_METRICS_EXPORTER="prometheus,otlp", OTEL_EXPORTER_PROMETHEUS_PORT=str(port))
        assert create_meter_provider() is None
    assert len(caplog.messages) == 2


@pytest.mark.slow
def test_stopping_waits_for_the_last_export():
    with Receiver(Reply(503, stall_s=1.2)) as receiver:
        with wlprof.record(meter_provider=create_meter_provider(receiver.url)), wlprof.inference("net"):
            pass
        assert len(receiver.requests) == 2


def list_exporting_threads():
    return [thread for thread in threading.enumerate() if thread.name == "wlprof-metrics"]


def test_exports_end_with_a_recording_and_go_on_from_its_totals_with_the_next():
    os.environ["OTEL_METRIC_EXPORT_INTERVAL"] = "20"
    with Receiver() as receiver:
        provider = create_meter_provider(receiver.url)
        for total in (1, 2):
            before = len(receiver.requests)
            with wlprof.record(meter_provider=provider):
                with wlprof.inference("net"):
                    pass
                eventually(lambda before=before: len(receiver.requests) > before + 1)
            eventually(lambda: not list_exporting_threads())
            latency = find_metric(resource_metrics(receiver)[-1], "wlprof.inference.duration")
            assert latency.histogram.data_points[0].count == total


def test_the_retries_of_a_last_export_end_with_the_recording(caplog, monkeypatch):
    monkeypatch.setattr("wlprof.outputs.sinks.metrics._LAST_EXPORT_MS", 100)
    with Receiver(Reply(503, headers={"Retry-After": "50"})) as receiver:
        with wlprof.record(meter_provider=create_meter_provider(receiver.url)), wlprof.inference("net"):
            pass
        eventually(lambda: not list_exporting_threads())
    assert "metrics did not reach" in caplog.text


def test_a_disabled_sdk_publishes_nothing_and_says_so(caplog):
    os.environ["OTEL_SDK_DISABLED"] = "true"
    with Receiver() as receiver, wlprof.record(meter_provider=create_meter_provider(receiver.url)):
        with wlprof.inference("net"):
            pass
    assert receiver.requests == [] and "OTEL_SDK_DISABLED" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("protocol", ["http/protobuf", "grpc"])
def test_an_independent_receiver_passes_the_metrics_on(tmp_path, protocol):
    package = importlib.util.find_spec("rotel") or unavailable(
        "rotel is not installed: it is in the dev extra"
    )
    ports = dict(zip(("http/protobuf", "grpc"), free_ports(2), strict=True))
    os.environ["OTEL_EXPORTER_OTLP_METRICS_PROTOCOL"] = protocol
    with Receiver() as behind:
        command = [
            *(Path(package.origin).with_name("rotel-agent"), "start"),
            *("--otlp-http-endpoint", f"127.0.0.1:{ports['http/protobuf']}"),
            *("--otlp-grpc-endpoint", f"127.0.0.1:{ports['grpc']}"),
            *("--otlp-exporter-endpoint", behind.url, "--otlp-exporter-protocol", "http"),
        ]
        with serving(command, ports[protocol], tmp_path / "rotel.log"):
            with wlprof.record(meter_provider=create_meter_provider(f"http://127.0.0.1:{ports[protocol]}")):
                with wlprof.inference("net"), wlprof.event("conv"):
                    pass
            (group,) = eventually(lambda: resource_metrics(behind))
    (calls,) = find_metric(group, "wlprof.layer.calls").sum.data_points
    assert (calls.as_int, text_of(calls.attributes)["wlprof.layer"]) == (1, "conv")
    (latency,) = find_metric(group, "wlprof.inference.duration").histogram.data_points
    assert latency.count == sum(latency.bucket_counts) == 1
