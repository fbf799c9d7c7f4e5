import numpy as np
import pytest
from PIL import Image

from objdisc.data.sources import list_images
from objdisc.progress import ignore_progress
from objdisc.report import previews
from objdisc.report.assets import get_cluster_assets
from objdisc.report.previews import PreviewIndex, compute_preview_size, write_previews
from objdisc.report.regions import list_regions
from objdisc.report.summary import ReportSummary
from objdisc.run_store.completed_run import CompletedRun
from support.builders import save_image


@pytest.mark.parametrize(("preview_count", "expected"), [(0, 1024), (2500, 1024), (10_000, 512)])
def test_previews_shrink_to_keep_their_total_pixel_count(preview_count, expected):
    assert compute_preview_size(preview_count) == expected


def test_previews_are_a_downscaled_sample_of_the_readable_images(tmp_path, monkeypatch):
    monkeypatch.setattr(previews, "MAX_PREVIEW_COUNT", 3)
    for index in range(5):
        save_image(tmp_path / f"{index}.png", (2048, 64))
    images = dict(enumerate(list_images(tmp_path), 10))
    (tmp_path / "4.png").unlink()

    index = write_previews(images, tmp_path / "previews", ignore_progress)

    assert index.original_sizes == {10: (2048, 64), 12: (2048, 64)}
    assert {path.name for path in tmp_path.glob("previews/*.jpg")} == {"10.jpg", "12.jpg"}
    with Image.open(tmp_path / "previews/10.jpg") as preview:
        assert preview.size == (1024, 32)


def test_regions_of_sampled_run_cover_the_previews_and_the_sprite_sheets(golden_run):
    run = CompletedRun.load(golden_run)
    clusters = run.open_cluster_store()
    summary = get_cluster_assets(run).read_metadata(ReportSummary)

    tables = list_regions(clusters, summary, PreviewIndex(original_sizes={3: (1, 1)}), [])

    assert (np.concatenate(tables)[:, 0] == 3).sum() == (clusters.read_assignments().image_indices == 3).sum()
    for table, cluster in zip(tables, summary.clusters, strict=True):
        assert set(table[:, 0]) - {3} == set(cluster.crop_image_indices) - {3}
        assert ((table[:, 6] >= 0) & (table[:, 6] <= table[:, 5])).all()
