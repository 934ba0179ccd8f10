"""The notes that a report adds to those stored in its profile. Each says only what the counted inferences show."""

from collections.abc import Iterator, Sequence

import numpy as np

from wlprof.analysis.accounting.clock_step import ShortCalls
from wlprof.analysis.accounting.cold import measure_cold_start
from wlprof.analysis.accounting.figures import processes_of
from wlprof.analysis.accounting.measured import Measured
from wlprof.analysis.accounting.sections import Sections
from wlprof.analysis.accounting.where import Descriptions, is_number
from wlprof.analysis.findings import Finding
from wlprof.analysis.roofline.limits import TOLERANCE
from wlprof.data.costs import workload_costs
from wlprof.data.labels import INPUTS, NAME, PHASE
from wlprof.data.notes import Code
from wlprof.data.spans import UNKNOWN
from wlprof.data.tables import Note, Process
from wlprof.data.units import amount, duration

_UNEQUAL_WORK = 1.1
_LISTED = 3  # examples named in one note


def about_whole(measured: Measured) -> Iterator[Note]:
    profile, totals = measured.profile, measured.charged(True).totals.by("workload")
    if lost := profile.events_lost:
        yield Note(Code.EVENTS_LOST, f"{lost:,} events were lost, so this report is incomplete.")
    ran = [profile.workloads[index] for index in np.sort(totals["workload"]).tolist()]
    if fallbacks := list({f"{w.layer} on {w.backend} ({w.fallback})": None for w in ran if w.fallback}):
        yield Note(Code.FALLBACK, f"{len(fallbacks)} of the layers fell back: {_some(fallbacks)}.")
    above = totals.where(
        (totals["least_time_ns"] > 0) & (totals["least_ns"] > TOLERANCE * totals["least_time_ns"])
    )
    if len(above):
        shares = above["least_ns"] / above["least_time_ns"]
        remedy = (
            "run with --peaks measure on an idle machine"
            if any(process.was_run for process in profile.processes)
            else "check them against the machine that ran it"
        )
        layers = [profile.workloads[index].layer for index in above["workload"].tolist()]
        yield Note(
            Code.ABOVE_ROOF,
            f"{len(set(layers)):,} of the layers beat the roof ({layers[shares.argmax()]} by "
            f"{shares.max():.1f} times), and so have no share of it. Either the engine does less work than is counted "
            f"(Winograd, work in place), or the peaks are too low: {remedy}.",
        )


def starved(waiting_share: float, processes: Sequence[Process]) -> Note:
    threaded = any((process.threads or 1) > 1 for process in processes)
    return Note(
        Code.STARVED,
        f"The run was starved of CPU: its threads had no core for {waiting_share:.0%} of the time that they "
        "were ready. Its times are too long and uneven, so no layer is called slow. Other programs"
        f"{', more threads than cores' * threaded} or a container's quota can cause that: "
        "run it again on an idle machine.",
    )


def short_calls(found: ShortCalls, larger_batch: str) -> Note:
    return Note(
        Code.UNDER_CLOCK_STEP,
        f"{found.calls / found.all_calls:.0%} of the calls average under 1 us, which is the step of this profile's "
        f"clock, so many count as 0. The rows can lack up to {duration(found.hidden_ns)} an inference, and small "
        f"ones may be in the wrong order. To rank them, profile a larger input or batch{larger_batch}.",
    )


def repeat_launch_bound(findings: Sequence[Finding], measured: Measured) -> list[Note]:
    """Programs look for this note on PyTorch's profiles, so the finding is one too. Older files have it stored."""
    from_torch = any(process.engine == "torch" for process in processes_of(measured))
    if not from_torch or any(note.code == Code.LAUNCH_BOUND for note in measured.profile.notes):
        return []
    return [Note(Code.LAUNCH_BOUND, one.evidence) for one in findings if one.code == Code.LAUNCH_BOUND]


def mixed_inferences(kinds: Sections) -> Note:
    return Note(
        Code.MIXED_INFERENCES,
        f"This profile has {len(kinds.headings):,} kinds of inference ({_some([h.title for h in kinds.headings])}). "
        "A figure that is not given for one of them is over all together. "
        f"To take one alone, add --where {_selector(kinds)}.",
    )


def _selector(kinds: Sections) -> str:
    named = len({heading.name for heading in kinds.headings}) > 1
    return f"{NAME}=NAME" if named else f"{PHASE}=PHASE"


def mixed_models(measured: Measured) -> Iterator[Note]:
    if len(hashes := {process.model_hash for process in processes_of(measured)} - {None}) > 1:
        message = f"{len(hashes):,} different model files have this name, and are averaged together."
        yield Note(Code.MIXED_INFERENCES, f"{message} --by process shows them apart.")


def many_sections(count: int, most: int) -> Note:
    message = f"Of {count:,} sections, only the {most} with the most time have their own rows. --where selects others."
    return Note(Code.MANY_SECTIONS, message)


def mixed_sizes(measured: Measured) -> Iterator[Note]:
    """A mean over inputs of different sizes describes none of them, and percentiles can miss a rare large one."""
    inferences = measured.selection.descriptions.take(measured.runs)
    if len(shapes := inferences.values_of(INPUTS)[0]) > 1:
        key = _size_label(inferences)
        numbers = sorted(value for value in inferences.values_of(key)[0] if is_number(value))  # type: ignore[type-var]
        how = f"{key} from {numbers[0]} to {numbers[-1]}" if numbers else f"{len(shapes):,} shapes"
        difference, keys = f"their inputs ({how})", [key]
    elif work := _range_of_work(measured):
        difference = f"their work (from {amount(work[0], 'FLOP')} to {amount(work[1], 'FLOP')})"
        keys = [key for key in inferences.all_keys() if len(inferences.values_of(key)[0]) > 1]
    else:
        return
    duration_ns = measured.duration_ns
    times = (
        ""
        if UNKNOWN in duration_ns
        else f", and take from {duration(duration_ns.min())} to {duration(duration_ns.max())}"
    )
    advice = f" `wlprof report --split {keys[0]}` shows them apart." if keys else ""
    message = f"The {measured.inferences:,} inferences differ in {difference}{times}. The figures are over all of them."
    yield Note(Code.MIXED_SIZES, message + advice)


def _size_label(inferences: Descriptions) -> str:
    """The first label that is a number, varies, and follows from the inputs' shapes. Failing that, the shapes."""
    shapes, shape = inferences.values_of(INPUTS)
    for key in inferences.all_keys():
        values, place = inferences.values_of(key)
        pairs = np.unique(shape * np.int64(len(values)) + place)
        if len(values) > 1 and all(map(is_number, values)) and len(pairs) == len(shapes):
            return key
    return INPUTS


def _range_of_work(measured: Measured) -> tuple[float, float] | None:
    """The least and the most FLOPs of an inference, if they differ much."""
    per_run = measured.charged(True).per_run
    if per_run is None or measured.averaged or len(measured.runs) < 2:
        return None
    if "flops" not in per_run.values:  # each workload's is fixed, but inferences may run different ones
        each = np.maximum(workload_costs(measured.profile.workloads, "flops"), 0).astype(float)
        if not each.any():
            return None
        per_run = per_run.with_values(flops=each[per_run["workload"]] * per_run["calls"])
    flops = per_run.total_by("run", "flops", len(measured.selection.head))[measured.runs]
    return (flops.min(), flops.max()) if flops.max() > _UNEQUAL_WORK * flops.min() else None


def cold_start(measured: Measured) -> Iterator[Note]:
    """Other tools do not mark warm-up, so their first run counts unless the user leaves it out.

    So does that of an instrumented model, which on a GPU is many times as long as the rest for being described.
    """
    profile = measured.profile
    foreign = any("file" in process.attributes for process in profile.processes)
    recorded = not foreign and not any(process.was_run for process in profile.processes)
    instrumented = recorded and any(
        w.module is not None and (w.backend or "").startswith("cuda") for w in profile.workloads
    )
    cold = measure_cold_start(measured, same_inputs=instrumented) if foreign or instrumented else None
    if cold is not None:
        ours = ", and wlprof describes each layer as it first runs" * instrumented
        yield Note(
            Code.LOOKS_LIKE_WARMUP,
            f"The first inference took {cold.factor:.1f} times as long as the median of the rest, so it may be "
            f"warm-up{ours}. It is counted; --skip 1 leaves it out.",
        )


def _some(items: Sequence[str]) -> str:
    more = f"; and {len(items) - _LISTED:,} more" if len(items) > _LISTED else ""
    return "; ".join(items[:_LISTED]) + more
