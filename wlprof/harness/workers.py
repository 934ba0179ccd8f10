"""Runs a job in fresh processes, one after another, so that they do not compete.

A worker is `python -m wlprof.harness.worker FOLDER ENGINE`. Unlike multiprocessing, that neither imports the
user's script again nor needs pickle. It reads the job from FOLDER. On its stdout it sends a byte when its imports are
done, a byte for each iteration, and then its result, which so needs no room on a disk. It waits for a go on its stdin
before it reads the job, and again after its first iteration. It stops when its stdin gets any other byte or ends: that
works on Windows, which has no signal to send, and when the parent is killed outright.
"""

import _thread
import io
import itertools
import json
import os
import pkgutil
import re
import shutil
import signal
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx

from wlprof.data import parquet
from wlprof.data.notes import Code
from wlprof.data.profile import Profile, merge, with_notes
from wlprof.data.scratch import temporary_folder
from wlprof.data.tables import Note
from wlprof.engines import ENGINES, MODULE, model_kind
from wlprof.errors import CheckError, Error
from wlprof.harness import interrupts
from wlprof.harness.driver import run_job
from wlprof.harness.job import Job, Progress

_READY, _TICK, _RESULT = b"+", b".", b"\0"
_GO, _STOP = b">", b"!"
_SLEEPING_BLAS = {"OPENBLAS_THREAD_TIMEOUT": "4"}  # or its threads spin for 0.1 s as NumPy is imported
_CALL = re.compile(r'File "(.*)", line (\d+) in (.*)')


@dataclass
class _Worker:
    job: Job
    folder: Path
    process: "subprocess.Popen[bytes]"
    cleanup: ExitStack
    """Ends the process and removes the folder."""
    last: bytes | None = None
    """The last byte that it reported before its result."""
    has_job: bool = False

    @property
    def can_pause(self) -> bool:
        """After its first warm-up, as the second makes it warm again."""
        return self.job.warmup >= 2

    def begin(self) -> None:
        """Lets it load its model and run the first iteration, unless it already may."""
        if not self.has_job:
            _write_job(self.job, self.folder)
            self.has_job = True
            self.tell(_GO if self.can_pause else _GO * 2)

    def read_report(self) -> bool:
        """Waits for the next one. False if only the result is left."""
        assert self.process.stdout is not None
        if self.last not in (_RESULT, b""):
            self.last = self.process.stdout.read(1)
        return self.last not in (_RESULT, b"")

    def wait_until_ready(self) -> None:
        if self.last is None:
            self.read_report()

    def tell(self, order: bytes) -> None:
        assert self.process.stdin is not None
        with suppress(OSError):  # it has just ended
            os.write(self.process.stdin.fileno(), order)


class Lineup:
    """Workers for a series of jobs, each started early, so that its imports take none of the user's time.

    A worker imports and loads only while no run is timed, and sleeps otherwise.
    """

    def __init__(self, jobs: Iterable[Job]) -> None:
        self.loads_early = False
        """A worker may load its model while the one before, which still has its own, works out its result."""
        self._jobs = deque(jobs)
        self._waiting: deque[_Worker] = deque()

    def use_lull(self) -> None:
        """Call it when the running worker has timed its last run."""
        if self.loads_early and self._waiting and self._waiting[0].can_pause:
            with suppress(Error, OSError):  # it is tried again in its turn
                self._waiting[0].begin()
        self._start_next()

    def _start_next(self) -> None:
        if self._jobs:
            interrupts.hold()  # until there is a worker to stop and a folder to remove
            self._waiting.append(_start_worker(self._jobs.popleft()))

    def take(self) -> _Worker:
        """The next job's worker, with the one after it on its way."""
        while len(self._waiting) < 2 and self._jobs:
            self._start_next()
        return self._waiting.popleft()

    def wait_until_quiet(self) -> None:
        for worker in self._waiting:
            worker.wait_until_ready()

    def close(self) -> None:
        while self._waiting:
            self._waiting.pop().cleanup.close()


def run_in_workers(job: Job, progress: Progress) -> Profile:
    """Ctrl-C, or a worker that fails after others have finished, keeps what was measured, with a note."""
    profiles: list[Profile] = []
    processes = job.processes
    code, cause = Code.INTERRUPTED, ""
    try:
        while len(profiles) < processes:
            own = replace(job, check=False, tries_one_thread=False) if profiles else job
            profiles.append(run_in_worker(own, progress))
            if any(note.code == Code.INTERRUPTED for note in profiles[-1].notes):
                break
    except KeyboardInterrupt:
        if not profiles:
            raise
    except Error as error:
        if not profiles:
            raise
        code, cause = Code.WORKER_FAILED, f" {error}"
    merged = merge(profiles)
    if len(profiles) == processes:
        return merged
    return with_notes(merged, [Note(code, f"Only {len(profiles)} of {processes} processes ran.{cause}")])


def run_in_worker(job: Job, progress: Progress, lineup: Lineup | None = None) -> Profile:
    """`job` is the next of `lineup`, if there is one.

    Afterwards a signal waits, as there is a result to lose: see `interrupts`.
    """
    interrupts.allow()
    interrupts.hold()
    lineup = lineup or Lineup([job])
    worker = lineup.take()
    with worker.cleanup:
        if not worker.can_pause:
            lineup.wait_until_quiet()
        worker.begin()
        result, interrupted = _follow(worker, progress, lineup)
        if result.startswith(parquet.MAGIC) and result.endswith(parquet.MAGIC):
            profile, _ = parquet.read_from(io.BytesIO(result))
            late = interrupted and not any(note.code == Code.INTERRUPTED for note in profile.notes)
            return with_notes(profile, [Note(Code.INTERRUPTED, "Interrupted.")] if late else [])
        if interrupted:
            raise KeyboardInterrupt
        if result and worker.process.returncode in (Error.exit_code, CheckError.exit_code):
            kind = CheckError if worker.process.returncode == CheckError.exit_code else Error
            raise kind(json.loads(result))
        last_words = _find_last_words((worker.folder / "stderr").read_text(errors="replace"))
        code = worker.process.returncode
        ending = f"signal {-code}, {signal.strsignal(-code)}" if code < 0 else f"exit code {code}"
        raise Error(f"{job.name}: the worker process crashed ({ending}). {last_words}".strip())


def _find_last_words(stderr: str) -> str:
    """Its last line before a crash, and the innermost call of the stack that `faulthandler` then printed."""
    said, _, stack = stderr.partition("Fatal Python error: ")
    call = _CALL.search(stack)
    where = f"It died in {call[3]} ({call[1]}, line {call[2]}). " if call else ""
    return where + said.strip().rpartition("\n")[2]


def _start_worker(job: Job) -> _Worker:
    with ExitStack() as cleanup:
        folder = cleanup.enter_context(temporary_folder())
        defaults = {} if ENGINES[job.engine].uses_blas else _SLEEPING_BLAS
        with (folder / "stderr").open("wb") as stderr:
            process = subprocess.Popen(
                # -P keeps the user's folder off its path.
                [sys.executable, "-P", "-m", "wlprof.harness.worker", folder, job.engine],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=stderr,
                # What a crashed worker leaves goes with the folder.
                env={**defaults, **os.environ, "TMPDIR": str(folder)},
                # A terminal's Ctrl-C reaches only us. The first is for POSIX, and the second for Windows.
                start_new_session=True,
                creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
            )
        cleanup.enter_context(process)
        cleanup.callback(process.kill)
        return _Worker(job, folder, process, cleanup.pop_all())


def _follow(worker: _Worker, progress: Progress, lineup: Lineup) -> tuple[bytes, bool]:
    """Waits for the worker's result, and tells whether it was interrupted. A second Ctrl-C ends it at once."""
    assert worker.process.stdout is not None
    job, done, interrupted = worker.job, 0, False
    try:
        with interrupts.allowed():
            worker.wait_until_ready()
            while worker.read_report():
                if (done := done + 1) == 1:
                    lineup.wait_until_quiet()
                    worker.tell(_GO)
                if done == job.warmup + job.iterations and not job.tries_one_thread:
                    lineup.use_lull()
                    interrupts.allow()
                progress()
    except KeyboardInterrupt:
        worker.tell(_STOP)
        interrupted = True
        if not done or job.errand:  # there is nothing to keep, and a model can take minutes to load
            worker.process.kill()
    result = worker.process.stdout.read()
    worker.process.wait()
    return (result if worker.last == _RESULT else result.partition(_RESULT)[2]), interrupted


def explain_unsendable(job: Job) -> str | None:
    """Why the job can run only in this process, and what to do about it. None if a worker can run it."""
    if not all(isinstance(backend, str) for backend in job.backends or ()):
        return "a Backend object cannot be sent to a worker process. List names, or use processes=1."
    if model_kind(job.model) == MODULE:
        return "a PyTorch module cannot be sent to a worker process. Use processes=1."
    if not isinstance(job.inputs, dict):
        return "only arrays can be sent to a worker process as its inputs. Give them by name."
    return None


def _write_job(job: Job, folder: Path) -> None:
    if why := explain_unsendable(job):
        raise Error(why)
    if isinstance(model := job.model, onnx.ModelProto):
        onnx.save(job.model, model := folder / "model.onnx")
    for place, value in enumerate(job.inputs.values()):
        for part, each in enumerate(value if isinstance(value, list) else [value]):
            array = np.asarray(each)
            array = array.astype(str) if array.dtype.hasobject else array
            np.save(saved := io.BytesIO(), array, allow_pickle=False)
            # NumPy would not say that the disk is full.
            (folder / f"{place}.{part}.npy").write_bytes(saved.getbuffer())
    lengths = {name: len(value) if isinstance(value, list) else None for name, value in job.inputs.items()}
    fields = vars(job) | {"model": os.fspath(model), "inputs": lengths}
    (folder / "job.json").write_text(json.dumps(fields))


def work(folder: Path, engine: str) -> int:
    """What a worker does. It returns the exit code."""
    # What a library prints must not pass for progress. And on Windows a library cannot load while stdin is read.
    orders, reports = os.dup(0), os.dup(1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # in case the parent ignores it

    def send(data: bytes) -> None:
        try:
            with open(reports, "wb", closefd=False) as pipe:
                pipe.write(data)
        except OSError:  # the parent was killed, so the folder is ours to remove
            shutil.rmtree(folder, ignore_errors=True)
            os._exit(1)

    go, ticks = threading.Semaphore(0), itertools.count()

    def tick() -> None:
        send(_TICK)
        if not next(ticks):
            go.acquire()

    with interrupts.catching() as caught:
        try:
            threading.Thread(target=_obey, args=[orders, go], name="wlprof-orders", daemon=True).start()
            with suppress(Exception):  # the job meets it again, and explains it
                pkgutil.resolve_name(ENGINES[engine].location)
            send(_READY)
            go.acquire()
            profile = run_job(_read_job(folder), tick)
            parquet.write_to(profile, file := io.BytesIO())
            result, code = file.getvalue(), 0
        except KeyboardInterrupt:
            result, code = b"", caught.exit_code
        except Error as error:
            result, code = json.dumps(str(error)).encode(), error.exit_code
        interrupts.hold()
        send(_RESULT + result)
    return code


def _obey(orders: int, go: threading.Semaphore) -> None:
    while os.read(orders, len(_GO)) == _GO:
        go.release()
    _thread.interrupt_main(signal.SIGTERM)  # calls the handler, and sends no signal
    go.release(2)  # so that no wait outlasts the stop


def _read_job(folder: Path) -> Job:
    fields = json.loads((folder / "job.json").read_text())
    inputs = {}
    for place, (name, length) in enumerate(fields["inputs"].items()):  # only a sequence has a length
        parts = [np.load(folder / f"{place}.{part}.npy") for part in range(1 if length is None else length)]
        inputs[name] = parts[0] if length is None else parts
    return Job(**fields | {"inputs": inputs})
