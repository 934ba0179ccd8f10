"""The CUDA clock's joining, on records that were captured from an H100."""

import asyncio
import threading
import time
from contextlib import nullcontext

import pytest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader

import wlprof
from tests.support.cuda_card import Card, capture_graph
from wlprof.api.record import record_process
from wlprof.data.profile import of_kind
from wlprof.errors import Error
from wlprof.recorder import cuda
from wlprof.recorder.cuda import clock, cupti, graphs
from wlprof.recorder.recording import Recording
from wlprof.recorder.replay import read_spool

pytestmark = pytest.mark.skipif(cuda.buffers is None, reason="wlprof was installed with no compiler")
STEPS = ("conv", "product", "relu", "fetch")


@pytest.fixture
def card(monkeypatch):
    monkeypatch.setattr(cuda, "is_in_use", lambda: True)
    monkeypatch.setattr(clock, "_made", [clock.Clock(made := Card())])
    return made


def infer(card, steps=STEPS):
    with wlprof.inference("net"), wlprof.event("outer"):
        for step in steps:
            with wlprof.event(step):
                card.play(step)


def start_recording(how, folder, **options):
    if how == "journal":
        return record_process(folder, **options)
    return wlprof.record(to=folder if how == "live" else None, **options).start()


def stop_recording(recording, how, folder):
    recording.stop()
    if how == "journal":
        return read_spool(folder)
    return wlprof.load(folder) if how == "live" else recording.profile


def read(source, **options):
    report = wlprof.report(source, **options).to_dict()
    device_ns = {row["layer"]: row["device_ns"] for row in report["rows"] if row["device_ns"]}
    return report, device_ns, {note["code"] for note in report["notes"]}


@pytest.mark.parametrize("how", ["memory", "live", "journal"])
def test_work_goes_to_the_event_that_launched_it_however_late_it_comes(card, tmp_path, how):
    recording = start_recording(how, tmp_path)
    for _ in range(3):
        infer(card)
        if how != "memory":
            recording.flush()
    card.finish()
    profile = stop_recording(recording, how, tmp_path)
    report, device_ns, codes = read(profile)
    assert (report["inferences"], report["events_lost"], codes, card.is_on) == (3, 0, set(), False)
    assert device_ns == {step: card.work_ns(step) for step in STEPS}
    assert device_ns == pytest.approx(card.captured["torch_profiler_ns"], rel=0.06)
    assert report["latency"]["mean_ns"] >= sum(device_ns.values())
    names = {(w.kind, w.name) for w in profile.workloads}
    assert {("copy", "Memcpy DtoH"), ("copy", "Memset"), ("wait", "cuStreamSynchronize")} <= names
    assert any(name.startswith("void at::native::") for _, name in names)
    kernels = of_kind(profile, "kernel")
    assert (profile.spans.launched_ns[kernels] >= profile.spans.start_ns[profile.spans.cause[kernels]]).all()


def test_it_is_on_only_in_sampled_inferences(card):
    card.finishes_at_once, states = True, []
    with Recording(admit=iter([False, True, False]).__next__) as recording:
        for _ in range(3):
            with wlprof.inference("net"), wlprof.event("product"):
                states.append(card.is_on)
                card.play("product")
            states.append(card.is_on)
    assert states == [False, False, True, False, False, False]
    assert read(recording.profile)[1] == {"product": card.work_ns("product")}


@pytest.mark.parametrize("comes", ["during", "after"])
@pytest.mark.parametrize("how", ["memory", "live", "journal"])
def test_an_inference_that_is_kept_for_being_slow_has_its_kernels(card, tmp_path, monkeypatch, how, comes):
    _graph = capture_graph(card)
    recording = start_recording(how, tmp_path, sample=1e-12, slow_ms=1)
    now_ns, flush = [0], recording.flush if how != "memory" else clock.find_clock().collect
    monkeypatch.setattr(clock.find_clock()._followers[0]._recording, "clock", lambda: now_ns[0])
    for step, lasts_ns in (("conv", 0), ("replay", 2 * 10**6), ("conv", 0)):
        with wlprof.inference("net"), wlprof.event("fetch"):
            card.play(step), card.play("fetch")
            now_ns[0] += lasts_ns
            if comes == "during":
                card.finish(), flush()
        flush()
    card.finish()
    report, device_ns, codes = read(stop_recording(recording, how, tmp_path), where={"slow": True})
    assert (report["inferences"], report["events_lost"], codes, card.is_on) == (1, 0, set(), False)
    assert device_ns.pop("fetch") == card.work_ns("fetch")
    assert (set(device_ns), sum(device_ns.values())) == ({"product", "relu"}, card.work_ns("replay"))


def test_a_slow_inference_whose_records_were_dropped_before_it_ended_is_partial(card):
    with wlprof.record(sample=1e-12, slow_ms=1e-6) as recording, wlprof.inference("net"):
        card.dropped = 7
        clock.find_clock().collect()
    assert (recording.profile.spans.partial.tolist(), recording.events_lost) == ([True], 7)
    assert {note.code for note in recording.profile.notes} == {"late_spans_lost"}


def test_a_sampled_inference_is_not_charged_for_the_unseen_work_before_it(card):
    card.finishes_at_once, card._free_ns = True, time.perf_counter_ns() + 3600 * 10**9
    with Recording(admit=lambda: True, sample=0.5) as recording:
        infer(card, ["product"])
    call_ns = recording.profile.spans.duration_ns[0]
    assert read(recording.profile)[0]["latency"]["mean_ns"] == max(card.work_ns("product"), call_ns)


@pytest.mark.parametrize("options", [{}, {"sample": 1e-12, "slow_ms": 1e-6}])
def test_generators_that_take_turns_keep_their_own_work(card, options):
    def stream(step):
        with wlprof.inference(step):
            for _ in range(3):
                yield sum(card.play(step) or 0 for _ in range(2))  # inside another generator, and no event

    card.finishes_at_once = True
    with wlprof.record(**options) as recording:
        assert len(list(zip(stream("conv"), stream("relu"), strict=True))) == 3
    for step in ("conv", "relu"):
        where = {"name": step} | ({"slow": True} if options else {})
        assert read(recording.profile, where=where)[0]["device"]["busy_ns"] == 6 * card.work_ns(step)


def test_nothing_piles_up_while_another_profiler_has_the_device(card):
    with wlprof.record(sample=0.5, slow_ms=10**6) as recording:
        clock.find_clock().make_way("a rival")
        for _ in range(5):
            infer(card, [])
        follower = recording._capture.follower
        assert (len(follower._waiting), len(follower._sightings)) == (0, 0)
        clock.find_clock().make_way(None)
        assert not card.is_on


def test_threads_and_tasks_keep_their_own_work(card):
    async def serve(step):
        with wlprof.inference("net"), wlprof.event(step):
            for _ in range(3):
                await asyncio.sleep(0)
                card.play(step)

    async def serve_both():
        await asyncio.gather(serve("conv"), serve("relu"))

    card.finishes_at_once = True
    with wlprof.record() as recording:
        asyncio.run(serve_both())
        with wlprof.inference("net"), wlprof.event("product"):
            (stranger := threading.Thread(target=card.play, args=["fetch"])).start()
            stranger.join()
            for _ in range(3):
                card.play("product")
    assert read(recording.profile)[1] == {step: card.work_ns(step) for step in ("conv", "relu", "product")}


@pytest.mark.parametrize("live", [False, True])
@pytest.mark.parametrize("step", ["fetch", "replay"])
def test_another_thread_waits_or_replays_outside_its_own_events(card, tmp_path, step, live):
    def finish():
        with wlprof.event("conv"):
            card.play("conv")
        card.play(step)

    async def serve():
        with wlprof.inference("net"):
            await asyncio.to_thread(finish)

    card.finishes_at_once, _graph = True, capture_graph(card)
    with wlprof.record(to=tmp_path if live else None) as recording:
        asyncio.run(serve())
    report, device_ns, codes = read(tmp_path if live else recording.profile)
    assert (report["inferences"], device_ns["conv"], codes) == (1, card.work_ns("conv"), set())
    assert report["device"]["busy_ns"] == card.work_ns("conv") + card.work_ns(step)
    assert sum(device_ns.values()) == report["device"]["busy_ns"]


@pytest.mark.parametrize("during", [False, True])
def test_work_of_a_thread_with_no_event_gets_a_note_if_an_inference_lacks_it(card, during):
    card.finishes_at_once, worker = True, threading.Thread(target=card.play, args=["conv"])
    with wlprof.record() as recording:
        infer(card, ["relu"])
        with wlprof.inference("net") if during else nullcontext():
            worker.start(), worker.join()
    assert read(recording.profile)[2] == ({"unseen_launches"} if during else set())


def test_inferences_that_were_not_slow_do_not_pile_up(card, monkeypatch):
    monkeypatch.setattr(clock, "_MOST_WAITING", 10)
    monkeypatch.setattr(clock, "start_thread", lambda target, _name: target())
    with wlprof.record(sample=1e-12, slow_ms=10**6) as recording:
        for _ in range(25):
            infer(card, [])
        follower = recording._capture.follower
        assert (len(follower._waiting), sum(map(len, follower._sightings.values()))) == (3, 3)
    assert len(recording.profile.spans) == 0


def test_inferences_that_launch_nothing_do_not_pile_up(card, monkeypatch):
    monkeypatch.setattr(clock, "_MOST_WAITING", 10)
    monkeypatch.setattr(clock, "start_thread", lambda target, _name: target())
    with wlprof.record() as recording:
        for _ in range(25):
            infer(card, [])
        assert len(recording._capture.tickets) == 3
    assert read(recording.profile)[0]["inferences"] == 25


def test_events_with_no_inference(card):
    card.finishes_at_once = True
    with wlprof.record() as recording, wlprof.event("mine"):
        card.play("conv")
    assert read(recording.profile)[1] == {"mine": card.work_ns("conv")}


def test_live_events_with_no_inference_wait_for_their_work(card, tmp_path):
    with wlprof.record(to=tmp_path) as recording:
        with wlprof.event("late"):
            card.play("conv")
        recording.flush(), recording.flush(), card.finish()
        with wlprof.event("open"):
            card.play("relu")
            card.finish(), recording.flush()
        assert read(tmp_path)[1] == {"late": card.work_ns("conv")}
        with wlprof.event("last"):
            card.play("product")
        card.finishes_at_once = True
    steps = {"late": "conv", "open": "relu", "last": "product"}
    assert read(tmp_path)[1] == {name: card.work_ns(step) for name, step in steps.items()}


def test_a_replayed_graph_goes_to_the_events_that_were_open_at_capture(card):
    card.finishes_at_once = True
    with wlprof.record() as recording:
        _graph = capture_graph(card)
        infer(card, ["replay"])
    report, device_ns, codes = read(recording.profile)
    assert (report["inferences"], sum(device_ns.values()), codes) == (1, card.work_ns("replay"), set())
    assert device_ns == pytest.approx({step: card.work_ns(step) for step in ("product", "relu")}, rel=0.2)
    assert report["device"]["replayed_share"] == 1


def test_a_graph_that_was_captured_unseen_has_a_row_for_each_kernel(card):
    card.finishes_at_once = True
    with wlprof.record() as recording:
        infer(card, ["replay"])
    _, device_ns, codes = read(recording.profile)
    assert (len(device_ns), "replay" in device_ns, codes) == (2, False, {"graph_kernels"})


def test_a_graph_that_is_freed_before_its_records_come_keeps_its_events(card, tmp_path):
    graph, captured = capture_graph(card), clock.find_clock().pairing.captured
    with wlprof.record(to=tmp_path) as recording:
        infer(card, ["replay"])
        del graph
        recording.flush(), card.finish(), recording.flush()
        assert not captured
    _, device_ns, codes = read(tmp_path)
    assert (set(device_ns), codes) == ({"product", "relu"}, set())


@pytest.mark.parametrize("around", [wlprof.inference, wlprof.event, nullcontext])
def test_a_replay_whose_records_come_in_parts_calls_each_event_once(card, tmp_path, around):
    graph = threading.Event()
    with graphs.capturing(clock.find_clock(), graph):
        with wlprof.event("both"):
            card.play("capture product"), card.play("capture relu")
        card.play("instantiate")
    with wlprof.record(to=tmp_path) as recording:
        with wlprof.event("before"):
            pass
        with around("net"):
            card.play("replay")
        card.finish_first(), recording.flush(), recording.flush(), card.finish()
    (row,) = [row for row in read(tmp_path)[0]["rows"] if row["layer"] == "both"]
    assert (row["calls"], row["device_ns"]) == (1, card.work_ns("replay"))


@pytest.mark.parametrize("sees_replays", [True, False])
def test_unsampled_replays_do_not_lengthen_the_sampled_ones(card, monkeypatch, tmp_path, sees_replays):
    """Where another profiler has the subscription, the first replay is known too late, and is counted as lost."""
    card.finishes_at_once, card.sees_replays = True, sees_replays
    monkeypatch.setattr("wlprof.recorder.sampling._random.random", iter([0, 1, 1] * 3).__next__)
    with wlprof.record(to=tmp_path, sample=0.5) as recording:
        for _ in range(3):
            for _ in range(3):
                infer(card, ["replay"])
            recording.flush()
        assert card.is_on
    report, device_ns, _ = read(tmp_path)
    assert (sum(device_ns.values()), card.is_on) == (card.work_ns("replay"), False)
    assert (report["inferences"], report["events_lost"] > 0) == (2 + sees_replays, not sees_replays)


def test_dropped_records_are_counted_and_spoil_only_those_that_wait(card, tmp_path):
    card.finishes_at_once = True
    with wlprof.record(to=tmp_path) as recording:
        infer(card)
        recording.flush()
        with wlprof.inference("net"):
            card.dropped = 7
    report, _, codes = read(tmp_path)
    assert (report["inferences"], report["events_lost"], "late_spans_lost" in codes) == (1, 7, True)


def test_work_that_has_not_ended_by_the_stop_is_lost(card):
    recording = wlprof.record().start()
    infer(card, ["conv"])
    recording.stop(timeout_s=0)
    assert (recording.events_lost, bool(recording.profile.spans.partial[0])) == (5, True)


def test_another_profiler_gets_the_device_and_the_clock_comes_back(card):
    card.finishes_at_once = True
    with wlprof.record() as recording:
        infer(card, ["conv"])
        clock.find_clock().make_way("a rival")
        assert not card.is_on
        clock.find_clock().make_way(None)
        infer(card, ["conv"])
    report, device_ns, codes = read(recording.profile)
    assert (report["inferences"], device_ns, codes) == (2, {"conv": card.work_ns("conv")}, {"no_cuda_clock"})


@pytest.mark.parametrize(
    ("variable", "cause"), [("CUDA_INJECTION64_PATH", "Nsight"), ("CUDA_HOME", "not found")]
)
def test_without_cupti_there_is_a_note(card, monkeypatch, tmp_path, variable, cause):
    def find_nothing():
        raise Error("libcupti was not found")

    monkeypatch.setattr(clock, "_made", [])
    monkeypatch.setattr(cupti, "_find_library", find_nothing)
    monkeypatch.setenv(variable, str(tmp_path))
    with wlprof.record() as recording:
        infer(card)
    (note,) = recording.profile.notes
    assert (note.code, cause in note.message, read(recording.profile)[0]["inferences"]) == (
        "no_cuda_clock",
        True,
        1,
    )


def read_metrics(reader):
    metrics = reader.get_metrics_data().resource_metrics[0].scope_metrics[0].metrics
    return {metric.name: metric.data.data_points for metric in metrics}


def test_latency_metrics_are_of_all_once_a_sampled_call_has_waited_for_its_work(card, monkeypatch):
    card.finishes_at_once, reader = True, InMemoryMetricReader()
    monkeypatch.setattr("wlprof.recorder.sampling._random.random", iter([1, 0, 1, 1, 1]).__next__)
    provider = MeterProvider([reader], shutdown_on_exit=False)
    with wlprof.record(meter_provider=provider, sample=0.5) as recording:
        for _ in range(5):
            with wlprof.inference("net"):
                card.play("relu")
                while time.perf_counter_ns() < card._free_ns:
                    pass
            recording.flush()
    (latency,) = read_metrics(reader)["wlprof.inference.duration"]
    assert latency.count == 4


def test_latency_metrics_are_of_the_sample_if_the_device_outlasts_the_call(card, monkeypatch):
    from wlprof.recorder import sampling

    card.finishes_at_once, reader = True, InMemoryMetricReader()
    monkeypatch.setattr(sampling._random, "random", iter([0, 1, 1, 1]).__next__)
    monkeypatch.setattr(card, "_free_ns", 2**62)  # so that its work ends long after any call
    with wlprof.record(meter_provider=MeterProvider([reader], shutdown_on_exit=False), sample=0.5):
        for _ in range(4):
            infer(card, ["fetch"])
    metrics = read_metrics(reader)
    (latency,) = metrics["wlprof.inference.duration"]
    assert (sum(point.value for point in metrics["wlprof.inferences"]), latency.count) == (4, 1)
    assert latency.sum >= card.work_ns("fetch") / 1e9
