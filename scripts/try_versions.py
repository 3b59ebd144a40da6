"""Install the wheel into environments with other versions, and run the suites there.

Needs micromamba, for conda-forge's Pythons and CPU builds of torch. It fails if
installing the wheel replaces anything that an environment already had.
"""

import argparse
import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]

# Python and torch. conda-forge builds its newest torch for one Python only.
ENVIRONMENTS = {
    "lowest": ("3.11", "2.7.1"),
    "newest-python": ("3.14", "2.10.0"),
    "newest-torch": ("3.13", "2.14.1"),
}
EXTRAS = "test,plot,prometheus,tensorboard,s3"
FOR_TESTS = ["expecttest", "hypothesis", "pytest-cov", "scikit-learn"]
FOR_TESTS += ["torchdata", "transformers"]
SHOWN = ["torch", "numpy", "protobuf", "grpcio", "safetensors", "fsspec"]


def run(*command: object, **options) -> None:
    subprocess.run([str(part) for part in command], check=True, **options)


def installed(python: Path) -> dict[str, str]:
    listing = subprocess.check_output([python, "-m", "pip", "list", "--format=json"])
    return {entry["name"].lower(): entry["version"] for entry in json.loads(listing)}


def floors() -> list[str]:
    """Pin each dependency to the lowest series that pyproject.toml admits."""
    pairs = [spec.split(">=") for spec in PROJECT["dependencies"]]
    return [f"{name}=={version}.*" for name, version in pairs if name != "torch"]


def build_wheel(scratch: Path) -> Path:
    # From a copy, as setuptools would pack what an earlier build left in build/.
    ignored = shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__")
    source = shutil.copytree(ROOT, scratch / "source", ignore=ignored)
    run(sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", scratch, source)
    return next(scratch.glob("*.whl"))


def prepare(name: str, prefix: Path, wheel: Path, for_tests: bool) -> Path:
    python = prefix / "bin" / "python"
    pip = [python, "-m", "pip", "install", "--quiet"]
    if not python.exists():
        of_python, of_torch = ENVIRONMENTS[name]
        packages = [f"python={of_python}", f"pytorch={of_torch}=cpu*", "pip"]
        run("micromamba", "create", "-qy", "-p", prefix, "-c", "conda-forge", *packages)
    pins = floors() if name == "lowest" else []
    if pins:
        run(*pip, *pins)
    if "rpcbackends" in installed(python):
        run(python, "-m", "pip", "uninstall", "--quiet", "--yes", "rpcbackends")
    before = installed(python)
    run(*pip, f"{wheel}[test]")
    after = installed(python)
    if replaced := [item for item in before if after.get(item) != before[item]]:
        sys.exit(f"{name}: installing the wheel replaced {replaced}")
    if for_tests:
        run(*pip, f"{wheel}[{EXTRAS}]", *FOR_TESTS, *pins, f"torch=={after['torch']}")
    print(f"== {name}:", ", ".join(f"{n} {after[n]}" for n in SHOWN), flush=True)
    return python


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", action="append", choices=ENVIRONMENTS)
    parser.add_argument("--folder", type=Path, default=ROOT / ".tools" / "versions")
    parser.add_argument("--conformance", default="", help="its arguments, or 'skip'")
    parser.add_argument("--pytest", default="-n 2", help="its arguments, or 'skip'")
    options = parser.parse_args()
    suites = {
        "conformance": (
            ["-P", "-m", "rpcbackends", "conformance"],
            options.conformance,
        ),
        "tests": (["-m", "pytest"], options.pytest),
    }
    statuses = {}
    with tempfile.TemporaryDirectory() as scratch:
        wheel = build_wheel(Path(scratch))
        for name in options.only or ENVIRONMENTS:
            prefix = options.folder.absolute() / name
            python = prepare(name, prefix, wheel, options.pytest != "skip")
            path = f"{python.parent}{os.pathsep}{os.environ['PATH']}"
            for suite, (command, arguments) in suites.items():
                if arguments != "skip":
                    statuses[f"{name}, {suite}"] = subprocess.call(
                        [python, *command, *shlex.split(arguments)],
                        cwd=ROOT if suite == "tests" else scratch,
                        env={**os.environ, "PATH": path},
                    )
    for what, status in statuses.items():
        print(f"{what}: {'FAILED' if status else 'passed'}")
    sys.exit(any(statuses.values()))


if __name__ == "__main__":
    main()
