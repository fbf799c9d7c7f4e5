"""Driving the report in a browser, and writing reports of made-up clusters."""

from dataclasses import dataclass

import numpy as np

from objdisc.report.assets import AssetNames
from objdisc.report.html import ReportPage, render_page
from objdisc.report.previews import PreviewIndex
from objdisc.report.regions import format_regions_script
from objdisc.report.summary import ClusterEntry, ClusterGroup, ReportSummary, format_details_script
from objdisc.review.schema import read_review
from objdisc.review.state import ReviewState

MARKUP = '</script><img src=x onerror=alert(1)><!-- {{7*7}} & "é"'


@dataclass(frozen=True)
class SyntheticCluster:
    """A cluster with one region per image. Its nth region has the box (n, 2, n + 3, 4) and the score 0.9 - n / 200."""

    image_indices: range = range(1)
    known_class_name: str | None = None
    nearest_known_class: str | None = None
    unlisted_count: int = 0  # regions that the report's sample lacks


def write_synthetic_report(directory, clusters, file_names=None, **page_fields):
    """Write a report without pixels, in which each cluster of no known class is a group, and return its path."""
    image_count = max(cluster.image_indices.stop for cluster in clusters)
    entries = [
        ClusterEntry(
            known_class_name=cluster.known_class_name,
            region_count=len(cluster.image_indices) + cluster.unlisted_count,
            image_count=len(cluster.image_indices),
            crop_image_indices=[cluster.image_indices[0]],
            typical_count=1,
            nearest_known_class=cluster.nearest_known_class,
            known_class_probability=0.5 if cluster.nearest_known_class else 0,
            similar_ids=[],
            map_position=(cluster_id / len(clusters), 0.5),
        )
        for cluster_id, cluster in enumerate(clusters)
    ]
    groups = [
        ClusterGroup(cluster_ids=[cluster_id], image_count=entry.image_count)
        for cluster_id, entry in enumerate(entries)
        if entry.known_class_name is None
    ]
    default_fields = {
        "title": "run",
        "version": "a",
        "first_clustering_digest": "b",
        "asset_names": AssetNames(".", ".", "."),
        "summary": ReportSummary(image_count=image_count, clustering_digest="b", groups=groups, clusters=entries),
        "region_count": sum(entry.region_count for entry in entries),
        "skipped_image_count": 0,
        "review_state": ReviewState(),
        "split_origins": {},
        "suggestions": None,
        "evaluations": (),
    }
    image_indices = [list(cluster.image_indices) for cluster in clusters]
    tables = [
        np.array([[image_index, n, 2, n + 3, 4, 900 - 5 * n, 500 - n] for n, image_index in enumerate(indices)])
        for indices in image_indices
    ]
    file_names = file_names or [f"{index:03}.jpg" for index in range(image_count)]
    previews = PreviewIndex(original_sizes=dict.fromkeys(range(image_count), (200, 100)))
    (directory / "names.js").write_text(
        format_details_script(file_names, image_indices, [[[0, 2, 3, 4]]] * len(tables))
    )
    (directory / "regions.js").write_text(format_regions_script(tables, previews))
    (directory / "index.html").write_text(render_page(ReportPage(**default_fields | page_fields)), encoding="utf-8")
    return directory / "index.html"


def open_view(page, report_path, view=""):
    page.goto(f"{report_path.as_uri()}#{view}")
    page.evaluate("new Promise(requestAnimationFrame)")  # `goto` returns before the hashchange event


def click_button(page, name):
    page.get_by_role("button", name=name, exact=True).first.click()


def tick_card(page, title):
    page.get_by_label(f"Select {title}", exact=True).check()


def enter_name(page, name):
    page.get_by_label("Name", exact=True).fill(name)
    page.keyboard.press("Enter")


def download_review(page, path):
    with page.expect_download() as download:
        click_button(page, "Save review")
    download.value.save_as(path)
    return path


def read_saved_review(page, directory):
    return read_review(download_review(page, directory / "review.yaml"))


def assert_images_decode(page):
    urls = "[...document.querySelectorAll('img, image')].map((image) => image.src ?? image.href.baseVal)"
    assert page.evaluate(f"Promise.all({urls}.map((src) => Object.assign(new Image(), {{ src }}).decode()))")
