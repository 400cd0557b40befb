"""The circumstances of an event or a request: named columns, the time of day and the weekday."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from recsys.data.features import Feature, Features, FeatureSet
from recsys.ingest.times import DAY, HOUR
from recsys.tensors.keys import pair_key, split_key
from recsys.tensors.ragged import true_at

WEEKDAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
CLOCK_FEATURES = (
    Feature("hour", "number", 2, quantiles=tuple(float(hour) for hour in range(0, 25, 3))),
    Feature("weekday", "category", 1, vocabulary=WEEKDAYS, rarity=(1.0,) * len(WEEKDAYS)),
)
LEAST_CLOCK_GAIN = 0.05  # nats per event
CLOCK_SAMPLE = 500_000
UNKNOWN_SHARE = 0.3  # of the examples to learn from, so that a request may leave its context out


def _weekday(times: Tensor) -> Tensor:
    return (times // DAY + 3) % 7  # 1970 began on a Thursday


def clock_columns(times: Tensor) -> dict[str, pa.Array]:
    """By the log's own clock: UTC, or local time if its times have no zone."""
    return {
        "hour": pa.array((times % DAY).numpy() / HOUR),
        "weekday": pa.array(WEEKDAYS, pa.large_string()).take(_weekday(times).numpy()),
    }


def encode_context(
    features: FeatureSet, columns: Mapping[str, pa.Array], times: Tensor | None, n_rows: int
) -> Features:
    """A named column of the same name comes before the clock."""
    follows_clock = times is not None and any(feature in CLOCK_FEATURES for feature in features.features)
    clock = clock_columns(times) if times is not None and follows_clock else {}
    return features.encode({**clock, **columns}, n_rows)


def partly_unknown(features: FeatureSet, context: Features) -> tuple[Features, Tensor]:
    """The context with some of it left out at random, and the mask [rows, features] of what was."""
    draws = torch.rand(len(context.tokens), 1 + len(features), device=context.tokens.device)
    hidden = (draws[:, :1] < UNKNOWN_SHARE) | (draws[:, 1:] < UNKNOWN_SHARE * (len(features) > 1))
    return features.hiding(context, hidden), hidden


def taste_follows_the_clock(user: Tensor, item: Tensor, time: Tensor, liked: Tensor) -> bool:
    """Whether the hour or the weekday predicts what other users take, in later weeks. `liked` marks their events."""
    step = int(liked.count_nonzero()) // CLOCK_SAMPLE + 1
    sample = true_at(liked & ((user >> 1).add_(item).remainder_(step) == 0))
    user, item, time = user[sample], item[sample], time[sample]
    if len(time) < 1000:
        return False
    early = time <= time.median()
    # One user's habits, or one item's launch day, must not pass for a rhythm.
    learn, check = early & (user % 2 == 0), ~early & (user % 2 == 1)
    periods = (time % DAY // (6 * HOUR), (_weekday(time) >= 5).long())
    return any(_gain(item, period, user, learn, check) > LEAST_CLOCK_GAIN for period in periods)


def _gain(item: Tensor, period: Tensor, user: Tensor, learn: Tensor, check: Tensor) -> float:
    """How much better an event's period is predicted from its item than without it."""
    if not learn.any() or not check.any():
        return 0.0
    cells = split_key(pair_key(user, item * 4 + period)[learn].unique())[1]
    counts = torch.bincount(cells, minlength=4 * (int(item.max()) + 1)).view(-1, 4).double()
    overall = (counts.sum(dim=0) + 1) / (counts.sum() + 4)
    by_item = (counts + 5 * overall) / (counts.sum(dim=1, keepdim=True) + 5)
    return float(np.log((by_item / overall)[item[check], period[check]].numpy()).mean())
