"""Reading the folders of earlier formats. Nothing else knows that there were any.

Each step turns one format into the next, in memory. The folder changes only when it is next saved to.
"""

from dataclasses import asdict, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from recsys.bundle.parts import Parts
from recsys.config import DataConfig
from recsys.data.ids import IdMap
from recsys.ingest.grading import EventType, Goal, Grading
from recsys.ingest.ids import fingerprints
from recsys.ingest.kinds import GRADES, Action, is_kind
from recsys.ingest.tables import matching, without
from recsys.ingest.times import NEVER
from recsys.parsing import parse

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


def migrated(format: int, facts: Any, parts: Parts) -> tuple[Any, Parts]:
    """A generation's facts and parts, as today's format has them."""
    for step in (_to_format_2,)[format - 1 :]:
        facts, parts = step(facts, parts)
    return facts, parts


def _to_format_2(facts: Any, parts: Parts) -> tuple[Any, Parts]:
    for old, new in _RENAMED_IN_2.items():
        parts = replace(parts, paths={part.replace(old, new): path for part, path in parts.paths.items()})
    facts, parts = _with_kinds(_with_signal_names(facts), parts)
    no_long_ids = dict.fromkeys(("users.long", "items.long"), IdMap.empty().long)
    prior = {"signals.click_rates.user_prior": np.array([0.7], np.float32)}
    added = no_long_ids | prior | _sessions(facts, parts) | _new_item_tables(parts)
    return facts, replace(parts, derived={**parts.derived, **added})


def _new_item_tables(parts: Parts) -> dict[str, Any]:
    """None of its signals reads these, so blanks serve until the next count."""
    popularity = parts.array("signals.popularity.signals")
    n_items = len(popularity)
    return {
        "items.listed": np.full(n_items, NEVER),
        "signals.popularity.signals": np.insert(popularity, [5, 5], 0, axis=1),  # the rates
        "signals.popularity.counts": np.zeros((n_items, 6), np.float32),
        "signals.popularity.ages": np.zeros(n_items, np.float32),
        "signals.covisitation.counts": np.zeros(n_items, np.float32),
        "signals.tower.has_events": np.ones(n_items, bool),
    }


def _sessions(facts: Any, parts: Parts) -> dict[str, Any]:
    """Format 1 kept no logins, and did not mark sessions. Any id that could be one is taken for one."""
    ids, columns = replace(IdMap.empty(), keys=parts.array("users.keys")), facts["schema"]["columns"]
    session = torch.zeros(len(ids), dtype=torch.long)
    if "session_id" in columns:
        text = ids.all_text()
        text = without(text, matching(text, r"^\d+$")) if "user_id" in columns else text
        session = fingerprints(pc.replace_substring_regex(text, "^session-", ""))
    return {
        "users.session": session.numpy(),
        **{f"logins.{name}": np.zeros(0, np.int64) for name in ("session", "order", "user")},
    }


def _with_kinds(facts: Any, parts: Parts) -> tuple[Any, Parts]:
    """Format 1 had grades and types, but no kinds. Every like stays its goal, and it hides what it hid."""
    schema, derived = facts["schema"], {}
    settings, types = parse(DataConfig, schema["settings"]), {}
    for name, grade in schema["grading"]["event_types"].items():
        found = EventType.named(name, settings)
        types[name] = replace(found, grade=grade if found.grade else 0.0)
    grading = Grading(event_types=types, goal=Goal(tuple(GRADES)))
    by_hash = torch.full((2**16,), Action.CONVERSION, dtype=torch.uint8)
    hashes = fingerprints(pa.array(list(types), pa.large_string())).short().long()
    by_hash[hashes] = torch.tensor([entry.action for entry in types.values()], dtype=torch.uint8)
    for stored in ("events.interactions", "events.unclicked", "events.anonymous"):
        grade, type_hash = (torch.from_numpy(parts.array(f"{stored}.{name}")) for name in ("log.grade", "details.type"))
        action = by_hash[type_hash.long()]
        counts = is_kind(action, *GRADES)
        if "rating" in schema["columns"]:
            is_rating = (type_hash == 0) & ("weight" not in schema["columns"])
            action[counts & is_rating] = Action.GOOD_RATING
            action[counts & (grade == 0)] = Action.REJECTION
            action[counts & (grade == 0) & is_rating] = Action.BAD_RATING
        elif "weight" in schema["columns"]:
            action[is_kind(action, "conversion") & (grade == 0)] = Action.UNDO_CONVERSION
        derived[f"{stored}.details.order_id"] = np.zeros(len(grade), np.int32)
        derived[f"{stored}.log.grade"] = (grade := grade * counts).numpy()
        derived[f"{stored}.log.code"] = grading.marked(action, grade, torch.zeros_like(counts)).numpy()
    schema = schema | {
        "grading": schema["grading"] | {name: asdict(grading)[name] for name in ("event_types", "goal")},
        "seen": "show" if schema["repeats"] else "hide",
        "has_funnel": False,
        "fits_click_priors": False,
    }
    return facts | {"schema": schema}, replace(parts, derived=derived)


def _with_signal_names(facts: Any) -> Any:
    """Format 1 knew its signals by their places. The names are spelt out, so that no later change can move them."""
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
        "catches_up": False,
    }
    counts = "count_0.5 count_0.08 count_2 count_ever activity n_users"
    layouts = {
        "signals.popularity": f"{popularity} rate_2 rate_ever {item_facts} {counts}".split(),
        "signals.tower": ["has_events"],
        "signals.covisitation": ["neighbours", "strengths", "counts"],
        "signals.factors": ["vectors"],
        "signals.click_rates": rates.split(),
    }
    return facts | {"plan": plan, "layouts": layouts}
