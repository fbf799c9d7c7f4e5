"""The report's views, navigation and layout, opened from disk in Chromium."""

import shutil
from collections import defaultdict

import numpy as np
from playwright.sync_api import expect

from objdisc.evaluation.discovery_metrics import DiscoveryCurves, PurityCoverageCurve
from objdisc.evaluation.evaluator import ClassResult, ClusterLabel, EvaluationResult, score_files
from objdisc.evaluation.ground_truth import GroundTruth
from objdisc.report.builder import get_report_path
from objdisc.review.schema import RegionExclusion
from objdisc.review.state import ReviewState
from objdisc.run_store.completed_run import CompletedRun
from support.cli import invoke_cli
from support.report_pages import (
    MARKUP,
    SyntheticCluster,
    assert_images_decode,
    click_button,
    enter_name,
    open_view,
    read_saved_review,
    tick_card,
    write_synthetic_report,
)


def make_evaluation(class_name):
    empty_curve = PurityCoverageCurve(np.zeros(0), np.zeros(0))
    result = ClassResult(class_name, is_known=True, object_count=1, coverage=0.0, cluster_count=0, best_cluster=None)
    return EvaluationResult(
        name=class_name,
        image_count=1,
        scores=defaultdict(int),
        curves=DiscoveryCurves(empty_curve, empty_curve),
        classes=[result],
        cluster_labels={0: ClusterLabel(class_name, 1)},
    )


def test_first_view_lists_unreviewed_groups_by_rank(report_path, page):
    open_view(page, report_path)

    expect(page.locator("header")).to_contain_text("7 clusters of 56 regions in 16 images")
    expect(page.locator(".card b")).to_have_text(["No. 1", "No. 2", "No. 3", "No. 4", "No. 6"])  # No. 5 is cluster 2
    expect(page.locator(".card span").first).to_have_text("2 clusters · the rest reviewed")
    assert_images_decode(page)
    page.locator(".card").first.click()
    expect(page.locator(".card b")).to_have_text(["Cluster 0", "Cluster 8"])


def test_cluster_view_shows_every_region(report_path, page):
    cluster_ids = CompletedRun.load(report_path.parents[1]).discovery_table.cluster_ids
    open_view(page, report_path)

    page.locator(".card", has_text="No. 6").click()

    expect(page.locator("h2")).to_have_text("Cluster 7")
    expect(page.locator("h3")).to_have_text(["Regions", "In their images", "Similar clusters"])
    expect(page.locator(".tile")).to_have_count((cluster_ids == 7).sum().item())
    expect(page.locator(".tile svg").first).to_be_visible()  # it has more regions than its sprite sheet
    expect(page.locator("main")).not_to_contain_text("sample")
    assert_images_decode(page)


def test_gallery_pages_through_regions_in_chosen_order(page, tmp_path):
    open_view(page, write_synthetic_report(tmp_path, [SyntheticCluster(range(70))]), "cluster/0")
    file_names = [f"{index:03}.jpg" for index in range(70)]

    expect(page.locator(".tile span")).to_have_text(file_names[:60])
    click_button(page, "Next")
    expect(page.locator(".tile span")).to_have_text(file_names[60:])
    page.get_by_label("Order").select_option("Lowest score first")
    expect(page.locator(".tile span")).to_have_text(file_names[::-1][:60])


def test_crop_opens_its_image_with_all_boxes_and_names(report_path, page):
    run = CompletedRun.load(report_path.parents[1])
    open_view(page, report_path, "cluster/4")

    page.locator(".tile button").first.click()

    file_name = page.locator("dialog h3").text_content()
    image = next(image for image in run.manifest if image.name == file_name)
    table = run.discovery_table[np.array(run.discovery_table.image_ids) == image.id]
    expect(page.locator("dialog .box")).to_have_count(len(table))
    assert len(table) > 1
    expect(page.locator("dialog .highlighted")).to_have_text("=nut")
    image_bounds = page.locator("dialog img").bounding_box()
    box_bounds = page.locator("dialog .highlighted").bounding_box()
    x, y = box_bounds["x"] - image_bounds["x"], box_bounds["y"] - image_bounds["y"]
    box = np.array([x, y, x + box_bounds["width"], y + box_bounds["height"]]) * image.read().width
    assert np.abs(table.boxes[table.cluster_ids == 4] - box / image_bounds["width"]).max(axis=1).min() < 1
    assert_images_decode(page)
    page.keyboard.press("Escape")
    expect(page.locator(".tile button").first).to_be_focused()


def test_double_click_on_card_only_opens_cluster(report_path, page):
    open_view(page, report_path)
    bounds = page.locator(".card", has_text="No. 2").bounding_box()

    page.mouse.move(bounds["x"] + 40, bounds["y"] + bounds["height"] - 40)
    for click_count in (1, 2):
        page.mouse.down(click_count=click_count)
        page.mouse.up(click_count=click_count)
        expect(page.locator(".tile:hover")).to_have_count(1)

    expect(page.locator("dialog")).to_be_hidden()
    expect(page.locator(":checked:is(input)")).to_have_count(0)
    expect(page.locator("#edit-count")).to_have_text("0 edits")


def test_new_view_starts_at_top_and_back_restores_scroll_position(page, tmp_path):
    open_view(page, write_synthetic_report(tmp_path, [SyntheticCluster()] * 40))
    page.evaluate("scrollTo(0, 400)")

    for navigate, title in (
        (lambda: page.keyboard.type("/j"), "“j”"),
        (page.get_by_role("link", name="Map").click, "Map"),
    ):
        navigate()
        expect(page.locator("h2")).to_have_text(title)
        assert page.evaluate("scrollY") == 0
        page.go_back()
        expect(page.locator("h2")).to_have_text("What is new")
        assert page.evaluate("scrollY") == 400


def test_merged_cluster_counts_distinct_images_of_all_parts(page, tmp_path):
    clusters = [SyntheticCluster(range(3)), SyntheticCluster(range(3, 10)), SyntheticCluster(range(2))]
    report_path = write_synthetic_report(tmp_path, clusters, review_state=ReviewState(merged={1: 0, 2: 0}))

    open_view(page, report_path, "review")
    expect(page.locator(".card p span")).to_have_text("10 images")
    open_view(page, report_path, "cluster/0")
    expect(page.locator(".description").first).to_contain_text("12 regions in 10 images")


def test_parts_of_split_link_to_each_other(report_path, page):
    open_view(page, report_path, "cluster/0")

    for title in ("Cluster 8", "Cluster 0"):
        page.locator(".parts a").click()
        expect(page.locator("h2")).to_have_text(title)


def test_map_marker_opens_cluster_view(report_path, page):
    open_view(page, report_path, "map")

    expect(page.locator("circle")).to_have_count(8)
    page.locator("circle").last.click()

    expect(page.locator("h2")).to_have_text("Cluster 0")


def test_search_says_why_each_cluster_matches(report_path, page):
    open_view(page, report_path, "cluster/3")
    enter_name(page, "walnut")

    for query, expected in {
        "cluster 8": {"Cluster 8": "cluster number"},
        "WALNUT": {"Cluster 3": "pending name “walnut”"},
        "nut": {"Cluster 3": "pending name “walnut”", "=nut": "name “=nut”"},
        "flow": {"Cluster 1": "suggested name “flower”"},
    }.items():
        page.get_by_label("Search").fill(query)
        expect(page.locator(".card b")).to_have_text(list(expected))
        expect(page.locator(".card small:first-of-type")).to_have_text([f"Matches the {x}" for x in expected.values()])


def test_search_for_number_finds_that_cluster_first_and_only_whole_numbers(page, tmp_path):
    clusters = [SyntheticCluster(range(index + 5, index + 6)) for index in range(30)]

    open_view(page, write_synthetic_report(tmp_path, clusters), "search/7")

    expect(page.locator(".card b")).to_have_text(["Cluster 7", "Cluster 2"])
    expect(page.locator(".card small").last).to_have_text("Matches the file “007.jpg”")


def test_classes_view_lists_known_and_pending_classes_by_size(page, tmp_path):
    clusters = [
        SyntheticCluster(range(2), "ball", "ball"),
        SyntheticCluster(range(1, 5)),
        SyntheticCluster(range(3), "tile", "ball"),
        SyntheticCluster(),
    ]
    report_path = write_synthetic_report(tmp_path, clusters)
    open_view(page, report_path, "classes")
    expect(page.locator(".card b")).to_have_text(["tile", "ball"])

    open_view(page, report_path, "cluster/1")
    enter_name(page, "Ball")
    page.get_by_role("link", name="Classes", exact=True).click()

    expect(page.locator(".description")).to_contain_text("2 named classes and 1 unnamed cluster")
    expect(page.locator(".card p span")).to_have_text(["6 regions in 5 images", "3 regions in 3 images"])
    page.locator(".card", has_text="tile").click()
    expect(page.locator(".description").first).to_contain_text("Nearest known: ball (50%) · Known class, cluster 2")


def test_page_omits_absent_nearest_known_class(page, tmp_path):
    open_view(page, write_synthetic_report(tmp_path, [SyntheticCluster()] * 2))

    expect(page.locator(".card")).to_have_count(2)
    expect(page.locator(".card small")).to_have_count(0)
    page.locator(".card").first.click()
    expect(page.locator(".description").first).to_have_text("1 region in 1 image · In group 1")


def test_scores_view_compares_two_runs(golden_run, golden_images, page, tmp_path):
    truth_path = golden_images / "truth/discovery.json"
    ground_truth = GroundTruth.read(truth_path)
    objects = ground_truth.objects
    perfect_run = shutil.copytree(golden_run, tmp_path / "perfect-run")
    lines = [
        ",".join(map(str, [ground_truth.images[image_index].id, *box, class_index]))
        for image_index, box, class_index in zip(
            objects.image_indices, objects.boxes, objects.class_indices, strict=True
        )
    ]
    (perfect_run / "discovery.csv").write_text("\n".join(["image_id,x1,y1,x2,y2,cluster_id", *lines, ""]))
    expected_scores = [
        score_files(run / "discovery.csv", truth_path, known_class_names=["ball"]) for run in (golden_run, perfect_run)
    ]

    invoke_cli("report", golden_run, "--truth", truth_path, "--compare", perfect_run, "--known", "ball")

    open_view(page, get_report_path(golden_run), "scores")
    expect(page.locator("polyline")).to_have_count(4)
    for label, key in (("Novel AuC", "novel_auc"), ("Strict AuC", "strict_auc"), ("Ranking score", "ranking_score")):
        assert 0 < expected_scores[0][key] < expected_scores[1][key]
        expected_texts = [f"{scores[key]:.1%}" for scores in expected_scores]
        expect(page.locator("tr", has_text=label).locator("td")).to_have_text(expected_texts)
    novel_table, known_table = page.locator(".class-results").all()
    expect(novel_table.locator("tbody tr")).to_have_count(len(set(objects.class_indices)) - 1)
    expect(known_table.locator("tbody th")).to_have_text(["ball"])
    for label in page.locator(".scores tbody th").all_text_contents():
        expect(page.locator(f"dt:text-is('{label}') + dd")).not_to_be_empty()

    (tmp_path / "review.yaml").write_text("reject: [7]")
    invoke_cli("review", golden_run, tmp_path / "review.yaml")

    page.reload()
    scores = score_files(golden_run / "discovery.csv", truth_path, known_class_names=["ball"])
    assert scores["clusters"] == expected_scores[0]["clusters"] - 1
    expected_texts = [str(scores["clusters"]), str(expected_scores[1]["clusters"])]
    expect(page.locator(".scores tr:has(th:text-is('Clusters')) td")).to_have_text(expected_texts)


def test_thousands_of_clusters_are_paginated(page, tmp_path):
    clusters = [*[SyntheticCluster()] * 3999, SyntheticCluster(range(1, 2))]
    open_view(page, write_synthetic_report(tmp_path, clusters, ["common.jpg", "rare.jpg"]))

    expect(page.locator(".card")).to_have_count(30)
    page.get_by_role("button", name="Show more").click()
    expect(page.locator(".card")).to_have_count(90)
    page.get_by_label("Search").fill("rare")
    expect(page.locator(".card b")).to_have_text(["Cluster 3999"])


def test_narrow_screen_keeps_text_readable_and_bars_small(page, tmp_path):
    page.set_viewport_size({"width": 390, "height": 800})
    report_path = write_synthetic_report(
        tmp_path, [SyntheticCluster()] * 9, evaluations=[make_evaluation("toothbrush")]
    )
    find_faults = """() => {
        const findAll = (selector, isFaulty) => [...document.querySelectorAll(selector)].filter(isFaulty);
        const getHeight = (element) => element.getBoundingClientRect().height;
        function breaksWord(element) {
            const range = document.createRange();
            range.selectNodeContents(element);
            return range.getClientRects().length > element.textContent.split(" ").length;
        }
        return [
            findAll("html", (element) => element.scrollWidth > innerWidth),
            findAll("#toolbar", (element) => getHeight(element) > 100),
            findAll("nav a, th", breaksWord),
            findAll("svg text", (element) => getHeight(element) < 11),
        ].flat().map((element) => element.cloneNode().outerHTML);
    }"""

    for view in ("new", "pass", "review", "map", "scores", "cluster/0"):
        open_view(page, report_path, view)
        assert page.evaluate(find_faults) == [], view
    page.evaluate("scrollTo(0, 300)")
    expect(page.locator("header")).not_to_be_in_viewport()


def test_focus_is_visible_and_survives_back_and_actions(report_path, page):
    open_view(page, report_path)
    card = page.locator(".card").nth(1)
    for _ in range(3):
        page.keyboard.press("Tab")
    expect(card).to_have_css("outline-style", "solid")

    page.keyboard.press("Enter")
    expect(page.locator("h2", has_text="Cluster")).to_be_focused()
    page.go_back()
    expect(card.locator("a")).to_be_focused()

    for key in ("Tab", "Space", "n"):
        page.keyboard.press(key)
    expect(page.get_by_label("Name", exact=True)).to_be_focused()
    page.keyboard.type("bolt\n")
    expect(card.locator("mark")).to_have_text("Name “bolt”")
    expect(card.get_by_role("checkbox")).to_be_focused()


def test_checkbox_is_light_with_dark_edge_in_dark_mode(report_path, page):
    page.emulate_media(color_scheme="dark")

    open_view(page, report_path)

    checkbox = page.get_by_role("checkbox").first
    expect(checkbox).to_have_css("appearance", "none")
    expect(checkbox).to_have_css("background-color", "rgb(255, 255, 255)")
    expect(checkbox).to_have_css("box-shadow", "rgb(0, 0, 0) 0px 0px 0px 1.5px")


def test_ticks_survive_opening_another_cluster_and_do_not_act_there(report_path, page):
    open_view(page, report_path)
    for title in ("No. 2", "No. 3"):
        tick_card(page, title)

    page.locator(".card", has_text="No. 6").click()
    expect(page.locator("#selection-label")).to_have_text("Cluster 7")
    page.go_back()

    expect(page.locator(".card:has(:checked) b")).to_have_text(["No. 2", "No. 3"])


def test_markup_in_names_stays_text(page, tmp_path):
    clusters = [SyntheticCluster(range(1), MARKUP, MARKUP), SyntheticCluster()]
    report_path = write_synthetic_report(
        tmp_path, clusters, [MARKUP], title=MARKUP, evaluations=[make_evaluation(MARKUP)]
    )

    selectors = {
        "cluster/0": "h1, h2, figcaption span",
        "classes": ".card b",
        "map": "svg text >> nth=0",
        "scores": ".class-results tbody th",
    }
    for view, selector in selectors.items():
        open_view(page, report_path, view)
        expect(page.locator(selector).last).to_have_text(MARKUP)
        assert set(page.locator(selector).all_text_contents()) == {MARKUP}

    open_view(page, report_path, "cluster/1")
    page.locator(".tile input").check()
    click_button(page, "Drop")
    enter_name(page, MARKUP)
    review = read_saved_review(page, tmp_path)
    assert review.names == {1: MARKUP}
    assert review.drop == [RegionExclusion(cluster=1, image=MARKUP, box=(0, 2, 3, 4))]
