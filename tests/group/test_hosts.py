"""Groups that span several hosts, on a sound network."""

import contextlib
import itertools
import os
import socket

import pytest
import torch

from rpcbackends import rpc
from rpcbackends.errors import AuthenticationError, RpcError, WorkerLostError
from tests.group.network import INTERFACE, network
from tests.group.support import (
    BACKENDS,
    SECRET,
    join,
    join_from,
    leave,
    listening,
    starts_itself,
)


def call_everyone():
    large = torch.arange(300_000.0)
    for worker in rpc.get_worker_infos():
        assert torch.equal(rpc.rpc_sync(worker, torch.neg, (large,)), -large)


@pytest.mark.parametrize("far", ["tcp", "grpc"])
@starts_itself(world_size=4)
def test_hybrid_picks_the_path_for_each_peer(cluster, hosts, far):
    options = {} if far == "tcp" else {"between_hosts": far}
    join_from(hosts[cluster.rank // 2], hosts[0], "hybrid", **options)
    call_everyone()
    assert {peer.peer: peer.connection for peer in rpc.metrics().peers} == {
        cluster.name(rank): "unix" if rank // 2 == cluster.rank // 2 else far
        for rank in range(4)
        if rank != cluster.rank
    }
    leave()


@starts_itself()
def test_hybrid_workers_must_agree_on_the_path_between_hosts(cluster):
    with pytest.raises(RpcError, match="differ in backend.*between_hosts=grpc"):
        join("hybrid", between_hosts=("tcp", "grpc")[cluster.rank])


@pytest.mark.parametrize("backend", BACKENDS)
@starts_itself()
def test_ipv6_and_a_port_range(cluster, hosts, backend):
    host, ports = hosts[cluster.rank], range(7000, 7003)
    host.enter()
    with socket.create_server((host.address6, 7000), family=socket.AF_INET6):
        url = f"tcp://[{hosts[0].address6}]:29500"
        join(backend, init_method=url, secret=SECRET, ports=ports)
    assert rpc.get_address().endswith(f"[{host.address6}]:7001")
    call_everyone()
    leave()


@pytest.mark.parametrize("backend", BACKENDS)
@starts_itself()
def test_an_interface_from_the_environment(cluster, hosts, backend, monkeypatch):
    hosts[cluster.rank].enter()
    monkeypatch.setenv("RPCBACKENDS_INTERFACE", INTERFACE)
    monkeypatch.setenv("RPCBACKENDS_SECRET", SECRET)
    options = rpc.RpcBackendOptions(init_method=cluster.init_method)
    with rpc.session(cluster.name(cluster.rank), backend, cluster.rank, 2, options):
        assert {host for host, _ in listening()} == {hosts[cluster.rank].address}
        call_everyone()


@starts_itself()
def test_binding_everywhere_and_advertising_one_address(cluster, hosts):
    host = hosts[cluster.rank]
    options = {"bind_host": "::", "advertised_host": host.address6}
    join_from(host, hosts[0], "grpc", **options)
    assert f"[{host.address6}]:" in rpc.get_address()
    assert "::" in dict(listening())
    call_everyone()
    leave()


@pytest.mark.parametrize("backend", ["tcp", "grpc"])
@starts_itself()
def test_the_ipv6_wildcard_takes_ipv4_too(cluster, hosts, backend):
    join_from(hosts[cluster.rank], hosts[0], backend, bind_host="::")
    assert f"{hosts[cluster.rank].address}:" in rpc.get_address()
    call_everyone()
    leave()


def name_head(monkeypatch, *answers):
    """Resolve "head" to each list of addresses in turn, and then to the last."""
    resolve = socket.getaddrinfo
    answers = itertools.chain(answers, itertools.repeat(answers[-1]))

    def look_up(host, *args, **kwargs):
        if not (found := next(answers) if host == "head" else [host]):
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return [entry for it in found for entry in resolve(it, *args, **kwargs)]

    monkeypatch.setattr(socket, "getaddrinfo", look_up)


@pytest.mark.parametrize("own_view", ["0.0.0.0", "localhost", "head"])
@starts_itself()
def test_rank_zero_knows_the_rendezvous_by_another_address(
    cluster, hosts, own_view, monkeypatch
):
    name_head(monkeypatch, ["127.0.1.1"])  # as Debian resolves a host's own name
    name = hosts[0].address if cluster.rank else own_view
    join_from(hosts[cluster.rank], hosts[0], "grpc", init_method=f"tcp://{name}:29500")
    call_everyone()
    leave()


@pytest.mark.parametrize("at_first", ["nothing", "another host"])
@starts_itself()
def test_the_rendezvous_name_may_resolve_late_or_move(
    cluster, hosts, at_first, monkeypatch
):
    stale = [] if at_first == "nothing" else [hosts[2].address]
    name_head(monkeypatch, stale, stale, stale, [hosts[0].address])
    join_from(hosts[cluster.rank], hosts[0], "hybrid", init_method="tcp://head:29500")
    call_everyone()
    leave()


@starts_itself(world_size=1)
def test_a_name_that_never_resolves_is_named_at_the_timeout(monkeypatch):
    name_head(monkeypatch, [])
    with pytest.raises(TimeoutError, match="cannot resolve the host name 'head'"):
        join("hybrid", init_method="tcp://head:29500", init_timeout=0.05)


@pytest.mark.parametrize("ipv6_only", [0, 1])
@starts_itself()
def test_a_host_with_only_ipv6_joins_one_with_both(cluster, ipv6_only, monkeypatch):
    with network(2) if cluster.rank == 0 else contextlib.nullcontext() as hosts:
        if cluster.rank == 0:
            hosts[ipv6_only].ip(f"address flush dev {INTERFACE} to 10.77.0.0/24")
            cluster.post("hosts", hosts)
        hosts = cluster.wait("hosts")
        name_head(monkeypatch, [hosts[0].address, hosts[0].address6])
        join_from(hosts[cluster.rank], hosts[0], "tcp", init_method="tcp://head:29500")
        assert hosts[cluster.rank].address6 in rpc.get_address()
        call_everyone()
        leave()


@starts_itself(world_size=1)
def test_rank_zero_serves_a_rendezvous_whose_address_is_a_front(cluster, hosts):
    """As behind a NAT, the address that the others dial is not one of its own."""
    join_from(hosts[0], hosts[1], "grpc", dynamic=True)
    assert ("::", 29500) in listening()
    rpc.shutdown()


@pytest.mark.parametrize("backend", BACKENDS)
@starts_itself()
def test_host_names(cluster, backend):
    join(backend, bind_host="localhost", advertised_host="localhost")
    assert "localhost:" in rpc.get_address()
    call_everyone()
    leave()


@starts_itself()
def test_proxy_variables_are_ignored(cluster, hosts, monkeypatch):
    hosts[cluster.rank].enter()
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        url = f"http://127.0.0.1:{proxy.getsockname()[1]}"
        for name in "http_proxy", "https_proxy", "grpc_proxy", "all_proxy":
            monkeypatch.setenv(name, url)
            monkeypatch.setenv(name.upper(), url)
        for name in "no_proxy", "NO_PROXY", "no_grpc_proxy":
            monkeypatch.delenv(name, raising=False)
        join_from(hosts[cluster.rank], hosts[0], "grpc", init_timeout=60)
        call_everyone()
        leave()
        proxy.setblocking(False)
        with pytest.raises(BlockingIOError):
            proxy.accept()


@pytest.mark.parametrize("backend", BACKENDS)
@starts_itself()
def test_a_loopback_rendezvous_opens_nothing_beyond(cluster, hosts, backend):
    hosts[0].enter()
    host = {"grpc": "localhost", "tcp": "localhost", "hybrid": "[::1]"}.get(
        backend, "127.0.0.1"
    )
    options = {"init_method": f"tcp://{host}:29500"}
    join(backend, dynamic=True, **options)  # whose store stays open
    cluster.barrier()
    call_everyone()
    rows = hosts[0].run("ss", "-Hltun").splitlines()
    places = [row.split()[4].replace("::ffff:", "").rpartition(":") for row in rows]
    assert {place[0].strip("[]") for place in places} <= {"127.0.0.1", "::1"}
    assert "29500" in [place[2] for place in places]
    leave()


@pytest.mark.parametrize("backend", BACKENDS)
@starts_itself()
def test_hosts_that_share_a_home_need_no_setting(cluster, hosts, backend):
    join_from(hosts[cluster.rank], hosts[0], backend, secret=None)
    call_everyone()
    leave()


@starts_itself()
def test_hosts_with_their_own_homes_are_told_what_to_set(
    cluster, hosts, tmp_path, monkeypatch
):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / f"home{cluster.rank}"))
    with pytest.raises(RpcError, match="Set the same RPCBACKENDS_SECRET"):
        join_from(hosts[cluster.rank], hosts[0], "hybrid", secret=None)


@starts_itself()
def test_only_an_opt_out_runs_without_a_secret(cluster, hosts, tmp_path, monkeypatch):
    def start(**options):
        join_from(hosts[cluster.rank], hosts[0], "hybrid", secret=None, **options)
        call_everyone()
        leave()

    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    with pytest.raises(AuthenticationError, match="RPCBACKENDS_IF_UNPROTECTED=allow"):
        start(use_local_secret=False)
    assert not listening()
    with pytest.warns(UserWarning, match="no secret and no TLS") as warnings:
        for policy in "warn", "warn", "allow":
            start(if_unprotected=policy)
    assert len(warnings) == 1 and not os.listdir(tmp_path)


@starts_itself()
def test_a_joiner_that_reaches_nobody_forms_no_second_group(cluster, hosts):
    hosts[cluster.rank].enter()
    if cluster.rank == 0:
        join("hybrid", dynamic=True)
        cluster.barrier()
        leave()
    else:
        cluster.barrier()
        with pytest.raises(WorkerLostError, match="listens only on loopback"):
            join("hybrid", dynamic=True)
