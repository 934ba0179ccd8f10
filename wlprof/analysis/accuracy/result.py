"""`Accuracy`: what a comparison of two models' values found."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from wlprof.data.tables import Note

NOT_FINITE_OUTPUT = "values are NaN or infinite on one side only"
NOT_FINITE_LAYER = "it gives NaN or infinity"

_LEAST_AGREEMENT = 0.5
_BAD_DB = 10  # the error is then about a third of the signal


@dataclass(frozen=True)
class OutputScore:
    """One output, over all samples. A figure that does not apply is None."""

    name: str
    """The old model's."""
    sqnr_db: float | None = None
    cosine: float | None = None
    max_abs: float | None = None
    top1: float | None = None
    """For class scores, the share of predictions in which both sides pick the same class."""
    equal: float | None = None
    """For labels, indices and texts, the share of equal values. These have an SQNR only if all are equal."""
    new_name: str | None = None
    """If it differs."""
    problem: str | None = None
    """Why it has no figures: NaN on one side, or another shape or type."""

    @property
    def is_blank(self) -> bool:
        """It is empty, or zero or NaN throughout on both sides, and so says nothing of either."""
        return self.sqnr_db is None and self.equal is None and not self.problem


@dataclass(frozen=True)
class LayerScore:
    """One layer of the old model, against what the new one has in its place."""

    layer: str
    sqnr_db: float | None
    """At its output, with the errors of all layers before it."""
    own_sqnr_db: float | None
    """At its output, when it is given the old model's inputs."""
    alone_sqnr_db: float | None = None
    """At the model's outputs, when no other layer is changed. Only the likeliest layers are tried."""
    problem: str | None = None
    origins: tuple[str, ...] = ()
    """The layer, and those that the new model has merged with it."""


class SampleScore(NamedTuple):
    name: str
    sqnr_db: float


class Judgement(NamedTuple):
    verdict: str
    """"passed", "failed" or "inconclusive"."""
    doubt: str | None = None
    """Why it is inconclusive."""


@dataclass(frozen=True)
class Accuracy:
    outputs: tuple[OutputScore, ...]
    samples: int
    generated: bool = False
    """Whether inputs were made up, other than masks and their like."""
    notes: tuple[Note, ...] = ()
    layers: tuple[LayerScore, ...] = ()
    """The most damaging first."""
    layer_samples: int = 0
    """How many of the samples those are of: the ones with the most error."""
    left_out: tuple[str, ...] = ()
    """The outputs that only the old model has."""
    chance_db: float | None = None
    """The SQNR between two runs of the old model, if they differ by more than rounding."""
    filled_in: tuple[str, ...] = ()
    """The inputs that were not given."""
    examples: bool = False
    """Whether those are an exported program's example inputs. Otherwise they were generated."""
    any_given: bool = True
    constant_inputs: bool = False
    """Each input has one value throughout."""
    worst_sample: SampleScore | None = None
    """If one is far worse than the usual sample."""

    @property
    def worst(self) -> OutputScore | None:
        """An output with a problem, else the one of lowest SQNR. None if no output has either."""
        broken = next((score for score in self.outputs if score.problem), None)
        scored = [score for score in self.outputs if score.sqnr_db is not None]
        if not any(score.equal is None for score in scored) and any(
            score.equal is not None and score.equal < 1 for score in self.outputs
        ):
            return broken  # labels that agree must not speak for those that do not
        return broken or min(scored, key=lambda score: score.sqnr_db or 0, default=None)

    @property
    def sqnr_db(self) -> float | None:
        """The one figure for a model: its worst output's. None if that has a problem."""
        return None if self.worst is None else self.worst.sqnr_db

    def is_broken(self, score: OutputScore) -> bool:
        """Whether it has a problem that chance does not explain: a random model's shapes may vary."""
        return bool(score.problem) and (self.chance_db is None or NOT_FINITE_OUTPUT in (score.problem or ""))

    def is_under(self, sqnr_db: float) -> bool:
        """By the figure alone, with no doubts. An output with a problem is under any."""
        return self.worst is not None and (self.sqnr_db is None or self.sqnr_db < sqnr_db)

    @property
    def differs_badly(self) -> bool:
        """By so much that a user who set no limit must still be told."""
        return self.judge(_BAD_DB).verdict == "failed" or (
            self.chance_db is None and any(self._list_disagreements())
        )

    def meets(self, min_sqnr_db: float) -> bool | None:
        """None if `judge` is inconclusive."""
        return {"passed": True, "failed": False}.get(self.judge(min_sqnr_db).verdict)

    def judge(self, min_sqnr_db: float, *, may_lack_outputs: bool = False) -> Judgement:
        """The one place where a limit is judged, for a gate and for a sweep."""
        if any(map(self.is_broken, self.outputs)):
            return Judgement("failed")
        if self.worst is not None and self.worst.problem:
            return Judgement("inconclusive", "the old model is random, so that may be chance")
        if self.is_under(min_sqnr_db):
            if self.chance_db is not None and self.chance_db < min_sqnr_db:
                return Judgement("inconclusive", "the old model also misses the limit against itself")
            return Judgement("failed")
        doubt = next(self._list_doubts(min_sqnr_db, may_lack_outputs), None)
        return Judgement("inconclusive" if doubt else "passed", doubt)

    def _list_doubts(self, min_sqnr_db: float, may_lack_outputs: bool) -> Iterator[str]:
        """Reasons not to trust a figure that reaches the limit."""
        numbers = [score for score in self.outputs if score.equal is None]
        if not self.outputs or (numbers and all(score.is_blank for score in numbers)):
            yield "the outputs' numbers are all zero, NaN or absent on both sides"
        if self.worst is None:
            yield "no output has numbers to compare. Labels have an SQNR only if all are equal"
        if self.constant_inputs:
            yield "the inputs are constant, which can hide any fault. Give real samples with --input"
        for layer in self.layers:
            alone_db = layer.alone_sqnr_db
            if layer.problem == NOT_FINITE_LAYER and (alone_db is None or alone_db < min_sqnr_db):
                harm = (
                    "can spoil the outputs"
                    if alone_db is None
                    else f"leaves {alone_db:.1f} dB at the outputs"
                )
                yield f"layer '{layer.layer}' gives NaN or infinity when it runs as written, which {harm}"
        yield from self._list_disagreements()
        if self.left_out and not may_lack_outputs:
            yield f"the new model lacks output '{self.left_out[0]}'"

    def _list_disagreements(self) -> Iterator[str]:
        for score in self.outputs:
            for what, share in (("labels", score.equal), ("top-1 classes", score.top1)):
                if share is not None and share < _LEAST_AGREEMENT:
                    yield f"{1 - share:.1%} of the {what} of '{score.name}' differ"
