"""The private parts of PyTorch that timing modules needs. Each is probed before anything is patched."""

import functools
import operator
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from wlprof.data.notes import Code
from wlprof.data.tables import Note
from wlprof.errors import Error, first_line

NO_BACKWARD_TASK = -1


@dataclass(frozen=True)
class Internals:
    get_compiler: Callable[[], object]
    """Gives None, except inside a compiled function."""
    set_compiler: Callable[[object], object]
    """Takes what `get_compiler` gave, or None to keep the compiler from what runs next. Returns the one before."""
    is_tracing: Callable[[], object]
    get_backward_task: Callable[[], int]
    notes: tuple[Note, ...]
    """One for each part that is missing, and that we can do without."""


def probe_internals(torch: Any) -> Internals:
    """Raises `Error` if modules cannot be timed without changing what `torch.compile` does."""
    try:
        frames = torch._C._dynamo.eval_frame
        get_compiler, set_compiler = frames.get_eval_frame_callback, frames.set_eval_frame
        if not ((compiler := get_compiler()) is None or callable(compiler)):
            raise TypeError(f"get_eval_frame_callback gave {compiler!r}")
    except Exception as error:
        raise _refuse(torch, error) from error
    notes = []
    get_backward_task = find_function(torch, "_C._current_graph_task_id", int)
    if get_backward_task is None:
        effect = "a checkpointed module's second run, in the backward pass, counts as an inference"
        notes.append(note_missing(torch, "_current_graph_task_id", effect))
    if not hasattr(torch.nn.Module, "_compiled_call_impl"):
        effect = (
            "a module on which .compile() was called is not recognised, and those inside it may have no rows"
        )
        notes.append(note_missing(torch, "_compiled_call_impl", effect))
    # The public function gives the same answer, more slowly.
    is_tracing = find_function(torch, "_C._get_tracing_state", type(None)) or torch.jit.is_tracing
    get_backward_task = get_backward_task or (lambda: NO_BACKWARD_TASK)
    return Internals(get_compiler, set_compiler, is_tracing, get_backward_task, tuple(notes))


class PlainCall(NamedTuple):
    """What PyTorch checks before it calls a module's `forward` and nothing else."""

    call_impl: Callable[..., Any] | None = None
    """The method that makes the checks. None if they are not known."""
    own_hooks: tuple[str, ...] = ()
    """Attributes of the module that must be empty."""
    global_hooks: tuple[str, ...] = ()
    """Likewise among that method's globals."""


def find_plain_call(torch: Any, original: Any) -> PlainCall:
    """`original` is the `__call__` in force. It must be PyTorch's own, and its code must read no other names than
    it does in the versions that we know. So a new kind of hook, or another library's wrapper, is never skipped."""
    own = ("_backward_hooks", "_backward_pre_hooks", "_forward_hooks", "_forward_pre_hooks")
    shared = tuple(f"_global{own[place]}" for place in (1, 0, 2, 3))
    # It calls `set` first if it has found a hook.
    known = ("torch", "_C", "_get_tracing_state", "_slow_forward", "forward", *own, *shared, "set")
    with suppress(AttributeError):
        call_impl = torch.nn.Module._call_impl
        if (
            original is torch.nn.Module._wrapped_call_impl
            and original.__code__.co_names == ("_compiled_call_impl", "_call_impl")
            and type(call_impl) is FunctionType
            and call_impl.__code__.co_names[: len(known)] == known
        ):
            return PlainCall(call_impl, own, shared)
    return PlainCall()


def hide_from_compiler(torch: Any, code: CodeType) -> None:
    """The compiler then never makes a frame of its own of this code. It still compiles what that calls."""
    try:
        frames = torch._C._dynamo.eval_frame
        action = frames._FrameAction
        frames.set_code_exec_strategy(code, frames._FrameExecStrategy(action.SKIP, action.DEFAULT))
    except Exception as error:
        raise _refuse(torch, error) from error


def find_function(torch: Any, path: str, result_type: type) -> Callable[[], Any] | None:
    """The function at this path under `torch`, if it exists, takes no argument and now gives that type."""
    try:
        function: Callable[[], Any] = operator.attrgetter(path)(torch)
        return function if isinstance(function(), result_type) else None
    except Exception:
        return None


def count_compiled_graphs() -> int | None:
    """In this process so far. None if PyTorch does not tell."""
    if (dynamo := sys.modules.get("torch._dynamo.utils")) is None:
        return 0
    try:
        return int(dynamo.counters["stats"]["unique_graphs"])  # both levels have defaults
    except Exception:
        return None


@contextmanager
def wrapped(owner: Any, name: str, wrap: Callable[[Any], Any]) -> Iterator[None]:
    """Replaces a function. If another library wraps ours meanwhile, ours stays under that."""
    original = getattr(owner, name)
    setattr(owner, name, ours := functools.wraps(original)(wrap(original)))
    try:
        yield
    finally:
        if getattr(owner, name) is ours:
            setattr(owner, name, original)


def note_missing(torch: Any, part: str, effect: str) -> Note:
    return Note(
        Code.LIBRARY_CHANGED, f"PyTorch {torch.__version__} has no {part} that wlprof can use, so {effect}."
    )


def _refuse(torch: Any, error: Exception) -> Error:
    return Error(
        f"PyTorch {torch.__version__} has changed a private part of its compiler ({first_line(error)}), so wlprof "
        "cannot time modules without disturbing torch.compile. Update wlprof, or use PyTorch 2.11 to 2.13."
    )
