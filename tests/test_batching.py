"""Requests that wait together are answered together, and each gets what it would get alone."""

import random

import pytest
from conftest import BRIEF, train

import recsys
from recsys.data.synthetic_funnel import make_funnel
from recsys.server.answers import Answerer, attempt
from recsys.server.bodies import NewEvents, Predict, Recommend, Similar
from recsys.server.events import store_events

SESSIONS = ("kept", "claimed", "live", "shared", "unheard", 5)


@pytest.fixture(scope="module")
def answerer(tmp_path_factory):
    shop, folder = make_funnel(200, 40, 1000), tmp_path_factory.mktemp("batching")
    events = shop.events.astype({"user_id": "Int64"}).assign(session_id=None)
    own = events.index[events.event_type == "view"]
    events.loc[own[:8], ["user_id", "session_id"]] = None, "kept"
    events.loc[own[8:16], ["user_id", "session_id"]] = None, "claimed"
    events.loc[own[-1], "session_id"] = "claimed"
    train(events, shop.items, shop.users.assign(age=shop.users.user_id % 50 + 18), BRIEF).save(folder)
    recommender, items = recsys.load(folder), shop.items.item_id.tolist()
    live = [
        {"session_id": session, "item_id": item}
        for session, item in zip(("live", "shared", "kept"), items, strict=False)
    ]
    live += [{"session_id": "shared", "user_id": 3}, {"session_id": "shared", "item_id": items[9]}]
    live += [{"user_id": 4, "item_id": items[7]}]
    assert store_events(recommender, [NewEvents.model_validate(live)])[0]["stored"] == len(live)
    return Answerer(recommender, recommender.live.latest(), recommender.users)


def random_request(draw, items, feature):
    def entry():
        fields = draw.choice([{}, {"event_type": "view"}, {"event_type": "sniff"}, {"timestamp": 1_735_700_000}])
        fields = draw.choice([fields, fields, {"timestamp": 1_735_700_000_000}, {"timestamp": "2025-01-09"}])
        return {"item_id": draw.choice(items)} | fields

    if draw.random() < 0.1:
        return Similar(item_id=draw.choice(items[-6:]), k=draw.choice([3, 4]))
    if draw.random() < 0.2:
        pairs = [
            {"user_id": draw.choice([3, 4, 9999]), "item_id": draw.choice(items)} for _ in range(draw.randint(1, 3))
        ]
        return Predict(pairs=pairs)
    histories = [None, None, [], draw.sample(items, 3), draw.sample(items, 1), [entry()], [draw.choice(items), entry()]]
    return Recommend(
        user_id=draw.choice([None, None, None, 3, "3", 4, draw.randint(5, 200), draw.randint(5, 200), "stranger"]),
        session_id=draw.choice([None, draw.choice(SESSIONS)]),
        history=draw.choice(histories),
        features=draw.choice([None, None, None, {feature: draw.randint(18, 70)}]),
    )


def assert_same(together, alone):
    assert together["notes"] == alone["notes"]
    assert together["items"] == [row | {"score": pytest.approx(row["score"], abs=1e-3)} for row in alone["items"]]


@pytest.mark.parametrize("seed", range(2))
def test_each_request_of_a_batch_gets_its_own_answer(answerer, seed, monkeypatch):
    draw, model = random.Random(seed), answerer.engine.model
    items = [*model.items.ids.all_text().to_pylist()[:20], "unheard-of", "nor-this"]
    questions = [random_request(draw, items, "age") for _ in range(150)]
    alone = [attempt(answerer.alone, question) for question in questions]
    assert not [answer for answer in alone if isinstance(answer, Exception)]
    singles, answer_alone = [], Answerer.alone
    monkeypatch.setattr(Answerer, "alone", lambda self, question: singles.append(1) or answer_alone(self, question))
    for together, wanted in zip(answerer.all(questions, lambda size: None), alone, strict=True):
        assert_same(together, wanted)
    assert len(singles) < len(questions) / 2


def test_a_faulty_request_fails_alone(answerer):
    questions = [Recommend(history=[{"item_id": "x", "timestamp": time}]) for time in ("2025-01-09", "2025-13-45")]
    fine, faulty = answerer.all(questions, lambda size: None)
    assert len(fine["items"]) == 10 and "is not a time" in str(faulty)
