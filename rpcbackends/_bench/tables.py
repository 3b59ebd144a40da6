"""Rows of figures as aligned text."""

from collections.abc import Iterator
from typing import Any

Rows = list[dict[str, Any]]
Tables = Iterator[tuple[str, Rows]]  # each with its title


def format_table(rows: Rows) -> str:
    """The first row's keys are the titles. Text is set left, and numbers right."""
    if not rows:
        return ""
    is_text = [any(isinstance(row[key], str) for row in rows) for key in rows[0]]
    lines = [list(rows[0]), *([_cell(value) for value in row.values()] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join(
        "  ".join(
            cell.ljust(width) if left else cell.rjust(width)
            for cell, width, left in zip(line, widths, is_text, strict=True)
        ).rstrip()
        for line in lines
    )


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if value >= 100 else f"{value:.2f}"
    return "-" if value is None else str(value)
