"""What a Kineto trace says of its GPU's time."""

import json

import pytest

import wlprof
from tests.readers.test_kineto import event, step, text
from tests.support.samples import OWN


@pytest.fixture
def report(tmp_path):
    def reported(events, **options):
        (tmp_path / "trace.json").write_text(text(events))
        return wlprof.report(tmp_path / "trace.json", **options).to_dict()

    return reported


def case(name):
    return wlprof.report(OWN / "kineto" / f"{name}.json").to_dict()


def rows(found):
    return {row["layer"]: row for row in found["rows"]}


def notes(found):
    return {note["code"]: note["message"] for note in found["notes"]}


def launch(number, at, start, length, name="gemm", tid=1):
    return [
        event("cuda_runtime", "cudaLaunchKernel", at, 1, tid=tid, correlation=number),
        event("kernel", name, start, length, tid=7, correlation=number),
    ]


def test_a_queued_graph_is_not_launch_bound():
    found = case("queued-graph")
    assert [found["device"][key] for key in ("busy_ns", "starved_ns", "queued_ns")] == [5e6, 150e3, 4850e3]
    assert found["findings"] == []
    assert "launch_bound" not in notes(found)


@pytest.mark.parametrize(
    ("replayed", "share", "advice"),
    [(0, 0, "capturing a graph"), (2, 0.25, "capturing a graph"), (6, 0.75, "already launches 75%")],
)
def test_a_starved_loop_that_replays_a_graph_is_not_told_to_capture_one(report, replayed, share, advice):
    events = [event("user_annotation", "ProfilerStep#1", 0, 4000)]
    for token in range(4):
        at, number = 1000 * token + 900, 10 * token + 1
        events += [event("cuda_runtime", "cudaGraphLaunch", at, 1, correlation=number)] * (replayed > 0)
        for place in range(8):
            if place < replayed:
                events.append(event("kernel", "gemm", at + 10 * place + 2, 5, tid=7, correlation=number))
            else:
                events += launch(number + 1 + place, at + 10 * place, at + 10 * place + 2, 5)
    found = report(events)
    (finding,) = (one for one in found["findings"] if one["code"] == "launch_bound")
    assert found["device"]["replayed_share"] == share and advice in finding["advice"]


def test_the_kernels_of_a_graph_are_rows_also_when_read_back(tmp_path):
    wlprof.export(OWN / "kineto" / "graph-in-annotation.json", tmp_path / "again.otlp.json")
    for found in (case("graph-in-annotation"), wlprof.report(tmp_path / "again.otlp.json").to_dict()):
        times = [(row["layer"], row["time_ns"]) for row in found["rows"]]
        assert times == [("mix_experts", 4500e3), ("attend", 1500e3), ("serve_batch", 0)]
        assert "100% of the device's work" in notes(found)["graph_kernels"]


def test_a_host_that_runs_ahead_does_not_shorten_the_steps():
    found = case("host-runs-ahead")
    assert (found["latency"]["p50_ns"], found["latency"]["mean_ns"]) == (2e6, 6050e3 / 3)
    assert found["device"]["busy_ns"] == found["tracks"][0]["busy_ns"] == 2e6


def test_kernels_from_before_the_trace_are_in_no_step_and_no_count(report):
    backlog = [event("kernel", "earlier", 90, 30, tid=7, correlation=77)]
    found = report(backlog + step(1))
    assert found["latency"]["mean_ns"] == 70_000
    assert "no_launch" not in notes(found)
    assert notes(report(backlog + step(1)[1:5]))["no_launch"].startswith("1 kernels")


@pytest.mark.parametrize(
    ("category", "call", "copy", "waits"),
    [
        ("cuda_runtime", "cudaMemcpy", "Memcpy DtoH (Device -> Pinned)", True),
        ("cuda_runtime", "cudaMemcpyAsync", "Memcpy DtoH (Device -> Pageable)", True),
        ("cuda_runtime", "cudaMemcpyAsync", "Memcpy DtoD (Device -> Device)", False),
        ("cuda_driver", "cuMemcpyDtoH_v2", "Memcpy DtoH", True),
        ("cuda_runtime", "hipMemcpyWithStream", "Memcpy HtoD (Host -> Device)", True),
        ("xpu_runtime", "urEventWait", "Memcpy D2M", True),
        ("xpu_runtime", "zeCommandListHostSynchronize", "Memcpy D2M", True),
        ("xpu_runtime", "urEnqueueEventsWaitWithBarrier", "Memcpy D2M", False),
    ],
)
def test_blocking_calls_are_waits(report, category, call, copy, waits):
    events = [
        event("cpu_op", "aten::copy_", 0, 100),
        event(category, call, 5, 90, correlation=1),
        event("gpu_memcpy", copy, 80, 10, tid=7, correlation=1),
    ]
    row = rows(report(events))["aten::copy_"]
    assert (row["host_ns"], row["device_ns"]) == (10_000 if waits else 100_000, 10_000)


def test_modules_that_launch_nothing_rank_below_work_on_either_processor(report):
    events = [
        event("python_function", "nn.Module: Net_0", 0, 1000),
        event("python_function", "nn.Module: Dropout_0", 10, 200),
        event("cpu_op", "aten::view", 300, 100),
        event("cpu_op", "aten::sort", 500, 50),
        event("cpu_op", "aten::mm", 600, 100),
        *launch(1, 650, 660, 20),
    ]
    times = [(row["layer"], row["time_ns"]) for row in report(events)["rows"] if row["time_ns"]]
    assert times == [("aten::sort", 50_000), ("aten::mm", 20_000)]


def test_a_family_counts_a_call_and_its_inner_call_once(report):
    assert rows(report(step(1) + step(2), by="family"))["product"]["calls"] == 2
    assert rows(report(step(1) + step(2)))["aten::addmm"]["calls"] == 2


def test_collectives_are_named(report):
    events = [
        event("cpu_op", "record_param_comms", 0, 10, **{"Collective name": "_allgather_base"}),
        *launch(1, 2, 10, 30, "ncclDevKernel_Generic"),
        event("cpu_op", "record_param_comms", 20, 10),
        event("user_annotation", "nccl:all_reduce", 21, 8),
        *launch(2, 22, 40, 50, "ncclDevKernel_Generic"),
        event("cpu_op", "aten::mm", 30, 10),
        *launch(3, 32, 60, 20),
    ]
    found = report(events)
    assert [(row["layer"], row["time_ns"], row["family"]) for row in found["rows"][:2]] == [
        ("all_reduce", 50_000, "communication"),
        ("all_gather", 30_000, "communication"),
    ]
    assert found["device"]["exposed_communication_ns"] == 60_000


def shaped(name, at, dims, dtype="c10::BFloat16"):
    return event("cpu_op", name, at, 10, **{"Input Dims": dims, "Input type": [dtype] * len(dims)})


def test_each_call_costs_what_its_shapes_say(report):
    events = [shaped("aten::mm", 0, [[4, 8], [8, 16]]), shaped("aten::mm", 20, [[2, 8], [8, 16]])]
    row = rows(report(events, peak_gflops=1, peak_gbps=1))["aten::mm"]
    assert (row["flops"], row["bytes"], row["precision"]) == (2 * 6 * 8 * 16, 2 * (48 + 256 + 96), "bfloat16")
    assert row["roof_share"] == pytest.approx(1536 / 20_000)


@pytest.mark.parametrize("dims", [[], [[4, 8]], [[[1]], 3], [[-4, 8], [8, 2]], [[2**62, 8], [8, 2**62]], "x"])
def test_shapes_that_cannot_be_right_give_no_cost(report, dims):
    assert rows(report([shaped("aten::mm", 0, dims)]))["aten::mm"]["flops"] is None


@pytest.mark.slow
def test_a_real_training_trace_agrees_with_pytorch(tmp_path):
    torch = pytest.importorskip("torch")
    from torch.utils.flop_counter import FlopCounterMode

    layers = [torch.nn.Conv2d(3, 8, 3, stride=2, padding=1), torch.nn.Conv2d(8, 8, 3, dilation=2)]
    model = torch.nn.Sequential(*layers, torch.nn.Flatten(), torch.nn.Linear(8 * 12 * 12, 10))
    optimizer, images = torch.optim.SGD(model.parameters(), 0.01), torch.randn(16, 3, 32, 32)

    def train():
        optimizer.zero_grad()
        for _ in range(2):
            model(images).sum().backward()
        optimizer.step()

    with FlopCounterMode(display=False) as counter:
        train()
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True
    ) as profiler:
        train()
    profiler.export_chrome_trace(str(tmp_path / "trace.json"))
    found = json.loads(wlprof.report(tmp_path / "trace.json").to_text(format="json"))
    assert (
        sum(row["flops"] or 0 for row in found["rows"] if row["family"] == "product")
        == counter.get_total_flops()
    )
    assert (found["training"]["steps"], found["training"]["backward_passes"]) == (1, 2)


def test_the_parts_of_a_step_follow_their_kernels(report):
    node = "autograd::engine::evaluate_function: MmBackward0"
    events = [
        event("user_annotation", "ProfilerStep#1", 0, 100),
        event("user_annotation", "enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__", 0, 10),
        event("cpu_op", "aten::stack", 1, 8),
        event("user_annotation", "train", 10, 80),
        event("cpu_op", "aten::mm", 10, 10),
        *launch(1, 12, 20, 90),
        event("cpu_op", node, 30, 10, tid=2),
        *launch(2, 32, 110, 100, tid=2),
        event("cpu_op", "aten::pin_memory", 41, 2, tid=3),
        event("cpu_op", node, 45, 10, tid=2),
        *launch(3, 47, 210, 100, tid=2),
        event("cpu_op", "aten::_foreach_norm", 60, 10),
        *launch(4, 62, 310, 15),
        event("user_annotation", "Optimizer.step#SGD.step", 70, 10),
        *launch(5, 72, 325, 40),
    ]
    assert report(events)["training"] == {
        "steps": 1,
        "forward_ns": 100_000,
        "backward_ns": 200_000,
        "optimizer_ns": 40_000,
        "other_ns": 25_000,
        "between_steps_ns": None,
        "backward_passes": 1,
    }


def test_ranks_on_different_gpus_are_not_shown_as_half_busy(tmp_path):
    for rank in range(2):
        events = [one | {"pid": rank} if one["cat"] == "kernel" else one for one in step(1)]
        (tmp_path / f"{rank}.json").write_text(text(events, distributedInfo={"rank": rank}))
    shown = wlprof.report(tmp_path).to_text()
    assert "any queue 40.0 us (44%" in shown
    assert "stream 7" not in shown
