import numpy as np
import pandas as pd
import pytest
import torch
from conftest import train

import recsys
from recsys.evaluation import metrics
from recsys.evaluation.compare import paired_interval


@pytest.fixture(scope="module")
def split(shop):
    late = shop.events.timestamp > shop.events.timestamp.quantile(0.9)
    titled = shop.items.assign(title="<script>alert(1)</script> " + shop.items.title)
    return train(shop.events[~late], titled), shop.events[~late], shop.events[late]


def overall(evaluation):
    return {result.recommender: result for result in evaluation.overall}


def plain_ndcg(lists, later):
    liked, listed = later.groupby("user_id").item_id.agg(set), lists.groupby("user_id").item_id.agg(list)
    gain = [
        sum(1 / np.log2(at + 2) for at, item in enumerate(listed.get(user, [])) if item in items)
        for user, items in liked.items()
    ]
    return np.mean(np.array(gain) / [sum(1 / np.log2(at + 2) for at in range(min(len(items), 10))) for items in liked])


def test_metrics_match_a_case_worked_by_hand():
    hits, counts = torch.tensor([[False, True, True], [False] * 3]), torch.tensor([4, 1])
    assert metrics.ndcg(hits, counts).tolist() == pytest.approx([(0.63093 + 0.5) / 2.13093, 0], abs=1e-5)
    assert metrics.recall(hits, counts).tolist() == [0.5, 0]
    assert metrics.hit_rate(hits, counts).tolist() == [1, 0]
    assert metrics.average_precision(hits, counts).tolist() == pytest.approx([(1 / 2 + 2 / 3) / 4, 0])
    assert paired_interval(torch.tensor([1.0, 2.0, 3.0])) == pytest.approx((2, 2 - 2.4841, 2 + 2.4841), abs=1e-4)


def test_evaluate_judges_the_lists_that_users_get(split):
    model, _, later = split
    extra = pd.DataFrame({"user_id": [9999, later.user_id.iloc[0]], "item_id": ["P000", "unheard of"]})
    later = pd.concat([later, extra.assign(timestamp=later.timestamp.max())])
    lists, evaluation = model.recommend(later.user_id), model.evaluate(later)
    assert overall(evaluation)["recsys"].ndcg == pytest.approx(plain_ndcg(lists, later), abs=1e-6)
    assert overall(evaluation)["recsys"].coverage == pytest.approx(lists.item_id.nunique() / 150)
    assert {"new users", "known users", "new items", "known items"} < {result.segment for result in evaluation.results}


def test_someone_elses_lists_are_judged_by_their_rank(split):
    model, _, later = split
    lists = model.recommend(later.user_id.unique()[::2], rerank=False)
    shuffled = lists.drop(columns="score").sample(frac=1, random_state=0)
    assert overall(model.evaluate(later, recommendations=shuffled))["supplied lists"].ndcg == pytest.approx(
        plain_ndcg(lists, later), abs=1e-6
    )


@pytest.mark.parametrize("timed", [True, False])
def test_training_events_are_refused(split, habitual, habitual_events, timed):
    model, earlier, later = split
    for judged, events in ((model, pd.concat([earlier.tail(100), later])), (habitual, habitual_events)):
        with pytest.raises(recsys.RefusedError, match="trained on"):
            judged.evaluate(events if timed else events.drop(columns="timestamp"))


def test_histories_are_cut_where_the_window_starts(split):
    _, earlier, later = split
    misdated = later.drop_duplicates("user_id").head(3)
    model = train(pd.concat([earlier, misdated.assign(timestamp=pd.Timestamp("2099-01-01"))]))
    # Left in the histories, those items would count as seen, and no list could hold them.
    assert overall(model.evaluate(misdated, k=150))["recsys"].recall == 1


def test_own_habits_are_a_baseline_where_users_repeat(habitual):
    results = {(result.recommender, result.segment): result.ndcg for result in habitual.verdict.results}
    assert results["own habits", "repeat items"] > 2 * results["recent popularity", "repeat items"]


def test_the_report_holds_histories_only_when_asked_and_escapes_them(split, tmp_path):
    model, path = split[0], tmp_path / "report.html"
    model.write_report(path)
    assert "<svg" in path.read_text() and "alert" not in path.read_text() and "http:" not in path.read_text()
    model.write_report(path, examples=2)
    assert "&lt;script&gt;alert" in path.read_text() and "<script" not in path.read_text()
    path.write_text("<p>my own page</p>")
    with pytest.raises(recsys.RefusedError):
        model.write_report(path)
