"""A size-bounded disk cache of backbone features. Results do not depend on whether it exists or is full."""

import errno
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import safetensors.torch
from safetensors import SafetensorError
from torch import Tensor

from objdisc.config import ResourceSettings
from objdisc.models.backbone import Backbone
from objdisc.storage.files import write_bytes
from objdisc.storage.hashing import KeyValue, compute_cache_key


class DirectoryStore:
    """Persists between runs. Each of `writer_count` processes may fill an equal share of the free space."""

    def __init__(self, directory: Path, max_gigabytes: float, writer_count: int = 1) -> None:
        self._directory = directory
        used_bytes = sum(file.stat().st_size for file in directory.glob("*.safetensors"))
        self.free_bytes = (max_gigabytes * 1e9 - used_bytes) / writer_count

    def get(self, key: str) -> bytes:
        path = self._directory / f"{key}.safetensors"
        return path.read_bytes() if path.exists() else b""

    def put(self, key: str, content: bytes) -> None:
        write_bytes(self._directory / f"{key}.safetensors", content)


class TemporaryFileStore:
    """Uses one unnamed file, which the operating system deletes even if the process is killed."""

    def __init__(self, file: IO[bytes], max_gigabytes: float) -> None:
        self._file = file
        self.free_bytes = max_gigabytes * 1e9
        self._extents: dict[str, tuple[int, int]] = {}

    def get(self, key: str) -> bytes:
        offset, length = self._extents.get(key, (0, 0))
        self._file.seek(offset)
        return self._file.read(length)

    def put(self, key: str, content: bytes) -> None:
        offset = self._file.seek(0, 2)
        self._extents[key] = (offset, self._file.write(content))


class FeatureCache:
    """Computes backbone features, and keeps them in `store` if there is one."""

    def __init__(self, store: DirectoryStore | TemporaryFileStore | None = None) -> None:
        self._store = store
        self._lock = threading.Lock()

    def get_features(
        self, backbone: Backbone, sources: Sequence[KeyValue], get_pixels: Callable[[int], Tensor]
    ) -> list[Tensor]:
        """Return the float16 [H, W, C] features of each source.

        Args:
            sources: values that determine each image's pixels.
            get_pixels: returns the preprocessed image of the source at an index. It is called only on a cache miss.
        """
        store = self._store
        if store is None or backbone.cache_key is None:
            return backbone.extract_features([get_pixels(index) for index in range(len(sources))])
        keys = [compute_cache_key(backbone.cache_key, source) for source in sources]
        with self._lock:
            cached = {index: _read_features(store, key) for index, key in enumerate(keys)}
        features = {index: tensor.to(backbone.device) for index, tensor in cached.items() if tensor is not None}
        missing_indices = [index for index in range(len(sources)) if index not in features]
        computed = backbone.extract_features([get_pixels(index) for index in missing_indices])
        features.update(zip(missing_indices, computed, strict=True))
        with self._lock:
            for index in missing_indices:
                _write_features(store, keys[index], features[index])
        return [features[index] for index in range(len(sources))]


def open_persistent_cache(resources: ResourceSettings, worker_count: int) -> FeatureCache:
    """Return one worker's cache in `resources.cache`. Without that setting, it stores nothing."""
    if resources.cache is None:
        return FeatureCache()
    return FeatureCache(DirectoryStore(resources.cache, resources.cache_gigabytes, worker_count))


@contextmanager
def open_training_cache(resources: ResourceSettings, worker_count: int) -> Iterator[FeatureCache]:
    """Yield one worker's cache. Training reads each image many times, so it falls back to a temporary file."""
    if resources.cache:
        yield open_persistent_cache(resources, worker_count)
        return
    with tempfile.TemporaryFile(prefix="objdisc-", buffering=0) as file:
        yield FeatureCache(TemporaryFileStore(file, resources.cache_gigabytes / worker_count))


def _read_features(store: DirectoryStore | TemporaryFileStore, key: str) -> Tensor | None:
    try:
        return safetensors.torch.load(store.get(key))["features"]
    except SafetensorError:  # missing or truncated
        return None


def _write_features(store: DirectoryStore | TemporaryFileStore, key: str, features: Tensor) -> None:
    if features.nbytes > store.free_bytes:
        return
    content = safetensors.torch.save({"features": features})
    store.free_bytes -= len(content)
    try:
        store.put(key, content)
    except OSError as error:
        if error.errno != errno.ENOSPC:
            raise
        store.free_bytes = 0
