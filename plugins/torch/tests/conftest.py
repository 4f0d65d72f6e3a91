import gc

import pytest
import torch


@pytest.fixture(autouse=True)
def fresh_start(request):
    if request.node.get_closest_marker("two_gpus") and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    if torch.cuda.is_initialized():
        gc.collect()
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
