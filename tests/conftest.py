"""Settings for every test, made before anything imports an engine."""

import atexit
import os
import shutil
import signal
import tempfile
import threading

import pytest
from hypothesis import HealthCheck, settings

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
if (
    "PYTEST_XDIST_WORKER" in os.environ
):  # threads that spin while they wait would take the other worker's core
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
# One cache for the suite and its subprocesses: each roof is measured once, and the home folder stays clean.
os.environ["WLPROF_CACHE_DIR"] = tempfile.mkdtemp(prefix="wlprof-tests-")
atexit.register(shutil.rmtree, os.environ["WLPROF_CACHE_DIR"], ignore_errors=True)
for name in [name for name in os.environ if name.startswith("OTEL_")]:
    del os.environ[name]  # a developer's own collector must never receive test data
# A background job inherits Ctrl-C ignored, and would pass that on to the commands that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_cmdline_main(config):
    """With -n, a file stays on one worker, so that its servers and costly fixtures are made once."""
    if getattr(config.option, "numprocesses", None) and config.option.dist == "no":
        config.option.dist, config.option.loadscopereorder = "loadfile", False


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """On several workers, files with slow tests go first, so that the quick ones even out the end."""
    if hasattr(config, "workerinput"):
        slow = {item.path for item in items if item.get_closest_marker("slow")}
        items.sort(key=lambda item: item.path not in slow)


@pytest.fixture(autouse=True)
def never_starved(monkeypatch):
    """Other tests share the cores, which must not change a report's notes and findings. Its own tests override this."""
    monkeypatch.setattr("wlprof.analysis.accounting.usage._STARVED", 2)


@pytest.fixture(autouse=True)
def no_thread_left_behind():
    """One of our threads that outlived its test would log into later ones, and outlive its use in a service."""
    before = set(threading.enumerate())
    yield
    for thread in set(threading.enumerate()) - before:
        if thread.name.startswith("wlprof-") and thread.name != "wlprof-scrape":  # it serves until exit
            thread.join(timeout=30)
            assert not thread.is_alive(), f"the test left the thread {thread.name} running"
