"""DIEN: a GRU finds the interests in a history, and a second one follows those that bear on the candidate."""

import torch
from torch import Tensor, nn
from torch.nn import functional


class AttentionGatedGru(nn.Module):
    """A GRU whose update gate is scaled by attention, so a step with none leaves the state alone."""

    def __init__(self, n_inputs: int, width: int) -> None:
        super().__init__()
        self.from_input, self.from_state = nn.Linear(n_inputs, 3 * width), nn.Linear(width, 3 * width)

    def forward(self, inputs: Tensor, attention: Tensor) -> Tensor:
        """The last state, [B, C, D], from inputs [B, H, I], which all C candidates share, and attention [B, C, H]."""
        width = self.from_state.in_features
        state = inputs.new_zeros(*attention.shape[:2], width)
        for fed, weight in zip(self.from_input(inputs).unbind(1), attention.unbind(2), strict=True):
            fed_gates, fed_new = fed[:, None].split([2 * width, width], dim=2)
            own_gates, own_new = self.from_state(state).split([2 * width, width], dim=2)
            reset, update = torch.sigmoid(fed_gates + own_gates).chunk(2, dim=2)
            state = state + weight[:, :, None] * update * (torch.tanh(fed_new + reset * own_new) - state)
        return state


class InterestEvolution(nn.Module):
    # B users, H history (newest first), C candidates, E item embedding, D width

    def __init__(self, n_inputs: int, width: int) -> None:
        super().__init__()
        self.extract, self.evolve = nn.GRU(n_inputs, width, batch_first=True), AttentionGatedGru(width, width)
        self.as_interest = nn.Linear(n_inputs, width, bias=False)
        self.width = 2 * width

    def forward(self, history: Tensor, present: Tensor, candidates: Tensor) -> Tensor:
        """[B, C, 2 D] from history [B, H, E] and candidates [B, C, E]: the final interest, and its match."""
        history, present = _oldest_first(history, present)
        interests, targets = self.extract(history)[0], self.as_interest(candidates)
        logits = (targets @ interests.transpose(1, 2)).masked_fill(~present[:, None], -1e4)
        final = self.evolve(interests, logits.softmax(dim=2) * present[:, None])
        return torch.cat([final, final * targets], dim=2)

    def auxiliary_loss(self, history: Tensor, present: Tensor, others: Tensor) -> Tensor:
        """Each interest should tell the next item from one of `others` [B, H, E]. The mean over steps."""
        history, present = _oldest_first(history, present)
        interests = self.extract(history)[0][:, :-1]
        real, other = ((interests * self.as_interest(items[:, 1:])).sum(dim=2) for items in (history, others))
        losses = (functional.softplus(-real) + functional.softplus(other)) * present[:, 1:]
        return losses.sum() / present[:, 1:].sum().clamp(min=1)


def _oldest_first(history: Tensor, present: Tensor) -> tuple[Tensor, Tensor]:
    """With the padding still last, where a GRU reaches it only after every real step."""
    place = present.sum(dim=1, keepdim=True) - 1 - torch.arange(present.shape[1], device=present.device)
    return history.gather(1, place.clamp(min=0)[:, :, None].expand_as(history)), place >= 0
