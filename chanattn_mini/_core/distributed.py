"""The little of ``torch.distributed`` that sharding needs."""

from typing import Any

import torch.distributed as dist
from torch import Tensor


def rank_and_size() -> tuple[int, int]:
    """This process's place in the default group; (0, 1) without one."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return 0, 1


def shard(rows: Any) -> Any:
    """This process's share of ``rows`` under ``torchrun``; all of them in a lone process.

    >>> shard([1, 2, 3])
    [1, 2, 3]
    """
    rank, size = rank_and_size()
    return rows[rank::size]


def sum_shards(tensor: Tensor, sharded: bool) -> Tensor:
    """The sum of ``tensor`` over all processes, if the rows are sharded. May overwrite it."""
    if not sharded or rank_and_size()[1] == 1:
        return tensor
    tensor = tensor.contiguous()
    dist.all_reduce(tensor)
    return tensor


def gather(item: Any, sharded: bool = True) -> list[Any]:
    """Every process's ``item``, in rank order."""
    size = rank_and_size()[1]
    if not sharded or size == 1:
        return [item]
    items: list[Any] = [None] * size
    dist.all_gather_object(items, item)
    return items
