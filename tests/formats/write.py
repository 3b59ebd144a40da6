"""Wrote the stored files, on the release that it is told. See README.md."""

import functools
import sys
import tempfile
from pathlib import Path

import contents
import torch

from rpcbackends import rpc, service, training


def write_checkpoint(trial, values, folder):
    make_trial = functools.partial(trial, values)
    workloads = training.schedule(1, 2, trial_id="trial", experiment_id="experiment")
    with tempfile.TemporaryDirectory() as scratch:
        options = rpc.RpcBackendOptions(init_method=f"file://{scratch}/rendezvous")
        with rpc.session("worker0", None, 0, 1, options):
            contents.seed_global_generators()
            training.Runner(
                make_trial,
                checkpoints=folder,
                objective="loss",
                default_callbacks=False,
            ).run(workloads)


def write_7c07df6(folder):
    values = contents.checkpoint_values() | {"dtypes": contents.one_tensor_per_dtype()}
    write_checkpoint(contents.FirstTrial, values, folder / "checkpoints")
    payload = service.serialize(
        contents.payload_value(), modality=service.Modality.IMAGE
    )
    (folder / "payload.bin").write_bytes(payload)
    for name in "float16", "bfloat16":
        payload = service.serialize(torch.tensor([0.1, 3.0]), compression=name)
        (folder / f"payload_{name}.bin").write_bytes(payload)


def write_65990be(folder):
    values = contents.later_checkpoint_values()
    values["dtypes"] = contents.one_tensor_per_dtype()
    write_checkpoint(contents.LaterTrial, values, folder / "checkpoints")
    (folder / "payload.bin").write_bytes(
        service.serialize(contents.later_payload_value())
    )
    handlers = contents.served_handlers()
    with (
        service.StateFile(folder / "service_state.pt", handlers),
        service.TensorServer(handlers) as server,
        service.TensorClient(server.endpoint) as client,
    ):
        for name in handlers:
            client.module(name)(torch.tensor([[1.0, 2.0], [3.0, 6.0]])).sum().backward()
    (folder / "service_state.pt.lock").unlink()


if __name__ == "__main__":
    release = sys.argv[1]
    write = {"7c07df6": write_7c07df6, "65990be": write_65990be}[release]
    write(Path(__file__).with_name(release))
