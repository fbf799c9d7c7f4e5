import json
import shutil
from unittest.mock import Mock

import pytest
import torch
from safetensors.numpy import load_file

from objdisc import Example, Finder, InputError
from objdisc.cli.vocabulary_commands import parse_example
from objdisc.config import ResourceSettings
from objdisc.data.formats.submission import DETECTION_COLUMNS
from objdisc.data.sources import list_images
from objdisc.models.open_vocabulary.owl_encoders import OwlTextEncoder
from objdisc.search.batch import JobRunner
from objdisc.storage.artifacts import ArtifactDirectory
from support.cli import invoke_cli
from support.open_vocabulary import read_csv_rows


def test_find_writes_named_detections_and_removes_work_directory(image_directory, tiny_owlv2, tmp_path):
    (tmp_path / "names.txt").write_text("cat | kitten\n=1+1\n")
    prompts = ["--vocabulary", tmp_path / "names.txt", "--text", "dog"]
    outputs = ["--out", tmp_path / "out/detections.csv", "--draw", tmp_path / "out/drawn"]

    result = invoke_cli("find", image_directory, *prompts, "--model", tiny_owlv2, *outputs)

    rows = read_csv_rows(tmp_path / "out/detections.csv")
    assert tuple(rows[0]) == (*DETECTION_COLUMNS, "name")
    assert {(row["cluster_id"], row["name"]) for row in rows} == {("0", "cat"), ("1", "'=1+1"), ("2", "dog")}
    assert {path.name for path in tmp_path.glob("out/*")} == {"detections.csv", "drawn"}
    assert len(list(tmp_path.glob("out/drawn/*.jpg"))) == 3
    assert "9.jpg: its format is unknown" in result.stderr


def test_find_with_grounding_dino_matches_finder(image_directory, tiny_grounding_dino, tmp_path):
    output_path = tmp_path / "detections.csv"
    expected = Finder("cat", model=tiny_grounding_dino)(image_directory / "1.jpg", threshold=0)

    invoke_cli("find", image_directory, "--text", "cat", "--model", tiny_grounding_dino, "--out", output_path)

    scores = [float(row["conf_score"]) for row in read_csv_rows(output_path) if row["image_id"] == "1"]
    assert scores
    assert scores == pytest.approx(expected.scores.tolist(), abs=1e-5)


def test_find_on_configured_executor_matches_in_process(image_directory, tiny_owlv2, tmp_path, monkeypatch):
    command = ["find", image_directory, "--text", "cat", "--model", tiny_owlv2, "--out"]
    config_path = tmp_path / "settings.yaml"
    config_path.write_text("resources: {executor: local}")
    invoke_cli(*command, tmp_path / "expected.csv")
    monkeypatch.setattr("objdisc.search.batch.MAX_IN_PROCESS_IMAGE_COUNT", 3)

    with pytest.raises(AssertionError, match="Ray was started"):
        invoke_cli(*command, tmp_path / "actual.csv")
    invoke_cli(*command, tmp_path / "actual.csv", "--config", config_path)

    assert (tmp_path / "actual.csv").read_bytes() == (tmp_path / "expected.csv").read_bytes()


def test_baked_detector_needs_no_text_encoder(image_directory, tiny_owlv2, tmp_path, monkeypatch):
    original_checkpoint = shutil.copytree(tiny_owlv2, tmp_path / "original")
    options = ["--text", "cat", "--text", "dog", "--model", original_checkpoint]
    baked_directory = tmp_path / "baked"
    invoke_cli("find", image_directory, *options, "--out", tmp_path / "expected.csv")

    invoke_cli("bake", *options, "--out", baked_directory)

    assert Finder.load(baked_directory).adding("owl").names == ["cat", "dog", "owl"]
    shutil.rmtree(original_checkpoint)
    monkeypatch.delattr(OwlTextEncoder, "encode_tokens")
    invoke_cli(
        "predict", baked_directory, image_directory, "--out", tmp_path / "actual.csv", "--yolo", tmp_path / "yolo"
    )
    assert read_csv_rows(tmp_path / "actual.csv") == read_csv_rows(tmp_path / "expected.csv")
    expected_class_ids = Finder.load(baked_directory)(image_directory / "1.jpg").clusters.tolist()
    label_lines = (tmp_path / "yolo/labels/1.txt").read_text().splitlines()
    assert [int(line.split()[0]) for line in label_lines] == expected_class_ids != []
    assert not any("text_model.encoder" in name for name in load_file(baked_directory / "model.safetensors"))
    assert json.loads((baked_directory / "vocabulary.json").read_text())["leaderboard_eligible"] is False
    names_with_path = [path.name for path in baked_directory.iterdir() if bytes(tmp_path) in path.read_bytes()]
    assert names_with_path == ["vocabulary.json"]  # `adding` finds the text encoder through it


def test_stored_vocabulary_rejects_changed_weights(tiny_owlv2, tmp_path):
    checkpoint = shutil.copytree(tiny_owlv2, tmp_path / "checkpoint")
    Finder("cat", model=str(checkpoint)).save(tmp_path / "vocabulary", with_model=False)
    (checkpoint / "model.safetensors").write_bytes(b"other weights")

    with pytest.raises(InputError, match="other weights"):
        Finder.load(tmp_path / "vocabulary")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([], "the vocabulary is empty"),
        (["--vocabulary", "empty.txt"], "empty.txt is empty"),
        (["--vocabulary", "images"], "omit --model"),
        (["--example", "images/9.jpg"], "cannot read the image"),
        (["--example", "images/0.jpg@1,2,3"], "must be four numbers"),
        (["--example", "images/0.jpg@400,0,500,9"], "has no area within"),
        (["--cluster", "images"], "such as runs/first:31"),
        (["--text", "cat", "--model", "images"], "needs a config.json"),
        (["--text", "cat", "--device", "cuda:99"], "cuda:99 is not available"),
    ],
)
def test_find_rejects_invalid_options_without_writing(image_directory, tiny_owlv2, monkeypatch, options, message):
    working_directory = image_directory.parent
    monkeypatch.chdir(working_directory)
    (working_directory / "empty.txt").write_text("\n \n")

    result = invoke_cli("find", "images", "--model", tiny_owlv2, *options, "--out", "out.csv", expect_success=False)

    assert message in result.stderr
    assert {path.name for path in working_directory.iterdir()} == {"images", "empty.txt"}


@pytest.mark.parametrize(
    ("option", "expected"),
    [
        ("pets/cat.jpg", Example("cat", "pets/cat.jpg")),
        ("tabby cat=a@2x.jpg", Example("tabby cat", "a@2x.jpg")),
        ("cat=s3://b/a.jpg?region=x@1, 2,30.5,40", Example("cat", "s3://b/a.jpg?region=x", (1, 2, 30.5, 40))),
        ("year/2026=1/cat.jpg", Example("cat", "year/2026=1/cat.jpg")),
    ],
)
def test_parse_example_splits_name_image_and_box(option, expected):
    assert parse_example(option) == expected


def test_find_writes_to_stdout_and_lists_unused_files(image_directory, tiny_owlv2, capfd):
    (image_directory / "clip.mp4").write_text("a video")

    result = invoke_cli("find", image_directory, "--text", "cat", "--model", tiny_owlv2, "--out", "/dev/stdout")

    assert capfd.readouterr().out.startswith(f"{','.join(DETECTION_COLUMNS)},name\n0,")
    assert "clip.mp4: videos are not read" in result.stderr


@pytest.fixture
def absent_default_gpu(monkeypatch):
    """Make the default device a GPU that does not exist, so that any use of it fails."""
    monkeypatch.setattr("objdisc.backends.devices.get_default_device", lambda: torch.device("cuda:99"))


@pytest.mark.slow
@pytest.mark.usefixtures("absent_default_gpu")
def test_cpu_option_or_setting_avoids_the_default_gpu(image_directory, tiny_owlv2, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "cpu.yaml").write_text("resources: {gpus: 0}")
    (tmp_path / "local.yaml").write_text("resources: {executor: local, gpus: 2}")
    image_path = image_directory / "0.jpg"
    Finder("cat", model=tiny_owlv2, device="cpu").save("baked", with_model=False)

    invoke_cli("find", image_path, "--text", "cat", "--model", tiny_owlv2, "--out", "a.csv", "--config", "cpu.yaml")
    invoke_cli("predict", "baked", image_path, "--out", "b.csv", "--device", "cpu")
    assert Finder.load("baked", "cpu").asking("dog").embed(image_path, "index")
    monkeypatch.setattr("objdisc.search.batch.MAX_IN_PROCESS_IMAGE_COUNT", 0)
    invoke_cli(
        "find", image_path, "--vocabulary", "baked", "--out", "c.csv", "--device", "cpu", "--config", "local.yaml"
    )

    assert len({(tmp_path / name).read_text() for name in ("a.csv", "b.csv", "c.csv")}) == 1


@pytest.mark.usefixtures("absent_default_gpu")
@pytest.mark.parametrize("command", ["name", "teach"])
def test_zero_gpus_builds_the_finder_on_the_cpu(command, image_directory, tmp_path, monkeypatch):
    (tmp_path / "cpu.yaml").write_text("resources: {gpus: 0}")
    build_model = Mock(side_effect=InputError("stop"))
    monkeypatch.setattr("objdisc.search.finder.build_open_vocabulary_model", build_model)
    monkeypatch.setattr("objdisc.cli.vocabulary_commands.CompletedRun", Mock())
    options = ["--text", "cat", "--out", tmp_path / "run"] if command == "teach" else []

    invoke_cli(command, image_directory, *options, "--config", tmp_path / "cpu.yaml", expect_success=False)

    assert build_model.call_args.args[1] == torch.device("cpu")


def test_indexed_gpu_runs_in_this_process(image_directory, tmp_path, monkeypatch):
    monkeypatch.setattr("objdisc.search.batch.MAX_IN_PROCESS_IMAGE_COUNT", 0)
    monkeypatch.setattr("objdisc.search.batch.open_executor", Mock(side_effect=AssertionError("Ray was started")))
    build_predictor = Mock(side_effect=InputError("stop"))
    runner = JobRunner(ResourceSettings(), device=torch.device("cuda:1"))

    with pytest.raises(InputError, match="stop"):
        runner.run(list_images(image_directory), build_predictor, ArtifactDirectory(tmp_path / "work"))

    build_predictor.assert_called_once_with(torch.device("cuda:1"))


@pytest.mark.slow
def test_failed_save_leaves_no_directory(tiny_owlv2, tmp_path, monkeypatch):
    finder = Finder("cat", model=tiny_owlv2)
    monkeypatch.setattr(type(finder.queries), "save", Mock(side_effect=OSError("No space left on device")))

    with pytest.raises(OSError, match="No space"):
        finder.save(tmp_path / "output/baked")

    assert not any((tmp_path / "output").iterdir())
