"""Functions and classes of notebooks, and others that cannot be imported."""

import linecache
import sys
import types
import uuid

import pytest
import torch

from rpcbackends import autograd, rpc
from rpcbackends._wire import code, pickling
from rpcbackends.errors import SerializationError
from tests.autograd.support import call
from tests.launching import run_python
from tests.ranks import on_rank_zero


def run_cell(source):
    """Run source as a notebook does, and return its `__main__`."""
    if hasattr(sys.modules["__main__"], "__file__"):
        sys.modules["__main__"] = types.ModuleType("__main__")
    name = f"<cell {uuid.uuid4()}>"
    linecache.cache[name] = len(source), None, source.splitlines(True), name
    exec(compile(source, name, "exec"), vars(sys.modules["__main__"]))
    return sys.modules["__main__"]


def run_on_both(source):
    call(1, exec, f"from {__name__} import run_cell; run_cell({source!r})", {})
    return run_cell(source)


def read_global(name):
    return getattr(sys.modules["__main__"], name)


COUNTER = """
total, step, log = 0, 1, []
def size():
    return step
def add():
    global total
    total += size()
    return total
def read():
    return total
def note(item):
    log.append(item)
    return list(log)
"""

ACCOUNT = """
import dataclasses, enum, threading
lock = threading.Lock()
class Kind(enum.Enum):
    PLAIN = 1
@dataclasses.dataclass
class Account:
    balance: int = 0
    kind: Kind = Kind.PLAIN
    @property
    def safe_balance(self):
        with lock:
            return self.balance
def is_account(value):
    with lock:
        return type(value) is Account and value.kind is Kind.PLAIN
"""


@on_rank_zero()
def test_a_callee_with_the_same_definition_uses_its_own_globals():
    notebook = run_on_both(COUNTER)
    assert [call(1, notebook.add) for _ in range(3)] == [1, 2, 3]
    assert (call(1, read_global, "total"), notebook.total) == (3, 0)


@on_rank_zero()
def test_its_own_classes_too_even_if_their_globals_cannot_be_pickled():
    notebook = run_on_both(ACCOUNT)
    assert call(1, notebook.is_account, notebook.Account(3))
    assert type(call(1, notebook.Account, 4)) is notebook.Account


@on_rank_zero()
def test_a_global_that_cannot_be_sent_is_named():
    notebook = run_cell(ACCOUNT)
    for value in notebook.is_account, notebook.Account(1):
        with pytest.raises(SerializationError, match="uses lock, which cannot be sent"):
            call(1, id, value)


@on_rank_zero()
def test_a_redefinition_is_not_taken_for_the_callees():
    notebook = run_on_both(
        COUNTER + "class Config: lr = 1\ndef scale(x, by=2): return x * by"
    )
    run_cell(
        "def size(): return 10\nclass Config: lr = 5\ndef scale(x, by=3): return x * by"
    )
    assert call(1, notebook.add) == 10
    assert call(1, getattr, notebook.Config, "lr") == 5
    assert call(1, notebook.scale, 1) == 3
    assert call(1, read_global, "total") == 0


@on_rank_zero()
def test_functions_by_value_share_their_globals_and_follow_the_senders_changes():
    notebook = run_cell(COUNTER)
    kept_reader = rpc.remote(1, list, ([notebook.read],))
    kept_reader.rpc_sync().count(None)
    assert [call(1, notebook.add), call(1, notebook.add)] == [1, 2]
    assert call(1, notebook.read) == 2
    assert call(1, lambda kept: kept.local_value()[0](), kept_reader) == 2
    assert [call(1, notebook.note, item) for item in "ab"] == [["a"], ["a", "b"]]
    run_cell("step, log = 10, ['new']")
    assert (call(1, notebook.add), call(1, notebook.note, "c")) == (12, ["new", "c"])


@on_rank_zero(world_size=3)
def test_a_function_that_is_passed_on_keeps_its_globals():
    notebook = run_cell(COUNTER)
    call(1, notebook.add)
    assert call(1, call, 2, notebook.read) == 1


@on_rank_zero()
def test_calls_in_a_loop_over_a_global_each_get_their_own_value():
    notebook = run_cell("""
import threading
from rpcbackends import rpc
def prepare():
    global barrier
    barrier = threading.Barrier(4)
rpc.rpc_sync(1, prepare)
futures = []
for i in range(4):
    futures.append(rpc.rpc_async(1, lambda: (barrier.wait(30), i)[1]))
""")
    assert [future.wait() for future in notebook.futures] == [0, 1, 2, 3]


@on_rank_zero()
def test_a_global_tensor_gets_its_gradient_in_each_context_and_is_never_stale():
    notebook = run_cell(
        "import torch\nw = torch.ones(1, requires_grad=True)\nf = lambda: w * w"
    )
    assert call(1, notebook.f).item() == 1
    for value in 1, 1, 3:
        notebook.w.data.fill_(value)
        with autograd.context() as context_id:
            autograd.backward(context_id, [call(1, notebook.f)])
            assert autograd.get_gradients(context_id)[notebook.w] == 2 * value
    assert torch.equal(call(1, notebook.f), torch.tensor([9.0]))


@on_rank_zero()
def test_a_traceback_shows_the_source_of_a_cell():
    notebook = run_cell("\n\ndef fail(x):\n    return [1 / 0 for _ in x]  # marker\n")
    with pytest.raises(
        ZeroDivisionError, match=r"line 4.*\n.*1 / 0 for _ in x\]  # marker"
    ):
        call(1, notebook.fail, [1])


@on_rank_zero()
def test_receiving_an_instance_never_rewrites_a_class():
    seen = []

    class Local:
        count = 0

        def bump(self):
            type(self).count += 1
            seen.append(1)
            return self.count

    method = Local.bump
    kept = rpc.remote(1, Local)
    first = kept.rpc_sync().bump()
    back = call(1, lambda value: value, Local())
    assert kept.rpc_sync().bump() == first + 1
    assert type(back) is Local and Local.bump is method and Local.count == 0
    back.bump()
    assert seen == [1]
    Local.count = 50
    assert call(1, lambda value: value.count, Local()) == 50


def test_code_from_another_python_is_refused_before_it_is_loaded(monkeypatch):
    with monkeypatch.context() as elsewhere:
        elsewhere.setattr(code, "_BYTECODE", b"\xcb\r\r\0")
        elsewhere.setattr(code, "_PYTHON", "CPython 3.99.0")
        data = pickling.dumps_whole(lambda: 1)
    with pytest.raises(SerializationError, match="by value from CPython 3.99.0"):
        pickling.loads(data)


FORKED = """
import atexit, os, sys
from rpcbackends import rpc

class Tally:
    count = 0

def add():
    Tally.count += 1
    return Tally.count, os.getpid() == pid

def work():
    options = rpc.RpcBackendOptions(init_method=sys.argv[1])
    with rpc.session(f"w{rank}", None, rank, 2, options):
        if rank == 0:
            print([rpc.rpc_sync(1, add) for _ in range(3)], Tally.count)

rank = int(os.fork() == 0)
pid = os.getpid()
"""


@pytest.mark.parametrize("how", ["notebook", "atexit"])
def test_forked_workers_use_their_own_definitions(tmp_path, how):
    program = "-c", FORKED + "work()"
    if how == "atexit":
        program = (tmp_path / "script.py",)
        program[0].write_text(FORKED + "atexit.register(work)")
    output = run_python(*program, f"file://{tmp_path}/store")
    assert output == "[(1, True), (2, True), (3, True)] 0\n"
