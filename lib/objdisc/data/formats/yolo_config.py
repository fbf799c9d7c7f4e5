"""The files that name a YOLO data set's classes: Ultralytics YAML, Darknet's `.data` and plain lists."""

import functools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import PurePosixPath
from typing import Any

import yaml

from objdisc.data.annotations import LabelError
from objdisc.data.formats.reading import Reading
from objdisc.errors import InputError
from objdisc.storage.files import read_text, read_yaml
from objdisc.storage.paths import StoragePath

MAX_NAMES_FILE_BYTES = 10**7  # other programs use the suffix .data for large files
_YAML_SUFFIXES = (".yaml", ".yml")
_DARKNET_SUFFIX = ".data"
NAMES_FILE_SUFFIXES = (*_YAML_SUFFIXES, _DARKNET_SUFFIX, ".names", ".labels", ".txt")
STANDARD_YAML_NAMES = ("data.yaml", "data.yml", "dataset.yaml", "dataset.yml")
_STANDARD_LIST_NAMES = ("classes.txt", "obj.names", "_darknet.labels")
_STANDARD_NAMES = (*STANDARD_YAML_NAMES, *_STANDARD_LIST_NAMES)
_OTHER_LIST_PATTERN = re.compile(r"(names|labels|class_names)\.txt|.*\.(names|labels)")
_TRAINING_SPLITS = ("train", "val", "valid", "validation")
_SUBSET_DIRECTORY_PATTERN = re.compile(r"(?<![a-z])(train(ing)?|val(id(ation)?)?|test|labels|images|obj)(?![a-z])")


@dataclass(frozen=True)
class DatasetConfig:
    """The content of a names file."""

    path: StoragePath
    class_names: dict[str, str]  # by class index, as text
    splits: dict[str, list[str]] = field(default_factory=dict)  # directories and list files, by lowercase key
    dataset_path: str = "."  # what `splits` is relative to
    has_keypoints: bool = False
    list_path: StoragePath | None = None  # the list of names that the file refers to

    @property
    def training_entries(self) -> list[tuple[str, str]]:
        """The key and the path of each directory or list file that is trained on."""
        return [(key, entry) for key in _TRAINING_SPLITS for entry in self.splits.get(key, [])]


def read_config(path: StoragePath) -> DatasetConfig:
    """Read a names file, or raise `InputError`."""
    if path.suffix.lower() in _YAML_SUFFIXES:
        content = read_yaml(path, yaml.BaseLoader)  # keeps class names such as "no" and "007" as strings
    elif path.suffix.lower() == _DARKNET_SUFFIX:
        content = dict(re.findall(r"^[ \t]*(\w+)[ \t]*=[ \t]*(.*\S)", read_text(path), re.MULTILINE))
    else:
        content = {"names": _read_name_list(path)}
    names = content.get("names") if isinstance(content, dict) else None
    list_path = None
    if isinstance(names, str):
        list_path = path.parent / PurePosixPath(names.replace("\\", "/")).name
        names = _read_name_list(list_path) if list_path.is_file() else None
    if isinstance(names, list):
        names = {str(index): name for index, name in enumerate(names)}
    if not isinstance(names, dict) or not all(isinstance(name, str) for name in names.values()):
        raise InputError(f"{path} needs `names`, a list of the classes")
    values = {key.lower(): _parse_paths(value) for key, value in content.items()}
    return DatasetConfig(
        path,
        {index: name.strip() for index, name in names.items()},
        splits={key: values[key] for key in (*_TRAINING_SPLITS, "test") if key in values},
        dataset_path=next(iter(values.get("path", [])), "."),
        has_keypoints="kpt_shape" in content,
        list_path=list_path,
    )


def find_names_file(paths: Sequence[StoragePath]) -> DatasetConfig | None:
    """Read the names file among the files of one directory. `data.yaml` comes first, then one that declares splits.

    Raises:
        LabelError: Two files have equal precedence, and disagree.
    """
    configs = list(_read_configs(paths))
    has_standard_yaml = any(config.path.name.lower() in STANDARD_YAML_NAMES for config in configs)
    standard = [config for config in configs if config.path.name.lower() in _STANDARD_NAMES]
    declarations = [config for config in (standard if has_standard_yaml else configs) if config.training_entries]
    for other in declarations[1:]:
        if other.training_entries != declarations[0].training_entries:
            raise LabelError(f"{declarations[0].path} and {other.path} declare different splits; give one as --labeled")
    return _merge_configs(declarations or standard or configs) if configs else None


def is_names_file(path: StoragePath) -> bool:
    """Return whether `path` is a names file that `find_names_file` considers."""
    try:
        return any(_read_configs([path]))
    except InputError, PermissionError:
        return False


class NamesFiles:
    """Finds the class names for each directory of label files. Labeling tools write a list into each."""

    def __init__(self, reading: Reading, config: DatasetConfig | None) -> None:
        """`config` holds for the root. If it is the data set's declaration, no other file counts."""
        self._reading = reading
        self._configs_by_directory: dict[StoragePath, DatasetConfig] = {}
        self._declaration = config if reading.declaration else None
        self._own_configs: dict[StoragePath, DatasetConfig | None] = {}
        self._paths_by_directory: dict[StoragePath, list[StoragePath]] = defaultdict(list)
        if config:
            self._own_configs = {reading.root: config, config.path.parent: config}
        if not self._declaration:
            for path in filter(_may_be_names_file, reading.list_files(reading.root)):
                self._paths_by_directory[path.parent].append(path)

    def find_config(self, label_directory: StoragePath) -> DatasetConfig:
        """Return the names for the label files in `label_directory`.

        Raises:
            InputError: No file has them, or two files disagree.
        """
        if label_directory not in self._configs_by_directory:
            configs = [self._declaration] if self._declaration else self._find_configs(label_directory)
            self._reading.known_paths.update(
                path for config in configs for path in (config.path, config.list_path) if path
            )
            self._configs_by_directory[label_directory] = _merge_configs(configs)
        return self._configs_by_directory[label_directory]

    def _find_configs(self, label_directory: StoragePath) -> list[DatasetConfig]:
        ancestors = _iterate_ancestors(label_directory, len(label_directory.parts) - len(self._reading.root.parts) + 1)
        return self._read_own_configs(ancestors) or self._fallback_configs

    def _read_own_configs(self, directories: Iterable[StoragePath]) -> list[DatasetConfig]:
        configs = []
        for directory in directories:
            if directory not in self._own_configs:
                self._own_configs[directory] = find_names_file(self._paths_by_directory.get(directory, []))
            configs.append(self._own_configs[directory])
        return [config for config in configs if config]

    @functools.cached_property
    def _fallback_configs(self) -> list[DatasetConfig]:
        """The names files elsewhere in the data set, or in the larger data set of which it is a subset."""
        root = self._reading.root
        configs = self._read_own_configs(self._paths_by_directory)
        if configs:
            return configs
        for child in _iterate_ancestors(root, 2):
            parent = child.parent
            paths = (parent / name for name in _STANDARD_NAMES)
            config = find_names_file([path for path in paths if path.is_file()])
            if config and _is_subset_directory(root, config):
                return [config]
        raise InputError(f"{root} has YOLO label files but no class names; add data.yaml with `names`, or classes.txt")


def _iterate_ancestors(directory: StoragePath, count: int) -> Iterator[StoragePath]:
    """Yield `count` directories: `directory`, its parent, and so on."""
    for _ in range(count):
        yield directory
        directory = directory.parent


def _is_subset_directory(directory: StoragePath, config: DatasetConfig) -> bool:
    """Return whether `directory` belongs to the data set of `config`, which lies above it."""
    parts = directory.parts[len(config.path.parts) - 1 :]
    declared_names = {name for entries in config.splits.values() for entry in entries for name in entry.split("/")}
    if all(part in declared_names or _SUBSET_DIRECTORY_PATTERN.search(part.lower()) for part in parts):
        return True
    is_list = config.path.name in _STANDARD_LIST_NAMES
    return is_list and len(parts) == 1 and not (directory / "labels").is_dir()


def _may_be_names_file(path: StoragePath) -> bool:
    name = path.name.lower()
    is_list = name in _STANDARD_LIST_NAMES or _OTHER_LIST_PATTERN.fullmatch(name)
    has_name = is_list or name.endswith((*_YAML_SUFFIXES, _DARKNET_SUFFIX))
    return bool(has_name) and path.stat().st_size <= MAX_NAMES_FILE_BYTES


def _read_configs(paths: Iterable[StoragePath]) -> Iterator[DatasetConfig]:
    for path in filter(_may_be_names_file, paths):
        try:
            yield read_config(path)
        except InputError, PermissionError:
            # A file with another name may belong to another program.
            if path.name.lower() in _STANDARD_NAMES:
                raise


def _merge_configs(configs: Sequence[DatasetConfig]) -> DatasetConfig:
    """Return the config with the most names, after checking that the others agree with it."""
    longest = max(configs, key=lambda config: len(config.class_names))
    for config in configs:
        for index, name in config.class_names.items():
            if longest.class_names.get(index) != name:
                raise LabelError(
                    f"class {index} is {name!r} in {config.path} but {longest.class_names.get(index)!r} in "
                    f"{longest.path}; remove one of these names files"
                )
    return replace(longest, has_keypoints=any(config.has_keypoints for config in configs))


def _read_name_list(path: StoragePath) -> list[str]:
    return read_text(path).rstrip().splitlines()


def _parse_paths(value: Any) -> list[str]:
    entries = value if isinstance(value, list) else [value]
    paths = (entry.strip().replace("\\", "/") for entry in entries if isinstance(entry, str))
    return [path for path in paths if path not in ("", "~", "null", "None")]
