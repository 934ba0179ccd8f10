"""The short way through a module's call. A launch-bound model has hundreds of these, of some 20 us each."""

from collections.abc import Callable
from typing import Any

_Call = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]

def make_shortcut(
    general: _Call,
    original: Callable[..., Any],
    here: object,
    get_compiler: Callable[[], object],
    tensor_type: type,
    set_key: Callable[[bool], None] | None,
    get_tracer: Callable[[], object],
    call_impl: Callable[..., Any] | None,
    own_hooks: tuple[str, ...],
    global_hooks: tuple[str, ...],
    /,
) -> _Call:
    """Gives a function that does what `general` does with a module, its arguments and its keywords.

    It handles two cases itself, both inside an outermost call and outside compiled code: a module that is not to be
    timed, and one whose event is known from its first argument. The last three are a `private.PlainCall`. With
    them it calls `forward` directly wherever `original`, PyTorch's `__call__`, would do nothing else. That saves
    about as much as the timing costs.
    """
