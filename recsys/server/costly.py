"""Costly requests, which another process answers one by one. In a thread, they would hold the interpreter's lock."""

import gc
import json
from collections.abc import Sequence, Sized

import pyarrow as pa
from pydantic import ValidationError
from pydantic_core import to_json

from recsys.api.recommender import Recommender, load_version
from recsys.bundle.folder import Generation, ModelFolder
from recsys.child import ChildEndedError, in_child
from recsys.errors import InputError, RetryableError, reporting_memory
from recsys.model.model import Model
from recsys.server.answers import Answerer, Question
from recsys.server.batcher import Batcher
from recsys.server.bodies import Audience, Filtered, NewEvents, NewItems, Predict, Rank, Recommend, Similar, first_fault
from recsys.server.current import CurrentModel
from recsys.server.events import store_events, store_new_items

MAX_CHEAP_BYTES = 2**14  # a larger body is not even parsed by the server's own process
MAX_CHEAP_CANDIDATES = 500
MAX_CHEAP_RULES = 4  # each reads every item, unless the same ones were used lately
LARGE_CATALOGUE = 20_000  # reading all of it is no longer cheap
RULE_COST, TIER_COST = 10, 3  # times that of a plain list; under a cap, a short one searches again
MAX_WAIT_SECONDS, NICENESS = 30.0, 10

type Sent = Question | NewEvents | NewItems
type CostlyJob = tuple[type[Sent], bytes]


def is_costly(question: Question, model: Model) -> bool:
    match question:
        case Audience() | Recommend(explain=True):
            return True
        case Rank():
            return len(question.item_ids) > MAX_CHEAP_CANDIDATES or _count(question.boost) > MAX_CHEAP_RULES
        case Predict():
            return _is_costly_prediction(question, model)
        case Recommend():
            return _are_costly_lists(question, _count(question.user_ids), model)
        case _:
            return _are_costly_lists(question, _count(question.item_ids) * isinstance(question, Similar), model)


def _is_costly_prediction(question: Predict, model: Model) -> bool:
    n_users, items = len({pair.user_id for pair in question.pairs}), [str(pair.item_id) for pair in question.pairs]
    if max(n_users - 1, 0) * model.config.ranker.candidates + len(items) > MAX_CHEAP_CANDIDATES:
        return True
    return len(model.items) > LARGE_CATALOGUE and bool(
        (model.items.ids.rows(pa.array(items, pa.large_string())) < 0).any()
    )


def _are_costly_lists(question: Filtered, n_lists: int, model: Model) -> bool:
    depth, breadth, rules = question.depth, model.config.ranker.candidates, model.config.rules
    # A list that is longer than the first tier is made of whole tiers.
    candidates = depth * (TIER_COST if depth > breadth else 1) + max(n_lists - 1, 0) * max(depth, breadth)
    is_steered = any(
        getattr(given, name) for given in (question, rules) for name in ("max_per", "diversity", "explore")
    )
    n_rules = sum(map(_count, (question.max_per, question.where, question.boost)))
    return candidates * (RULE_COST if is_steered else 1) > MAX_CHEAP_CANDIDATES or n_rules > MAX_CHEAP_RULES


def _count(rules: Sized | None) -> int:
    return 1 if isinstance(rules, str) else len(rules or ())


def reads_the_catalogue(question: Filtered, model: Model) -> bool:
    """Whether its rules, if they are new, take longer to prepare than its list does."""
    has_ids = bool(question.exclude_items) or question.only_items is not None
    return bool(question.where or question.max_per or question.boost or question.value or question.explore) or (
        has_ids and len(model.items) > LARGE_CATALOGUE
    )


class CostlyLane:
    """Its process starts with the first such request, and again if it was killed."""

    def __init__(self, current: CurrentModel) -> None:
        self.current = current
        self.batcher: Batcher[CostlyJob, bytes] = Batcher(self._answers, largest=1, max_wait=MAX_WAIT_SECONDS)
        self._helper: Helper | None = None

    async def ask(self, kind: type[Sent], body: bytes) -> bytes:
        """JSON, in and out."""
        return await self.batcher.ask((kind, body))

    def _answers(self, jobs: Sequence[CostlyJob]) -> list[bytes]:
        recommender = self.current.recommender
        assert recommender.origin.generation
        try:
            if self._helper is None:
                self._helper = in_child(Helper, self.current.folder, self.current.device, niceness=NICENESS)
            return [self._helper.answer(recommender.origin.generation, recommender.live.place, *job) for job in jobs]
        except ChildEndedError:
            self._helper = None
            raise


class Helper:
    """In the other process. It maps the model's files, so that most of its memory is the system's cache."""

    def __init__(self, folder: ModelFolder, device: str) -> None:
        self.folder, self.device = folder, device
        self.recommender: Recommender | None = None
        gc.freeze()

    @reporting_memory()
    def answer(self, generation: Generation, place: int, kind: type[Sent], body: bytes) -> bytes:
        """As the server itself would: from that version, with the journal up to that place."""
        try:
            question = kind.model_validate(json.loads(body))
        except ValidationError as error:
            raise InputError(first_fault(error.errors()[0]["loc"], error.errors()[0]["msg"])) from None
        except (ValueError, RecursionError):
            raise InputError("the body: JSON decode error") from None
        recommender = self._opened(generation)
        if isinstance(question, NewItems):
            return to_json(store_new_items(recommender, question))
        if isinstance(question, NewEvents):
            if isinstance(stored := store_events(recommender, [question])[0], Exception):
                raise stored
            return to_json(stored)
        return to_json(Answerer(recommender, recommender.live.until(place), recommender.users).alone(question))

    def _opened(self, generation: Generation) -> Recommender:
        if not self.recommender or self.recommender.id != generation.id:
            try:
                self.recommender = load_version(self.folder, generation, self.device, verify=True)
            except InputError as error:  # no fault of the request
                raise RetryableError(f"A request of this size needs the model's files: {error}") from None
        return self.recommender
