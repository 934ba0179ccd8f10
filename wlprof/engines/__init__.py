"""The table of engines. Each loads a model, runs it and gives its spans, and is imported only when it is used."""

import os
import pkgutil
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from wlprof.errors import Error

if TYPE_CHECKING:
    from wlprof.engines.interface import Engine, Task

MODULE = "a torch.nn.Module"


@dataclass(frozen=True)
class Entry:
    location: str
    """That of its subclass of `interface.Engine`."""
    package: str | None
    """What must be importable. The extra that installs it has the engine's name."""
    models: tuple[str, ...]
    uses_blas: bool = False
    """Its kernels may run on OpenBLAS, whose settings are then part of what is measured."""

    def installed(self) -> bool:
        return self.package is None or find_spec(self.package) is not None


# A model goes to the first engine that takes it and the options given.
ENGINES = {
    "onnxruntime": Entry(
        "wlprof.engines.onnxruntime.engine:OnnxRuntimeEngine", "onnxruntime", (".onnx", ".ort")
    ),
    "wlprof": Entry("wlprof.engines.wlprof.engine:WlprofEngine", None, (".onnx",), uses_blas=True),
    "torch": Entry("wlprof.engines.torch.engine:TorchEngine", "torch", (MODULE, ".pt2"), uses_blas=True),
    "litert": Entry("wlprof.engines.litert.engine:LiteRtEngine", "ai_edge_litert", (".tflite",)),
    "openvino": Entry(
        "wlprof.engines.openvino.engine:OpenVinoEngine", "openvino", (".onnx", ".xml", ".tflite")
    ),
}


def is_model(source: object) -> bool:
    """Whether a side of a comparison is to be run, not read."""
    if isinstance(source, str | os.PathLike):
        return any(Path(source).suffix.lower() in engine.models for engine in ENGINES.values())
    return type(source).__module__.startswith("onnx.") or hasattr(source, "named_parameters")


def model_kind(model: object) -> str:
    """One of the engines' `models`. A file of any other name is taken for ONNX."""
    if isinstance(model, str | os.PathLike):
        suffix = Path(model).suffix.lower()
        if suffix in (".pt", ".pth", ".safetensors"):
            raise Error(
                f"{model}: load a PyTorch model in Python, and pass the module to wlprof.run. "
                "Or save it as a .pt2 file, with torch.export.save."
            )
        return suffix if suffix in (".tflite", ".xml", ".pt2", ".ort") else ".onnx"
    classes = {f"{cls.__module__.partition('.')[0]}.{cls.__name__}" for cls in type(model).__mro__}
    if classes & {"torch.Module", "torch.ExportedProgram"}:
        return MODULE
    if "onnx.ModelProto" in classes:
        return ".onnx"
    raise Error(f"cannot run a {type(model).__name__}. Give a model's path, an onnx.ModelProto or {MODULE}.")


def open_engine(name: str, task: "Task", **options: Any) -> "Engine":
    engine: Engine = pkgutil.resolve_name(ENGINES[name].location)(task, **options)
    return engine
