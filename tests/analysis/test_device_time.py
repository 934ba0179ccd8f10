"""Where a device's time goes, in profiles shaped like our own recordings."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import wlprof
from tests.support.profiles import DEVICE, WORKER, Builder
from wlprof.data.profile import merge
from wlprof.data.tables import SAMPLE
from wlprof.data.training import PART
from wlprof.recorder.machine import this_process


def kernel(b, cause, launched_ns, start_ns, duration_ns, name="gemm", kind="kernel"):
    fields = {"track": DEVICE, "kind": kind, "cause": cause, "launched_ns": launched_ns}
    return b.span(name, start_ns, duration_ns, **fields)


def report(profile, **options):
    return wlprof.report(profile, **options).to_dict()


def codes(found, key="findings"):
    return {one["code"] for one in found[key]}


def test_an_inference_ends_when_its_device_work_does():
    b = Builder()
    root = b.span("root", 0, 170, parent=b.inference(0, 170), backend="cuda:0")
    kernel(b, b.span("mlp", 10, 20, parent=root, backend="cuda:0"), 20, 30, 960)
    found = report(b.build())
    assert found["latency"]["mean_ns"] == 990
    assert [(row["layer"], row["time_ns"]) for row in found["rows"]] == [("mlp", 960), ("root", 0)]
    assert [found["device"][key] for key in ("busy_ns", "starved_ns", "queued_ns")] == [960, 20, 10]


@pytest.mark.parametrize("left_out", [{"warmup": True}, {"name": "other"}])
def test_an_inference_begins_when_the_one_before_has_ended_even_if_that_does_not_count(left_out):
    b = Builder()
    kernel(b, b.inference(0, 10, **left_out), 5, 10, 100)
    kernel(b, b.inference(10, 10), 15, 110, 100)
    assert report(b.build(), where={"name": "net"})["latency"]["mean_ns"] == 100


def test_waiting_behind_another_thread_is_latency_but_not_starvation():
    b = Builder()
    kernel(b, b.inference(0, 10, name="other", track=WORKER), 5, 5, 100)
    kernel(b, b.inference(10, 30), 40, 105, 100)
    found = report(b.build(), where={"name": "net"})
    assert found["latency"]["mean_ns"] == 195
    assert [found["device"][key] for key in ("busy_ns", "other_work_ns", "starved_ns")] == [100, 95, 0]


@pytest.mark.parametrize(
    ("wait_us", "launched_us", "kernel_us", "latency_us"),
    [
        (0, 290, 300, 1300),  # the host's work came first, and the device was idle
        (200, 290, 300, 1100),  # the host waited for an unseen inference
        (0, 290, 5000, 1000),  # the kernel was queued behind unseen ones
        (0, 2990, 5000, 3000),  # the same, but the call alone took longer than the kernel
    ],
)
def test_in_a_sample_only_the_wait_for_unseen_work_is_left_out(wait_us, launched_us, kernel_us, latency_us):
    b = Builder()
    run = b.inference(0, 1000 * (launched_us + 10))
    b.span("sync", 0, 1000 * wait_us, parent=run, kind="wait")
    kernel(b, run, 1000 * launched_us, 1000 * kernel_us, 10**6)
    profile = b.build()
    sampled = replace(profile, processes=(replace(profile.processes[0], attributes={SAMPLE: "0.1"}),))
    assert report(sampled)["latency"]["mean_ns"] == 1000 * latency_us


def test_a_copy_made_ahead_does_not_take_busy_past_the_latency():
    b = Builder()
    for step in range(3):
        run = b.inference(10 * step, 10)
        kernel(b, run, 10 * step + 1, 10 * step + 1, 8, "input", "copy")
        kernel(b, run, 10 * step + 2, 10 + 100 * step, 100)
    found = report(b.build(), skip=1)
    assert found["latency"]["mean_ns"] == found["device"]["busy_ns"] == found["tracks"][0]["busy_ns"] == 100


launches = st.lists(
    st.tuples(st.integers(0, 19), st.integers(-3, 30), st.integers(1, 30), st.booleans()), min_size=1
)


@given(st.lists(launches, min_size=1, max_size=3))
def test_the_figures_equal_a_count_of_nanoseconds(inferences):
    b, kernels = Builder(), []
    for place, own in enumerate(inferences):
        run = b.inference(20 * place, 20)
        for offset, delay, length, collective in own:
            launched = 20 * place + offset
            start = max(launched + delay, 20 * place)
            kernel(b, run, launched, start, length, "ncclKernel_AllReduce" if collective else "gemm")
            kernels.append((place, min(launched, start), start, start + length, collective))
    counts, reached = [], 0
    for place in range(len(inferences)):
        own = [one for one in kernels if one[0] == place]
        start = max(20 * place, min(reached, *(one[2] for one in own)))
        end = max(20 * place + 20, *(one[3] for one in own))
        reached = max(reached, end)
        for moment in range(start, end):
            running = [one for one in kernels if one[2] <= moment < one[3]]
            busy = any(one[0] == place for one in running)
            starved = not any(one[1] <= moment < one[3] for one in kernels)
            counts.append((1, busy, starved, busy and all(one[4] for one in running)))
    found = report(b.build())
    device = found["device"] | found["latency"]
    keys = ("mean_ns", "busy_ns", "starved_ns", "exposed_communication_ns")
    assert [device[key] for key in keys] == (np.sum(counts, axis=0) / len(inferences)).tolist()


def with_a_gap(backend, **process):
    b = Builder(**process)
    run = b.inference(0, 1000)
    kernel(b, b.span("stem", 0, 10, parent=run, backend="cuda:0"), 0, 0, 100)
    b.span("tokenise", 150, 700, parent=b.span("prepare", 100, 790, parent=run), backend=backend)
    kernel(b, b.span("head", 890, 20, parent=run, backend="cuda:0"), 900, 900, 100)
    return b.build()


def test_a_gap_names_the_host_code_and_the_next_launch():
    shown = wlprof.report(with_a_gap(None, engine="torch"))
    found = shown.to_dict()
    assert found["device"]["gaps"] == [
        {"duration_ns": 800, "host": "tokenise", "host_ns": 700, "before": "head", "inferences": 1}
    ]
    assert "launch_bound" in codes(found) & codes(found, "notes")
    text = " ".join(shown.to_text().split())
    assert "starved 800 ns (80%)" in text
    assert "800 ns in tokenise (88% of it), before head" in text
    assert "one gap of 800 ns, mainly in tokenise" in text
    assert text.count("waits for the host") == 1


def test_a_gap_in_every_inference_is_blamed_on_its_host_code_and_not_on_the_batch():
    b = Builder()
    for start_ns in range(0, 10_000, 1000):
        run = b.inference(start_ns, 1000)
        b.span("sleep", start_ns, 890, parent=run)
        kernel(b, b.span("head", start_ns + 890, 20, parent=run), start_ns + 900, start_ns + 900, 100)
    shown = wlprof.report(b.build())
    assert [(gap["host"], gap["inferences"]) for gap in shown.to_dict()["device"]["gaps"]] == [("sleep", 10)]
    text = " ".join(shown.to_text().split())
    assert "a gap of up to 900 ns that keeps coming, mainly in sleep" in text
    assert "larger batch" not in text


@pytest.mark.parametrize(("later_gap_ns", "expected"), [(10, set()), (200, {"launch_bound"})])
def test_a_cold_first_inference_is_noted_and_does_not_make_the_rest_launch_bound(later_gap_ns, expected):
    b = Builder()
    for place, gap_ns in enumerate([5000, *[later_gap_ns] * 3]):
        start_ns = 10_000 * place
        run = b.inference(start_ns, gap_ns)
        head = b.span("head", start_ns, gap_ns, parent=run, backend="cuda:0", module="head")
        kernel(b, head, start_ns + gap_ns, start_ns + gap_ns, 100)
    found = report(b.build())
    assert (codes(found) & {"launch_bound"}, "looks_like_warmup" in codes(found, "notes")) == (expected, True)


def test_neither_layers_on_the_cpu_nor_profiling_make_a_run_launch_bound():
    for profile in (with_a_gap("cpu"), with_a_gap(None, unprofiled_ns=(250,))):
        found = report(profile)
        assert found["device"]["starved_ns"] == 800
        assert "launch_bound" not in codes(found) | codes(found, "notes")


def test_an_inference_with_no_device_work_is_neither_busy_nor_starved():
    b = Builder()
    kernel(b, b.inference(0, 10), 10, 10, 90)
    b.inference(100, 20)
    device = report(b.build())["device"]
    assert (device["inferences"], device["busy_ns"], device["starved_ns"]) == (1, 45, 5)


def test_what_is_not_known_is_null():
    b = Builder()
    run = b.inference(0, 100)
    assert report(b.build())["device"] is None
    b.span("gemm", 10, 20, track=DEVICE, kind="kernel", cause=run)
    device = report(b.build())["device"]
    assert (device["busy_ns"], device["starved_ns"], device["gaps"]) == (20, None, [])


def rank(number, compute_ns, collectives=1):
    b = Builder(attributes={"rank": str(number)})
    run = b.inference(0, 10)
    kernel(b, run, 0, 0, compute_ns)
    for _ in range(collectives):
        kernel(b, run, 5, compute_ns, 1000 - compute_ns, "ncclDevKernel_Generic")
    return b.build()


def test_the_straggler_is_the_rank_that_the_others_wait_for():
    found = report(merge([rank(0, 400), rank(1, 900), rank(2, 500)]))
    assert found["device"]["straggler"] == {"rank": "1", "ranks": 3, "waited_ns": 450}
    assert found["device"]["exposed_communication_ns"] == 400
    assert "rank 1 is the straggler" in found["findings"][0]["evidence"]


@pytest.mark.parametrize(
    "ranks", [[(0, 400), (1, 900), (2, 890)], [(0, 400), (0, 900)], [(0, 400, 2), (1, 900)], [(0, 400)]]
)
def test_no_straggler_is_named_on_weak_evidence(ranks):
    assert report(merge([rank(*one) for one in ranks]))["device"]["straggler"] is None


def test_a_recording_knows_its_rank_under_torchrun(monkeypatch):
    monkeypatch.setenv("RANK", "3")
    monkeypatch.setenv("WORLD_SIZE", "8")
    assert this_process().attributes["rank"] == "3"


def test_the_parts_of_a_step_follow_their_kernels():
    b = Builder()
    run = b.inference(0, 40)
    parts = {"forward": (0, 0, 100), "backward": (10, 100, 200), "optimizer": (30, 320, 50)}
    for name, (host_ns, start_ns, duration_ns) in parts.items():
        scope = b.span(name, host_ns, 10, parent=run, kind="scope", attributes={PART: name})
        kernel(b, scope, host_ns, start_ns, duration_ns)
    kernel(b, run, 25, 300, 20, "clip")
    training = report(b.build())["training"]
    assert [training[f"{name}_ns"] for name in (*parts, "other")] == [100, 200, 50, 20]


def test_the_page_has_the_figures(tmp_path):
    wlprof.export(with_a_gap(None), tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert all(text in page for text in ("Device starved", "800 ns of 1.00 us", "in tokenise"))


@pytest.mark.parametrize(
    "name",
    [
        "_Z21ncclDevKernel_Generic24ncclDevKernelArgsStorageILm4096EE",
        "void vllm::cross_device_reduce_1stage<__nv_bfloat16, 8>(vllm::RankData*)",
    ],
)
def test_collectives_are_known_by_their_kernels(name):
    b = Builder()
    kernel(b, b.inference(0, 10), 0, 0, 100, name)
    assert report(b.build())["device"]["exposed_communication_ns"] == 100
