"""A report as a terminal table and as JSON."""

import json

from rpctest.conformance.results import Report, tally

JSON_VERSION = 1


def summary_rows(report: Report) -> list[list[str]]:
    """Return topics by backends, with a header row and a row of totals."""
    return [
        ["topic", *report.backends],
        *(
            [topic or "all", *(tally(report.select(b, topic)) for b in report.backends)]
            for topic in [*report.topics, None]
        ),
    ]


def as_table(report: Report) -> str:
    header, *body, total = rows = summary_rows(report)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rule = ["-" * width for width in widths]
    return "\n".join(
        "  ".join(map(str.ljust, row, widths)).rstrip()
        for row in [header, rule, *body, rule, total]
    )


def as_json(report: Report) -> str:
    document = {
        "version": JSON_VERSION,
        "complete": report.complete,
        "chaos_seed": report.chaos_seed,
        "errors": report.errors,
        "results": [
            {
                **result.case._asdict(),
                "outcome": result.outcome,
                "seconds": round(result.seconds, 3),
                "reason": result.reason,
                "detail": result.detail,
            }
            for result in report.results
        ],
    }
    return json.dumps(document, indent=1) + "\n"
