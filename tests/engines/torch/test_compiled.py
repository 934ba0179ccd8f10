"""Kernels of compiled models. The small models share a few kernels, since each takes seconds to compile."""

import copy
import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

import wlprof
from tests.support import pretrained
from wlprof.engines.torch import graphs

torch = pytest.importorskip("torch")
nn = torch.nn
pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning"),
]
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
X = torch.linspace(-1, 1, 128).reshape(8, 16)


class Block(nn.Module):
    def __init__(self, breaks=False):
        super().__init__()
        self.up, self.act, self.down = nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 16)
        self.norm, self.breaks = nn.LayerNorm(16), breaks

    def forward(self, x):
        wide = self.act(self.up(x))
        if self.breaks:
            torch._dynamo.graph_break()
        return self.norm(x + self.down(wide))


class Net(nn.Module):
    def __init__(self, breaks=False):
        super().__init__()
        self.blocks = nn.ModuleList(Block(breaks) for _ in range(2))

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x


KERNELS = {
    f"blocks.{i}.{name}": (op, [f"blocks.{i}{origin}" for origin in origins])
    for i in range(2)
    for name, op, origins in [
        ("up", "Linear", [".up"]),
        ("act", "Tanh", [".act"]),
        ("down", "Linear", [".down"]),
        ("norm", "LayerNorm", ["", ".norm"]),
    ]
}


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()
    with torch.no_grad():
        yield
    torch.compiler.reset()


def list_kernels(profile):
    rows = wlprof.report(profile).to_dict()["rows"]
    return {row["layer"]: (row["op"], row["origins"]) for row in rows if row["origins"]}


def list_codes(profile):
    return {note.code for note in profile.notes}


def record(model, call, times=2):
    with wlprof.instrument(model), wlprof.record() as recording:
        for _ in range(times):
            call()
    return recording.profile


def compile_in_place(net):
    net.compile()
    return net


def compile_each_block(net):
    net.blocks = nn.ModuleList(map(torch.compile, net.blocks))
    return net


def compile_forward(net):
    net.forward = torch.compile(net.forward)
    return net


@pytest.mark.parametrize("breaks", [False, True])
@pytest.mark.parametrize("how", [torch.compile, compile_in_place, compile_each_block, compile_forward])
def test_kernels_are_under_their_modules(how, breaks):
    profile = wlprof.run(how(Net(breaks)), inputs=X, iterations=3, threads=1)
    assert list_kernels(profile) == KERNELS
    assert not list_codes(profile) & {"opaque_module", "unmapped_kernels", "library_changed"}
    rows = {row["layer"]: row for row in wlprof.report(profile).to_dict()["rows"]}
    assert {rows[layer]["calls"] for layer in KERNELS} == {3}
    assert (rows["blocks.1.up"]["flops"], rows["blocks.1.up"]["module"]) == (2 * 8 * 16 * 32, "blocks/1/up")


@pytest.mark.parametrize("breaks", [False, True])
def test_a_model_that_was_compiled_before_is_not_compiled_again_and_gives_the_same(breaks):
    compiled = torch.compile(net := Net(breaks))
    expected, results = compiled(X), []
    with torch.compiler.set_stance("fail_on_recompile"):
        for instrumented in (compiled, net):
            assert list_kernels(record(instrumented, lambda: results.append(compiled(X)))) == KERNELS
        results.append(compiled(X))
    assert all(torch.equal(result, expected) for result in results)


def test_a_compiled_function_is_timed_inside_an_inference():
    net = Net()
    function = torch.compile(lambda x: net(x))
    assert list_kernels(record(net, wlprof.inference("step")(lambda: function(X)))) == KERNELS


def test_frozen_weights_fold_a_norm_into_its_convolution():
    net = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2))
    with torch._inductor.config.patch(freezing=True):
        profile = wlprof.run(torch.compile(net), inputs=torch.ones(1, 3, 8, 8), iterations=1, threads=1)
    kernels = {(w.layer, w.op): w.origins for w in profile.workloads if w.origins}
    assert kernels["0", "Conv2d"][:2] == ("0", "1")
    assert {origin for origins in kernels.values() for origin in origins} == {"0", "1", "2", "3"}


def test_a_site_keeps_its_comment_and_what_it_reads_across_other_statements():
    from wlprof.engines.torch.compiled.wrapper import read_wrapper

    source = """
add = async_compile.triton('add', '@triton.jit def add(in_out_ptr0, xnumel): ...')
def call(args):
    arg0_1, arg1_1 = args
    buf0 = extern_kernels.convolution(arg0_1, arg1_1)
    buf1 = buf0; del buf0  # reuse
    buf2 = buf1; del buf1  # reuse
    # Topologically Sorted Source Nodes: [out, out_1], Original ATen: [aten.add]
    stream0 = get_raw_stream(0)
    add.run(buf2, 8, stream=stream0)
    return (buf2,)
"""
    sites = [(site.kernel, site.traced_names, site.producers) for site in read_wrapper(source).sites]
    assert sites == [("convolution", (), set()), ("add", ("out", "out_1"), {0})]


def test_dynamic_sizes_give_rows_without_flops():
    compiled = torch.compile(Net(), dynamic=True)
    profile = record(compiled, lambda: [compiled(X[:rows].clone()) for rows in (5, 7)])
    assert list_kernels(profile) == KERNELS
    assert {row["flops"] for row in wlprof.report(profile).to_dict()["rows"]} == {None}


def test_an_unsampled_inference_opens_no_scopes_unless_a_graph_is_being_captured(monkeypatch):
    from wlprof.engines.torch.compiled import graph

    compiled, timed, find_scopes = torch.compile(Net()), [], graph.Graph.find_scopes
    monkeypatch.setattr(graph.Graph, "find_scopes", lambda *args: timed.append(1) or find_scopes(*args))
    with wlprof.instrument(compiled):
        compiled(X)
        with wlprof.record(sample=1e-12):
            compiled(X), compiled(X)
            before = len(timed)
            compiled(X)
            assert len(timed) == before
        monkeypatch.setattr(graphs.here, "capture", ExitStack())
        compiled(X)
    assert len(timed) == before + 1


def test_compare_pairs_eager_with_compiled():
    eager, compiled = (
        wlprof.run(m, inputs=X, iterations=2, threads=1) for m in (Net(), torch.compile(Net()))
    )
    rows = wlprof.compare(eager, compiled).to_dict()["rows"]
    assert (
        sum(bool(row["old_ns"] and row["new_ns"]) for row in rows) == len(KERNELS) + 1
    )  # and the time in no layer
    assert {
        row["layer"]: row["old_ns"] is None for row in rows if None in (row["old_ns"], row["new_ns"])
    } == {
        "Net": False,
        "(between compiled kernels)": True,
    }


class Framed(Net):
    """The break in its loop makes the compiler leave all of its own code to Python."""

    def __init__(self):
        super().__init__(breaks=True)
        self.stem, self.head = nn.Linear(16, 16), nn.Linear(16, 4)

    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = block(x)
        return self.head(x)


@pytest.mark.parametrize("how", [torch.compile, compile_in_place, compile_forward])
def test_modules_that_are_left_to_python_have_their_eager_rows(how):
    compiled = how(Framed())
    expected, results = compiled(X), []
    with torch.compiler.set_stance("fail_on_recompile"):
        profile = record(compiled, lambda: results.append(compiled(X)))
    assert all(torch.equal(result, expected) for result in results)
    assert (list_kernels(profile), list_codes(profile)) == (KERNELS, set())
    rows = wlprof.report(profile).to_dict()["rows"]
    flops = {row["layer"]: row["flops"] for row in rows if row["op"] == "Linear"}
    assert flops == {
        path: 2 * len(X) * part.weight.numel()
        for path, part in Framed().named_modules()
        if type(part) is nn.Linear
    }
    changes = wlprof.compare(record(eager := Framed(), lambda: eager(X)), profile).to_dict()["rows"]
    assert [row["layer"] for row in changes if None in (row["old_ns"], row["new_ns"])] == [
        "(between compiled kernels)"
    ]


def test_an_operation_that_two_kernels_share_is_among_the_origins_of_both():
    class Towers(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.act, self.second = nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 16)
            self.norm = nn.LayerNorm(16)

        def forward(self, x, y):
            return self.second(self.act(self.first(x))) + self.norm(y).mean(0)

    profile = wlprof.run(torch.compile(Towers()), inputs=(X, X + 1), iterations=1, threads=1)
    kernels = [w for w in profile.workloads if w.name.startswith("cpp_fused") and "layer_norm" in w.name]
    assert ["norm" in w.origins for w in kernels] == [True, True]
    assert not list_codes(profile) & {"unmapped_kernels"}


def test_what_cannot_be_mapped_is_a_row_per_kernel_with_a_note():
    class Branching(Block):
        def forward(self, x, flag):
            return torch.cond(flag, lambda x: self.up(x), lambda x: self.act(self.up(x)), (x,))

    profile = wlprof.run(torch.compile(Branching()), inputs=(X, torch.tensor(True)), iterations=2, threads=1)
    assert {row["layer"] for row in wlprof.report(profile).to_dict()["rows"]} == {"Branching", "addmm"}
    assert "unmapped_kernels" in list_codes(profile)


def test_a_wrapper_that_cannot_be_read_still_runs(monkeypatch):
    from wlprof.engines.torch.compiled import graph

    monkeypatch.setattr(graph, "read_wrapper", lambda _: 1 / 0)
    profile = wlprof.run(torch.compile(Net()), inputs=X, iterations=2, threads=1)
    assert (list_kernels(profile), list_codes(profile) >= {"library_changed", "opaque_module"}) == ({}, True)


def test_training_gives_the_same_gradients_and_charges_the_compiled_block():
    net = nn.Sequential(Block())
    twin = copy.deepcopy(net)
    net[0].compile()
    optimizer = torch.optim.SGD(net.parameters(), lr=0)

    def step(model):
        model.zero_grad()
        model(X)[:, 0].sum().backward()
        optimizer.step()

    with torch.enable_grad():
        profile = record(net, lambda: step(net), times=3)
        step(twin)
    torch.testing.assert_close(net[0].up.weight.grad, twin[0].up.weight.grad)
    rows = {row["layer"]: row for row in wlprof.report(profile).to_dict()["rows"]}
    assert rows["0"]["backward_ns"] > 0
    assert {"0.up", "0.act", "0.down", "0.norm"} <= list_kernels(profile).keys()


def test_a_recorded_script_with_a_warm_cache(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import sys, torch\n"
        "from tests.engines.torch.test_compiled import X, Net\n"
        "torch.set_num_threads(1)\n"
        "model = torch.compile(Net(breaks=True).eval())\n"
        "with torch.no_grad():\n"
        "    model(X), model(X)\n"
        "counts = torch._dynamo.utils.counters['inductor']\n"
        "assert 'cold' in sys.argv or (counts['fxgraph_cache_hit'] and not counts['fxgraph_cache_miss'])\n"
    )
    variables = os.environ | {"PYTHONPATH": str(Path(__file__).parents[3])}
    for command in ([script, "cold"], ["-m", "wlprof", "record", "-o", tmp_path / "run.parquet", script]):
        subprocess.run([sys.executable, *command], check=True, env=variables)
    profile = wlprof.load(tmp_path / "run.parquet")
    assert list_kernels(profile) == KERNELS
    assert "compiled_code" not in list_codes(profile)


def test_minilm_has_its_time_under_modules():
    model = torch.compile(pretrained.module(pretrained.MINILM))
    inputs = {name: torch.from_numpy(value).repeat(8, 1) for name, value in pretrained.tokens(128).items()}
    profile = wlprof.run(model, inputs=inputs, iterations=5, warmup=2, threads=1)
    rows = wlprof.report(profile).to_dict()["rows"]
    assert sum(row["share"] for row in rows if row["module"] and row["origins"]) >= 0.95
    products = {row["layer"] for row in rows if row["op"] == "Linear"}
    assert products == {path for path, part in model._orig_mod.named_modules() if type(part) is nn.Linear}


@pytest.mark.parametrize("with_comments", [True, False])
def test_a_wrapper_from_cuda(with_comments):
    """Without its comments, it is what a cached graph with other names for its variables amounts to."""
    from tests.support.decoder import Decoder
    from wlprof.engines.torch.compiled import origins, traced, wrapper

    source = (Path(__file__).parents[2] / "samples" / "inductor_cuda_wrapper.txt").read_text()
    read, nodes = wrapper.read_wrapper(source if with_comments else source.replace("Source Nodes", "")), []

    def backend(module, _):
        nodes.extend(traced.read_graph(torch, module.graph))
        return module

    torch.compile(Decoder(2, 32, 2, 10).bfloat16(), backend=backend)(torch.zeros(1, 1, dtype=torch.long))
    found = [
        one and one.main.modules[-1].removeprefix("L['self'].") for one in origins.find_origins(read, nodes)
    ]
    block = (
        "input_norm self_attn.q_proj self_attn.k_proj self_attn.v_proj self_attn self_attn self_attn.o_proj"
    )
    block += " post_norm mlp.gate_proj mlp.up_proj mlp.act mlp.down_proj"
    expected = [*(f"layers.{i}.{name}" for i in range(2) for name in block.split()), "norm", "lm_head"]
    assert found == expected


def test_attentions_softmax_is_its_own_though_it_makes_its_callers_mask():
    from wlprof.engines.torch.compiled.origins import find_origins
    from wlprof.engines.torch.compiled.traced import INPUT, Node
    from wlprof.engines.torch.compiled.wrapper import Site, Wrapper

    x, mask = Node("x", INPUT), Node("mask", "ge")
    attention = Node("attention", "scaled_dot_product_attention", (0, 1), ("attention",))
    sites = [
        Site("bmm", False, 1, ("attention",), inputs={0}),
        Site("triton_per_fused__safe_softmax_ge_0", True, 2, ("mask", "attention"), producers={0}),
        Site("bmm", False, 3, ("attention",), inputs={0}, producers={1}, gives_output=True),
    ]
    softmax = find_origins(Wrapper({}, sites, 1, False), [x, mask, attention])[1]
    assert (softmax.main, softmax.nodes, softmax.assists) == (attention, (mask, attention), True)


@needs_gpu
def test_kernels_on_cuda_of_a_graph_that_was_captured_earlier():
    compiled, x = torch.compile(Net(False).cuda().eval(), mode="reduce-overhead"), X.cuda()
    with torch.no_grad():
        for _ in range(3):
            compiled(x)
    options = {"inputs": x, "iterations": 3, "threads": torch.get_num_threads()}
    assert "graph_kernels" in {note.code for note in wlprof.report(wlprof.run(compiled, **options)).notes}
    torch.compiler.reset()
    rows = wlprof.report(wlprof.run(compiled, **options)).to_dict()["rows"]
    assert {row["layer"] for row in rows if row["origins"] and row["device_ns"]} == KERNELS.keys()


@needs_gpu
@pytest.mark.parametrize("breaks", [False, True])
@pytest.mark.parametrize("mode", [None, "reduce-overhead"])
def test_kernels_on_cuda(mode, breaks):
    profile = wlprof.run(torch.compile(Net(breaks).cuda(), mode=mode), inputs=X.cuda(), iterations=3)
    rows = [row for row in wlprof.report(profile).to_dict()["rows"] if row["origins"]]
    assert {row["layer"] for row in rows if row["device_ns"]} == KERNELS.keys()
    assert {row["backend"] for row in rows} == {"cuda:0"}
