"""Pairs the layers of two profiles, by what they compute: never by GUID, backend or kernel name."""

import difflib
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from wlprof.data.tables import BETWEEN_KERNELS, HEAVY_FAMILIES, Workload
from wlprof.graph.names import module_of, name_before_conversion

MOVING = "(layout and copies)"
BETWEEN = "(between compiled kernels)"
OVERHEADS = MOVING, BETWEEN
"""The rows for work that is an engine's own, and no source layer's."""

_NUMBERED = re.compile(r"node_\w+|[A-Za-z][A-Za-z0-9]*_\d+")
_DOUBLED = re.compile(r"(?<![^/])([^/]+)/\1(?=/\d)")


@dataclass(frozen=True)
class Match:
    """Indices into each side's layers. One side is empty for a layer that was added or removed."""

    label: str
    old: tuple[int, ...]
    new: tuple[int, ...]


@dataclass(frozen=True)
class _Layer:
    side: int
    index: int
    workload: Workload
    sources: tuple[tuple[str, int], ...]
    """The source layers that it covers: each one's name, and which of that name it is."""

    @property
    def unnamed(self) -> bool:
        """Its names only count layers, so that they all shift when one is inserted."""
        return "unnamed" in self.workload.attributes or all(_NUMBERED.fullmatch(n) for n, _ in self.sources)


Group = list[_Layer]


def match(old: Sequence[Workload], new: Sequence[Workload], *, same_graph: bool) -> list[Match]:
    """Every layer is in exactly one match. Layers come in running order.

    With `same_graph`, names such as Conv_12 are taken to mean the same layer on both sides.
    """
    layers = [*_layers(0, old, new), *_layers(1, new, old)]
    matches = [
        (label, group)
        for label in OVERHEADS
        if (group := [layer for layer in layers if _name_overhead(layer.workload) == label])
    ]
    rest = _without(layers, [group for _, group in matches])
    numbered = [
        one for one in rest if "unnamed" in one.workload.attributes or (one.unnamed and not same_graph)
    ]
    named = _without(rest, [numbered])

    def take(found: Iterable[tuple[str, Group]]) -> None:
        nonlocal named, numbered
        matches.extend(taken := list(found))
        named, numbered = (_without(side, [group for _, group in taken]) for side in (named, numbered))

    def with_modules() -> Group:
        """A numbered layer's name says nothing, but its module does."""
        return [one for one in numbered if one.workload.module and "unnamed" not in one.workload.attributes]

    take(_same_cover(named))
    take(_alike_in_module(with_modules()))
    take(_same_module([*named, *with_modules()], by_name=named))
    take(_overlapping(named))
    # If a side's tool gave no names at all, the other side's names are of no use either.
    nameless = any("unnamed" in one.workload.attributes for one in numbered)
    rest = [*numbered, *(one for one in named if nameless or one.unnamed)]
    rest.sort(key=lambda layer: (layer.side, layer.index))
    named = _without(named, [rest])
    for step in (_in_order, _same_cover):
        found = list(step(rest))
        matches += found
        rest = _without(rest, [group for _, group in found])
    matches += [(layer.workload.layer, [layer]) for layer in (*named, *rest)]
    return [
        Match(label, *(tuple(layer.index for layer in group if layer.side == side) for side in (0, 1)))
        for label, group in matches
    ]


def _names(workload: Workload) -> Sequence[str]:
    return workload.origins or (workload.layer,)


def _layers(side: int, workloads: Sequence[Workload], others: Sequence[Workload]) -> Iterator[_Layer]:
    """A quantiser or a precision converter renames layers and adds its own, each named for a layer of the source.

    Authors use such names too. So a name is never read that way in a model that is known to be all float32, nor
    if the other side has a layer of that very name.
    """
    precisions = {precision for w in workloads for precision in (w.precision, w.model_precision)} - {None}
    converted = precisions != {"float32"} or any(workload.family == "conversion" for workload in workloads)
    other_names = {name for workload in others for name in _names(workload)}
    seen: Counter[str] = Counter()
    for index, workload in enumerate(workloads):
        sources = []
        names = _names(workload)
        # A quantiser is named for the layer before it: fused into the next, it must not tie the two together.
        for name in [name for name in names if not name.endswith("uantizeLinear")] or names:
            source = name_before_conversion(name) if converted and name not in other_names else name
            # Two rows that name one origin share a layer; two rows that merely share a name do not.
            sources.append((source, 0 if workload.origins else seen[name]))
            seen[name] += 1
        yield _Layer(side, index, workload, tuple(dict.fromkeys(sources)))


def _name_overhead(workload: Workload) -> str | None:
    if workload.kind == "layout" or (workload.kind == "copy" and not workload.origins):
        return MOVING
    return BETWEEN if BETWEEN_KERNELS in workload.attributes else None


def _without(layers: Group, taken: Iterable[Group]) -> Group:
    gone = {(layer.side, layer.index) for group in taken for layer in group}
    return [layer for layer in layers if (layer.side, layer.index) not in gone]


def _linked(layers: Group, keys: Callable[[_Layer], Iterable[Hashable]]) -> Iterator[Group]:
    """The smallest groups such that layers which share a key are together, if they have both sides."""
    holders = defaultdict(list)
    for place, layer in enumerate(layers):
        for key in keys(layer):
            holders[key].append(place)
    visited: set[int] = set()
    for first in range(len(layers)):
        members, pending = [], [first]
        while pending:
            if (place := pending.pop()) not in visited:
                visited.add(place)
                members.append(place)
                pending += [other for key in keys(layers[place]) for other in holders.pop(key, ())]
        if {layers[place].side for place in members} == {0, 1}:
            yield [layers[place] for place in sorted(members)]


def _label(group: Group) -> str:
    names = list(dict.fromkeys(name for layer in group for name, _ in layer.sources))
    products = [one.workload.layer for one in group if one.workload.family in HEAVY_FAMILIES]
    fused = [one.workload.layer for one in group if len(one.workload.origins) > 1]
    main = next((name for name in (*products, *fused) if name in names), names[0])
    return main if len(names) == 1 else f"{main} (+{len(names) - 1})"


def _overlapping(layers: Group) -> Iterator[tuple[str, Group]]:
    """Kernels that share source layers, as when one side fused in a layer that the other does not have."""
    return ((_label(group), group) for group in _linked(layers, lambda layer: layer.sources))


def _same_cover(layers: Group) -> Iterator[tuple[str, Group]]:
    for label, group in _overlapping(layers):
        old, new = (
            {source for layer in group if layer.side == side for source in layer.sources} for side in (0, 1)
        )
        if old == new:
            yield label, group


def _alike_in_module(layers: Group) -> Iterator[tuple[str, Group]]:
    """One by one, where a module has the same operators on both sides."""
    for group in _linked(layers, lambda layer: [layer.workload.module]):
        old, new = ([layer for layer in group if layer.side == side] for side in (0, 1))
        if Counter(layer.workload.op for layer in old) == Counter(layer.workload.op for layer in new):
            old, new = (sorted(side, key=lambda layer: layer.workload.op or "") for side in (old, new))
            yield from ((pair[1].workload.layer, list(pair)) for pair in zip(old, new, strict=True))


def _same_module(layers: Group, by_name: Group) -> Iterator[tuple[str, Group]]:
    """Those in `by_name` are also joined by the source layers that they share, which may pair them more finely."""
    names_count = {(layer.side, layer.index) for layer in by_name}

    def modules(layer: _Layer) -> list[str]:
        workload = layer.workload
        # A fused kernel stores one module. Where names are paths, those of its other origins are in their names.
        named_by_path = workload.module in (None, module_of(workload.layer))
        paths = [module_of(name) for name, _ in layer.sources] if named_by_path else [workload.module]
        return [path for path in dict.fromkeys(paths) if path]

    def keys(layer: _Layer) -> list[Hashable]:
        # PyTorch writes layer.0.dense. Its older exporter writes layer.0/dense, or layer/layer.0/dense.
        paths = [_DOUBLED.sub(r"\1", path.replace(".", "/")) for path in modules(layer)]
        return [*paths, *(layer.sources if (layer.side, layer.index) in names_count else ())]

    for group in _linked(layers, keys):
        parts = list(_overlapping([layer for layer in group if (layer.side, layer.index) in names_count]))
        if len(parts) > 1 and not _without(group, [part for _, part in parts]):
            yield from parts  # as when a quantiser has dropped a block's activations
        elif paths := list(dict.fromkeys(path for layer in group for path in modules(layer))):
            yield f"{paths[0]}/*" + (f" (+{len(paths) - 1})" if len(paths) > 1 else ""), group


def _in_order(layers: Group) -> Iterator[tuple[str, Group]]:
    """Aligns the two sequences by op and shapes, then what lies between by op alone."""

    def by_op(layer: _Layer) -> Hashable:
        return layer.workload.op or layer.workload.layer

    def by_shapes(layer: _Layer) -> Hashable:
        return by_op(layer), layer.workload.input_shapes[:1], layer.workload.output_shapes

    def aligned(old: Group, new: Group, keys: Sequence[Callable[[_Layer], Hashable]]) -> Iterator[Group]:
        matcher = difflib.SequenceMatcher(
            None, list(map(keys[0], old)), list(map(keys[0], new)), autojunk=False
        )
        for tag, a, b, c, d in matcher.get_opcodes():
            if tag == "equal":
                yield from map(list, zip(old[a:b], new[c:d], strict=True))
            elif tag == "replace" and keys[1:]:
                yield from aligned(old[a:b], new[c:d], keys[1:])

    old, new = ([layer for layer in layers if layer.side == side] for side in (0, 1))
    return ((pair[1].workload.layer, pair) for pair in aligned(old, new, (by_shapes, by_op)))
