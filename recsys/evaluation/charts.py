"""The report's charts, as HTML and inline SVG."""

from collections.abc import Sequence
from html import escape

from recsys.model.record import OURS, ClickResult, Result


def bars(results: Sequence[Result]) -> str:
    """NDCG by recommender."""
    longest = max(result.ndcg for result in results) or 1
    rows = (
        f'<span>{escape(result.recommender)}</span><span class="track"><span class="bar'
        f'{" ours" * (result.recommender == OURS)}" style="width:{result.ndcg / longest:.1%}"></span></span>'
        f'<span class="figure">{result.ndcg:.4f}</span>'
        for result in results
    )
    return f'<div class="bars">{"".join(rows)}</div>'


def intervals(results: Sequence[Result]) -> str:
    """Our lead over each recommender, with its interval, around a line at zero."""
    low, high = (min(0, *(result.lead_low for result in results)), max(0, *(result.lead_high for result in results)))

    def place(value: float) -> str:
        return f"{0.03 + 0.94 * (value - low) / (high - low or 1):.1%}"

    rows = (
        f'<span>{escape(result.recommender)}</span><svg height="22" width="100%" role="img" '
        f'aria-label="{result.lead_low:+.4f} to {result.lead_high:+.4f}">'
        f'<line class="axis" x1="{place(0)}" x2="{place(0)}" y2="22"/>'
        f'<line class="curve" x1="{place(result.lead_low)}" x2="{place(result.lead_high)}" y1="11" y2="11"/>'
        f'<circle cx="{place(result.lead)}" cy="11" r="4"/></svg><span class="figure">{result.lead:+.4f}</span>'
        for result in results
    )
    return f'<div class="bars">{"".join(rows)}</div>'


def calibration(result: ClickResult) -> str:
    top = max(*result.predicted, *result.observed) * 1.05 or 1
    points = [(52 + 298 * x / top, 206 - 200 * y / top) for x, y in zip(result.predicted, result.observed, strict=True)]
    return (
        f'<svg viewBox="0 0 360 230" style="max-width:28rem" role="img" '
        f'aria-label="Calibration error {result.calibration_error:.4f}">'
        '<path class="axis" d="M52 6V206H350"/><path class="axis" stroke-dasharray="3" d="M52 206L350 6"/>'
        + "".join(f'<circle cx="{x:.1f}" cy="{y:.1f}" r="4"/>' for x, y in points)
        + f'<text x="47" y="14" text-anchor="end">{top:.2f}</text><text x="47" y="110" text-anchor="end">clicked</text>'
        '<text x="47" y="218" text-anchor="end">0</text><text x="200" y="222" text-anchor="middle">predicted</text>'
        f'<text x="350" y="222" text-anchor="end">{top:.2f}</text></svg>'
    )


def curve(values: Sequence[float], chosen: float, first_step: int, step_name: str) -> str:
    """A learning curve, with a dot on the point that was kept."""
    low, high = min(values), max(values)
    points = [
        (56 + 290 * step / max(len(values) - 1, 1), 130 - 120 * (value - low) / (high - low or 1))
        for step, value in enumerate(values)
    ]
    x, y = points[values.index(chosen)]
    return (
        f'<svg viewBox="0 0 360 160" role="img" aria-label="From {values[0]:.4f} to {chosen:.4f}">'
        '<path class="axis" d="M52 6V136H350"/>'
        f'<polyline class="curve" points="{" ".join(f"{x:.1f},{y:.1f}" for x, y in points)}"/>'
        f'<circle cx="{x:.1f}" cy="{y:.1f}" r="4"/>'
        f'<text x="47" y="14" text-anchor="end">{high:.3f}</text>'
        f'<text x="47" y="134" text-anchor="end">{low:.3f}</text>'
        f'<text x="56" y="152">{first_step}</text><text x="200" y="152" text-anchor="middle">{step_name}</text>'
        f'<text x="350" y="152" text-anchor="end">{first_step + len(values) - 1}</text></svg>'
    )
