"""Every query of the dashboard, on a real Prometheus that runs the committed configuration."""

import json
import os
import re
import runpy
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from unittest import mock
from urllib.request import urlopen

import pytest
import yaml
from opentelemetry.exporter.prometheus import PrometheusMetricReader
from opentelemetry.sdk.metrics import MeterProvider
from prometheus_client import start_http_server

import wlprof
from tests.support.otlp import Receiver
from tests.support.profiles import Builder
from tests.support.prometheus import FOLDER, scraping
from tests.support.servers import ROOT, free_ports, program, serving
from wlprof.outputs.sinks.metrics import MetricsSink
from wlprof.recorder.delivery import Part

JSON = (FOLDER / "grafana/dashboards/wlprof.json").read_text()
BOARD = json.loads(JSON)


@pytest.mark.filterwarnings(
    "ignore:Prefer using dashboardv2"
)  # the pinned Grafana provisions the classic form
def test_the_json_is_what_the_script_builds():
    assert runpy.run_path(str(FOLDER / "build.py"))["as_json"]() == JSON, "run dashboards/build.py"


def test_promtool_accepts_the_configuration():
    subprocess.run([program("promtool"), "check", "config", FOLDER / "prometheus.yml"], check=True)


def test_the_compose_file_is_pinned_on_loopback_and_agrees_with_the_provisioning():
    def read(path):
        return yaml.safe_load((FOLDER / path).read_text())

    services = read("compose.yaml")["services"]
    assert all(re.search(r":v?\d+\.\d+\.\d+$", service["image"]) for service in services.values())
    assert all(port.startswith("127.0.0.1:") for port in services["jaeger"]["ports"])
    prometheus, grafana = services["prometheus"], services["grafana"]
    assert prometheus["network_mode"] == grafana["network_mode"] == "host"
    assert grafana["environment"]["GF_SERVER_HTTP_ADDR"] == "127.0.0.1"
    (source,) = read("grafana/provisioning/datasources/prometheus.yml")["datasources"]
    assert (
        source["url"].replace("http://127.0.0.1", "--web.listen-address=127.0.0.1") in prometheus["command"]
    )
    assert source["jsonData"]["timeInterval"] == read("prometheus.yml")["global"]["scrape_interval"]
    assert "--enable-feature=exemplar-storage" in prometheus["command"]
    (link,) = source["jsonData"]["exemplarTraceIdDestinations"]
    assert link["name"] == "trace_id" and "//127.0.0.1:16686/trace/" in link["url"]
    mounts = {v.split(":")[1]: FOLDER / v.split(":")[0] for v in prometheus["volumes"] + grafana["volumes"]}
    assert all(path.exists() for path in mounts.values())
    (provider,) = read("grafana/provisioning/dashboards/wlprof.yml")["providers"]
    assert (mounts[provider["options"]["path"]] / "wlprof.json").exists()


def exact_part(stalls):
    """Of `net`, 288 inferences of 0.45 ms, 32 of 35 ms and 8 that fail. Of `tiny`, 64 of 9 us, half of them
    sampled, and `stalls` that failed after 0.9 s and were kept for that."""
    b = Builder(events_lost=40)
    for total_ns, conv_ns in [(450_000, 400_000)] * 288 + [(35_000_000, 25_000_000)] * 32:
        run = b.inference(0, total_ns)
        b.span("conv", 0, conv_ns, parent=run, backend="CpuAcc")
        b.span("relu", conv_ns, 25_000, parent=run, backend="CpuRef")
    for _ in range(8):
        b.inference(0, 10**9, failed=True)
    for _ in range(32):
        b.span('say "é"', 0, 4_000, parent=b.inference(0, 9_000, "tiny"), backend="CpuRef")
    for _ in range(stalls):
        run = b.inference(0, 9 * 10**8, "tiny", slow=True, extra=True, failed=True)
        b.span('say "é"', 0, 8 * 10**8, parent=run, backend="CpuRef")
    return Part(b.build(), {}, [("tiny", None, 9_000, False)] * 32)


@contextmanager
def served_by_the_sdk():
    provider = MeterProvider([PrometheusMetricReader()])
    server, _ = start_http_server(0, "127.0.0.1")
    try:
        yield provider, server.server_port
    finally:
        server.shutdown()
        server.server_close()
        provider.shutdown()


@contextmanager
def served_by_us():
    (port,) = free_ports(1)
    with mock.patch.dict(os.environ):
        provider = wlprof.create_meter_provider(f"prometheus:{port}")
        yield provider, port
        provider.shutdown()


@pytest.mark.slow
@pytest.mark.parametrize("served", [served_by_the_sdk, served_by_us])
def test_every_query_gives_the_known_values(tmp_path, served):
    with served() as (provider, port), scraping(port, tmp_path) as prometheus:
        sink = MetricsSink(provider, traced=True)
        sink.send(exact_part(0), 0, threading.Event())  # a rate needs a first value to rise from
        start_s = prometheus.first_seen_s("wlprof_layer_calls_total{wlprof_model='tiny'}")
        sink.send(exact_part(4), 0, threading.Event())
        sink.count_unsent(100)
        provider.force_flush()
        time.sleep(2)
        end_s = prometheus.first_seen_s('wlprof_events_lost_total{wlprof_reason="unsent"} == 100')
        shown, only_tiny = prometheus.panels(start_s, end_s), prometheus.panels(start_s, end_s, "tiny")
        metric, label = re.findall(r"wlprof_\w+", BOARD["templating"]["list"][1]["query"])
        assert prometheus.get(f"label/{label}/values", **{"match[]": metric}) == ["net", "tiny"]
        by_counters = (
            "wlprof_layer_time_seconds_total{wlprof_model='tiny'} / on (wlprof_model) wlprof_inferences_total"
        )
        (mean,) = prometheus.get("query", query=by_counters + "{wlprof_model='tiny', wlprof_outcome='ok'}")[
            "result"
        ]
        assert float(mean["value"][1]) == pytest.approx(4e-6)

    def per_second(counts):  # Prometheus extrapolates from the first and last scrape to the window's ends
        return pytest.approx({key: count / (end_s - start_s) for key, count in counts.items()}, rel=0.25)

    conv_s, say = 0.9 * 400e-6 + 0.1 * 25e-3, 'tiny say "é" (CpuRef)'
    assert shown == {
        # A percentile lies in its bucket as far as its rank does among that bucket's inferences.
        "Latency": pytest.approx(
            {"net p50": 400e-6 + 100e-6 * 0.5 / 0.9, "net p95": 35e-3, "net p99": 39e-3}
            | {"tiny p50": 9e-6, "tiny p95": 9.9e-6, "tiny p99": 9.98e-6}
        ),
        "Inferences": per_second(
            {
                "net ok": 320,
                "net failed": 8,
                "net partial": 0,
                "tiny ok": 64,
                "net over slow_ms": 0,
                "tiny over slow_ms": 4,
                "tiny failed": 4,
                "tiny partial": 0,
            }
        ),
        "Time by backend": pytest.approx(
            {"net CpuAcc": conv_s, "net CpuRef": 25e-6, "net unattributed": 0.9 * 25e-6 + 0.1 * 9975e-6}
            | {"tiny CpuRef": 4e-6, "tiny unattributed": 5e-6}
        ),
        "Backend p95": {
            "net CpuAcc": pytest.approx(25e-3),
            "net CpuRef": pytest.approx(29.5e-6),
            "tiny CpuRef": pytest.approx(4.9e-6),
        },
        "Top layers by mean": pytest.approx(
            {"net conv (CpuAcc)": conv_s, "net relu (CpuRef)": 25e-6, say: 4e-6}
        ),
        "Top layers by p95": {
            "net conv (CpuAcc)": pytest.approx(25e-3),
            "net relu (CpuRef)": pytest.approx(29.5e-6),
            say: pytest.approx(4.9e-6),
        },
        "Top layers by longest run": {"net conv (CpuAcc)": 30e-3, "net relu (CpuRef)": 30e-6, say: 5e-6},
        "Stalls": {say: 1},
        "Lost events": per_second({"memory_limit": 40, "unsent": 100}),
    }
    assert list(shown["Top layers by mean"]) == ["net conv (CpuAcc)", "net relu (CpuRef)", say]
    for title in shown.keys() - {"Lost events"}:
        assert only_tiny[title].keys() == {legend for legend in shown[title] if legend.startswith("tiny")}


@pytest.mark.slow
def test_the_example_service_feeds_every_panel(tmp_path):
    port, metrics_port = free_ports(2)
    command = [sys.executable, ROOT / "examples/service.py", "--port", port, "--metrics-port", metrics_port]

    def request(_):
        start_s = time.perf_counter()
        urlopen(f"http://127.0.0.1:{port}/infer", b"").close()
        return time.perf_counter() - start_s

    with (
        Receiver() as receiver,
        scraping(metrics_port, tmp_path, 500) as prometheus,
        serving([*command, "--endpoint", receiver.url, "--slow-ms", 0], port, tmp_path / "service.log"),
    ):
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(request, range(32)))
            start_s = prometheus.first_seen_s('wlprof_inferences_total{wlprof_outcome="ok"} == 32')
            waited_s = list(pool.map(request, range(64)))
        end_s = prometheus.first_seen_s('wlprof_inferences_total{wlprof_outcome="ok"} == 96')
        shown = prometheus.panels(start_s, end_s)
        sums = [
            prometheus.get("query", query="wlprof_inference_duration_seconds_sum", time=at_s)["result"][0]
            for at_s in (start_s, end_s)
        ]
        latency = BOARD["panels"][0]["targets"][0]["expr"].replace("$model", ".*")
        linked = prometheus.get("query_exemplars", query=latency.replace("$__rate_interval", "1m"))
    exemplars = [exemplar for series in linked for exemplar in series["exemplars"]]
    sent_s = {(s.trace_id, s.span_id): (s.end_ns - s.start_ns) / 1e9 for s in receiver.spans}
    assert exemplars
    for exemplar in exemplars:
        assert (
            float(exemplar["value"]) == sent_s[exemplar["labels"]["trace_id"], exemplar["labels"]["span_id"]]
        )
    del shown["Stalls"]  # whether a layer takes a fifth of an inference depends on the machine
    mean_s = (float(sums[1]["value"][1]) - float(sums[0]["value"][1])) / 64
    assert all(shown.values()), shown
    assert 0 < mean_s < sum(waited_s) / 64
    # Prometheus extrapolates each series on its own, so their rates add up only nearly.
    assert sum(shown["Time by backend"].values()) == pytest.approx(mean_s, rel=0.01)
    assert shown["Inferences"]["resnet14 ok"] == pytest.approx(64 / (end_s - start_s), rel=0.25)
    assert 0 < shown["Latency"]["resnet14 p50"] <= shown["Latency"]["resnet14 p99"] < 1.5 * max(waited_s)
    assert len(shown["Top layers by mean"]) == len(shown["Top layers by p95"]) == 10
    assert sum(shown["Top layers by mean"].values()) < mean_s
    assert shown["Lost events"] == {"memory_limit": 0, "unsent": 0}
