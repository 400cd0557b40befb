"""Dot products of each user's vector with their candidates' vectors."""

import torch
from torch import Tensor

from recsys.tensors.ragged import lookup, sparse_rows

WORTH_A_SPARSE_CALL = 200_000  # numbers gathered


def dot_each(users: Tensor, candidates: Tensor) -> Tensor:
    """[B, C] from [B, D] and [B, C, D]. With the user as a column, and not a row, a CPU takes four times as long."""
    return (users[:, None] @ candidates.transpose(1, 2)).squeeze(1)


def plain_gather_dot(users: Tensor, items: Tensor, candidates: Tensor) -> Tensor:
    """[B, C] from users [B, D], items [N, D] and candidates [B, C], which are rows of `items`."""
    return dot_each(users, lookup(items, candidates))


def gather_dot(users: Tensor, items: Tensor, candidates: Tensor) -> Tensor:
    """`plain_gather_dot`, without the [B, C, D] copy where a CPU serves a batch."""
    small = candidates.numel() * users.shape[1] < WORTH_A_SPARSE_CALL
    if small or users.is_cuda or users.requires_grad or items.requires_grad or candidates.shape[1] > len(items):
        return plain_gather_dot(users, items, candidates)
    users = users.to(items.dtype)
    starts = torch.arange(len(users) + 1, device=users.device) * candidates.shape[1]
    pattern = sparse_rows(starts, candidates.flatten(), users.new_zeros(candidates.numel()), len(items))
    products: Tensor = torch.sparse.sampled_addmm(pattern, users, items.T).values()
    return products.view(candidates.shape)
