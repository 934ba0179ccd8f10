"""The facts and the cells of a sweep, as text, for the console, Markdown and the page to lay out."""

import itertools
from collections.abc import Sequence

from rich.cells import cell_len

from wlprof.analysis.sweep.outcome import Outcome
from wlprof.analysis.sweep.scaling import Scaling
from wlprof.analysis.sweep.trials import NOT_RUN, Axis, list_swept_axes
from wlprof.outputs.report.accuracy import spell_sqnr
from wlprof.outputs.report.layout import Grid, Line
from wlprof.outputs.report.wording import (
    UNKNOWN,
    amount,
    counted,
    duration,
    giga,
    listed,
    percent,
    repeated,
    supported_percentiles,
)

UNBEATEN = "*"
_LARGE_OVERHEAD = 1.25
_MOST_LAYERS = 5
_MOST_TIES = 4
_UNCUT_CELLS, _SPARE_CELLS = (
    14,
    10,
)  # the console cuts a longer label, but for the first, unless it has this to spare
_STOPPED = {
    "threads": "more threads no longer help",
    "batch": "a larger batch no longer lowers the time for one item",
    "size": "the time grows faster than the size",
}


class SweepTables:
    def __init__(self, outcome: Outcome) -> None:
        self.outcome, self.race = outcome, outcome.race
        self.unbeaten, self.ties = set(self.race.list_unbeaten()), self.race.list_ties()
        self.swept = list_swept_axes(self.race.trials)
        self._fixed = [axis for axis in self.race.trials[0].configuration.axes if axis not in self.swept]
        self.percentiles = sorted({50, 95, *(limit.percentile for limit in self.race.limits.budget)})

    def list_facts(self) -> list[tuple[str, str]]:
        trials, limits = self.race.trials, self.race.limits
        processes = [process for trial in trials for process in trial.processes.values()]
        bounds = [f"{limit.name} at most {duration(limit.limit_ns)}" for limit in limits.budget]
        bounds += [] if limits.min_sqnr is None else [f"SQNR at least {limits.min_sqnr:g} dB"]
        tokens = self.outcome.generated_tokens
        facts = {
            "Sweep": f"{counted(len(trials), 'configuration')}, timed unprofiled in "
            f"{counted(len(processes), 'process', 'processes')}; it took {duration(1e9 * self.outcome.elapsed_s)}",
            "All of": trials[0].configuration.describe(self._fixed),
            "Machine": listed([*(p.cpu for p in processes), *(p.host for p in processes)]),
            "Limits": ", ".join(bounds),
            "Items": self._describe_items(),
            "SQNR": f"against {self.outcome.reference}" if self.outcome.reference else "",
            "Timed": f"whole requests, of {counted(tokens, 'new token')} for each item" if tokens else "",
            "Starred": f"no other is as good in {self.race.percentile}"
            f"{', items/s and SQNR' if self.has_sqnr else ' and items/s'}, and better in one",
        }
        return [(label, fact) for label, fact in facts.items() if fact]

    def _describe_items(self) -> str:
        """What one inference counts as. Where models differ in that, each is named."""
        models: dict[str, list[str]] = {}
        for trial in self.race.trials:
            if trial.is_measured:
                source = trial.items_source
                words = f"counted by {source}" if source else f"{trial.items:,} for each inference"
                models.setdefault(words, []).append(trial.configuration.model)
        found = "; ".join(
            words + f" in {listed(own, most=3)}" * (len(models) > 1) for words, own in models.items()
        )
        return found and f"{found} (--items sets that)"

    def list_choice(self) -> list[tuple[str, str]]:
        if (winner := self.race.leader) is None:
            return [("Winner", "none meets the limits" if self.unbeaten else "none has run")]
        trial, recipe = self.race.trials[winner], self.outcome.recipe
        passed = {
            one.limit.name: one.reason for one in self.race.judgements[winner] if one.verdict == "passed"
        }
        latencies = {"p50": f"p50 {duration(trial.latency.p50_ns)}"} | passed
        figures = [f"{giga(trial.items_per_s)} items a second", *latencies.values()]
        ties = [self.name(place) for place in self.ties]
        more = [f"{len(ties) - _MOST_TIES} more"] * (len(ties) > _MOST_TIES)
        settings = {"model": recipe.model, **recipe.written} if recipe else {}
        facts = {
            "Winner": f"{self.name(winner)}: {'; '.join(figures)}",
            "Tied": "; ".join([*ties[:_MOST_TIES], *more]),
            "Settings": ", ".join(f"{key}={value!r}" for key, value in settings.items()),
        }
        return [(label, fact) for label, fact in facts.items() if fact]

    @property
    def has_sqnr(self) -> bool:
        return self.outcome.reference is not None

    def name(self, place: int) -> str:
        return self.race.trials[place].configuration.describe(self.swept)

    def name_result(self, place: int) -> str:
        race = self.race
        if not race.trials[place].is_measured:
            return "not run" if race.trials[place].error == NOT_RUN else "failed"
        if (judged := race.accuracy_verdicts[place]) is not None and judged.verdict != "passed":
            return "lossy" if judged.verdict == "failed" else "unsure"
        if not race.is_in_budget(place):
            return "late"
        return "winner" if place == race.leader else "tie" if place in self.ties else "slower"

    def explain(self, place: int) -> str:
        """Why it failed, or why it does not meet --min-sqnr, unless its SQNR shows that."""
        trial, judged = self.race.trials[place], self.race.accuracy_verdicts[place]
        if judged is None or judged.verdict == "passed":
            return trial.error or ""
        is_plain = trial.sqnr_db is not None and trial.sqnr_db < (self.race.limits.min_sqnr or 0)
        return "" if is_plain and judged.verdict == "failed" else judged.reason

    def list_figures(self, place: int) -> dict[str, tuple[str, float | None]]:
        """By heading, the text and the value."""
        trial = self.race.trials[place]
        times_ns = supported_percentiles(trial.latency, len(trial.latencies_ns))
        if trial.is_measured:  # a budget is judged by these, however few the runs
            times_ns |= {one.limit.name: one.measured_ns for one in self.race.judgements[place]}
        rate = trial.items_per_s if trial.is_measured else None
        cpu_ns = None if trial.cpu is None else trial.cpu.time_ns
        figures = {
            **{
                (name := f"p{rank:g}"): (duration(times_ns.get(name)), times_ns.get(name))
                for rank in self.percentiles
            },
            "Items/s": (giga(rate), rate),
            "CPU": (duration(cpu_ns), cpu_ns),
            "Memory": (amount(trial.peak_rss_bytes, "B"), trial.peak_rss_bytes),
        }
        sqnr = "reference" if trial.is_reference and trial.sqnr_db is not None else spell_sqnr(trial.sqnr_db)
        return figures | ({"SQNR": (sqnr, trial.sqnr_db)} if self.has_sqnr else {})

    def make_grid(self, width: int | None = None) -> Grid:
        """In the order given. Axes that have no room for a column within `width` become headings of rows."""
        for start in range(len(self.swept) + 1):
            grid = self._make_grid(self.swept[:start], self.swept[start:])
            columns = zip(grid.headings, *(line.cells for line in grid.lines), strict=True)
            needs = [max(map(cell_len, column)) for column in columns]
            spare = _SPARE_CELLS * any(need > _UNCUT_CELLS for need in needs[1 : grid.labels])
            if width is None or sum(needs) + 2 * (len(needs) - 1) + spare <= width:
                break
        return grid

    def _make_grid(self, above: Sequence[Axis], beside: Sequence[Axis]) -> Grid:
        lines, trials = [], self.race.trials
        for heading, places in itertools.groupby(
            range(len(trials)), lambda place: trials[place].configuration.describe(above)
        ):
            last_remark = ""
            for count, place in enumerate(places):
                trial = trials[place]
                values = [trial.configuration.axes[axis] for axis in beside]
                labels = [UNKNOWN if value is None else str(value) for value in values] or [""]
                labels[0] = f"{UNBEATEN if place in self.unbeaten else ' '} {labels[0]}"
                cells = [
                    *labels,
                    *(cell for cell, _ in self.list_figures(place).values()),
                    self.name_result(place),
                ]
                remark = self.explain(place)
                lines.append(
                    Line(
                        cells, None, remark=remark * (remark != last_remark), heading="" if count else heading
                    )
                )
                last_remark = remark
        headings = [axis[1] if axis[0] == "dims" else axis[0].capitalize() for axis in beside] or [""]
        return Grid([*headings, *self.list_figures(0), "Result"], len(headings), lines)

    def make_scaling_grids(self) -> list[Grid]:
        return [self._make_scaling_grid(scaling) for scaling in self.outcome.scalings]

    def _make_scaling_grid(self, scaling: Scaling) -> Grid:
        series, layers = scaling.series, scaling.layers
        others = scaling.around.describe([axis for axis in self.swept if axis != series.axis])
        found = f"no large layer clearly stops scaling, up to {max(series.places):,}"
        if layers:
            share = percent(sum(layer.share for layer in layers))
            found = f"for at least {share} of the layers' time, {_STOPPED[series.kind]}"
        lines = [
            Line(
                [repeated(layer.layer, layer.repeats), *map(duration, layer.times_ns), f"{layer.stops_at:,}"],
                None,
            )
            for layer in layers[:_MOST_LAYERS]
        ]
        if rest := layers[_MOST_LAYERS:]:
            sums = (
                duration(sum(times_ns)) for times_ns in zip(*(layer.times_ns for layer in rest), strict=True)
            )
            lines.append(Line([f"({len(rest):,} more)", *sums, ""], None, remainder=True))
        whole = (
            f"{duration(ns)} at {v:,}" for v, ns in zip(series.places, scaling.latencies_ns, strict=True)
        )
        facts = [
            *([("Of", others)] if others else []),
            ("Whole", f"{', '.join(whole)}, unprofiled"),
            ("Found", found),
        ]
        factor, value = max((own or 0, v) for v, own in zip(series.places, scaling.overheads, strict=True))
        if factor >= _LARGE_OVERHEAD:
            caveat = f"layers' times include the profiler's, which makes a run {factor:.1f} times as long at {value:,}"
            facts.append(("Caveat", caveat))
        if scaling.starved and layers:
            values = ", ".join(map(str, scaling.starved))
            facts.append(
                ("Doubt", f"at {values} it was starved of CPU, so a layer may only have waited for a core")
            )
        return Grid(
            ["Layer", *(f"At {value:,}" for value in series.places), "Stops at"],
            1,
            lines,
            title=f"Scaling with {series.axis[-1]}",
            facts=facts,
        )
