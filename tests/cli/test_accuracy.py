"""Accuracy in a comparison: its tables, its data and its gate."""

import csv
import io
import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import onnx
import pytest

import wlprof
from tests.support import sentiment
from tests.support.accuracy import blocks, errands_here, find_sqnr, write_samples  # noqa: F401
from tests.support.cli import invoke, saved
from tests.support.graphs import parse
from tests.support.sweeps import Machine
from wlprof.harness import accuracy, alternating, sweep_scores
from wlprof.harness.driver import run_job
from wlprof.outputs.report.layout import Layout

BRIEF = {"processes": 1, "warmup": 0, "iterations": 1, "threads": 1}
FLAGS = [f"--{name}={value}" for name, value in BRIEF.items()]
NOISE = {0: 0.001, 1: 0.001, 2: 0.1, 3: 0.001}


@pytest.fixture
def here(monkeypatch, errands_here):  # noqa: F811
    """No worker is started. It lists the jobs that were timed."""
    timed = []

    def run_here(job, progress, *_, **__):
        timed.append(job)
        return run_job(job, progress)

    monkeypatch.setattr(alternating, "run_in_worker", run_here)
    return timed


@pytest.fixture
def planted(here, tmp_path):
    return wlprof.compare(blocks(), blocks(noise=NOISE), inputs=write_samples(tmp_path), **BRIEF)


def scaling(factor, outputs="float[8] y", more=""):
    return parse(f"(float[8] x) => ({outputs}) {{ y = Mul(x, k) {more} }}", k=np.float32(factor))


def notes(comparison):
    return {note.code: note.message for note in comparison.notes}


def test_json_has_the_outputs_and_each_layers_error_beside_its_time(planted):
    result = json.loads(planted.to_text(format="json"))
    found, rows = result["accuracy"], {row["layer"]: row for row in result["rows"]}
    (output,) = found["outputs"]
    assert output.keys() >= {"name", "sqnr_db", "cosine", "max_abs", "top1"}
    assert (output["name"], found["sqnr_db"]) == ("y", output["sqnr_db"])
    assert (found["samples"], found["generated"], "generated_accuracy" in notes(planted)) == (3, False, False)
    first, row = found["layers"][0], rows[found["layers"][0]["row"]]
    assert first["layer"] == row["layer"].partition(" ")[0] == "block.2/dense"
    assert first["change_ns"] == pytest.approx(row["new_ns"] - row["old_ns"])
    assert row["own_sqnr_db"] == first["own_sqnr_db"] == pytest.approx(20, abs=2)
    assert rows["(in no layer)"]["own_sqnr_db"] is None


def test_csv_and_arrow_have_the_rows_of_json(planted):
    rows, table = planted.to_dict()["rows"], planted.to_arrow()
    assert table.to_pylist() == rows
    assert json.loads(table.schema.metadata[b"accuracy"]) == planted.to_dict()["accuracy"]
    lines = list(csv.DictReader(io.StringIO(planted.to_text(format="csv"))))
    assert [(line["layer"], line["own_sqnr_db"], line["interval_low"]) for line in lines] == [
        (row["layer"], str(row["own_sqnr_db"] or ""), "") for row in rows
    ]


def test_a_folded_row_shows_its_worst_member_and_names_it(planted):
    rows = replace(planted, _layout=Layout(fold=True)).to_dict()["rows"]
    (row,) = (row for row in rows if row["layer"].startswith("block.*/dense"))
    assert row["own_sqnr_db"] == planted.to_dict()["accuracy"]["layers"][0]["own_sqnr_db"]
    (odd,) = (one for one in row["outliers"] if one["aspect"] == "error")
    assert odd["text"].startswith(f"block.2 had an SQNR of {row['own_sqnr_db']:.1f} dB, the usual one ")


def test_every_view_for_people_names_the_layer_with_its_error(planted, tmp_path):
    found = planted.to_dict()["accuracy"]
    own, whole = (f"{db:.1f} dB" for db in (found["layers"][0]["own_sqnr_db"], found["sqnr_db"]))
    wlprof.export(planted, page := tmp_path / "page.html")
    views = str(planted), planted.to_text(format="markdown"), planted._repr_html_(), page.read_text("utf-8")
    for view in views:
        assert f"SQNR {whole}, cosine" in view
        layers = view.partition("Layers that add most error")[2]
        assert layers.index("block.2/dense") < layers.index(own) < layers.index("block.0/dense")
        assert f"block.2 had an SQNR of {own}" in " ".join(view.split())
    assert max(map(len, str(planted).splitlines())) <= 80


def test_a_branchs_error_is_its_ifs_but_its_time_is_not(here):
    def model(factor):
        branches = "then_branch = a () => (float[8] p) { p = Mul(x, k) }, "
        branches += "else_branch = b () => (float[8] q) { q = Mul(k, x) }"
        text = f"(float[8] x, bool c) => (float[8] y) {{ choice = If<{branches}>(c) y = Neg(choice) }}"
        return parse(text, k=np.float32(factor))

    layers = str(wlprof.compare(model(1), model(1.1), **BRIEF)).partition("add most error")[2]
    assert "20.0 dB 20.0 dB the error is also of the layers inside it" in " ".join(layers.split())


def test_users_names_stay_text(here, tmp_path):
    models = scaling(1), scaling(1.1)
    for model in models:
        (node,) = model.graph.node
        node.name, node.output[0], model.graph.output[0].name = "=<b>n|", *["<i>y|"] * 2
        model.graph.node.insert(0, onnx.helper.make_node("Neg", ["x"], ["minus"], "minus"))
        model.graph.node[1].input[0] = "minus"
    comparison = wlprof.compare(*models, **BRIEF)
    wlprof.export(comparison, page := tmp_path / "page.html")
    assert comparison.to_dict()["accuracy"]["layers"][0]["layer"] == "=<b>n|"
    for view in (page.read_text("utf-8"), comparison.to_text(format="markdown"), comparison._repr_html_()):
        assert "<b>n|" not in view
        assert "<i>y|" not in view
    assert "\n=" not in comparison.to_text(format="csv")


def test_equal_outputs_take_one_line_and_generated_inputs_a_note(here):
    comparison = wlprof.compare(scaling(1), scaling(1), **BRIEF)
    assert "the outputs are equal on generated inputs" in str(comparison)
    assert "SQNR" not in str(comparison)
    assert "Give a folder of samples with --input" in notes(comparison)["generated_accuracy"]


@pytest.mark.parametrize(
    ("factor", "least", "code", "said"),
    [
        (1.1, 19.5, 0, "passed: SQNR of 'y' 20.0 dB, at least 19.5 dB, on generated inputs"),
        (1.1, 20.01, 1, "FAILED: SQNR of 'y' 20.0000 dB, under 20.01 dB"),
        (-1, 0, 1, "FAILED: SQNR of 'y' -6.0 dB, under 0 dB"),
        (np.nan, -200, 1, "FAILED: output 'y' has no SQNR: 8 of 8 values are NaN"),
    ],
)
def test_the_gates_exit_codes(here, tmp_path, factor, least, code, said):
    onnx.save(scaling(1), old := tmp_path / "old.onnx")
    result = invoke("compare", old, saved(scaling(factor), tmp_path), *FLAGS, f"--min-sqnr={least}")
    assert result.exit_code == code
    assert said in " ".join(result.stdout.split())


def test_a_failed_limit_adds_no_runs_for_the_latency(here):
    comparison = wlprof.compare(scaling(1), scaling(2), min_sqnr=20, fail_above=5, **BRIEF)
    limits = {one["name"]: (one["verdict"], one["limit"]) for one in comparison.to_dict()["limits"]}
    assert (limits, len(here)) == ({"latency": ("inconclusive", 1.05), "sqnr": ("failed", 20)}, 2)


def test_what_cannot_be_measured_is_a_note_and_never_passes(here):
    sides = {"old_options": {"inputs": [1] * 8}, "new_options": {"inputs": [2] * 8}}
    plain = wlprof.compare(scaling(1), scaling(1), **sides, **BRIEF)
    assert (plain.gate, plain.to_dict()["accuracy"]) == (None, None)
    assert "is given other values" in notes(plain)["no_accuracy"]
    assert wlprof.compare(scaling(1), scaling(1), min_sqnr=-200, **sides, **BRIEF).gate == "inconclusive"


def test_a_stored_side_has_no_outputs(here, caplog):
    old, new = (wlprof.run(scaling(factor), peaks="skip", **BRIEF) for factor in (1, 2))
    for comparison in (
        wlprof.compare(old, old, min_sqnr=0),
        wlprof.compare(old, scaling(1), min_sqnr=0, **BRIEF),
    ):
        assert comparison.gate == "inconclusive"
        assert "a profile holds none" in notes(comparison)["no_accuracy"]
    assert "needs a model on each side" in caplog.text
    assert "no_accuracy" in notes(wlprof.compare(old, new))
    assert "no_accuracy" not in notes(wlprof.compare(old, old))


def test_a_lost_output_passes_only_if_that_is_meant(here):
    models = scaling(1, "float[8] y, float[8] z", "z = Neg(y)"), scaling(1)
    comparison = wlprof.compare(*models, min_sqnr=20, **BRIEF)
    assert (comparison.gate, "lacks output 'z'" in comparison.to_dict()["limits"][0]["reason"]) == (
        "inconclusive",
        True,
    )
    assert wlprof.compare(*models, min_sqnr=20, allow_different="outputs", **BRIEF).gate == "passed"


def test_labels_that_differ_and_chance_decide_nothing(here):
    def labels(factor):
        text = "(float[8] x) => (int64[1] y) { s = Mul(x, k) y = ArgMax(s) }"
        return parse(text, k=np.float32(factor))

    comparison = wlprof.compare(labels(1), labels(-1), min_sqnr=0, **BRIEF)
    assert (comparison.gate, "0.0% of labels equal" in str(comparison)) == ("inconclusive", True)

    def noisy(seed):
        return parse(
            f"(float[99] x) => (float[99] y) {{ r = RandomNormalLike<seed={seed}.0>(x) y = Add(x, r) }}"
        )

    assert wlprof.compare(noisy(1), noisy(2), min_sqnr=20, **BRIEF).gate == "inconclusive"


def test_accuracy_can_stop_at_the_outputs_or_be_left_out(here):
    models = blocks(), blocks(noise=NOISE)
    found = wlprof.compare(*models, accuracy="outputs", **BRIEF).to_dict()["accuracy"]
    assert (len(found["outputs"]), found["layers"]) == (1, [])
    assert wlprof.compare(*models, accuracy="none", **BRIEF).to_dict()["accuracy"] is None


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"min_sqnr": float("nan")}, "must be a number of dB"),
        ({"min_sqnr": "20"}, "must be a number of dB"),
        ({"accuracy": False}, "Choose from layers, outputs, none"),
        ({"accuracy": "none", "min_sqnr": 20}, "needs the outputs"),
    ],
)
def test_bad_options_are_refused_before_any_run(here, options, said):
    with pytest.raises(wlprof.Error, match=said):
        wlprof.compare(scaling(1), scaling(1), **options)
    assert not here


def test_progress_counts_the_samples(here, tmp_path):
    steps, samples = [], write_samples(tmp_path)
    wlprof.compare(
        blocks(), blocks(noise=NOISE), inputs=samples, progress=lambda *at: steps.append(at), **BRIEF
    )
    assert steps == [(done, 8) for done in range(1, 9)]


@pytest.mark.parametrize(("errand", "has_outputs"), [("write_answers", False), ("write_layer_errors", True)])
def test_ctrl_c_keeps_what_was_measured(here, tmp_path, monkeypatch, errand, has_outputs):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr(accuracy, errand, interrupt)
    onnx.save(blocks(), old := tmp_path / "old.onnx")
    result = invoke("compare", old, saved(blocks(noise=NOISE), tmp_path), *FLAGS, "--format=json")
    found = json.loads(result.stdout)
    assert (result.exit_code, bool(found["rows"]), bool(found["accuracy"])) == (130, True, has_outputs)


@pytest.mark.parametrize(
    ("factor", "limits", "warns"),
    [
        (-1, {"max_flops": "+0%"}, True),
        (np.nan, {"max_flops": "+0%"}, True),
        (1.1, {"max_flops": "+0%"}, False),
        (-1, {"min_sqnr": -10}, False),
        (-1, {}, False),
    ],
)
def test_a_gate_with_no_limit_on_bad_outputs_says_so_beside_its_verdict(here, factor, limits, warns):
    comparison = wlprof.compare(scaling(1), scaling(factor), accuracy="outputs", **limits, **BRIEF)
    assert (comparison.gate, "ungated_outputs" in notes(comparison)) == ("passed" if limits else None, warns)
    under_gate = str(comparison).partition("\nGate ")[2].partition("\n")[2]
    assert under_gate.startswith("Warning   The outputs DIFFER BADLY") == warns


def overflowing(dtype):
    """A norm whose squares are too large for float16."""
    body = "big = Mul(x, k) square = Mul(big, big) size = Sqrt(square) y = Div(big, size)"
    kind = {np.float32: "float", np.float16: "float16"}[dtype]
    return parse(f"({kind}[8, 64] x) => ({kind}[8, 64] y) {{ {body} }}", k=dtype(500))


@pytest.mark.parametrize("level", ["layers", "outputs"])
def test_a_float16_overflow_that_the_cpu_hides_does_not_pass(here, level):
    models = overflowing(np.float32), overflowing(np.float16)
    comparison = wlprof.compare(*models, min_sqnr=30, accuracy=level, **BRIEF)
    (limit,) = comparison.to_dict()["limits"]
    assert (limit["verdict"], limit["value"] > 30) == ("inconclusive", True)
    assert "layer 'square' gives NaN or infinity" in limit["reason"]
    assert "flatter what a GPU gives" in notes(comparison)["float16_widened"]
    lines = csv.DictReader(io.StringIO(comparison.to_text(format="csv")))
    assert "it gives NaN or infinity" in [line["problem"] for line in lines]


def test_a_sweep_has_the_gates_doubts(errands_here, monkeypatch, tmp_path):  # noqa: F811
    Machine(monkeypatch, lambda job, _: 1 if "half" in job.name else 2)
    monkeypatch.setattr(sweep_scores, "Reference", accuracy.Reference)
    onnx.save(overflowing(np.float32), old := tmp_path / "full.onnx")
    onnx.save(overflowing(np.float16), new := tmp_path / "half.onnx")
    found = wlprof.sweep([old, new], min_sqnr=30, threads=1)
    full, half = found.to_dict()["rows"]
    assert (full["meets"], half["meets"], half["accuracy"]) == (True, False, "inconclusive")
    assert "layer 'square' gives NaN or infinity" in half["accuracy_reason"]


def test_constant_inputs_do_not_pass(here):
    comparison = wlprof.compare(scaling(1), scaling(1), inputs=np.ones(8, np.float32), min_sqnr=30, **BRIEF)
    assert (comparison.gate, "inputs are constant" in comparison.to_dict()["limits"][0]["reason"]) == (
        "inconclusive",
        True,
    )


def test_masks_that_the_samples_lack_are_named(here, tmp_path):
    model = parse("(float[8, 64] x, float[8, 64] mask) => (float[8, 64] y) { y = Mul(x, mask) }")
    comparison = wlprof.compare(model, model, inputs={"x": write_samples(tmp_path)}, **BRIEF)
    assert "equal on 3 samples with generated mask" in str(comparison)
    assert "lack mask" in notes(comparison)["inputs_filled_in"]


def test_a_bad_sample_is_refused_before_the_timing_only_under_a_limit(here, tmp_path):
    np.save((samples := write_samples(tmp_path)) / "2.npy", np.ones((8, 64)))
    with pytest.raises(wlprof.Error, match=r"sample 2.npy: input 'x' must be float32"):
        wlprof.compare(blocks(), blocks(), inputs=samples, min_sqnr=20, **BRIEF)
    assert not here
    assert "sample 2.npy" in notes(wlprof.compare(blocks(), blocks(), inputs=samples, **BRIEF))["no_accuracy"]


def test_a_sample_that_is_far_worse_is_named(here, tmp_path, planted):
    def model(most):
        return parse("(float[2] x) => (float[2] y) { y = Min(x, k) }", k=np.float32(most))

    (samples := tmp_path / "clipped").mkdir()
    for name, value in {"a": 1, "b": 10, "c": 2}.items():
        np.save(samples / name, np.float32([0, value]))
    comparison = wlprof.compare(model(99), model(9), inputs=samples, **BRIEF)
    assert comparison.to_dict()["accuracy"]["worst_sample"] == {"name": "b.npy", "sqnr_db": pytest.approx(20)}
    assert "sample b.npy has 20.0 dB" in " ".join(str(comparison).split())
    assert planted.to_dict()["accuracy"]["worst_sample"] is None


def test_a_report_of_renamed_tensors_shows_their_pairing_and_says_each_thing_once(here, tmp_path):
    def model(x, first, second, ops):
        body = f"shared = Exp({x}) {first} = {ops[0]}(shared) {second} = {ops[1]}(shared)"
        return parse(f"(float[8, 64] {x}) => (float[8, 64] {first}, float[8, 64] {second}) {{ {body} }}")

    models = model("x", "start", "end", ("Abs", "Neg")), model("z", "o0", "o1", ("Neg", "Abs"))
    comparison = wlprof.compare(*models, inputs=write_samples(tmp_path), min_sqnr=30, **BRIEF)
    text, codes = str(comparison), [note.code for note in comparison.notes]
    assert ("start -> o1  equal" in text, "200.0" in text) == (True, False)
    assert [codes.count(code) for code in ("outputs_crossed", "sample_timed", "different_shapes")] == [
        1,
        1,
        0,
    ]
    assert notes(comparison)["one_process"].endswith("use more --processes.")


def test_the_pages_first_tile_is_the_gate(here, tmp_path):
    wlprof.export(
        wlprof.compare(scaling(1), scaling(2), min_sqnr=30, **BRIEF), page := tmp_path / "page.html"
    )
    assert "<b>Failed</b>" in page.read_text("utf-8").partition('class="tiles"')[2].partition("Old")[0]


@pytest.mark.slow
def test_an_exports_zero_example_inputs_are_named_and_do_not_pass(here, tmp_path):
    import torch

    program = torch.export.export(torch.nn.Sequential(torch.nn.Sigmoid()), (torch.zeros(8),))
    torch.export.save(program, old := tmp_path / "net.pt2")
    wrong = parse("(float[8] x) => (float[8] y) { minus = Neg(x) y = Sigmoid(minus) }")
    wrong.graph.node[-1].name = "/0/Sigmoid"
    comparison = wlprof.compare(old, wrong, min_sqnr=30, **BRIEF)
    assert (comparison.gate, "example_accuracy" in notes(comparison)) == ("inconclusive", True)
    assert "on the export's example inputs" in str(comparison)


@pytest.mark.slow
def test_a_module_is_compared_with_onnx_and_with_another_module(tmp_path):
    import torch

    def module(factor):
        linear = torch.nn.Linear(64, 64, bias=False)
        linear.weight.data = factor * torch.eye(64)
        return torch.nn.Sequential(linear, torch.nn.Dropout())

    def measure(old, new, inputs):
        found = wlprof.compare(old, new, inputs=inputs, **BRIEF).to_dict()["accuracy"]
        return pytest.approx(found["sqnr_db"], abs=0.01), found["samples"]

    export = parse("(float[8, 64] x) => (float[8, 64] y) { y = Mul(x, k) }", k=np.float32(1.1))
    export.graph.node[0].name = "/0/MatMul"
    samples, old = write_samples(tmp_path), module(1)
    x = torch.from_numpy(np.load(samples / "0.npy"))
    for inputs in (x, (x,), {"x": x}, x.numpy(), samples / "0.npy"):
        assert measure(old, export, inputs) == (20, 1)
    assert measure(old, export, str(samples)) == (20, 3)
    assert measure(old, module(1.1), samples) == (20, 3)
    assert measure(old, module(1.1), lambda: torch.randn(8, 64)) == (20, 1)
    rounded = wlprof.compare(old, module(1).bfloat16(), inputs=samples, **BRIEF).to_dict()["accuracy"]
    assert (50 < rounded["sqnr_db"] < 60, old.training) == (True, True)


@pytest.mark.slow
def test_engines_are_compared_at_the_outputs(here, tmp_path):
    import openvino

    onnx.save(scaling(1), old := tmp_path / "old.onnx")
    converted = openvino.Core().read_model(saved(scaling(1.1), tmp_path))
    openvino.save_model(converted, new := tmp_path / "new.xml", compress_to_fp16=False)
    exact = {"provider_options": {"INFERENCE_PRECISION_HINT": "f32"}}
    comparison = wlprof.compare(old, new, min_sqnr=19, new_options=exact, **BRIEF)
    assert (comparison.gate, comparison.to_dict()["accuracy"]["sqnr_db"]) == (
        "passed",
        pytest.approx(20, abs=0.01),
    )
    assert "only between two ONNX models" in notes(comparison)["no_layer_errors"]


@pytest.mark.slow
def test_int8_distilbert_matches_an_independent_calculation_and_its_damaging_layer_is_named(tmp_path):
    samples, (old, new) = sentiment.write_samples(tmp_path, 6), sentiment.write_models(tmp_path)
    result = invoke("compare", old, new, "--input", samples, *FLAGS, "--format=json")
    found = json.loads(result.stdout)["accuracy"]
    exact, rounded = (sentiment.classify(model, samples) for model in (old, new))
    (output,) = found["outputs"]
    assert output["sqnr_db"] == pytest.approx(find_sqnr(exact, rounded), abs=0.1)
    assert output["max_abs"] == pytest.approx(np.abs(rounded - exact).max(), rel=0.01)
    assert output["top1"] == np.mean(exact.argmax(1) == rounded.argmax(1))
    first = found["layers"][0]
    alone = sentiment.classify(sentiment.quantise_part(old, nodes_to_quantize=[first["layer"]]), samples)
    assert first["alone_sqnr_db"] == pytest.approx(find_sqnr(exact, alone), abs=0.5)
    assert first["alone_sqnr_db"] < output["sqnr_db"] + 7  # a fifth of the error, from one layer of 40


_FIND_LAYER_ERRORS = """
import sys
from wlprof.harness.startup import prepare_process
prepare_process()
from wlprof.harness import accuracy, job
accuracy.send_on_errand = accuracy._run_here
old, new = map(job.make_job, sys.argv[1:])
with accuracy.Reference(old) as reference:
    assert reference.score(new, layers=True).layers
assert "ml_dtypes" not in sys.modules
"""


@pytest.mark.slow
def test_the_layers_of_float32_models_are_scored_without_the_slow_import_of_other_types(tmp_path):
    onnx.save(blocks(), old := tmp_path / "old.onnx")
    new = saved(blocks(noise=NOISE), tmp_path)
    subprocess.run([sys.executable, "-c", _FIND_LAYER_ERRORS, old, new], check=True)
