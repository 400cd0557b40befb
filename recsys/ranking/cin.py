"""xDeepFM's compressed interaction network, layer by layer and folded into one dot product.

With no activation, the CIN and its linear read-out are a polynomial in the fields' values, the same for each
embedding coordinate. Each field belongs to the user or to the item, so each term is a user monomial times an
item monomial, and their sum is the dot product of a user's vector with an item's.
"""

from collections.abc import Sequence
from functools import cache
from itertools import combinations_with_replacement, pairwise
from math import comb

import torch
from torch import Tensor, nn
from torch.nn import functional

MAX_FOLDED_TERMS = 500_000


class CompressedInteractions(nn.Module):
    def __init__(self, n_user_fields: int, n_item_fields: int, widths: Sequence[int]) -> None:
        super().__init__()
        n_fields = n_user_fields + n_item_fields
        self.n_user_fields, self.n_item_fields = n_user_fields, n_item_fields
        self.mixers = nn.ParameterList(
            torch.randn(n_out, n_in, n_fields) / (n_in * n_fields) ** 0.5
            for n_in, n_out in pairwise([n_fields, *widths])
        )
        self.readouts = nn.ParameterList(torch.zeros(width) for width in widths)

    @property
    def can_fold(self) -> bool:
        """The folded form has (fields + 1) ** (layers + 1) terms."""
        return bool((1 + self.n_user_fields + self.n_item_fields) ** (len(self.mixers) + 1) <= MAX_FOLDED_TERMS)

    def forward(self, fields: Tensor) -> Tensor:
        """The layered form, and the reference: [R] from fields [R, F, D], the user's first."""
        maps, total = fields, fields.new_zeros(len(fields))
        for mixer, readout in zip(self.mixers, self.readouts, strict=True):
            maps = torch.einsum("hij,rid,rjd->rhd", mixer, maps, fields)
            total = total + maps.sum(dim=2) @ readout
        return total

    def fold(self) -> list[Tensor]:
        """The polynomial's coefficients: for k item factors, a matrix [user monomials, item monomials]."""
        # From the top down, `form` is [maps of the layer below, (1 + F) ** layers so far]. Factor 0 is a constant 1.
        form = self.readouts[-1][:, None]
        for depth in reversed(range(len(self.mixers))):
            mixer = self.mixers[depth]  # [h, i, j], which an einsum to [i, j, r] would copy
            form = (form.T @ mixer.flatten(1)).view(-1, *mixer.shape[1:]).permute(1, 2, 0)
            form = functional.pad(form, (0, 0, 1, 0)).flatten(1)
            if depth:
                form = form + functional.pad(self.readouts[depth - 1][:, None], (0, form.shape[1] - 1))
        terms = functional.pad(form, (0, 0, 1, 0)).flatten()
        cell, shapes = _cells(self.n_user_fields, self.n_item_fields, len(self.mixers) + 1, terms.device)
        sizes = [rows * columns for rows, columns in shapes]
        summed = terms.new_zeros(sum(sizes)).index_add(0, cell, terms)
        return [part.view(shape) for part, shape in zip(summed.split(sizes), shapes, strict=True)]


def user_vectors(coefficients: Sequence[Tensor], fields: Tensor) -> Tensor:
    monomials = _monomials(functional.pad(fields, (0, 0, 1, 0), value=1), len(coefficients) - 1)[::-1]
    # The side with more monomials takes the coefficients, which makes the vectors as short as they can be.
    parts = [
        matrix.T @ values if matrix.shape[0] > matrix.shape[1] else values
        for matrix, values in zip(coefficients, monomials, strict=True)
    ]
    return _by_row(parts, fields)


def item_vectors(coefficients: Sequence[Tensor], fields: Tensor) -> Tensor:
    parts = [
        values if matrix.shape[0] > matrix.shape[1] else matrix @ values
        for matrix, values in zip(coefficients, _monomials(fields, len(coefficients) - 1), strict=True)
    ]
    return _by_row(parts, fields)


def _by_row(parts: list[Tensor], fields: Tensor) -> Tensor:
    return torch.cat(parts).view(-1, len(fields)).T.contiguous()


def _monomials(fields: Tensor, degree: int) -> list[Tensor]:
    """For each degree from 0, every product of that many fields: [monomials, D * R] from [R, F, D]."""
    values = fields.permute(1, 2, 0).flatten(1)
    products = [torch.ones_like(values[:1]), values]
    for size in range(2, degree + 1):
        shorter, last = _extensions(len(values), size, values.device)
        products.append(products[-1].index_select(0, shorter) * values.index_select(0, last))
    return products


@cache
@torch.inference_mode(False)
def _extensions(n_fields: int, size: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Each monomial, in sorted order, as a monomial one factor shorter and its last factor."""
    place = {key: at for at, key in enumerate(combinations_with_replacement(range(n_fields), size - 1))}
    keys = list(combinations_with_replacement(range(n_fields), size))
    shorter, last = torch.tensor([[place[key[:-1]], key[-1]] for key in keys], device=device).T.contiguous()
    return shorter, last


@cache
@torch.inference_mode(False)
def _cells(n_user: int, n_item: int, degree: int, device: torch.device) -> tuple[Tensor, list[tuple[int, int]]]:
    """For each ordered choice of factors, the cell of the coefficient matrices that it adds to."""
    base = 1 + n_user + n_item
    powers = base ** torch.arange(degree - 1, -1, -1)
    factors = (torch.arange(base**degree)[:, None] // powers % base).sort(dim=1).values
    # Sorted, a term lists its user factors first; so this key orders terms by matrix, row and column.
    key = (factors > n_user).sum(dim=1) * base**degree + (factors * powers).sum(dim=1)
    shapes = [(comb(n_user + degree - k, degree - k), comb(n_item + k - 1, k)) for k in range(degree + 1)]
    return key.unique(return_inverse=True)[1].to(device), shapes
