"""A rating's scale, and the values that mean "not rated"."""

import numpy as np
from numpy.typing import NDArray

from recsys.errors import AmbiguousInputError
from recsys.ingest.numbers import strict_numbers
from recsys.ingest.tables import Table

type Scale = tuple[float, float]
DISLIKED_SHARE_OF_SCALE = 0.3
LEAST_STARS = 4  # a shorter scale from 1 is as likely to be a strength: 1 for a click, 2 for a sale
LEAST_JUDGED, MOST_REJECTED, LEAST_UNRATED = 30, 0.5, 0.01  # ratings, and shares of them


def read_ratings(table: Table, column: str, scale: Scale | None) -> NDArray[np.float64]:
    """NaN for a row that is not rated: one outside a stated scale, or below 0 on a scale that is not."""
    ratings = strict_numbers(table.column(column), table.where(column), table.settings.decimal_mark)
    low, high = table.settings.rating_scale or (0 if scale and scale[0] >= 0 else -np.inf, np.inf)
    return np.where((ratings < low) | (ratings > high), np.nan, ratings)


def find_scale(table: Table, column: str) -> Scale | None:
    """None if all are the same."""
    if table.settings.rating_scale:
        return table.settings.rating_scale
    ratings = read_ratings(table, column, None)
    ratings = ratings[~np.isnan(ratings)]
    if ratings.max(initial=0) >= LEAST_STARS and (ratings[ratings < 0] == -1).all():
        ratings = ratings[ratings >= 0]
    if not len(ratings):
        return None
    low, high = map(float, np.quantile(ratings, [0.001, 0.999], method="nearest"))
    if low == high:
        return None
    scale = min(low, 1.0), high  # a log of only four and five stars holds no dislikes
    if len(ratings) >= LEAST_JUDGED:
        _ask_if_doubtful(table.where(column), column, ratings, scale)
    return scale


def _ask_if_doubtful(where: str, column: str, ratings: NDArray[np.float64], scale: Scale) -> None:
    low, high = scale
    if low == 0 and high >= LEAST_STARS:
        zeros, next_lowest = (ratings == 0).mean(), ratings[ratings > 0].min()
        if zeros > max((ratings == next_lowest).mean(), LEAST_UNRATED):
            lowest = min(next_lowest, 1)
            raise AmbiguousInputError(
                f'In {where}, {zeros:.0%} of the ratings are 0.\nIf that means "not rated", add '
                f"--rating-scale={lowest:g},{high:g}. If it is the worst rating, add --rating-scale=0,{high:g}.",
                rating_scale=[float(lowest), high],
            )
    rejected = (ratings <= low + DISLIKED_SHARE_OF_SCALE * (high - low)).mean()
    if rejected > MOST_REJECTED or (low == 1 and high < LEAST_STARS):
        role, meaning = ("label", "1 is a click and 0 is none") if scale == (0, 1) else ("weight", "all are likes")
        raise AmbiguousInputError(
            f"As ratings from {low:g} to {high:g}, {where} would make dislikes of {rejected:.0%} of its rows.\n"
            f'If {meaning}, add --column "{role}={column}". If they are dislikes, add --rating-scale={low:g},{high:g}.',
            rating_scale=[low, high],
        )
