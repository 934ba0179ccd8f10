"""What a sweep found, and what a reader should know before acting on it."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from wlprof.analysis.budget import Judgement
from wlprof.analysis.sweep.race import Race
from wlprof.analysis.sweep.scaling import Scaling, list_series
from wlprof.analysis.sweep.trials import Trial, name_trials
from wlprof.data.notes import Code
from wlprof.data.tables import Note
from wlprof.data.units import duration


@dataclass(frozen=True)
class Recipe:
    """How to run one configuration again."""

    model: str
    """Its path. For a model in memory, a name to save it under."""
    settings: Mapping[str, Any]
    """Keyword arguments of `wlprof.run`."""
    written: Mapping[str, Any]
    """The same for JSON and for people, where an array stands as the file that it would be saved in."""
    flags: Sequence[str]
    """The same, for `wlprof run`."""
    unsaved: Sequence[str]
    """What was given in memory and has to be saved for those, each as in "the model as a.onnx"."""


@dataclass(frozen=True)
class Outcome:
    race: Race
    recipe: Recipe | None
    """The winner's."""
    scalings: Sequence[Scaling]
    elapsed_s: float
    interrupted: bool
    notes: tuple[Note, ...]
    generated_tokens: int | None
    """For each sequence, if a latency is that of a decoder's whole request."""
    reference: str | None
    """The run that SQNR is against. None if no outputs were compared."""


def note_some_trials(trials: Sequence[Trial], notes: Mapping[Note, Collection[int]]) -> Iterator[Note]:
    """`notes` has the places that gave each. One that does not hold for all that were measured says for which."""
    measured = {place for place, trial in enumerate(trials) if trial.is_measured}
    for note, places in notes.items():
        if (own := measured.intersection(places)) == measured:
            yield note
        elif own:
            yield replace(note, message=f"For {name_trials(trials, own)}: {note.message}")


def note_unsaved(recipe: Recipe | None) -> Iterator[Note]:
    if recipe is not None and recipe.unsaved:
        yield Note(
            Code.UNSAVED_FILES, f"Before you run the winner's command, save {', and '.join(recipe.unsaved)}."
        )


def note_race(race: Race) -> Iterator[Note]:
    trials, winner = race.trials, race.leader
    if failed := sum(trial.error is not None for trial in trials):
        message = f"{failed:,} of {len(trials):,} configurations have no figures. Their rows say why."
        yield Note(Code.CONFIGURATIONS_FAILED, message)
    if starved := [place for place, trial in enumerate(trials) if trial.is_starved]:
        which = f" ({name_trials(trials, starved)})" * (len(starved) < len(trials))
        yield Note(
            Code.STARVED,
            f"{len(starved):,} of {len(trials):,} configurations{which} were starved of CPU, so their times are "
            "too long and uneven. Other programs, more threads than cores or a container's quota can cause that.",
        )
    if winner is None:
        if any(trial.is_measured for trial in trials):
            yield Note(Code.NO_WINNER, f"No configuration meets the limits. {_describe_nearest(race)}")
        return
    if race.judge(winner) != "passed":
        doubts = "; ".join(one.reason for one in race.judgements[winner] if one.verdict != "passed")
        message = f"The winner is not surely within the budget: {doubts}. Give more --processes."
        yield Note(Code.WINNER_UNSURE, message)
    if doubtful := race.list_doubtful():
        yield Note(
            Code.RIVAL_UNSURE,
            f"{len(doubtful):,} of {len(trials):,} configurations ({name_trials(trials, doubtful)}) may be faster "
            "than the winner, and missed the budget by no more than a slow spell of the machine can explain. "
            "Sweep again on an idle machine, or give more --processes.",
        )
    for series in list_series(trials, trials[winner].configuration):
        if series.kind == "size":
            yield Note(
                Code.UNLIKE_ITEMS,
                f"{series.axis[-1]} is taken for the size of an item, so its smaller values give more items a second "
                "by doing less. To choose a deployment, give it the size that you serve. If it counts the items, "
                f"add --items {series.axis[-1]}.",
            )


def _describe_nearest(race: Race) -> str:
    measured = [place for place, trial in enumerate(race.trials) if trial.is_measured]
    if accurate := [place for place in measured if race.is_accurate(place)]:
        worst = {place: max(race.judgements[place], key=_measure_excess) for place in accurate}
        nearest = min(accurate, key=lambda place: _measure_excess(worst[place]))
        among, one = " that is accurate enough" * (len(accurate) < len(measured)), worst[nearest]
        return (
            f"The nearest{among} ({name_trials(race.trials, [nearest])}) has a {one.limit.name} of "
            f"{duration(one.measured_ns)}, against a budget of {duration(one.limit.limit_ns)}."
        )
    scores_db = [db for place in measured if (db := race.trials[place].sqnr_db) is not None]
    if scores_db and max(scores_db) < (race.limits.min_sqnr or 0):
        return f"The highest SQNR is {max(scores_db):.1f} dB."
    return "None is known to be accurate enough. Their rows say why."


def _measure_excess(judged: Judgement) -> float:
    return (judged.measured_ns or 0) / judged.limit.limit_ns
