"""Works out which traced nodes each call site computes.

Inductor's comment above a site names nodes, but also some that earlier sites computed. A C++ kernel has no comment.
So library calls are placed first, as anchors: each is one node, known by the comment or by the weights that it
reads. A kernel with no comment then gets the nodes that lie between the anchors which it follows and those which
it feeds. Sets of nodes are kept as the bits of integers.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from wlprof.engines.torch.compiled.traced import INPUT, OUTPUT, Node
from wlprof.engines.torch.compiled.wrapper import Site, Wrapper
from wlprof.graph.ops import family_of, is_heavy, is_view

_RELABELS = re.compile(
    "getitem|transpose|permute|expand|t|split|chunk|unbind|narrow|select|movedim|unflatten"
)
_PRODUCT = re.compile("conv|linear|mm$")
_RANKS = {"normalisation": 4, "reduction": 3, "elementwise": 2, "conversion": 0}


@dataclass(frozen=True)
class Origins:
    main: Node
    """The one that the site is named for."""
    nodes: tuple[Node, ...]
    """All that it computes, in the order of the graph."""
    assists: bool = False
    """It only prepares or finishes the work of `main`, which is a library call's."""
    is_product: bool = False
    """It is the whole of `main` and no other product, and so has the costs of `main`."""


def find_origins(wrapper: Wrapper, nodes: Sequence[Node]) -> list[Origins | None]:
    """For each site, unless nothing shows where it came from."""
    return _Finder(wrapper, nodes).find()


class _Finder:
    def __init__(self, wrapper: Wrapper, nodes: Sequence[Node]) -> None:
        self._sites, self._nodes = wrapper.sites, nodes
        inputs = [place for place, node in enumerate(nodes) if node.function == INPUT]
        # The counts differ once weights have been frozen into the graph, or repeated inputs merged.
        self._inputs = inputs if len(inputs) == wrapper.input_count else []
        self._users: list[list[int]] = [[] for _ in nodes]
        for place, node in enumerate(nodes):
            for read in node.inputs:
                self._users[read].append(place)
        self._named = self._read_comments()
        if wrapper.is_frozen:
            self._add_folded_nodes()
        self._anchors = self._place_library_calls()
        self._anchored = _to_bits(self._anchors.values())
        self._fused = _to_bits(p for i, anchor in self._anchors.items() for p in self._named[i] if p > anchor)
        self._after_unplaced = self._find_sites_after_unplaced()

    def find(self) -> list[Origins | None]:
        found: list[Origins | None] = []
        between, taken = self._find_nodes_between(), self._anchored
        for index, site in enumerate(self._sites):
            named = self._named[index]
            if (anchor := self._anchors.get(index)) is not None:
                fused = [place for place in named if place > anchor and not taken >> place & 1]
                own = [anchor, *(place for place in fused if _does_work(self._nodes[place]))]
                nodes = tuple(self._nodes[place] for place in own)
                found.append(Origins(nodes[0], nodes, is_product=self._is_one_product(index)))
            elif site.in_subgraph or not site.generated:
                own = []
                found.append(None)
            else:
                own = list(_from_bits(between[index] & ~taken))
                found.append(self._describe(index, own, found))
            taken |= _to_bits(own)
        return [self._add_shared_nodes(index, found) for index in range(len(found))]

    def _add_shared_nodes(self, index: int, found: Sequence[Origins | None]) -> Origins | None:
        """C++ kernels in a row may share a node, as when one sums for a norm and the next applies it.

        A kernel's name lists its functions. One that its own nodes lack is that of a kernel next to it.
        """
        site, origins = self._sites[index], found[index]
        is_cpp = site.generated and not site.in_subgraph and not self._named[index]
        if not is_cpp or index in self._anchors or (origins is not None and origins.assists):
            return origins
        own = origins.nodes if origins else ()
        beside = (
            found[other]
            for other, one in enumerate(self._sites)
            if one.generated and (other in site.producers or index in one.producers)
        )
        functions = {node.function for node in own}
        lacking = {
            node
            for one in beside
            for node in (one.nodes if one else ())
            if node.function not in functions and f"_{node.function}_" in site.kernel
        }
        counts = Counter(node.function for node in lacking)  # of several alike, nothing tells which it is
        if not (shared := {node for node in lacking if counts[node.function] == 1}):
            return origins
        nodes = tuple(node for node in self._nodes if node in shared or node in own)
        return replace(origins, nodes=nodes) if origins else Origins(max(nodes, key=_rank), nodes)

    def _is_one_product(self, index: int) -> bool:
        """Inductor may split attention into several products, or join several into attention or into one."""
        site, anchor = self._sites[index], self._anchors[index]
        others = (place for place in self._named[index] if not self._anchored >> place & 1)
        return (
            list(self._anchors.values()).count(anchor) == 1
            and not any(is_heavy(self._nodes[place].function) for place in others)
            and ("attention" in site.kernel) == ("attention" in self._nodes[anchor].function)
        )

    def _read_comments(self) -> list[list[int]]:
        """The nodes that each site's comment names, if the comments are about this graph.

        Graphs that differ only in their variables' names share one entry of the cache, with the first one's names.
        """
        places = {node.name: place for place, node in enumerate(self._nodes)}
        names = [() if site.in_subgraph else site.traced_names for site in self._sites]
        named = [sorted(places[name] for name in some if name in places) for some in names]
        for site, some in zip(self._sites, named, strict=True):
            users = {user for read in self._list_inputs(site) for user in self._users[read]}
            can_tell = site.traced_names and not site.in_subgraph and not site.generated
            if can_tell and (not some or (users and users.isdisjoint(some))):
                return [[] for _ in self._sites]
        return named

    def _add_folded_nodes(self) -> None:
        """Freezing joins a product with what follows it, and the comment then names only the first or the last."""
        nodes, seen = self._nodes, 0
        products = _to_bits(place for place, node in enumerate(nodes) if is_heavy(node.function))
        needs = self._list_needs(~0)
        for site, named in zip(self._sites, self._named, strict=True):
            if named and not site.generated and _PRODUCT.search(site.kernel):
                before = needs[named[-1]] | 1 << named[-1]
                if (new := before & products & ~seen).bit_count() == 1:
                    named[:] = [p for p in _from_bits(before) if (needs[p] | 1 << p) & new]
                    if len(named) == 1:
                        named += [p for p in self._users[named[0]] if nodes[p].function == "batch_norm"]
                elif not _to_bits(named) & new:
                    named.clear()
            seen |= _to_bits(named)

    def _list_inputs(self, site: Site) -> list[int]:
        return [self._inputs[place] for place in sorted(site.inputs)] if self._inputs else []

    def _place_library_calls(self) -> dict[int, int]:
        """By site. A matrix product that Inductor generated counts as one."""
        anchors: dict[int, int] = {}
        taken: set[int] = set()
        products = _to_bits(place for place, node in enumerate(self._nodes) if is_heavy(node.function))
        needs, has = self._list_needs(products), list[int]()
        for index, (site, named) in enumerate(zip(self._sites, self._named, strict=True)):
            has.append(_unite(has[o] | (1 << anchors[o] if o in anchors else 0) for o in site.producers))
            if site.in_subgraph or (site.generated and not _is_template(site)):
                continue
            # A weight may reach the call through a kernel that changes its layout.
            copies = (self._sites[other] for other in site.producers)
            readers = [site, *(c for c in copies if c.generated and not c.producers and len(c.inputs) == 1)]
            users = [user for one in readers for read in self._list_inputs(one) for user in self._users[read]]
            heavy = [p for p in named or users if p not in taken and is_heavy(self._nodes[p].function)]
            if not named and not heavy:  # as attention, which has no weights: the one such node that is ready
                ready = (p for p in _from_bits(products) if p not in taken and not needs[p] & ~has[index])
                alike = [p for p in ready if family_of(self._nodes[p].function) == family_of(site.kernel)]
                heavy = alike if len(alike) == 1 else []
            if named:
                anchors[index] = (heavy or named)[-1]
            elif heavy:
                anchors[index] = min(heavy)
            else:
                continue
            taken.add(anchors[index])
        return anchors

    def _find_nodes_between(self) -> list[int]:
        """For each site, the nodes that need nothing which it lacks, if it names them or they lead to what it feeds."""
        nodes, sites = self._nodes, self._sites
        needs = self._list_needs(self._anchored | _to_bits(self._inputs))
        has: list[int] = []
        for site in sites:
            before = (has[other] | self._find_bit(other) for other in site.producers)
            has.append(_unite(before) | _to_bits(self._list_inputs(site)))

        lost = any(not site.generated and index not in self._anchors for index, site in enumerate(sites))
        free = [
            node.computes
            and node.function not in (INPUT, OUTPUT)
            and not self._anchored >> place & 1
            and not (lost and is_heavy(node.function))  # it may be the library call that was not placed
            for place, node in enumerate(nodes)
        ]
        leading: list[int] = []  # to each node, by way of free ones
        for node in nodes:
            leading.append(_unite(leading[read] | 1 << read for read in node.inputs if free[read]))
        ends = [place for place, users in enumerate(self._users) if not users]  # or they change a tensor
        to_output = _unite(leading[place] | free[place] << place for place in ends)
        feeds = [to_output * site.gives_output for site in sites]
        for index in reversed(range(len(sites))):
            fed = leading[self._anchors[index]] if index in self._anchors else feeds[index]
            for other in sites[index].producers:
                feeds[other] |= fed

        between, taken = [], self._fused
        for index, site in enumerate(sites):
            wanted = site.generated and index not in self._anchors
            some = _to_bits(self._named[index]) & ~self._anchored if self._named[index] else feeds[index]
            candidates = _from_bits(some & ~taken) if wanted else ()
            between.append(_to_bits(place for place in candidates if not needs[place] & ~has[index]))
            taken |= between[-1]
        return between

    def _find_sites_after_unplaced(self) -> set[int]:
        found: set[int] = set()
        for index, site in enumerate(self._sites):
            unplaced = site.in_subgraph or (not site.generated and index not in self._anchors)
            if unplaced or site.producers & found:
                found.add(index)
        return found

    def _list_needs(self, among: int) -> list[int]:
        """For each node, which of these it depends on."""
        needs: list[int] = []
        for node in self._nodes:
            needs.append(_unite(needs[read] | among & 1 << read for read in node.inputs))
        return needs

    def _find_bit(self, site: int) -> int:
        return 1 << self._anchors[site] if site in self._anchors else 0

    def _describe(self, index: int, own: list[int], earlier: Sequence[Origins | None]) -> Origins | None:
        site = self._sites[index]
        # After a call that was not placed, nothing tells which of the nodes before a kernel are its own.
        if not self._named[index] and index in self._after_unplaced:
            return None
        readers = [self._anchors.get(i) for i, other in enumerate(self._sites) if index in other.producers]
        working = tuple(self._nodes[place] for place in own if _does_work(self._nodes[place]))
        # Between two calls for one node it is a step of that, as attention's softmax is, even if it makes the mask too.
        if around := [self._anchors[o] for o in site.producers if self._anchors.get(o, -1) in readers]:
            return Origins(inside := self._nodes[max(around)], (*working, inside), assists=True)
        if working:
            sizes = Counter(node.modules for node in working)
            main_node = max(working, key=lambda n: (_rank(n), sizes[n.modules], n.function in site.kernel))
            return Origins(main_node, working)
        # It changes a layout, adds a bias, or is one step of a node that takes several kernels.
        before = [origins.main for other in sorted(site.producers) if (origins := earlier[other])]
        after = [self._nodes[place] for place in readers if place is not None]
        named = [self._nodes[place] for place in self._named[index] if _does_work(self._nodes[place])]
        main = next(
            iter([*named[-1:], *(self._nodes[place] for place in own[-1:]), *after, *before[-1:]]), None
        )
        return Origins(main, (main,), assists=True) if main else None


def _is_template(site: Site) -> bool:
    return site.kernel.startswith(("triton_tem_", "cutlass_"))


def _does_work(node: Node) -> bool:
    """Dropout is a view only in evaluation, and then goes with the kernel that it would have followed."""
    relabels = _RELABELS.fullmatch(node.function) or (
        is_view(node.function) and "dropout" not in node.function
    )
    return node.computes and not relabels and node.function not in (INPUT, OUTPUT)


def _rank(node: Node) -> int:
    """A fused kernel is named for the node that does most of its work, as far as the kind of node tells."""
    family = family_of(node.function)
    if family_of(node.module_class) == "normalisation":  # one that is written out as arithmetic
        family = "normalisation"
    rank = 5 if is_heavy(node.function) else _RANKS.get(family or "", 1)
    if node.function == "embedding":
        rank = _RANKS["reduction"]
    return -1 if "dropout" in node.function else rank


def _unite(sets: Iterable[int]) -> int:
    united = 0
    for bits in sets:
        united |= bits
    return united


def _to_bits(places: Iterable[int]) -> int:
    return _unite(1 << place for place in places)


def _from_bits(bits: int) -> Iterator[int]:
    while bits:
        lowest = bits & -bits
        yield lowest.bit_length() - 1
        bits ^= lowest
