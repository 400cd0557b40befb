"""Gathering and summing over ragged rows."""

import warnings

import torch
from torch import Tensor


def lookup(table: Tensor, rows: Tensor) -> Tensor:
    """`table[rows]`, but faster, and with a gradient that adds up in a fixed order."""
    if rows.dim() == 1:
        return table.index_select(0, rows)
    if table.dim() == 2 and not table.requires_grad:  # one call in place of three: one user's list makes dozens
        return torch.embedding(table, rows)
    return table.index_select(0, rows.reshape(-1)).view(*rows.shape, *table.shape[1:])


def true_at(mask: Tensor) -> Tensor:
    """The places in one axis. On a CPU, numpy finds them up to eight times faster than torch."""
    return mask.nonzero().squeeze(1) if mask.is_cuda else torch.from_numpy(mask.numpy().nonzero()[0])


def needed(mask: Tensor) -> Tensor:
    """The places at which work is needed. A GPU takes them all, as it would have to be waited for to tell which."""
    return torch.arange(mask.shape[0], device=mask.device) if mask.is_cuda else true_at(mask)


def offsets_of(lengths: Tensor) -> Tensor:
    return torch.constant_pad_nd(lengths.cumsum(0), (1, 0))


def spans(starts: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
    """For every position in the given spans: which span it is in, and the position."""
    span = torch.repeat_interleave(lengths)
    shift = starts - (lengths.cumsum(0) - lengths)
    return span, torch.arange(len(span), device=span.device) + shift.index_select(0, span)


def sparse_rows(offsets: Tensor, columns: Tensor, values: Tensor, width: int) -> Tensor:
    # Not `catch_warnings`, which is unsafe among threads.
    warnings.filterwarnings("ignore", "Sparse (CSR tensor support is in beta|invariant checks)")
    return torch.sparse_csr_tensor(offsets, columns, values, (len(offsets) - 1, width), device=values.device)


def sum_by(group: Tensor, values: Tensor, n_groups: int) -> Tensor:
    return values.new_zeros(n_groups, *values.shape[1:]).index_add_(0, group, values)


def is_followed(marked: Tensor, group: Tensor) -> Tensor:
    """Whether a marked event comes later in the same group. Groups lie side by side, in rising order."""
    count = marked.cumsum(0)
    return lookup(count, torch.searchsorted(group, group, right=True) - 1) > count
