"""Which memory is recorded when a value passes between streams. Needs no GPU."""

import types

import pytest
import torch

from rpcbackends._cuda_sync import storages_in

ELSEWHERE = torch.ones(1)


@pytest.mark.filterwarnings("ignore:Sparse CSR")
def test_every_tensor_of_a_value_is_found_and_no_other():
    dense, layer = torch.ones(4), torch.nn.Linear(2, 2)
    coo, csr = torch.eye(2).to_sparse(), torch.eye(2).to_sparse_csr()
    jagged = torch.nested.nested_tensor([dense, dense[:2]], layout=torch.jagged)
    value = [
        {"view": dense[1:]},
        types.SimpleNamespace(layer=layer),
        (coo, csr, jagged),
    ]
    value += value, lambda: ELSEWHERE, torch
    parts = [
        *(dense, layer.weight, layer.bias, coo.indices(), coo.values()),
        *(csr.crow_indices(), csr.col_indices(), csr.values()),
        *(jagged.values(), jagged.offsets()),
    ]
    found = {storage.data_ptr() for storage in storages_in(value) if storage.nbytes()}
    assert found == {part.untyped_storage().data_ptr() for part in parts}
