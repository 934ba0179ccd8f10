"""`wlprof.instrument`."""

import sys
from typing import Any

from wlprof.engines.onnxruntime.watch import Watch, watch_session
from wlprof.engines.torch.calls import Interception, name_beside_others
from wlprof.engines.torch.modules import Tree
from wlprof.errors import Error


def instrument(module: Any) -> Interception | Watch:
    """Times a PyTorch module or an ONNX Runtime session, until `.remove()` or the end of a `with` block.

    Under `record`, on any thread, each outermost call of a module is an inference, and each module inside it a row
    named by its path. The inference has the name of the module's class, with #2 and so on if others of that class
    are instrumented. On CUDA each has the time of the kernels that it launched.

    Each run of an `onnxruntime.InferenceSession` is an inference named for the model's file, and the sampled ones
    have their kernels inside, under source layers' names. To find those names, this call loads the model once more.

    The module or session itself is not changed, and nor are its results.
    """
    # Whoever has one of these has imported its package.
    torch, onnxruntime = sys.modules.get("torch"), sys.modules.get("onnxruntime")
    if onnxruntime is not None and isinstance(module, onnxruntime.InferenceSession):
        return watch_session(onnxruntime, module)
    if torch is None or not isinstance(module, torch.nn.Module):
        raise Error(
            f"cannot instrument a {type(module).__name__}. "
            "Give a torch.nn.Module or an onnxruntime.InferenceSession."
        )
    tree = Tree(torch, module, name_beside_others(module))
    return Interception(torch, lambda called: tree if tree.path_of(called) is not None else None, tree)
