"""When an inference, or a part of one, begins and ends, given that a device runs behind its host."""

import functools

import numpy as np

from wlprof.analysis.generation.passes import OUTSIDE
from wlprof.analysis.generation.requests import find_phases
from wlprof.data.profile import Profile, of_kind, process_of
from wlprof.data.spans import NONE, UNKNOWN, Ints, Mask
from wlprof.data.tables import SAMPLE

NEVER = np.iinfo(np.int64).max
_PROMPT_NS = 100_000  # a kernel that starts this soon after its launch found the device idle


def has_device(profile: Profile) -> bool:
    return any(track.kind == "device" for track in profile.tracks)


def find_device_work(profile: Profile) -> Mask:
    """The spans in which a device worked, as far as they have a place on the timeline."""
    spans = profile.spans
    on_device = np.array([track.kind == "device" for track in profile.tracks], bool)[spans.track]
    work: Mask = on_device & spans.timed() & ~of_kind(profile, "wait", "inference")
    return work


def split_by(key: Ints, rows: Ints) -> list[Ints]:
    """The rows of each distinct key, in the order given. `key` has a value for each of `rows`."""
    order = np.argsort(key, kind="stable")
    return np.split(rows[order], np.flatnonzero(np.diff(key[order])) + 1) if len(rows) else []


def follow_device(
    profile: Profile, group: Ints, start_ns: Ints, end_ns: Ints, *, chain: Ints, earliest_ns: Ints
) -> tuple[Ints, Ints]:
    """Moves the host's start and end of some groups of spans to where their device work puts them.

    A group ends when its device work does. It begins no sooner than `earliest_ns`, and than the end of those before
    it in its `chain`, unless one of its kernels does. `group` has each span's group, or NONE.
    """
    spans = profile.spans
    rows = np.flatnonzero(find_device_work(profile) & (group != NONE))
    end_ns = end_ns.copy()
    np.maximum.at(end_ns, group[rows], spans.start_ns[rows] + spans.duration_ns[rows])
    first_ns, first_kernel_ns = np.full(len(start_ns), NEVER), np.full(len(start_ns), NEVER)
    kernels = rows[~of_kind(profile, "copy")[rows]]  # inputs are often copied ahead, on another stream
    np.minimum.at(first_ns, group[rows], spans.start_ns[rows])
    np.minimum.at(first_kernel_ns, group[kernels], spans.start_ns[kernels])
    first_ns = np.where(first_kernel_ns == NEVER, first_ns, first_kernel_ns)
    free_ns, order = earliest_ns.copy(), np.argsort(start_ns, kind="stable")
    for own in split_by(chain[order], order):
        free_ns[own[1:]] = np.maximum(free_ns[own[1:]], np.maximum.accumulate(end_ns[own[:-1]]))
    return np.where(first_ns == NEVER, start_ns, np.maximum(start_ns, np.minimum(free_ns, first_ns))), end_ns


def find_shortened(profile: Profile) -> Mask:
    """The inferences that `separate_passes` took requests out of. Their times no longer match a device's."""
    return find_phases(profile.spans, OUTSIDE)


def time_inferences(profile: Profile, heads: Ints) -> tuple[Ints, Ints]:
    """Every span's start and duration, with those of `heads` following their device work.

    `heads` must be all the outermost inferences, since one that does not count still delays the next.
    """
    spans = profile.spans
    heads = heads[(spans.timed() & ~find_shortened(profile))[heads]]
    place = np.full(len(spans) + 1, NONE)
    place[heads] = np.arange(len(heads))
    start_ns, duration_ns = spans.start_ns.copy(), spans.duration_ns.copy()
    group, process = place[spans.inference], process_of(profile)[heads]
    host_start_ns, host_end_ns = start_ns[heads], start_ns[heads] + duration_ns[heads]
    follow = functools.partial(
        follow_device, profile, group, host_start_ns, host_end_ns, chain=spans.track[heads]
    )
    earliest_ns = _find_backlog_end(profile)[process]
    start_ns[heads], end_ns = follow(earliest_ns=earliest_ns)
    # A host that does not wait may be far ahead, and a sample lacks the inferences that its device was still on.
    sampled = np.array([SAMPLE in each.attributes for each in profile.processes], bool)[process]
    if (ahead := sampled & (end_ns > host_end_ns)).any():
        # In a steady state a call takes no longer than its inference, even if it waits for the one before.
        latest_ns = end_ns - (host_end_ns - host_start_ns)
        free_ns = np.minimum(_find_idle_start(profile, group, host_start_ns), latest_ns)
        start_ns[heads], end_ns = follow(earliest_ns=np.where(ahead, free_ns, earliest_ns))
    duration_ns[heads] = end_ns - start_ns[heads]
    return start_ns, duration_ns


def _find_idle_start(profile: Profile, group: Ints, start_ns: Ints) -> Ints:
    """For each group whose first kernel found the device idle, its start plus the host's waits before that kernel.
    Else NEVER."""
    spans, grouped = profile.spans, group != NONE
    kernels = np.flatnonzero(find_device_work(profile) & ~of_kind(profile, "copy") & grouped)
    kernels = kernels[np.argsort(spans.start_ns[kernels], kind="stable")]
    firsts = kernels[np.unique(group[kernels], return_index=True)[1]]
    launched_ns = spans.launched_ns[firsts]
    firsts = firsts[(launched_ns != UNKNOWN) & (spans.start_ns[firsts] - launched_ns < _PROMPT_NS)]
    first_ns = np.full(len(start_ns), UNKNOWN)
    first_ns[group[firsts]] = spans.start_ns[firsts]
    waits = np.flatnonzero(of_kind(profile, "wait") & grouped & spans.timed())
    waits = waits[spans.start_ns[waits] + spans.duration_ns[waits] <= first_ns[group[waits]]]
    free_ns = start_ns.copy()
    np.add.at(free_ns, group[waits], spans.duration_ns[waits])
    return np.where(first_ns == UNKNOWN, NEVER, free_ns)


def _find_backlog_end(profile: Profile) -> Ints:
    """For each process, when its device had done what was launched before the trace began. Else UNKNOWN."""
    spans, work, process = profile.spans, find_device_work(profile), process_of(profile)
    known = (spans.link() != NONE) | (spans.launched_ns != UNKNOWN) | (spans.inference != NONE)
    first_ns, end_ns = np.full(len(profile.processes), NEVER), np.full(len(profile.processes), UNKNOWN)
    kernels = work & known & ~of_kind(profile, "copy")
    np.minimum.at(first_ns, process[kernels], spans.start_ns[kernels])
    backlog = work & ~known & (spans.start_ns < first_ns[process])
    np.maximum.at(end_ns, process[backlog], (spans.start_ns + spans.duration_ns)[backlog])
    return end_ns
