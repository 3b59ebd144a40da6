"""A report as one HTML page, with no script and nothing to fetch."""

from collections.abc import Iterable
from html import escape
from pathlib import Path
from string import Template

from rpctest.conformance.formats import summary_rows
from rpctest.conformance.results import Outcome, Report, Result

_PAGE = Path(__file__).with_name("matrix.html")


def as_html(report: Report) -> str:
    failures = sum(result.outcome is Outcome.FAILED for result in report.results)
    notes = list(report.errors)
    if not report.complete:
        notes.append("The run stopped before every case had run.")
    verdict = f"{failures} of {len(report.results)} results failed."
    if report.chaos_seed is not None:
        verdict += f" Chaos seed: {report.chaos_seed}."
    return Template(_PAGE.read_text("utf-8")).substitute(
        verdict=verdict,
        notes="".join(f'<pre class="failed">{escape(note)}</pre>' for note in notes),
        summary=_summary(report),
        topics="\n".join(_topic(report, topic) for topic in report.topics),
    )


def _header(titles: Iterable[str]) -> str:
    cells = "".join(f'<th scope="col">{escape(title)}</th>' for title in titles)
    return f"<thead><tr>{cells}</tr></thead>"


def _summary(report: Report) -> str:
    header, *rows = summary_rows(report)
    lines = [_header(header)]
    for topic, *tallies in rows:
        name = escape(topic)
        title = f'<a href="#{name}">{name}</a>' if topic in report.topics else name
        cells = "".join(
            f'<td class="{"failed" * ("FAILED" in text)}">{text}</td>'
            for text in tallies
        )
        lines.append(f'<tr><th scope="row">{title}</th>{cells}</tr>')
    return "\n".join(lines)


def _topic(report: Report, topic: str) -> str:
    rows: dict[str, dict[str, Result]] = {}
    for result in report.results:
        if result.case.topic == topic:
            backend, _, case, mode = result.case
            rows.setdefault(f"{case} ({mode})" if mode else case, {})[backend] = result
    lines = [_header(["case", *report.backends])]
    for title, results in rows.items():
        cells = "".join(_cell(results.get(backend)) for backend in report.backends)
        lines.append(f'<tr><th scope="row">{escape(title)}</th>{cells}</tr>')
        lines += [
            _explanation(result, 1 + len(report.backends))
            for result in results.values()
            if result.outcome is not Outcome.PASSED
        ]
    name, body = escape(topic), "\n".join(lines)
    return f'<section id="{name}"><h2>{name}</h2><table>{body}</table></section>'


def _cell(result: Result | None) -> str:
    if result is None:
        return "<td>not run</td>"
    return f'<td class="{result.outcome}">{result.outcome.replace("_", " ")}</td>'


def _explanation(result: Result, columns: int) -> str:
    headline = result.reason or result.detail.partition("\n")[0]
    text = escape(f"{result.case.backend}: {headline}")
    if result.detail:
        text = (
            f"<details><summary>{text}</summary>"
            f"<pre>{escape(result.detail)}</pre></details>"
        )
    return f'<tr class="why"><td colspan="{columns}">{text}</td></tr>'
