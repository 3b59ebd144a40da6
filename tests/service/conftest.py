import contextlib

import pytest

from rpcbackends.service import ClientPool, Policy, TensorClient, TensorServer
from tests.service.support import PATIENCE, Gatekeeper, RawClient, RogueServer, enqueue


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def serve(stack):
    def serve(handlers, **options):
        server = TensorServer(handlers, **options).start()
        stack.callback(server.stop, 0)
        return server

    return serve


@pytest.fixture
def connect(stack):
    def connect(server, **options):
        options = {"backoff": None, "policy": Policy(timeout=PATIENCE), **options}
        client = TensorClient(getattr(server, "endpoint", server), **options)
        stack.callback(client.close, wait=False)
        return client

    return connect


@pytest.fixture
def make_pool(stack):
    def make_pool(**options):
        pool = ClientPool(policy=Policy(timeout=PATIENCE), **options)
        stack.callback(pool.close, wait=False)
        return pool

    return make_pool


@pytest.fixture
def raw(stack):
    return lambda server: stack.enter_context(contextlib.closing(RawClient(server)))


@pytest.fixture
def rogue(stack):
    return lambda answer: stack.enter_context(contextlib.closing(RogueServer(answer)))


@pytest.fixture
def held(stack):
    """A handler that records its calls, and blocks until it is let go."""
    keeper = Gatekeeper()
    yield keeper
    keeper.let_go()


@pytest.fixture
def together(serve, connect, held):
    """Queues calls behind a blocked worker, then lets them run."""

    def run(handler, calls, prepare=lambda module, x: lambda: module(x)):
        server = serve({"f": handler, "block": held}, workers=1)
        client = connect(server)
        ready = [prepare(client.module("f"), x) for x in calls]
        held.occupy(client.module("block"))
        futures = [enqueue(server, call) for call in ready]
        # A call takes its place before it is decoded. This one is decoded after them.
        client.describe()
        held.let_go()
        return [f.exception(PATIENCE) or f.result() for f in futures]

    return run
