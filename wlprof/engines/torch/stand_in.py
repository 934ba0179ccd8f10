"""The function that stands in for `torch.nn.Module.__call__`. `_shortcut.c` takes the common cases from it.

Forward hooks would change what runs: they turn off the fused path of `TransformerEncoderLayer`, are pickled and
copied with their module, and are traced by the compiler.
"""

import functools
import importlib
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from typing import TYPE_CHECKING, Any

from wlprof.data.notes import Code
from wlprof.data.tables import Note
from wlprof.engines.torch.modules import LAUNCH_TIMES, Caller, Layer, Scope, Tree
from wlprof.engines.torch.private import (
    NO_BACKWARD_TASK,
    find_plain_call,
    hide_from_compiler,
    note_missing,
    probe_internals,
)
from wlprof.engines.torch.roots import RootCall, prepare_root_call
from wlprof.errors import first_line
from wlprof.recorder import capture, core
from wlprof.recorder.layout import FAILED, SKIPPED, UNSAMPLED

if TYPE_CHECKING:
    from wlprof.engines.torch.products import Tally

shortcut: Any = None
if core.COMPILED:  # like the recorder's core, it relies on the GIL
    with suppress(ImportError):
        shortcut = importlib.import_module("wlprof.engines.torch._shortcut")

Finder = Callable[[Any], Tree | None]
"""Gives the tree of a module that is called outside any other, if it is to be timed."""

UNTIMED = Caller(opaque=True)
_NO_SCOPE = nullcontext()

backward_hooks: list[Callable[[Any], Scope]] = []
"""Each is given a module that is called during a backward pass, and gives a scope to put around the call."""


class Position:
    """Where one thread is, among the modules."""

    __slots__ = ("caller", "on_move", "tally", "tree")

    def __init__(self) -> None:
        self.tree: Any = None
        self.caller: Caller | None = None
        """None outside a timed call."""
        self.tally: Tally | None = None
        """Is set while the caller's products are watched."""
        self.on_move: Callable[[Caller], None] | None = None
        """If it is set, it is given each module as its own code begins or resumes."""


class _Here(threading.local):
    def __init__(self) -> None:
        self.position = Position()


here = _Here()


@contextmanager
def timing(tree: Tree) -> Iterator[None]:
    """Under an `Interception`, the modules that this thread calls are timed as part of `tree`."""
    position = here.position
    outer = position.tree, position.caller
    try:
        position.tree, position.caller = tree, tree.top
        yield
    finally:
        position.tree, position.caller = outer
        _leave_notes(tree)


def _leave_notes(tree: Tree) -> None:
    for recording in capture.find_captures() if tree.notes else ():
        for note in tree.notes:
            if note is not LAUNCH_TIMES or not _has_device_times(recording, tree):
                recording.note(note)


def _has_device_times(recording: capture.Capture, tree: Tree) -> bool:
    """An inference that was not sampled has no times of any kind."""
    if not (tree.device or "cuda").startswith(("cuda", "cpu")):
        return False
    return (recording.follower is not None and recording.follower.is_timing) or not is_kept()


def is_kept() -> bool:
    """Whether any recording keeps the spans that begin here, or may yet."""
    lane = core.current_lane()
    while lane is not None and lane.position()[2] & SKIPPED == UNSAMPLED:
        lane = lane.under
    return lane is not None


def make_stand_in(torch: Any, original: Any, find_tree: Finder) -> Any:
    from wlprof.engines.torch.products import Tally, find_product_watch  # `import wlprof` must stay light

    internals, is_compiling, tensor_type = probe_internals(torch), torch.compiler.is_compiling, torch.Tensor
    is_traced = (
        torch.compiler.is_dynamo_compiling
    )  # a third of the cost of `is_compiling`, which export sets too
    compiler, tracer, backward_task = (
        internals.get_compiler,
        internals.is_tracing,
        internals.get_backward_task,
    )
    set_compiler = internals.set_compiler
    unwatched = note_missing(torch, "dispatch key", "attention and other functions have no FLOPs or bytes")

    def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        # The compiler must meet nothing of ours, and takes this for a constant as it traces.
        if is_traced():
            return original(self, *args, **kwargs)
        return call_module(self, args, kwargs)

    def call_any(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        position = here.position
        if (caller := position.caller) is not None and caller.opaque:
            if caller.compiled:
                return call_from_compiled(position, caller, module, args, kwargs)
            return original(module, *args, **kwargs)
        if compiler() is not None:  # a piece of a compiled function that was left to Python
            if caller is None:
                return original(module, *args, **kwargs)
            return call_from_compiled(position, caller, module, args, kwargs)
        if caller is None:
            # Nothing in a backward pass is an inference, though a checkpointed module runs again there.
            if backward_task() != NO_BACKWARD_TASK:
                with ExitStack() as scopes:
                    for hook in backward_hooks:
                        scopes.enter_context(hook(module))
                    return original(module, *args, **kwargs)
            if (
                not capture.is_recording()
                or is_compiling()
                or tracer()
                or (tree := find_tree(module)) is None
            ):
                return original(module, *args, **kwargs)
            return call_root(position, prepare_root_call(tree, module, args, kwargs))
        layer = caller.callees.get(id(module)) or position.tree.add(module, (args, kwargs), caller)
        return call_timed(position, caller, layer, original, module, args, kwargs, read_key(args, kwargs))

    def read_key(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Hashable:
        """A call's key in `Meter.by_first`."""
        first: Any = args[0] if args else next(iter(kwargs.values()), None)
        try:
            return (first.shape, first.dtype) if type(first) is tensor_type else None
        except RuntimeError:  # a nested tensor
            return None

    def call_root(position: Position, root: RootCall) -> Any:
        """It does what `timing` does without the cost of a generator: the device is idle until this has run."""
        tree, outer_tree = root.tree, position.tree
        with _enter_all(root.around), root.inference, _enter_all(root.inside):
            try:
                position.tree = tree
                position.caller = tree.top if root.enters_unsampled or is_kept() else UNTIMED
                return call_module(root.module, root.args, root.kwargs)
            finally:
                position.tree, position.caller = outer_tree, None
                _leave_notes(tree)

    def call_from_compiled(position: Position, caller: Caller, module: Any, args: Any, kwargs: Any) -> Any:
        """For a module around a graph break. The compiler is off for our own code, and on again for the module's."""
        paused = set_compiler(None)
        try:
            if (layer := position.tree.find_left_to_python(module, (args, kwargs), caller)) is not None:
                run = functools.partial(resume_compiler, paused)
                return call_timed(position, caller, layer, run, module, args, kwargs, None)
        finally:
            set_compiler(paused)
        return original(module, *args, **kwargs)

    def resume_compiler(paused: object, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        try:
            set_compiler(paused)
            return original(module, *args, **kwargs)
        finally:
            set_compiler(None)

    def call_timed(
        position: Position,
        caller: Caller,
        layer: Layer,
        run: Any,
        module: Any,
        args: Any,
        kwargs: Any,
        key: Hashable,
    ) -> Any:
        """Calls `run` with the module and its arguments. Counts the costs, unless those of an equal call are known."""
        if is_compiling():
            return run(module, *args, **kwargs)
        meter, outer, inputs = layer.meter, position.tally, None
        if (scope := layer.scope or meter.by_first.get(key)) is None:
            try:
                scope = meter.by_inputs.get(inputs := meter.describe_inputs(args, kwargs))
            except Exception:  # a tensor's subclass may do anything, and a symbolic size cannot be hashed
                scope = meter.plain
        tally = Tally() if scope is None and meter.watches else None
        if tally is not None and watch is None:
            capture.note(unwatched)
            tally = None
        try:
            position.caller, position.tally = layer, tally
            if position.on_move is not None:
                position.on_move(layer)
            if watch is not None and tally is not outer:
                watch.switch(tally)
            if scope is not None:
                with scope:
                    return run(module, *args, **kwargs)
            # The costs are known only afterwards, so the span is written as another event than it began as.
            begun = written = meter.plain
            lanes, flags = capture.list_lanes(), FAILED
            try:
                for lane in lanes:
                    lane.begin(begun, 0, lanes, None)
                result = run(module, *args, **kwargs)
                flags = 0
                try:
                    written = meter.count(module, None if layer.notes else key, inputs, result, tally)
                except Exception as error:  # measurements are worth more than their costs
                    capture.note(_note_failure(error))
                return result
            finally:
                for lane in lanes:
                    lane.end(begun, flags, lanes, written)
        finally:
            position.caller, position.tally = caller, outer
            if watch is not None and (tally is not None or outer is not None):
                watch.switch(outer)
            if position.on_move is not None:
                position.on_move(caller)
            for note in layer.notes:  # only now is it known whether a compiled module is one block
                capture.note(note)

    # Compiled as a frame of its own, `call` would make all models share one cache, and its limit.
    for ours in (call, call_any, call_from_compiled):
        hide_from_compiler(torch, ours.__code__)
    # Only after that has worked, as a watch that fails is never tried again.
    watch = find_product_watch(torch)
    call_module: Any = call_any
    if shortcut is not None:
        set_key, plain = watch.set_key if watch else None, find_plain_call(torch, original)
        call_module = shortcut.make_shortcut(
            call_any, original, here, compiler, tensor_type, set_key, tracer, *plain
        )
    return call


def _enter_all(scopes: list[Scope]) -> Scope:
    """For a `with` statement, which leaves them again."""
    if not scopes:
        return _NO_SCOPE
    with ExitStack() as entered:
        for scope in scopes:
            entered.enter_context(scope)
        return entered.pop_all()


def _note_failure(error: Exception) -> Note:
    message = (
        f"Counting FLOPs and bytes failed ({first_line(error)}), so some are missing. Times are not affected."
    )
    return Note(Code.COUNTING_FAILED, message)
