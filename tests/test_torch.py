import pytest
import torch

from rpcbackends import _torch


def test_a_missing_part_fails_when_it_is_used_and_names_itself():
    missing = _torch.function("torch:_C._gone", "Juggling")
    with pytest.raises(_torch.UnsupportedTorchError) as caught:
        missing(1, name=2)
    assert f"Juggling needs torch._C._gone, which torch {torch.__version__}" in str(
        caught.value
    )


def test_a_missing_module_is_a_missing_part():
    assert _torch.lookup("torch._gone:anything") is None
    with pytest.raises(_torch.UnsupportedTorchError, match="torch._gone"):
        _torch.require("torch._gone:anything", "Juggling")
