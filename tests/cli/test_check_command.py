import json
import sys

import pytest

from objdisc.data.formats.readers import read_annotations
from support.cli import invoke_cli, run_cli
from support.labels import IMAGE, YOLO_LINE, write_files

FILES = {
    "set/classes.txt": "brick\ntile",
    "set/images/a.jpg": IMAGE,
    "set/labels/a.txt": f"{YOLO_LINE}{YOLO_LINE}5 0.5 0.5 0.1 0.1",
    "set/images/empty.jpg": IMAGE,
    "set/labels/empty.txt": "",
    "photos/a.jpg": IMAGE,
    "photos/b.jpg": b"not an image",
    "photos/c.mp4": b"",
    "truth.json": '{"images": [], "annotations": [], "categories": []}',
}


@pytest.fixture(autouse=True)
def input_files(tmp_path, monkeypatch):
    write_files(tmp_path, FILES)
    monkeypatch.chdir(tmp_path)


def test_check_prints_problems_format_and_counts(tmp_path):
    lines = invoke_cli("check", "--labeled", "set").stdout.splitlines()

    assert lines == [
        f"{tmp_path}/set/images/empty.jpg: it has no usable box in labels/empty.txt",
        f"{tmp_path}/set/labels/a.txt: line 3: class 5 has no name in classes.txt, which has 2 names, indexed from 0",
        "Format: YOLO",
        "Labelled images: 1",
        "Boxes: 2",
        "       2 brick",
        "Problems: 2",
    ]


def test_check_lists_unreadable_and_unused_images():
    output = json.loads(invoke_cli("check", "--images", "photos", "--json").stdout)

    assert (output["format"], output["images"], output["errors"]) == (None, 1, [])
    assert sorted(problem["path"].rpartition("/")[2] for problem in output["problems"]) == ["b.jpg", "c.mp4"]


def test_check_lists_every_problem_when_the_run_would_stop(tmp_path):
    write_files(tmp_path, {"set/labels/b.txt": YOLO_LINE, "set/labels/c.txt": YOLO_LINE, "photos/a.jpg": b""})

    process = invoke_cli(
        "check", "--labeled", "set", "--images", "photos", "--json", "--coco", "out.json", expect_success=False
    )

    output = json.loads(process.stdout)
    names = {problem["path"].rpartition("/")[2] for problem in output["problems"]}
    assert names >= {"a.txt", "b.txt", "c.txt", "a.jpg", "b.jpg"}
    assert process.returncode == 1
    assert "most labels are bad" in process.stderr
    assert "2 of 2 images are unreadable" in process.stderr
    assert not (tmp_path / "out.json").exists()


def test_coco_output_has_pixel_boxes_and_replaces_itself(tmp_path):
    for _ in range(2):
        invoke_cli("check", "--labeled", "set", "--coco", "set/out.json")

    content = json.loads((tmp_path / "set/out.json").read_text())
    assert content["images"] == [{"id": 1, "file_name": "images/a.jpg", "width": 100, "height": 80}]
    assert [annotation["bbox"] for annotation in content["annotations"]] == [[10, 10, 40, 20]] * 2
    assert read_annotations(tmp_path / "set").format_name == "YOLO"
    assert "is an input" in (
        invoke_cli("check", "--labeled", "set/out.json", "--coco", "set/out.json", expect_success=False).stderr
    )


@pytest.mark.parametrize("name", ["truth.json", "set/images/a.jpg", "set/labels/empty.txt", "set/classes.txt"])
def test_coco_output_replaces_no_other_file(tmp_path, name):
    expected = (tmp_path / name).read_bytes()

    invoke_cli("check", "--labeled", "set", "--coco", name, expect_success=False)

    assert (tmp_path / name).read_bytes() == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [([], "give --labeled, --images or both"), (["--images", "photos", "--coco", "a.json"], "--coco needs --labeled")],
)
def test_check_refuses_missing_option(options, message):
    assert message in invoke_cli("check", *options, expect_success=False).stderr


@pytest.mark.slow
def test_check_imports_neither_ray_nor_torch():
    script = "import sys; sys.modules.update(ray=None, torch=None); from objdisc.cli import main; main()"

    run_cli("check", "--labeled", "set", "--images", "photos", launcher=(sys.executable, "-c", script))
