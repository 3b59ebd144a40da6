"""A setting that nothing reads is named, with what was probably meant."""

import os
import subprocess
import sys
from unittest import mock

import pytest

from rpcbackends import misspellings, rpc
from rpcbackends._options import VARIABLES
from rpcbackends.compat.options import TensorPipeRpcBackendOptions, to_native
from tests.group.support import join, starts_itself


@pytest.mark.parametrize(
    "variable, hint",
    [
        ("RPCBACKENDS_SECERT", " Did you mean RPCBACKENDS_SECRET?"),
        ("RPCBACKEND_SECRET", " Did you mean RPCBACKENDS_SECRET?"),
        ("rpcbackends_secret", " Did you mean RPCBACKENDS_SECRET?"),
        ("RPCBACKENDS_SECRET ", " Did you mean RPCBACKENDS_SECRET?"),
        ("RPCBACKENDS_TLS_CERT", " Did you mean RPCBACKENDS_TLS_CERTIFICATE?"),
        ("RPCBACKENDS_ALLOWLIST", " Set the option allowlist in code."),
        ("RPCBACKENDS_XYZZY", ""),
    ],
)
def test_a_variable_is_named_without_its_value(monkeypatch, caplog, variable, hint):
    monkeypatch.setenv(variable, "a secret of some length")
    misspellings.warn_of_variables()
    assert caplog.messages == [f"The variable {variable!r} has no effect.{hint}"]


def test_the_known_variables_are_those_that_the_options_read():
    with mock.patch.dict(os.environ) as variables:
        for part in "AUTHORITY", "CERTIFICATE", "KEY":
            variables[f"RPCBACKENDS_TLS_{part}"] = __file__
        with mock.patch.object(variables, "get", wraps=variables.get) as get:
            rpc.RpcBackendOptions()
    asked = {call.args[0] for call in get.call_args_list}
    ours = {name for name in asked if name.startswith("RPCBACKENDS_")}
    assert ours == {f"RPCBACKENDS_{name}" for name in VARIABLES}


@starts_itself(world_size=1)
def test_right_settings_cause_no_warning(cluster, monkeypatch, caplog):
    monkeypatch.setenv("RPCBACKENDS_RECONNECT_GRACE", "5")
    monkeypatch.setenv("RPCBACKENDS_KEY", "the service's key file")
    join("hybrid", rpc_timeout=5)
    rpc.shutdown()
    assert not caplog.messages


@pytest.mark.parametrize("through_spawn", [False, True])
@starts_itself(world_size=1)
def test_an_attribute_is_named_and_rpc_starts(cluster, caplog, through_spawn):
    options = rpc.RpcBackendOptions(init_method=cluster.init_method)
    options.allow_list = [abs]
    if through_spawn:
        rpc.spawn(0, options=options).close()
    else:
        rpc.init_rpc("worker0", "hybrid", 0, 1, options)
        rpc.shutdown()
    assert caplog.messages == [
        "RpcBackendOptions.allow_list has no effect. Did you mean allowlist?"
    ]


def test_torchs_options_say_which_attributes_they_lack(caplog):
    options = TensorPipeRpcBackendOptions()
    options.rpc_timeout, options.timeout, options.secret = 1, 2, "a secret"
    assert to_native(options).rpc_timeout == 1
    assert caplog.messages == [
        "TensorPipeRpcBackendOptions.secret has no effect. "
        "It belongs to rpcbackends.rpc.RpcBackendOptions.",
        "TensorPipeRpcBackendOptions.timeout has no effect. Did you mean rpc_timeout?",
    ]


def test_a_subclass_may_have_attributes_of_its_own(caplog):
    class Ours(rpc.RpcBackendOptions):
        pass

    options = Ours()
    options.queue_pairs = 4
    misspellings.warn_of_options(options)
    assert not caplog.messages


def test_a_program_without_logging_sees_the_warning(tmp_path):
    program = f"""
from rpcbackends import rpc
options = rpc.RpcBackendOptions(init_method={(tmp_path / "store").as_uri()!r})
rpc.init_rpc("worker0", "hybrid", 0, 1, options)
rpc.shutdown()
"""
    process = subprocess.run(
        [sys.executable, "-W", "error::RuntimeWarning", "-c", program],
        env=os.environ | {"RPCBACKENDS_SECERT": "1"},
        capture_output=True,
        text=True,
        check=True,
    )
    assert "'RPCBACKENDS_SECERT' has no effect" in process.stderr
