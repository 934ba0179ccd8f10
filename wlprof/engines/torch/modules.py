"""`Tree`: the modules under one root, each with its path and the scope that times it."""

import functools
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from wlprof.data.notes import Code
from wlprof.data.tables import THREADS, Note, Workload
from wlprof.engines.torch.private import probe_internals
from wlprof.engines.torch.tensors import tensors_in
from wlprof.recorder.events import MAX_LABEL_CHARS, new_guid

if TYPE_CHECKING:
    from wlprof.engines.torch.arguments import Labeller
    from wlprof.engines.torch.costs import Meter

Scope = AbstractContextManager[Any]

_QUICK_DEPTH = 8

LAUNCH_TIMES = Note(
    Code.LAUNCH_TIMES,
    "Modules on a GPU were timed on the host. Their rows show the time to launch kernels, and any wait for "
    "earlier ones, not the kernels' own time. That needs CUDA and its CUPTI library.",
)


@dataclass(slots=True, weakref_slot=True, eq=False)
class Caller:
    """What a module is called from."""

    path: str | None = None
    """None outside any module."""
    anchor: str | None = None
    """The path of the nearest module, from this one outward, that is registered in the model."""
    opaque: bool = False
    """The modules that it calls are not timed, except those that a compiled one leaves to Python."""
    compiled: bool = False
    """It is compiled, or compiled code calls it, so that its own code may run as a graph."""
    callees: "dict[int, Layer]" = field(default_factory=dict)
    """By the module's id, which is negated if compiled code made the call."""


@dataclass(slots=True, eq=False, kw_only=True)
class Layer(Caller):
    """A module, as called from one place."""

    path: str
    module: "weakref.ref[Any]"
    callers: "weakref.WeakSet[Caller]"
    workload: Workload
    meter: "Meter"
    scope: Scope | None
    """If it is set, it times each call, in place of the meter's events."""
    notes: tuple[Note, ...]
    """For each recording in which it has run."""
    runs_graph: bool = False

    def hand_work_to_kernels(self) -> None:
        """Its own code is running a compiled graph, whose kernels have rows. So no module around it is one block."""
        if self.runs_graph:
            return
        self.runs_graph = True
        if self.compiled:
            self.meter.stop_counting()
        pending, seen = [self], {self}
        while pending:
            layer = pending.pop()
            layer.notes = ()
            pending += (outer := {one for one in layer.callers if isinstance(one, Layer)} - seen)
            seen |= outer


class Tree:
    """It keeps no module alive, and stores nothing on any."""

    def __init__(
        self,
        torch: Any,
        root: Any,
        name: str,
        scope: Callable[[Workload], Scope] | None = None,
        *,
        all_shapes: bool = False,
    ) -> None:
        """Spans go to the recorder, with their costs, unless `scope` makes what is to time each workload.

        With `all_shapes`, a module has its shapes read even where no cost depends on them.
        """
        from wlprof.engines.torch.costs import Meter  # it needs NumPy, which `import wlprof` must not load

        self.name = name
        self.top = Caller()
        self.layers: dict[tuple[str, int], Layer] = {}
        """By path and key in `callees`, those that have run since the model last moved to another device."""
        self.workloads: dict[tuple[str, str, str], Workload] = {}
        self.labellers: dict[tuple[str, str], Labeller] = {}
        """For outermost calls, by the module's path and class."""
        self.notes: dict[Note, None] = {}
        """For each recording in which the model runs."""
        self._torch, self.scope, self._all_shapes, self._make_meter = torch, scope, all_shapes, Meter
        self.device: str | None = None
        self._library_notes = probe_internals(torch).notes
        self.adopt(root)
        _live_trees[self] = None

    def adopt(self, root: Any) -> None:
        """Makes `root` the model. Its modules take over the rows of an earlier one's that had their paths."""
        self.root = weakref.ref(root)
        paths: dict[int, tuple[weakref.ref[Any], list[str]]] = {}
        for path, module in _list_paths(root, "", ()):
            paths.setdefault(id(module), (weakref.ref(module), []))[1].append(path)
        self._paths = paths
        self._forget_layers()

    def path_of(self, module: Any) -> str | None:
        """The first of its paths."""
        if (known := self._paths.get(id(module))) is not None and known[0]() is module:
            return known[1][0]
        return next(iter(self._list_paths_of(module)), None)  # it may be compiled

    def find_path(self, module: Any, caller: str | None) -> str | None:
        """Of a shared module's paths, one under the caller's path is preferred."""
        paths = self._list_paths_of(module)
        return next((path for path in paths if f"{path}.".startswith(f"{caller}.")), self.path_of(module))

    def follow_device(self, module: Any, inputs: object) -> None:
        """Call it before an outermost call: a model that has been moved gets new rows."""
        if (device := self._find_device(module, inputs)) != self.device:
            self.device = device
            self._forget_layers()

    def add(self, module: Any, inputs: object, caller: Caller, *, from_compiled: bool = False) -> Layer:
        """For a module that this caller has not called before."""
        path, registered = self._choose_path(module, caller)
        key = -id(module) if from_compiled else id(module)
        if (layer := self.layers.get((path, key))) is None:
            layer = self.layers[path, key] = self._make_layer(module, inputs, path, key, caller is self.top)
            layer.anchor = path if registered else caller.anchor
            if from_compiled:  # compiled code is guarded on the dispatch key by which products are watched
                layer.compiled, layer.meter.watches = True, False
        layer.callers.add(caller)
        caller.callees[key] = layer
        return layer

    def find_left_to_python(self, module: Any, inputs: object, caller: Caller) -> Layer | None:
        """For a module that compiled code calls. None if it is the compiler's own, or the very one that it wraps."""
        if (layer := caller.callees.get(-id(module))) is not None:
            return layer
        is_wrapped = isinstance(caller, Layer) and unwrap_compiled(caller.module()) is module
        if is_wrapped or self.path_of(module) is None:
            return None
        return self.add(module, inputs, caller, from_compiled=True)

    def _make_layer(self, module: Any, inputs: object, path: str, key: int, is_outermost: bool) -> Layer:
        op, backend = _name_class(module), self._find_device(module, inputs) or self.device or "cpu"
        name = path or self.name
        if (workload := self.workloads.get((path, op, backend))) is None:
            attributes = {"module": path.replace(".", "/")}
            if is_outermost and backend == "cpu":
                attributes[THREADS] = str(self._torch.get_num_threads())
            made = Workload(
                guid=new_guid(), name=name, layer=name, op=op, backend=backend, attributes=attributes
            )
            workload = self.workloads.setdefault((path, op, backend), made)  # another thread may have won
        if backend not in ("cpu", "meta"):
            self.notes = {**self.notes, LAUNCH_TIMES: None}
        notes = []
        if how := self._tell_seal(module):
            message = f"'{name}' is {how}, so it is one block. To see inside it, profile the original module."
            notes.append(Note(Code.OPAQUE_MODULE, message))
        layers, callers = self.layers, weakref.WeakSet[Caller]()

        def forget(_: object) -> None:
            """Another module may get its id."""
            layers.pop((path, key), None)
            for caller in callers:
                caller.callees.pop(key, None)

        return Layer(
            path=path,
            opaque=bool(how),
            compiled=how == "compiled",
            module=weakref.ref(module, forget),
            callers=callers,
            workload=workload,
            meter=self._make_meter(self._torch, module, workload, bool(how), self._all_shapes),
            scope=self.scope(workload) if self.scope else None,
            notes=tuple(notes),
        )

    def _forget_layers(self) -> None:
        self.top, self.layers, self.notes = Caller(), {}, dict.fromkeys(self._library_notes)

    def _list_paths_of(self, module: Any) -> list[str]:
        module = unwrap_compiled(module)
        reference, paths = self._paths.get(id(module), (None, []))
        return paths if reference is not None and reference() is module else []

    def _choose_path(self, module: Any, caller: Caller) -> tuple[str, bool]:
        """One that lies under the caller's, and whether the model has the module there."""
        paths = self._list_paths_of(module)
        prefix = f"{caller.anchor}." if caller.anchor else ""
        if under := [path for path in paths if path.startswith(prefix) or path == caller.anchor]:
            return min(under, key=lambda path: path.count(".")) if caller.path is not None else under[0], True
        # It was attached late, or the caller was handed it, or made it as it ran.
        parent = caller.module() if isinstance(caller, Layer) else None
        siblings = parent.named_modules() if parent is not None else ()
        own = next((path for path, other in siblings if other is module), None)
        if own == "" and caller.path is not None:  # it calls itself
            return caller.path, False
        own = own or f"<{_name_class(module)}>"
        return f"{caller.path}.{own}" if caller.path else own, False

    def _find_device(self, module: Any, inputs: object) -> str | None:
        """That of its weights, else of its inputs."""
        tensor = _find_first_weight(module)
        if tensor is None:
            tensor = next(tensors_in(self._torch, inputs), None)
        return None if tensor is None else _name_device(tensor.device)

    def _tell_seal(self, module: Any) -> str | None:
        """What keeps the modules inside it from being timed, if anything."""
        if isinstance(module, self._torch.jit.ScriptModule):
            return "TorchScript"
        compiled = (
            type(module).__name__ == "OptimizedModule"
            or getattr(module, "_compiled_call_impl", None) is not None
            or (
                hasattr(module.forward, "_torchdynamo_orig_callable")
                and not hasattr(module.forward, "_torchdynamo_disable")
            )
        )
        return "compiled" if compiled else None


_live_trees: weakref.WeakKeyDictionary[Tree, None] = weakref.WeakKeyDictionary()


def find_live_tree(module: Any) -> Tree | None:
    """The newest that has the module, even if it is timed only in some calls, as by `wlprof.run`."""
    trees = (reference() for reference in reversed(_live_trees.keyrefs()))
    return next((tree for tree in trees if tree and tree.path_of(module) is not None), None)


def model_name(module: Any) -> str:
    return _name_class(module)[: MAX_LABEL_CHARS // 2]


def unwrap_compiled(module: Any) -> Any:
    """The module that `torch.compile` was given, if this is its result and still tells."""
    return getattr(module, "_orig_mod", module) if type(module).__name__ == "OptimizedModule" else module


_name_device = functools.cache(str)


def _find_first_weight(module: Any) -> Any:
    """Every inference asks. It is nearly always in the first child, or in that one's, which is far quicker to reach."""
    inner = module
    for _ in range(_QUICK_DEPTH):
        for weight in inner._parameters.values():
            if weight is not None:
                return weight
        if (inner := next(iter(inner._modules.values()), None)) is None:
            break
    return next(module.parameters(), None)


def _name_class(module: Any) -> str:
    """Of the module that was compiled, scripted or exported, if it was."""
    module = unwrap_compiled(module)
    if type(module).__module__ == "torch.export.unflatten" and (source := getattr(module, "_ty", None)):
        return str(source).rpartition(".")[2]
    scripted = type(module).__module__.startswith("torch.jit")
    return str(getattr(module, "original_name", "ScriptModule")) if scripted else type(module).__name__


def _list_paths(module: Any, path: str, above: tuple[int, ...]) -> Iterator[tuple[str, Any]]:
    """Every path of every module. Unlike `named_modules`, it also ends if a module holds one that holds it.

    What `torch.compile` puts around a module is left out, so that paths are those of the eager model.
    """
    module = unwrap_compiled(module)
    yield path, module
    above = (*above, id(module))
    for name, child in module._modules.items():
        if child is not None and id(child) not in above:
            yield from _list_paths(child, f"{path}.{name}" if path else name, above)
