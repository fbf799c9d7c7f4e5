import pytest
from hypothesis import given
from hypothesis import strategies as st

from objdisc.data.formats.image_sizes import measure_images
from objdisc.data.formats.readers import read_annotations
from objdisc.errors import InputError
from objdisc.storage.files import copy_path, write_bytes
from support.builders import box_strategy, make_coco, save_image, save_json

BOX = (1, 2, 11, 22)


def make_voc_xml(objects, nested_xml=""):
    body = "".join(
        f"<object><name>{name}</name>{nested_xml}<bndbox><xmin>{x1 + 1}</xmin><ymin>{y1 + 1}</ymin>"
        f"<xmax>{x2}</xmax><ymax>{y2}</ymax></bndbox></object>"
        for name, (x1, y1, x2, y2) in objects
    )
    return f"<annotation>{body}</annotation>"


def read_objects(source):
    return [
        [(annotation.name, annotation.box) for annotation in image.annotations]
        for image in read_annotations(source).images
    ]


@given(st.lists(st.tuples(st.sampled_from(["cat", "café au lait", "7"]), box_strategy), min_size=1, max_size=5))
def test_voc_and_coco_readers_agree(tmp_path_factory, objects):
    directory = tmp_path_factory.mktemp("labels")
    save_image(directory / "1.jpg")
    (directory / "1.xml").write_text(make_voc_xml(objects), encoding="utf-8")
    coco_path = save_json(directory / "labels.json", make_coco([(1, name, box) for name, box in objects]))

    assert read_objects(directory) == read_objects(coco_path) == [objects]


@pytest.mark.parametrize("source", [".", "VOC2007", "VOC2007/Annotations"])
def test_reader_uses_training_split_and_ignores_parts(tmp_path, source):
    root = tmp_path / "VOC2007"
    part = "<part><name>hand</name><bndbox><xmin>5</xmin><ymin>5</ymin><xmax>6</xmax><ymax>6</ymax></bndbox></part>"
    for stem, name in (("a", "person"), ("b", "test-only")):
        save_image(root / f"JPEGImages/{stem}.jpg")
        save_image(root / f"SegmentationClass/{stem}.png")
        write_bytes(root / f"Annotations/{stem}.xml", make_voc_xml([(name, BOX)], nested_xml=part).encode())
    write_bytes(root / "ImageSets/Main/trainval.txt", b"\xef\xbb\xbfa\r\n\r\n")

    assert read_objects(tmp_path / source) == [[("person", BOX)]]


def test_reader_supports_any_storage(storage_directory, tmp_path):
    box = "<bndbox><xmin>1</xmin><ymin>2</ymin><xmax>9</xmax><ymax>8</ymax></bndbox>"
    xml = f"<annotation><object><name>cat</name>{box}</object></annotation>"
    for stem in "ab":
        copy_path(save_image(tmp_path / "source.jpg"), storage_directory / f"VOC/JPEGImages/{stem}.jpg")
        write_bytes(storage_directory / f"VOC/Annotations/{stem}.xml", xml.encode())
    write_bytes(storage_directory / "VOC/ImageSets/Main/trainval.txt", b"b\n")

    (image,) = read_annotations(storage_directory).images

    assert image.record.id == "b"
    assert image.annotations[0].box == (0, 1, 9, 8)
    assert measure_images([image]).images == [(image, (40, 30))]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "not VOC XML"),
        ("<annotation><object><name>cat</name></object></annotation>", "no <bndbox/xmin>"),
        ("<annotations/>", "its root is <annotations>"),
        (make_voc_xml([("cat", BOX)]).replace(">11<", ">1,5<"), "<bndbox/xmax> must be a number"),
        (make_voc_xml([("cat", (float("nan"), 2, 11, 22))]), "must be finite"),
    ],
)
def test_reader_rejects_malformed_file(tmp_path, text, message):
    save_image(tmp_path / "1.jpg")
    (tmp_path / "1.xml").write_text(text)

    with pytest.raises(InputError, match=message):
        read_annotations(tmp_path)
