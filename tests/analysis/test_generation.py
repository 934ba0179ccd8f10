"""Reports, pages and comparisons of generation."""

import json
import re

import pytest

import wlprof
from tests.support.cli import invoke
from tests.support.generation import BLOCKS, SAMPLING_NS, pass_ns, record_loops
from tests.support.profiles import DEVICE, Builder
from wlprof.analysis.accounting.selection import keep_selected
from wlprof.analysis.accounting.where import Where
from wlprof.readers import large_folder


def figures(profile, **options):
    return wlprof.report(profile, **options).to_dict()["generation"]


def test_a_labelled_loop_has_exact_tokens_and_times():
    found = figures(record_loops({}, {}))
    assert (found["requests"], found["prompt_tokens"], found["output_tokens"]) == (2, 16, 40)
    assert found["first_token_ns"] == pass_ns(8, 8) + SAMPLING_NS
    assert found["per_token_ns"] == pass_ns(1, 18) + SAMPLING_NS
    assert found["outside_model_ns"] == 20 * SAMPLING_NS
    assert found["steps"] == [{"name": "sampling", "time_ns": 20 * SAMPLING_NS}]


def test_a_step_is_outside_the_model_only_once_the_device_has_done_the_pass():
    b = Builder()
    request = b.inference(0, 200, labels={"phase": "generate"})
    for start_ns, phase in ((0, "prefill"), (100, "decode")):
        one = b.inference(start_ns, 20, labels={"phase": phase, "tokens": 1}, parent=request)
        b.spans[one]["inference"] = request
        b.span("gemm", start_ns + 5, 45, track=DEVICE, kind="kernel", cause=one, launched_ns=start_ns + 5)
        b.span("logits processors", start_ns + 20, 10, parent=request, kind="scope")
        b.span("sampling", start_ns + 30, 60, parent=request, kind="scope")
    found = figures(b.build())
    assert (found["outside_model_ns"], found["steps"]) == (100, [{"name": "sampling", "time_ns": 80}])


def test_loops_with_no_inference_around_them_end_with_their_last_pass():
    found = figures(record_loops({}, {"batch": 3}, wrapped=False))
    assert (found["requests"], found["prompt_tokens"], found["output_tokens"]) == (2, 32, 80)
    assert found["outside_model_ns"] == 19 * SAMPLING_NS


def test_growth_is_found_in_the_layers_that_cause_it():
    profile = record_loops(
        {"tokens": 21}, {"prompt": 508, "tokens": 21}, {"prompt": 900, "tokens": 5, "batch": 8}
    )
    growth = figures(profile)["growth"]
    assert (growth["short"]["context"], growth["long"]["context"]) == (18, 518)
    assert growth["ns_per_token"] == BLOCKS * 100
    assert growth["long"]["flops"] - growth["short"]["flops"] == BLOCKS * 10 * 500
    assert growth["layers"] == [{"layer": "layers.*.attention", "repeats": BLOCKS, "growth_ns": 200_000}]
    assert "+40.0 us per 100; layers.*.attention" in " ".join(str(wlprof.report(profile)).split())


def test_no_growth_is_claimed_without_evidence():
    assert figures(record_loops({"tokens": 5}))["growth"] is None
    growth = figures(record_loops({"growth_ns": 0}))["growth"]
    assert (growth["ns_per_token"], growth["layers"]) == (None, [])


def test_a_machine_that_slows_every_layer_is_no_growth():
    profile = record_loops({"growth_ns": 0}, {"prompt": 40, "growth_ns": 0, "mlp_ns": 20_000})
    assert figures(profile)["growth"]["ns_per_token"] is None


def test_the_report_and_the_page_open_with_the_token_times(tmp_path):
    profile = record_loops({})
    labels = [line[:14].strip() for line in str(wlprof.report(profile)).splitlines()]
    assert labels[:4] == ["First token", "Per token", "Throughput", "Outside model"]
    wlprof.export(profile, page := tmp_path / "page.html")
    text = page.read_text()
    assert text.index("<span>First token</span><b>329 us</b>") < text.index("Inferences by name and phase")


@pytest.mark.parametrize("options", [{"where": {"tenant": "b"}}, {"skip": 1}])
def test_whole_requests_are_chosen(options):
    profile = record_loops({"tenant": "a"}, {"tenant": "b", "tokens": 7})
    assert figures(profile, **options)["output_tokens"] == 7
    kept = keep_selected(profile, options.get("skip", 0), Where.of(options.get("where")))
    assert figures(kept) == figures(profile, **options)


def test_one_phase_alone_has_no_token_times():
    profile = record_loops({}, {})
    kept = keep_selected(profile, 0, Where.of({"phase": "decode"}))
    for report in (wlprof.report(profile, where={"phase": "decode"}), wlprof.report(kept)):
        assert (report.to_dict()["inferences"], report.to_dict()["generation"]) == (38, None)


def test_a_large_folder_has_the_same_figures(tmp_path, monkeypatch):
    for place, prompt in enumerate((8, 300)):
        wlprof.save(record_loops({"prompt": prompt}), tmp_path / f"{place}.parquet")
    whole = wlprof.report(tmp_path).to_dict()
    monkeypatch.setattr(large_folder, "MOST_SPANS_IN_MEMORY", 0)
    by_file = wlprof.report(tmp_path).to_dict()
    assert "file_by_file" in [note["code"] for note in by_file["notes"]]
    assert by_file["generation"].pop("growth")["ns_per_token"] == pytest.approx(400)
    del whole["generation"]["growth"]
    assert by_file["generation"] == whole["generation"]
    assert [row["time_ns"] for row in by_file["rows"]] == [row["time_ns"] for row in whole["rows"]]


def test_a_comparison_has_both_sides_token_times(tmp_path):
    paths = [tmp_path / name for name in ("old.parquet", "new.parquet")]
    for path, growth_ns in zip(paths, (100, 1000), strict=True):
        wlprof.save(record_loops({"growth_ns": growth_ns}), path)
    comparison = wlprof.compare(*paths)
    found = json.loads(invoke("compare", *paths, "--format", "json").stdout)["generation"]
    assert found["new"]["per_token_ns"] - found["old"]["per_token_ns"] == BLOCKS * 900 * 18
    assert "53.2 us -> 118 us" in str(comparison)


def test_several_models_have_token_times_of_their_own(tmp_path):
    loops = {"name": "small"}, {"name": "large", "growth_ns": 1000}
    profile = record_loops(*loops)
    assert figures(profile)["by_model"] == [figures(record_loops(loop)) for loop in loops]
    text = " ".join(str(wlprof.report(profile)).split())
    assert re.findall(r"Requests 1 to (\w+):.*?Per token (\S+)", text) == [
        ("small", "53.2"),
        ("large", "118"),
    ]
    assert "small 53.2 us -> 53.2 us" in " ".join(str(wlprof.compare(profile, profile)).split())
    wlprof.export(profile, page := tmp_path / "page.html")
    assert "118 us" in page.read_text() and "85.6 us" not in text + page.read_text()
