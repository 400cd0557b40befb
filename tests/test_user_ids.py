"""The click ranker's vector for each user."""

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import BRIEF, TINY, train
from safetensors.torch import load_file

import recsys
from recsys.ranking.user_ids import UserIds

N_USERS = 40


def rows(count, seed):
    """Half of the users click on a phone, and the others at a desk. No count by user, item or context shows that."""
    random = np.random.default_rng(seed)
    user, on_phone = random.integers(N_USERS, size=count), random.random(count) < 0.5
    chance = np.where(on_phone == (user % 2 == 0), 0.8, 0.2)
    time = pd.Timestamp("2025-01-01") + pd.to_timedelta(random.uniform(0, 60, count), "D").round("s")
    table = {"user_id": user, "item_id": random.integers(30, size=count), "timestamp": time}
    return pd.DataFrame(table).assign(device=np.where(on_phone, "phone", "desk"), label=random.random(count) < chance)


@pytest.fixture(scope="module")
def trained():
    config = {**BRIEF, "ranker": {**TINY["ranker"], "max_epochs": 20}}
    return train(rows(6000, 0), config=config, columns={"context": "device"}, repeats=True)


def lead_of_phones(model, users):
    pairs = pd.DataFrame({"user_id": users, "item_id": 1})
    on_phone, at_desk = (model.predict(pairs, context={"device": device}).score for device in ("phone", "desk"))
    return on_phone - at_desk


def test_what_only_the_id_tells_is_learnt_and_a_stranger_gets_the_average(trained):
    assert lead_of_phones(trained, range(0, N_USERS, 2)).min() > 0.2
    assert lead_of_phones(trained, range(1, N_USERS, 2)).max() < -0.2
    assert abs(lead_of_phones(trained, [9999])[0]) < 0.2


def test_forgetting_removes_the_vector_from_the_folder_and_leaves_the_others_theirs(trained, tmp_path):
    trained.save(tmp_path)
    model, table = recsys.load(tmp_path), trained.model.networks.click_ranker.user_ids
    vector = table(trained.users.find(2).rows).detach()

    def is_stored():
        tensors = (tensor for path in tmp_path.rglob("*.safetensors") for tensor in load_file(path).values())
        return any(vector.numpy().tobytes() in tensor.numpy().tobytes() for tensor in tensors)

    assert is_stored()
    model.update(forget_users=[2])
    model.update(rows(50, 1).assign(user_id=[777, 888] * 25))
    model.save(tmp_path)
    model, others = recsys.load(tmp_path), [user for user in range(N_USERS) if user != 2]
    assert not is_stored()
    kept = model.model.networks.click_ranker.user_ids
    assert torch.equal(kept(model.users.find(others).rows), table(trained.users.find(others).rows))
    assert torch.equal(kept(model.users.find([2, 777]).rows), table(torch.tensor([-1, -1])))


@pytest.mark.parametrize("new_rows", [[0, 1, -1, 2, 3, 4], [-1] * 6, [0, -1, 1, 2, 3, -1]])
def test_vectors_follow_their_users_to_new_rows(new_rows):
    ids, new_rows = UserIds(4, 3, 1.0), torch.tensor(new_rows)
    ids.users[1:] = torch.tensor([1, 2, 5])
    before, shared = ids(torch.arange(6)), ids(torch.tensor([-1]))
    assert (before == shared).all(dim=1).tolist() == [True, False, False, True, True, False]
    ids.renumber(new_rows)
    assert torch.equal(ids(new_rows), torch.where(new_rows[:, None] < 0, shared, before))
