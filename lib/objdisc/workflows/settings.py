"""The settings of a command or of a call, from its options."""

import os
from collections.abc import Mapping
from typing import Any

from objdisc.config import Preset, Settings, read_config, resolve_settings
from objdisc.run_store.directory import RunDirectory
from objdisc.storage.paths import StoragePath, parse_path


def build_settings(
    config: str | os.PathLike[str] | Mapping[str, Any] | None,
    preset: Preset | None = None,
    cluster_count: int | None = None,
    limit: int | None = None,
    recorded_values: Mapping[str, Any] | None = None,
) -> Settings:
    """Apply `config`, a file or its values, and then the options, to an earlier run's settings or to the preset."""
    recorded_values = recorded_values or {}
    config = config or {}
    file_values = config if isinstance(config, Mapping) else read_config(parse_path(config))
    options = {"preset": preset, "limit": limit, "cluster": None if cluster_count is None else {"count": cluster_count}}
    # Recorded settings are fully resolved, and would override every value of another preset.
    if (preset or file_values.get("preset")) not in (None, recorded_values.get("preset")):
        recorded_values = {}
    option_values = {name: value for name, value in options.items() if value is not None}
    return resolve_settings(recorded_values, file_values, option_values)


def read_recorded_preset(run_path: StoragePath) -> dict[str, Any]:
    """Return only the preset of a run's recorded settings, so that it goes on with its own models."""
    recorded_values = RunDirectory(run_path).read_record().setting_values
    return {"preset": recorded_values["preset"]} if "preset" in recorded_values else {}
