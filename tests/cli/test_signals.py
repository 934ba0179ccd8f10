"""Whichever signal stops a command, it keeps what was measured and leaves no process or file behind."""

import json
import os
import signal
import subprocess
import sys
import time
from pkgutil import resolve_name
from types import SimpleNamespace

import pytest

import wlprof
from tests.support.cli import NEVER_STARVED, command, invoke, saved, small_model
from wlprof.harness import interrupts

# Under nohup a command inherits SIGHUP ignored.
DEFAULT_SIGNALS = """
import signal
signal.signal(signal.SIGHUP, signal.SIG_DFL)
"""
SIGNAL_AT = """
import contextlib, importlib, os
def advance(done, total):
    if done == {at}:
        os.kill(os.getpid(), {number})
importlib.import_module("wlprof.cli.{name}").progress_bar = lambda label: contextlib.nullcontext(advance)
"""
# Windows can send a process no signal but the one that kills it.
AS_ON_WINDOWS = """
import subprocess
send = subprocess.Popen.send_signal
def send_only_kill(process, number):
    assert number == signal.SIGKILL
    send(process, number)
subprocess.Popen.send_signal = send_only_kill
"""
ENDLESS = ("--warmup=0", "--iterations=1000000")


@pytest.fixture
def scratch(tmp_path):
    (folder := tmp_path / "scratch").mkdir()
    return folder


def stop(scratch, name, *arguments, number, at):
    prelude = NEVER_STARVED + DEFAULT_SIGNALS + AS_ON_WINDOWS
    prelude += SIGNAL_AT.format(at=at, number=int(number), name=name)
    return subprocess.run(
        command(name, *arguments, prelude=prelude),
        env=os.environ | {"TMPDIR": str(scratch)},
        capture_output=True,
        text=True,
        timeout=300,
    )


def signal_inside(monkeypatch, target, original, number=signal.SIGTERM, times=1):
    def signalled(*args, **kwargs):
        for _ in range(times):
            signal.raise_signal(number)
        return original(*args, **kwargs)

    monkeypatch.setattr(target, signalled)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("number", "processes", "engine"),
    [
        (signal.SIGINT, 1, "wlprof"),
        (signal.SIGINT, 3, "wlprof"),
        (signal.SIGTERM, 1, "onnxruntime"),
        (signal.SIGTERM, 3, "onnxruntime"),
        (signal.SIGHUP, 2, "wlprof"),
    ],
)
def test_a_signal_keeps_the_finished_iterations(tmp_path, scratch, number, processes, engine):
    output = tmp_path / "run.parquet"
    options = f"--engine={engine}", "--format=json", "-o", output, f"--processes={processes}", *ENDLESS
    result = stop(scratch, "run", saved(small_model(), tmp_path), *options, number=number, at=10)
    assert result.returncode == 128 + number, result.stderr
    assert "Interrupted after" in result.stderr
    report = json.loads(result.stdout)
    assert 10 <= report["inferences"] < 1000000
    assert wlprof.report(output).to_dict() == report
    assert not list(scratch.glob("wlprof*"))


@pytest.mark.slow
def test_sigterm_keeps_the_finished_rounds_of_a_comparison(tmp_path, scratch):
    model, page = saved(small_model(), tmp_path), tmp_path / "change.html"
    options = "--engine=wlprof", "--warmup=0", "--iterations=3", "--format=json", "-o", page
    result = stop(scratch, "compare", model, model, *options, number=signal.SIGTERM, at=7)
    assert result.returncode == 143, result.stderr
    assert "interrupted" in [note["code"] for note in json.loads(result.stdout)["notes"]]
    assert page.exists()
    assert not list(scratch.glob("wlprof*"))


def test_a_worker_that_is_still_loading_is_not_waited_for(tmp_path, scratch, monkeypatch):
    """This one takes no orders, as when an engine's own code loads a model."""
    start, started = subprocess.Popen, []

    def start_loading(_, **options):
        started.append(start([sys.executable, "-c", "import time; time.sleep(60)"], **options))
        signal.raise_signal(signal.SIGTERM)
        return started[-1]

    model = saved(small_model(), tmp_path)
    monkeypatch.setattr("tempfile.tempdir", str(scratch))
    monkeypatch.setattr(
        "wlprof.harness.workers.subprocess", SimpleNamespace(Popen=start_loading, PIPE=subprocess.PIPE)
    )
    assert invoke("run", model, "--processes=2").exit_code == 143
    assert [worker.returncode for worker in started] == [-signal.SIGKILL]
    assert not list(scratch.iterdir())


@pytest.mark.slow
def test_the_worker_of_a_killed_command_ends_and_removes_its_folder(tmp_path, scratch):
    options = "--engine=wlprof", "--processes=2", *ENDLESS
    result = stop(scratch, "run", saved(small_model(), tmp_path), *options, number=signal.SIGKILL, at=3)
    assert result.returncode == -signal.SIGKILL
    deadline_s = time.monotonic() + 300
    while list(scratch.glob("wlprof*")):  # removing it is the last thing that the worker does
        assert time.monotonic() < deadline_s
        time.sleep(0.05)


@pytest.mark.parametrize("step", ["wlprof.harness.driver.add_costs", "wlprof.data.parquet.write_to"])
def test_a_signal_after_the_last_iteration_waits_for_the_report_and_the_file(tmp_path, monkeypatch, step):
    signal_inside(monkeypatch, step, resolve_name(step), times=2)  # as `timeout` sends it
    model, output = saved(small_model(), tmp_path), tmp_path / "run.parquet"
    result = invoke("run", model, "--iterations=3", "--peaks=skip", "--format=json", "-o", output)
    assert result.exit_code == 143
    assert json.loads(result.stdout)["inferences"] == wlprof.report(output).to_dict()["inferences"] == 3


@pytest.mark.parametrize("name", ["run.otlp.json", "report.html"])
def test_sigterm_during_an_export_leaves_the_earlier_file_and_no_other(tmp_path, scratch, monkeypatch, name):
    wlprof.save(wlprof.run(small_model(), iterations=2, peaks="skip"), profile := tmp_path / "run.parquet")
    (output := scratch / name).write_text("earlier")
    signal_inside(monkeypatch, "os.fsync", os.fsync)
    result = invoke("export", profile, "-o", output)
    assert (result.exit_code, result.stderr) == (143, "interrupted\n")
    assert [(path, path.read_text()) for path in scratch.iterdir()] == [(output, "earlier")]


def test_an_error_that_a_library_makes_of_the_signal_is_no_traceback(monkeypatch):
    def load_library(*args, **kwargs):
        try:
            signal.raise_signal(signal.SIGTERM)
        except KeyboardInterrupt as error:
            raise ImportError("initialization failed") from error

    monkeypatch.setattr(wlprof, "report", load_library)
    result = invoke("report", "run.parquet")
    assert (result.exit_code, result.stderr) == (143, "interrupted (initialization failed)\n")


def test_only_a_second_ctrl_c_breaks_a_hold():
    with interrupts.catching() as caught:
        interrupts.hold()
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGTERM):
            caught.receive(number, None)
        with pytest.raises(KeyboardInterrupt):
            caught.receive(signal.SIGINT, None)
        with pytest.raises(KeyboardInterrupt):
            interrupts.allow()
    assert caught.exit_code == 130
    interrupts.allow()  # the next command starts afresh


def test_an_ignored_signal_stays_ignored_and_handlers_come_back():
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN), signal.getsignal(signal.SIGTERM)
    try:
        with interrupts.catching():
            assert signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
        assert signal.getsignal(signal.SIGTERM) == before[1]
    finally:
        signal.signal(signal.SIGHUP, before[0])
