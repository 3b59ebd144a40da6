"""Redraw the manual's pictures, or those that are named, in docs/images.

The diagrams come from Graphviz sources, the simulation and the trace from real runs,
and the speed from benchmarks/calls.json.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from PIL import Image, ImageChops, ImageOps

from scripts import speed_tables
from tests.docs.pages import blocks_of
from tests.docs.runner import run_blocks

ROOT = Path(__file__).resolve().parents[1]
IMAGES = ROOT / "docs/images"
BLUE, ORANGE, GREY = "#3b6ea8", "#d9892b", "#6a737d"


def run(*command: object, cwd: Path) -> None:
    done = subprocess.run(
        list(map(str, command)), cwd=cwd, capture_output=True, text=True
    )
    if done.returncode:
        sys.exit(f"{command} exited with {done.returncode}\n{done.stdout}{done.stderr}")


def save_small(source: Path, name: str) -> None:
    """Crop the white border, and keep few colours."""
    image = Image.open(source).convert("RGB")
    image = image.crop(ImageChops.invert(image).getbbox())
    image = ImageOps.expand(image, 16, "white")
    image.quantize(64, Image.Quantize.MAXCOVERAGE).save(IMAGES / name, optimize=True)


def architecture(scratch: Path) -> None:
    run("dot", "-Tsvg", "-oarchitecture.svg", "architecture.dot", cwd=IMAGES)


def backward(scratch: Path) -> None:
    run("dot", "-Tsvg", "-obackward.svg", "backward.dot", cwd=IMAGES)


def simulation(scratch: Path) -> None:
    """Draw the failure that the testing tutorial finds."""
    blocks = blocks_of(ROOT / "docs/tutorial-testing.md")
    last = next(n for n, block in enumerate(blocks) if "--rpc-diagram" in block.text)
    run_blocks([*(b for b in blocks[:last] if b.file_name), blocks[last]], scratch)
    (page,) = scratch.glob("work/*/*.html")
    run(
        *("chromium", "--headless", "--no-sandbox", f"--user-data-dir={scratch}"),
        *("--disable-background-networking", "--hide-scrollbars"),
        *("--window-size=1250,2000", "--screenshot=page.png", page.as_uri()),
        cwd=scratch,
    )
    save_small(scratch / "page.png", "simulation.png")


def trace(scratch: Path) -> None:
    run(sys.executable, IMAGES / "traced_step.py", "trace.json", cwd=scratch)
    events = json.loads((scratch / "trace.json").read_text())["traceEvents"]
    workers = {
        e["pid"]: e["args"]["name"] for e in events if e["name"] == "process_name"
    }
    spans = [event for event in events if event["ph"] == "X"]
    tracks = {(s["pid"], s["tid"]): f"{workers[s['pid']]}: {s['cat']}" for s in spans}
    rows = {track: row for row, track in enumerate(sorted(tracks))}
    start = min(span["ts"] for span in spans)
    end = max(span["ts"] + span["dur"] for span in spans)

    def place(event: dict) -> tuple[float, int]:
        return (event["ts"] - start) / 1000, rows[event["pid"], event["tid"]]

    figure = Figure((9, 0.8 + 0.32 * len(rows)), layout="constrained")
    axes = figure.add_subplot(xlabel="milliseconds")
    for span in spans:
        x, y = place(span)
        colour = BLUE if span["cat"] in ("outgoing", "incoming") else ORANGE
        axes.barh(y, span["dur"] / 1000, left=x, color=colour)
        axes.vlines(x, y - 0.4, y + 0.4, color="black", linewidth=0.6)
        name = span["name"].replace(":", ".").rpartition(".")[2]
        if span["dur"] / (end - start) > 0.009 * len(name):  # It fits.
            axes.text(x, y, f" {name}", color="white", va="center", size=8)
    sources = {event["id"]: event for event in events if event["ph"] == "s"}
    for event in events:
        if event["ph"] == "f":
            arrow = {"arrowstyle": "->", "color": GREY, "shrinkA": 0, "shrinkB": 0}
            axes.annotate(
                "", place(event), place(sources[event["id"]]), arrowprops=arrow
            )
    axes.set_yticks(list(rows.values()), [tracks[track] for track in rows])
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(scratch / "trace.png", dpi=130)
    save_small(scratch / "trace.png", "trace.png")


def speed(scratch: Path) -> None:
    results, steps = speed_tables.load(), speed_tables.STEPS
    figure = Figure((8, 3.4), layout="constrained")
    axes = figure.add_subplot(xlabel="Time over TensorPipe's; shorter is faster")
    for offset, backend, colour in (-0.2, "hybrid", BLUE), (0.2, "tcp", ORANGE):
        ratios = [results[step, f"{backend}-compat"]["ratio"] for step in steps]
        places = [row + offset for row in range(len(steps))]
        bars = axes.barh(places, ratios, 0.38, color=colour, label=backend)
        ground = {"color": "white", "pad": 0}  # hides the line, but no other bar
        axes.bar_label(bars, fmt="{:.2f}", padding=3, bbox=ground, size=8)
    axes.axvline(1, color=GREY, linestyle="--", linewidth=1, label="TensorPipe")
    axes.set_yticks(range(len(steps)), list(steps.values()))
    axes.invert_yaxis()
    axes.margins(x=0.1)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper right", ncols=3, frameon=False)
    # The same figures give the same file.
    with matplotlib.rc_context({"svg.hashsalt": "speed"}):
        figure.savefig(IMAGES / "speed.svg", metadata={"Date": None})


def main() -> None:
    pictures = {
        f.__name__: f for f in (architecture, backward, simulation, trace, speed)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(pictures))
    names = parser.parse_args().names or list(pictures)
    if unknown := set(names) - pictures.keys():
        parser.error(f"there is no picture called {min(unknown)}")
    for name in names:
        with tempfile.TemporaryDirectory() as scratch:
            pictures[name](Path(scratch))


if __name__ == "__main__":
    main()
