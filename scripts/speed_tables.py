"""Rewrite the tables of docs/performance.md, and their spread, from a saved result.

That page gives the command which saves benchmarks/calls.json.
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

Results = dict[tuple[str, str], dict[str, Any]]


def load() -> Results:
    rows = json.loads((ROOT / "benchmarks/calls.json").read_text())["results"]
    return {(row["workload"], row["backend"]): row for row in rows}


def cell(row: dict[str, Any], is_p99: bool) -> str:
    if not row["backend"].startswith("tensorpipe"):
        return f"{row['p99_ratio' if is_p99 else 'ratio']:.2f}"
    time = row["p99_us" if is_p99 else "median_us"]
    if time < 1000:
        return f"{time:.0f} µs"
    return f"{time / 1000:.{2 if time < 10_000 else 0}f} ms"


def table(title: str, workloads: dict[str, str], results: Results) -> str:
    rows = [
        [label, *(cell(results[name, b], label.startswith("p99")) for b in COLUMNS)]
        for name, label in workloads.items()
    ]
    lines = [f"| {' | '.join(row)} |\n" for row in [[title, *COLUMNS.values()], *rows]]
    lines.insert(1, "|---" * (len(COLUMNS) + 1) + "|\n")
    return "".join(lines)


def rewrite(text: str, results: Results) -> str:
    spreads = [results[n, b]["spread"] for n in STEPS | CALLS | USES for b in COLUMNS]
    replacements = {
        r"^\| Step \|.*\n(\|.*\n)*": table("Step", STEPS, results),
        r"^\| Call \|.*\n(\|.*\n)*": table("Call", CALLS, results),
        r"^\| Use \|.*\n(\|.*\n)*": table("Use", USES, results),
        r"^The rounds' medians .*": (
            f"The rounds' medians span {statistics.median(spreads):.0%} of a typical "
            f"figure, and {max(spreads):.0%} at worst."
        ),
    }
    for pattern, new in replacements.items():
        text, count = re.subn(pattern, new, text, flags=re.M)
        if count != 1:
            raise ValueError(f"{PAGE} has {count} matches of {pattern}")
    return text


if __name__ == "__main__":
    PAGE.write_text(rewrite(PAGE.read_text(), load()))
