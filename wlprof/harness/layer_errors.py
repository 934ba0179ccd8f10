"""Finds what each layer of an ONNX model adds to its error against another. It runs in a worker.

Both models are opened at the tensors that they share. The new one then runs whole, and cut into layers that each
start from the old one's values. Last, the old one runs with one layer's error at a time, to see what reaches its
outputs. Each side runs on its own engine.
"""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from wlprof.analysis.accuracy.layers import Probe, rank_damage, rank_layers
from wlprof.analysis.accuracy.outputs import OutputScorer
from wlprof.engines.interface import Plain
from wlprof.errors import Error, errors_naming
from wlprof.graph import taps
from wlprof.graph.dtypes import to_dtype
from wlprof.graph.model import MAX_MODEL_BYTES, graph_inputs, read_model, read_outline
from wlprof.graph.shapes import Value, trace_model
from wlprof.graph.tensors import TensorInfo, from_onnx_type
from wlprof.harness.answers import INPUTS, Answers, flatten_outputs, open_plain, reporting_full_disk
from wlprof.harness.job import Job, Progress

_MOST_SAMPLES = 32
_MOST_VALUES = 1 << 27  # of inner tensors, in all samples together: this bounds the time
_MOST_SAMPLE_VALUES = 1 << 28  # and in one sample, which bounds the memory
_TRIAL_RUNS = 160  # in which every suspect is tried alone; the finalists go on to the other samples
_FINALISTS = 8


def write_layer_errors(
    job: Job,
    progress: Progress,
    *,
    other: Mapping[str, Any],
    folders: Sequence[str],
    order: Sequence[int],
    into: str,
) -> None:
    """An errand. `job` is the old side, `other` has the new one's fields, and `folders` are their answers.

    It takes the samples in `order` until it has enough, and writes their count and the ranked layers as JSON.
    """
    with ExitStack() as stack:
        old, new = (
            _Side(each, Answers(Path(folder)), stack)
            for each, folder in zip((job, Job(**other)), folders, strict=True)
        )
        opened = _OpenedPair(old, new, order[0])
        samples = []
        for sample in order[:_MOST_SAMPLES]:
            samples.append(sample)
            seen = opened.measure(sample)
            progress()
            if seen >= _MOST_VALUES:
                break
        opened.try_suspects_alone(samples)
    found = {"samples": len(samples), "layers": list(map(asdict, rank_layers(opened.probes.values())))}
    with reporting_full_disk():
        Path(into).write_text(json.dumps(found))


class _Side:
    """A model whose weights are in one file, which all its opened copies share."""

    def __init__(self, job: Job, answers: Answers, stack: ExitStack) -> None:
        self._job, self._answers, self._stack = job, answers, stack
        with errors_naming(job.name):
            weights = read_outline(job.model).graph.initializer
            if sum(_count_bytes(tensor) for tensor in weights) > MAX_MODEL_BYTES:
                raise Error(f"its weights take over {MAX_MODEL_BYTES >> 30} GiB.")
            model = read_model(job.model)
        with reporting_full_disk():
            (answers.folder / "weights").unlink(missing_ok=True)  # onnx would append to it
            onnx.save(
                model, path := answers.folder / "model.onnx", save_as_external_data=True, location="weights"
            )
        self.model = onnx.load(path, load_external_data=False)
        self.taps = taps.add_taps(self.model)

    def read_inputs(self, sample: int) -> dict[str, Any]:
        """In the model's own types: a file has texts as NumPy's."""
        dtypes = {value.name: from_onnx_type(value.type).dtype for value in graph_inputs(self.model)}
        stored = self._answers.read(INPUTS, sample)
        return {n: v if isinstance(v, list) else np.asarray(v, dtypes[n]) for n, v in stored.items()}

    def load(self, model: onnx.ModelProto, purpose: str) -> Plain:
        """ONNX Runtime runs its nodes as they are written: it would fuse them in other ways than in the whole."""
        with reporting_full_disk():
            onnx.save(model, path := self._answers.folder / f"{purpose}.onnx")
        # An EP context would be written over the real model's, and an arena would keep every tensor's memory.
        given = self._job.session_options or {}
        settings = {key: value for key, value in given.items() if not key.startswith("ep.context")}
        settings["enable_cpu_mem_arena"] = "false"
        job = replace(self._job, model=path, optimization="none", session_options=settings)
        return self._stack.enter_context(open_plain(job))[2]


class _OpenedPair:
    """Everything here goes by the old model's taps."""

    def __init__(self, old: _Side, new: _Side, first: int) -> None:
        self._old, self._new = old, new
        pairs = _keep_floats(taps.pair_taps(old.model, new.model, old.taps, new.taps), old, first)
        if len(pairs) <= len(old.model.graph.output) and not pairs.keys() - _name_outputs(old.model):
            raise Error("the models have no inner tensor of the same name.")
        self._run_old = old.load(taps.expose(old.model, pairs), "exposed")
        self._run_new = new.load(taps.expose(new.model, pairs.values()), "exposed")
        before, after = self._run_old(old.read_inputs(first)), self._run_new(new.read_inputs(first))
        self._pairs = {a: b for a, b in pairs.items() if _are_alike(before.get(a), after.get(b))}
        if not self._pairs:
            raise Error("the models have no inner tensor of the same name and shape.")
        self._dtypes = {tap: after[other].dtype for tap, other in self._pairs.items()}
        self._run_cut = new.load(taps.cut(new.model, {b: after[b] for b in self._pairs.values()}), "cut")
        stretches = taps.name_stretches(old.model, self._pairs)
        self.probes = {tap: Probe(stretches[tap]) for tap in self._pairs}
        self._seen = 0

    def measure(self, sample: int) -> int:
        """Adds a sample's errors to the probes, and returns how many values they have seen in all."""
        before = self._run_old(self._old.read_inputs(sample))
        after = dict(self._run_new(self._new.read_inputs(sample)))
        for tap, probe in self.probes.items():  # and frees each, so that two sets of values are the most
            probe.add_carried(before[tap], after.pop(self._pairs[tap]))
        own = self._compute_own(sample, before)
        for tap, probe in self.probes.items():
            probe.add_own(before[tap], own[tap])
            self._seen += before[tap].size
        return self._seen

    def try_suspects_alone(self, samples: Sequence[int]) -> None:
        """Only those that are tried on all the samples keep their figure, so that the figures can be compared."""
        suspects = self._rank([tap for tap, probe in self.probes.items() if probe.is_suspect])[:_TRIAL_RUNS]
        if not suspects:
            return
        for tap in suspects:
            self.probes[tap].alone = OutputScorer()
        trials = _TRIAL_RUNS // len(suspects)
        self._try_alone(suspects, samples[:trials])
        if samples[trials:]:
            ranked = self._rank(suspects)
            for tap in ranked[_FINALISTS:]:
                self.probes[tap].alone = None
            self._try_alone(ranked[:_FINALISTS], samples[trials:])

    def _rank(self, chosen: Sequence[str]) -> list[str]:
        return sorted(chosen, key=lambda tap: rank_damage(self.probes[tap].score()))

    def _try_alone(self, suspects: Sequence[str], samples: Sequence[int]) -> None:
        run = None
        for inputs, given in self._give_errors(suspects, samples):
            run = run or self._old.load(taps.add_switches(self._old.model, given), f"switched{len(suspects)}")
            for tap, value in given.items():
                inputs |= zip(taps.name_switch(tap), (np.array(False), value), strict=True)
            exact = flatten_outputs(run(inputs))
            for tap in suspects:
                if (scorer := self.probes[tap].alone) is not None:
                    scorer.add(
                        exact, flatten_outputs(run(inputs | {taps.name_switch(tap)[0]: np.array(True)}))
                    )

    def _give_errors(
        self, suspects: Sequence[str], samples: Sequence[int]
    ) -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
        """For each sample, the old model's inputs, and what the new layers make of the old model's values."""
        for sample in samples:
            before = self._run_old(inputs := self._old.read_inputs(sample))
            own = self._compute_own(sample, before)
            fitting = {
                tap: own[tap] if _are_alike(before[tap], own[tap]) else before[tap] for tap in suspects
            }
            yield inputs, {tap: _convert(value, before[tap].dtype) for tap, value in fitting.items()}

    def _compute_own(self, sample: int, before: Mapping[str, Any]) -> dict[str, Any]:
        fed = {other: _convert(before[tap], self._dtypes[tap]) for tap, other in self._pairs.items()}
        computed = self._run_cut(self._new.read_inputs(sample) | fed)
        return {tap: computed.get(taps.name_computed(other)) for tap, other in self._pairs.items()}


def _keep_floats(pairs: Mapping[str, str], old: _Side, sample: int) -> dict[str, str]:
    """Without what is known to be an integer or a short constant, which may be a shape."""
    arrays = {name: value for name, value in old.read_inputs(sample).items() if not isinstance(value, list)}
    scope = trace_model(old.model, arrays).scope
    known = {tap: scope.get(tap) or Value() for tap in pairs}
    kept = [
        tap
        for tap, value in known.items()
        if (value.info.dtype is None or value.info.dtype.kind == "f")
        and not (value.constant and value.array is not None)
    ]
    values = sum(math.prod(size or 1 for size in known[tap].info.shape or ()) for tap in kept)
    if values > _MOST_SAMPLE_VALUES:
        raise Error(
            f"one sample's inner tensors have {values:,} values. Give a smaller batch, or shorter samples."
        )
    return {tap: pairs[tap] for tap in kept}


def _name_outputs(model: onnx.ModelProto) -> set[str]:
    return {output.name for output in model.graph.output}


def _count_bytes(tensor: onnx.TensorProto) -> int:
    return TensorInfo(tensor.dims, to_dtype(tensor.data_type)).size_bytes or 0


def _are_alike(old: Any, new: Any) -> bool:
    are_floats = all(isinstance(value, np.ndarray) and value.dtype.kind == "f" for value in (old, new))
    return are_floats and old.shape == new.shape


def _convert(value: Any, dtype: np.dtype[Any]) -> Any:
    """What a narrower type cannot hold is clipped: an overflow is the fault of the layer that computes it."""
    if dtype.itemsize < value.dtype.itemsize:
        value = np.where(np.isfinite(value), np.clip(value, np.finfo(dtype).min, np.finfo(dtype).max), value)
    return np.asarray(value, dtype)
