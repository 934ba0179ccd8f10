"""Times module calls by standing in for `torch.nn.Module.__call__` while anything is instrumented."""

import itertools
import threading
from contextlib import ExitStack
from typing import Any, NamedTuple, Self

from wlprof.engines.namesakes import number_name
from wlprof.engines.torch.compiled.watch import watch_compiled
from wlprof.engines.torch.generation.watch import watch_generation
from wlprof.engines.torch.graphs import watch_graphs
from wlprof.engines.torch.modules import Tree, model_name
from wlprof.engines.torch.private import count_compiled_graphs
from wlprof.engines.torch.stand_in import Finder, make_stand_in
from wlprof.engines.torch.training.patches import watch_training

_lock = threading.Lock()
_interceptions: "tuple[Interception, ...]" = ()
_patch: "_Patch | None" = None
_extensions = ExitStack()  # the other patches, which last from the first interception to the last


class _Patch(NamedTuple):
    original: Any
    ours: Any
    compiled_graphs: int | None
    """How many there were before ours was in place."""


class Interception:
    """In force from its creation until `remove()`, or the end of its `with` block."""

    def __init__(self, torch: Any, find: Finder | None = None, only: Tree | None = None) -> None:
        """`only` is the tree that `find` gives, if it gives no other. Without `find`, only `timing` times."""
        global _interceptions, _patch
        self._torch, self._find, self._only = torch, find, only
        with _lock:
            if _patch is None:
                original = torch.nn.Module.__call__
                _patch = _Patch(original, make_stand_in(torch, original, find_tree), count_compiled_graphs())
                torch.nn.Module.__call__ = _patch.ours
            if not _interceptions:
                _extensions.enter_context(watch_training(torch, _follows_everything))
                _extensions.enter_context(watch_graphs(torch))
                _extensions.enter_context(watch_compiled(torch, find_tree))
                _extensions.enter_context(watch_generation(torch, find_tree))
            _interceptions = (self, *_interceptions)

    def remove(self) -> None:
        """Stops timing. Calling it again does nothing."""
        global _interceptions, _patch
        with _lock:
            _interceptions = tuple(other for other in _interceptions if other is not self)
            if _interceptions or _patch is None:
                return
            _extensions.close()
            # Ours stays, and passes calls through, under another library's wrapper of it. So it does once the
            # compiler has traced it, as compiled code is guarded on it and would be compiled again.
            module_type = self._torch.nn.Module
            if module_type.__call__ is _patch.ours and count_compiled_graphs() == _patch.compiled_graphs:
                module_type.__call__, _patch = _patch.original, None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()


def name_beside_others(module: Any) -> str:
    """The name of its class, numbered if another model that is instrumented now has that name."""
    trees = (each._only for each in _interceptions if each._only is not None)
    taken = {tree.name for tree in trees if tree.root() is not None and tree.root() is not module}
    name = model_name(module)
    return next(one for number in itertools.count(1) if (one := number_name(name, number)) not in taken)


def find_tree(module: Any) -> Tree | None:
    """That of a module which is being timed."""
    for each in _interceptions:
        if each._find is not None and (tree := each._find(module)) is not None:
            return tree
    return None


def _follows_everything() -> bool:
    return any(each._find is not None and each._only is None for each in _interceptions)
