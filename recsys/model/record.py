"""What a model remembers of its training. Plain data, saved in the manifest."""

from dataclasses import dataclass

OURS, RETRIEVAL, RERANKED = "recsys", "retrieval alone", "with re-ranking"
UNSTEERED = "without the rules"
CONTENT_RULE = "ridge regression on features"
EVERYBODY, REMINDERS, REPEATS, FIRST_TIME = "all", "reminders", "repeat items", "first-time items"
# These two are judged on lists of their own.
NEW_ITEMS_ALONE, NOT_RENEWED = "lists of new items alone", "lists that are not renewed"


@dataclass(frozen=True)
class Result:
    """One recommender's figures on one segment of the users or items."""

    recommender: str
    segment: str
    users: int
    ndcg: float
    recall: float
    hit_rate: float
    map: float
    coverage: float
    novelty: float
    # Our NDCG minus this one's, user by user, with its 95% interval.
    lead: float
    lead_low: float
    lead_high: float
    revenue: float | None = None  # per user: the value of the listed items that they then took


@dataclass(frozen=True)
class ClickResult:
    """One predictor's figures on the rows that were shown."""

    predictor: str
    rows: int
    auc: float | None  # None where every label is the same
    user_auc: float | None
    log_loss: float
    calibration_error: float
    # By tenth of the predictions, their mean and the share that was clicked.
    predicted: tuple[float, ...]
    observed: tuple[float, ...]


@dataclass(frozen=True)
class Evaluation:
    k: int
    window: str  # in words
    n_candidates: int
    candidate_recall: float
    results: tuple[Result, ...]
    clicks: tuple[ClickResult, ...] = ()
    goal: str | None = None  # in words, where the log has types

    @property
    def overall(self) -> list[Result]:
        return self.segment(EVERYBODY)

    def segment(self, name: str) -> list[Result]:
        return [result for result in self.results if result.segment == name]


@dataclass(frozen=True)
class TrainingRecord:
    learnt_until: int  # the model's clock when it was trained
    tower_steps: int
    tower_curve: tuple[float, ...]  # validation NDCG, check by check
    ranker_curve: tuple[float, ...] = ()  # held-out loss, from before training
    fields_helped: bool = False  # the fields, the CIN and CAN lowered that loss
    verdict: Evaluation | None = None  # None where the log was too small to hold a window out
