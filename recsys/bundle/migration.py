"""Reading the manifests of earlier formats. Nothing else knows that there were any.

Each step turns one format's manifest into the next one's, in memory. The folder changes only when it is next saved to.
"""

from collections.abc import Mapping
from typing import Any, TypeVar

File = TypeVar("File")

_RENAMED_IN_2 = {
    "events.taken.": "events.interactions.",
    "events.passed.": "events.unclicked.",
    ".marks.": ".details.",
    "taught.learnt": "id_rows.in_tower",
    "taught.ranker_row": "id_rows.ranker",
    "taught.click_row": "id_rows.click_ranker",
    "taught.lengths": "users.trained_lengths",
    "state.factors": "signals.factors.vectors",
    "state.audience.covisitation.": "signals.covisitation.",
    "state.audience.": "signals.popularity.",
    "state.click_rates.": "signals.click_rates.",
}


def migrated(format: int, facts: Any, files: Mapping[str, File]) -> tuple[Any, dict[str, File]]:
    """A manifest's facts and files, as today's format has them."""
    files = dict(files)
    for step in (_to_format_2,)[format - 1 :]:
        facts, files = step(facts, files)
    return facts, files


def _to_format_2(facts: Any, files: dict[str, File]) -> tuple[Any, dict[str, File]]:
    """Format 1 knew its signals by their places. The names are spelt out, so that no later change can move them."""
    for old, new in _RENAMED_IN_2.items():
        files = {part.replace(old, new): file for part, file in files.items()}
    schema = facts["schema"]
    repeats, labelled, features = (
        schema["repeats"],
        "label" in schema["columns"],
        schema["items"]["features"]["features"],
    )
    n_fields = min(len(features), 8)
    fields = [features[at * len(features) // n_fields]["name"] for at in range(n_fields)]
    ages = [
        f"ages.{entry['name']}" for entry in features if entry["type"] == "date" and "timestamp" in schema["columns"]
    ]

    def of(group: str, names: str) -> list[str]:
        return [f"{group}.{name}" for name in names.split()]

    def by_field(group: str, names: str) -> list[str]:
        return [f"{name}[{field}]" for field in fields for name in of(group, names)]

    popularity = "users_0.5 users_0.08 users_2 users_ever is_new"
    item_facts = "first_age last_age user_activity"
    item_facts += " return_share visits returning_0.5 returning_2 adoption_share interval" * repeats
    closeness = "taste_0.3 taste_4 taste_100 closest_latest further_of_last_two"
    blend = [
        "tower.score",
        *of("popularity", popularity),
        *of("covisitation", "follows_0.2 follows_2 follows_12 near_0.2 near_2 near_12"),
        *of("own_items", "is_own count_4 count_16 count_1 basket_share_4 period_share_4") * repeats,
    ]
    pair = [
        *blend,
        *of("retrieval", "blend_gap tower_gap"),
        *of("popularity", item_facts),
        *of("tower", closeness),
        *of("factors", closeness),
        *by_field("attributes", "shared_0.3 shared_4 shared_100"),
        *ages,
        *of("own_items", "overdue basket_share_1 basket_share_16 period_share_1 period_share_16") * repeats,
        *of("own_items", "visits last_age first_age interval last_interval baskets_skipped") * repeats,
    ]
    user = [
        *of("activity", "events_0.25 events_2 events_ever baskets_0.25 baskets_2 baskets_ever last_age is_new"),
        *of("popularity", "trending_taste_0.3 trending_taste_4 trending_taste_100"),
        *of("popularity", "lifetime_taste_0.3 lifetime_taste_4 lifetime_taste_100"),
        *of("own_items", "repeat_share") * repeats,
    ]
    rates = "item_logit certainty by_attributes by_attributes_if_uncertain mean_user_logit shift_0.15 shift_0.02"
    rates += " showings_ever showings_0.15 showings_0.02 taste_2 taste_6 taste_16"
    click_pair = [
        *of("click_rates", rates),
        *by_field("click_rates", "surprise_4 surprise_1000 click_share_4 click_share_1000"),
        *of("click_rates", "own_showings own_clicks own_surprise"),
        *ages,
    ]
    click_user = [
        *of("click_rates", "user_logit user_surprise_4 user_surprise_1000 user_showings_4 user_showings_1000"),
        *of("click_rates", "user_clicks_4 user_clicks_1000 user_is_new"),
    ]
    plan = {
        "sources": ["trending", "covisitation", "tower", *["repeat"] * repeats],
        "lists": {"blend": blend, "pair": pair, "user": user},
        "clicks": {"pair": click_pair, "user": click_user} if labelled else {},
    }
    layouts = {
        "signals.popularity": f"{popularity} {item_facts}".split(),
        "signals.covisitation": ["neighbours", "strengths"],
        "signals.factors": ["vectors"],
        "signals.click_rates": rates.split(),
    }
    return facts | {"plan": plan, "layouts": layouts}, files
