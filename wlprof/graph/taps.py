"""Opens an ONNX model at its inner tensors, to read them or to put other values in their place.

Quantisers and precision converters keep tensors' names, so those say where two variants can be compared.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import onnx
from onnx import helper

from wlprof.graph.dtypes import to_element_type
from wlprof.graph.model import graph_inputs
from wlprof.graph.ops import family_of, is_heavy
from wlprof.graph.structure import captured_names, live_nodes, read_names

_QUANTISED = "_quantized"  # what ONNX Runtime's quantiser appends to a tensor that stays in integers
_CLIPPING = ("Relu", "Clip")
_REARRANGING = ("Reshape", "Flatten", "Transpose", "Squeeze", "Unsqueeze", "Identity")


def add_taps(model: onnx.ModelProto) -> dict[str, str]:
    """For each tensor that depends on the inputs, in running order, the one with its value as later layers get it.

    That is the tensor itself, or what comes out of the quantiser and dequantiser behind it. A tensor that stays
    in integers between two layers is given such a pair here, which changes no value.
    """
    graph = model.graph
    _set_nodes(graph, live_nodes(graph))
    taps = _tap_integers(graph)
    readers = _find_readers(graph)
    outputs, varying = {output.name for output in graph.output}, _find_varying(model)
    found: dict[str, str] = {}
    for name in (name for node in graph.node for name in node.output if name in varying):
        if name in taps.values() or name.removesuffix(_QUANTISED) in taps:
            found |= {logical: tap for logical, tap in taps.items() if tap == name}
        else:
            found[name] = name if name in outputs else _look_through_rounding(name, readers, outputs)
    passed = {tap for name, tap in found.items() if tap != name} - outputs
    return {name: tap for name, tap in found.items() if name not in passed or tap != name}


def pair_taps(
    old: onnx.ModelProto, new: onnx.ModelProto, old_taps: Mapping[str, str], new_taps: Mapping[str, str]
) -> dict[str, str]:
    """The new model's tap for each of the old one's that both have."""
    readers = _find_readers(old.graph)
    clipped = {node.output[0] for node in new.graph.node if node.op_type in _CLIPPING}
    pairs: dict[str, str] = {}
    for name, tap in old_taps.items():
        if (other := new_taps.get(name)) is None:
            continue
        if other != name and len(after := [node for node in readers[tap] if node.op_type != "Shape"]) == 1:
            op, result = after[0].op_type, after[0].output[0]
            if op in _REARRANGING and result in new_taps:
                continue  # it would be rounded again, and both layers would get the blame
            if op in _CLIPPING:  # a quantiser gives this tensor the range after the clip, so it clips already
                if result in clipped:
                    continue
                tap = old_taps.get(result, tap)
        pairs.setdefault(tap, other)
    return {tap: other for other, tap in {other: tap for tap, other in pairs.items()}.items()}


def name_stretches(model: onnx.ModelProto, taps: Collection[str]) -> dict[str, list[str]]:
    """For each tap, the layers between it and the taps before it. The one that does most of the work is first."""
    varying = _find_varying(model)
    producers = {name: node for node in model.graph.node for name in node.output if name in varying}
    stretches = {}
    for tap in taps:
        nodes, pending = {}, [producers[tap]]
        while pending:
            if (node := pending.pop()).name not in nodes:
                nodes[node.name] = node
                earlier = (producers.get(name) for name in read_names(node) if name not in taps)
                pending += [each for each in earlier if each is not None and each.op_type != "Shape"]
        stretches[tap] = [node.name for node in sorted(nodes.values(), key=_rank_work)]
    return stretches


def expose(model: onnx.ModelProto, taps: Collection[str]) -> onnx.ModelProto:
    """A copy whose outputs are the taps."""
    opened = _copy(model)
    _set_outputs(opened.graph, taps)
    return opened


def cut(model: onnx.ModelProto, examples: Mapping[str, Any]) -> onnx.ModelProto:
    """A copy in which these taps are inputs, like the arrays. What layers compute for them are its outputs."""
    opened = _copy(model)
    for node in opened.graph.node:
        node.output[:] = [name_computed(name) if name in examples else name for name in node.output]
    opened.graph.input.extend(_declare(name, array) for name, array in examples.items())
    _set_outputs(opened.graph, list(map(name_computed, examples)))
    return opened


def add_switches(model: onnx.ModelProto, examples: Mapping[str, Any]) -> onnx.ModelProto:
    """A copy with two more inputs for each of these taps: a value like the array, and whether to use that."""
    opened, nodes = _copy(model), []
    for node in opened.graph.node:
        nodes.append(node)
        for slot, tap in enumerate(node.output):
            if tap in examples:
                node.output[slot], (switch, given) = name_computed(tap), name_switch(tap)
                nodes.append(helper.make_node("Where", [switch, given, node.output[slot]], [tap], switch))
                flag = helper.make_tensor_value_info(switch, onnx.TensorProto.BOOL, [])
                opened.graph.input.extend([flag, _declare(given, examples[tap])])
    _set_nodes(opened.graph, nodes)
    return opened


def name_computed(tap: str) -> str:
    return f"{tap} (computed)"


def name_switch(tap: str) -> tuple[str, str]:
    return f"{tap} (switch)", f"{tap} (given)"


def _name_tap(name: str) -> str:
    return f"{name} (tap)"


def _tap_integers(graph: onnx.GraphProto) -> dict[str, str]:
    """An integer operator takes each tensor's scale and zero point right after it."""
    weights, readers = {tensor.name for tensor in graph.initializer}, _find_readers(graph)
    taps, nodes = {}, []
    for node in graph.node:
        nodes.append(node)
        name = node.output[0] if node.output and node.op_type != "QuantizeLinear" else ""
        if not name.endswith(_QUANTISED):
            continue
        after = (
            reader.input[list(reader.input).index(name) + 1 :][:2]
            for reader in readers[name]
            if reader.op_type.startswith(("QLinear", "QGemm", "DequantizeLinear"))
        )
        if grid := next((pair for pair in after if len(pair) == 2 and weights.issuperset(pair)), None):
            logical = name.removesuffix(_QUANTISED)
            node.output[0], taps[logical] = f"{logical} (integers)", _name_tap(logical)
            for reader in readers[name]:
                if reader.op_type == "DequantizeLinear":  # or a value that is put in would be rounded
                    reader.CopyFrom(helper.make_node("Identity", [taps[logical]], reader.output, reader.name))
            nodes += [
                helper.make_node("DequantizeLinear", [node.output[0], *grid], [taps[logical]], taps[logical]),
                helper.make_node("QuantizeLinear", [taps[logical], *grid], [name], f"{name} (again)"),
            ]
    _set_nodes(graph, nodes)
    return taps


def _look_through_rounding(
    name: str, readers: Mapping[str, Sequence[onnx.NodeProto]], outputs: Collection[str]
) -> str:
    """Where several dequantisers follow, their readers are all moved to the first."""
    quantisers = [node for node in readers[name] if node.op_type != "Shape"]
    if [node.op_type for node in quantisers] != ["QuantizeLinear"]:
        return name
    after = readers[quantisers[0].output[0]]
    if {node.op_type for node in after} != {"DequantizeLinear"}:
        return name
    first, *others = sorted((node.output[0] for node in after), key=lambda each: each not in outputs)
    for other in others:
        for reader in readers[other]:
            reader.input[:] = [first if each == other else each for each in reader.input]
    return str(first)


def _find_readers(graph: onnx.GraphProto) -> dict[str, list[onnx.NodeProto]]:
    readers = defaultdict(list)
    for node in graph.node:
        for name in {*node.input, *captured_names(node)}:
            readers[name].append(node)
    return readers


def _find_varying(model: onnx.ModelProto) -> set[str]:
    varying = {value.name for value in graph_inputs(model)}
    for node in model.graph.node:
        if not varying.isdisjoint(read_names(node)):
            varying.update(filter(None, node.output))
    return varying


def _rank_work(node: onnx.NodeProto) -> tuple[bool, bool]:
    return not is_heavy(node.op_type), node.op_type in _REARRANGING or family_of(node.op_type) == "conversion"


def _copy(model: onnx.ModelProto) -> onnx.ModelProto:
    (copy := onnx.ModelProto()).CopyFrom(model)
    del copy.graph.value_info[:]
    return copy


def _declare(name: str, like: Any) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, to_element_type(like.dtype), [None] * like.ndim)


def _set_outputs(graph: onnx.GraphProto, names: Collection[str]) -> None:
    del graph.output[:]
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)


def _set_nodes(graph: onnx.GraphProto, nodes: Sequence[onnx.NodeProto]) -> None:
    kept = onnx.GraphProto(node=nodes)
    del graph.node[:]
    graph.node.extend(kept.node)
