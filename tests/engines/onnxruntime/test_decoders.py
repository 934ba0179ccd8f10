"""`--prompt` and `--generate`, and a user's own loop."""

import re
import shlex

import numpy as np
import onnx
import onnxruntime
import pytest

import wlprof
from tests.support.cli import invoke, saved, spawn
from tests.support.decoders import (
    POSITIONS,
    VOCABULARY,
    WIDTH,
    decode_plainly,
    genai_decoder,
    optimum_decoder,
)
from wlprof.data.costs import span_costs
from wlprof.engines.onnxruntime import dumps
from wlprof.engines.onnxruntime.work import TokenLoop
from wlprof.graph.decoders import find_decoder
from wlprof.harness.inputs import Loop, make_feed

MODELS = {
    "plain": optimum_decoder,
    "merged": lambda: optimum_decoder("merged"),
    "uncached": lambda: optimum_decoder("uncached"),
    "genai": genai_decoder,
    "buffer": lambda: genai_decoder(capacity=64),
}
QUICK = {"warmup": 1, "iterations": 2, "threads": 1, "peaks": "skip"}
FLAGS = ("--warmup", 1, "--iterations", 2, "--threads", 1, "--peaks", "skip")
PROMPT = np.random.default_rng(1).integers(0, VOCABULARY, (1, 7))


def open_session(model):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def count_tokens(profile):
    generation = wlprof.report(profile).to_dict()["generation"]
    return generation["requests"], generation["prompt_tokens"], generation["output_tokens"]


def list_passes(profile):
    spans = profile.spans
    labels = (spans.labels_of(row) for row in np.argsort(spans.start_ns) if not spans.warmup[row])
    return [
        (each["phase"], each["tokens"], each["context"])
        for each in labels
        if "context" in each and "tokens" in each and each["phase"] != "generate"
    ]


def codes(profile):
    return {note.code for note in profile.notes}


class Spy:
    def __init__(self, session):
        self.session, self.feeds = session, []

    def __getattr__(self, name):
        return getattr(self.session, name)

    def run(self, names, feed):
        self.feeds.append(dict(feed))
        return self.session.run(names, feed)


def make_loop(model, tokens, **given):
    feed = make_feed(model, {"input_ids": PROMPT} | given, {}, 0, loop=Loop(None, tokens))
    return TokenLoop(feed.values, find_decoder(model), tokens)


@pytest.mark.parametrize("kind", ["plain", "merged", "uncached", "genai"])
def test_each_pass_gets_what_a_plain_loop_would_give_it(kind):
    spy = Spy(open_session(model := MODELS[kind]()))
    make_loop(model, 5).run(spy)
    for ours, theirs in zip(spy.feeds, decode_plainly(spy.session, PROMPT, 5), strict=True):
        assert ours.keys() == theirs.keys()
        for name, value in theirs.items():
            np.testing.assert_array_equal(ours[name], value, strict=True)


def test_a_buffer_of_fixed_capacity_gives_the_tokens_of_a_growing_cache(monkeypatch):
    chosen, choose = [], TokenLoop._choose_tokens
    monkeypatch.setattr(
        TokenLoop, "_choose_tokens", lambda self, x: chosen.append(x[0, -1]) or choose(self, x)
    )
    for model in (genai_decoder(), genai_decoder(capacity=64)):
        make_loop(model, 5).run(open_session(model))
    np.testing.assert_allclose(chosen[5:], chosen[:5], rtol=1e-3, atol=1e-3)


def test_padding_stays_masked_and_is_no_part_of_the_prompt():
    given = {"input_ids": np.tile(PROMPT, (2, 1)), "attention_mask": np.array([[1] * 7, [0] * 3 + [1] * 4])}
    spy = Spy(open_session(model := optimum_decoder()))
    make_loop(model, 2, **given).run(spy)
    assert spy.feeds[1]["attention_mask"].tolist() == [[1] * 8, [0] * 3 + [1] * 5]
    assert spy.feeds[1]["position_ids"].tolist() == [[7], [4]]
    assert count_tokens(wlprof.run(model, inputs=given, generate=3, **QUICK)) == (2, 22, 12)


@pytest.mark.parametrize("kind", MODELS)
def test_tokens_and_passes_are_counted_exactly(kind):
    profile = wlprof.run(MODELS[kind](), prompt=6, generate=3, **QUICK)
    later = [("decode", context if kind == "uncached" else 1, context) for context in (7, 8)]
    assert list_passes(profile) == [("prefill", 6, 6), *later] * 2
    assert count_tokens(profile) == (2, 12, 6)
    assert ("no_cache" in codes(profile)) == (kind == "uncached")
    assert not codes(profile) & {"counting_failed", "generated_inputs_steer"}
    (process,) = profile.processes
    pairs = list(zip(process.unprofiled_first_token_ns, process.unprofiled_ns, strict=True))
    assert len(pairs) == 2 and all(0 < first < whole for first, whole in pairs)
    assert process.attributes["outputs"].startswith(f"logits=1x6x{VOCABULARY}")


@pytest.mark.parametrize("kind", ["plain", "merged", "genai", "buffer"])
def test_each_pass_has_the_flops_of_its_own_context(kind):
    profile = wlprof.run(MODELS[kind](), prompt=6, generate=3, **QUICK | {"warmup": 0, "iterations": 1})
    heavy = np.array([w.family in ("product", "attention") and w.op != "Softmax" for w in profile.workloads])
    flops = span_costs(profile.workloads, profile.spans, "flops")[heavy[profile.spans.workload]]
    passes = [(6, 6), (1, 7), (1, 8)]
    assert flops.sum() == sum(2 * n * WIDTH * (2 * WIDTH + VOCABULARY + 2 * context) for n, context in passes)


def test_what_was_measured_of_whole_requests_is_not_shown_as_a_passes():
    report = wlprof.report(wlprof.run(genai_decoder(), generate=3, **QUICK)).to_dict()
    assert report["cpu"] is None and report["overhead"] is None
    assert report["generation"]["prompt_tokens"] == 2 * 128


def test_batches_workers_and_a_check_go_together(tmp_path):
    flags = ("--prompt", 5, "--generate", 4, "--dim", "batch_size=3", "--processes", 2, "--check", *FLAGS)
    assert (
        invoke("run", saved(optimum_decoder(), tmp_path), *flags, "-o", tmp_path / "p.parquet").exit_code == 0
    )
    assert count_tokens(wlprof.load(tmp_path / "p.parquet")) == (4, 4 * 15, 4 * 12)


def test_requests_stay_whole_when_the_session_is_replaced(monkeypatch):
    monkeypatch.setattr(dumps, "EVENTS_PER_SESSION", 60)
    profile = wlprof.run(genai_decoder(), prompt=4, generate=6, **QUICK | {"iterations": 3})
    assert count_tokens(profile) == (3, 12, 18)


def test_ctrl_c_inside_a_request_keeps_the_finished_ones(monkeypatch):
    calls, choose = iter(range(1, 99)), TokenLoop._choose_tokens

    def interrupt(self, logits):
        if (
            next(calls) == 11
        ):  # two warm-ups and a request, of three passes each, are over, and the next has begun
            raise KeyboardInterrupt
        return choose(self, logits)

    monkeypatch.setattr(TokenLoop, "_choose_tokens", interrupt)
    profile = wlprof.run(genai_decoder(), prompt=4, generate=3, **QUICK | {"iterations": 5})
    assert count_tokens(profile) == (1, 4, 3) and len(list_passes(profile)) == 3
    assert "interrupted" in codes(profile)


@pytest.mark.parametrize(
    ("kind", "options", "cause"),
    [
        ("plain", {"prompt": POSITIONS, "generate": 2}, f"need {POSITIONS + 1} positions"),
        ("buffer", {"prompt": 60, "generate": 10}, "the model has 64"),
        ("genai", {"prompt": 1, "generate": 10**6}, "Lower --generate"),
        ("plain", {"prompt": 3, "inputs": {"input_ids": PROMPT}}, "contradicts"),
        ("plain", {"generate": 3, "dims": {"past_sequence_length": 4}}, "empty cache"),
        ("plain", {"generate": 3, "engine": "wlprof"}, "for the onnxruntime engine"),
    ],
)
def test_a_loop_that_cannot_run_says_why(kind, options, cause):
    with pytest.raises(wlprof.Error, match=cause):
        wlprof.run(MODELS[kind](), **options, **QUICK)


@pytest.mark.parametrize("kind", ["plain", "merged", "genai"])
def test_both_hints_run_and_the_single_pass_attends_to_its_whole_cache(kind, tmp_path):
    error = invoke("run", path := saved(MODELS[kind](), tmp_path)).stderr
    loop, single = re.search(r"add (--prompt.*?)\. For one pass, add (.*) \(in", error).groups()
    assert invoke("run", path, *shlex.split(loop), *FLAGS).exit_code == 0
    assert invoke("run", path, *shlex.split(single), *FLAGS, "-o", tmp_path / "p.parquet").exit_code == 0
    assert list_passes(wlprof.load(tmp_path / "p.parquet")) == [("decode", 1, 129)] * 2


def test_a_short_mask_is_noted():
    dims = {"batch_size": 1, "sequence_length": 1, "past_sequence_length": 20, "total_sequence_length": 8}
    assert "short_mask" in codes(wlprof.run(genai_decoder(), dims=dims, **QUICK))


@pytest.mark.parametrize("kind", ["plain", "merged", "genai", "two files"])
def test_a_users_own_loop_is_a_generation(kind):
    session = open_session(MODELS.get(kind, optimum_decoder)())
    first = open_session(optimum_decoder("first")) if kind == "two files" else session
    with wlprof.instrument(session), wlprof.instrument(first), wlprof.record() as recording:
        for tokens in (3, 4):
            decode_plainly(session, PROMPT, tokens, first=first)
    assert count_tokens(recording.profile) == (2, 14, 7)
    assert list_passes(recording.profile)[:3] == [("prefill", 7, 7), ("decode", 1, 8), ("decode", 1, 9)]


MASKS = {
    "left": ([[1] * 7, [0] * 3 + [1] * 4], 11),
    "right": ([[1] * 5 + [0] * 2, [1] * 4 + [0] * 3], 9),
    "none": ([[1] * 7] * 2, 14),
}


def record_padded(mask, *, first=None, hidden=False):
    """A `hidden` mask is bound by its address, as one on a GPU is."""
    session, mask = open_session(optimum_decoder()), np.array(mask)
    feeds = decode_plainly(session, np.tile(PROMPT, (2, 1)), 3, first=first)
    feeds[0]["attention_mask"] = mask
    with wlprof.instrument(session), wlprof.instrument(first or session), wlprof.record() as recording:
        if hidden:
            binding = session.io_binding()
            for name, value in feeds[0].items():
                binding.bind_cpu_input(name, value)
            binding.bind_input("attention_mask", "cpu", 0, np.int64, mask.shape, mask.ctypes.data)
            binding.bind_output("logits")
            session.run_with_iobinding(binding)
        else:
            (first or session).run(None, feeds[0])
        for feed in feeds[1:]:
            session.run(None, feed)
    return recording.profile


@pytest.mark.parametrize("two_files", [False, True])
@pytest.mark.parametrize("side", MASKS)
def test_padding_is_no_part_of_a_recorded_prompt(side, two_files):
    mask, prompt = MASKS[side]
    first = open_session(optimum_decoder("first")) if two_files else None
    assert count_tokens(record_padded(mask, first=first)) == (1, prompt, 6)


def test_a_mask_that_cannot_be_read_leaves_the_prompt_uncounted():
    profile = record_padded(MASKS["left"][0], hidden=True)
    assert count_tokens(profile) == (1, None, 6)
    assert "an unknown number of prompt and 6 output tokens" in " ".join(str(wlprof.report(profile)).split())


def test_figures_of_the_profiled_run_say_so_among_unprofiled_ones(tmp_path):
    profile = wlprof.run(optimum_decoder(), prompt=4, generate=12, **QUICK)
    text = " ".join(str(wlprof.report(profile)).split())
    assert re.search(r"a profiled request \(\S+% of ", text) and "a profiled decode takes" in text
    compared = " ".join(str(wlprof.compare(profile, profile)).split())
    assert (compared.count("(unprofiled means"), compared.count("(profiled means")) == (2, 1)
    wlprof.export(profile, page := tmp_path / "page.html")
    assert page.read_text().count("a profiled request") == 2


def test_each_model_of_a_folder_has_its_own_unprofiled_times(tmp_path):
    alone = {}
    for name, tokens in (("b.onnx", 3), ("a.onnx", 5)):
        onnx.save(optimum_decoder(), path := tmp_path / name)
        wlprof.save(profile := wlprof.run(path, prompt=4, generate=tokens, **QUICK), f"{path}.parquet")
        alone[name] = wlprof.report(profile).to_dict()["generation"]["unprofiled"]
        path.unlink()
    found = wlprof.report(tmp_path).to_dict()["generation"]["by_model"]
    assert {each["models"][0]: each["unprofiled"] for each in found} == alone


def rename_caches(before, after):
    model = optimum_decoder()
    names = {f"past_key_values.0.{kind}": before.format(kind) for kind in ("key", "value")}
    names |= {f"present.0.{kind}": after.format(kind) for kind in ("key", "value")}
    for value in (*model.graph.input, *model.graph.output):
        value.name = names.get(value.name, value.name)
    for node in model.graph.node:
        for own in (node.input, node.output):
            own[:] = [names.get(name, name) for name in own]
    return model


@pytest.mark.parametrize("names", [("{}_cache_0", "new_{}_cache_0"), ("{}0_in", "{}0_out")])
def test_a_cache_of_another_name_is_followed(names):
    profile = wlprof.run(rename_caches(*names), prompt=6, generate=3, **QUICK)
    assert list_passes(profile) == [("prefill", 6, 6), ("decode", 1, 7), ("decode", 1, 8)] * 2
    assert "no_cache" not in codes(profile)


def test_a_cache_with_no_known_output_is_named_and_its_hint_has_the_whole_mask(tmp_path):
    path = saved(rename_caches("{}0", "{}1"), tmp_path)
    with pytest.raises(wlprof.Error, match="'key0' looks like a cache.* new_key0"):
        wlprof.run(path, generate=3, **QUICK)
    error = invoke("run", path).stderr
    assert "--generate" not in error
    dims = {name: int(size) for name, size in re.findall(r"--dim (\w+)=(\d+)", error)}
    assert "attention_mask=1x129" in wlprof.run(path, dims=dims, **QUICK).processes[0].attributes["inputs"]


def test_an_inputs_function_is_refused_by_name():
    with pytest.raises(wlprof.Error, match="function only for PyTorch"):
        wlprof.run(optimum_decoder(), inputs=lambda: {"input_ids": PROMPT}, **QUICK)


def test_record_reports_a_scripts_loop_and_saves_inputs_that_run(tmp_path, monkeypatch):
    onnx.save(genai_decoder(), model := tmp_path / "my model.onnx")
    (script := tmp_path / "app.py").write_text(
        "import numpy, onnxruntime, sys\n"
        "from tests.support.decoders import decode_plainly\n"
        "decode_plainly(onnxruntime.InferenceSession(sys.argv[1]), numpy.array([[3, 1, 4, 1, 5]]), 4)\n"
    )
    root = __file__.rpartition("tests")[0]
    monkeypatch.setenv("PYTHONPATH", root)
    done = spawn("record", "--save-inputs", "--peaks", "skip", "-o", tmp_path / "run.parquet", script, model)
    assert "First token" in done.stderr
    profile = wlprof.load(tmp_path / "run.parquet")
    assert count_tokens(profile) == (1, 5, 4)
    assert np.load(tmp_path / "run.inputs" / "my model.npz")["input_ids"].tolist() == [[3, 1, 4, 1, 5]]
    (note,) = (note for note in profile.notes if note.code == "inputs_saved")
    command = shlex.split(note.message.partition("wlprof ")[2])
    assert invoke(*command, *FLAGS).exit_code == 0
    assert invoke(*command, "--generate", 3, *FLAGS, "-o", tmp_path / "again.parquet").exit_code == 0
    assert count_tokens(wlprof.load(tmp_path / "again.parquet")) == (2, 10, 6)
