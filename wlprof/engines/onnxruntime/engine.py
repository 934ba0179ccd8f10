"""Profiles a model as ONNX Runtime deploys it, under the model's own layer names."""

import functools
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import onnx
from onnx.external_data_helper import uses_external_data

from wlprof import ort
from wlprof.data.notes import Code
from wlprof.data.profile import Profile, with_notes
from wlprof.data.scratch import temporary_folder
from wlprof.data.tables import Note
from wlprof.engines import model_kind
from wlprof.engines.interface import (
    Declared,
    Engine,
    OneThread,
    Plain,
    Result,
    RunError,
    Runner,
    RunReference,
    Task,
    Timings,
    Unprofiled,
    note_widened_float16,
)
from wlprof.engines.onnxruntime.check import check_deployment
from wlprof.engines.onnxruntime.dumps import ProfiledSession
from wlprof.engines.onnxruntime.saving import GRAPH_FILE, WEIGHTS_FILE
from wlprof.engines.onnxruntime.sessions import CPU, Deployment, engine_errors, resolve_providers
from wlprof.engines.onnxruntime.work import SingleRun, TokenLoop
from wlprof.errors import Error
from wlprof.graph.decoders import find_decoder
from wlprof.graph.model import (
    MAX_MODEL_BYTES,
    ModelSource,
    read_outline,
    read_outline_as_written,
    read_structure,
)
from wlprof.graph.structure import DOMAIN, all_nodes, live_nodes, subgraphs


class OnnxRuntimeEngine(Engine):
    def __init__(
        self,
        task: Task,
        *,
        providers: Sequence[Any] | None,
        provider_options: Mapping[str, str] | None,
        session_options: Mapping[str, str] | None,
        custom_ops: Sequence[str] | None,
        optimization: str | None,
        generate: int | None,
    ) -> None:
        super().__init__(task)
        self._session_options, self._custom_ops = session_options or {}, custom_ops or ()
        self._level, self._generate = optimization or "all", generate
        self._is_ort_format = model_kind(task.model) == ".ort"
        self._onnxruntime = ort.load("The onnxruntime engine")
        self._providers = resolve_providers(self._onnxruntime, providers, provider_options or {})

    def declare_inputs(self) -> onnx.ModelProto:
        source = self.task.model
        if self._is_ort_format:
            self._model = self._read_ort_format()
        elif _can_open_by_path(source):
            self._model, self._as_written = read_outline_as_written(Path(source))
        else:
            self._model, self._as_written = read_structure(source), False
        return self._model

    def check(self, inputs: Mapping[str, Any], run_reference: RunReference) -> Note:
        if self._is_ort_format:
            raise Error(
                "a .ort file is optimised already, so it has no reference. Check the .onnx that it came from."
            )
        with temporary_folder() as folder:
            return check_deployment(self._deployment, self.task.model, inputs, run_reference, folder)

    @contextmanager
    def load(self, inputs: Mapping[str, Any]) -> Iterator[Runner]:
        deployment = self._deployment
        outline = None if _list_external(self._model) and not self._is_ort_format else self._model
        work, plain = self._make_work(inputs), deployment.open()
        with (
            temporary_folder() as folder,
            engine_errors("run it", RunError),
            closing(
                ProfiledSession(deployment, self._model, work, folder, self.task.limit_bytes)
            ) as profiled,
        ):
            yield _Sessions(self.task.name, deployment, plain, profiled, work, outline)

    @contextmanager
    def load_unprofiled(self, inputs: Mapping[str, Any]) -> Iterator[Unprofiled]:
        """It refuses to fall back, as a sweep would show the CPU's times under another provider's name."""
        deployment, first = self._deployment, next(iter(self._providers))
        tells_placement = (
            first != CPU
            and not self._is_ort_format
            and hasattr(self._onnxruntime.InferenceSession, "get_provider_graph_assignment_info")
        )
        if tells_placement:
            settings = {**deployment.session_options, "session.record_ep_graph_assignment_info": "1"}
            deployment = replace(deployment, session_options=settings)
        work, session = self._make_work(inputs), deployment.open()
        available = self._onnxruntime.get_available_providers()
        for provider in self._providers:
            if why := _explain_absence(provider, session.get_providers(), available):
                raise Error(f"{provider} {why}.")
        if tells_placement and all(
            part.ep_name != first for part in session.get_provider_graph_assignment_info()
        ):
            raise Error(f"{first} took none of the model's nodes, so the times would be another provider's.")
        notes = _note_unused_options(deployment)
        if first != CPU and not tells_placement:
            message = (
                f"ONNX Runtime does not say here whether {first} took any nodes, so these times may be the CPU's. "
                "`wlprof run` shows where each layer runs."
            )
            notes.append(Note(Code.PROVIDER_FALLBACK, message))
        with engine_errors("run it", RunError):
            yield Unprofiled(functools.partial(work.run, session), notes=notes)

    def _make_work(self, inputs: Mapping[str, Any]) -> SingleRun:
        decoder = find_decoder(self._model) if self._generate else None
        return TokenLoop(inputs, decoder, self._generate) if decoder and self._generate else SingleRun(inputs)

    @contextmanager
    def load_plain(self) -> Iterator[Plain]:
        session = self._deployment.open()
        names = [output.name for output in session.get_outputs()]
        self._is_on_cpu = session.get_providers()[0] == "CPUExecutionProvider"

        def run(inputs: Mapping[str, Any]) -> dict[str, Any]:
            with engine_errors("run it", RunError):
                return dict(zip(names, session.run(None, dict(inputs)), strict=True))

        yield run

    def note_arithmetic(self, declared: Declared) -> list[Note]:
        return note_widened_float16(self.task.name, declared) if self._is_on_cpu else []

    def _read_ort_format(self) -> onnx.ModelProto:
        """Its outline. Only ONNX Runtime reads the format, and it can write what it has loaded as ONNX."""
        if not os.path.isfile(self.task.model):
            raise Error("cannot read the file: there is no such file.")
        with temporary_folder() as folder:
            with suppress(OSError):  # nothing reads the weights
                Path(folder, WEIGHTS_FILE).symlink_to(os.devnull)
            plain = replace(self._deployment, providers=(CPU,), provider_options={}, level="none")
            if (why_not := plain.open_with_graph(folder, profiled=False)[1]) is not None:
                raise Error(
                    f"{why_not}. Check that the temporary folder {folder.parent} has room, or set TMPDIR."
                )
            return read_outline(Path(folder, GRAPH_FILE), small_external_data=False)

    @functools.cached_property
    def _deployment(self) -> Deployment:
        source = self.task.model
        model = (
            os.fspath(source)
            if self._is_ort_format
            else _prepare_model(source, self._model, self._as_written)
        )
        return Deployment(
            self._onnxruntime,
            model,
            tuple(self._providers),
            self.task.threads,
            self._level,
            self._providers,
            self._session_options,
            self._custom_ops,
        )


@dataclass
class _Sessions(Runner):
    """A session's profiler cannot be turned off and on, so the unprofiled runs have a session of their own."""

    name: str
    deployment: Deployment
    plain: Any
    profiled: ProfiledSession
    work: SingleRun
    outline: onnx.ModelProto | None
    warmed_up: bool = False
    first_tokens_ns: list[int] = field(default_factory=list)
    loaded_copies = 2

    def prepare(self, *, warmup: bool) -> bool:
        self.profiled.make_room(warm_up=self.warmed_up)
        return True

    def warm_up(self) -> None:
        self.warmed_up = True
        self.profiled.run(warmup=True)
        self.warm_up_unprofiled()

    def warm_up_unprofiled(self) -> None:
        self.work.run(self.plain)

    def run_profiled(self) -> None:
        self.profiled.run()

    def run_unprofiled(self) -> None:
        if (request := self.work.run(self.plain)) is not None:
            self.first_tokens_ns.append(request.first_token_ns)

    def load_on_one_thread(self) -> OneThread | None:
        if self.plain.get_providers() != [CPU] or isinstance(self.work, TokenLoop):  # its phases would differ
            return None
        return OneThread(functools.partial(self.work.run, replace(self.deployment, threads=1).open()))

    def finish(self, timings: Timings) -> Result:
        onnxruntime, asked = self.deployment.onnxruntime, self.deployment.providers
        active = self.plain.get_providers()
        profile = _add_deployment(self.profiled.profile(), self.name, self.deployment.level, asked, active)
        notes = _note_fallbacks(profile, asked, active, onnxruntime.get_available_providers())
        notes += _note_unused_options(self.deployment)
        versions = {"onnx": onnx.__version__, "onnxruntime": onnxruntime.__version__}
        return Result(
            with_notes(profile, notes),
            versions,
            outline=self.outline,
            outputs=self.work.outputs,
            first_tokens_ns=tuple(self.first_tokens_ns[: len(timings.unprofiled_ns)]),
        )


def _can_open_by_path(source: ModelSource) -> bool:
    """A pipe can be read only once, and ONNX Runtime takes the format from the name."""
    return (
        not isinstance(source, onnx.ModelProto) and Path(source).suffix == ".onnx" and os.path.isfile(source)
    )


def _prepare_model(source: ModelSource, model: onnx.ModelProto, as_written: bool) -> bytes | str:
    """The path, if every node there has a name of its own or there is external data. Otherwise our copy."""
    live_nodes(model.graph)  # refuses a cycle, naming a layer on it
    if own := next((node for node in all_nodes(model.graph) if node.domain == DOMAIN), None):
        raise Error(f"layer '{own.name}' is a {own.op_type}, which only wlprof runs. Add --engine wlprof.")
    external = _list_external(model)
    if isinstance(source, onnx.ModelProto):
        if external:
            raise Error("its external data is not loaded. Give the model's path instead.")
    elif external:
        for location in {e.value for t in external for e in t.external_data if e.key == "location"}:
            if not os.path.isfile(Path(source).parent / location):
                raise Error(f"cannot read the model's external data: '{location}' is not beside the model.")
        return os.fspath(source)
    elif as_written:
        return os.fspath(source)
    elif _can_open_by_path(source):  # so far only its outline was read
        model = read_structure(source)
    try:
        return model.SerializeToString()
    except Exception as error:  # each implementation of protobuf has its own type
        raise Error(
            f"it is larger than {MAX_MODEL_BYTES >> 30} GiB. Save it with external data, and give its path."
        ) from error


def _list_external(model: onnx.ModelProto) -> list[onnx.TensorProto]:
    """An outline's large tensors are marked as external too, but name no file."""
    return [t for t in _list_tensors(model.graph) if uses_external_data(t) and t.external_data]


def _list_tensors(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    """Weights and nodes' attributes, those in bodies too."""
    yield from graph.initializer
    for node in graph.node:
        for attribute in node.attribute:
            yield from (attribute.t, *attribute.tensors)
        for body in subgraphs(node):
            yield from _list_tensors(body)


def _add_deployment(
    profile: Profile, name: str, level: str, asked: Sequence[str], active: Sequence[str]
) -> Profile:
    workloads = []
    for workload in profile.workloads:
        if workload.kind == "inference":
            workload = replace(workload, name=name, layer=name)
        elif workload.kind == "layer" and workload.backend != asked[0]:
            why = "ONNX Runtime did not give it this node" if asked[0] in active else "it is not usable here"
            workload = replace(workload, attributes={**workload.attributes, "fallback": f"{asked[0]}: {why}"})
        workloads.append(workload)
    (process,) = profile.processes
    attributes = {**process.attributes, "optimization": level, "providers": ", ".join(active)}
    return replace(profile, processes=(replace(process, attributes=attributes),), workloads=tuple(workloads))


def _note_fallbacks(
    profile: Profile, asked: Sequence[str], active: Sequence[str], available: Sequence[str]
) -> list[Note]:
    used = sorted({workload.backend for workload in profile.workloads if workload.backend})
    notes = []
    for provider in asked:
        why = _explain_absence(provider, active, available)
        if why is None and provider == asked[0] and used and provider not in used:
            why = "took none of the model's nodes"
        if why is not None:
            notes.append(
                Note(
                    Code.PROVIDER_FALLBACK, f"{provider} {why}. The model ran on {', '.join(used or active)}."
                )
            )
    return notes


def _note_unused_options(deployment: Deployment) -> list[Note]:
    if not (ignored := deployment.provider_options.get(CPU)):
        return []
    message = f"{CPU} takes no options, so it ignored {', '.join(ignored)}. Name another with --provider."
    return [Note(Code.PROVIDER_OPTIONS_UNUSED, message)]


def _explain_absence(provider: str, active: Sequence[str], available: Sequence[str]) -> str | None:
    if provider not in available:
        return f"is not in this build of ONNX Runtime, which has {', '.join(available)}"
    return None if provider in active else "failed to start. Check its driver and libraries"
