"""YOLO: one text file per image, and one file of class names."""

import itertools
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import PurePosixPath

import yaml

from objdisc.data.annotations import ExportedImage, LabelError, group_by_split
from objdisc.data.formats.matching import (
    IMAGE_DIRECTORY_NAMES,
    match_labels,
    normalize_name,
    replace_directory_name,
    select_images,
)
from objdisc.data.formats.reading import ImageLabels, LabeledPath, Reading, format_file_error
from objdisc.data.formats.yolo_config import (
    NAMES_FILE_SUFFIXES,
    STANDARD_YAML_NAMES,
    DatasetConfig,
    NamesFiles,
    find_names_file,
    read_config,
)
from objdisc.data.formats.yolo_splits import find_dataset_root, list_declared_images
from objdisc.errors import InputError
from objdisc.storage.files import map_in_threads, read_text, write_bytes
from objdisc.storage.paths import StoragePath
from objdisc.structures.boxes import Box

MAX_NORMALIZED_COORDINATE = 2.0  # a box may cross the image border, but a larger value must be in pixels
_BOX_LENGTH = 4
_BOX_PATTERN = re.compile(r"\s*\d[\d.]*([ \t]+[-+.,\deE]+){4}")
_PREDICTIONS_PATTERN = re.compile(r"(^|/)runs/(detect|segment|pose|obb|predict|val)/")  # where Ultralytics saves them

type _Line = tuple[str, list[float]]  # the location, and the numbers


def is_yolo_config(path: StoragePath) -> bool:
    """Return whether `path` has the suffix of a file that names a YOLO data set's classes."""
    return path.suffix.lower() in NAMES_FILE_SUFFIXES


def read_yolo(source: StoragePath, reading: Reading) -> None:
    """Read the splits that a data set declares or, if it declares none, all the label files in its directory.

    Args:
        source: a directory, or a file for which `is_yolo_config` holds.
    """
    is_directory = source.is_dir()
    if is_directory:
        config = _find_directory_config(source, reading)
    else:
        config = read_config(source)
        reading.root = find_dataset_root(config)
    if config and config.training_entries:
        matches = _match_declared_images(reading, config, is_directory)
    else:
        matches = _match_directory(reading, source if is_directory else reading.root)
    if not matches:
        return
    names_files = NamesFiles(reading, config)
    configs = [names_files.find_config(label_path.parent) for label_path in matches]
    for own_config in configs:
        is_inside = own_config.path.parts[: len(source.parts)] == source.parts
        if is_inside and own_config.training_entries and not reading.declaration:
            raise LabelError(
                f"{own_config.path} declares its own data set inside {source}; give that file as --labeled"
            )
    all_labels = _read_label_files(list(matches), configs)
    reading.add_images(LabeledPath(matches[labels.path], labels.path.stem, labels) for labels in all_labels)


def write_yolo(images: Sequence[ExportedImage], class_names: Mapping[int, str], directory: StoragePath) -> None:
    """Write `data.yaml`, the splits' image lists and `labels`. Classes are numbered in the order of `class_names`."""
    class_indices = {class_id: index for index, class_id in enumerate(class_names)}

    def write_label_file(image: ExportedImage) -> None:
        normalized_boxes = (image.boxes / (image.size * 2)).clip(0, 1).tolist()
        lines = (
            f"{class_indices[class_id]} {(x1 + x2) / 2:.6f} {(y1 + y2) / 2:.6f} {x2 - x1:.6f} {y2 - y1:.6f}\n"
            for class_id, (x1, y1, x2, y2) in zip(image.class_ids, normalized_boxes, strict=True)
        )
        write_bytes(directory / f"labels/{image.stem}.txt", "".join(lines).encode())

    map_in_threads(write_label_file, images)
    splits = group_by_split(images)
    for split, split_images in splits.items():
        if split_images:
            # Ultralytics resolves only a path that starts with "./" relative to the list.
            lines = (f"./images/{image.file_name}\n" for image in split_images)
            write_bytes(directory / f"{split}.txt", "".join(lines).encode())
    config = {
        "train": "train.txt",
        "val": "val.txt" if splits["val"] else "train.txt",  # Ultralytics requires one
        "nc": len(class_names),
        "names": list(class_names.values()),
    }
    write_bytes(directory / "data.yaml", yaml.safe_dump(config, sort_keys=False).encode())


def _find_directory_config(directory: StoragePath, reading: Reading) -> DatasetConfig | None:
    """Return the names file in `directory` or, if it has none, the `data.yaml` that declares its splits."""
    paths = reading.list_files(directory)
    config = find_names_file([path for path in paths if path.parent == directory])
    if config and config.training_entries:
        return config
    if directory.name in ("images", "labels"):
        paths = [directory.parent / name for name in STANDARD_YAML_NAMES]
    elif config:
        return config
    yaml_paths = [path for path in paths if path.name.lower() in STANDARD_YAML_NAMES and path.is_file()]
    declarations = [config for config in map(read_config, yaml_paths) if config.training_entries]
    if len(declarations) > 1:
        raise LabelError(
            f"{declarations[0].path} and {declarations[1].path} both declare a data set; give one as --labeled"
        )
    return declarations[0] if declarations else config


def _match_declared_images(
    reading: Reading, config: DatasetConfig, is_directory: bool
) -> dict[StoragePath, StoragePath]:
    reading.declaration = config.path
    reading.known_paths.add(config.path)
    declared_paths = list_declared_images(reading, config, is_directory)
    image_directories = {path.parent for path in declared_paths}
    directories = image_directories | set(map(_get_label_directory, image_directories))
    # Scanned apart from `root`, whose listing has a linked directory under one of its paths only.
    paths = [path for path in reading.list_files(*directories) if path.parent in directories]
    # Undeclared images take part, so that their label files do not count as bad.
    image_paths = list(dict.fromkeys([*declared_paths, *select_images(paths)]))
    label_names = dict.fromkeys(_select_label_files(paths, image_paths), "")
    matches = match_labels(reading, label_names, image_paths, "labels", search="never")
    reading.unlabeled_paths = set(declared_paths) - set(matches.values())
    for image_path in reading.unlabeled_paths:
        label_path = _get_label_directory(image_path.parent) / f"{image_path.stem}.txt"
        reading.report(image_path, f"it has no label file {reading.format_path(label_path)}")
    return {label_path: image_path for label_path, image_path in matches.items() if image_path in declared_paths}


def _match_directory(reading: Reading, directory: StoragePath) -> dict[StoragePath, StoragePath]:
    """Match the label files under `directory`, which may also be one split's directory of images or of labels."""
    label_directory = _get_label_directory(directory)
    is_image_split = any(name.lower() == "images" for name in directory.parts[-2:]) and label_directory.is_dir()
    if is_image_split:
        paths = reading.list_files(directory, label_directory)
        directory = label_directory
    else:
        paths = reading.list_files(directory)
    reading.root = next((path.parent for path in (directory, directory.parent) if path.name == "labels"), directory)
    image_paths = select_images(reading.list_files(reading.root))
    paths = [path for path in paths if not _PREDICTIONS_PATTERN.search(reading.format_path(path))]
    label_names = dict.fromkeys(_select_label_files(paths, image_paths), "")
    return match_labels(reading, label_names, image_paths, "labels", search="fallback")


def _get_label_directory(image_directory: StoragePath) -> StoragePath:
    """Replace the last `images` in the path by `labels`, as Ultralytics does."""
    parts = replace_directory_name(image_directory.parts, IMAGE_DIRECTORY_NAMES, "labels") or image_directory.parts
    return image_directory / PurePosixPath(*parts)  # an absolute path replaces the key, and keeps the bucket


def _select_label_files(paths: Sequence[StoragePath], image_paths: Sequence[StoragePath]) -> list[StoragePath]:
    """Return the text files that have an image's name or start with a box. Others are lists and notes."""
    image_names = {normalize_name(name) for path in image_paths for name in (path.stem, path.name)}
    text_paths = [path for path in paths if path.suffix.lower() == ".txt"]

    def starts_with_box(path: StoragePath) -> bool:
        with suppress(InputError, PermissionError):
            return bool(_BOX_PATTERN.match(read_text(path)))
        return False

    other_paths = [path for path in text_paths if normalize_name(path.stem) not in image_names]
    omitted_paths = set(other_paths) - set(
        itertools.compress(other_paths, map_in_threads(starts_with_box, other_paths))
    )
    return [path for path in text_paths if path not in omitted_paths]


def _read_label_files(paths: Sequence[StoragePath], configs: Sequence[DatasetConfig]) -> list[ImageLabels]:
    files = map_in_threads(_read_lines, paths)
    long_lines = [numbers[1:] for _, lines in files for _, numbers in lines if len(numbers) > _BOX_LENGTH + 2]
    has_keypoints = _detect_keypoints(long_lines)
    for (labels, lines), config in zip(files, configs, strict=True):
        for location, (class_index, *values) in lines:
            try:
                name = _get_class_name(class_index, config)
                labels.add_box(location, name, _parse_box(values, config.has_keypoints, has_keypoints))
            except ValueError as error:
                labels.errors.append(f"{location}: {error}")
    return [labels for labels, _ in files]


def _read_lines(path: StoragePath) -> tuple[ImageLabels, list[_Line]]:
    labels = ImageLabels(path, is_normalized=True)
    try:
        text = read_text(path)
    except (InputError, PermissionError) as error:
        labels.errors.append(format_file_error(path, error))
        return labels, []
    lines = []
    for line_number, line in enumerate(text.splitlines(), start=1):
        try:
            lines.append((f"line {line_number}", [float(token) for token in line.split()]))
        except ValueError:
            labels.errors.append(f"line {line_number}: expected numbers separated by spaces, as in `0 0.5 0.5 0.2 0.1`")
    return labels, [(location, numbers) for location, numbers in lines if numbers]


def _has_visibility_flags(values: Sequence[float]) -> bool:
    """Return whether `values` can be a box, followed by `x y visibility` for each keypoint."""
    keypoints = values[_BOX_LENGTH:]
    return len(keypoints) % 3 == 0 and all(flag in (0, 1, 2) for flag in keypoints[2::3])


def _detect_keypoints(long_lines: Sequence[Sequence[float]]) -> bool | None:
    """Return whether the lines that are longer than a box have keypoints, or None if they could be polygons too."""
    candidates = [values for values in long_lines if _has_visibility_flags(values)]
    if any(len(values) % 2 or 2 in values[_BOX_LENGTH + 2 :: 3] for values in candidates):
        return True
    return None if len(candidates) == len(long_lines) else False


def _get_class_name(class_index: float, config: DatasetConfig) -> str:
    name = config.class_names.get(f"{class_index:g}")
    if not name:
        raise ValueError(
            f"class {class_index:g} has no name in {config.path.name}, "
            f"which has {len(config.class_names)} names, indexed from 0"
        )
    return name


def _parse_box(values: list[float], declares_keypoints: bool, has_keypoints: bool | None) -> Box:
    """Parse a polygon, or a box with an optional confidence or keypoints."""
    extra_count = len(values) - _BOX_LENGTH
    is_pose = extra_count > 1 and (declares_keypoints or (has_keypoints is not False and _has_visibility_flags(values)))
    if is_pose and not declares_keypoints and has_keypoints is None:
        raise ValueError("it could be a polygon, or a box with keypoints; for keypoints, set kpt_shape in data.yaml")
    if extra_count in (0, 1) or is_pose:
        values = values[:_BOX_LENGTH]
        center_x, center_y, width, height = values
        box = center_x - width / 2, center_y - height / 2, center_x + width / 2, center_y + height / 2
    elif extra_count > 0 and len(values) % 2 == 0:
        box = min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2])
    else:
        raise ValueError(f"{len(values)} numbers are neither a box nor a polygon")
    if not all(abs(value) <= MAX_NORMALIZED_COORDINATE for value in values):
        raise ValueError("coordinates must be fractions of the image size, from 0 to 1")
    return box
