"""Pairing CUDA's work with its calls, whatever order and batches the records come in."""

import itertools
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from wlprof.recorder import cuda
from wlprof.recorder.cuda.cupti import Drained
from wlprof.recorder.cuda.pairing import Pairing
from wlprof.recorder.cuda.records import DRIVER_CALL, KERNEL, RECORD, RUNTIME_CALL, SWITCH, Record

pytestmark = pytest.mark.skipif(cuda.buffers is None, reason="wlprof was installed with no compiler")
LAUNCH, WAIT, OTHER = 1, 2, 3
CALLS = {
    (DRIVER_CALL, LAUNCH): "cuLaunchKernel",
    (DRIVER_CALL, WAIT): "cuStreamSynchronize",
    (RUNTIME_CALL, LAUNCH): "cudaLaunchKernel",
}
THREADS, TASKS = [7, 2**32 - 1], [1, 2**64 - 1]


def make_record(kind, name, start_ns, end_ns, correlation=0, place=0, device=0, detail=0):
    return Record(kind, name, start_ns, end_ns, correlation, place, device, 0, detail, 0)


def pair(pairing, records, whole_until_ns=0):
    """Thread, task, the call's end, name, start and queue of each row; and the number lost."""
    data = b"".join(RECORD.pack(*record) for record in records)
    launched, lost = pairing.pair(Drained(data, {1: b"one", 2: b"two"}, 0, whole_until_ns))
    assert all(list(group.returned_ns) == sorted(group.columns[1]) for group in launched)
    return [
        (group.thread, group.task, returned_ns, event.workload.name, start_ns, queue)
        for group in launched
        for _, returned_ns, event, start_ns, _, queue, _ in zip(*group.columns, strict=True)
    ], lost


kernels = st.tuples(st.sampled_from([1, 2]), st.integers(0, 1), st.sampled_from([7, 2**32 - 1]))
launches = st.tuples(
    st.sampled_from(THREADS), st.sampled_from(TASKS), st.booleans(), st.lists(kernels, max_size=3)
)


@given(st.lists(launches, max_size=12), st.data())
def test_each_piece_of_work_comes_once_with_its_own_call(made, data):
    switches, records, expected = [], [], []
    for number, (thread, task, waits, work) in enumerate(made, 1):
        now_ns = 100 * number
        switches.append(make_record(SWITCH, 0, now_ns + 9, 0, place=thread, detail=task))
        records.append(
            make_record(DRIVER_CALL, WAIT if waits else LAUNCH, now_ns, now_ns + 9, number, thread)
        )
        records.append(make_record(DRIVER_CALL, OTHER, now_ns, now_ns + 5, number, thread))
        expected += [(thread, task, now_ns + 9, "cuStreamSynchronize", now_ns, None)] * waits
        for name, device, stream in work:
            records.append(make_record(KERNEL, name, now_ns + 20, now_ns + 30, number, stream, device))
            expected.append(
                (thread, task, now_ns + 9, ["one", "two"][name - 1], now_ns + 20, (device, stream))
            )
    records = data.draw(st.permutations(records))
    cuts = sorted(data.draw(st.lists(st.integers(0, len(records)), max_size=3)))
    batches = [switches, *(records[a:b] for a, b in itertools.pairwise([0, *cuts, len(records)]))]
    pairing = Pairing(CALLS)
    assert Counter(row for batch in batches for row in pair(pairing, batch)[0]) == Counter(expected)


def test_a_runtime_call_and_the_drivers_inside_it_launch_once():
    calls = [make_record(DRIVER_CALL, LAUNCH, 11, 18, 5, 7), make_record(RUNTIME_CALL, LAUNCH, 10, 19, 5, 7)]
    kernel, unended = make_record(KERNEL, 1, 20, 30, 5, 3), make_record(KERNEL, 1, 0, 0, 5, 3)
    assert pair(Pairing(CALLS), [*calls, kernel, unended]) == ([(7, 0, 18, "one", 20, (0, 3))], 1)


def test_what_can_no_longer_be_paired_is_forgotten():
    pairing, minute_ns = Pairing(CALLS), 60 * 10**9
    pair(pairing, [make_record(DRIVER_CALL, LAUNCH, 1, 2, 5), make_record(KERNEL, 1, 3, 4, 6)], 2 * minute_ns)
    others = [make_record(KERNEL, 1, 3, 4, 5), make_record(DRIVER_CALL, LAUNCH, 1, 2, 6)]
    assert pair(pairing, others) == ([], 0)
