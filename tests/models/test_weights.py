import hashlib
from unittest.mock import Mock

import pytest
import torch
from torchvision.ops import box_iou

from objdisc.config import DINO, DINO_RESNET, DINOV2, BackboneSettings, resolve_settings
from objdisc.data.formats.readers import read_annotations
from objdisc.errors import InputError
from objdisc.models.hub import ModelNotFoundError
from objdisc.models.image_batch import ImageLoader
from objdisc.models.region_extractor import load_region_extractor
from objdisc.models.spec import ExtractorSpec, get_model_eligibility
from objdisc.models.weights import (
    BackboneSpec,
    CheckpointHeader,
    find_packaged_checkpoint,
    get_backbone_eligibility,
    resolve_weights_path,
)


@pytest.mark.parametrize(
    ("name", "expected"),
    [(DINO, True), (DINO_RESNET, True), (DINOV2, False), ("vit_small_patch16_224.augreg_in1k", False)],
)
def test_only_self_supervised_imagenet_weights_are_eligible(name, expected):
    assert get_backbone_eligibility(BackboneSettings(name=name)).is_eligible is expected


@pytest.mark.parametrize(
    ("generator_backbone", "embedder_backbone", "expected", "deciding_backbones"),
    [
        (DINO, None, True, [DINO]),
        (DINO, DINO_RESNET, True, [DINO, DINO_RESNET]),
        (DINO, DINOV2, False, [DINOV2]),
        (DINOV2, DINO, False, [DINOV2]),
        (DINOV2, None, False, [DINOV2]),
    ],
)
def test_model_is_eligible_only_if_every_backbone_is(
    generator_backbone, embedder_backbone, expected, deciding_backbones
):
    embedder = {"trunk": {"name": embedder_backbone}} if embedder_backbone else {}

    eligibility = get_model_eligibility(
        resolve_settings({"preset": "self_supervised", "trunk": {"name": generator_backbone}, "embedder": embedder})
    )

    assert eligibility.is_eligible is expected
    assert [reason.split()[0] for reason in eligibility.reasons] == deciding_backbones


def test_verify_weights_names_both_checksums(tmp_path):
    path = tmp_path / "weights.safetensors"
    path.write_bytes(b"weights")
    settings = BackboneSettings(weights=path)
    assert BackboneSpec.from_settings(settings).verify_weights() == path

    with pytest.raises(InputError, match=f"SHA-256 abc, got {hashlib.sha256(b'weights').hexdigest()}"):
        BackboneSpec(settings, "abc").verify_weights()


def test_unavailable_weights_raise_input_error(tmp_path, monkeypatch):
    monkeypatch.setattr("objdisc.models.weights.fetch_model_file", Mock(side_effect=ModelNotFoundError("offline")))

    with pytest.raises(InputError, match=rf"cannot get the weights of timm/{DINO}.*: offline$"):
        resolve_weights_path(BackboneSettings(name=DINO))
    with pytest.raises(InputError, match=r"needs trunk\.weights"):
        resolve_weights_path(BackboneSettings(name=DINO_RESNET))
    with pytest.raises(InputError, match="is not a file"):
        resolve_weights_path(BackboneSettings(weights=tmp_path / "missing.pth"))


@pytest.mark.parametrize(
    ("preset", "expected_stem"), [("self_supervised", "general"), ("challenge", "challenge"), ("baseline", "challenge")]
)
def test_each_preset_has_a_small_packaged_checkpoint_with_the_voc_classes(preset, expected_stem):
    path = find_packaged_checkpoint(BackboneSpec.from_settings(resolve_settings({"preset": preset}).backbone))
    class_names = CheckpointHeader.read(path).class_names

    assert path.stem == expected_stem
    assert path.stat().st_size < 15e6
    assert (len(class_names), class_names[0], class_names[-1]) == (20, "aeroplane", "tvmonitor")


def test_other_backbone_weights_have_no_packaged_checkpoint():
    with pytest.raises(InputError, match="give --labeled"):
        find_packaged_checkpoint(BackboneSpec(BackboneSettings(), sha256="abc"))


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["self_supervised", "challenge"])
def test_packaged_checkpoint_detects_voc_objects(shared_directory, preset):
    """A change to the network that keeps the shapes of its weights can still make them useless."""
    settings = resolve_settings({"preset": preset, "trunk": {"grid": 24}, "extract": {"crop_size": 0}})
    spec = ExtractorSpec.from_settings(settings)
    path = find_packaged_checkpoint(spec.backbone)
    class_names = CheckpointHeader.read(path).class_names
    extractor = load_region_extractor(spec, path, torch.device("cpu"))
    images = read_annotations(shared_directory / "data/VOCdevkit/VOC2007").images[:8]
    loader = ImageLoader([image.record for image in images], extractor.input_spec)

    correct_count = 0
    for image, regions in zip(images, loader.map_batches(extractor.predict), strict=True):
        gt_boxes = torch.tensor([annotation.box for annotation in image.annotations])
        iou, gt_index = box_iou(torch.tensor(regions.boxes[:1]), gt_boxes)[0].max(dim=0)
        correct_count += iou > 0.5 and image.annotations[gt_index].name == class_names[regions.known.classes[0]]

    assert correct_count >= 6
