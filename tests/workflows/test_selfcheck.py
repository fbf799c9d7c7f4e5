import pytest

from objdisc.data.annotations import AnnotatedImage, Annotation, list_class_names
from objdisc.data.images import ImageRecord
from objdisc.errors import InputError
from objdisc.workflows.selfcheck import split_holdout_classes

CLASS_PERIODS = {"cat": 1, "dog": 2, "owl": 3, "yak": 40}
IMAGES = [
    AnnotatedImage(
        ImageRecord(str(index), f"{index}.jpg", 0, 0),
        tuple(Annotation(name, (0, 0, 1, 1)) for name, period in CLASS_PERIODS.items() if index % period == 0),
    )
    for index in range(120)
]


@pytest.mark.parametrize(("requested", "expected"), [(None, ["dog"]), (["cat", " owl"], ["cat", "owl"])])
def test_training_excludes_hidden_classes_and_evaluation_images(requested, expected):
    split = split_holdout_classes(IMAGES, requested, seed=0)
    assert split.hidden_class_names == expected
    assert not set(list_class_names(split.training_images)) & set(expected)
    assert not {image.record for image in split.training_images} & {image.record for image in split.evaluation_images}
    assert len(split.evaluation_images) == 60
    assert set(split.evaluation_images) < set(IMAGES)


@pytest.mark.parametrize(
    ("images", "requested", "message"),
    [
        (IMAGES, ["cow"], "no class named 'cow'"),
        (IMAGES, ["yak"], "are: cat, dog, owl"),
        (IMAGES[1:40:6], None, "none"),
    ],
)
def test_unrecoverable_class_is_refused(images, requested, message):
    with pytest.raises(InputError, match=message):
        split_holdout_classes(images, requested, seed=0)
