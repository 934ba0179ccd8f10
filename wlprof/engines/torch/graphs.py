"""Tells the CUDA clock when PyTorch captures a graph, and makes each replay of a model's graph an inference."""

import functools
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from wlprof.data.notes import Code
from wlprof.data.tables import Note
from wlprof.engines.torch.private import NO_BACKWARD_TASK, probe_internals, wrapped
from wlprof.errors import Error
from wlprof.recorder import blocks, capture, cuda
from wlprof.recorder.events import Inference

_inferences: "weakref.WeakKeyDictionary[Any, Inference]" = weakref.WeakKeyDictionary()
"""By graph, the call of a model that it holds."""

_UNMARKED_REPLAY = Note(
    Code.UNMARKED_REPLAY,
    "A CUDA graph was replayed outside any inference or event, and wlprof saw no model's call in its capture, "
    "so its replays are no inferences. Put a wlprof.inference around each.",
)


class _Here(threading.local):
    capture: ExitStack | None = None


here = _Here()


@contextmanager
def watch_graphs(torch: Any) -> Iterator[None]:
    with ExitStack() as undo:
        if torch.version.cuda and cuda.buffers is not None:
            for name, wrap in (
                ("capture_begin", _wrap_begin),
                ("capture_end", _wrap_end),
                ("replay", functools.partial(_wrap_replay, probe_internals(torch).get_backward_task)),
            ):
                undo.enter_context(wrapped(torch.cuda.CUDAGraph, name, wrap))
        yield


@contextmanager
def _capturing(graph: Any) -> Iterator[None]:
    from wlprof.recorder.cuda import clock, graphs

    with graphs.capturing(clock.find_clock(), graph) as captured:
        yield
    if captured.inference is not None:
        _inferences[graph] = captured.inference


def _wrap_begin(original: Callable[..., Any]) -> Callable[..., Any]:
    def capture_begin(graph: Any, /, *args: Any, **kwargs: Any) -> Any:
        with ExitStack() as scopes:
            try:
                scopes.enter_context(_capturing(graph))
            except Error as error:
                capture.note(
                    Note(Code.GRAPH_KERNELS, f"A CUDA graph's kernels will have no modules: {error}.")
                )
                scopes.enter_context(capture.paused())  # nothing runs during a capture, so it is no inference
            result = original(graph, *args, **kwargs)
            here.capture = scopes.pop_all()
        return result

    return capture_begin


def _wrap_end(original: Callable[..., Any]) -> Callable[..., Any]:
    def capture_end(graph: Any, /, *args: Any, **kwargs: Any) -> Any:
        scopes, here.capture = here.capture, None
        with scopes or ExitStack():
            return original(graph, *args, **kwargs)

    return capture_end


def _wrap_replay(get_backward_task: Callable[[], int], original: Callable[..., Any]) -> Callable[..., Any]:
    def replay(graph: Any, /) -> Any:
        if blocks.is_in_inference():
            return original(graph)
        if (inference := _inferences.get(graph)) is not None:
            with inference:
                return original(graph)
        if get_backward_task() == NO_BACKWARD_TASK:  # a backward pass belongs to its training step
            for lane in capture.list_lanes():
                if not lane.open_scopes():
                    lane.capture.note(_UNMARKED_REPLAY)
        return original(graph)

    return replay
