"""Settings and presets. docs/settings.md describes each one."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeInt,
    PlainSerializer,
    PlainValidator,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from objdisc.errors import InputError, format_validation_error
from objdisc.storage.files import read_yaml
from objdisc.storage.hashing import KeyRecord
from objdisc.storage.paths import StoragePath, parse_path

Preset = Literal["general", "self_supervised", "challenge", "baseline"]
ProposalType = Literal["frozen_rcnn", "open_vocabulary"]
EmbedderType = Literal["roi_pooling", "crop", "joint"]
Fraction = Annotated[float, Field(ge=0, le=1)]
# Workers do not share the driver's working directory.
AbsolutePath = Annotated[Path, AfterValidator(lambda path: path.expanduser().resolve())]
AbsoluteStoragePath = Annotated[
    StoragePath, PlainValidator(lambda path: parse_path(str(path)).resolve()), PlainSerializer(str)
]

DEFAULT_PRESET: Preset = "general"
DINO = "vit_small_patch16_224.dino"
DINOV2 = "vit_small_patch14_reg4_dinov2.lvd142m"
DINO_RESNET = "resnet50.dino"
OWL_VIT = "google/owlvit-base-patch32"


def resolve_model_name(name: str) -> str:
    """Return the absolute path of `name` if it is a directory, and otherwise `name`, as a model on the hub."""
    path = Path(name).expanduser()
    return str(path.resolve()) if path.is_dir() else name


class Section(BaseModel):
    """A group of settings. A field's alias, or else its name, is its key in YAML, `run.json` and cache keys."""

    # `validate_default` makes a default of 10 hash like the 10.0 that is read back from run.json.
    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, validate_default=True, serialize_by_alias=True
    )

    key_tag: ClassVar[str]
    # These settings are always hashed, in this order. Never extend the list: any other setting is hashed only when it
    # differs from its default, so that adding a setting invalidates no stored stage.
    always_hashed: ClassVar[tuple[str, ...]] = ()

    @field_validator("*", mode="before")
    @classmethod
    def _check_boolean(cls, value: object, info: ValidationInfo) -> object:
        # pydantic would read `count: yes` as 1.
        if value is True and cls.model_fields[str(info.field_name)].annotation is not bool:
            raise ValueError("this setting is not a boolean, got true")
        return value

    def to_key_record(self) -> KeyRecord:
        """Return the values that identify this section in a cache key."""
        values = self.model_dump()
        non_default_values = self.model_dump(exclude_defaults=True)
        names = [*self.always_hashed, *sorted(non_default_values.keys() - self.always_hashed)]
        return KeyRecord(self.key_tag, **{name: values[name] for name in names})


class BackboneSettings(Section):
    name: str = DINOV2
    weights: AbsoluteStoragePath | None = None
    max_grid_size: Annotated[int, Field(alias="grid", ge=8, le=128)] = 48


class ProposalSettings(Section):
    type: ProposalType = "frozen_rcnn"
    model: Annotated[str, AfterValidator(resolve_model_name)] = OWL_VIT  # only for `open_vocabulary`


class EmbedderSettings(Section):
    type: EmbedderType | None = None
    backbone: Annotated[BackboneSettings | None, Field(alias="trunk")] = None  # None: the generator's backbone

    def resolve_type(self, crop_size: int) -> EmbedderType:
        """Return `type`, whose default depends on `extract.crop_size`."""
        return self.type or ("crop" if crop_size else "roi_pooling")


class BaseTrainingSettings(Section):
    key_tag = "BaseSettings"
    always_hashed = ("views_per_image", "mosaics", "epochs", "min_steps", "batch_size", "learning_rate")

    views_per_image: PositiveFloat = 0.8
    mosaics: tuple[Annotated[int, Field(ge=1, le=8)], ...] = Field(default=(1, 2, 3, 1, 2), min_length=1)
    epochs: PositiveInt = 5
    min_steps: PositiveInt = 1000
    batch_size: PositiveInt = 2
    learning_rate: PositiveFloat = 1.5e-3
    images_per_class: PositiveInt = 12


class SelfTrainingSettings(Section):
    key_tag = "SelfTrainingSettings"
    always_hashed = ("rounds", "images", "steps")

    rounds: NonNegativeInt = 2
    images: PositiveInt = 400
    steps: PositiveInt = 200


class ExtractSettings(Section):
    key_tag = "ExtractSettings"
    always_hashed = ("class_aware", "crop_size", "regions_per_image", "min_score")

    class_aware: bool = False
    crop_size: int = Field(default=0, ge=0, le=1024)
    regions_per_image: PositiveInt = 24
    min_score: Fraction = 0.2


class ClusterSettings(Section):
    key_tag = "ClusterSettings"
    always_hashed = ("count", "curate", "rows_per_image")

    count: PositiveInt | None = None
    curate: bool = True
    rows_per_image: PositiveFloat = 10
    method: Literal["kmeans", "agglomerative"] = "kmeans"


class TrainSettings(Section):
    key_tag = "TrainSettings"
    always_hashed = ("classifier", "regressor", "full_clusters", "full_steps")

    classifier: bool = True
    regressor: bool = True
    full_clusters: tuple[NonNegativeInt, ...] = ()
    full_steps: PositiveInt = 200


class DetectSettings(Section):
    key_tag = "DetectSettings"
    always_hashed = ("regions_per_image", "min_score")

    regions_per_image: PositiveInt = 50
    min_score: Fraction = 0.05


class ResourceSettings(Section):
    """Where and how fast the work runs. No cache key includes these settings."""

    executor: Literal["ray", "local"] = "ray"
    workers: PositiveInt | None = None
    gpus: NonNegativeInt | None = None
    wait_minutes: PositiveFloat = 30
    checkpoint_seconds: float = Field(default=30, ge=0)
    cache: AbsolutePath | None = None
    cache_gigabytes: float = Field(default=16, ge=0)

    def get_max_workers(self, task_count: int) -> int:
        """Return how many workers `task_count` tasks may use."""
        return min(task_count, self.workers or task_count, self.gpus or task_count)


class Settings(Section):
    """The defaults are those of `self_supervised`. Cache keys depend on them, so only presets may change values."""

    preset: Preset = "self_supervised"
    seed: int = Field(default=0, ge=0, lt=2**31)
    limit: PositiveInt | None = None
    backbone: Annotated[BackboneSettings, Field(alias="trunk")] = BackboneSettings()
    proposals: ProposalSettings = ProposalSettings()
    embedder: EmbedderSettings = EmbedderSettings()
    base: BaseTrainingSettings = BaseTrainingSettings()
    self_training: SelfTrainingSettings = SelfTrainingSettings()
    extract: ExtractSettings = ExtractSettings()
    cluster: ClusterSettings = ClusterSettings()
    train: TrainSettings = TrainSettings()
    detect: DetectSettings = DetectSettings()
    resources: ResourceSettings = ResourceSettings()

    @model_validator(mode="after")
    def _check_crop_size(self) -> Settings:
        if self.embedder.type in ("crop", "joint") and not self.extract.crop_size:
            raise ValueError(f"embedder.type is {self.embedder.type!r}, so extract.crop_size must be greater than 0")
        return self

    @model_validator(mode="after")
    def _check_generator(self) -> Settings:
        if self.proposals.type == "open_vocabulary":
            for name, value in (
                ("extract.class_aware", self.extract.class_aware),
                ("train.full_clusters", self.train.full_clusters),
            ):
                if value:
                    raise ValueError(f"{name} needs a trainable proposal generator; use the preset self_supervised")
        return self


_PRESETS: dict[str, dict[str, Any]] = {
    "general": {
        "trunk": {"grid": 32},
        "proposals": {"type": "open_vocabulary"},
        "embedder": {"type": "joint"},
        "self_training": {"rounds": 0},
        "extract": {"crop_size": 84, "regions_per_image": 32},
        "cluster": {"rows_per_image": 16, "method": "agglomerative"},
        "detect": {"min_score": 0.15},
    },
    "self_supervised": {},
    "challenge": {
        "trunk": {"name": DINO, "grid": 32},
        "self_training": {"rounds": 0},
        "extract": {"crop_size": 96, "min_score": 0.28},
        "detect": {"regions_per_image": 30},
    },
    "baseline": {
        "trunk": {"name": DINO, "grid": 32},
        "self_training": {"rounds": 0},
        "extract": {"class_aware": True, "crop_size": 224, "regions_per_image": 10, "min_score": 0.05},
        "cluster": {"count": 80, "curate": False},
        "train": {"classifier": False, "regressor": False},
        "detect": {"regions_per_image": 10},
    },
}


def resolve_settings(*overrides: Mapping[str, Any]) -> Settings:
    """Apply `overrides`, in order, to the settings of the preset that they select."""
    merged: dict[str, Any] = {"preset": DEFAULT_PRESET}
    for override in overrides:
        merged = _merge_recursively(merged, override)
    preset_values = _PRESETS.get(str(merged.get("preset")), {})
    try:
        return Settings.model_validate(_merge_recursively(preset_values, merged))
    except ValidationError as error:
        raise InputError(f"invalid setting {format_validation_error(error)}") from error


def read_config(path: StoragePath) -> dict[str, Any]:
    """Read setting overrides from a YAML or JSON file. An empty section overrides nothing."""
    content = read_yaml(path) or {}
    if not isinstance(content, dict):
        raise InputError(f"{path} must contain a YAML mapping of settings, such as `seed: 1`")
    return {name: value for name, value in content.items() if value is not None or not _is_section(name)}


def _is_section(name: object) -> bool:
    fields = Settings.model_fields.items()
    return any(name == (field.alias or key) and isinstance(field.default, Section) for key, field in fields)


def _merge_recursively(defaults: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(defaults)
    for name, value in overrides.items():
        is_nested = isinstance(value, Mapping) and isinstance(defaults.get(name), Mapping)
        merged[name] = _merge_recursively(defaults[name], value) if is_nested else value
    return merged
