"""What an engine implements. The harness calls these methods, in the order in which they stand here."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np
import onnx

from wlprof.data.notes import Code
from wlprof.data.profile import Profile
from wlprof.data.tables import Note
from wlprof.errors import Error
from wlprof.graph.sizes import Shapes
from wlprof.graph.structure import uses_float16
from wlprof.graph.tensors import TensorInfo


class RunError(Error):
    """The model loaded, and failed as it ran. Its inputs may be the cause."""


@dataclass(frozen=True)
class Task:
    """What every engine is given."""

    model: Any
    name: str
    """The name of its inferences."""
    threads: int
    limit_bytes: int


@dataclass(frozen=True)
class Input:
    """One input of a model that is not ONNX."""

    info: TensorInfo
    """A dimension that can vary is None."""
    default_shape: Sequence[int] | None = None
    """The shape to use if it can vary and the user gives none."""
    sizes: range = range(2**63)
    """The sizes that the engine takes for a dimension."""
    table_length: int | None = None
    """If its values look rows up in a table, that table's length."""
    quantisation: tuple[float, int] = (0.0, 0)
    """Its scale and zero point. The scale is 0 unless it is quantised."""

    def quantise(self, value: Any) -> Any:
        """Floats as its integers, if it is quantised. Anything else stays as it is."""
        (scale, zero), dtype = self.quantisation, self.info.dtype
        if not scale or value.dtype.kind != "f" or dtype is None or dtype.kind not in "iu":
            return value
        steps = np.rint(value.astype(np.float64) / scale) + zero
        return np.clip(steps, np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype)


class NamedArrays(dict[str, Any]):
    """Inputs that are not written for one module, as those from files. It takes them as its own tensors."""


@dataclass(frozen=True)
class Parameters:
    """For a model that is called as a function. It takes what the user gives, as nothing can be generated."""

    names: Sequence[str]
    """Those of its positional parameters."""
    complete: Callable[[Any], Any] = lambda given: given
    """Turns what the user gave into an argument, a tuple or a mapping of them, or `Arguments`."""
    resize: Callable[..., Any] | None = None
    """As `complete`, but it also takes `dims`. Only a model with example inputs has it."""


class Arguments(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


@dataclass(frozen=True)
class Calls:
    """What a model with `Parameters` is called with."""

    first: Arguments
    names: Sequence[str] = ()
    make_next: Callable[[], Arguments] | None = None
    """If it is set, each iteration has arguments of its own."""


Declared = onnx.ModelProto | Mapping[str, Input] | Parameters
"""A model's inputs. An ONNX model declares its own."""


Plain = Callable[[Mapping[str, Any]], Mapping[str, Any]]
"""Runs a model with no profiler, from arrays by input to arrays by output. Shapes may differ between calls."""


class Reference(Protocol):
    """An independent run of an ONNX model, for `--check`."""

    @property
    def description(self) -> str: ...
    @property
    def values(self) -> Mapping[str, Any]: ...
    @property
    def tolerance(self) -> float: ...

    def find_difference(self, value: Any, tensor: str) -> str | None:
        """How `value` differs from the reference's value of `tensor`. None if it is within the tolerance."""

    def is_one_step_from(self, value: Any, tensor: str) -> bool:
        """Whether both are integers that differ in only a few places, by 1, as after a quantiser's rounding."""


class RunReference(Protocol):
    def __call__(
        self, model: onnx.ModelProto, wanted: Sequence[str], *, why_not: str | None = None
    ) -> Reference:
        """Gives every output and each wanted tensor. `why_not` is a reason against using ONNX Runtime for it."""


@dataclass(frozen=True)
class Timings:
    """Latencies of the finished iterations, each of which ran once with profiling and once without."""

    profiled_ns: tuple[int, ...]
    unprofiled_ns: tuple[int, ...]
    interrupted: bool
    usage: Mapping[str, Any] = field(default_factory=dict)
    """What those runs got from the system, as fields of `Process`."""


class Result(NamedTuple):
    profile: Profile
    """Of one process. The harness adds what was run, the latencies, the labels and an ONNX model's costs."""
    versions: Mapping[str, str]
    device: str | None = None
    weight_bytes: int | None = None
    """As in `Process`. The harness counts an ONNX model's."""
    outline: onnx.ModelProto | None = None
    """What `read_outline` would give, if the engine has it at hand."""
    outputs: Shapes | None = None
    """The shapes that the model gave. In a generation, those of the first pass."""
    first_tokens_ns: tuple[int, ...] = ()
    """In a generation, each unprofiled iteration's time to its first token."""


class Unprofiled(NamedTuple):
    """A loaded model with its inputs, for runs with no profiler."""

    run: Callable[[], object]
    surround: Callable[[], AbstractContextManager[object]] = nullcontext
    """Is entered around each run, and is not timed."""
    notes: Sequence[Note] = ()


OneThread = Unprofiled


class Engine(ABC):
    """After `task`, a subclass takes a keyword argument for each option that is declared for its engine."""

    def __init__(self, task: Task) -> None:
        self.task = task

    @abstractmethod
    def declare_inputs(self) -> Declared:
        """Reads the model. From here on, the harness puts the model's name in front of every `Error`."""

    def check(self, inputs: Any, run_reference: RunReference) -> Note:
        """Raises `CheckError` if an output differs from the reference's, and names the first layer that does.

        Only an engine that takes the `check` option is asked.
        """
        raise NotImplementedError

    @abstractmethod
    def load(self, inputs: Any) -> "AbstractContextManager[Runner]":
        """`inputs` has an array for each declared input, or is the `Calls` for `Parameters`.

        The runner is used inside the block, which turns the library's exceptions into `Error`.
        """

    @contextmanager
    def load_unprofiled(self, inputs: Any) -> Iterator[Unprofiled]:
        """For a sweep, in place of `load`. An engine whose runner has two copies of the model loads just one."""
        with self.load(inputs) as runner:
            yield Unprofiled(runner.run_unprofiled, runner.pause_profiling)

    @abstractmethod
    def load_plain(self) -> AbstractContextManager[Plain]:
        """For accuracy, in place of `load`, with the same settings. Quantised outputs are scaled back if it can."""

    def name_inputs(self, inputs: Any) -> dict[str, Any]:
        """What `load` takes, as `Plain` takes it."""
        return dict(inputs)

    def note_arithmetic(self, declared: Declared) -> list[Note]:
        """After `Plain` has run: whether it computed in other types than the model's."""
        return []

    def close(self) -> None:
        """Frees what `declare_inputs` and `check` took. It is called however the run ends."""
        return


def note_widened_float16(name: str, declared: Declared) -> list[Note]:
    """For an engine that ran the model on a CPU, in a wider type wherever it lacks a float16 kernel."""
    if not isinstance(declared, onnx.ModelProto) or not uses_float16(declared):
        return []
    message = (
        f"{name} has float16 layers, which a CPU may compute in a wider type. Its accuracy here can flatter "
        "what a GPU gives, where values over 65504 overflow. Compare on the device that you deploy to."
    )
    return [Note(Code.FLOAT16_WIDENED, message)]


class Runner(ABC):
    """A loaded model with its inputs. Ctrl-C can cut any call short, and then `finish` is the next."""

    interleaves = True
    """False if profiling slows later unprofiled runs too. All of those then come first."""
    loaded_copies = 1
    """How many copies of the model the engine has loaded."""

    def prepare(self, *, warmup: bool) -> bool:
        """Comes before each warm-up and each iteration, and is not timed. False ends the measuring early."""
        return True

    def before_run(self) -> None:
        """Comes before each profiled or unprofiled run, and is not timed."""
        return

    @abstractmethod
    def warm_up(self) -> None:
        """Warms up both kinds of run. What it records is flagged as warm-up."""

    @abstractmethod
    def run_profiled(self) -> None: ...

    def pause_profiling(self) -> AbstractContextManager[object]:
        """Surrounds each unprofiled run, and is not timed."""
        return nullcontext()

    @abstractmethod
    def run_unprofiled(self) -> None: ...

    def warm_up_unprofiled(self) -> None:
        """An unprofiled run that leaves nothing in the result."""
        self.run_unprofiled()

    def load_on_one_thread(self) -> OneThread | None:
        """Prepares unprofiled runs on one thread, or gives None if the model does not run on the CPU's threads."""
        return None

    @abstractmethod
    def finish(self, timings: Timings) -> Result: ...
