"""The names that exports give to columns and to events. The names themselves are in `vocabulary.toml`."""

import re
import tomllib
import unicodedata
from importlib.resources import files

from recsys.ingest.kinds import ACTIONS, Action
from recsys.ingest.tables import plain

VOCABULARY = tomllib.loads(files(__package__).joinpath("vocabulary.toml").read_text("utf-8"))


def _names(text: str) -> frozenset[str]:
    nouns = {key: words.split() for key, words in VOCABULARY["nouns"].items()}
    return frozenset(
        name.replace(f"{{{key}}}", noun)
        for name in text.split()
        for key in nouns
        if "{" not in name or f"{{{key}}}" in name
        for noun in nouns[key]
    )


def _by_action(section: str) -> dict[Action, frozenset[str]]:
    return {Action[name.upper()]: _names(text) for name, text in VOCABULARY["events"][section].items()}


SPELLINGS = {role: list(map(_names, groups)) for role, groups in VOCABULARY["roles"].items()}
HINTS = {role: _names(text) for role, text in VOCABULARY["hints"].items()}
WORDS = {topic: _names(text) for topic, text in (VOCABULARY["words"] | VOCABULARY["nouns"]).items()}
_BY_NAME = {name: action for action, names in _by_action("names").items() for name in names}
_BY_WORD, _CONVERSIONS = _by_action("words"), _by_action("conversions")
_NEUTRAL = _names(VOCABULARY["events"]["neutral"])
_INTENT_WORDS = {word for action in ACTIONS["intent"] for word in _BY_WORD[action]}


def words_of(name: str) -> set[str]:
    return set(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()))


def speaks_of(name: str, topic: str) -> bool:
    return not words_of(name).isdisjoint(WORDS[topic])


def is_personal(name: str) -> bool:
    """Whether a user's column of that name tells who they are: "reviewerName" does, and "plan_name" does not."""
    others = words_of(name.rpartition(".")[2]) - WORDS["personal"]
    return speaks_of(name, "personal") and others <= WORDS["user"] | WORDS["of_a_name"]


def action_named(name: str) -> Action:
    """An event with no type is a conversion, as in a log without types."""
    if not name:
        return Action.CONVERSION
    name = unicodedata.normalize("NFKC", name)
    if plain(name) in _BY_NAME:
        return _BY_NAME[plain(name)]
    words = words_of(name)
    for action, known in _BY_WORD.items():
        if words & known:
            return Action.UNDO_INTENT if action is Action.UNDO_CONVERSION and words & _INTENT_WORDS else action
    for action, known in _CONVERSIONS.items():
        if words & known and words <= known | _NEUTRAL:
            return action
    return Action.OTHER
