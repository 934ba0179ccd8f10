"""`Sweep`: what a sweep found, and the ways to show it."""

import csv
import io
import json
import shlex
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

from rich.console import ConsoleOptions, Group, RenderableType, RenderResult
from rich.text import Text

from wlprof.analysis.sweep.outcome import Outcome
from wlprof.analysis.sweep.scaling import Scaling
from wlprof.data.tables import Note
from wlprof.data.text import encodable
from wlprof.errors import Error
from wlprof.outputs.escaping import printable, spreadsheet_cell
from wlprof.outputs.report import console, text
from wlprof.outputs.report.sweep_tables import SweepTables

if TYPE_CHECKING:
    import pyarrow

_NULLABLE_TYPES = {
    **dict.fromkeys(
        ["engine", "provider", "path", "budget", "error", "items_source", "accuracy", "accuracy_reason"],
        "string",
    ),
    **dict.fromkeys(["items", "peak_rss_bytes"], "int64"),
}


@dataclass(frozen=True, repr=False)
class Sweep:
    """What `wlprof.sweep` returns. It prints as a table, with its notes."""

    _outcome: Outcome

    @property
    def winner(self) -> int | None:
        """The index of its row in `to_dict()`. None if no configuration meets the limits."""
        return self._outcome.race.leader

    @property
    def settings(self) -> dict[str, Any] | None:
        """The winner's keyword arguments for `wlprof.run`, with the `inputs` that the sweep was given."""
        return None if self._outcome.recipe is None else dict(self._outcome.recipe.settings)

    @property
    def command(self) -> str | None:
        """The shell command that profiles the winner."""
        if (recipe := self._outcome.recipe) is None:
            return None
        model = f"./{recipe.model}" if recipe.model.startswith("-") else recipe.model
        return shlex.join(["wlprof", "run", model, *recipe.flags])

    @property
    def interrupted(self) -> bool:
        return self._outcome.interrupted

    @property
    def notes(self) -> tuple[Note, ...]:
        return self._outcome.notes

    @property
    def _printed_notes(self) -> tuple[Note, ...]:
        return self.notes

    def to_dict(self) -> dict[str, Any]:
        """The JSON sweep: a row for each configuration, in the order in which the values were given."""
        return {
            "schema": text.SCHEMA,
            "winner": self.winner,
            "ties": self._outcome.race.list_ties(),
            "settings": None if (recipe := self._outcome.recipe) is None else dict(recipe.written),
            "command": self.command and encodable(self.command),
            "reference": self._outcome.reference,
            "rows": self._list_rows(),
            "scaling": [_describe_scaling(scaling) for scaling in self._outcome.scalings],
            "notes": [asdict(note) for note in self.notes],
        }

    def to_arrow(self) -> "pyarrow.Table":
        """The rows, with the columns of CSV."""
        import pyarrow

        table = pyarrow.Table.from_pylist(self._flatten_rows())
        types = [  # so that a column with no values still joins that of another sweep
            (
                column.name,
                _NULLABLE_TYPES.get(column.name, "float64") if column.type == pyarrow.null() else column.type,
            )
            for column in table.schema
        ]
        return table.cast(pyarrow.schema(types))

    def to_text(self, *, format: str = "table") -> str:
        """The sweep as "table" (80 columns), "json", "csv" or "markdown"."""
        match format:
            case "table":
                return console.plain_text(self)
            case "json":
                return json.dumps(self.to_dict(), indent=2) + "\n"
            case "csv":
                return self._write_csv()
            case "markdown":
                tables = SweepTables(self._outcome)
                grids = [tables.make_grid(), *tables.make_scaling_grids()]
                page = text.markdown_page([*tables.list_facts(), *tables.list_choice()], grids, self.notes)
                return page + ("" if self.command is None else f"\n    {printable(self.command)}\n")
        raise Error(f"unknown sweep format '{format}'. Choose from table, json, csv, markdown.")

    def _list_rows(self) -> list[dict[str, Any]]:
        race = self._outcome.race
        unbeaten = race.list_unbeaten()
        return [
            {
                **asdict(trial.configuration),
                "latency": asdict(trial.latency) if trial.is_measured else None,
                "items": trial.items if trial.is_measured else None,
                "items_source": trial.items_source or None if trial.is_measured else None,
                "items_per_s": trial.items_per_s if trial.is_measured else None,
                "cpu_ns": trial.cpu and trial.cpu.time_ns,
                "peak_rss_bytes": trial.peak_rss_bytes,
                "sqnr_db": trial.sqnr_db,
                "is_reference": trial.is_reference,
                "accuracy": judged and judged.verdict,
                "accuracy_reason": judged and judged.reason,
                "meets": race.meets(place),
                "budget": race.judge(place) if race.limits.budget and trial.is_measured else None,
                "unbeaten": place in unbeaten,
                "starved": trial.is_starved,
                "processes": len(trial.processes),
                "runs": len(trial.latencies_ns),
                "error": trial.error,
            }
            for place, (trial, judged) in enumerate(zip(race.trials, race.accuracy_verdicts, strict=True))
        ]

    def _flatten_rows(self) -> list[dict[str, Any]]:
        flat, race = [], self._outcome.race
        for place, (row, trial) in enumerate(zip(self._list_rows(), race.trials, strict=True)):
            spread = {
                "dims": {f"dim_{name}": size for name, size in row["dims"].items()},
                "latency": asdict(trial.latency),
            }
            cells = {name: cell for key in row for name, cell in spread.get(key, {key: row[key]}).items()}
            flat.append(cells | {"winner": place == self.winner, "tie": place in race.list_ties()})
        return flat

    def _write_csv(self) -> str:
        rows, written = self._flatten_rows(), io.StringIO()
        writer = csv.writer(written, lineterminator="\n")
        writer.writerows(map(spreadsheet_cell, cells) for cells in (rows[0], *(row.values() for row in rows)))
        return written.getvalue()

    def _tables(self) -> RenderableType:
        return _View(SweepTables(self._outcome), self.command)

    def __rich__(self) -> RenderableType:
        return console.with_notes(self._tables(), self.notes)

    def _repr_html_(self) -> str:
        from wlprof.outputs.html.rendering import notebook_tables

        tables = SweepTables(self._outcome)
        facts = [
            *tables.list_facts(),
            *tables.list_choice(),
            *([("Profile", self.command)] if self.command else []),
        ]
        return notebook_tables(facts, [tables.make_grid(), *tables.make_scaling_grids()], self.notes)

    def _page(self) -> tuple[str, tuple[Note, ...]]:
        from wlprof.outputs.html.sweep_page import sweep_page

        return sweep_page(SweepTables(self._outcome), self.command), self.notes

    def __repr__(self) -> str:
        return self.to_text().rstrip("\n")


@dataclass(frozen=True)
class _View:
    """The table's form depends on the width. The command stays on one line, so that it can be pasted."""

    tables: SweepTables
    command: str | None

    def __rich_console__(self, _console: object, options: ConsoleOptions) -> RenderResult:
        grids = [self.tables.make_grid(options.max_width), *self.tables.make_scaling_grids()]
        yield console.page_view(self.tables.list_facts(), grids)
        yield Group(Text(), console.facts_view(self.tables.list_choice()))
        if self.command is not None:
            yield Text("\nTo profile it:", style="bold")
            yield Text(f"  {printable(self.command)}", no_wrap=True, overflow="ignore")


def _describe_scaling(scaling: Scaling) -> dict[str, Any]:
    series = scaling.series
    return {
        "axis": series.axis[-1],
        "kind": series.kind,
        "values": list(series.places),
        "rows": list(series.places.values()),
        "starved": list(scaling.starved),
        "latencies_ns": list(scaling.latencies_ns),
        "overheads": list(scaling.overheads),
        "layers": [asdict(layer) | {"times_ns": list(layer.times_ns)} for layer in scaling.layers],
    }
