"""Which layers a comparison pairs."""

from hypothesis import given
from hypothesis import strategies as st

from wlprof.analysis.compare.changes import Change, find_repeats
from wlprof.analysis.compare.matching import MOVING, match
from wlprof.data.tables import Workload


def layer(name, *origins, **fields):
    return Workload(guid=1, name="kernel", layer=name, origins=origins, **fields)


def pairs(old, new, same_graph=False):
    found = match(old, new, same_graph=same_graph)
    return {m.label: ([old[i].layer for i in m.old], [new[i].layer for i in m.new]) for m in found}


def test_different_fusions_give_the_smallest_groups_with_the_same_layers():
    old = [layer("ab", "a", "b"), layer("c"), layer("d", backend="CpuAcc")]
    new = [layer("a"), layer("bc", "b", "c"), layer("d", backend="GpuAcc")]
    assert pairs(old, new) == {"a (+2)": (["ab", "c"], ["a", "bc"]), "d": (["d"], ["d"])}


def test_a_quantisers_layers_go_with_the_layer_that_they_are_named_for():
    old = [layer("/q/MatMul"), layer("/q/MatMul_1"), layer("/norm/Add")]
    made = ["/q/MatMul_quant", "/q/MatMul_quant_output_scale_mul", "/q/MatMul_output_0_output_quantized_cast"]
    new = [
        *map(layer, made),
        layer("/q/MatMul_1"),
        layer("/norm/Add"),
        layer("/norm/Add_output_0_QuantizeLinear"),
    ]
    assert pairs(old, new) == {
        "/q/MatMul": (["/q/MatMul"], made),
        "/q/MatMul_1": (["/q/MatMul_1"], ["/q/MatMul_1"]),
        "/norm/Add": (["/norm/Add"], ["/norm/Add", "/norm/Add_output_0_QuantizeLinear"]),
    }


def test_dropped_activations_do_not_tie_a_blocks_convolutions_together():
    first, second = "/b/conv1/Conv", "/b/conv2/Conv"
    old = [layer(first, first, "/b/Relu"), layer(second, second, "/b/Add", "/b/Relu_1")]
    new = [layer(first), layer(second), layer("/b/Add")]
    assert pairs(old, new) == {
        f"{first} (+1)": ([first], [first]),
        f"{second} (+2)": ([second], [second, "/b/Add"]),
    }
    assert list(pairs(old, [*new, layer("/b/Clip")])) == ["b/conv1/* (+2)"]


def test_a_folded_row_still_says_that_it_has_more_modules():
    rows = [
        Change(f"b.{n}/conv1/* (+2)", 1, 1, 1, None, "same", workload=layer("x", op="Conv")) for n in range(2)
    ]
    assert [siblings.label for siblings in find_repeats(rows)] == ["b.*/conv1/* (+2)"]


def test_a_fused_quantiser_goes_with_the_layer_that_it_feeds():
    old = [layer("norm"), layer("q", "bias", "q", family="product")]
    new = [layer("norm"), layer("q_quant", "norm_output_0_QuantizeLinear", "q_quant", "bias")]
    assert pairs(old, new) == {"norm": (["norm"], ["norm"]), "q (+1)": (["q"], ["q_quant"])}


def test_what_is_left_pairs_by_module_and_the_rest_is_added_or_removed():
    old = [layer("mlp/Erf"), layer("mlp/Mul"), layer("block/conv"), layer("gone")]
    new = [layer("mlp/Gelu"), layer("block/conv"), layer("block/relu")]
    assert pairs(old, new) == {
        "mlp/*": (["mlp/Erf", "mlp/Mul"], ["mlp/Gelu"]),
        "block/conv": (["block/conv"], ["block/conv"]),
        "block/relu": ([], ["block/relu"]),
        "gone": (["gone"], []),
    }


def test_a_pytorch_module_pairs_with_the_layers_that_it_was_exported_to():
    old = [layer("encoder.layer.0.dense", attributes={"module": "encoder/layer/0/dense"})]
    new = [layer("/encoder/layer.0/dense/MatMul"), layer("/encoder/layer.0/dense/Add")]
    ((before, after),) = pairs(old, new).values()
    assert (len(before), len(after)) == (1, 2)


def test_numbered_layers_pair_by_op_shapes_and_order_when_one_is_inserted():
    def numbered(*layers):
        return [layer(f"{op}_{i}", op=op, output_shapes=((size,),)) for i, (op, size) in enumerate(layers)]

    old = numbered(("Conv", 8), ("Conv", 16), ("Relu", 16), ("Gemm", 2))
    new = numbered(("Conv", 8), ("Conv", 12), ("Conv", 16), ("Relu", 16), ("Gemm", 3))
    assert sorted(pairs(old, new).values()) == [
        ([], ["Conv_1"]),
        (["Conv_0"], ["Conv_0"]),
        (["Conv_1"], ["Conv_2"]),
        (["Gemm_3"], ["Gemm_4"]),
        (["Relu_2"], ["Relu_3"]),
    ]


def test_equal_names_stay_apart_and_layout_is_one_row():
    old = [layer("conv"), layer("conv"), layer("ReorderInput", kind="layout")]
    new = [layer("conv"), layer("conv"), layer("x (to host)", kind="copy")]
    found = [(m.label, m.old, m.new) for m in match(old, new, same_graph=True)]
    assert found == [(MOVING, (2,), (2,)), ("conv", (0,), (0,)), ("conv", (1,), (1,))]


_names = st.sampled_from(["a", "b", "m/a", "m/b", "m/a_quant", "n/c", "Conv_0", "Conv_1", "Relu_2"])
_side = st.lists(st.builds(lambda name, origins: layer(name, *origins), _names, st.lists(_names, max_size=2)))


@given(_side, _side, st.booleans())
def test_every_layer_is_in_exactly_one_match(old, new, same_graph):
    found = match(old, new, same_graph=same_graph)
    assert sorted(i for m in found for i in m.old) == list(range(len(old)))
    assert sorted(i for m in found for i in m.new) == list(range(len(new)))
    assert all(m.old and m.new for m in match(old, old, same_graph=same_graph))


def test_names_that_only_look_like_a_quantisers_stay_apart():
    names = ["vq_quant_in", "vq_quant_out", "vq_quant", "vq"]
    for precision in (None, "float32", "int8"):
        layers = [layer(name, precision=precision) for name in names]
        assert pairs(layers, layers) == {name: ([name], [name]) for name in names}
    old, new = (
        [layer(name, precision="float32") for name in side] for side in (["post"], ["post", "post_quant"])
    )
    assert pairs(old, new) == {"post": (["post"], ["post"]), "post_quant": ([], ["post_quant"])}
