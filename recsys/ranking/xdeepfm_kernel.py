"""All that xDeepFM does for each pair as one Triton kernel, which writes nothing but the scores."""

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

from recsys.ranking.xdeepfm import Side, XDeepFM

PAIR_BLOCK, STEP = 64, 32
LEAST_DOT_WIDTH, MOST_SECOND_WIDTH = 16, 256


def fused_pairs(network: XDeepFM, users: Side, items: Side, candidates: Tensor, pair: Tensor) -> Tensor:
    """`XDeepFM.forward`, with no gradient. It is fused for a folded CIN and a DNN of two layers."""
    if network.layered or len(network.deeper) != 1 or len(network.readout) > MOST_SECOND_WIDTH:
        return network.forward(users, items, candidates, pair)
    start, second = sum(network.splits[:2]), network.deeper[0]
    assert isinstance(second, nn.Linear)
    scores = torch.empty_like(candidates, dtype=torch.float32, memory_format=torch.contiguous_format)
    tensors = (*users.leaves(), *items.leaves(), candidates, pair, network.first.weight[:, start:].T)
    _score_pairs[triton.cdiv(candidates.numel(), PAIR_BLOCK),](
        *(tensor.contiguous() for tensor in (*tensors, network.linear[start:], second.weight.T)),
        second.bias,
        network.readout,
        scores,
        candidates.numel(),
        candidates.shape[1],
        CROSSED=users.crossed.shape[1],
        SIGNALS=pair.shape[2],
        FIRST=users.hidden.shape[1],
        SECOND=len(network.readout),
        SECOND_BLOCK=max(triton.next_power_of_2(len(network.readout)), LEAST_DOT_WIDTH),
        PAIR_BLOCK=PAIR_BLOCK,
        STEP=STEP,
        PRECISION="tf32" if torch.is_autocast_enabled("cuda") else "tf32x3",
    )
    return scores


@triton.jit(do_not_specialize=["n_pairs", "n_candidates"])  # type: ignore[untyped-decorator]
def _score_pairs(
    user_crossed: tl.tensor,
    user_hidden: tl.tensor,
    item_crossed: tl.tensor,
    item_hidden: tl.tensor,
    candidates: tl.tensor,
    signals: tl.tensor,
    first: tl.tensor,  # [SIGNALS, FIRST]
    linear: tl.tensor,
    second: tl.tensor,  # [FIRST, SECOND]
    bias: tl.tensor,
    readout: tl.tensor,
    scores: tl.tensor,
    n_pairs: tl.int32,
    n_candidates: tl.int32,
    CROSSED: tl.constexpr,
    SIGNALS: tl.constexpr,
    FIRST: tl.constexpr,
    SECOND: tl.constexpr,
    SECOND_BLOCK: tl.constexpr,
    PAIR_BLOCK: tl.constexpr,
    STEP: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    # The last block repeats the last pair, so that only columns need masks.
    pair = tl.minimum(tl.program_id(0).to(tl.int64) * PAIR_BLOCK + tl.arange(0, PAIR_BLOCK), n_pairs - 1)
    user, item = pair // n_candidates, tl.load(candidates + pair)
    step, outputs = tl.arange(0, STEP), tl.arange(0, SECOND_BLOCK)

    sums = tl.zeros((PAIR_BLOCK, STEP), tl.float32)
    for start in range(0, CROSSED, STEP):
        sums += _rows(user_crossed, user, start + step, CROSSED) * _rows(item_crossed, item, start + step, CROSSED)
    for start in range(0, SIGNALS, STEP):
        sums += _rows(signals, pair, start + step, SIGNALS) * _row(linear, start + step, SIGNALS)

    deeper = tl.zeros((PAIR_BLOCK, SECOND_BLOCK), tl.float32)
    for start in range(0, FIRST, STEP):
        units = start + step
        hidden = _rows(user_hidden, user, units, FIRST) + _rows(item_hidden, item, units, FIRST)
        for at in range(0, SIGNALS, STEP):
            # Past the last signal, or the last unit below, zeros meet the last row again.
            mixing = _rows(first, tl.minimum(at + step, SIGNALS - 1), units, FIRST)
            hidden += tl.dot(_rows(signals, pair, at + step, SIGNALS), mixing, input_precision=PRECISION)
        weights = _rows(second, tl.minimum(units, FIRST - 1), outputs, SECOND)
        deeper += tl.dot(tl.maximum(hidden, 0.0), weights, input_precision=PRECISION)
    deeper = tl.maximum(deeper + _row(bias, outputs, SECOND), 0.0) * _row(readout, outputs, SECOND)
    tl.store(scores + pair, tl.sum(sums, axis=1) + tl.sum(deeper, axis=1))


@triton.jit  # type: ignore[untyped-decorator]
def _rows(table: tl.tensor, rows: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return tl.load(table + rows[:, None] * WIDTH + columns[None, :], columns[None, :] < WIDTH, 0.0).to(tl.float32)


@triton.jit  # type: ignore[untyped-decorator]
def _row(values: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return tl.load(values + columns, columns < WIDTH, 0.0)[None, :]
