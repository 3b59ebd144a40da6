"""The agent of this process."""

from rpcbackends._process import on_fork
from rpcbackends._runtime.agent import Agent
from rpcbackends.errors import ShutdownError

_agent: Agent | None = None
_why_none = "RPC has not been initialized: call init_rpc first"
# A forked child must never finalize its parent's sockets, threads or gRPC objects.
_inherited: list[Agent] = []


def current_agent() -> Agent:
    if (agent := _agent) is None:
        raise ShutdownError(_why_none)
    return agent


def find_agent() -> Agent | None:
    return _agent


def set_agent(agent: Agent) -> None:
    global _agent
    _agent = agent


def clear_agent(agent: Agent) -> None:
    global _agent, _why_none
    if _agent is agent:
        _agent = None
        _why_none = "RPC has not been initialized since it was shut down"


def _disown_after_fork() -> None:
    global _agent, _why_none
    if _agent is not None:
        _inherited.append(_agent)
        _agent.disown()
        _agent = None
        _why_none = (
            "RPC has not been initialized in this process: a forked child cannot use "
            "its parent's, and must call init_rpc itself"
        )


on_fork(in_child=_disown_after_fork)
