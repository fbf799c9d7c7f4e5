from hypothesis import given
from hypothesis import strategies as st

from objdisc.data.images import FileVersion, ImageRecord
from objdisc.data.splits import select_validation_images


def make_images(content_ids):
    """Return images by index. Those with equal content ids are copies."""
    return {
        index: ImageRecord(f"{index}.jpg", f"/{index}.jpg", 1, 0, FileVersion(f"/original-{content_id}.jpg", 1, 0))
        for index, content_id in enumerate(content_ids)
    }


@given(
    st.lists(st.tuples(st.integers(0, 20), st.sets(st.integers(0, 5), min_size=1, max_size=3)), max_size=30),
    st.floats(0, 0.99),
)
def test_every_class_is_trained_on_and_copies_stay_together(entries, fraction):
    images = make_images(content_id for content_id, _ in entries)
    class_ids = dict(enumerate(class_ids for _, class_ids in entries))

    validation = select_validation_images(images, class_ids, fraction)

    training = images.keys() - validation
    assert set().union(*map(class_ids.get, training)) == set().union(*class_ids.values())
    assert {images[index].identity for index in training}.isdisjoint(images[index].identity for index in validation)


@given(st.integers(2, 200), st.floats(0.001, 0.5))
def test_split_has_the_requested_size_and_at_least_one_image(count, fraction):
    images = make_images(range(count))

    assert len(select_validation_images(images, dict.fromkeys(images, (0,)), fraction)) == max(
        1, round(count * fraction)
    )


@given(st.integers(2, 200))
def test_added_image_moves_at_most_one_other(count):
    before, after = (
        select_validation_images(make_images(range(size)), dict.fromkeys(range(size), (0,)), 0.2)
        for size in (count, count + 1)
    )

    assert len((before ^ after) - {count}) <= 1
