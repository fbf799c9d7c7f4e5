import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from objdisc.ops.tiling import MAX_PANORAMA_TILE_COUNT, compute_panorama_tiles, compute_quadrant_tiles, find_cut_boxes

SIDES = st.integers(1, 30_000)


@pytest.mark.parametrize("size", [(1, 1), (640, 480), (1920, 1080), (500, 1000)])
def test_ordinary_image_is_one_tile(size):
    assert compute_panorama_tiles(torch.tensor(size).float()).tolist() == [[0, 0, *size]]


@given(SIDES, SIDES)
def test_panorama_tiles_are_inside_the_image_and_overlap_by_half(width, height):
    size = torch.tensor([width, height]).float()

    whole_image, *tiles = compute_panorama_tiles(size)

    assert whole_image.tolist() == [0, 0, width, height]
    assert bool(tiles) == (max(width, height) > 2 * min(width, height))
    assert len(tiles) <= MAX_PANORAMA_TILE_COUNT
    if tiles:
        starts, ends = torch.stack(tiles).split(2, dim=1)
        assert starts[0].tolist() == [0, 0]
        assert ends[-1].tolist() == [width, height]
        assert (starts.diff(dim=0) <= (ends - starts)[0] / 2 + 1).all()


@given(st.integers(200, 30_000), st.integers(200, 30_000), st.floats(0, 0.85), st.floats(0, 0.85))
def test_small_box_is_uncut_in_some_quadrant(width, height, x, y):
    size = torch.tensor([width, height]).float()
    box = torch.tensor([x, y, x + 0.15, y + 0.15]) * size.repeat(2)

    is_cut = find_cut_boxes(box.expand(4, 1, 4), compute_quadrant_tiles(size), size.expand(4, 2))

    assert not is_cut.all()


def test_only_inner_tile_edges_cut_boxes():
    tiles = torch.tensor([[0.0, 0, 100, 100], [50, 0, 150, 100]])
    boxes = torch.tensor([[[0.0, 0, 60, 100], [60, 10, 100, 50]], [[50, 10, 70, 50], [60, 0, 150, 100]]])

    assert find_cut_boxes(boxes, tiles, torch.tensor([[150.0, 100]] * 2)).tolist() == [[False, True], [True, False]]
