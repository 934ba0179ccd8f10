"""A model against a stored side: what it is run with, and how often."""

import json
import signal
from dataclasses import replace

import numpy as np
import onnx
import pytest

import wlprof
from tests.support.cli import invoke
from tests.support.decoders import optimum_decoder
from wlprof.data.profile import merge
from wlprof.harness import alternating, comparing, interrupts
from wlprof.harness.driver import run_job
from wlprof.runtime import NetworkBuilder


def save_model(path, shape=(None, 8), name="x"):
    builder = NetworkBuilder()
    x = builder.layer("Relu", builder.input(name, shape), name="relu")
    onnx.save(builder.build(builder.layer("MatMul", x, np.ones((8, 4), np.float32), name="dense")), path)
    return path


def with_fields(profile, **fields):
    return replace(profile, processes=tuple(replace(process, **fields) for process in profile.processes))


def with_latency(profile, latency_ns):
    return with_fields(profile, unprofiled_ns=(latency_ns,) * len(profile.processes[0].unprofiled_ns))


def store(model, latencies_ns=(999, 1000, 1001), **options):
    options = {"shapes": {"x": (6, 8)}, "iterations": 4, "warmup": 1, "threads": 3, "peaks": "skip"} | options
    return merge([with_latency(wlprof.run(model, **options), ns) for ns in latencies_ns])


def with_options(profile, **options):
    (process, *_) = profile.processes
    return with_fields(
        profile, attributes={**process.attributes, "options": json.dumps({**process.options, **options})}
    )


@pytest.fixture
def model(tmp_path):
    return save_model(tmp_path / "m.onnx")


@pytest.fixture
def ran(monkeypatch):
    """The processes that a comparison ran. They run in this one, and every latency is 1 us."""
    processes = []

    def run_here(job, progress, _lineup):
        profile = with_latency(run_job(job, progress), 1000)
        processes.extend(profile.processes)
        return profile

    monkeypatch.setattr(alternating, "run_in_worker", run_here)
    return processes


def notes(comparison):
    return {note.code: note.message for note in comparison.notes}


@pytest.mark.parametrize(
    "options", [{"optimization": "basic", "seed": 7}, {"backends": ["CpuRef"], "streams": 2}]
)
@pytest.mark.parametrize("stored_first", [True, False])
def test_a_stored_side_supplies_its_shapes_and_options(model, ran, options, stored_first):
    stored = store(model, **options)
    comparison = wlprof.compare(*[stored, model][:: 1 if stored_first else -1], fail_above=5, processes=2)
    assert comparison.gate == "passed"
    assert [(p.options, p.attributes["inputs"]) for p in ran] == [(stored.processes[0].options, "x=6x8")] * 2
    assert "--threads 3" in notes(comparison)["baseline_options"]


def test_what_the_caller_gives_comes_first(model, ran):
    stored = store(model, optimization="basic")
    wlprof.compare(stored, model, processes=1, threads=1, shapes={"x": (2, 8)})
    wlprof.compare(stored, model, processes=1, new_options={"backends": "CpuRef"})
    assert [(p.attributes["inputs"], p.options) for p in ran] == [
        (
            "x=2x8",
            {"engine": "onnxruntime", "optimization": "basic", "threads": 1, "warmup": 1, "iterations": 4},
        ),
        ("x=6x8", {"engine": "wlprof", "backends": ["CpuRef"], "threads": 3, "warmup": 1, "iterations": 4}),
    ]


def test_a_file_from_before_options_were_stored_supplies_what_it_says(model, ran):
    stored = store(model, optimization="none")
    attributes = {key: text for key, text in stored.processes[0].attributes.items() if key != "options"}
    wlprof.compare(with_fields(stored, attributes=attributes), model, processes=1)
    assert ran[0].options == {"engine": "onnxruntime", "optimization": "none", "threads": 3}
    assert ran[0].attributes["inputs"] == "x=6x8"


def test_a_profile_supplies_no_file_and_no_values(model, ran):
    stored = with_options(
        store(model, inputs=np.ones((6, 8), np.float32)), provider_options={"backend_path": "a.so"}
    )
    message = notes(wlprof.compare(stored, model, processes=1))["baseline_left_out"]
    assert "--input, --provider-option" in message
    assert not ran[0].options.keys() & {"provider_options", "inputs"}


@pytest.mark.parametrize(
    "options", [{"engine": "litert"}, {"engine": "future"}, {"optimization": 7}, {"novel": 1}]
)
def test_options_that_do_not_suit_the_model_are_not_taken(model, ran, options):
    wlprof.compare(with_options(store(model), **options), model, processes=1)
    assert (ran[0].engine, ran[0].attributes["inputs"]) == ("onnxruntime", "x=6x8")


def test_an_option_that_fails_here_ends_a_gate_but_not_a_plain_comparison(model, ran):
    stored = with_options(store(model), providers=["Gone"])
    with pytest.raises(
        wlprof.Error, match="no provider 'Gone'.* as the stored side did, with --provider Gone"
    ):
        wlprof.compare(stored, model, fail_above=5)
    assert "--provider Gone" in notes(wlprof.compare(stored, model, processes=1))["baseline_left_out"]


def test_unlike_shapes_are_refused_after_one_process(model, ran, tmp_path):
    stored, fixed = store(model), save_model(tmp_path / "fixed.onnx", (2, 8))
    with pytest.raises(wlprof.Error, match="x=6x8 against x=2x8"):
        wlprof.compare(stored, fixed, fail_above=5)
    assert len(ran) == 1
    assert "different_shapes" in notes(wlprof.compare(stored, fixed, processes=1))


def test_an_option_for_one_side_says_that_its_difference_is_meant(model, ran):
    stored = store(model)
    on_gpu = with_fields(stored, attributes={**stored.processes[0].attributes, "device": "H100"})
    own = {"shapes": {"x": (2, 8)}, "backends": "CpuRef"}
    assert wlprof.compare(on_gpu, model, fail_above=5, processes=2, new_options=own).gate == "passed"


@pytest.mark.parametrize(
    ("latencies_ns", "fields", "processes", "said"),
    [
        ([1000], {}, 1, "one process, so a gate of 5% can never be decided. Save it again with"),
        ([950, 1050], {}, 2, "can never pass a gate of 5%. Save it again with"),
        ([999, 1000, 1001], {"cpu": "another"}, 2, "different CPUs"),
    ],
)
def test_a_gate_that_cannot_be_decided_says_so_at_once_and_adds_no_runs(
    model, ran, caplog, latencies_ns, fields, processes, said
):
    stored, logs = with_fields(store(model, latencies_ns), **fields), []
    comparison = wlprof.compare(
        stored, model, fail_above=5, processes=2, progress=lambda *_: logs.append((len(ran), caplog.text))
    )
    assert (comparison.gate, len(ran)) == ("inconclusive", processes)
    assert said in next(text for before, text in logs if before == bool(fields))
    assert said in " ".join(str(comparison).split())


def test_a_budget_gets_the_runs_that_its_percentile_needs(model, ran):
    options = {"shapes": {"x": (1, 8)}, "processes": 2, "iterations": 3, "skip": 1}
    comparison = wlprof.compare(model, model, budget={"p50_us": 2, "p95_us": 2}, **options)
    assert (comparison.gate, [len(p.unprofiled_ns) for p in ran]) == ("passed", [46] * 4)
    assert "p95 needs 90 runs" in notes(comparison)["more_iterations"]


def test_ctrl_c_in_its_own_runs_exits_130(model, ran, monkeypatch):
    def run_twice(*arguments, run=alternating.run_in_worker, **options):
        if len(ran) == 2:
            raise KeyboardInterrupt
        return run(*arguments, **options)

    monkeypatch.setattr(alternating, "run_in_worker", run_twice)
    result = invoke("compare", model, model, "--shape=x=1x8", "--max-flops=+0%", "--iterations=2")
    assert (result.exit_code, "Only 1 of 10 processes ran" in result.stderr) == (130, True)
    assert "inconclusive: interrupted. Until then:" in result.stdout


@pytest.mark.parametrize(("limit", "gate"), [("+0%", "inconclusive"), ("1", "failed")])
def test_a_gate_can_fail_but_not_pass_after_a_ctrl_c_that_waited(model, ran, monkeypatch, limit, gate):
    def judge_after_signal(*arguments, judge=comparing.difference, **options):
        interrupts.hold()  # as it is after a worker
        signal.raise_signal(signal.SIGINT)
        return judge(*arguments, **options)

    monkeypatch.setattr(comparing, "difference", judge_after_signal)
    flags = "--shape=x=1x8", "--processes=1", "--accuracy=none", "--format=json"
    result = invoke("compare", model, model, f"--max-flops={limit}", *flags)
    assert (result.exit_code, json.loads(result.stdout)["gate"]) == (130, gate)


def test_a_generation_supplies_its_prompt_and_length(ran, tmp_path):
    onnx.save(optimum_decoder(), model := tmp_path / "decoder.onnx")
    stored = store(model, shapes=None, prompt=5, generate=3)
    comparison = wlprof.compare(stored, model, processes=2, budget={"p50_us": 2}, max_flops="+0%")
    generation = comparison.to_dict()["generation"]["new"]
    assert (comparison.gate, generation["prompt_tokens"], generation["output_tokens"]) == ("passed", 40, 24)


def test_a_limit_on_one_phase_is_not_judged_by_whole_requests(tmp_path):
    onnx.save(optimum_decoder(), model := tmp_path / "decoder.onnx")
    old, new = (store(model, shapes=None, prompt=5, generate=3) for _ in range(2))
    assert "median of unprofiled latency" in wlprof.compare(old, new).to_text()
    assert "median of profiled latency" in wlprof.compare(old, new, where={"phase": "decode"}).to_text()


def test_an_older_file_says_which_options_it_cannot_tell(model, ran):
    stored = with_fields(store(model, backends=["CpuRef"]), attributes={"inputs": "x=6x8"})
    assert "did not keep --backend" in notes(wlprof.compare(stored, model, processes=1))["baseline_left_out"]
    given = wlprof.compare(stored, model, processes=1, backends=["CpuRef"])
    assert "--backend" not in notes(given)["baseline_left_out"]


@pytest.mark.slow
def test_pytorch_modules_are_gated_in_this_process():
    torch = pytest.importorskip("torch")
    old = torch.nn.Sequential(torch.nn.Linear(8, 8)).eval()
    new = torch.nn.Sequential(old[0], torch.nn.Linear(8, 8)).eval()
    options = {"inputs": torch.arange(16.0).view(2, 8), "max_flops": "+5%", "min_sqnr": 60, "iterations": 3}
    with pytest.raises(wlprof.Error, match="Use processes=1"):
        wlprof.compare(old, new, **options)
    found = wlprof.compare(old, new, processes=1, **options).to_dict()["limits"]
    assert [one["verdict"] for one in found] == ["failed", "failed"]
    same = wlprof.compare(old, old, processes=1, fail_above=5, **options)
    assert [one["verdict"] for one in same.to_dict()["limits"]] == ["inconclusive", "passed", "passed"]
    assert "worker_failed" not in notes(same) and ".pt2" in notes(same)["one_process"]


@pytest.mark.slow
def test_a_real_worker_gets_the_stored_shapes(model, tmp_path):
    wlprof.save(store(model, [1000]), stored := tmp_path / "old.parquet")
    limits = ["--max-flops=+0%", "--max-kernels=+0", "--max-fallbacks=0", "--max-memory=+0%"]
    result = invoke("compare", stored, model, "--processes=1", "--format=json", *limits)
    assert result.exit_code == 0
    values = {one["name"]: one["value"] for one in json.loads(result.stdout)["limits"]}
    assert values == {
        "flops": 6 * 8 + 2 * 6 * 8 * 4,
        "kernels": 2,
        "fallbacks": 0,
        "memory": 4 * (32 + 48 + 48),
    }


def test_a_gate_needs_the_stored_sides_input_values_again(model, ran):
    values = np.ones((6, 8), np.float32)
    stored = store(model, inputs=values)
    with pytest.raises(wlprof.Error, match="ran with --input, .*--allow-different options"):
        wlprof.compare(stored, model, max_flops="+0%", processes=1)
    assert not ran
    for mended in ({"inputs": values}, {"allow_different": "options"}):
        assert wlprof.compare(stored, model, max_flops="+0%", processes=1, **mended).gate == "passed"


def test_an_interrupted_baseline_supplies_the_iterations_that_it_did(model, ran):
    wlprof.compare(with_options(store(model), iterations=100_000), model, processes=1)
    assert len(ran[0].unprofiled_ns) == 4


def test_a_recording_says_that_it_does_not_tell_its_threads(model, ran):
    stored = with_fields(store(model), attributes={"inputs": "x=6x8"}, unprofiled_ns=(), threads=None)
    assert "--threads" in notes(wlprof.compare(stored, model, processes=1))["baseline_left_out"]
    assert "baseline_left_out" not in notes(wlprof.compare(stored, model, processes=1, threads=1))
