"""A SeaweedFS server on loopback, and a client's settings that reach nothing else."""

import contextlib
import json
import shutil
import socket
import subprocess
import time

import fsspec
import pytest

needs_s3 = pytest.mark.skipif(not shutil.which("weed"), reason="needs SeaweedFS")

BUCKET = "jobs"
KEY, SECRET = "dummy-key", "dummy-secret"
ENVIRONMENT = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": "/dev/null",
    "AWS_SHARED_CREDENTIALS_FILE": "/dev/null",
    "AWS_DEFAULT_REGION": "us-east-1",
    "NO_PROXY": "127.0.0.1",
}
_PORTS = [
    f"{part}.port{kind}"
    for part in ("master", "volume", "filer", "s3")
    for kind in ("", ".grpc")
]


@contextlib.contextmanager
def server(folder):
    """Give the storage options of a server that has an empty `BUCKET`."""
    identity = {
        "name": "test",
        "credentials": [{"accessKey": KEY, "secretKey": SECRET}],
        "actions": ["Admin", "Read", "Write", "List"],
    }
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    with contextlib.ExitStack() as stack:
        probes = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in _PORTS
        ]
        ports = {n: p.getsockname()[1] for n, p in zip(_PORTS, probes, strict=True)}
    command = [
        *("weed", "server", "-s3", "-dir=.", "-s3.config=s3.json"),
        *("-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"),
        *("-s3.port.iceberg=0", "-master.volumeSizeLimitMB=16", "-volume.max=32"),
        *("-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock"),
        *("-volume.minFreeSpace=0", *(f"-{n}={port}" for n, port in ports.items())),
    ]
    endpoint = f"http://127.0.0.1:{ports['s3.port']}"
    options = {"key": KEY, "secret": SECRET, "endpoint_url": endpoint}
    with (
        open(folder / "log", "w") as log,
        subprocess.Popen(command, cwd=folder, stdout=log, stderr=log) as process,
    ):
        try:
            _wait_for(ports["s3.port"], process, folder / "log")
            fsspec.filesystem("s3", **options).mkdir(BUCKET)
            yield options
        finally:
            process.kill()


def _wait_for(port, process, log):
    deadline = time.monotonic() + 120
    while process.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(ConnectionRefusedError):
            return socket.create_connection(("127.0.0.1", port)).close()
        time.sleep(0.1)
    raise AssertionError(f"SeaweedFS did not start:\n{log.read_text()[-2000:]}")
