"""Random programs on the captured records: wherever work is launched and whenever its records come, it counts once."""

import asyncio
import tempfile
from contextlib import nullcontext

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import wlprof
from tests.support.cuda_card import Card, capture_graph
from wlprof.recorder import cuda
from wlprof.recorder.cuda import clock

pytestmark = pytest.mark.skipif(cuda.buffers is None, reason="wlprof was installed with no compiler")

ACTIONS = st.tuples(
    st.sampled_from(["here", "thread", "task"]),
    st.booleans(),  # whether it is inside an event
    st.sampled_from(["conv", "fetch", "replay"]),
    st.sampled_from(["none", "first", "all"]),  # the records that come straight after it
)
REQUESTS = st.lists(st.lists(ACTIONS, min_size=1, max_size=3), min_size=1, max_size=3)


async def serve(card, actions, flush):
    def act(in_event, step, comes):
        with wlprof.event("before"):
            pass
        with wlprof.event(step) if in_event else nullcontext():
            card.play(step)
        if comes != "none":
            card.finish() if comes == "all" else card.finish_first()
            flush()

    async def act_in_task(*action):
        act(*action)

    with wlprof.inference("net"):
        for where, *action in actions:
            if where == "here":
                act(*action)
            else:
                thread = where == "thread"
                await asyncio.create_task(asyncio.to_thread(act, *action) if thread else act_in_task(*action))
            await asyncio.sleep(0)


@settings(max_examples=60)
@given(requests=REQUESTS, live=st.booleans(), only_slow=st.booleans())
def test_all_work_counts_once(requests, live, only_slow):
    async def serve_all(flush):
        await asyncio.gather(*(serve(card, actions, flush) for actions in requests))

    options = {"sample": 1e-12, "slow_ms": 1e-6} if only_slow else {}
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory() as folder:
        patch.setattr(cuda, "is_in_use", lambda: True)
        patch.setattr(clock, "_made", [clock.Clock(card := Card())])
        _graph = capture_graph(card)
        with wlprof.record(to=folder if live else None, **options) as recording:
            asyncio.run(serve_all(recording.flush if live else clock.find_clock().collect))
            card.finish()
        where = {"slow": True} if only_slow else None
        report = wlprof.report(folder if live else recording.profile, where=where).to_dict()
    steps = [step for actions in requests for _, _, step, _ in actions]
    rows, count = {row["layer"]: row for row in report["rows"]}, len(requests)
    assert (report["inferences"], report["events_lost"]) == (count, 0)
    assert count * sum(row["device_ns"] or 0 for row in rows.values()) == pytest.approx(
        sum(map(card.work_ns, steps))
    )
    assert rows.get("product", {"calls": 0})["calls"] == steps.count("replay")
    assert not rows["before"]["device_ns"]
