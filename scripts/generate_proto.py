"""Generate Python code from proto/, or check that the committed code is current."""

import argparse
import sys
import tempfile
from pathlib import Path

from grpc_tools import protoc

ROOT = Path(__file__).resolve().parent.parent
SOURCES = ROOT / "proto"
PACKAGE = "rpcbackends/wire/generated"


def generate() -> dict[str, str]:
    """Return the text of each generated file, by name."""
    with tempfile.TemporaryDirectory() as folder:
        # Mapping proto/ onto the package gives the files unique descriptor names.
        options = [f"-I{PACKAGE}={SOURCES}", f"--python_out={folder}"]
        options.append(f"--pyi_out={folder}")
        for source in sorted(SOURCES.glob("*.proto")):
            if protoc.main(["protoc", *options, str(source)]):
                sys.exit(f"protoc rejected {source}")
        return read_generated(Path(folder, PACKAGE))


def read_generated(folder: Path) -> dict[str, str]:
    return {path.name: path.read_text() for path in folder.glob("*_pb2.py*")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="change nothing")
    check = parser.parse_args().check
    fresh, committed = generate(), read_generated(ROOT / PACKAGE)
    if check:
        if fresh != committed:
            sys.exit(f"{PACKAGE} does not match proto/: run `make proto`")
        return
    for name in committed.keys() - fresh.keys():
        (ROOT / PACKAGE / name).unlink()
    for name, text in fresh.items():
        (ROOT / PACKAGE / name).write_text(text)


if __name__ == "__main__":
    main()
