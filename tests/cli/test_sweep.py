"""Sweeps with real engines and workers. Nothing here depends on which configuration is faster."""

import json
import shlex
import signal
import subprocess

import numpy as np
import onnx
import pytest

import wlprof
from tests.support import tflite
from tests.support.cli import command, invoke, small_model
from wlprof import ort
from wlprof.engines.interface import Arguments, Calls
from wlprof.harness.inputs import Feed
from wlprof.harness.items import count_items
from wlprof.harness.job import make_job
from wlprof.harness.unprofiled import time_unprofiled
from wlprof.runtime import NetworkBuilder

BRIEF = ["--processes", "1", "--warmup", "0", "--iterations", "2"]
SIGNAL_AFTER_TWO = """
import contextlib, importlib, signal
def advance(done, total):
    if done == 2:
        signal.raise_signal({number})
importlib.import_module("wlprof.cli.sweep").progress_bar = lambda label: contextlib.nullcontext(advance)
"""


def save_scaled(path, factor):
    net = NetworkBuilder("scaled")
    model = net.build(net.layer("MatMul", net.input("x", (1, 4)), factor * np.eye(4, dtype=np.float32)))
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.shape.dim[0].dim_param = "batch"
    del model.graph.value_info[:]
    onnx.save(model, path)
    return path


@pytest.mark.slow
def test_a_sweep_from_models_to_the_winners_profile(tmp_path):
    models = [save_scaled(tmp_path / f"{factor}.onnx", factor) for factor in (1, 1.1)]
    (broken := tmp_path / "broken.onnx").write_text("not a model")
    flags = ["--dim", "batch=1,3", "--threads", "1", "--min-sqnr", "30", "--format", "json", *BRIEF]
    result = invoke("sweep", *models, broken, *flags)
    found = json.loads(result.stdout)
    rows = found["rows"]
    assert (result.exit_code, [row["meets"] for row in rows]) == (0, [True] * 2 + [False] * 4)
    assert [row["sqnr_db"] for row in rows[:4]] == pytest.approx([200, 200, 20, 20], abs=0.01)
    assert [(row["items"], row["runs"]) for row in rows[:4]] == [(1, 2), (3, 2)] * 2
    assert all(row["cpu_ns"] > 0 and row["peak_rss_bytes"] > 10**7 for row in rows[:4])
    assert all(row["error"] for row in rows[4:])
    assert [(one["axis"], one["kind"], one["rows"]) for one in found["scaling"]] == [
        ("batch", "batch", [0, 1])
    ]
    assert invoke(*shlex.split(found["command"])[1:], "--peaks", "skip").exit_code == 0
    (process,) = wlprof.run(models[0], **found["settings"], peaks="skip").processes
    assert process.attributes["inputs"] == f"x={rows[found['winner']]['items']}x4"


@pytest.mark.slow
def test_a_first_model_of_nans_does_not_meet_a_limit_on_sqnr(tmp_path):
    found = wlprof.sweep(
        [save_scaled(tmp_path / f"{factor}.onnx", factor) for factor in (np.nan, 1)],
        dims={"batch": 1},
        min_sqnr=20,
        processes=1,
        iterations=2,
    )
    assert (found.winner, [row["accuracy"] for row in found.to_dict()["rows"]]) == (
        None,
        ["inconclusive"] * 2,
    )


@pytest.mark.slow
def test_samples_say_which_rows_they_were_timed_in_and_a_bad_one_is_an_error(tmp_path):
    model = save_scaled(tmp_path / "a.onnx", 1)
    (samples := tmp_path / "samples").mkdir()
    for place, width in enumerate([4, 5]):
        np.save(samples / f"{place}.npy", np.ones((1, width), np.float32))
    found = wlprof.sweep(
        model, dims={"batch": [1, 2]}, inputs=samples, processes=1, iterations=2, scaling=False
    )
    assert [note.message[:31] for note in found.notes if note.code == "sample_timed"] == [
        "For batch=1: Times are of the f",
        "For batch=2: Times are on gener",
    ]
    result = invoke("sweep", model, model, "--input", samples, "--min-sqnr", "10", *BRIEF)
    assert (result.exit_code, "1.npy" in result.stderr) == (2, True)


@pytest.mark.slow
def test_a_fault_that_all_share_is_an_error(tmp_path):
    result = invoke("sweep", save_scaled(tmp_path / "a.onnx", 1), "--dim", "bach=1,2")
    assert result.exit_code == 2
    assert "a.onnx: there is no dimension 'bach'. These can be set: batch." in result.stderr


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_keeps_the_finished_rows(tmp_path, number):
    model, output = save_scaled(tmp_path / "a.onnx", 1), tmp_path / "sweep.json"
    prelude = SIGNAL_AFTER_TWO.format(number=int(number))
    arguments = command("sweep", model, "--dim", "batch=1,2,3", *BRIEF, "-o", output, prelude=prelude)
    result = subprocess.run(arguments, capture_output=True, text=True, timeout=300)
    assert result.returncode == 128 + number, result.stderr
    assert [row["processes"] for row in json.loads(output.read_text())["rows"]] == [1, 1, 0]
    assert "wlprof run" in result.stdout


@pytest.mark.parametrize("engine", ["onnxruntime", "openvino", "wlprof", "litert"])
def test_each_engine_is_timed_with_no_spans(engine, tmp_path):
    onnx.save(small_model(batch=5), path := tmp_path / "model.onnx")
    model = tflite.convolutional(tmp_path) if engine == "litert" else path
    ticks = []
    job = make_job(model, engine=engine, threads=1, warmup=1, iterations=3)
    profile = time_unprofiled(job, lambda: ticks.append(None))
    (process,) = profile.processes
    assert (len(profile.spans), len(process.unprofiled_ns), process.profiled_ns, len(ticks)) == (0, 3, (), 4)
    assert [shape[0] for shape in json.loads(process.attributes["fed_shapes"]).values()] == [
        1 if engine == "litert" else 5
    ]


def test_a_provider_that_is_absent_is_not_timed_on_the_cpu():
    with pytest.raises(wlprof.Error, match="ExecutionProvider is not in this build"):
        time_unprofiled(make_job(small_model(), providers=["qnn"]), lambda: None)


def test_a_provider_that_takes_no_nodes_is_not_timed_in_silence():
    job = make_job(small_model(), providers=["azure"])  # it has only operators of its own
    if hasattr(ort.load("This test").InferenceSession, "get_provider_graph_assignment_info"):
        with pytest.raises(wlprof.Error, match="AzureExecutionProvider took none of the model's nodes"):
            time_unprofiled(job, lambda: None)
    else:
        assert [note.code for note in time_unprofiled(job, lambda: None).notes] == ["provider_fallback"]


def test_settings_that_are_ignored_get_a_note_and_ones_that_replace_ours_no_warning(capfd):
    job = make_job(small_model(), providers=[("cpu", {"a": 1})], session_options={ort.STOP_SPINNING: 0})
    assert [note.code for note in time_unprofiled(job, lambda: None).notes] == ["provider_options_unused"]
    assert "already exists" not in capfd.readouterr().err


def feed(**inputs):
    """Each input is its declared axes and then its shape."""
    shapes, axes = ({name: both[side] for name, both in inputs.items()} for side in (1, 0))
    return Feed({}, shapes, {}, axes=axes)


@pytest.mark.parametrize(
    ("fed", "asked", "items"),
    [
        (feed(x=(("frames", "batch_size", 8), (50, 4, 8))), None, (4, "batch_size")),
        (feed(x=((32, "N", 8), (32, 2, 8))), None, (2, "N")),
        (feed(x=((6, 3, 8, 8), (6, 3, 8, 8)), scale=((3,), (3,))), None, (6, "x.0")),
        (feed(x=((None, 8), (6, 8))), None, (6, "x.0")),
        (feed(x=(("images", 8), (6, 8))), None, (6, "images")),
        (feed(x=((None, 8), (6, 8)), state=(None, (2, 6, 8))), None, (1, "")),
        (feed(x=((3, 32, 8), (3, 32, 8))), None, (1, "")),
        (feed(x=(("seq", 8), (32, 8))), None, (1, "")),
        (feed(audio=(("samples",), (16000,))), None, (1, "")),
        (feed(x=(("batch", "seq"), (2, 32))), "seq", (32, "seq")),
        (feed(x=((3, 32, 8), (3, 32, 8))), "x.1", (32, "x.1")),
        (feed(x=(("batch", 8), (2, 8))), 7, (7, "")),
    ],
)
def test_items_are_the_batch_unless_another_is_named(fed, asked, items):
    assert count_items(fed, asked) == items


@pytest.mark.parametrize(("asked", "words"), [(None, "batch is 0"), ("bach", "such as batch, x.0")])
def test_items_that_cannot_be_counted_are_an_error(asked, words):
    with pytest.raises(wlprof.Error, match=words):
        count_items(feed(x=(("batch", 8), (0, 8))), asked)


@pytest.mark.slow
def test_a_programs_items_are_named_as_its_dimensions_are():
    calls = Calls(Arguments((pytest.importorskip("torch").ones(3, 2, 8),), {}), ["x"])
    assert count_items(Feed(calls, {"0": (3, 2, 8)}, {}), "x.1") == (2, "x.1")
