"""`RootCall`: a call of a module from outside any other, and the hooks by which other code takes part in it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from wlprof.data.labels import Labels, inherit_labels
from wlprof.engines.torch.arguments import Labeller, read_parameter_names
from wlprof.engines.torch.modules import Scope, Tree
from wlprof.recorder.events import MAX_LABEL_CHARS, Inference, inference


@dataclass(slots=True, eq=False)
class RootCall:
    """The call has not begun when a hook gets this, so the hook may change the last four fields."""

    tree: Tree
    module: Any
    """The tree's root, or a part of it that is called on its own."""
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    inference: Inference
    """Named for the module, and labelled with the sizes of the arguments."""
    around: list[Scope] = field(default_factory=list)
    """Entered in this order before the inference begins, and left after it has ended."""
    inside: list[Scope] = field(default_factory=list)
    """Entered in this order after the inference has begun, and left before it ends."""
    enters_unsampled: bool = False
    """Whether to open the scopes of the modules even if no recording keeps this inference."""

    def add_labels(self, labels: Labels, *, name: str | None = None) -> None:
        """They come before those of the sizes, and win over them. `name` renames the inference."""
        merged = inherit_labels(labels, [self.inference.labels or {}])
        self.inference = inference(name or self.inference.workload.name, labels=merged)


RootHook = Callable[[RootCall], None]

root_hooks: list[RootHook] = []
"""Each is given every root call that a recording gets, sampled or not, on the calling thread. It must not raise."""


def prepare_root_call(tree: Tree, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> RootCall:
    tree.follow_device(module, (args, kwargs))
    call = RootCall(tree, module, args, kwargs, _find_labeller(tree, module).find_inference(args, kwargs))
    for hook in root_hooks:
        hook(call)
    return call


def _find_labeller(tree: Tree, module: Any) -> Labeller:
    """By path and class, since a module that is made anew for each call must not be inspected each time."""
    known, path = tree.labellers, tree.path_of(module) or ""
    if (labeller := known.get(key := (path, type(module).__qualname__))) is None:
        name = f"{tree.name}.{path}" if path else tree.name
        labeller = known[key] = Labeller(name[:MAX_LABEL_CHARS], read_parameter_names(module))
    return labeller
