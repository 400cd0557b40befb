"""Printing results."""

import sys
from collections.abc import Sequence
from dataclasses import asdict
from typing import TextIO

import pyarrow as pa

from recsys.api.summary import Line, aligned
from recsys.batch.formats import csv_bytes, json_text
from recsys.cli.options import Format
from recsys.evaluation.verdict import (
    CLICK_HEADER,
    candidate_recall,
    click_row,
    conclusion,
    own_and_new,
    side_lines,
    standing,
)
from recsys.model.record import OURS, Evaluation
from recsys.progress import printable


def print_rows(rows: pa.Table, format: Format) -> None:
    for name in ("reasons", "moves"):
        if name in rows.column_names and format is not Format.json:
            words = ["; ".join(entry["text"] for entry in entries) for entries in rows[name].to_pylist()]
            rows = rows.drop_columns(name).append_column(name, pa.array(words, pa.string()))
    if format is Format.json:
        sys.stdout.buffer.write(f"{json_text(rows, lines=False)}\n".encode())
    elif format is Format.csv:
        sys.stdout.buffer.write(csv_bytes(rows, header=True))
    else:
        cells = [[_cell(value) for value in row.values()] for row in rows.to_pylist()]
        _print_table(rows.column_names, cells, sys.stdout)


def print_lines(lines: Sequence[Line], format: Format) -> None:
    if format is Format.table:
        print(aligned(lines))
    else:
        print_rows(pa.Table.from_pylist([{"topic": topic, "value": text} for topic, text in lines]), format)


def print_verdict(verdict: Evaluation | None, file: TextIO) -> None:
    if verdict is None:
        print(conclusion(verdict), file=file)
        return
    goal = f"; the goal is {verdict.goal}" if verdict.goal else ""
    print(printable(f"Verdict on {verdict.window}, held out ({verdict.overall[0].users:,} users{goal}):"), file=file)
    segments = {
        name: {result.recommender: result.ndcg for result in verdict.segment(name)} for name in own_and_new(verdict)
    }
    rows = [
        [
            result.recommender,
            *(_cell(value) for value in (result.ndcg, result.recall)),
            *(_cell(by_name.get(result.recommender)) for by_name in segments.values()),
            ""
            if result.recommender == OURS
            else f"{result.lead:+.4f} ({result.lead_low:+.4f} to {result.lead_high:+.4f})",
            standing(result),
        ]
        for result in verdict.overall
    ]
    _print_table(["", f"NDCG@{verdict.k}", "recall", *segments, "our lead (95% interval)", ""], rows, file)
    print(conclusion(verdict), *side_lines(verdict), sep="\n", file=file)
    if verdict.clicks:
        print(f"\nPredicting clicks on {verdict.clicks[0].rows:,} shown rows:", file=file)
        _print_table(CLICK_HEADER, [click_row(result) for result in verdict.clicks], file)


def print_evaluation(evaluation: Evaluation, format: Format) -> None:
    rows = pa.Table.from_pylist([asdict(result) for result in evaluation.results])
    rows = rows.drop_columns("revenue") if rows["revenue"].null_count else rows
    if format is Format.table:
        print_rows(rows.drop_columns(["lead", "lead_low", "lead_high"]), format)
        print(f"\n{candidate_recall(evaluation)}\n")
        print_verdict(evaluation, sys.stdout)
    else:
        overall: dict[str, float | None] = {"candidate_recall": evaluation.candidate_recall}
        for ours in evaluation.clicks[:1]:
            overall |= {name: getattr(ours, name) for name in ("auc", "user_auc", "log_loss", "calibration_error")}
        for name, value in overall.items():
            rows = rows.append_column(name, pa.array([value] + [None] * (len(rows) - 1), pa.float64()))
        print_rows(rows, format)


def _cell(value: object) -> str:
    return "" if value is None else f"{value:.4f}" if isinstance(value, float) else printable(str(value))


def _print_table(header: Sequence[str], rows: Sequence[Sequence[str]], file: TextIO) -> None:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    for row in (header, *rows):
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip(), file=file)
