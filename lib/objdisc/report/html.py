"""Rendering of `index.html`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import jinja2
import numpy as np

import objdisc
from objdisc.evaluation.discovery_metrics import PurityCoverageCurve
from objdisc.evaluation.evaluator import EvaluationResult
from objdisc.report.assets import AssetNames
from objdisc.report.regions import REGIONS_SCRIPT_NAME
from objdisc.report.summary import DETAILS_SCRIPT_NAME, ReportSummary
from objdisc.review.schema import MAX_NAME_LENGTH, REVIEW_FORMAT
from objdisc.review.state import ReviewState
from objdisc.review.suggestions import Suggestions
from objdisc.structures.arrays import sample_evenly

MAX_CURVE_POINTS = 300


@dataclass(frozen=True, kw_only=True)
class ReportPage:
    """Everything that `index.html` shows. The page's script applies names, merges and rejections to the summary."""

    title: str
    version: str  # identifies the run's results
    first_clustering_digest: str  # keys the pending edits in localStorage, since no review or addition changes it
    asset_names: AssetNames
    summary: ReportSummary
    region_count: int
    skipped_image_count: int
    review_state: ReviewState
    split_origins: Mapping[int, int]  # the id of a part -> the id of the cluster that it was split from
    suggestions: Suggestions | None
    evaluations: Sequence[EvaluationResult]  # none, this run's, or this run's and that of a run to compare with
    scoring_error: str | None = None  # why the scores could not be computed again

    @property
    def reported_cluster_count(self) -> int:
        return len(self.summary.clusters) - len(self.review_state.merged) - len(self.review_state.rejected)


def render_page(page: ReportPage) -> str:
    """Return the HTML of the report, with its CSS and scripts inlined."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("objdisc.report"), autoescape=True, undefined=jinja2.StrictUndefined
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    environment.filters.update(format_curve_points=_format_curve_points, format_number=_format_number)
    return environment.get_template("index.html").render(
        page=page,
        package_version=objdisc.__version__,
        review_format=REVIEW_FORMAT,
        max_name_length=MAX_NAME_LENGTH,
        details_script_name=DETAILS_SCRIPT_NAME,
        regions_script_name=REGIONS_SCRIPT_NAME,
    )


def _format_curve_points(curve: PurityCoverageCurve, axis_limit: float) -> str:
    """Return the `points` of an SVG polyline in a 100 x 100 box. The line starts at zero coverage."""
    indices = sample_evenly(len(curve.purity), MAX_CURVE_POINTS)
    xs = 100 * curve.coverage[indices] / axis_limit
    ys = 100 * (1 - curve.purity[indices])
    return " ".join(f"{x:.2f},{y:.2f}" for x, y in zip(np.r_[0 * xs[:1], xs], np.r_[ys[:1], ys], strict=True))


def _format_number(value: float) -> str:
    """Format an integer as a count, and a float as a percentage."""
    return f"{value:,}" if isinstance(value, int) else f"{value:.1%}"
