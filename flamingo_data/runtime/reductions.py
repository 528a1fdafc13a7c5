"""The collectives that a loss needs. They run on the loss's device, and all ranks must call them."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist

from flamingo_data.errors import ConfigError
from flamingo_data.runtime.ranks import has_process_group, horovod_for, process_group


def mean_over_ranks(value: float, device: torch.device, group: Any = None) -> torch.Tensor:
    """Ranks that share their batches, as in tensor parallelism, may be among them: copies do not move a mean."""
    total = torch.full((), value, dtype=torch.float32, device=device)
    if horovod := horovod_for(group):
        return horovod.allreduce(total, op=horovod.Average)
    if not has_process_group():
        return total
    dist.all_reduce(total, group=process_group(group))
    return total / dist.get_world_size(process_group(group))


def concatenated(rows: torch.Tensor, group: Any = None) -> torch.Tensor:
    """All ranks' rows, of which each may have any number. Gradients flow back to the rank that gave a row."""
    if horovod_for(group):
        raise ConfigError("gather_rows needs torch.distributed. Initialise it, and pass its group.")
    if not has_process_group():
        return rows
    group = process_group(group)
    counts = torch.zeros(dist.get_world_size(group), dtype=torch.int64, device=rows.device)
    rank = dist.get_rank(group)
    counts[rank] = len(rows)
    dist.all_reduce(counts, group=group)
    before, after = (rows.new_zeros(int(some.sum()), *rows.shape[1:]) for some in (counts[:rank], counts[rank + 1 :]))
    return _SumOverRanks.apply(torch.cat([before, rows, after]), group)


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, own: torch.Tensor, group: Any) -> torch.Tensor:
        context.group, total = group, own.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return _SumOverRanks.apply(gradient, context.group), None
