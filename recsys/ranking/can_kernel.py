"""CAN as one Triton kernel, which gathers each candidate's weights and never writes the hidden layer out.

Tests compare it with `CoAction.gathered`, in Triton's interpreter where there is no GPU.
"""

import triton
import triton.language as tl
from torch import Tensor

from recsys.ranking.can import CoAction

BLOCK_CANDIDATES, BLOCK_STEPS = 64, 32
LEAST_DOT_WIDTH = 16


def fused_coaction(unit: CoAction, table: Tensor, candidates: Tensor, powers: Tensor) -> Tensor:
    """`CoAction.gathered`, with no gradient."""
    (n_users, n_units, n_steps, _), n_candidates = powers.shape, candidates.shape[1]
    result = table.new_empty(n_users, n_candidates, n_units * unit.outputs)
    _coaction[n_users, n_units, triton.cdiv(n_candidates, BLOCK_CANDIDATES)](
        table.contiguous(),
        candidates.contiguous(),
        powers.contiguous(),
        result,
        n_candidates,
        STEPS=n_steps,
        INPUTS=unit.inputs,
        HIDDEN=unit.hidden,
        OUTPUTS=unit.outputs,
        INPUT_BLOCK=max(triton.next_power_of_2(unit.inputs), LEAST_DOT_WIDTH),
        OUTPUT_BLOCK=triton.next_power_of_2(unit.outputs),
        CANDIDATE_BLOCK=BLOCK_CANDIDATES,
        STEP_BLOCK=BLOCK_STEPS,
    )
    return result


@triton.jit  # type: ignore[untyped-decorator]
def _coaction(
    table: tl.tensor,
    candidates: tl.tensor,
    powers: tl.tensor,
    result: tl.tensor,
    n_candidates: tl.int32,
    STEPS: tl.constexpr,
    INPUTS: tl.constexpr,
    HIDDEN: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUT_BLOCK: tl.constexpr,
    OUTPUT_BLOCK: tl.constexpr,
    CANDIDATE_BLOCK: tl.constexpr,
    STEP_BLOCK: tl.constexpr,
) -> None:
    user, unit, n_units = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    slot = tl.program_id(2) * CANDIDATE_BLOCK + tl.arange(0, CANDIDATE_BLOCK)
    pair, filled = user * n_candidates + slot, slot < n_candidates
    item = tl.load(candidates + pair, mask=filled, other=0)
    weights = (table + (item * n_units + unit) * (HIDDEN * (INPUTS + OUTPUTS)))[:, None]
    history = powers + (user * n_units + unit) * (STEPS * INPUTS)
    inputs, outputs = tl.arange(0, INPUT_BLOCK), tl.arange(0, OUTPUT_BLOCK)[None, :]

    total = tl.zeros((CANDIDATE_BLOCK, OUTPUT_BLOCK), tl.float32)
    for start in range(0, STEPS, STEP_BLOCK):
        step = start + tl.arange(0, STEP_BLOCK)[None, :]
        # Padding is zero, and so is its tanh.
        values = tl.load(history + step * INPUTS + inputs[:, None], (step < STEPS) & (inputs[:, None] < INPUTS), 0.0)
        for neuron in range(HIDDEN):
            first = tl.load(weights + neuron * INPUTS + inputs[None, :], inputs[None, :] < INPUTS, 0.0)
            second = tl.load(weights + HIDDEN * INPUTS + neuron * OUTPUTS + outputs, outputs < OUTPUTS, 0.0)
            hidden = 2 * tl.sigmoid(2 * tl.dot(first, values, input_precision="tf32x3")) - 1
            total += tl.sum(hidden, axis=1)[:, None] * second
    cells = (pair[:, None] * n_units + unit) * OUTPUTS + outputs
    tl.store(result + cells, total, filled[:, None] & (outputs < OUTPUTS))
