"""Our folded xDeepFM beside DeepCTR-Torch's layers, with the same weights: python benchmarks/xdeepfm.py [DEVICE]"""

import sys
from importlib import import_module
from types import ModuleType

import torch
from common import deepctr, seconds, show

from recsys.ranking.xdeepfm import Sizes, XDeepFM

FIELDS, WIDTH, CIN, DNN, CANDIDATES, ITEMS = 12, 16, (128, 128, 128), (256, 128), 200, 12_000  # fields per side


def deepctr_twin(ours, device):
    layers = deepctr("layers")
    cin = layers.CIN(2 * FIELDS, CIN, activation="linear", split_half=False, device=device)
    dnn = layers.DNN(2 * FIELDS * WIDTH, DNN, device=device)
    for convolution, mixer in zip(cin.conv1ds, ours.cin.mixers, strict=True):
        convolution.weight.copy_(mixer.flatten(1)[:, :, None])
        convolution.bias.zero_()
    for theirs, layer in zip(dnn.linears, [ours.first, *ours.deeper], strict=True):
        theirs.load_state_dict(layer.state_dict())
    readout = torch.cat(list(ours.cin.readouts))
    dnn.eval()
    return lambda fields: (
        cin(fields) @ readout + dnn(fields.flatten(1)) @ ours.readout + fields.flatten(1) @ ours.linear
    )


@torch.no_grad()
def compare_xdeepfm(device="cpu"):
    torch.manual_seed(0)
    ours = XDeepFM(Sizes(FIELDS, FIELDS, WIDTH, 0, 0), CIN, DNN).to(device).eval()
    for readout in (ours.readout, ours.linear, *ours.cin.readouts):
        readout.normal_(std=0.05)
    theirs = deepctr_twin(ours, device)
    n_users = 2048 if device == "cpu" else 16_384
    users, items = (torch.randn(count, FIELDS, WIDTH, device=device) / 3 for count in (n_users, ITEMS))
    candidates = torch.rand(n_users, ITEMS, device=device).topk(CANDIDATES).indices
    folded = ours.fold()
    item_side = ours.items(folded, items)  # once per model, as in serving

    def our_scores(rows):
        user_side = ours.users(folded, users[rows], users.new_zeros(len(rows), 0))
        return ours(user_side, item_side, candidates[rows], users.new_zeros(len(rows), CANDIDATES, 0))

    def their_scores(rows):
        fields = torch.cat([users[rows, None].expand(-1, CANDIDATES, -1, -1), items[candidates[rows]]], dim=2)
        return theirs(fields.flatten(0, 1)).view(len(rows), CANDIDATES)

    def best_rate(score, sizes, total):
        """Pairs per second, at the batch size that suits this side best."""
        rows = torch.arange(total, device=device)
        times = [seconds(lambda size=size: [score(part).cpu() for part in rows.split(size)], 3, True) for size in sizes]
        return total * CANDIDATES / min(times)

    few = torch.arange(4, device=device)
    difference = (our_scores(torch.arange(64, device=device))[few] - their_scores(few)).abs().max().item()
    our_rate = best_rate(our_scores, (32, 128, n_users // 4), n_users)
    their_rate = best_rate(their_scores, (1, 4) if device == "cpu" else (16, 128), 8 if device == "cpu" else 512)
    show(
        "xDeepFM pairs/s",
        recsys=our_rate,
        deepctr=their_rate,
        ratio=our_rate / their_rate,
        largest_difference=difference,
    )


if __name__ == "__main__":
    compare_xdeepfm(*sys.argv[1:])
