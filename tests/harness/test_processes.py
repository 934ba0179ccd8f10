import os

import numpy as np
import pytest

import wlprof
from tests.support.cli import small_model
from wlprof.harness import workers
from wlprof.harness.alternating import Alternation
from wlprof.harness.job import make_job
from wlprof.runtime import BackendOptions
from wlprof.runtime.backends.cpu_ref import CpuRef


def run(**options):
    return wlprof.run(small_model(batch=None), **{"engine": "wlprof", "backends": ["CpuRef"]} | options)


def test_warm_up_and_the_unprofiled_pass_are_not_counted():
    steps = []
    profile = run(shapes={"x": (1, 4)}, warmup=2, iterations=3, progress=lambda *step: steps.append(step))
    report = wlprof.report(profile).to_dict()
    assert steps == [(done, 5) for done in range(1, 6)]
    assert [row["calls"] for row in report["rows"]] == [report["inferences"]] * 3 == [3] * 3
    assert profile.spans.warmup.sum() >= 2 * 4
    (process,) = profile.processes
    assert report["overhead"] == np.median(np.divide(process.profiled_ns, process.unprofiled_ns))


def test_a_backend_object_cannot_go_to_workers():
    with pytest.raises(wlprof.Error, match="processes=1"):
        run(backends=[CpuRef(BackendOptions(threads=1))], processes=2)


@pytest.mark.slow
def test_each_worker_runs_every_iteration():
    x = np.ones((5, 4), np.float32)
    profile = run(inputs=x, shapes={"x": np.array(x.shape)}, processes=2, iterations=3, check=True)
    assert len({os.getpid(), *(process.pid for process in profile.processes)}) == 3
    assert {process.attributes["inputs"] for process in profile.processes} == {"x=5x4"}
    report = wlprof.report(profile).to_dict()
    assert [row["calls"] for row in report["rows"]] == [6] * 3
    assert [note["code"] for note in report["notes"]] == ["check_passed"]


@pytest.mark.slow
def test_a_workers_error_arrives_whole():
    with pytest.raises(wlprof.Error, match="^small: input 'x' has dynamic shape .* --shape x=1x4"):
        run(processes=2)


@pytest.mark.slow
@pytest.mark.parametrize("finished", [0, 1])
def test_a_crashed_worker_is_reported_and_costs_no_finished_one(monkeypatch, finished):
    follow, started = workers._follow, []

    def killing(worker, *rest):
        if len(started) == finished:
            worker.process.kill()
        started.append(worker)
        return follow(worker, *rest)

    monkeypatch.setattr(workers, "_follow", killing)
    if finished:
        profile = run(shapes={"x": (1, 4)}, processes=3, iterations=2)
        assert wlprof.report(profile).to_dict()["inferences"] == 2
        assert "crashed (signal 9" in profile.notes[-1].message
    else:
        with pytest.raises(wlprof.Error, match=r"crashed \(signal 9"):
            run(shapes={"x": (1, 4)}, processes=3)


@pytest.mark.slow
@pytest.mark.parametrize(("warmup", "early"), [(1, False), (2, True)])
def test_no_worker_imports_or_loads_while_another_is_timed(monkeypatch, warmup, early):
    follow, loading_ahead = workers._follow, []

    def following(worker, _progress, lineup):
        seen = []
        result = follow(worker, lambda: seen.append({(w.last, w.has_job) for w in lineup._waiting}), lineup)
        assert len(seen) == warmup + 2
        assert all(others <= {(workers._READY, False)} for others in seen[:-1])
        loading_ahead.append(any(has_job for _, has_job in seen[-1]))
        return result

    monkeypatch.setattr(workers, "_follow", following)
    job = make_job(small_model(), warmup=warmup, iterations=2, threads=1)
    sides = Alternation([job, job], None).extend_to(2)
    assert [[len(p.unprofiled_ns) for p in side.processes] for side in sides] == [[2, 2]] * 2
    assert loading_ahead == [False, False, early, False]  # only once the first round has shown that they fit


@pytest.mark.parametrize(
    ("engine", "given", "passed"),
    [("onnxruntime", None, "4"), ("onnxruntime", "9", "9"), ("wlprof", None, None)],
)
def test_blas_is_told_to_sleep_only_where_it_is_not_measured(monkeypatch, engine, given, passed):
    def refuse(*_, env, **__):
        raise wlprof.Error(f"got {env.get('OPENBLAS_THREAD_TIMEOUT')}")

    monkeypatch.delenv("OPENBLAS_THREAD_TIMEOUT", raising=False)
    if given:
        monkeypatch.setenv("OPENBLAS_THREAD_TIMEOUT", given)
    job = make_job(small_model(), engine=engine)
    monkeypatch.setattr(workers.subprocess, "Popen", refuse)
    with pytest.raises(wlprof.Error, match=f"got {passed}"):
        workers.run_in_worker(job, lambda: None)
