"""Starts and ends what `dist_init` asks for."""

import threading
from collections.abc import Callable

import pytest

from rpctest.class_style import RpcAgentTestFixture
from rpctest.cluster import Cluster
from rpctest.control import Control
from rpctest.messages import Gather, Problem, RunFiles, Stage
from rpctest.rank import leaks
from rpctest.rank.problems import leak_problem
from rpctest.runtimes import SIMULATED, Feature, runtime_for
from rpctest.spec import Spec


def start(cluster: Cluster, spec: Spec, files: RunFiles, instance: object) -> None:
    needs_backend = spec.setup_process_group or spec.process_group_backend != "gloo"
    if needs_backend and cluster.backend != SIMULATED:
        _claim_device(cluster, spec.process_group_backend)
    if cluster.restarts:
        return
    if spec.setup_process_group:
        import torch.distributed

        device = cluster.device
        torch.distributed.init_process_group(
            spec.process_group_backend,
            init_method=files.rendezvous("process-group"),
            rank=cluster.rank,
            world_size=cluster.world_size,
            device_id=None if device.type == "cpu" else device,
        )
    if spec.setup_rpc:
        options = (
            instance.rpc_backend_options
            if isinstance(instance, RpcAgentTestFixture)
            else cluster.rpc_backend_options()
        )
        cluster._start_rpc(
            cluster.name(cluster.rank), cluster.rank, cluster.world_size, options
        )


def _claim_device(cluster: Cluster, backend: str) -> None:
    import torch

    device = cluster.device
    if device.type != "cpu":
        devices = torch.get_device_module(device.type)
        if (count := devices.device_count()) < cluster.world_size:
            pytest.skip(
                f"{backend} needs a GPU for each rank: the test has "
                f"{cluster.world_size} and this machine has {count}"
            )
        devices.set_device(device)
    for part in backend.split(","):
        name = part.rpartition(":")[2].strip()
        if not torch.distributed.is_backend_available(name):
            pytest.skip(f"this torch was built without {name}")


def shut_down(
    cluster: Cluster,
    spec: Spec,
    control: Control,
    report: Callable[[Problem], None],
    threads_before: set[threading.Thread],
    patience: float,
) -> None:
    runtime = runtime_for(cluster.backend)
    if Feature.FAULTS in runtime.features:
        cluster.faults.heal()
    restarts = control.ask(Gather(Stage.TEARDOWN, cluster.restarts))
    is_whole = list(restarts.values()).count(0) == cluster.world_size
    graceful = spec.clean_shutdown and (
        is_whole or Feature.SHUTDOWN_AFTER_FAILURE in runtime.features
    )
    if graceful and spec.check_leaks:
        if found := leaks.leaked_references(runtime, control, patience):
            report(leak_problem(found))
        # Every rank reports its leaks before any ends, and causes errors.
        control.ask(Gather(Stage.TEARDOWN))
    if runtime.is_initialized():
        cluster.rpc.shutdown(graceful=graceful)
    if spec.check_leaks:
        ignored = () if graceful else runtime.thread_prefixes
        found = leaks.leaked_threads(threads_before, ignored, patience)
        if found := found + leaks.leaked_processes(patience):
            report(leak_problem(found))


def end_process_group(spec: Spec, control: Control) -> None:
    # Before the group goes, as that waits for a collective that nobody will match.
    control.ask(Gather(Stage.ALL_ENDED))
    if spec.setup_process_group:
        import torch.distributed

        if torch.distributed.is_initialized():
            torch.distributed.destroy_process_group()
