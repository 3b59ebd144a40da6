import signal
import subprocess
import sys

import pytest

from tests.compat.conftest import RUN, SECONDS, execute


def test_arguments_status_and_the_hidden_sitecustomize(script, monkeypatch, tmp_path):
    script("import sys; sys.customized = True", "sitecustomize.py")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    path = script("""
        import sys
        print(__name__, sys.argv[1:], sys.customized, "torch" in sys.modules)
        sys.exit(7)
    """)
    done = execute(*RUN, path, "--backend", "x", "--", "-h", status=7)
    assert done.stdout == "__main__ ['--backend', 'x', '--', '-h'] True False\n"


def test_children_by_fork_and_spawn_use_the_backend(script, tmp_path):
    path = script("""
        from rpcbackends._runtime.current import current_agent  # before torch
        import multiprocessing, pathlib
        from torch.distributed import rpc

        def backend():
            return current_agent().backend

        def work(rank):
            store = pathlib.Path("store").absolute().as_uri()
            options = rpc.TensorPipeRpcBackendOptions(init_method=store)
            rpc.init_rpc(f"w{rank}", None, rank, 3, options)
            if rank == 0:
                print([rpc.rpc_sync(other, backend) for other in range(3)])
            rpc.shutdown()

        if __name__ == "__main__":
            children = [
                multiprocessing.get_context(how).Process(target=work, args=(rank,))
                for rank, how in enumerate(["fork", "spawn"], 1)
            ]
            for child in children:
                child.start()
            work(0)
    """)
    done = execute(*RUN, "--backend", "process_group", path)
    assert done.stdout == f"{['process_group'] * 3}\n"
    assert any(path.is_file() for path in (tmp_path / "config").rglob("*")), "a secret"


def test_ranks_meet_on_loopback_and_a_failure_sets_the_status(script):
    path = script("""
        import os, pathlib, sys, time
        if os.environ["RANK"] == "0":
            time.sleep(600)
        port = f":{int(os.environ['MASTER_PORT']):04X}"
        for table in pathlib.Path("/proc/net").glob("tcp*"):
            for row in map(str.split, table.read_text().splitlines()):
                if row[1].endswith(port) and row[3] == "0A":  # listening
                    print(row[1].removesuffix(port), sys.argv[1:])
        sys.exit(5)
    """)
    done = execute(*RUN, "--nproc", "2", path, "--nnodes", "3", status=5)
    assert done.stdout == "0100007F ['--nnodes', '3']\n"


@pytest.mark.parametrize(
    ("options", "status"), [([], -signal.SIGINT), (["--nproc", "1"], 130)]
)
def test_ctrl_c_reaches_the_script(script, options, status):
    path = script("""
        import time
        try:
            print("ready", flush=True)
            time.sleep(600)
        finally:
            print("interrupted")
    """)
    with subprocess.Popen(
        [*RUN, *options, path],
        stdout=subprocess.PIPE,
        text=True,
        # A background job inherits an ignored SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        assert process.stdout.readline() == "ready\n"
        process.send_signal(signal.SIGINT)
        assert process.wait(SECONDS) == status
        assert process.stdout.read() == "interrupted\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "name the script"),
        (["absent.py"], "no such script: absent.py"),
        (["--nproc", "0", "script.py"], "at least 1"),
        (["--backend", "pigeon", "script.py"], "unknown backend 'pigeon'"),
    ],
)
def test_bad_usage(script, arguments, message):
    script("print('ran')")
    done = execute(*RUN, *arguments, status=2)
    assert message in done.stderr and not done.stdout


def test_ranks_start_on_a_torch_without_libuv(script):
    ranks = script("import os; print('rank', os.environ['RANK'])")
    launcher = """
        import sys, torch.distributed as dist

        class TCPStore(dist.TCPStore):
            def __init__(self, *args, use_libuv=True, **kwargs):
                assert not use_libuv
                super().__init__(*args, use_libuv=False, **kwargs)

        from torch.distributed.elastic.rendezvous import static_tcp_rendezvous
        dist.TCPStore = static_tcp_rendezvous.TCPStore = TCPStore
        from rpcbackends.cli import main
        sys.exit(main(["run", "--nproc=1", sys.argv[1]]))
    """
    done = execute(sys.executable, script(launcher, "launcher.py"), ranks)
    assert "rank 0" in done.stdout
