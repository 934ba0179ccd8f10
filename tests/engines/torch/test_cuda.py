"""The CUDA clock on a real card. tests/recorder/test_cuda_records.py tests its joining without one."""

import asyncio
import subprocess
import threading
import time

import pytest

import wlprof
from tests.support.services import RECORD
from wlprof.data.profile import of_kind

torch = pytest.importorskip("torch")
nn = torch.nn
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
]
CYCLES = 20_000_000  # about 10 ms


class Spin(nn.Module):
    def __init__(self, share):
        super().__init__()
        self.cycles = int(share * CYCLES)

    def forward(self, x):
        torch.cuda._sleep(self.cycles)
        return x


@pytest.fixture
def net():
    made = nn.Sequential(nn.Linear(8, 8), Spin(1), Spin(3), nn.Identity()).cuda().requires_grad_(False)
    made(torch.ones(2, 8, device="cuda"))
    torch.cuda.synchronize()
    return made


@pytest.fixture
def x():
    return torch.ones(2, 8, device="cuda")


def read(source, **options):
    report = wlprof.report(source, **options).to_dict()
    return report, {row["layer"]: row for row in report["rows"]}, {note["code"] for note in report["notes"]}


def check_spins(rows):
    assert rows["2"]["device_ns"] == pytest.approx(3 * rows["1"]["device_ns"], rel=0.05)
    assert rows["1"]["device_ns"] > 100 * rows["0"]["device_ns"] > 0


@pytest.mark.parametrize("live", [False, True])
def test_kernels_go_to_their_modules_and_the_host_never_waits(net, x, tmp_path, live):
    with wlprof.instrument(net), wlprof.record(to=tmp_path if live else None) as recording:
        for _ in range(10):
            net(x)
        assert not torch.cuda.current_stream().query()
    report, rows, codes = read(tmp_path if live else recording.profile)
    check_spins(rows)
    assert (report["inferences"], rows["3"]["device_ns"], report["events_lost"]) == (10, 0, 0)
    assert not codes & {"launch_times", "partial_inferences", "no_cuda_clock"}


def test_only_sampled_inferences_have_kernels_and_switching_waits_for_nothing(net, x):
    with wlprof.instrument(net), wlprof.record(sample=0.5) as recording:
        for _ in range(40):
            net(x)
        assert not torch.cuda.current_stream().query()
    report, rows, _ = read(recording.profile)
    check_spins(rows)
    spins = next(row for name, row in read(recording.profile, by="kernel")[1].items() if "spin" in name)
    assert 5 < report["inferences"] == spins["calls"] / 2 < 35


@pytest.mark.parametrize("live", [False, True])
def test_an_inference_that_is_kept_for_being_slow_has_its_kernels(net, x, tmp_path, live):
    options = {"to": tmp_path if live else None, "sample": 1e-12, "slow_ms": 200}
    with wlprof.instrument(net), wlprof.record(**options) as recording:
        for calls in (1, 1, 10, 1):
            with wlprof.inference("request"):
                [net(x).cpu() for _ in range(calls)]
    report, rows, codes = read(tmp_path if live else recording.profile, where={"slow": True})
    check_spins(rows)
    assert (rows["2"]["calls"], report["events_lost"]) == (10 * report["inferences"], 0)
    assert "launch_times" not in codes


def test_a_flush_in_the_middle_of_a_long_kernel_loses_nothing(x, tmp_path):
    with wlprof.record(to=tmp_path) as recording:
        with wlprof.inference("net"), wlprof.event("long"):
            torch.cuda._sleep(20 * CYCLES), torch.cuda._sleep(20 * CYCLES)
        for _ in range(10):
            recording.flush(), time.sleep(0.03)
    assert int(of_kind(wlprof.load(tmp_path), "kernel").sum()) == 2


def test_plain_events_around_cupy_and_a_wait():
    cupy = pytest.importorskip("cupy")
    values = cupy.ones(2**24)
    with wlprof.record() as recording:
        with wlprof.event("square"):
            squares = values * values
        with wlprof.event("fetch"):
            squares.get()
    _, rows, _ = read(recording.profile)
    assert rows["fetch"]["device_ns"] > rows["square"]["device_ns"] > 0
    assert {w.name for w in recording.profile.workloads if w.kind == "copy"} == {"Memcpy DtoH"}


def test_threads_and_tasks_keep_their_own_kernels(x):
    async def serve(name, share):
        with wlprof.inference("net"), wlprof.event(name):
            for _ in range(3):
                await asyncio.sleep(0)
                torch.cuda._sleep(share * CYCLES // 10)

    async def serve_both(first):
        await asyncio.gather(serve(f"{first}", first), serve(f"{first + 1}", first + 1))

    with wlprof.record() as recording:
        threads = [threading.Thread(target=asyncio.run, args=[serve_both(first)]) for first in (1, 3)]
        [thread.start() for thread in threads], [thread.join() for thread in threads]
    _, rows, _ = read(recording.profile)
    assert [round(rows[name]["device_ns"] / rows["1"]["device_ns"], 1) for name in "1234"] == [1, 2, 3, 4]


def capture(call):
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        call()
    return graph


def test_a_graphs_kernels_go_to_the_modules_that_were_open_at_capture(net, x, tmp_path):
    with wlprof.instrument(net):
        graph = capture(lambda: net(x))
        with wlprof.record(to=tmp_path) as recording:
            capture(lambda: net(x))  # which is no inference
            for _ in range(5):
                graph.replay()
                recording.flush()
    report, rows, codes = read(tmp_path)
    check_spins(rows)
    assert (report["inferences"], rows["2"]["calls"], rows["0"]["flops"]) == (5, 5, 2 * 2 * 8 * 8)
    assert "graph_kernels" not in codes


def test_unsampled_replays_do_not_lengthen_the_sampled_ones(net, x):
    with wlprof.instrument(net):
        graph, found = capture(lambda: net(x)), []
        for sample, replays in ((0.3, 40), (1, 3)):
            with wlprof.record(sample=sample) as recording:
                for _ in range(replays):
                    graph.replay()
            found.append(read(recording.profile)[1]["2"]["device_ns"])
            assert recording.events_lost == 0
    assert found[0] == pytest.approx(found[1], rel=0.05)


def test_sampling_on_threads_that_wait_for_the_device(x):
    def serve(kernels):
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            for _ in range(100):
                with wlprof.inference(f"{kernels}"), wlprof.event("spin"):
                    for _ in range(kernels):
                        torch.cuda._sleep(CYCLES // 20)
                    stream.synchronize()

    with wlprof.record(sample=0.3) as recording:
        threads = [threading.Thread(target=serve, args=[kernels]) for kernels in (1, 2, 3)]
        [thread.start() for thread in threads], [thread.join() for thread in threads]
    for kernels in (1, 2, 3):
        report, rows, _ = read(recording.profile, where={"name": f"{kernels}"}, by="kernel")
        spins = next(row for name, row in rows.items() if "spin_kernel" in name)
        assert spins["calls"] == kernels * report["inferences"] > 0


def test_a_graph_that_was_captured_unseen_has_a_row_for_each_kernel(net, x):
    graph = capture(lambda: net(x))
    with wlprof.record() as recording, wlprof.inference("net"), wlprof.event("replay"):
        graph.replay()
    report, _, codes = read(recording.profile)
    assert ("spin" in report["rows"][0]["layer"], report["rows"][0]["calls"], "graph_kernels" in codes) == (
        True,
        2,
        True,
    )


def test_a_replay_that_nothing_marks_gets_a_note(net, x):
    graph = capture(lambda: net(x))
    with wlprof.instrument(net), wlprof.record() as recording:
        graph.replay()
    assert "unmarked_replay" in read(recording.profile)[2]


def test_a_graph_that_is_freed_before_its_records_come_keeps_its_modules(net, x):
    with wlprof.instrument(net), wlprof.record() as recording:
        for _ in range(3):
            capture(lambda: net(x)).replay()
    _, rows, codes = read(recording.profile)
    check_spins(rows)
    assert "graph_kernels" not in codes


def test_backward_kernels_go_to_their_modules():
    net = nn.Sequential(nn.Linear(4096, 4096), nn.ReLU(), nn.Linear(4096, 4096)).cuda()
    optimizer, x = torch.optim.SGD(net.parameters()), torch.ones(4096, 4096, device="cuda")
    with wlprof.instrument(net), wlprof.record() as recording:
        for _ in range(7):
            net(x).mean().backward()
            optimizer.step()
    # The second step is the first to add to a gradient, and so still loads kernels.
    report, rows, _ = read(recording.profile, skip=3)
    # The second layer has two products in its backward pass, and the first only one.
    assert rows["2"]["backward_ns"] == pytest.approx(2 * rows["0"]["backward_ns"], rel=0.2)
    assert rows["0"]["backward_ns"] == pytest.approx(rows["0"]["time_ns"] / 2, rel=0.2)
    assert report["training"]["backward_ns"] == pytest.approx(1.5 * report["training"]["forward_ns"], rel=0.2)


def test_run_uses_the_clock(net, x):
    report, rows, codes = read(wlprof.run(net, inputs=x, iterations=5, peaks="skip"))
    check_spins(rows)
    assert (report["inferences"], codes) == (5, set())


def test_the_launcher(tmp_path):
    (tmp_path / "app.py").write_text(
        "import torch\n"
        "net = torch.nn.Sequential(torch.nn.Linear(4096, 4096), torch.nn.ReLU()).cuda()\n"
        "for _ in range(5): net(torch.ones(4096, 4096, device='cuda'))\n"
    )
    subprocess.run([*RECORD, "app.py"], cwd=tmp_path, check=True, timeout=240)
    report, rows, _ = read(tmp_path / "wlprof.parquet")
    assert (report["inferences"], report["events_lost"]) == (5, 0)
    assert rows["0"]["device_ns"] > 5 * rows["1"]["device_ns"] > 0


def test_pytorchs_profiler_is_not_harmed_and_the_clock_comes_back(net, x):
    with wlprof.instrument(net), wlprof.record() as recording:
        with wlprof.inference("before"):
            net(x), torch.cuda.synchronize()
        with torch.profiler.profile() as profiler, wlprof.inference("during"):
            net(x), torch.cuda.synchronize()
        with wlprof.inference("after"):
            net(x)
    spins_us = [event.device_time for event in profiler.events() if "spin" in event.name]
    for name in ("before", "after"):
        _, rows, codes = read(recording.profile, where={"name": name})
        assert sorted(spins_us) == pytest.approx(
            [rows[layer]["device_ns"] / 1000 for layer in "12"], rel=0.05
        )
    assert "no_cuda_clock" in codes
