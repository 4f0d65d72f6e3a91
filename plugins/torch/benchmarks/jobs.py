"""Runs real jobs on each allocator, and compares their results, time and memory.

The models have random weights, so nothing is downloaded. It needs `transformers` and `torchvision`.
"""

import argparse
import hashlib
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass

import children
import torch
import torchvision
from transformers import (
    BertConfig,
    BertModel,
    GPT2Config,
    GPT2LMHeadModel,
    LlamaConfig,
    LlamaForCausalLM,
)

GIB = 1 << 30
# A job sets itself up, and returns a function that takes a step and gives its result.
Step = Callable[[], torch.Tensor]


def between(least: int, most: int) -> int:
    return int(torch.randint(least, most + 1, ()))


def training() -> Step:
    """GPT-2, with a new sequence length each step, and batches fed from a second stream."""
    with torch.device("cuda"):
        model = GPT2LMHeadModel(GPT2Config())
    optimizer, feeder = torch.optim.AdamW(model.parameters(), lr=1e-4), torch.cuda.Stream()

    def step() -> torch.Tensor:
        batch = torch.randint(model.config.vocab_size, (8, between(64, 1024))).pin_memory()
        with torch.cuda.stream(feeder):
            tokens = batch.to("cuda", non_blocking=True)
        torch.cuda.current_stream().wait_stream(feeder)
        tokens.record_stream(torch.cuda.current_stream())
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def emptying() -> Step:
    """The same, with `empty_cache` before each step."""
    train = training()

    def step() -> torch.Tensor:
        torch.cuda.empty_cache()
        return train()

    return step


def generation() -> Step:
    """A Llama of 0.9 billion weights, whose cache grows by a token at a time."""
    config = LlamaConfig(
        hidden_size=2048, intermediate_size=5632, num_hidden_layers=16, num_attention_heads=16
    )
    with torch.device("cuda"):
        model = LlamaForCausalLM(config).to(torch.bfloat16).eval()
    # cuDNN would build a plan for each new length.
    torch.backends.cuda.enable_cudnn_sdp(False)

    def step() -> torch.Tensor:
        prompts = torch.randint(3, config.vocab_size, (between(48, 96), between(512, 1024))).cuda()
        return model.generate(prompts, min_new_tokens=32, max_new_tokens=32, pad_token_id=0)

    return step


def graphs() -> Step:
    """ResNet-50, whose whole training step is one CUDA graph."""
    model = torchvision.models.resnet50().cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)
    images = torch.randn(64, 3, 224, 224, device="cuda")

    def train() -> torch.Tensor:
        loss = model(images).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        train()
    with torch.cuda.graph(graph):
        loss = train()

    # The graph uses the model's memory, so the step must keep the model alive.
    def step(_keeps: object = train) -> torch.Tensor:
        images.normal_()
        graph.replay()
        return loss.clone()

    return step


def serving() -> Step:
    """BERT, on batches of varying shapes, with a thread and a stream for each of four clients."""
    with torch.device("cuda"):
        model = BertModel(BertConfig()).half().eval()
    torch.backends.cuda.enable_cudnn_sdp(False)
    streams, threads = [torch.cuda.Stream() for _ in range(4)], ThreadPoolExecutor(4)
    torch.cuda.synchronize()

    def serve(stream: torch.cuda.Stream, batches: list[torch.Tensor]) -> torch.Tensor:
        with torch.cuda.stream(stream), torch.inference_mode():
            return torch.stack([model(each.cuda()).pooler_output.sum().cpu() for each in batches])

    def step() -> torch.Tensor:
        shapes = [[(between(8, 256), between(32, 512)) for _ in range(4)] for _ in streams]
        batches = [[torch.randint(30_000, shape) for shape in each] for each in shapes]
        return torch.cat(list(threads.map(serve, streams, batches)))

    return step


JOBS: dict[str, tuple[Callable[[], Step], int]] = {
    "training": (training, 200),
    "emptying": (emptying, 100),
    "generation": (generation, 20),
    "graphs": (graphs, 500),
    "serving": (serving, 20),
}


@dataclass
class Run:
    # A digest of every step's result; empty if memory ran out.
    results: str
    seconds: float
    live: int
    reserved: int


def run(job: str, scale: float, limit: float | None) -> Run:
    """The time includes the job's set-up, and so the first mapping of all its memory."""
    torch.use_deterministic_algorithms(True)
    torch.utils.deterministic.fill_uninitialized_memory = False
    torch.manual_seed(0)
    total = torch.cuda.mem_get_info()[1]
    if limit:
        torch.cuda.set_per_process_memory_fraction(limit / total)
    (set_up, steps), started = JOBS[job], time.perf_counter()
    try:
        step = set_up()
        results = [step() for _ in range(max(1, round(steps * scale)))]
        digest = hashlib.sha256(repr([each.tolist() for each in results]).encode()).hexdigest()
    except torch.OutOfMemoryError:
        digest = ""
    seconds = time.perf_counter() - started
    return Run(digest, seconds, torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved())


def compare(job: str, allocators: list[str], scale: float, limit: float | None) -> bool:
    """Prints a row for each allocator. Returns whether those that completed agree."""
    runs: list[Run] = []
    for allocator, child in zip(allocators, children.start(allocators), strict=True):
        runs.append(each := Run(**child.run(job, scale, limit)))
        child.end()
        print(
            f"| {job} | {allocator} | {each.seconds:.2f} | {each.seconds / runs[0].seconds:.3f} "
            f"| {each.live / GIB:.2f} | {each.reserved / GIB:.2f} "
            f"| {each.reserved / each.live:.3f} | {each.results[:8] or 'out of memory'} |",
            flush=True,
        )
    return len({each.results for each in runs} - {""}) == 1


def main() -> None:
    children.serve_if_child(lambda *arguments: asdict(run(*arguments)))
    allocators = list(children.ALLOCATORS)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--allocators", nargs="+", choices=allocators, default=allocators)
    parser.add_argument("--scale", type=float, default=1.0, help="a factor on the steps")
    parser.add_argument("--gib", type=float, help="set the memory fraction to this many GiB")
    args = parser.parse_args()
    print("| Job | Allocator | Seconds | Ratio | Live GiB | Reserved GiB | Ratio | Results |")
    limit = args.gib and args.gib * GIB
    if not all([compare(job, args.allocators, args.scale, limit) for job in args.jobs]):
        sys.exit("the results differ")


if __name__ == "__main__":
    main()
