"""How well predicted chances of a click match the labels."""

import torch
from torch import Tensor

from recsys.model.record import OURS, ClickResult
from recsys.signals.click_rates import ClickRates
from recsys.tensors.ragged import sum_by

BINS = 10


def judge_clicks(
    chances: Tensor, labels: Tensor, user: Tensor, item: Tensor, rates: ClickRates
) -> tuple[ClickResult, ...]:
    """Ours beside two baselines. Item -1 is one that the rates do not know."""
    by_item = rates.item_logits.sigmoid()
    predictors = {
        OURS: chances,
        "item's click rate": by_item[item],
        "overall click rate": by_item[-1].expand_as(chances),
    }
    return tuple(click_result(name, values, labels, user) for name, values in predictors.items())


def click_result(name: str, chances: Tensor, labels: Tensor, user: Tensor) -> ClickResult:
    chances, labels, user = chances.double().cpu(), labels.double().cpu(), user.cpu().unique(return_inverse=True)[1]
    log_loss = float(torch.nn.functional.binary_cross_entropy(chances.clamp(1e-7, 1 - 1e-7), labels))
    # Equal chances share a bin, so a constant prediction has just one.
    bins = torch.searchsorted(chances.sort().values, chances) * BINS // len(chances)
    totals = sum_by(bins, torch.stack([torch.ones_like(labels), chances, labels], dim=1), BINS)
    counts, predicted, observed = totals[totals[:, 0] > 0].unbind(1)
    return ClickResult(
        name,
        len(labels),
        auc(chances, labels, torch.zeros_like(user)),
        auc(chances, labels, user),
        log_loss,
        float((predicted - observed).abs().sum() / len(labels)),
        tuple((predicted / counts).tolist()),
        tuple((observed / counts).tolist()),
    )


def auc(scores: Tensor, labels: Tensor, group: Tensor) -> float | None:
    """The chance that a 1 outscores a 0 of its group, averaged over groups by their size. Ties count half."""
    keys = (group << 32) | scores.unique(return_inverse=True)[1]
    ordered, n_groups = keys.sort().values, int(group.max()) + 1
    below = (torch.searchsorted(ordered, keys) + torch.searchsorted(ordered, keys, right=True) - 1).double() / 2
    rank = below - torch.searchsorted(ordered, group << 32)
    sizes, ones, ranks = sum_by(group, torch.stack([torch.ones_like(labels), labels, labels * rank], 1), n_groups).T
    if not (mixed := (ones > 0) & (ones < sizes)).any():
        return None
    areas = (ranks - ones * (ones - 1) / 2) / (ones * (sizes - ones))
    return float((areas * sizes)[mixed].sum() / sizes[mixed].sum())
