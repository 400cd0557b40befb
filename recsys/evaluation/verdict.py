"""An evaluation in plain words."""

from recsys.model.record import (
    CONTENT_RULE,
    EVERYBODY,
    FIRST_TIME,
    NEW_ITEMS_ALONE,
    NOT_RENEWED,
    OURS,
    REMINDERS,
    REPEATS,
    RERANKED,
    RETRIEVAL,
    UNSTEERED,
    ClickResult,
    Evaluation,
    Result,
)

LEAST_USERS = 100  # with fewer, an interval that assumes a normal mean cannot be trusted
CLICK_HEADER = ("", "AUC", "per-user AUC", "log loss", "calibration error")


def baselines(evaluation: Evaluation, segment: str = EVERYBODY) -> list[Result]:
    ours = (OURS, UNSTEERED, RETRIEVAL, RERANKED)
    return [result for result in evaluation.segment(segment) if result.recommender not in ours]


def standing(result: Result) -> str:
    """Where we stand against this recommender. Only an interval that excludes zero settles it."""
    if result.recommender == OURS:
        return ""
    return "ahead" if result.lead_low > 0 else "behind" if result.lead_high < 0 else "no clear difference"


def losses(evaluation: Evaluation | None, segment: str = EVERYBODY) -> list[str]:
    """The baselines that clearly win."""
    return (
        [result.recommender for result in baselines(evaluation, segment) if standing(result) == "behind"]
        if evaluation
        else []
    )


def own_and_new(evaluation: Evaluation) -> list[str]:
    """The segments of a user's own items and of those new to them, where lists hold both."""
    return [name for name in (REMINDERS, REPEATS, FIRST_TIME) if evaluation.segment(name)]


def conclusion(evaluation: Evaluation | None) -> str:
    if evaluation is None:
        return "The log is too small to hold events out, so there is no verdict."
    ours, rivals = evaluation.overall[0], baselines(evaluation)
    strongest = max(rivals, key=lambda result: result.ndcg)
    if lost := losses(evaluation):
        sentence = f"Not worth deploying: recsys loses to {' and '.join(lost)}."
    elif level := [result.recommender for result in rivals if standing(result) != "ahead"]:
        sentence = (
            f"Not proven: nothing beats the baselines. The gap to {' and '.join(level)} could be chance, "
            f"with {ours.users:,} users to judge by."
        )
    elif ours.users < LEAST_USERS:
        sentence = (
            f"Not proven: recsys leads, but {ours.users:,} users are too few to judge by. It takes {LEAST_USERS}."
        )
    else:
        sentence = "Worth deploying: recsys beats every baseline."
        if strongest.ndcg:
            sentence += f" It leads the strongest, {strongest.recommender}, by {ours.ndcg / strongest.ndcg - 1:.0%}."
    for segment in own_and_new(evaluation):
        if not lost and (beaten := losses(evaluation, segment)):
            sentence += f" On {segment} alone, it is behind {' and '.join(beaten)}."
    if any(result.recommender == RERANKED for result in evaluation.overall):
        sentence += " Re-ranking did not help here, so lists keep retrieval's order."
    return sentence


def side_lines(evaluation: Evaluation) -> list[str]:
    """A sentence on each kind of request that was judged apart."""
    openings = {
        NEW_ITEMS_ALONE: "New items (a fifth of the catalogue, with their events hidden, ranked alone)",
        NOT_RENEWED: "Lists that are made once and left for the whole window",
    }
    lines = [
        _cost(evaluation.overall[0], plain, evaluation.k)
        for plain in evaluation.overall
        if plain.recommender == UNSTEERED
    ]
    for segment, opening in openings.items():
        if rivals := baselines(evaluation, segment):
            ours, strongest = evaluation.segment(segment)[0], max(rivals, key=lambda result: result.ndcg)
            rival = next((result for result in rivals if result.recommender == CONTENT_RULE), strongest)
            lines.append(
                f"{opening}: NDCG@{evaluation.k} {ours.ndcg:.4f}, against {rival.ndcg:.4f} for {rival.recommender} "
                f"({standing(rival)}, {ours.users:,} users)."
            )
    return lines


def _cost(ours: Result, plain: Result, k: int) -> str:
    words = f"The rules take NDCG@{k} from {plain.ndcg:.4f} to {ours.ndcg:.4f}"
    if ours.revenue is None or plain.revenue is None:
        return f"{words}."
    return f"{words}, and the revenue from listed items from {plain.revenue:,.2f} to {ours.revenue:,.2f} a user."


def click_row(result: ClickResult) -> list[str]:
    figures = (result.auc, result.user_auc, result.log_loss, result.calibration_error)
    return [result.predictor, *("" if value is None else f"{value:.4f}" for value in figures)]


def candidate_recall(evaluation: Evaluation) -> str:
    return f"The {evaluation.n_candidates} candidates held {evaluation.candidate_recall:.1%} of a user's next items."
