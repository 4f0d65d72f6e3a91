"""A key-value cache that grows from 1 to 16 GiB under a captured graph, and shrinks again."""

import subpool_torch
import torch

pool = subpool_torch.enable()

ROWS_PER_GIB = 1024
cache = pool.growable((64 * ROWS_PER_GIB, 1 << 18), dtype=torch.float32)
cache.commit(0, ROWS_PER_GIB).zero_()

# The graph has the cache's address, and writes the row that `row` names.
row = torch.zeros(1, dtype=torch.int64, device="cuda")
values = torch.ones(1, 1 << 18, device="cuda")
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    cache.tensor.index_copy_(0, row, values)

for gib in range(1, 17):
    cache.commit(0, gib * ROWS_PER_GIB)
    row.fill_(gib * ROWS_PER_GIB - 1)
    values.fill_(gib)
    graph.replay()

written = cache.tensor[ROWS_PER_GIB - 1 : 16 * ROWS_PER_GIB : ROWS_PER_GIB, 0]
assert written.tolist() == list(range(1, 17))
print(f"grown: {torch.cuda.memory_reserved() / 2**30:.2f} GiB reserved")

cache.decommit(ROWS_PER_GIB, 16 * ROWS_PER_GIB)
torch.cuda.empty_cache()
assert cache.tensor[ROWS_PER_GIB - 1, 0].item() == 1
print(f"shrunk: {torch.cuda.memory_reserved() / 2**30:.2f} GiB reserved")
