import os
from pathlib import Path

import pytest

from objdisc.data.image_ids import assign_image_ids, assign_unused_ids, get_integer_ids
from objdisc.data.images import ImageRecord
from objdisc.data.sources import list_images, mark_as_generated, scan_images
from objdisc.errors import InputError
from objdisc.storage.files import copy_path, write_bytes
from objdisc.storage.paths import parse_path
from support.builders import save_image

SPECIAL_NAMES = [
    "a b.jpg",
    "100%25.png",
    "what?.jpg",
    "no#1.jpg",
    "nested/ünï/写真.jpg",
    "a+b=c&d.jpg",
    "12:30@home.jpg",
]


def get_ids(images):
    return [image.id for image in images]


def get_problem_names(listing):
    return [Path(problem.path).name for problem in listing.problems]


def create_files(directory, *names):
    for name in names:
        write_bytes(directory / name, b"content")


@pytest.mark.parametrize(
    ("names", "expected_ids"),
    [
        ([], []),
        (["COCO_train2014_000000000009.jpg", "000000000025.jpg"], ["9", "25"]),
        (["9.jpg", "cat.jpg"], ["9.jpg", "cat.jpg"]),
        (["a/9.jpg", "b/9.jpg"], ["a/9.jpg", "b/9.jpg"]),
        (["9.jpg", "09.png"], ["9.jpg", "09.png"]),
        (["=1+1.jpg", "-x.jpg"], ["./=1+1.jpg", "./-x.jpg"]),
    ],
)
def test_image_ids_are_integers_only_if_all_are_distinct(names, expected_ids):
    assert assign_image_ids([Path(name) for name in names]) == expected_ids


def test_listing_is_recursive_and_omits_hidden_files(tmp_path):
    for name in ("b.JPG", "nested/a.png", ".hidden/c.jpg", "._b.jpg"):
        save_image(tmp_path / name)
    (tmp_path / "notes.txt").write_text("hello")

    assert get_ids(list_images(tmp_path)) == ["b.JPG", "nested/a.png"]


@pytest.mark.parametrize(
    ("name", "message"),
    [("missing", "missing does not exist"), (".", "contains no images"), ("notes.txt", "is not an image")],
)
def test_listing_rejects_source_without_images(tmp_path, name, message):
    (tmp_path / "notes.txt").write_text("hello")

    with pytest.raises(InputError, match=message):
        list_images(tmp_path / name)


def test_listing_supports_special_characters_in_any_storage(storage_directory, tmp_path):
    for index, name in enumerate([*SPECIAL_NAMES, ".hidden.jpg"]):
        copy_path(save_image(tmp_path / "source.png", size=(10 + index, 10)), storage_directory / name)

    images = list_images(parse_path(str(storage_directory)))

    assert get_ids(images) == sorted(SPECIAL_NAMES)
    expected_widths = {name: 10 + index for index, name in enumerate(SPECIAL_NAMES)}
    assert {image.id: image.read().width for image in images} == expected_widths
    # A listing and a request for one file must report the same modification time.
    (single_image,) = list_images(storage_directory / SPECIAL_NAMES[0])
    assert single_image in images


def test_non_utf8_file_name_gets_escaped_id(tmp_path):
    save_image(tmp_path / os.fsdecode(b"caf\xe9.jpg"))

    (image,) = list_images(tmp_path)

    assert image.id == "caf\\xe9.jpg"
    assert image.read().size == (40, 30)


def test_listing_omits_generated_subdirectories(storage_directory):
    create_files(storage_directory, "a.jpg", "drawn/nested/a.jpg", "drawn too/b.jpg")

    mark_as_generated(storage_directory / "drawn")

    assert get_ids(list_images(storage_directory)) == ["a.jpg", "drawn too/b.jpg"]
    assert len(list_images(storage_directory / "drawn")) == 1


def test_listing_visits_each_linked_directory_once(tmp_path):
    create_files(tmp_path, "photos/real/a.jpg", "disk/b.jpg", "disk/nested/c.jpg", "unrelated/d.jpg")
    links = {"alias": "real", "first": "../disk", "second": "../disk", "third": "../disk/nested", "self": "."}
    for name, target in links.items():
        (tmp_path / "photos" / name).symlink_to(target)
    (tmp_path / "disk/back").symlink_to("../photos")
    (tmp_path / "photos/up").symlink_to("..")

    listing = scan_images(tmp_path / "photos")

    assert get_ids(listing.images) == ["real/a.jpg", "first/b.jpg", "first/nested/c.jpg"]
    assert listing.images[1].path == str(tmp_path / "disk/b.jpg")
    assert get_problem_names(listing) == ["up"]


@pytest.mark.parametrize("target", ["../export", "../export/images", "../run"])
def test_listing_follows_no_link_into_generated_images(tmp_path, target):
    create_files(tmp_path, "photos/a.jpg", "export/images/b.jpg", "run/report/c.jpg")
    mark_as_generated(tmp_path / "export")
    mark_as_generated(tmp_path / "run/report")
    (tmp_path / "photos/link").symlink_to(target)

    assert get_ids(list_images(tmp_path / "photos")) == ["a.jpg"]


@pytest.mark.parametrize(
    ("names", "expected_ids"),
    [
        (["2.jpg", "3.jpg", "1.HEIC"], ["2", "3", "1"]),
        (["2.jpg", "3.jpg", "2.avif", "logo.gif"], ["2", "3", "2.avif", "logo.gif"]),
        (["b.jpg", "1.jfif", "a.jpe"], ["b.jpg", "1.jfif", "a.jpe"]),
        (["a/b.jpg", "a-b.jpg", "a.jpg"], ["a/b.jpg", "a-b.jpg", "a.jpg"]),
        (["1.heif"], ["1"]),
    ],
)
def test_other_formats_keep_order_and_ids_of_primary_images(tmp_path, names, expected_ids):
    create_files(tmp_path, *names)

    assert get_ids(list_images(tmp_path)) == expected_ids


def test_scan_reports_skipped_images_but_no_sidecars(tmp_path):
    skipped_names = ["b.CR2", "c.jxl", "d.psd", "e.svg", "f.pdf", "g.mp4"]
    create_files(tmp_path, "a.jpg", "a.jpg.xmp", "a.txt", "a.json", "Thumbs.db", "._b.CR2", "LICENSE", *skipped_names)
    (tmp_path / "h.jpg").symlink_to("missing.jpg")
    (tmp_path / "loop").symlink_to("loop")
    save_image(tmp_path / "photo.jpg_large", format="JPEG")

    listing = scan_images(tmp_path)

    assert get_ids(listing.images) == ["a.jpg"]
    assert get_problem_names(listing) == [*skipped_names, "h.jpg", "loop", "photo.jpg_large"]


def test_scan_reports_unreadable_directory(tmp_path, monkeypatch):
    create_files(tmp_path, "a.jpg", "private/b.jpg")
    scandir = os.scandir

    def scan_unless_private(path):  # a file mode would not stop the root user
        if path.name == "private":
            raise PermissionError(13, "Permission denied")
        return scandir(path)

    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", scan_unless_private)
        (problem,) = scan_images(tmp_path).problems

    assert str(problem) == f"{tmp_path}/private: the directory cannot be read: Permission denied"


@pytest.mark.parametrize("name", [".", "a.nef"])
def test_source_with_only_unsupported_files_names_the_remedy(tmp_path, name):
    create_files(tmp_path, "a.nef")

    with pytest.raises(InputError, match=r"a\.nef: camera RAW files are not read; convert"):
        scan_images(tmp_path / name)


@pytest.mark.parametrize(
    ("names", "expected_ids"),
    [(["5.jpg"], ["5"]), (["1.jpg", "5.jpg"], ["=b/1.jpg", "=b/5.jpg"]), (["sub/cat.jpg"], ["=b/sub/cat.jpg"])],
)
def test_appended_images_get_distinct_ids(tmp_path, names, expected_ids):
    initial_images = list_images(save_image(tmp_path / "a/1.jpg").parent)
    for name in names:
        save_image(tmp_path / "first" / name)
        save_image(tmp_path / "second" / name)

    images = initial_images + assign_unused_ids(list_images(tmp_path / "first"), initial_images, "=b")
    assert [image.id.removeprefix("./") for image in images] == ["1", *expected_ids]

    images += assign_unused_ids(list_images(tmp_path / "second"), images, "=b")
    assert len(set(get_ids(images))) == len(set(get_integer_ids(images))) == 1 + 2 * len(names)
    assert not any(image.id.startswith("=") for image in images)


@pytest.mark.parametrize(
    ("image_ids", "expected"),
    [([], []), (["9", "0"], [9, 0]), (["b.jpg", "9", "a.jpg"], [10, 9, 11]), (["a.jpg"], [1])],
)
def test_images_without_integer_ids_are_numbered_after_the_highest(image_ids, expected):
    assert get_integer_ids([ImageRecord(image_id, f"/{image_id}", 0, 0) for image_id in image_ids]) == expected
