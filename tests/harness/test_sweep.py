"""The race and its outputs, on made-up latencies. tests/cli/test_sweep.py has real workers."""

import csv
import io
import json
import shlex

import numpy as np
import pytest

import wlprof
from tests.support.cli import invoke
from tests.support.sweeps import Machine, make_noisy_ms, typical_ms
from wlprof.analysis.accuracy.outputs import score_outputs
from wlprof.cli.printing import Pace
from wlprof.engines.interface import Unprofiled
from wlprof.harness import measure

MODELS = ["fp32.onnx", "int8.onnx"]
AXES = {"threads": [1, 2], "dims": {"batch": [1, 8]}}
FLAGS = ["--threads", "1,2", "--dim", "batch=1,8"]


def name_winner(found):
    row = found.to_dict()["rows"][found.winner]
    return row["model"], row["threads"], row["dims"]["batch"]


def column(found, key):
    return [row[key] for row in found.to_dict()["rows"]]


def codes(found):
    return [note.code for note in found.notes]


@pytest.mark.parametrize(
    ("limits", "winner"),
    [
        ({}, ("int8.onnx", 2, 8)),
        ({"budget": {"p95_ms": 14}}, ("int8.onnx", 2, 1)),
        ({"min_sqnr": 41}, ("fp32.onnx", 2, 8)),
        ({"min_sqnr": 40, "budget": {"p50_ms": 15}}, ("int8.onnx", 2, 8)),
        ({"min_sqnr": 41, "budget": {"p99_ms": 29}}, ("fp32.onnx", 2, 1)),
    ],
)
def test_the_winner_has_the_most_items_a_second_within_the_limits(monkeypatch, limits, winner):
    Machine(monkeypatch, typical_ms)
    found = wlprof.sweep(MODELS, **AXES, **limits)
    assert name_winner(found) == winner
    assert (found.to_dict()["ties"], codes(found)) == ([], [])


def test_a_rows_figures(monkeypatch):
    machine = Machine(monkeypatch, typical_ms)
    found = wlprof.sweep(MODELS, **AXES, budget={"p95_ms": 20})
    assert found.to_dict()["rows"][7] == {
        "model": "int8.onnx",
        "path": "int8.onnx",
        "engine": "onnxruntime",
        "provider": None,
        "threads": 2,
        "dims": {"batch": 8},
        "items": 8,
        "items_source": "batch",
        "is_reference": False,
        "accuracy": None,
        "accuracy_reason": None,
        "starved": False,
        "items_per_s": 8 / 0.015,
        "latency": dict.fromkeys(["mean_ns", "p50_ns", "p95_ns", "p99_ns"], 15e6),
        "cpu_ns": 30e6,
        "peak_rss_bytes": 10**8,
        "sqnr_db": 40,
        "meets": True,
        "budget": "passed",
        "unbeaten": True,
        "processes": 3,
        "runs": 90,
        "error": None,
    }
    assert column(found, "processes") == [1, 1, 1, 2, 1, 2, 2, 3]  # a second for those at half its rate
    assert column(found, "sqnr_db") == [200] * 4 + [40] * 4
    assert column(found, "meets") == [True, False, True, False, True, False, True, True]
    assert column(found, "unbeaten") == [False, False, True, True] * 2
    assert [(job.name, job.dims) for job in machine.scored] == [("int8.onnx", {"batch": 8})]


def test_equals_are_ties_and_alternate(monkeypatch):
    machine = Machine(monkeypatch, lambda job, n: {"a": 10.1, "b": 10, "c": 11}[job.name[0]] * (1 + n / 10))
    found = wlprof.sweep(["a.onnx", "b.onnx", "c.onnx"])
    assert (found.winner, found.to_dict()["ties"]) == (1, [0])
    assert "".join(job.name[0] for job in machine.timed) == "abc" + "cba" + "abc"
    assert "Tied      a.onnx" in str(found)


def test_what_noise_leaves_open_is_a_tie(monkeypatch):
    Machine(
        monkeypatch, lambda job, n: [10, 12, 9, 13, 10][n] if job.name == "a.onnx" else [12, 9, 13, 9, 11][n]
    )
    found = wlprof.sweep(["a.onnx", "b.onnx"])
    assert (found.winner, found.to_dict()["ties"], column(found, "processes")) == (0, [1], [5, 5])


def test_a_slow_spell_in_its_first_process_does_not_drop_the_best(monkeypatch):
    def latency_ms(job, n):
        return 12 if job.name == "a.onnx" else [10, 30, 30, 30] if n == 0 else 10

    Machine(monkeypatch, latency_ms)
    assert wlprof.sweep(["a.onnx", "b.onnx"]).winner == 1


@pytest.mark.parametrize("slow_ms", [[19], [19, 13]])
def test_whole_slow_processes_do_not_drop_the_best(monkeypatch, slow_ms):
    Machine(monkeypatch, lambda job, n: 12 if job.name == "a.onnx" else [*slow_ms, 10, 10, 10, 10][n])
    assert wlprof.sweep(["a.onnx", "b.onnx"]).winner == 1


@pytest.mark.parametrize(("first_ms", "starved", "winner"), [(30, True, 1), (30, False, 0), (40, True, 0)])
def test_a_starved_process_may_have_been_slowed_by_more(monkeypatch, first_ms, starved, winner):
    machine = Machine(
        monkeypatch,
        lambda job, n: 12 if job.name == "a.onnx" else 10 if n else first_ms,
        starved=lambda job: starved and len(machine.timed) == 2,
    )
    monkeypatch.setattr("wlprof.analysis.accounting.usage._STARVED", 0.15)  # which `never_starved` has raised
    assert wlprof.sweep(["a.onnx", "b.onnx"]).winner == winner


def test_an_unsteady_leader_gets_every_process_and_no_sure_win(monkeypatch):
    Machine(monkeypatch, lambda job, n: 14 if job.name == "a.onnx" else [10, 10, 18, 18, 10][n])
    found = wlprof.sweep(["a.onnx", "b.onnx"])
    assert (found.winner, found.to_dict()["ties"], column(found, "processes")) == (1, [0], [3, 5])


@pytest.mark.parametrize(("later_ms", "notes"), [(12, ["rival_unsure"]), (22, [])])
def test_a_rival_that_was_late_in_only_one_process_is_named(monkeypatch, later_ms, notes):
    Machine(monkeypatch, lambda job, n: 15 if job.name == "a.onnx" else later_ms if n else 22)
    found = wlprof.sweep(["a.onnx", "b.onnx"], budget={"p95_ms": 20})
    assert (found.winner, codes(found)) == (0, notes)
    assert all("(b.onnx) may be faster" in note.message for note in found.notes)


def test_the_dropped_come_back_when_the_leader_misses_the_budget(monkeypatch):
    Machine(monkeypatch, lambda job, n: 15 if job.name == "a.onnx" else [5, 5, 50] if n else 5)
    found = wlprof.sweep(["a.onnx", "b.onnx"], budget={"p95_ms": 20})
    assert found.winner == 0
    assert (column(found, "meets"), column(found, "processes")) == ([True, False], [3, 2])


@pytest.mark.parametrize("late_ms", [[5, 5, 5, 30], [5, 30, 30]])
def test_one_with_too_many_late_runs_to_recover_is_not_run_a_third_time(monkeypatch, late_ms):
    """Its processes differ too much for it to be surely late."""
    Machine(monkeypatch, lambda job, n: 19 if job.name == "a.onnx" else [5, 30, 30] if n else late_ms)
    found = wlprof.sweep(["a.onnx", "b.onnx"], dims={"batch": 1}, budget={"p95_ms": 20})
    assert (found.winner, column(found, "processes")[1]) == (0, 2)


def test_a_winner_at_the_edge_of_the_budget_says_so(monkeypatch):
    Machine(monkeypatch, lambda job, n: [10] * 29 + [30])
    found = wlprof.sweep("a.onnx", budget={"p95_ms": 20})
    assert (found.winner, column(found, "processes"), codes(found)) == (0, [5], ["winner_unsure"])


def test_one_process_gets_all_the_runs_that_the_budget_needs(monkeypatch):
    Machine(monkeypatch, typical_ms)
    found = wlprof.sweep("a.onnx", budget={"p99_ms": 20}, processes=1)
    assert (column(found, "runs"), column(found, "budget")) == ([459], ["passed"])


@pytest.mark.parametrize(("slow_share", "least_near", "least_named"), [(0, 59, 60), (0.15, 57, 58)])
def test_noisy_sweeps_pick_within_5_percent_in_under_half_the_processes(
    monkeypatch, slow_share, least_near, least_named
):
    """60 sweeps of 16 configurations over a range of 6 times. Where the winner is not that near, a tie should be."""
    near, named, processes = 0, 0, []
    for seed in range(60):
        random = np.random.default_rng(seed)
        true_ms = [10 * 6 ** random.random() for _ in range(16)]
        models = {f"{n}.onnx": ms for n, ms in enumerate(true_ms)}
        machine = Machine(monkeypatch, make_noisy_ms(models, random, slow_share=slow_share))
        found = wlprof.sweep(list(models))
        are_near = [
            true_ms[place] <= 1.05 * min(true_ms) for place in (found.winner, *found.to_dict()["ties"])
        ]
        near, named = near + are_near[0], named + any(are_near)
        processes.append(len(machine.timed))
    assert near >= least_near
    assert named >= least_named
    assert np.mean(processes) < 0.45 * 16 * 5


def test_a_failure_is_a_row_even_after_a_good_process(monkeypatch):
    def latency_ms(job, n):
        if job.name == "int8.onnx" and n == 1:
            raise wlprof.Error("int8.onnx: the worker process crashed.")
        return typical_ms(job)

    Machine(monkeypatch, latency_ms)
    found = wlprof.sweep(MODELS, engines=["onnxruntime", "litert"])
    assert (found.winner, column(found, "meets")) == (0, [True, False, False, False])
    assert column(found, "error")[2] == "the worker process crashed."
    assert "litert engine cannot run .onnx" in column(found, "error")[1]
    assert column(found, "latency")[2] is column(found, "items_per_s")[2] is None
    assert "the worker process crashed." in str(found)


def test_without_the_first_model_nothing_meets_an_accuracy_limit(monkeypatch):
    Machine(monkeypatch, typical_ms)
    found = wlprof.sweep(["fp32.pt", "int8.onnx"], min_sqnr=0)
    assert (found.winner, column(found, "sqnr_db")) == (None, [None, None])
    assert codes(found) == ["configurations_failed", "no_winner", "no_sqnr"]


@pytest.mark.parametrize("finished", [0, 3, 9])
def test_ctrl_c_keeps_what_is_done(monkeypatch, finished):
    def latency_ms(job, n):
        if len(machine.timed) == finished:
            raise KeyboardInterrupt
        return typical_ms(job)

    machine = Machine(monkeypatch, latency_ms)
    result = invoke("sweep", *MODELS, *FLAGS, "--format", "json")
    assert result.exit_code == 130
    if finished:
        rows = json.loads(result.stdout)["rows"]
        assert sum(row["processes"] for row in rows) == finished
        assert [row["error"] is None for row in rows] == [place < finished for place in range(8)]
        assert f"after timing {finished} processes, so the winner is only the best" in " ".join(
            result.stderr.split()
        )
        machine.timed.clear()
        text = str(wlprof.sweep(MODELS, **AXES))
        assert (text.count("not run"), "failed" in text) == (max(8 - finished, 0), False)


def test_it_names_the_layers_that_stop_scaling(monkeypatch):
    def layers_ms(job):
        threads, batch, tokens = job.threads, job.dims["batch"], job.dims["tokens"] / 16
        return {
            "wide": 40 * tokens * batch**0.5 / threads,
            "half": 20 * tokens * batch**0.5 / min(threads, 2),
            "serial": 3 * tokens * batch,
            "square": 10 * tokens**2 * batch**0.5 / threads,
            "tiny": 0.001 * batch,
        }

    machine = Machine(monkeypatch, lambda job, n: sum(layers_ms(job).values()), layers_ms=layers_ms)
    found = wlprof.sweep("a.onnx", threads=[4, 1, 2], dims={"batch": [1, 4], "tokens": [16, 64]})
    scaling = found.to_dict()["scaling"]
    assert {one["axis"]: [(it["layer"], it["stops_at"]) for it in one["layers"]] for one in scaling} == {
        "threads": [("half", 2), ("serial", 1)],
        "batch": [("serial", 1)],
        "tokens": [("square", 16)],
    }
    assert (scaling[0]["values"], scaling[0]["layers"][0]["times_ns"]) == ([1, 2, 4], [40e6, 20e6, 20e6])
    assert (len(machine.profiled), codes(found)) == (5, ["unlike_items"])
    assert (
        wlprof.sweep("a.onnx", dims={"batch": [1, 4], "tokens": 16}, scaling=False).to_dict()["scaling"] == []
    )


def test_options_and_providers_go_to_the_engines_that_take_them(monkeypatch):
    machine = Machine(monkeypatch, lambda job, n: 1 if len(job.providers or ()) == 2 else 2)
    providers = ["cpu", [("tensorrt", {"trt_fp16_enable": 1}), ("cuda", {"device_id": 1})]]
    found = wlprof.sweep(
        "my models/a.onnx",
        engines="onnxruntime,openvino",
        providers=providers,
        threads=1,
        optimization="basic",
        device="CPU",
        shapes={"x": (1, 4)},
        inputs={"n": 60, "y": np.ones(3)},
    )
    assert [(job.optimization, job.device) for job in machine.timed[1:3]] == [("basic", None), (None, "CPU")]
    assert column(found, "provider") == ["cpu", "tensorrt(trt_fp16_enable=1)+cuda(device_id=1)", None]
    assert shlex.split(found.command)[2] == "my models/a.onnx"
    assert found.command.endswith(
        "--engine onnxruntime --provider tensorrt,cuda --optimization basic --shape x=1x4 --threads 1 "
        "--provider-option trt_fp16_enable=1 --provider-option cuda:device_id=1 --input n=60 --input y=y.npy"
    )
    written = json.loads(found.to_text(format="json"))["settings"]
    assert written == found.settings | {"inputs": {"n": 60, "y": "y.npy"}}
    assert found.settings["inputs"]["y"].tolist() == [1, 1, 1]
    assert found.notes[-1].message.endswith("save input y as y.npy, with numpy.save.")


@pytest.mark.parametrize(
    ("key", "takers"),
    [
        ("a", [False, True, True, True]),
        ("cuda:a", [False, True, True, False]),
        ("TensorrtExecutionProvider:a", [False, False, True, False]),
        ("openvino:A", [False, False, False, True]),
    ],
)
def test_a_provider_option_goes_to_the_rows_that_it_is_for(monkeypatch, key, takers):
    machine = Machine(monkeypatch, typical_ms)
    flags = "--engine onnxruntime,openvino --provider cpu,cuda,tensorrt+cuda --processes 1 --provider-option"
    assert invoke("sweep", "a.onnx", *flags.split(), f"{key}=1").exit_code == 0
    assert [job.provider_options for job in machine.timed] == [{key: "1"} if t else None for t in takers]


@pytest.mark.parametrize(("run_ns", "runs"), [(10**6, 100), (10**7, 20), (0, 5000)])
def test_a_quick_model_runs_until_enough_is_timed(monkeypatch, run_ns, runs):
    monkeypatch.setattr(measure, "time_ns", lambda run: run_ns)
    timings = measure.measure_unprofiled(Unprofiled(lambda: None), 1, 20, lambda: None, least_ns=10**8)
    assert timings.unprofiled_ns == (run_ns,) * runs


def test_a_module_is_told_how_to_be_saved(monkeypatch):
    Machine(monkeypatch, typical_ms)
    module = type("Module", (), {"__module__": "torch.nn"})()
    with pytest.raises(wlprof.Error, match=r"Save it with torch\.export\.save"):
        wlprof.sweep(module, threads=[1, 2])


@pytest.mark.parametrize(
    ("slowdown", "profiles", "stopped"),
    [
        (lambda job, n: 2 if job.threads == 2 and n < 2 else 1, 4, [["serial"]]),
        (lambda job, n: 2, 2, [["serial"]]),
        (lambda job, n: 0.8 if job.threads == 1 else 1, 2, [["serial"]]),
        (lambda job, n: job.threads, 5, []),
    ],
    ids=["for a while", "all alike", "quicker than it was timed", "for good"],
)
def test_a_slow_spell_in_a_profile_is_not_blamed_on_its_layers(monkeypatch, slowdown, profiles, stopped):
    machine = Machine(
        monkeypatch,
        typical_ms,
        layers_ms=lambda job: {"parallel": 8 / job.threads, "serial": 2},
        slowdown=slowdown,
    )
    found = wlprof.sweep("a.onnx", threads=[1, 2]).to_dict()
    assert [[layer["layer"] for layer in one["layers"]] for one in found["scaling"]] == stopped
    assert len(machine.profiled) == profiles
    unknown = [note["message"] for note in found["notes"] if note["code"] == "scaling_unknown"]
    assert ["at 2 threads" in message for message in unknown] == [True] * (not stopped)


def test_a_slight_slowdown_does_not_stop_a_layer_scaling(monkeypatch):
    Machine(
        monkeypatch,
        typical_ms,
        layers_ms=lambda job: {"saves a tenth": 1.8 ** (job.dims["batch"] - 1), "flat": job.dims["batch"]},
        slowdown=lambda job, n: 1.15 ** (job.dims["batch"] - 1),
        overhead=4,
    )
    found = wlprof.sweep("a.onnx", dims={"batch": [1, 2]}, threads=1)
    (scaling,) = found.to_dict()["scaling"]
    assert [layer["layer"] for layer in scaling["layers"]] == ["flat"]
    assert scaling["latencies_ns"] == [row["latency"]["p50_ns"] for row in found.to_dict()["rows"]]
    assert scaling["overheads"] == [4, 4]
    words = " ".join(str(found).split())
    assert "Whole 10.0 ms at 1, 15.7 ms at 2, unprofiled" in words
    assert "makes a run 4.0 times as long" in words


def test_scaling_that_was_starved_is_doubted(monkeypatch):
    Machine(monkeypatch, typical_ms, starved=lambda job: job.threads > 2)
    monkeypatch.setattr("wlprof.analysis.accounting.usage._STARVED", 0.15)  # which `never_starved` has raised
    found = wlprof.sweep("a.onnx", threads=[1, 2, 4])
    assert found.to_dict()["scaling"][0]["starved"] == [4]
    assert "at 4 it was starved of CPU" in str(found)
    assert column(found, "starved") == [False, False, True]
    assert "1 of 3 configurations (4 threads) were starved" in found.notes[0].message
    assert "starved" not in str(wlprof.sweep("a.onnx", threads=[1, 2]))


def test_the_time_left_outlasts_slow_steps_and_a_revised_total():
    pace = Pace()
    calls = [(0, 10, 5.0), (1, 10, 65.0), (2, 4, 105.0)]
    assert [pace.describe_time_left(*call) for call in calls] == [
        "",
        "about 0:09:00 left",
        "about 0:01:40 left",
    ]


def test_an_engine_that_cannot_generate_is_not_timed_on_less_work(monkeypatch):
    Machine(monkeypatch, typical_ms)
    found = wlprof.sweep("a.onnx", engines=["onnxruntime", "openvino"], generate=8)
    assert "--generate is for the onnxruntime engine" in column(found, "error")[1]
    assert "whole requests, of 8 new tokens" in str(found)


def test_models_of_one_name_are_told_apart(monkeypatch):
    Machine(monkeypatch, typical_ms)
    found = wlprof.sweep(["x/a/m.onnx", "x/b/m.onnx", "x/n.onnx", "x/n.onnx"], threads=[1, 1])
    assert column(found, "model") == ["a/m.onnx", "b/m.onnx", "n.onnx", "n.onnx #2"]
    assert "model='x/a/m.onnx'" in str(found)


def test_progress_counts_processes_and_ends_at_its_total(monkeypatch):
    machine, calls = Machine(monkeypatch, typical_ms), []
    wlprof.sweep(MODELS, **AXES, progress=lambda *call: calls.append(call))
    processes = len(machine.timed) + len(machine.scored) + 1 + len(machine.profiled)
    assert (calls[0][0], calls[-1]) == (0, (processes, processes))
    assert all(done <= total for done, total in calls)


def test_the_table_fits_80_columns_and_ends_with_the_command(monkeypatch):
    Machine(monkeypatch, typical_ms)
    flags = [*FLAGS, "--engine", "onnxruntime,openvino", "--budget", "p95=20ms", "--dim", f"{'n' * 60}=1"]
    text = invoke("sweep", *MODELS, *flags, "--input", "n=5").stdout
    *lines, command = text.splitlines()
    assert max(map(len, lines)) <= 80
    assert command.strip().startswith("wlprof run int8.onnx --engine onnxruntime --dim batch=8 --dim nnn")
    assert command.endswith("--threads 2 --input n=5")
    row = lines[lines.index("int8.onnx, onnxruntime") + 4]
    assert " ".join(row.split()) == "* 2 8 15.0 ms 15.0 ms 533 30.0 ms 100 MB 40.0 dB winner"


def test_every_format_has_the_rows(monkeypatch, tmp_path):
    Machine(monkeypatch, typical_ms)
    files = [f"-o{tmp_path / 'sweep'}.{suffix}" for suffix in ("json", "md", "html")]
    result = invoke("sweep", "=fp32.onnx", "int8.onnx", *FLAGS, "--format", "csv", *files)
    rows = list(csv.DictReader(io.StringIO(result.stdout)))
    assert (result.exit_code, len(rows), rows[0]["model"]) == (0, 8, "'=fp32.onnx")
    assert [rows[7][key] for key in ("dim_batch", "p50_ns", "winner")] == ["8", "15000000.0", "True"]
    assert json.loads((tmp_path / "sweep.json").read_text())["winner"] == 7
    assert "| \\* int8.onnx | 2 | 8 | 15.0 ms |" in (tmp_path / "sweep.md").read_text()
    assert "Latency against throughput" in (tmp_path / "sweep.html").read_text("utf-8")
    found = wlprof.sweep(MODELS, **AXES)
    assert found.to_arrow().column_names == list(rows[0])
    assert (
        found.to_arrow().schema
        == wlprof.sweep(MODELS, **AXES, providers="cpu", budget={"p50_ms": 9}).to_arrow().schema
    )
    assert "winner</td>" in found._repr_html_()
    with pytest.raises(wlprof.Error, match="a sweep has no traces"):
        wlprof.export(found, tmp_path / "sweep.pftrace")


@pytest.mark.parametrize("engines", [["openvino", "onnxruntime"], ["onnxruntime", "openvino"]])
def test_the_reference_is_exact_whatever_the_order(monkeypatch, engines):
    machine = Machine(monkeypatch, lambda job, n: 1 if job.engine == "openvino" else 2)
    found = wlprof.sweep("a.onnx", engines=engines, min_sqnr=50)
    assert [job.engine for job in (*machine.references, *machine.scored)] == ["onnxruntime", "openvino"]
    assert found.winner == column(found, "is_reference").index(True) == engines.index("onnxruntime")
    assert "against a.onnx on onnxruntime" in str(found)


@pytest.mark.parametrize(
    "options",
    [
        {"engines": "openvino"},
        {"providers": [("tensorrt", {"trt_fp16_enable": 1})]},
        {"session_options": {"mlas.enable_gemm_fastmath_arm64_bfloat16": 1}},
    ],
)
def test_a_row_that_may_be_lossy_is_never_its_own_reference(monkeypatch, options):
    machine = Machine(monkeypatch, typical_ms)
    found = wlprof.sweep("a.onnx", min_sqnr=50, **options)
    assert (found.winner, column(found, "sqnr_db")) == (None, [40])
    (job,) = machine.references
    assert (job.providers, job.session_options) == (None, None)
    assert job.engine != "openvino" or job.provider_options["INFERENCE_PRECISION_HINT"] == "f32"


def test_a_limit_with_nothing_to_compare_is_refused(monkeypatch):
    machine = Machine(monkeypatch, typical_ms)
    result = invoke("sweep", "int8.onnx", *FLAGS, "--min-sqnr", "60")
    assert (result.exit_code, machine.timed) == (2, [])
    assert "nothing to compare" in result.stderr


def test_a_model_that_lacks_an_output_wins_only_if_that_is_meant(monkeypatch):
    y = np.arange(4.0)
    Machine(monkeypatch, typical_ms, sqnr_db=lambda job: score_outputs([({"y": y, "boxes": -y}, {"y": y})]))
    found = wlprof.sweep(MODELS, min_sqnr=20)
    assert (column(found, "accuracy"), column(found, "unbeaten")) == (
        ["passed", "inconclusive"],
        [True, True],
    )
    assert (found.winner, "boxes" in column(found, "accuracy_reason")[1]) == (0, True)
    assert "old model" not in found.to_text(format="json")
    assert wlprof.sweep(MODELS, min_sqnr=20, allow_different="outputs").winner == 1


def test_ctrl_c_before_its_score_is_a_rows_reason(monkeypatch):
    def sqnr_db(job):
        raise KeyboardInterrupt

    Machine(monkeypatch, typical_ms, sqnr_db=sqnr_db)
    text = str(wlprof.sweep(MODELS, min_sqnr=20))
    assert "unsure\n    the sweep was interrupted before its outputs were compared." in text
    assert text.count("2 processes") == 2


def test_static_exports_count_their_batch_and_are_told_why_they_have_no_sqnr(monkeypatch):
    def sqnr_db(job):
        raise wlprof.Error("its input has another shape.")

    Machine(
        monkeypatch,
        lambda job, n: 1 + int(job.name[0]),
        sqnr_db=sqnr_db,
        fixed_shape=lambda job: [int(job.name[0]), 8],
    )
    found = wlprof.sweep(["1.onnx", "4.onnx"])
    assert (found.winner, column(found, "items"), column(found, "items_source")) == (1, [1, 4], ["x.0"] * 2)
    assert (
        "different fixed sizes"
        in column(wlprof.sweep(["1.onnx", "4.onnx"], min_sqnr=1), "accuracy_reason")[1]
    )
    assert column(wlprof.sweep(["1.onnx", "4.onnx"], items=2), "items") == [2, 2]
    assert "1 for each inference" in str(wlprof.sweep(["3a.onnx", "3b.onnx"]))


def test_if_all_fail_it_is_an_error_with_each_reason(monkeypatch):
    def latency_ms(job, n):
        raise wlprof.Error(f"{job.dims['batch']} does not fit.")

    Machine(monkeypatch, latency_ms)
    result = invoke("sweep", "a.onnx", "--dim", "batch=1,8")
    assert result.exit_code == 2
    assert "failed. batch=1: 1 does not fit. batch=8: 8 does not fit." in result.stderr


def test_a_gain_within_a_tie_earns_no_star(monkeypatch):
    Machine(monkeypatch, lambda job, n: {1: 10, 4: 39.88}[job.dims["batch"]])
    assert column(wlprof.sweep("a.onnx", dims={"batch": [1, 4]}), "unbeaten") == [True, False]


def test_openvinos_properties_are_swept_as_pairs_and_named_in_full(monkeypatch):
    machine = Machine(monkeypatch, typical_ms)
    hints = [{"INFERENCE_PRECISION_HINT": hint} for hint in ("bf16", "f32")]
    found = wlprof.sweep(
        "a.onnx",
        engines="onnxruntime,openvino",
        providers=[("openvino", hint) for hint in hints],
        budget={"p50_ms": 50},
    )
    assert [(job.providers, job.provider_options) for job in machine.timed[:3]] == [
        (None, h) for h in [None, *hints]
    ]
    assert "openvino(INFERENCE_PRECISION_HINT=bf16)" in str(found)
    assert str(found).partition("Winner")[2].count("p50") == 1


def test_the_command_lines_inputs_are_in_the_settings(monkeypatch, tmp_path):
    Machine(monkeypatch, typical_ms)
    np.save(path := tmp_path / "x.npy", np.ones(3))
    result = invoke("sweep", "a.onnx", "--input", f"x={path}", "--input", "n=1,2", "--format", "json")
    found = json.loads(result.stdout)
    assert (found["settings"]["inputs"], found["notes"]) == ({"x": str(path), "n": [1, 2]}, [])
    assert shlex.split(found["command"])[-4:] == ["--input", f"x={path}", "--input", "n=[1,2]"]


def test_if_nothing_meets_the_limits_it_exits_1(monkeypatch):
    Machine(monkeypatch, typical_ms)
    result = invoke("sweep", *MODELS, *FLAGS, "--budget", "p95=2ms", "--format", "json")
    found = json.loads(result.stdout)
    assert (result.exit_code, found["winner"], found["command"]) == (1, None, None)
    assert "has a p95 of 3.00 ms, against a budget of 2.00 ms" in result.stderr
    assert [row["processes"] for row in found["rows"]] == [1] * 6 + [2, 1]  # at 3 ms, it may have been slowed


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--threads 1,x", "--threads takes whole numbers"),
        ("--threads 0,1", "threads must be a whole number of at least 1"),
        ("--dim 1,8", "as in batch=1,8"),
        ("--dim batch=", "--dim batch takes whole numbers"),
        ("--dim b=1 --dim b=2", "given twice"),
        ("--engine onnxruntime,tvm", "there is no engine 'tvm'"),
        ("--engine openvino --provider cpu", "--provider is for the onnxruntime engine, which is not swept"),
        ("--provider-option device_id=1", "no configuration takes the provider option device_id"),
        ("--provider cuda --provider-option qnn:a=1", "no configuration takes the provider option qnn:a"),
        ("--budget 50", "as in p95=50ms"),
        ("--min-sqnr nan", "min_sqnr must be a number"),
        ("--items 0", "items must be"),
        ("--allow-different shapes", "can only be outputs"),
        ("--processes 0", "processes must be"),
        ("--iterations 0", "iterations must be"),
        ("-o sweep.parquet", "-o writes .html"),
        ("-o missing/sweep.html", "missing"),
        (" ".join(f"--dim d{n}=1,2" for n in range(40)), "at most 1,000 configurations"),
    ],
)
def test_bad_input_is_refused_before_any_run(monkeypatch, flags, words):
    machine = Machine(monkeypatch, typical_ms)
    result = invoke("sweep", *MODELS, *flags.split())
    assert (result.exit_code, machine.timed) == (2, [])
    assert words in result.stderr


@pytest.mark.parametrize(
    ("models", "options", "words"),
    [
        ([], {}, "models is empty"),
        (3, {}, "cannot run a int"),
        (MODELS, {"threads": []}, "threads is empty"),
        (MODELS, {"dims": [1, 8]}, "dims must give each dimension its sizes"),
        (MODELS, {"dims": {"batch": [1.5]}}, "dims must give"),
        (MODELS, {"engine": "openvino"}, "Give engines"),
        (MODELS, {"batch": 8}, "'batch' is not an option of sweep"),
    ],
)
def test_bad_arguments_are_errors(models, options, words):
    with pytest.raises(wlprof.Error, match=words):
        wlprof.sweep(models, **options)
