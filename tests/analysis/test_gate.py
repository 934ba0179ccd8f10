"""The gate on stored profiles: its limits, and the sides that it does not trust."""

import json
from dataclasses import replace

import pytest

import wlprof
from tests.support.cli import invoke
from tests.support.profiles import DEVICE, Builder
from wlprof.data.profile import merge, with_notes

PRODUCT = {"op": "MatMul", "family": "product", "flops": 1000}


def side(layers=None, *, latency_ns=1000, steps=(-2, 0, 2), runs=40, inputs="x=1x256", **fields):
    """A process for each of `steps`, which moves its latency. Each has three profiled inferences."""
    fields = {"engine": "onnxruntime", "cpu": "Xeon", "weight_bytes": 900, "peak_bytes": 100} | fields
    fields["attributes"] = {"inputs": inputs} | fields.get("attributes", {})
    builders = [Builder(unprofiled_ns=(latency_ns + step,) * runs, **fields) for step in steps]
    for b in builders:
        for _ in range(3):
            run = b.inference(None, 1000)
            for name, described in (layers or {"dense": PRODUCT}).items():
                b.span(name, None, 100, parent=run, **described)
    return merge([b.build() for b in builders])


def limits(old, new, **options):
    return {one["name"]: one for one in wlprof.compare(old, new, **options).to_dict()["limits"]}


def exit_code(tmp_path, old, new, *flags):
    for name, profile in (("old", old), ("new", new)):
        wlprof.save(profile, tmp_path / f"{name}.parquet")
    return invoke("compare", tmp_path / "old.parquet", tmp_path / "new.parquet", *flags).exit_code


@pytest.mark.parametrize("gate", ["--fail-above=5", "--budget=p50=1ms", "--max-fallbacks=0"])
def test_a_gate_refuses_unlike_shapes_unless_they_are_meant(tmp_path, gate):
    sides = side(), side(inputs="x=1x4")
    assert exit_code(tmp_path, *sides, gate) == 2
    assert exit_code(tmp_path, *sides, gate, "--allow-different=machine,shapes") == 0


def test_a_comparison_with_no_gate_takes_any_sides():
    comparison = wlprof.compare(side(), side(inputs="x=1x4", cpu="EPYC"))
    assert (comparison.verdict, comparison.gate, comparison.to_dict()["limits"]) == ("same", None, None)
    assert {"different_shapes", "different_machine"} <= {note.code for note in comparison.notes}


@pytest.mark.parametrize(
    ("inputs", "alike"),
    [
        ("mask=1x9, ids=1x8", True),
        ("serving_ids:0=1x8, serving_mask:0=1x9", True),
        ("ids=1x8, mask=1x9, types=1x8", True),
        ("ids=1x9, mask=1x8", False),
        ("ids=1x8, attention=1x4", False),
        ("0=1x4", False),
    ],
)
def test_inputs_may_be_renamed_reordered_or_added(inputs, alike):
    sides = side(inputs="ids=1x8, mask=1x9"), side(inputs=inputs)
    if alike:
        assert wlprof.compare(*sides, fail_above=5).gate == "passed"
    else:
        with pytest.raises(
            wlprof.Error, match=r"unlike shapes \(ids=1x8, mask=1x9 against .*--allow-different"
        ):
            wlprof.compare(*sides, fail_above=5)


def test_recordings_are_held_to_the_shapes_in_their_labels():
    def record(*sizes):
        with wlprof.record() as recording:
            for size in sizes:
                with wlprof.inference("net", labels={"inputs": f"x=1x{size}"}), wlprof.event("a"):
                    pass
        return recording.profile

    assert wlprof.compare(record(8, 256), record(256, 8), fail_above=5).gate == "inconclusive"
    with pytest.raises(wlprof.Error, match="x=1x256 against x=1x4"):
        wlprof.compare(record(8, 256), record(8, 4), fail_above=5)


def test_unlike_numbers_of_generated_tokens_are_unlike_shapes():
    old, new = (side(attributes={"options": json.dumps({"generate": tokens})}) for tokens in (32, 4))
    with pytest.raises(wlprof.Error, match="32 against 4 generated tokens"):
        wlprof.compare(old, new, fail_above=5)


@pytest.mark.parametrize(("latency_ns", "when_meant"), [(1000, "passed"), (2000, "failed")])
@pytest.mark.parametrize(
    ("fields", "what"),
    [
        ({"cpu": "EPYC"}, "machine"),
        ({"attributes": {"device": "H100"}}, "device"),
        ({"attributes": {"providers": "CUDAExecutionProvider, CPUExecutionProvider"}}, "device"),
    ],
)
def test_other_hardware_makes_a_rise_inconclusive_but_not_a_count(fields, what, latency_ns, when_meant):
    sides = side(), side(latency_ns=latency_ns, **fields)
    found = limits(*sides, fail_above=5, max_flops="+0%", budget={"p50_ms": 1})
    assert [one["verdict"] for one in found.values()] == ["inconclusive", "passed", "passed"]
    assert f"--allow-different {what}" in found["latency"]["reason"]
    assert wlprof.compare(*sides, fail_above=5, allow_different=what).gate == when_meant


@pytest.mark.parametrize(
    ("new", "options", "gate"),
    [
        ({"latency_ns": 1900}, {}, "inconclusive"),
        ({"latency_ns": 1900}, {"allow_different": "machine"}, "passed"),
        ({"latency_ns": 1900, "queued_share": 0.5, "unprofiled_switches": 9}, {}, "passed"),
        ({"latency_ns": 1000}, {}, "passed"),
        ({"latency_ns": 3000}, {}, "failed"),
    ],
)
def test_a_starved_baseline_does_not_ease_the_limit_on_a_rise(monkeypatch, new, options, gate):
    monkeypatch.setattr("wlprof.analysis.accounting.usage._STARVED", 0.15)  # which `never_starved` has raised
    old = side(latency_ns=2000, queued_share=0.5, unprofiled_switches=9)
    found = limits(old, side(**new), fail_above=5, **options)["latency"]
    assert (found["verdict"], "starved of CPU for 50%" in found["reason"]) == (gate, gate == "inconclusive")


def test_another_host_or_engine_on_the_same_cpu_is_not_other_hardware():
    old = side(host="a", attributes={"providers": "CPUExecutionProvider"})
    new = side(host="b", engine="openvino", attributes={"device": "CPU"})
    assert wlprof.compare(old, new, fail_above=5).gate == "passed"


@pytest.mark.parametrize(("budget", "code"), [("p95=2us", 0), ("p95=900ns", 1), ("p99=2us", 3), ("p95=2", 2)])
def test_a_budget_is_on_the_new_sides_unprofiled_latency(tmp_path, budget, code):
    assert exit_code(tmp_path, side(latency_ns=5000), side(), "--budget", budget) == code


def test_a_budget_counts_only_the_chosen_runs_and_never_profiled_ones():
    assert "and has 87" in limits(side(), side(runs=30), budget={"p95_ms": 1}, skip=1)["p95"]["reason"]
    unknown = limits(side(), side(runs=0), budget={"p50_s": 1})["p50"]
    assert (unknown["verdict"], unknown["value"]) == ("inconclusive", None)


GROWN = {"dense": PRODUCT, "more": PRODUCT | {"flops": 100, "fallback": "GpuAcc: no such op"}}


@pytest.mark.parametrize(
    ("name", "value", "passing", "failing"),
    [
        ("flops", 1100, [1100, "1.1k", "1.1 kFLOP", "+10%", "10%", "+100"], [1099, "1Ki", "+9.9%", "+0"]),
        ("kernels", 2, [2, "+1", "+100%"], ["1", "+0%"]),
        ("fallbacks", 1, [1, "+1"], [0, "+500%"]),
        ("memory", 2000, ["2kB", "2KiB", "+100%"], [1999, "+0.9kB"]),
    ],
)
def test_a_count_is_exact_even_with_one_process(name, value, passing, failing):
    sides = side(steps=[0]), side(GROWN, steps=[0], peak_bytes=1100)
    for verdict, givens in (("passed", passing), ("failed", failing)):
        for given in givens:
            found = limits(*sides, **{f"max_{name}": given})[name]
            assert (given, found["verdict"], found["value"]) == (given, verdict, value)


def test_a_count_that_lacks_a_part_can_fail_but_not_pass():
    partial = side({"dense": PRODUCT, "custom": {"op": "Mine"}}, peak_bytes=None, engine="litert")
    found = limits(side(), partial, max_flops="+0%", max_memory="1GB", max_fallbacks=0)
    assert {one["verdict"] for one in found.values()} == {"inconclusive"}
    assert "layer 'custom'" in found["flops"]["reason"]
    assert {one["verdict"] for one in limits(side(), partial, max_flops=999, max_memory=899).values()} == {
        "failed"
    }
    assert limits(partial, side(GROWN), max_flops="+0%")["flops"]["verdict"] == "inconclusive"
    unknown = side(weight_bytes=None, peak_bytes=None)
    assert "old side has no size" in limits(unknown, side(), max_memory="+5%")["memory"]["reason"]


def test_a_layer_that_launches_kernels_is_not_one_itself():
    b = Builder()
    run = b.inference(0, 100)
    layer = b.span("conv", 1, 10, parent=b.span("block", 0, 20, parent=run))
    for start_ns in (10, 30, 50):
        b.span("kernel", start_ns, 10, track=DEVICE, kind="kernel", cause=layer)
    b.span("wait", 20, 50, parent=run, kind="wait")
    profile = b.build()
    assert limits(profile, profile, max_kernels=3)["kernels"]["value"] == 3


@pytest.mark.parametrize(
    "options",
    [
        {"max_flops": -1},
        {"max_flops": "lots"},
        {"max_memory": "5 GFLOP"},
        {"max_kernels": True},
        {"max_memory": "-5%"},
    ],
)
def test_a_bad_limit_is_refused_with_an_example(options):
    with pytest.raises(wlprof.Error, match=r"as in \+5%"):
        wlprof.compare(side(), side(), **options)


def test_an_unknown_difference_is_refused():
    with pytest.raises(wlprof.Error, match="Choose from shapes, machine, device"):
        wlprof.compare(side(), side(), fail_above=5, allow_different=["weather"])


def test_one_failure_fails_the_gate_and_every_limit_is_shown():
    comparison = wlprof.compare(side(), side(GROWN), fail_above=5, budget={"p99_ms": 1}, max_flops=1099)
    assert comparison.gate == "failed"
    for shown in (str(comparison), comparison.to_text(format="markdown"), comparison._page()[0]):
        for words in (
            "1 of 3 limits passed",
            "not more than 5% slower",
            "p99 needs 459",
            "1,100 FLOP, over 1,099",
        ):
            assert words in shown


@pytest.mark.parametrize(("steps", "said"), [((-50, 0, 50), True), ((-2, 0, 2), False)])
def test_a_baseline_too_uncertain_to_pass_says_how_many_processes_it_takes(steps, said):
    notes = {
        note.code: note.message for note in wlprof.compare(side(steps=steps), side(), fail_above=5).notes
    }
    # Its logarithms spread by 0.05, and 2.62 * 0.05 * sqrt(2 / 15) is the first such margin under log(1.05).
    assert ("--processes 15 " in notes.get("few_processes", "")) == said


@pytest.mark.parametrize("code", ["interrupted", "worker_failed"])
@pytest.mark.parametrize(
    ("latency_ns", "flags", "expected"),
    [(1000, ["--fail-above=5"], 0), (2000, ["--fail-above=5"], 1), (2000, [], 0)],
)
def test_a_stored_note_never_sets_the_exit_code(tmp_path, code, latency_ns, flags, expected):
    old = with_notes(side(), [wlprof.Note(code, "Only 3 of 10 processes ran.")])
    assert exit_code(tmp_path, old, side(latency_ns=latency_ns), *flags) == expected


def test_a_passed_check_says_that_it_is_of_one_side():
    old, new = (with_notes(side(), [wlprof.Note("check_passed", "Check passed.")]) for _ in range(2))
    *own, warning = [note.message for note in wlprof.compare(old, new).notes if note.code.startswith("check")]
    assert own == ["Old, against itself: Check passed.", "New, against itself: Check passed."]
    assert "does not say that the new outputs are like the old" in warning


@pytest.mark.parametrize("fold", [False, True])
def test_arrow_has_the_rows_of_json_and_the_rest_as_metadata(fold):
    blocks = {f"block.{index}/dense": PRODUCT for index in range(4)}
    comparison = wlprof.compare(side(blocks), side(blocks | GROWN), fail_above=5, fold=fold)
    table, whole = comparison.to_arrow(), comparison.to_dict()
    rows = whole.pop("rows")
    assert len(rows) == (4 if fold else 7)
    for row in rows if fold else ():
        del row["members"]
        row["outliers"] = ""
    assert table.to_pylist() == rows
    assert {key.decode(): json.loads(text) for key, text in table.schema.metadata.items()} == whole


def test_a_rise_in_latency_is_of_the_runs_that_skip_leaves():
    old, new = side(), side()
    slow_start = [replace(p, unprofiled_ns=(9000, 9000, p.unprofiled_ns[0])) for p in new.processes]
    new = replace(new, processes=tuple(slow_start))
    assert [wlprof.compare(old, new, fail_above=5, skip=skip).gate for skip in (0, 2)] == ["failed", "passed"]


@pytest.mark.parametrize(
    "fields", [{"versions": {"wlprof": "9"}}, {"attributes": {"options": '{"seed": 1}'}}]
)
def test_a_rise_over_another_versions_modelled_count_cannot_fail(fields):
    sides = side(), side({"dense": PRODUCT, "more": PRODUCT}, weight_bytes=901, **fields)
    found = limits(*sides, max_memory="+0", max_flops=1500, max_kernels="+0")
    assert {name: one["verdict"] for name, one in found.items()} == {
        "memory": "inconclusive",
        "flops": "failed",
        "kernels": "failed",
    }
    assert "another version of wlprof. Save it again" in found["memory"]["reason"]
    assert limits(*sides, max_memory="+1%")["memory"]["verdict"] == "passed"


@pytest.mark.parametrize(
    ("fields", "remedy"),
    [({}, "--processes 10"), ({"engine": "torch"}, "one folder"), ({"runs": 0}, "one folder")],
)
def test_the_remedy_for_one_process_is_one_that_its_kind_of_run_has(fields, remedy):
    first, *_ = wlprof.compare(side(steps=(0,), **fields), side(**fields), fail_above=5).notes
    assert remedy in first.message


def recorded(*kinds, layer=PRODUCT):
    """Three processes. A kind is a name, its labels, how many ran, and each one's latency, which is also its FLOPs."""
    builders = [Builder() for _ in range(3)]
    for step, b in enumerate(builders):
        for guid, (name, labels, count, latency_ns) in enumerate(kinds, 100):
            for _ in range(count):
                run = b.inference(None, latency_ns + step, name, labels)
                b.span("dense", None, latency_ns, parent=run, guid=guid, **layer | {"flops": latency_ns})
    return merge([b.build() for b in builders])


@pytest.mark.parametrize(
    ("small", "big"),
    [
        (("small", None), ("big", None)),
        (("net", {"phase": "decode"}), ("net", {"phase": "prefill"})),
        (("net", {"inputs": "x=1x4"}), ("net", {"inputs": "x=1x256"})),
        (("net", {"tokens": 4}), ("net", {"tokens": 256})),
    ],
)
def test_a_gate_never_judges_the_mix_of_inferences(small, big):
    old = recorded((*small, 4, 1000), (*big, 4, 10_000))
    slower_but_rarer = recorded((*small, 28, 1000), (*big, 4, 20_000))
    with pytest.raises(wlprof.Error, match=r"unlike mixes .* is 50.0% of the old .* and 12.5% of the new"):
        wlprof.compare(old, slower_but_rarer, fail_above=5)
    assert wlprof.compare(old, slower_but_rarer, max_flops="+0%").gate == "inconclusive"
    assert "different_mix" in {note.code for note in wlprof.compare(old, slower_but_rarer).notes}
    assert wlprof.compare(old, slower_but_rarer, max_flops="+0%", allow_different="shapes").gate == "passed"
    with pytest.raises(wlprof.Error, match="unlike"):
        wlprof.compare(old, recorded((*small, 4, 3000)), fail_above=5)
    twice_as_many = recorded((*small, 8, 1000), (*big, 8, 10_000))
    assert wlprof.compare(old, twice_as_many, fail_above=5, max_flops="+0%").gate == "passed"


def test_a_renamed_model_with_renamed_inputs_has_the_same_mix():
    old = recorded(("a.onnx", {"inputs": "x=1x4"}, 3, 1000), ("a.onnx", {"inputs": "x=1x9"}, 6, 2000))
    new = recorded(("b.onnx", {"inputs": "y=1x9"}, 6, 2000), ("b.onnx", {"inputs": "y=1x4"}, 3, 1000))
    assert wlprof.compare(old, new, fail_above=5, max_flops="+0%").gate == "passed"


def test_an_absolute_count_is_not_passed_by_a_mean():
    old, new = (recorded(("small", None, 4, 1000), ("big", None, 4, 9000)) for _ in range(2))
    assert [wlprof.compare(old, new, max_flops=most).gate for most in (4000, 6000)] == [
        "failed",
        "inconclusive",
    ]
    assert wlprof.compare(old, new, max_flops=9000, where={"name": "big"}).gate == "passed"


def test_sides_that_do_not_tell_their_inputs_are_held_to_tokens_or_their_first_layer():
    def by_layer(tokens, op="MatMul", backend="CPU"):
        shapes = ((99, 8), (1, tokens)) if op == "Gather" else ((1, tokens), (tokens, 8))
        return recorded(("net", None, 3, 1000), layer={"op": op, "backend": backend, "input_shapes": shapes})

    by_label = [recorded(("net", {"tokens": tokens}, 3, 1000)) for tokens in (256, 4)]
    for sides in (by_label, (by_layer(256), by_layer(4)), (by_layer(256, "Gather"), by_layer(4, "Gather"))):
        with pytest.raises(wlprof.Error, match=r"unlike shapes \(.*256 against .*4\)"):
            wlprof.compare(*sides, fail_above=5)
    for new, noted in ((by_layer(256), False), (by_layer(4, backend="other"), True)):
        notes = wlprof.compare(by_layer(256), new, fail_above=5).notes
        assert ("unchecked_shapes" in {note.code for note in notes}) is noted
