"""Findings about why a device was not computing."""

import statistics

from wlprof.analysis.accounting.cold import measure_cold_start
from wlprof.analysis.accounting.device import GAPS_EXAMINED
from wlprof.analysis.accounting.device_time import DeviceTime
from wlprof.analysis.accounting.figures import processes_of
from wlprof.analysis.findings.evidence import Evidence, Finding
from wlprof.data.units import duration

_STARVED_SHARE = 0.4
_MOSTLY_REPLAYED = 0.5


def launch_bound(found: Evidence) -> Finding | None:
    device = found.figures.occupancy.device
    if device is None or device.starved_ns is None or not (profiled_ns := found.figures.latency.mean_ns):
        return None
    # After --generate, those times are of whole requests.
    processes = [process for process in processes_of(found.measured) if not process.unprofiled_first_token_ns]
    unprofiled = [ns for process in processes for ns in process.unprofiled_ns]
    latency_ns = statistics.median(unprofiled) if unprofiled else profiled_ns
    # Profiling slows the host, so all that it adds is taken to be starved time.
    starved_ns = device.starved_ns - (device.starved_by_cpu_work_ns or 0) - max(profiled_ns - latency_ns, 0)
    # So is all that a cold first inference adds, and the others must be starved without that.
    cold = None if unprofiled else measure_cold_start(found.measured, same_inputs=True)
    cold_ns = cold.extra_ns if cold else 0
    if starved_ns - cold_ns <= _STARVED_SHARE * (latency_ns - cold_ns):
        return None
    return Finding(
        "launch_bound",
        starved_ns,
        f"The device waits for the host to launch kernels for {duration(starved_ns)} of "
        f"{'an unprofiled ' * bool(unprofiled)}{duration(latency_ns)} ({starved_ns / latency_ns:.0%}), "
        f"and works for {duration(device.busy_ns)}."
        + " Profiling slows the host, so without it the wait is shorter."
        * (not unprofiled),
        _advise_on_starvation(device, found.figures.inferences),
    )


def _advise_on_starvation(device: DeviceTime, inferences: int) -> str:
    half_ns = (device.starved_ns or 0) / 2
    for gap in device.gaps:
        where = f"in {gap.host}" if gap.host else "outside any event"
        if gap.duration_ns > half_ns and gap.inferences > max(min(inferences, GAPS_EXAMINED) / 2, 1):
            return (
                f"Much of that is a gap of up to {duration(gap.duration_ns)} that keeps coming, mainly {where}. "
                "Shorten that code, or launch work before it."
            )
        if gap.duration_ns > half_ns * inferences:
            return (
                f"Most of that is one gap of {duration(gap.duration_ns)}, mainly {where}. If that is start-up, "
                "profile a later run. Otherwise shorten that code, or launch work before it."
            )
    if (device.replayed_share or 0) > _MOSTLY_REPLAYED:
        return (
            f"A graph already launches {device.replayed_share:.0%} of the kernels. Shorten the host's code between "
            "its replays, or use a larger batch. Faster kernels will help little."
        )
    return (
        "Use a larger batch, shorten the host's work between launches, or launch less often by fusing layers or "
        "capturing a graph. Faster kernels will help little."
    )


def straggler(found: Evidence) -> Finding | None:
    device = found.figures.occupancy.device
    if device is None or (late := device.straggler) is None:
        return None
    return Finding(
        "straggler",
        late.waited_ns,
        f"Of these {late.ranks:,} ranks, rank {late.rank} is the straggler: the others spend "
        f"{duration(late.waited_ns)} longer in collectives in each inference, waiting for it.",
        f"Give `wlprof compare` another rank's trace and that of rank {late.rank}, to see what it does slower.",
    )
