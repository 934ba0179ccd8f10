"""Replays of a CUDA graph that wlprof did not see captured. test_cuda.py has the same on a real card."""

from contextlib import nullcontext

import pytest

import wlprof
from wlprof.recorder import cuda

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.skipif(cuda.buffers is None, reason="wlprof was installed with no compiler")


class Graph:
    replays = 0

    def replay(self):
        self.replays += 1

    capture_begin = capture_end = replay


@pytest.fixture
def graph(monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    with wlprof.instrument(torch.nn.Identity()):
        yield Graph()


def is_noted(recording):
    return "unmarked_replay" in {note.code for note in recording.profile.notes}


@pytest.mark.parametrize("sample", [1, 1e-9])
@pytest.mark.parametrize(
    ("around", "noted"), [(nullcontext, True), (wlprof.inference, False), (wlprof.event, False)]
)
def test_only_a_replay_that_nothing_marks_gets_a_note(graph, around, noted, sample):
    with wlprof.record(sample=sample) as recording, around("replay"):
        graph.replay()
    assert (is_noted(recording), graph.replays) == (noted, 1)


def test_a_replay_in_a_backward_pass_gets_none(graph):
    weight = torch.ones(1, requires_grad=True)
    weight.register_hook(lambda _: graph.replay())
    with wlprof.record() as recording:
        weight.sum().backward()
    assert (is_noted(recording), graph.replays) == (False, 1)
