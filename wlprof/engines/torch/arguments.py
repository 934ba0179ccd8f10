"""The sizes of the tensors that a module is called with, as the labels of its inference."""

import inspect
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from wlprof.engines.torch.modules import unwrap_compiled
from wlprof.engines.torch.tensors import shape_of
from wlprof.graph.sizes import Shapes, Signature, cache_inferences
from wlprof.recorder.events import Inference, inference

_MAX_ITEMS = 16  # of one list or mapping, which keeps a call cheap


class Labeller:
    """Gives the scope for each outermost call of one module."""

    def __init__(self, name: str, parameters: Sequence[str]) -> None:
        self._name, self._parameters = name, parameters
        self._find = cache_inferences(name, Signature(dict.fromkeys(self._parameters)))

    def find_inference(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Inference:
        try:
            return self._find(read_shapes(self._parameters, args, kwargs))
        except Exception:  # a tensor's subclass may do anything, and a symbolic size cannot be hashed
            return inference(self._name)


def read_parameter_names(module: Any) -> tuple[str, ...]:
    """Those of the positional parameters of `forward`, as far as they can be known."""
    try:
        forward = unwrap_compiled(module).forward
        if hasattr(forward, "schema"):  # TorchScript
            return tuple(argument.name for argument in forward.schema.arguments[1:])
        parameters = inspect.signature(forward).parameters.values()
    except Exception:  # a module may give anything for `forward`
        return ()
    return tuple(p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD))


def read_shapes(parameters: Sequence[str], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Shapes:
    """Of the tensors among the arguments, and directly inside their lists and mappings.

    A positional argument that has no name goes by its place, an item of a list as in images[0], and an item of a
    mapping by its key.
    """
    names = (*parameters, *map(str, range(len(parameters), len(args))))
    shapes: dict[str, tuple[int, ...]] = {}
    for name, value in (*zip(names, args, strict=False), *kwargs.items()):
        if (shape := shape_of(value)) is not None:
            shapes[name] = shape
        elif value is not None:
            for key, item in itertools.islice(_list_items(name, value), _MAX_ITEMS):
                if (shape := shape_of(item)) is not None:
                    shapes[f"{name}[{key}]" if key in shapes else key] = shape
    return shapes


def _list_items(name: str, value: object) -> Iterator[tuple[str, Any]]:
    if isinstance(value, tuple | list):
        yield from ((f"{name}[{place}]", item) for place, item in enumerate(value))
    elif isinstance(value, Mapping):
        yield from ((str(key), item) for key, item in value.items())
