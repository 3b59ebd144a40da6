"""Rewrite the tables of docs/performance.md, and their spread, from saved results.

That page gives the commands which save them in benchmarks/.
"""

import json
import re
import statistics
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
PAGE = ROOT / "docs/performance.md"

STEPS = {
    "embedding": "Embeddings on three servers",
    "three-stages": "Three-stage pipeline",
    "pipeline": "Two-stage pipeline",
    "parameter-server": "Parameter server",
    "broadcast": "128 MiB to three workers",
    "rollouts": "Gathering rollouts",
}
CALLS = {
    "empty": "Empty",
    "1MiB": "1 MiB",
    "64MiB": "64 MiB",
    "200-tensors": "200 small tensors",
    "2000-async": "2,000 at once",
    "backward": "Forward and backward",
    "1KiB-beside-python": "p99, callee busy",
}
USES = {
    "backward-chain": "Backward through 30 calls",
    "error": "A call that raises",
    "unlike-small-tensors": "300 tensors of unlike shapes",
    "dataclasses": "3,000 small dataclasses",
    "module": "A whole module",
    "rref-method": "A method through an RRef",
    "sparse": "A sparse tensor",
    "then": "200 futures with `then`",
    "many-parameters": "AdamW on a deep, narrow model",
}
COLUMNS = {
    "tensorpipe": "TensorPipe",
    "hybrid-compat": "`hybrid`",
    "tensorpipe-tcp": "TensorPipe, TCP",
    "tcp-compat": "`tcp`",
    "grpc-compat": "`grpc`",
    "process_group-compat": "`process_group`",
}
PARTS = "actors", "pools", "models", "language_model", "training", "kit"

Results = dict[tuple[str, str], dict[str, Any]]


def saved(name: str) -> list[dict[str, Any]]:
    return json.loads((ROOT / f"benchmarks/{name}.json").read_text())["results"]


def load() -> Results:
    return {(row["workload"], row["backend"]): row for row in saved("calls")}


def cell(row: dict[str, Any], is_p99: bool) -> str:
    if not row["backend"].startswith("tensorpipe"):
        return f"{row['p99_ratio' if is_p99 else 'ratio']:.2f}"
    return duration(row["p99_us" if is_p99 else "median_us"])


def duration(microseconds: float) -> str:
    if microseconds < 1000:
        return f"{microseconds:.0f} µs"
    return f"{microseconds / 1000:,.{2 if microseconds < 10_000 else 0}f} ms"


def table(title: str, workloads: dict[str, str], results: Results) -> str:
    rows = [
        [label, *(cell(results[name, b], label.startswith("p99")) for b in COLUMNS)]
        for name, label in workloads.items()
    ]
    return markdown([title, *COLUMNS.values()], rows)


def table_of_features() -> str:
    rows = [
        [
            row["workload"],
            row["beside"],
            duration(row["its_median_ms"] * 1000),
            f"{row['ratio']:.2f}",
            f"{row['lowest']:.2f} to {row['highest']:.2f}",
        ]
        for part in PARTS
        for row in saved(part)
    ]
    return markdown(["Feature", "Peer", "Peer's time", "Ratio", "Range"], rows)


def markdown(titles: list[str], rows: list[list[str]]) -> str:
    lines = [f"| {' | '.join(row)} |\n" for row in [titles, *rows]]
    lines.insert(1, "|---" * len(titles) + "|\n")
    return "".join(lines)


def rewrite(text: str, results: Results) -> str:
    spreads = [results[n, b]["spread"] for n in STEPS | CALLS | USES for b in COLUMNS]
    replacements = {
        r"^\| Step \|.*\n(\|.*\n)*": table("Step", STEPS, results),
        r"^\| Call \|.*\n(\|.*\n)*": table("Call", CALLS, results),
        r"^\| Other use \|.*\n(\|.*\n)*": table("Other use", USES, results),
        r"^\| Feature \|.*\n(\|.*\n)*": table_of_features(),
        r"^A time's rounds .*": (
            f"A time's rounds typically differ by {statistics.median(spreads):.0%} of "
            f"it, and by {max(spreads):.0%} at worst."
        ),
    }
    for pattern, new in replacements.items():
        text, count = re.subn(pattern, new, text, flags=re.M)
        if count != 1:
            raise ValueError(f"{PAGE} has {count} matches of {pattern}")
    return text


if __name__ == "__main__":
    PAGE.write_text(rewrite(PAGE.read_text(), load()))
