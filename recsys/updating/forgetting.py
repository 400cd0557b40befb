"""Taking erased people out of a model."""

from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from recsys.data.erasures import Erasures
from recsys.device import CPU
from recsys.errors import RefusedError
from recsys.model.model import Model
from recsys.tensors.ragged import true_at

MOST_ERASED_SHARE, FEW_ERASED = 0.2, 20  # more looks like the wrong file, and no rollback would bring them back


def sessions_of(model: Model, users: pa.Array) -> Tensor:
    """The hashes of the sessions that these users are, or have logged in to."""
    logins, rows = model.data.logins, model.users.ids.rows(users)
    own = model.users.session[rows[rows >= 0]]
    return torch.cat([own[own != 0], logins.session[torch.isin(logins.user, rows)]])


def count_to_forget(model: Model, users: pa.Array, force: bool) -> int:
    count, n_users = int((model.users.ids.rows(pc.unique(users)) >= 0).sum()), len(model.users.ids)
    if count > max(MOST_ERASED_SHARE * n_users, FEW_ERASED) and not force:
        raise RefusedError(
            f"This would erase {count:,} of the model's {n_users:,} users, for good.\n"
            "Check that it is the right file. If it is, add --force."
        )
    return count


def forget(model: Model, erasures: Erasures) -> Model:
    """Without these people's ids, features, vectors, events and sessions, or any count that they were part of."""
    if (rest := erasures.from_data(model.data)) is None:
        return model
    data, kept = rest
    if not len(kept):
        raise RefusedError("That would forget every user of a kept version. Delete the model folder instead.")
    model = replace(model, trained_lengths=torch.minimum(model.trained_lengths[kept], data.log.lengths))
    if ranker := model.networks.click_ranker:
        # One who has come back stays a user, but their vector was learnt from the erased events.
        whole = true_at(data.store.sizes == model.data.store.sizes[kept])
        new_rows = torch.full((len(model.users.ids),), -1).index_copy_(0, kept[whole], whole)
        model = replace(model, networks=replace(model.networks, click_ranker=ranker.with_users_at(new_rows)))
    return model.recounted(data, model.clock, CPU)
