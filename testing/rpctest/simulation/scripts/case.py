"""The test that `rpcbackends simulate` runs, with what it passes in a variable."""

import json
import os
import shlex
from pathlib import Path

from rpctest import Cluster, dist_init
from rpctest.simulation.scripts.running import import_libraries, run_rank

REQUEST = json.loads(os.environ["RPCTEST_SCRIPT"])
SCRIPT = Path(REQUEST["script"]).absolute()
import_libraries(SCRIPT)


def replay_command(options: list[str]) -> str:
    own = [option.replace("--rpc-", "--", 1) for option in options]
    script = shlex.join([REQUEST["script"], *REQUEST["arguments"]])
    return " ".join([f"rpcbackends simulate --nproc {REQUEST['nproc']}", *own, script])


@dist_init(
    world_size=REQUEST["nproc"],
    setup_rpc=False,
    check_leaks=False,
    timeout=REQUEST["timeout"],
)
def test_script(cluster: Cluster, tmp_path: Path) -> None:
    __tracebackhide__ = True
    arguments = [each.replace("{tmp}", str(tmp_path)) for each in REQUEST["arguments"]]
    run_rank(cluster, SCRIPT, arguments)
