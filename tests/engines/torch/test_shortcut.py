"""The short way through a module's call gives what the general way does, and runs all that PyTorch would."""

import gc
import sys
import types
import weakref

import pytest

import wlprof
from wlprof.engines.torch import private, stand_in

torch = pytest.importorskip("torch")
nn, modules = torch.nn, torch.nn.modules.module
pytestmark = pytest.mark.skipif(not wlprof.recorder.core.COMPILED, reason="the C parts are not in use")
X = torch.ones(2, 4)
SAMPLES = pytest.mark.parametrize("sample", [1.0, 1e-12])


class Witness(nn.Module):
    """Knows which function called its `forward` last."""

    fails = False

    def forward(self, x):
        self.called_from = sys._getframe(1).f_code.co_name
        if self.fails:
            raise KeyError("planted")
        return x * 2


class Net(nn.Module):
    """It multiplies on both sides of its children, and so is watched while they are not."""

    def __init__(self):
        super().__init__()
        self.linear, self.witness = nn.Linear(4, 4), Witness()

    def forward(self, x):
        x = self.linear(x @ torch.eye(4))
        try:
            x = self.witness(x=x)
        except KeyError:
            x = -x
        return x @ torch.eye(4)


def describe(profile):
    rows = wlprof.report(profile).to_dict()["rows"]
    return {row["layer"]: (row["calls"], row["flops"]) for row in rows}, int(profile.spans.failed.sum())


@SAMPLES
def test_a_known_call_goes_straight_to_forward(sample):
    net = Net()
    with wlprof.instrument(net), wlprof.record(sample=sample):
        net(X), net(X)
    assert net.witness.called_from == "call"


@pytest.mark.parametrize("short", [True, False])
def test_both_ways_count_alike_as_shapes_change_and_calls_fail(monkeypatch, short):
    if not short:
        monkeypatch.setattr(stand_in, "shortcut", None)
    net = Net()
    with wlprof.instrument(net), wlprof.record() as recording:
        for rows, net.witness.fails in [(2, False), (2, False), (2, True), (6, False), (6, True), (6, False)]:
            assert torch.equal(
                net(x := torch.ones(rows, 4)), net.linear.forward(x) * (2 - 3 * net.witness.fails)
            )
    product = 2 * 4 * 4 * 4  # for the mean of 4 rows
    rows, failed = describe(recording.profile)
    assert (rows["Net"], rows["linear"], rows["witness"], failed) == (
        (6, 2 * product),
        (6, product),
        (6, None),
        2,
    )


@SAMPLES
@pytest.mark.parametrize(
    "register",
    [
        nn.Module.register_forward_hook,
        nn.Module.register_forward_pre_hook,
        nn.Module.register_full_backward_hook,
        nn.Module.register_full_backward_pre_hook,
        lambda _, hook: modules.register_module_forward_hook(hook),
        lambda _, hook: modules.register_module_forward_pre_hook(hook),
        lambda _, hook: modules.register_module_full_backward_hook(hook),
        lambda _, hook: modules.register_module_full_backward_pre_hook(hook),
    ],
)
def test_a_hook_that_is_added_later_runs(monkeypatch, sample, register):
    monkeypatch.setattr(modules, "_global_is_full_backward_hook", None)  # registering sets it for good
    net, seen = nn.Sequential(Witness()), []
    with wlprof.instrument(net), wlprof.record(sample=sample):
        net(X), net(X)
        with register(net[0], lambda module, *_: seen.append(module)):
            net(X.clone().requires_grad_()).sum().backward()
    assert seen.count(net[0]) == 1


@SAMPLES
@pytest.mark.parametrize("name", ["forward", "_call_impl", "_compiled_call_impl"])
def test_a_method_that_is_replaced_later_runs(sample, name):
    net = nn.Sequential(Witness())
    with wlprof.instrument(net), wlprof.record(sample=sample):
        net(X), net(X)
        setattr(net[0], name, types.MethodType(lambda _, x: x * 7, net[0]))
        assert torch.equal(net(X), X * 7)


@pytest.mark.parametrize("name", ["__call__", "_call_impl"])
def test_another_librarys_wrapper_is_never_skipped(monkeypatch, name):
    original, seen = getattr(nn.Module, name), []

    def wrapper(self, *args, **kwargs):
        seen.append(self)
        return original(self, *args, **kwargs)

    monkeypatch.setattr(nn.Module, name, wrapper)
    assert private.find_plain_call(torch, nn.Module.__call__).call_impl is None
    net = nn.Sequential(Witness())
    with wlprof.instrument(net), wlprof.record() as recording:
        net(X), net(X), net(X)
    assert (seen.count(net[0]), describe(recording.profile)[0]["0"][0]) == (3, 3)


@SAMPLES
def test_it_keeps_nothing_alive(monkeypatch, sample):
    monkeypatch.setattr("wlprof.recorder.cuda.is_in_use", lambda: False)  # whose clock holds on to inferences
    net, x = Net().requires_grad_(False), torch.ones(2, 4)
    with wlprof.instrument(net), wlprof.record(sample=sample):

        def count_blocks_after(runs):
            for net.witness.fails in [False, True] * runs:
                net(x)
            gc.collect()
            return sys.getallocatedblocks()

        before, references = count_blocks_after(10), sys.getrefcount(x)
        assert count_blocks_after(1000) - before < 1000
        assert sys.getrefcount(x) == references
    witness = weakref.ref(net.witness)
    net.witness = None
    assert witness() is None
