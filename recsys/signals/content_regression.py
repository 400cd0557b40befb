"""Ridge regressions on the items' tokens. They are sparse and closed-form, so SciPy solves them on the CPU."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from recsys.data.features import Features

PENALTY = 20.0  # λ, in items
# The commonest tokens are solved for together. Rarer ones seldom meet, so each is fitted to what those leave over.
JOINT_TOKENS = 1024
CROSSED_PENALTY = 6.0
SAMPLED_CELLS, SAMPLED_PAIRS = 16_000_000, 500_000  # of the users' dense profiles, and of users and items
Matrix = NDArray[np.float32]


@dataclass(frozen=True)
class Regression:
    # N items with users, K columns, J of them joint
    common: Any  # [N, J], sparse
    rare: Any  # [N, K - J], sparse
    joint: Matrix  # [J, J]: (F'F + λI)^-1
    alone: Matrix  # [K - J]: the rest of its diagonal

    @classmethod
    def of(cls, design: Features, n_columns: int) -> Self:
        from scipy.sparse import csr_array

        (n_rows, n_slots), n_joint = design.tokens.shape, min(n_columns, JOINT_TOKENS)
        entries = (np.array(values.flatten().cpu().numpy()) for values in (design.weights, design.tokens))
        matrix = csr_array((*entries, np.arange(n_rows + 1) * n_slots), shape=(n_rows, n_columns))
        matrix.eliminate_zeros()
        common, rare = matrix[:, :n_joint], matrix[:, n_joint:]
        joint = _solve((common.T @ common).toarray(), PENALTY, np.eye(n_joint))
        return cls(common, rare, joint, 1 / (rare.power(2).sum(axis=0) + PENALTY))

    def weights(self, targets: Tensor) -> Matrix:
        """[K, T] for targets [N, T]."""
        wanted = targets.cpu().numpy()
        weights = self.joint @ (self.common.T @ wanted)
        return np.concatenate([weights, self.alone[:, None] * (self.rare.T @ (wanted - self.common @ weights))])

    def crossed(self, user: Tensor, item: Tensor) -> Matrix:
        """[J, J]: as `joint`, but from a history's tokens to those of the user's other items: brand to brand."""
        from scipy.sparse import csr_array

        number = user.unique(return_inverse=True)[1].cpu().numpy()
        step = max(int(number.max(initial=0)) * len(self.joint) // SAMPLED_CELLS, len(number) // SAMPLED_PAIRS) + 1
        rows, columns = number[number % step == 0] // step, item.cpu().numpy()[number % step == 0]
        if not len(rows):
            return np.zeros_like(self.joint)
        lengths = np.bincount(rows)
        weight = (lengths.mean() + 3) / (lengths + 3)  # so that heavy users do not decide it
        taken = csr_array(
            (np.sqrt(weight[rows], dtype=np.float32), (rows, columns)), (len(lengths), self.common.shape[0])
        )
        profiles = (taken @ self.common).toarray()
        gram, own = profiles.T @ profiles, self.common.T @ (self.common * taken.power(2).sum(axis=0)[:, None])
        penalty = CROSSED_PENALTY * len(rows) / self.common.shape[0]
        crossed: Matrix = _solve(gram, penalty, gram - own.toarray()) @ self.joint
        return crossed


def _solve(gram: Any, penalty: float, right: Any) -> Matrix:
    left = torch.from_numpy(gram).double() + penalty * torch.eye(len(gram), device="cpu")
    solution: Tensor = torch.linalg.solve(left, torch.from_numpy(right).double())
    return solution.float().numpy()
