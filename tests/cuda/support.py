import pytest
import torch

GPU = torch.device("cuda", 0)
CPU = torch.device("cpu")

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def keep_stream_busy():
    """Queue a fraction of a second of work, so that what follows it is late."""
    torch.cuda._sleep(500_000_000)
