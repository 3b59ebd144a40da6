"""Generate Python code from proto/, or check that the committed code is current.

Generated code runs only on a protobuf at least as new as its generator, so the oldest
supported one generates it. Any generator can check it, by comparing descriptors.
"""

import argparse
import ast
import importlib.metadata
import os
import sys
import tempfile
from pathlib import Path

from grpc_tools import protoc

ROOT = Path(__file__).resolve().parent.parent
SOURCES = ROOT / "proto"
PACKAGE = "rpcbackends/_wire/generated"
# The release of grpcio-tools that goes with protobuf 4.25.
GENERATOR = "1.62"


def run_protoc(*options: str) -> None:
    # Mapping proto/ onto the package gives the files unique descriptor names.
    sources = map(str, sorted(SOURCES.glob("*.proto")))
    if protoc.main(["protoc", f"-I{PACKAGE}={SOURCES}", *options, *sources]):
        sys.exit(f"protoc rejected {SOURCES}")


def generate() -> None:
    found = importlib.metadata.version("grpcio-tools")
    if not found.startswith(f"{GENERATOR}."):
        sys.exit(f"grpcio-tools is {found}, not {GENERATOR}: run `make proto`")
    run_protoc(f"--descriptor_set_out={os.devnull}")  # A typo must delete nothing.
    for stale in (ROOT / PACKAGE).glob("*_pb2.py*"):
        stale.unlink()
    run_protoc(f"--python_out={ROOT}", f"--pyi_out={ROOT}")


def is_current() -> bool:
    with tempfile.TemporaryDirectory() as folder:
        run_protoc(f"--python_out={folder}")
        return descriptors(Path(folder)) == descriptors(ROOT)


def descriptors(root: Path) -> dict[str, bytes]:
    """Return the serialized descriptor in each generated module under `root`."""
    return {
        path.name: ast.literal_eval(node.args[0])
        for path in (root / PACKAGE).glob("*_pb2.py")
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.Call)
        and ast.unparse(node.func).endswith(".AddSerializedFile")
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="change nothing")
    if not parser.parse_args().check:
        generate()
    elif not is_current():
        sys.exit(f"{PACKAGE} does not match proto/: run `make proto`")


if __name__ == "__main__":
    main()
