"""Notes on how much of the counted inferences an engine's events, or a model's names, cover.

Their figures change with `--skip` and `--where`, so a reader cannot store them.
"""

from collections.abc import Iterator

import numpy as np

from wlprof.analysis.accounting.figures import processes_of
from wlprof.analysis.accounting.measured import Measured
from wlprof.data.notes import NO_LAUNCH_MESSAGE, Code
from wlprof.data.profile import of_kind
from wlprof.data.spans import NONE, UNKNOWN
from wlprof.data.tables import FROM_GRAPH, NAMED_BY, Note

_LITTLE_SHARE = 0.5


def with_coverage(measured: Measured) -> list[Note]:
    """The profile's stored notes, with these in place of any that have their codes."""
    named = list(_named_by_model(measured))
    replaced = {Code.LITTLE_EXPLAINED, *(note.code for note in named)}
    unlaunched = _count_unlaunched(measured)
    replaced |= set() if unlaunched is None else {Code.NO_LAUNCH}
    named += [Note(Code.NO_LAUNCH, NO_LAUNCH_MESSAGE.format(unlaunched))] if unlaunched else []
    stored = [note for note in measured.profile.notes if note.code not in replaced]
    return [*_explained_by_operators(measured), *stored, *named, *_launched_by_graphs(measured)]


def _count_unlaunched(measured: Measured) -> int | None:
    """The counted kernels and copies of Kineto's traces that have no launch. None if the stored note must do."""
    profile, spans = measured.profile, measured.profile.spans
    if (
        not any(note.code == Code.NO_LAUNCH for note in profile.notes)
        or any(process.engine != "torch" for process in profile.processes)
        or measured.charged(True).per_run is None
    ):
        return None
    has_op = (spans.cause != NONE) & ~of_kind(profile, "inference")[spans.cause]
    lost = of_kind(profile, "kernel", "copy") & (spans.launched_ns == UNKNOWN) & ~has_op
    return int(np.isin(measured.selection.run[lost], measured.runs).sum())


def _launched_by_graphs(measured: Measured) -> Iterator[Note]:
    replayed = np.array([FROM_GRAPH in w.attributes for w in measured.profile.workloads], bool)
    totals = measured.charged(True).totals
    if replayed_ns := totals["device_ns"][replayed[totals["workload"]]].sum():
        remedy = (
            "Profile without the graph to see layers."
            if any("file" in process.attributes for process in measured.profile.processes)
            else "A forward pass gets its layers if the graph is captured while the model is instrumented: "
            "with reduce-overhead, that is in its first few calls."
        )
        yield Note(
            Code.GRAPH_KERNELS,
            f"A graph launched {replayed_ns / totals['device_ns'].sum():.0%} of the device's work, and the trace "
            f"names no layer for it, so each of those kernels is a row. {remedy}",
        )


def _explained_by_operators(measured: Measured) -> Iterator[Note]:
    """An inference in the user's own code need not hold events, but one that an engine marked should."""
    engines = {process.engine for process in processes_of(measured)}
    charged, selection, runs = measured.charged(True), measured.selection, measured.runs
    if not engines or None in engines:
        return
    if charged.per_run is not None:
        empty = ~np.isin(runs, charged.per_run["run"])
    else:
        empty = np.full(len(runs), not len(charged.totals))
    if empty.any():
        cause = (
            " ONNX Runtime writes none if optimising left no node to run, as when every output is a constant, "
            "or if a run replays a captured graph."
        ) * ("onnxruntime" in engines)
        yield Note(
            Code.NO_OPERATORS,
            f"{int(selection.count[runs[empty]].sum()):,} of {measured.inferences:,} inferences have no operator "
            f"events, so all of their time is unattributed.{cause}",
        )
    if engines != {"onnxruntime"} or empty.any() or UNKNOWN in measured.duration_ns:
        return
    run_ns = measured.duration_ns.sum(dtype=float)
    if (node_ns := run_ns - measured.unattributed_ns[runs].sum(dtype=float)) < _LITTLE_SHARE * run_ns:
        yield Note(
            Code.LITTLE_EXPLAINED,
            f"Nodes explain only {node_ns / run_ns:.0%} of the runs' time. The rest is unattributed: "
            "waiting for a device, copying inputs and outputs, or the profiler's own work between tiny nodes.",
        )


def _named_by_model(measured: Measured) -> Iterator[Note]:
    profile = measured.profile
    models = dict.fromkeys(w.attributes[NAMED_BY] for w in profile.workloads if NAMED_BY in w.attributes)
    if not models:
        return
    totals = measured.charged(True).totals.by("workload")
    ran = [profile.workloads[index] for index in totals["workload"].tolist()]
    layers = np.array(
        [w.kind == "layer" and profile.processes[w.process].model_hash is None for w in ran], bool
    )
    named = np.array([NAMED_BY in w.attributes for w in ran], bool)
    total_ns, named_ns = (totals["time_ns"][rows].sum(dtype=float) for rows in (layers, named))
    share = f", with {named_ns / total_ns:.1%} of the layers' time" if total_ns else ""
    yield Note(
        Code.MODEL_NAMES,
        f"{', '.join(models)} names {int(named.sum()):,} of {int(layers.sum()):,} layers{share}. "
        "A fused kernel may hold more source layers than its name gives.",
    )
