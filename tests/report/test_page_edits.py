"""Making a review in the report, in Chromium, and applying it."""

from collections import Counter

import pytest
from playwright.sync_api import expect

from objdisc.report.builder import get_report_path, write_report
from objdisc.review.suggestions import Suggestion, Suggestions
from objdisc.run_store.completed_run import CompletedRun
from objdisc.run_store.directory import RunDirectory
from support.cli import invoke_cli
from support.report_pages import (
    SyntheticCluster,
    assert_images_decode,
    click_button,
    download_review,
    enter_name,
    open_view,
    read_saved_review,
    tick_card,
    write_synthetic_report,
)


@pytest.fixture
def run_page_path(golden_run, reporter):
    """Like `report_path`, in a run that the test may modify."""
    write_report(RunDirectory(golden_run), reporter)
    return get_report_path(golden_run)


def make_cluster_edits(page, report_path):
    """Merge, split, reject and name clusters of the golden run."""
    for cluster_id in (1, 3):
        open_view(page, report_path, f"search/cluster {cluster_id}")
        tick_card(page, f"Cluster {cluster_id}")
    click_button(page, "Merge")
    for cluster_id, action in ((7, "Split in two"), (6, "Reject")):
        open_view(page, report_path, f"cluster/{cluster_id}")
        click_button(page, action)
    open_view(page, report_path, "cluster/3")
    enter_name(page, "no")


def apply_saved_review(page, run_path):
    result = invoke_cli("review", run_path, download_review(page, run_path.parent / "review.yaml"))
    page.reload()
    return result


def count_regions(run_path):
    return Counter(CompletedRun.load(run_path).discovery_table.cluster_ids.tolist())


def test_applied_edits_leave_the_page_and_later_ones_stay_unsaved(golden_run, run_page_path, page, tmp_path):
    make_cluster_edits(page, run_page_path)
    open_view(page, run_page_path, "cluster/0")
    page.locator(".tile input").last.check()
    click_button(page, "Drop")
    open_view(page, run_page_path, "cluster/8")
    click_button(page, "Reject")
    page.reload()
    open_view(page, run_page_path, "review")
    page.locator("li", has_text="Cluster 8").get_by_role("button", name="Undo").click()
    review_path = download_review(page, tmp_path / "review.yaml")
    page.reload()
    expect(page.locator("#edit-count")).to_have_text("5 edits, saved")
    open_view(page, run_page_path, "classes")
    expected_classes = page.locator(".card p").all_text_contents()
    for cluster_id, name in ((8, "bolt"), (0, "gear")):
        open_view(page, run_page_path, f"cluster/{cluster_id}")
        enter_name(page, name)

    invoke_cli("review", golden_run, review_path)

    review_state = RunDirectory(golden_run).read_record().review_state
    assert review_state.names == {4: "=nut", 3: "no"}
    assert review_state.merged == {5: 4, 1: 3}
    assert review_state.rejected == [2, 6]
    assert review_state.parts == {0: 2, 7: 2}
    assert [exclusion.cluster for exclusion in review_state.dropped] == [1, 0]
    page.reload()
    open_view(page, run_page_path, "review")
    expect(page.locator("header")).to_contain_text("6 clusters")
    expect(page.locator(".card b")).to_have_text(["no", "=nut", "Cluster 2", "Cluster 6"])
    expect(page.locator("#edit-count")).to_have_text("2 edits, 2 unsaved")
    expect(page.locator("li span")).to_have_text(["Cluster 8 Name “bolt”", "Cluster 0 Name “gear”"])
    expect(page.locator("li mark")).to_have_text(["Unsaved"] * 2)
    for _ in range(2):
        click_button(page, "Undo")
    open_view(page, run_page_path, "classes")
    expect(page.locator(".card p")).to_have_text(expected_classes)
    open_view(page, run_page_path, "cluster/9")
    expect(page.locator(".parts a")).to_have_text(["Cluster 7"])
    assert_images_decode(page)


def test_restore_separates_renamed_clusters_of_one_name(golden_run, run_page_path, page):
    open_view(page, run_page_path, "cluster/1")
    for title in ("Cluster 3", "Cluster 6"):
        tick_card(page, title)
    enter_name(page, "gear")
    apply_saved_review(page, golden_run)
    enter_name(page, "cog")
    result = apply_saved_review(page, golden_run)

    lines = [line.split() for line in result.stdout.splitlines()]
    assert "Named classes: 2. Unnamed clusters: 3." in result.stdout
    assert ["cog", "1", str(count_regions(golden_run)[1])] in [line[:3] for line in lines]
    assert "Found" not in result.stdout
    assert "leaderboard" not in result.stdout

    click_button(page, "Restore")
    apply_saved_review(page, golden_run)

    review_state = RunDirectory(golden_run).read_record().review_state
    assert (review_state.merged, review_state.names) == ({5: 4}, {4: "=nut", 1: "cog"})
    expect(page.locator("#edit-count")).to_have_text("0 edits")


def test_region_edits_are_applied_as_the_page_shows_them(golden_run, run_page_path, page):
    expected = count_regions(golden_run)
    open_view(page, run_page_path, "cluster/3")
    click_button(page, "Select page")
    page.keyboard.press("d")
    expect(page.locator(".description mark")).to_have_text("Reject: every region is dropped")
    open_view(page, run_page_path, "cluster/7")
    for index in (0, 1):
        page.locator(".tile input").nth(index).check()
    enter_name(page, "=NUT")
    median_score = sorted(page.locator(".tile b").all_text_contents())[expected[7] // 2]
    page.get_by_label("Score cut-off").fill(str(float(median_score)))
    click_button(page, "Drop them")
    drop_count = page.locator(".tile mark", has_text="Dropped").count()

    apply_saved_review(page, golden_run)

    assert drop_count > 0
    expected.update({3: -expected[3], 4: 2, 7: -2 - drop_count})
    assert count_regions(golden_run) == expected
    record = RunDirectory(golden_run).read_record()
    assert record.review_state.rejected == [2, 3]
    assert record.stages.train.retrained_cluster_ids == [4, 7]
    expect(page.locator(".tile")).to_have_count(expected[7])
    expect(page.locator("#edit-count")).to_have_text("0 edits")


def test_pending_edits_from_page_of_release_0_6_are_kept(golden_run, reporter, page, tmp_path):
    report_path = get_report_path(golden_run)
    make_cluster_edits(page, report_path)
    open_view(page, report_path, "cluster/0")
    page.get_by_label("Drop this crop").last.click()
    expected = read_saved_review(page, tmp_path)

    write_report(RunDirectory(golden_run), reporter)
    for _ in range(2):
        page.reload()

    expect(page.locator("#edit-count")).to_have_text("5 edits, 5 unsaved")
    expect(page.locator(".tile.removed")).to_have_count(1)
    assert read_saved_review(page, tmp_path) == expected


def test_merge_in_cluster_view_includes_open_cluster(report_path, page, tmp_path):
    open_view(page, report_path, "cluster/1")
    for title in ("Cluster 3", "Cluster 6"):
        tick_card(page, title)

    click_button(page, "Merge")

    assert read_saved_review(page, tmp_path).merge == [[1, 3, 6]]


def test_suggested_name_is_accepted_and_names_are_removed(report_path, page, tmp_path):
    open_view(page, report_path, "cluster/1")
    expect(page.locator(".description").first).to_contain_text("Suggested: flower (16%)")
    enter_name(page, "")
    assert read_saved_review(page, tmp_path).names == {1: "flower"}

    for cluster_id in (1, 4):  # a pending name, and an applied one
        open_view(page, report_path, f"cluster/{cluster_id}")
        click_button(page, "Remove name")

    assert read_saved_review(page, tmp_path).names == {4: ""}


def test_regions_are_selected_by_drag_and_shift_and_kept_again(page, tmp_path):
    open_view(page, write_synthetic_report(tmp_path, [SyntheticCluster(range(70))]), "cluster/0")
    tiles = page.locator(".tile")
    column_count = page.locator(".gallery").evaluate("(grid) => getComputedStyle(grid).gridTemplateColumns").count("px")

    tiles.nth(1).drag_to(tiles.nth(column_count + 2))
    tiles.nth(58).get_by_role("checkbox").check()
    click_button(page, "Next")
    tiles.nth(1).click(modifiers=["Shift"])
    click_button(page, "Drop")
    tiles.nth(0).get_by_role("checkbox").check()
    click_button(page, "Keep")

    dropped_indices = [exclusion.box[0] for exclusion in read_saved_review(page, tmp_path).drop]
    assert dropped_indices == [1, 2, column_count + 1, column_count + 2, 58, 59, 61]


def test_sampled_cluster_says_so_and_previews_score_cutoff(page, tmp_path):
    open_view(page, write_synthetic_report(tmp_path, [SyntheticCluster(range(40), unlisted_count=360)]), "cluster/0")
    expect(page.locator("strong")).to_contain_text("a sample: 40 of 400 regions")

    page.get_by_label("Score cut-off").fill("0.75")

    expect(page.locator("output")).to_have_text("About 90 regions under 0.75")
    expect(page.locator(".tile.removed span")).to_have_text([f"{index:03}.jpg" for index in range(39, 30, -1)])
    click_button(page, "Drop them")
    assert read_saved_review(page, tmp_path).min_score == {0: 0.75}


def test_invalid_name_or_move_target_makes_no_edit(report_path, page):
    open_view(page, report_path, "cluster/7")

    enter_name(page, "cluster-3")
    expect(page.locator("#name-input:invalid")).to_be_focused()
    page.locator(".tile input").first.check()
    for target in ("zebra", "99", "2"):  # cluster 2 is rejected
        enter_name(page, target)
        expect(page.locator("#name-input:invalid")).to_be_focused()

    expect(page.locator("#edit-count")).to_have_text("0 edits")


def test_fast_pass_takes_one_key_per_cluster(page, tmp_path):
    clusters = {index: Suggestion(name=f"name {index}", confidence=0.5, is_confident=True) for index in range(7)}
    suggestions = Suggestions(model="model", clustering="b", clusters=clusters)
    open_view(page, write_synthetic_report(tmp_path, [SyntheticCluster()] * 7, suggestions=suggestions), "pass")

    page.keyboard.type("axm")  # the merge skips the rejected cluster
    page.keyboard.type("nxmas\n")  # letters in a name are no commands
    page.reload()
    expect(page.locator("h2")).to_have_text("Fast pass: 5 of 7")
    for key in ("x", "ArrowLeft", "Enter", "ArrowRight", "x"):
        page.keyboard.press(key)

    expect(page.locator(".description")).to_contain_text("You have decided 6 of 7")
    review = read_saved_review(page, tmp_path)
    assert review.names == {0: "name 0", 3: "xmas", 4: "name 4"}
    assert (review.merge, review.reject) == ([[0, 2]], [1, 6])
