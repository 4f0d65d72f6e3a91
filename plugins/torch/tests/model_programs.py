"""Ordinary programs that train and run models. They know nothing of subpool."""

import copy

import pytest
import torch
from common import MIB, block, room_for
from torch import nn

pytestmark = pytest.mark.kernels


def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(256, 512), nn.Tanh(), nn.Linear(512, 256)).cuda()


def losses(forward, network, sizes=(32,) * 6):
    optimizer, seen = torch.optim.SGD(network.parameters(), lr=0.1), []
    for step, size in enumerate(sizes):
        torch.compiler.cudagraph_mark_step_begin()
        batch = torch.linspace(0, step + 1, size * 256, device="cuda").view(size, 256)
        loss = forward(batch).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        seen.append(loss.item())
    return seen


def check_training(wrap, **settings):
    plain, wrapped = model(), model()
    expected = losses(plain, plain, **settings)
    assert losses(wrap(wrapped), wrapped, **settings) == pytest.approx(expected, rel=1e-3)


def test_graphed_callables():
    sample = (torch.zeros(32, 256, device="cuda"),)
    check_training(lambda network: torch.cuda.make_graphed_callables(network, sample))


def test_activation_checkpointing():
    from torch.utils.checkpoint import checkpoint

    check_training(lambda network: lambda batch: checkpoint(network, batch, use_reentrant=False))


def test_compiled_training_with_graph_trees():
    with torch._inductor.config.patch({"triton.slow_path_cudagraph_asserts": True}):
        check_training(
            lambda network: torch.compile(network, mode="reduce-overhead", dynamic=False),
            sizes=(32, 32, 32, 48, 48, 48, 32, 48),
        )


def test_a_graph_tree_that_branches():
    @torch.compile(mode="reduce-overhead")
    def branch(values):
        values = values * 2
        return values.sin() + 1 if values.sum() > 0 else values.cos() - 1

    for sign in (1, 1, 1, -1, -1, -1, 1, -1):
        values = torch.full((MIB,), float(sign), device="cuda")
        expected = (values * 2).sin() + 1 if sign > 0 else (values * 2).cos() - 1
        torch.testing.assert_close(branch(values), expected)
    assert torch._inductor.cudagraph_trees.get_manager(0, False).debug_checkpointing_counter > 0


@pytest.mark.parametrize("room", [8000 * MIB, 100 * MIB])
def test_cudnn_benchmark(room):
    convolution, images = nn.Conv2d(32, 64, 3), torch.randn(8, 32, 64 + room % 7, 64)
    on_device = copy.deepcopy(convolution).cuda()
    with room_for(room), torch.backends.cudnn.flags(enabled=True, benchmark=True):
        result = on_device(images.cuda())
        result.sum().backward()
    torch.testing.assert_close(result.cpu(), convolution(images), atol=1e-2, rtol=1e-2)


def test_libraries_with_workspaces():
    matrix = torch.randn(256, 256, dtype=torch.float64)
    for call in (torch.fft.fft2, torch.linalg.inv, torch.unique, lambda m: m.sort().values):
        torch.testing.assert_close(call(matrix.cuda()).cpu(), call(matrix))


def test_a_model_loads_with_a_device_map(tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_layer=2, n_embd=64, n_head=2)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, device_map="auto")
    prompt = torch.tensor([[1, 2, 3]], device=loaded.device)
    tokens = loaded.generate(prompt, min_new_tokens=5, max_new_tokens=5)
    assert tokens.is_cuda and tokens.shape == (1, 8)


def test_a_batch_size_search():
    accelerate = pytest.importorskip("accelerate")

    @accelerate.find_executable_batch_size(starting_batch_size=64)
    def search(batch_size):
        return block(batch_size * 10 * MIB).numel()

    with room_for(300 * MIB):
        assert 150 * MIB <= search() <= 300 * MIB


def test_a_data_loader_with_pinned_memory():
    rows = torch.arange(6400.0).view(100, 64)
    loader = torch.utils.data.DataLoader(rows, batch_size=10, num_workers=2, pin_memory=True)
    assert sum(batch.cuda(non_blocking=True).sum() for batch in loader) == rows.sum()


def test_distributed_training_over_nccl(tmp_path):
    address = f"file://{tmp_path}/rendezvous"
    torch.distributed.init_process_group("nccl", address, rank=0, world_size=1)
    try:
        check_training(nn.parallel.DistributedDataParallel)
    finally:
        torch.distributed.destroy_process_group()
