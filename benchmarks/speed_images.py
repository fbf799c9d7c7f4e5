"""The time per image of each interface: the parts `python`, `worker`, `predict`, `extract` and `submit`."""

import itertools
import shutil
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.stock_recipe import measure_stock_recipe
from benchmarks.timing import (
    OBJDISC_COMMAND,
    Benchmark,
    Measurement,
    measure_command,
    measure_steady_state,
    print_comparison,
    run_in_new_process,
    time_call,
)
from objdisc import Detector
from objdisc.backends.devices import get_default_device
from objdisc.config import Preset, resolve_settings
from objdisc.data.images import ImageRecord
from objdisc.data.sources import list_images
from objdisc.execution.local import LocalExecutor
from objdisc.pipeline.planner import build_plan
from objdisc.pipeline.runner import run_stage
from objdisc.pipeline.stages.base import BaseStage
from objdisc.pipeline.stages.extract import ExtractStage
from objdisc.progress import ignore_progress
from objdisc.run_store.directory import RunDirectory
from objdisc.run_store.inputs import RunInputs

ENLARGED_WIDTH = 4000
ENLARGED_HEIGHT = 3000
MAX_DISTINCT_ENLARGED_IMAGES = 13
CPU_SAMPLE_SIZE = 6
GPU_SAMPLE_SIZE = 400

_SUBMIT_COMMAND = ("ray", "job", "submit", "--working-dir", ".", "--runtime-env", "jobs/runtime-env.yaml", "--")


def compare_interfaces(
    source_directory: Path,
    run_paths: Sequence[Path],
    interface_names: Sequence[str],
    image_count: int,
    round_count: int,
    should_enlarge: bool,
) -> None:
    """Compare each run's interfaces with the stock recipe, on `image_count` images of `source_directory`.

    The peers and `python` are timed on a sample, after a warm-up. The others are timed on all images, with start-up.
    """
    with tempfile.TemporaryDirectory() as temporary_directory:
        image_directory = Path(temporary_directory)
        _write_input_images(source_directory, image_directory, image_count, should_enlarge)
        sample_size = GPU_SAMPLE_SIZE if get_default_device().type == "cuda" else CPU_SAMPLE_SIZE
        sample = list_images(image_directory)[:sample_size]

        def measure_interface(interface_name: str, run_path: Path) -> Measurement:
            preset = RunDirectory(run_path).read_record().settings.preset
            match interface_name:
                case "python":
                    return run_in_new_process(_measure_python, run_path, sample)
                case "worker":
                    total = run_in_new_process(_measure_worker, preset, image_directory)
                case "predict":
                    total = _measure_predict(run_path, image_directory)
                case "extract":
                    total = _measure_extract([*OBJDISC_COMMAND, "extract"], preset, image_directory)
                case "submit":
                    total = _measure_extract([*_SUBMIT_COMMAND, "python", "jobs/extract.py"], preset, image_directory)
                case _:
                    raise ValueError(f"unknown interface_name {interface_name!r}")
            return total.divide_time(image_count)

        peers: dict[str, Benchmark] = {
            "stock": lambda: run_in_new_process(measure_stock_recipe, sample, False),
            "tuned": lambda: run_in_new_process(measure_stock_recipe, sample, True),
        }
        candidates = {
            f"{run_path.name}: {interface_name}": partial(measure_interface, interface_name, run_path)
            for run_path in run_paths
            for interface_name in interface_names
        }
        title = f"{source_directory}{' at 12 megapixels' if should_enlarge else ''}, per image of {image_count}"
        print_comparison(title, peers, candidates, round_count)


def _write_input_images(source_directory: Path, output_directory: Path, image_count: int, should_enlarge: bool) -> None:
    """Write `image_count` images, with repeats if `source_directory` has fewer."""
    images = list_images(source_directory)
    if should_enlarge:
        source_paths = _write_enlarged_images(images[:MAX_DISTINCT_ENLARGED_IMAGES], output_directory)
    else:
        source_paths = [Path(image.path) for image in images]
    for index, path in zip(range(image_count), itertools.cycle(source_paths)):
        shutil.copy(path, output_directory / f"{index:06}{path.suffix}")


def _write_enlarged_images(images: Sequence[ImageRecord], output_directory: Path) -> list[Path]:
    """Write 12-megapixel JPEGs as hidden files, which `list_images` skips. Noise gives them a camera's decode time."""
    noise = np.random.default_rng(0).integers(-6, 7, (ENLARGED_HEIGHT, ENLARGED_WIDTH, 1), np.int16)
    paths = [output_directory / f".{index}.jpg" for index in range(len(images))]
    for image, path in zip(images, paths, strict=True):
        pixels = np.asarray(image.read().resize((ENLARGED_WIDTH, ENLARGED_HEIGHT))) + noise
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(path, quality=92)
    return paths


def _measure_python(run_path: Path, images: Sequence[ImageRecord]) -> Measurement:
    return measure_steady_state(Detector.load(run_path), [image.path for image in images])


def _measure_worker(preset: Preset, image_directory: Path) -> Measurement:
    """Measure the work of one `extract` worker, from loading the model to writing the last shard, without Ray."""
    settings = resolve_settings({"preset": preset})
    executor = LocalExecutor(settings.resources, owns_process=True)
    with tempfile.TemporaryDirectory() as output_directory:
        plan = build_plan(RunInputs(images=image_directory), settings, RunDirectory(Path(output_directory)))
        run_stage(BaseStage(), plan, executor, ignore_progress)
        seconds = time_call(run_stage, ExtractStage(), plan.resolve_directories(), executor, ignore_progress)
    return Measurement.from_current_process(seconds)


def _measure_predict(run_path: Path, image_directory: Path) -> Measurement:
    with tempfile.TemporaryDirectory() as output_directory:
        output_path = Path(output_directory, "detections.csv")
        return measure_command(*OBJDISC_COMMAND, "predict", run_path, image_directory, "--out", output_path)


def _measure_extract(command: Sequence[str], preset: Preset, image_directory: Path) -> Measurement:
    """Measure the time of the whole command, and the memory of its workers."""
    with tempfile.TemporaryDirectory() as output_directory:
        options = ("--preset", preset, "--images", image_directory, "--out", output_directory)
        seconds = measure_command(*command, *options).seconds
        result = RunDirectory(Path(output_directory)).read_record().stages.extract
    assert result is not None
    return Measurement(seconds, result.worker_gigabytes)
