"""`rpc.connect`, with this test as the launcher."""

import contextlib
import os
import subprocess
import sys

from tests.pools.support import is_running, wait_until

DRIVER = """
import os, subprocess, sys, pytest
from rpcbackends import errors, rpc

STEP = 10

class Total(int):
    pass

class Counter:
    count = 0
    def add(self):
        self.count += STEP
        print("counted", self.count)
        return Total(self.count)

options = rpc.RpcBackendOptions(init_method=sys.argv[1])
pool = rpc.connect(2, options=options)
assert pool.workers == ["worker0", "worker1"]
counters = pool.actors(Counter, on_restart=lambda counter: counter.add())
assert [type(future.wait()) for future in counters.all.add()] == [Total] * 2
assert list(pool.map(lambda n: n * STEP, range(3))) == [0, 10, 20]
pool.kill("worker0")
assert counters[0].add().wait() == 20
pool.shrink(["worker1"])
print(rpc.rpc_sync("worker0", lambda: subprocess.Popen(["sleep", "600"]).pid))
sys.stdout.flush()
os._exit(0)
"""


def test_the_life_of_a_connected_pool(tmp_path):
    (tmp_path / "driver.py").write_text(DRIVER)
    place = f"file://{tmp_path}/rendezvous"
    with contextlib.ExitStack() as stack:

        def start(*arguments, **variables):
            process = subprocess.Popen(
                [sys.executable, *map(str, arguments)],
                env={**os.environ, "WORLD_SIZE": "2", **variables},
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
            )
            stack.callback(stack.enter_context(process).kill)
            return process

        def ending(process):
            return process.communicate(timeout=240)[0], process.returncode

        command = "-m", "rpcbackends", "worker", "--pool", f"--init-method={place}"
        first, second = (start(*command, RANK=rank) for rank in "01")
        driver = start(tmp_path / "driver.py", place)
        wait_until(lambda: first.poll() is not None or driver.poll(), 240)
        assert not driver.poll(), ending(driver)[0]
        output, status = ending(first)
        assert status == 1 and "pool.kill" in output and "counted 10" in output
        replacement = start(*command, RANK="0")
        output, status = ending(driver)
        assert status == 0 and "[worker1] counted 10" in output, output
        [sleeper] = filter(str.isdecimal, output.splitlines())
        assert ending(second)[1] == 0
        output, status = ending(replacement)
        assert status == 1 and "its driver is gone" in output
        assert not is_running(int(sleeper))
