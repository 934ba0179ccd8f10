"""`Comparison`: a difference between two profiles, and the ways to show it."""

import csv
import io
import json
from dataclasses import asdict, dataclass, replace
from typing import Any

import pyarrow as pa
from rich.console import RenderableType

from wlprof.analysis.compare.changes import Change
from wlprof.analysis.compare.difference import Difference
from wlprof.analysis.compare.significance import ALPHA
from wlprof.analysis.summary import Summary
from wlprof.data.notes import Code
from wlprof.data.tables import Note
from wlprof.errors import Error
from wlprof.outputs.escaping import spreadsheet_cell
from wlprof.outputs.report import console, text
from wlprof.outputs.report.accuracy import (
    describe_accuracy,
    spell_row_error,
    summarise_accuracy,
    tabulate_accuracy,
)
from wlprof.outputs.report.generation import compare_generation, describe_generation
from wlprof.outputs.report.layout import Grid, Layout, Line
from wlprof.outputs.report.wording import (
    UNKNOWN,
    counted,
    duration,
    listed,
    percent,
    repeated,
    signed_duration,
)

_ROW_TYPES = {
    "layer": pa.string(),
    **dict.fromkeys(("old_ns", "new_ns", "ratio"), pa.float64()),
    "interval": pa.list_(pa.float64()),
    "verdict": pa.string(),
    **dict.fromkeys(("backends", "precisions"), pa.list_(pa.string())),
    "repeats": pa.int64(),
    **dict.fromkeys(("sqnr_db", "own_sqnr_db", "alone_sqnr_db"), pa.float64()),
    "problem": pa.string(),
}
_LIMIT_KEYS = ("name", "verdict", "value", "limit", "reason")
_VERDICTS = {"failed": "FAILED"}


@dataclass(frozen=True, repr=False)
class Comparison:
    """What `wlprof.compare` returns. It prints as a table, with its notes."""

    _difference: Difference
    _layout: Layout
    _interrupted: bool = False
    """Ctrl-C ended this comparison's own runs. A stored side's note of that kind is only history."""

    @property
    def verdict(self) -> str:
        """Of the new side's latency: "slower", "faster", "same" or "inconclusive"."""
        return self._difference.latency.verdict

    @property
    def gate(self) -> str | None:
        """With any limit: "failed" if one failed, "passed" if all passed, and otherwise "inconclusive"."""
        return self._difference.gate

    @property
    def notes(self) -> tuple[Note, ...]:
        return self._difference.notes

    @property
    def _printed_notes(self) -> tuple[Note, ...]:
        return self.notes

    def to_dict(self) -> dict[str, Any]:
        """The JSON comparison: every row, the largest change first."""
        found = self._difference
        return {
            "schema": text.SCHEMA,
            "verdict": found.latency.verdict,
            "ratio": found.latency.ratio,
            "interval": _plain(found.latency.interval),
            "gate": found.gate,
            "limits": [{key: getattr(limit, key) for key in _LIMIT_KEYS} for limit in found.limits] or None,
            "matched": found.matched,
            "generation": None
            if found.old.generation is None or found.new.generation is None
            else {
                "old": describe_generation(found.old.generation),
                "new": describe_generation(found.new.generation),
            },
            "accuracy": found.accuracy and describe_accuracy(found.accuracy, found.rows),
            "rows": self._list_rows(),
            "notes": [asdict(note) for note in found.notes],
        }

    def to_arrow(self) -> pa.Table:
        """The rows, as in JSON. The rest of the JSON is in the schema's metadata, a key at a time."""
        whole = self.to_dict()
        rows = whole.pop("rows")
        types = dict(_ROW_TYPES)
        if self._layout.folds_data:
            types["outliers"] = pa.string()
            rows = [row | {"outliers": "; ".join(one["text"] for one in row["outliers"])} for row in rows]
        metadata = {key: json.dumps(value) for key, value in whole.items()}
        return pa.Table.from_pylist(rows, pa.schema(types.items(), metadata))

    def _list_rows(self) -> list[dict[str, Any]]:
        found, folded = self._difference, self._layout.folds_data
        return [
            {key: _plain(getattr(row, key)) for key in _ROW_TYPES}
            | (text.describe_fold([one.layer for one in row.members], row.outliers) if folded else {})
            for row in (found.folded if folded else found.rows)
        ]

    def to_text(self, *, format: str = "table") -> str:
        """The comparison as "table" (80 columns), "json", "csv" or "markdown". CSV has only the rows."""
        match format:
            case "table":
                return console.plain_text(self)
            case "json":
                return json.dumps(self.to_dict(), indent=2) + "\n"
            case "csv":
                return self._write_csv()
            case "markdown":
                return text.markdown_page(self._facts(), self._grids(wide=True), self.notes)
        raise Error(f"unknown comparison format '{format}'. Choose from table, json, csv, markdown.")

    def _write_csv(self) -> str:
        """Arrow's columns, but each end of the interval has its own."""
        rows, written = self.to_arrow(), io.StringIO()
        ends = ("interval_low", "interval_high")
        names = [part for name in rows.column_names for part in (ends if name == "interval" else [name])]
        writer = csv.DictWriter(written, names, lineterminator="\n")
        writer.writeheader()
        for row in rows.to_pylist():
            row.update(zip(ends, row.pop("interval") or (), strict=False))
            cells = {
                name: " -> ".join(cell) if isinstance(cell, list) else cell for name, cell in row.items()
            }
            writer.writerow({name: spreadsheet_cell(cell) for name, cell in cells.items()})
        return written.getvalue()

    def _tables(self) -> RenderableType:
        return console.page_view(self._facts(), self._grids(wide=False))

    def __rich__(self) -> RenderableType:
        return console.with_notes(self._tables(), self.notes)

    def _repr_html_(self) -> str:
        from wlprof.outputs.html.rendering import notebook_tables

        return notebook_tables(self._facts(), self._grids(wide=True), self.notes)

    def _page(self) -> tuple[str, tuple[Note, ...]]:
        from wlprof.outputs.html.comparison_page import comparison_page

        folded, unfolded = (replace(self, _layout=Layout(fold=on))._grid(wide=True) for on in (True, False))
        return comparison_page(
            self._difference, self._facts(), folded, unfolded, fold=self._layout.folds_tables
        )

    def __repr__(self) -> str:
        return self.to_text().rstrip("\n")

    def _facts(self) -> list[tuple[str, str]]:
        found = self._difference
        latency = found.latency
        interval = f" ({1 - ALPHA:.0%} interval {_interval(latency.interval)})" if latency.interval else ""
        facts = {
            "Old": _side(found.old, found.processes[0]),
            "New": _side(found.new, found.processes[1]) + (", interleaved" if found.paired else ""),
            **compare_generation(found.old.generation, found.new.generation),
            "Latency": f"{' -> '.join(map(duration, found.medians_ns))} ({found.statistic} of {found.basis})",
            "Verdict": f"{latency.verdict}: {_ratio(latency.ratio)}{interval}",
            "Accuracy": summarise_accuracy(found.accuracy) if found.accuracy else "",
            **self._describe_gate(),
            "Warning": "".join(note.message for note in found.notes if note.code == Code.UNGATED_OUTPUTS),
            "Matched": f"{percent(found.matched)} of the layers' time",
            "Moved": listed(self._moved_everywhere()),
        }
        return [(label, fact) for label, fact in facts.items() if fact]

    def _describe_gate(self) -> dict[str, str]:
        """One limit is the gate's own line. Several have a line each, under the gate's verdict."""
        limits, gate = self._difference.limits, self.gate or ""
        lines = [f"{_VERDICTS.get(one.verdict, one.verdict)}: {one.reason}" for one in limits]
        if len(lines) < 2:
            return {"Gate": "".join(lines)}
        passed = sum(one.verdict == "passed" for one in limits)
        return {
            "Gate": f"{_VERDICTS.get(gate, gate)}: {passed} of {len(limits)} limits passed",
            **{f"Limit {number}": line for number, line in enumerate(lines, 1)},
        }

    def _moved_everywhere(self) -> list[str]:
        """What would otherwise stand on every row."""
        moves = [row.moves for row in self._difference.rows if row.ratio is not None]
        return [
            move for move in (moves[0] if len(moves) > 1 else ()) if all(move in others for others in moves)
        ]

    def _grids(self, *, wide: bool) -> list[Grid]:
        return [self._grid(wide=wide), *tabulate_accuracy(self._difference.accuracy, self._difference.rows)]

    def _grid(self, *, wide: bool) -> Grid:
        found = self._difference
        layers = [
            row for row in (found.folded if self._layout.folds_tables else found.rows) if not row.remainder
        ]
        shown, common = layers[: self._layout.top], self._moved_everywhere()
        intervals = wide and any(row.interval for row in shown)
        headings = ["Layer", "Old", "New", "Change", "Ratio", *["Interval"] * intervals, "Verdict"]
        has_errors = any(row.errors for row in layers)
        headings += ["SQNR"] * has_errors

        def line(label: str, rows: list[Change]) -> Line:
            old_ns, new_ns = sum(row.old_ns or 0 for row in rows), sum(row.new_ns or 0 for row in rows)
            cells = [label, duration(old_ns), duration(new_ns), signed_duration(new_ns - old_ns)]
            return Line(cells + [""] * (len(headings) - len(cells)), None, True)

        lines = []
        for row in shown:
            cells = [
                repeated(row.title, row.repeats),
                duration(row.old_ns),
                duration(row.new_ns),
                signed_duration(row.change_ns),
                _ratio(row.ratio),
            ]
            verdict = "?" if row.verdict == "inconclusive" else row.verdict
            moves = ", ".join(move for move in row.moves if move not in common)
            remark = "; ".join(filter(None, [moves, *(outlier.text for outlier in row.outliers)]))
            cells += [*[_interval(row.interval)] * intervals, verdict, *[spell_row_error(row)] * has_errors]
            lines.append(Line(cells, None, remark=remark))
        if rest := layers[len(shown) :]:
            lines.append(line(f"({len(rest):,} more)", rest))
        lines += [line(row.layer, [row]) for row in self._difference.rows if row.remainder]
        return Grid(
            headings,
            1,
            [
                *lines,
                line(
                    f"(total, {found.statistic if found.by_median else 'mean'})",
                    list(self._difference.rows),
                ),
            ],
        )


def _plain(value: object) -> object:
    return list(value) if isinstance(value, tuple) else value


def _side(summary: Summary, processes: int) -> str:
    return listed(
        [
            *(p.model or p.attributes.get("file") for p in summary.processes),
            *(p.engine for p in summary.processes),
            *(counted(p.threads, "thread") for p in summary.processes if p.threads),
            counted(processes, "process", "processes"),
        ]
    )


def _ratio(ratio: float | None) -> str:
    return UNKNOWN if ratio is None else f"{ratio:.2f}x"


def _interval(interval: tuple[float, float] | None) -> str:
    return UNKNOWN if interval is None else f"{interval[0]:.2f} to {interval[1]:.2f}"
