"""The rows of a comparison, and how repeats among them are folded."""

import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from wlprof.analysis.accuracy.result import LayerScore
from wlprof.analysis.compare.matching import OVERHEADS
from wlprof.analysis.folding.outliers import FACTOR, Outlier, list_names
from wlprof.analysis.folding.paths import give_paths
from wlprof.analysis.folding.siblings import Candidate, Shapes, Siblings, find_siblings
from wlprof.data.tables import Workload
from wlprof.data.units import duration
from wlprof.graph.names import name_with_module

_FUSED_COUNT = re.compile(r"(?<!/\*) \(\+\d+\)$")  # a count of whole modules is part of the row's name


@dataclass(frozen=True)
class Change:
    """Times are per inference; None is a side that lacks the layer."""

    layer: str
    old_ns: float | None
    new_ns: float | None
    ratio: float | None
    interval: tuple[float, float] | None
    verdict: str
    """Also "added" or "removed"."""
    backends: tuple[str, str] | None = None
    """The old and the new, if they differ. So is `precisions`."""
    precisions: tuple[str, str] | None = None
    remainder: bool = False
    """It is the part of the latency that no layer has."""
    workload: Workload | None = None
    """The one that does most of its work, on the new side if that has any."""
    repeats: int | None = None
    """Among folded rows, how many rows it stands for. `members` has those, if they are several."""
    members: tuple["Change", ...] = ()
    outliers: tuple[Outlier, ...] = ()
    errors: tuple[LayerScore, ...] = ()
    """Those of the layers that it covers. Each of its own three figures is the worst of theirs."""

    @property
    def problem(self) -> str | None:
        return next((score.problem for score in self.errors if score.problem), None)

    @property
    def is_broken(self) -> bool:
        return self.problem is not None

    @property
    def sqnr_db(self) -> float | None:
        return self._find_worst(score.sqnr_db for score in self.errors)

    @property
    def own_sqnr_db(self) -> float | None:
        return self._find_worst(score.own_sqnr_db for score in self.errors)

    @property
    def alone_sqnr_db(self) -> float | None:
        return self._find_worst(score.alone_sqnr_db for score in self.errors)

    def _find_worst(self, figures: Iterable[float | None]) -> float | None:
        """A broken layer has no figure, and its neighbour's must not stand for it."""
        return None if self.is_broken else min((db for db in figures if db is not None), default=None)

    @property
    def change_ns(self) -> float:
        return (self.new_ns or 0) - (self.old_ns or 0)

    @property
    def title(self) -> str:
        """Its name for people. A layer whose own name has no path gets its module's."""
        module = self.workload.module if self.workload and self.layer not in OVERHEADS else None
        return name_with_module(self.layer, module)

    @property
    def moves(self) -> list[str]:
        return [" -> ".join(pair) for pair in (self.precisions, self.backends) if pair]


def by_size(row: Change) -> tuple[bool, float]:
    """A key that sorts the largest change first. Members whose changes cancel do not make their row sink."""
    return row.remainder, -max(abs(one.change_ns) for one in (row, *row.members))


def find_repeats(rows: Sequence[Change]) -> list[Siblings]:
    """Each row has a workload. Layers that were added never fold with those that both sides have."""
    workloads = [row.workload for row in rows if row.workload is not None]
    shapes = list(map(Shapes.of_layer, workloads))
    names = give_paths(
        [_FUSED_COUNT.sub("", row.layer) for row in rows], [w.module for w in workloads], shapes
    )
    return find_siblings(
        [
            Candidate(name, (workload.family or workload.op, row.old_ns is None, row.new_ns is None), its)
            for name, row, workload, its in zip(names, rows, workloads, shapes, strict=True)
        ]
    )


def find_odd_changes(
    members: Sequence[Change], short_names: Sequence[str], *, tested: bool, least_ns: float
) -> Iterator[Outlier]:
    """`tested` says that there were processes enough for verdicts. A smaller change than `least_ns` is not odd."""
    named = list(zip(members, short_names, strict=True))

    def outlier(aspect: str, odd: Sequence[tuple[Change, str]], clause: str) -> Outlier:
        names = list_names([name for _, name in odd])
        return Outlier(aspect, tuple(member.layer for member, _ in odd), f"{names} {clause}")

    for aspect, field in (("backend", "backends"), ("precision", "precisions")):
        moved = defaultdict(list)
        for member, name in named:
            moved[getattr(member, field)].append((member, name))
        for move, odd in moved.items() if len(moved) > 1 else ():
            if move:
                yield outlier(aspect, odd, f"moved: {' -> '.join(move)}")
    shapes = [member.workload and Shapes.of_layer(member.workload) for member in members]
    for usual_shapes, _ in Counter(filter(None, shapes)).most_common(1):
        for other in dict.fromkeys(one for one in shapes if one and str(one) != str(usual_shapes)):
            odd = [pair for pair, its in zip(named, shapes, strict=True) if its == other]
            yield outlier("shapes", odd, f"had shapes {other}, the others {usual_shapes}")

    rated = [(member, name) for member, name in named if member.ratio]
    if len(rated) < 2:
        return
    ratios = [member.ratio or 1 for member, _ in rated]
    usual = min(statistics.median_low(ratios), statistics.median_high(ratios), key=lambda r: max(r, 1 / r))
    for slower in (True, False):
        odd = [pair for pair in rated if _stands_out(pair[0], usual, slower, tested, least_ns)]
        if odd:
            odd.sort(key=lambda pair: -abs(pair[0].change_ns))
            worst = odd[0][0]
            times = f"{duration(worst.old_ns)} -> {duration(worst.new_ns)}"
            own = f"{worst.ratio:.2f}x ({times})" if len(odd) == 1 else _spell_ratios([m for m, _ in odd])
            yield outlier("change", odd, f"changed by {own}, the usual one by {usual:.2f}x")


def _stands_out(member: Change, usual: float, slower: bool, tested: bool, least_ns: float) -> bool:
    """Its ratio is far from the usual one; or it is significant, and its interval leaves the usual one out."""
    ratio = member.ratio or 1
    if (ratio > usual) != slower or abs(ratio - usual) * (member.old_ns or 0) < least_ns:
        return False
    far = not 1 / FACTOR < ratio / usual < FACTOR
    if not tested or member.interval is None:
        return far
    apart = not member.interval[0] <= usual <= member.interval[1]
    alone = member.verdict in ("slower", "faster") and abs(usual - 1) < abs(ratio - 1) / 3
    return apart and (alone or (far and member.verdict != "inconclusive"))


def _spell_ratios(members: Sequence[Change]) -> str:
    ratios = sorted(member.ratio or 1 for member in members)
    return " to ".join(dict.fromkeys(f"{ratio:.2f}x" for ratio in (ratios[0], ratios[-1])))
