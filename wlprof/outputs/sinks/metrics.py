"""A live recording's figures as OpenTelemetry metrics. docs/dashboards.md lists them."""

import math
import os
import threading
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from opentelemetry.context import Context
from opentelemetry.metrics import Histogram, MeterProvider

from wlprof.analysis.accounting.charges import charge
from wlprof.analysis.accounting.grouping import UNKNOWN_LABEL
from wlprof.analysis.accounting.selection import count_exactly
from wlprof.analysis.accounting.sums import Sums
from wlprof.analysis.accounting.timeline import unattributed_ns
from wlprof.analysis.accounting.windows import has_device, time_inferences
from wlprof.data.generation import GENERATE
from wlprof.data.ownership import find_setup
from wlprof.data.profile import Profile
from wlprof.data.spans import NONE, Ints
from wlprof.data.text import encodable
from wlprof.outputs.meters.provider import ExportingProvider
from wlprof.outputs.sinks.genai import RequestMetrics
from wlprof.outputs.sinks.histograms import make_exemplar_context, record_values
from wlprof.outputs.sinks.places import Labels, Layer, Model, Places
from wlprof.recorder.delivery import Finished, Part

STALL_SHARE = 0.2
"""A layer that takes this much of an inference gets a series. In one over `slow_ms`, it has stalled."""

_OUTLASTS = 1.05
_OUTCOMES = ("ok", "failed", "partial")
_LAYER_KEYS = ("wlprof.layer", "wlprof.backend")
_LAST_EXPORT_MS = 5000

# A child that is forked while another thread is inside the SDK would inherit the SDK's locks, held for ever.
_in_sdk = threading.Lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_in_sdk.acquire, after_in_parent=_in_sdk.release, after_in_child=_in_sdk.release
    )


def _list_bounds_s(*steps: float) -> list[float]:
    """From 1 us to 100 s, with these steps in each decade."""
    return [float(f"{step}e{power}") for power in range(-6, 2) for step in steps] + [100.0]


_INFERENCE_BOUNDS_S = _list_bounds_s(1, 1.5, 2, 3, 4, 5, 6, 8)
_BACKEND_BOUNDS_S = _list_bounds_s(1, 1.5, 2, 3, 5, 7)
_LAYER_BOUNDS_S = _list_bounds_s(1, 2, 3, 5)


@dataclass(frozen=True)
class _Kept:
    """A part's inferences whose layers are known. A place among them is a run."""

    profile: Profile
    charges: Sums
    """By workload and run."""
    duration_ns: Ints
    unattributed_ns: Ints
    exemplars: dict[int, Context]
    """By run."""


@dataclass
class _Budget:
    """Keeps a model's estimated totals within the time that its inferences really took.

    An engine's profiler slows the sampled runs alone, and mostly between their layers.
    """

    true_s: float = 0.0
    layers_s: float = 0.0
    unattributed_s: float = 0.0

    def add_estimate(self, layers_s: float, unattributed_s: float) -> tuple[float, float]:
        """Returns what to multiply each by. That is by the sums so far, as a single sample says little."""
        self.layers_s += layers_s
        self.unattributed_s += unattributed_s
        if (excess_s := self.layers_s + self.unattributed_s - self.true_s) <= 0:
            return 1.0, 1.0
        if excess_s < self.unattributed_s:
            return 1.0, 1 - excess_s / self.unattributed_s
        return self.true_s / self.layers_s if self.layers_s else 1.0, 0.0


class MetricsSink:
    """Counts and latencies are of every inference. Layers' times come from the sampled ones that were whole.

    With `traced`, the kept inferences are sent as traces too, so that exemplars can name them.
    """

    name = "the meter provider"
    wants_every_inference = True

    def __init__(self, meter_provider: MeterProvider, *, traced: bool = False) -> None:
        self._provider, self._traced = meter_provider, traced
        meter = meter_provider.get_meter("wlprof")

        def histogram(of: str, description: str, bounds_s: list[float]) -> Histogram:
            return meter.create_histogram(
                f"wlprof.{of}.duration", "s", description, explicit_bucket_boundaries_advisory=bounds_s
            )

        self._inference_s = histogram("inference", "Latency of whole inferences", _INFERENCE_BOUNDS_S)
        self._backend_s = histogram("backend", "A backend's time in a sampled inference", _BACKEND_BOUNDS_S)
        self._layer_s = histogram("layer", "A layer's time in a sampled inference", _LAYER_BOUNDS_S)
        self._unattributed_s = histogram(
            "unattributed", "Time that no layer explains in a sampled inference", _LAYER_BOUNDS_S
        )
        self._stall_s = histogram(
            "layer.stall", "A layer's time in a slow inference that it took much of", _BACKEND_BOUNDS_S
        )
        counter = meter.create_counter
        self._inferences = counter("wlprof.inferences", "{inference}", "Inferences, by outcome")
        self._sampled = counter("wlprof.inferences.sampled", "{inference}", "Whole inferences in the sample")
        self._slow = counter("wlprof.inferences.slow", "{inference}", "Inferences over slow_ms")
        self._backend_time = counter("wlprof.backend.time", "s", "Time of a backend's layers")
        self._layer_time = counter("wlprof.layer.time", "s", "A layer's device time, else its self time")
        self._layer_calls = counter("wlprof.layer.calls", "{call}", "Executions of a layer")
        self._unattributed = counter("wlprof.unattributed.time", "s", "Inference time that no layer explains")
        self._lost = counter("wlprof.events.lost", "{event}", "Events not recorded, or not delivered")
        self._places = Places()
        self._requests = RequestMetrics(
            meter, lambda name: self._places.find_model(name, GENERATE).labels["wlprof.model"]
        )
        self._pid = os.getpid()
        self._unexplained = Counter[Model]()  # whole inferences for which no sampled one has stood yet
        self._owed_calls = defaultdict[object, float](float)  # by model and layer: an estimate's fraction
        self._outlasts: dict[Model, bool] = {}  # whether its device work has gone on after its call returned
        self._budgets = defaultdict[Model, _Budget](_Budget)
        with _in_sdk:
            self._count_lost(0, 0)

    def count_unsent(self, spans: int) -> None:
        """Any thread may call it."""
        with _in_sdk:
            self._count_lost(0, spans)

    def send(self, part: Part, missed: int, stop: threading.Event) -> tuple[int, str]:
        """`missed` is ignored, as `count_unsent` has been told of those spans."""
        with _in_sdk:
            if self._pid != os.getpid():  # the parent's inferences are the parent's to account for
                self._pid = os.getpid()
                self._unexplained.clear()
                self._budgets.clear()
            self._count_lost(part.profile.events_lost, 0)
            self._publish(part)
        return 0, ""

    def close(self) -> None:
        """An application's own provider is the application's to flush and shut down."""
        if isinstance(self._provider, ExportingProvider):
            self._provider.shutdown(_LAST_EXPORT_MS)

    def _count_lost(self, events: int, spans: int) -> None:
        self._lost.add(events, {"wlprof.reason": "memory_limit"})
        self._lost.add(spans, {"wlprof.reason": "unsent"})

    def _publish(self, part: Part) -> None:
        spans = part.profile.spans
        of_model: dict[Model, list[Finished]] = defaultdict(list)
        exemplars: dict[int, Context] = {}  # by row
        heads_here = np.flatnonzero(spans.inference == np.arange(len(spans)))
        latency_ns = time_inferences(part.profile, heads_here)[1] if has_device(part.profile) else None
        for each in part.list_inferences():
            model = self._places.find_model(each.name, each.phase)
            if each.row is not None and each.duration_ns is not None and not spans.extra[each.row]:
                true_ns = each.duration_ns if latency_ns is None else int(latency_ns[each.row])
                self._outlasts[model] = (
                    self._outlasts.get(model, False) or true_ns > _OUTLASTS * each.duration_ns
                )
                each = each._replace(duration_ns=true_ns)
            of_model[model].append(each)
            if each.row is not None and (context := self._find_exemplar(part, each)):
                exemplars[each.row] = context
        self._requests.publish(part.profile, exemplars)
        heads, models = [], []
        for model, inferences in of_model.items():
            rows = np.array([each.row for each in inferences if each.row is not None], np.int32)
            self._publish_inferences(model, inferences, exemplars, part)
            self._slow.add(int(spans.slow[rows].sum()), model.labels)
            heads += (whole := rows[~spans.partial[rows]].tolist())
            models.append((model, np.arange(len(heads) - len(whole), len(heads))))
        if not heads:
            return
        kept = _account(part.profile, np.array(heads), exemplars)
        sampled, slow = ~(spans.failed | spans.extra)[heads], spans.slow[heads]
        for model, runs in models:
            self._publish_sampled(model, kept, runs[sampled[runs]])
            self._publish_stalls(model, kept, runs[slow[runs]])

    def _find_exemplar(self, part: Part, kept: Finished) -> Context | None:
        if self._traced and kept.trace_id and kept.span_id:
            return make_exemplar_context(kept.trace_id, kept.span_id)
        parent = part.parents.get(NONE if kept.row is None else kept.row)
        return None if parent is None else make_exemplar_context(parent.trace_id, parent.span_id)

    def _publish_inferences(
        self, model: Model, inferences: Sequence[Finished], exemplars: dict[int, Context], part: Part
    ) -> None:
        counts = Counter(each.outcome for each in inferences)
        for outcome in _OUTCOMES:
            self._inferences.add(counts[outcome], model.labels | {"wlprof.outcome": outcome})
        self._unexplained[model] += counts["ok"]
        whole = [each for each in inferences if each.outcome == "ok"]
        if part.uses_cuda and self._outlasts.get(
            model, True
        ):  # of the others, only the time to launch is known
            extra = part.profile.spans.extra
            whole = [each for each in whole if each.row is not None and not extra[each.row]]
            self._budgets[model].true_s = math.inf
        latency_s = np.array([each.duration_ns for each in whole], float) / 1e9
        self._budgets[model].true_s += float(latency_s.sum())
        rows = np.array([NONE if each.row is None else each.row for each in whole], np.int32)
        record_values(
            self._inference_s,
            [model.labels],
            np.zeros_like(rows),
            latency_s,
            exemplars,
            rows,
            _INFERENCE_BOUNDS_S,
        )

    def _publish_sampled(self, model: Model, kept: _Kept, runs: Ints) -> None:
        """In the counters, these runs stand for all whole inferences since the last sampled one.

        So a counter's rate over that of the inferences is a mean, whatever chose the sample.
        """
        self._sampled.add(len(runs), model.labels)
        if not len(runs):
            return
        weight = self._unexplained.pop(model) / len(runs)
        rest_s = kept.unattributed_ns[runs] / 1e9
        whole_s, all_rest_s = weight * float(kept.duration_ns[runs].sum()) / 1e9, weight * float(rest_s.sum())
        of_layers, of_rest = self._budgets[model].add_estimate(whole_s - all_rest_s, all_rest_s)
        self._unattributed.add(of_rest * all_rest_s, model.labels)
        record_values(self._unattributed_s, [model.labels], np.zeros_like(runs), rest_s, kept.exemplars, runs)

        layers, charges = _charge_layers(model, kept, runs)
        times_ns = charges.total_by("layer", "time_ns", len(layers))
        self._places.admit_layers(model, dict(zip(layers, times_ns.tolist(), strict=True)))
        self._admit_stalled(model, kept, layers, charges)
        by_backend = ("wlprof.backend",), [layer[1:] for layer in layers], self._backend_time, self._backend_s
        by_layer = _LAYER_KEYS, list(map(model.name_layer, layers)), self._layer_time, self._layer_s
        for keys, names, counter, histogram in (by_backend, by_layer):
            distinct, labels, sums = _gather_series(model, keys, names, charges)
            for total in sums.by("series").entries():
                counter.add(of_layers * weight * total["time_ns"] / 1e9, labels[total["series"]])
                if counter is self._layer_time:
                    key = model, distinct[total["series"]]
                    calls, self._owed_calls[key] = divmod(self._owed_calls[key] + weight * total["calls"], 1)
                    self._layer_calls.add(int(calls), labels[total["series"]])
            record_values(
                histogram, labels, sums["series"], sums["time_ns"] / 1e9, kept.exemplars, sums["run"]
            )

    def _publish_stalls(self, model: Model, kept: _Kept, runs: Ints) -> None:
        if not len(runs):
            return
        layers, charges = _charge_layers(model, kept, runs)
        stalls = self._admit_stalled(model, kept, layers, charges)
        _, labels, sums = _gather_series(model, _LAYER_KEYS, list(map(model.name_layer, layers)), stalls)
        record_values(
            self._stall_s, labels, sums["series"], sums["time_ns"] / 1e9, kept.exemplars, sums["run"]
        )

    def _admit_stalled(self, model: Model, kept: _Kept, layers: list[Layer], charges: Sums) -> Sums:
        """Gives a place to each layer that took much of one inference, and returns those charges."""
        stalls = charges.where(charges["time_ns"] >= STALL_SHARE * kept.duration_ns[charges["run"]])
        for place in np.unique(stalls["layer"]).tolist():
            self._places.admit_layer(model, layers[place], urgent=True)
        return stalls


def _account(profile: Profile, heads: Ints, exemplars: dict[int, Context]) -> _Kept:
    selection = count_exactly(profile, find_setup(profile), heads)
    return _Kept(
        profile,
        charge(profile, selection).only("time_ns", "calls"),
        selection.duration_ns,
        unattributed_ns(profile, selection),
        {run: exemplars[row] for run, row in enumerate(heads.tolist()) if row in exemplars},
    )


def _charge_layers(model: Model, kept: _Kept, runs: Ints) -> tuple[list[Layer], Sums]:
    """The layers that ran in these runs, and their sums by `run` and by `layer`, a place in that list."""
    charges = kept.charges.where(np.isin(kept.charges["run"], runs))
    totals = charges.by("workload")
    layers: dict[Layer, int] = {}
    of_workload = np.zeros(len(kept.profile.workloads), np.int32)
    for index in totals["workload"][np.argsort(-totals["time_ns"], kind="stable")].tolist():
        workload = kept.profile.workloads[index]
        layer = encodable(workload.layer), model.name_backend(encodable(workload.backend or UNKNOWN_LABEL))
        of_workload[index] = layers.setdefault(layer, len(layers))
    return list(layers), charges.by("run", layer=of_workload[charges["workload"]])


def _gather_series(
    model: Model, keys: Sequence[str], names: Sequence[tuple[str, ...]], charges: Sums
) -> tuple[list[tuple[str, ...]], list[Labels], Sums]:
    """`names` has each layer's values for `keys`. Returns the distinct ones, their labels, and sums by `run` and
    by `series`, a place in both lists."""
    places: dict[tuple[str, ...], int] = {}
    of_layer = np.array([places.setdefault(name, len(places)) for name in names], np.int32)
    labels = [model.labels | dict(zip(keys, name, strict=True)) for name in places]
    return list(places), labels, charges.by("run", series=of_layer[charges["layer"]])
