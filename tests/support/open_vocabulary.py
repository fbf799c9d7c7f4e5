"""Fixtures for open-vocabulary tests. The tiny models have random weights."""

import csv
import functools

import pytest
import torch
import transformers

from objdisc.config import OWL_VIT
from objdisc.data.formats.readers import read_annotations
from objdisc.data.synthetic import write_synthetic_dataset
from objdisc.models.open_vocabulary.checkpoint import PretrainedCheckpoint

TINY_TRANSFORMER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}


@pytest.fixture(autouse=True)
def isolate_vocabulary_cache(tmp_path_factory, monkeypatch):
    cache_directory = tmp_path_factory.getbasetemp() / "vocabulary-cache"
    monkeypatch.setattr("objdisc.models.open_vocabulary.owl.CACHE_DIRECTORY", cache_directory)


@pytest.fixture(scope="session")
def annotated_images(tmp_path_factory):
    """Three synthetic images of balls, tiles and cogs."""
    directory = tmp_path_factory.mktemp("synthetic")
    write_synthetic_dataset(directory, labeled_count=3, discovery_count=0, heldout_count=0)
    return read_annotations(directory / "labeled").images


@pytest.fixture(scope="session")
def tiny_owlv2(tmp_path_factory):
    """The path of a checkpoint, as a string."""
    classes = (transformers.Owlv2Config, transformers.Owlv2ForObjectDetection, transformers.Owlv2ImageProcessor)
    return _save_tiny_owl(tmp_path_factory.getbasetemp() / "tiny-owlv2", *classes, patch_size=4)


@pytest.fixture(scope="session")
def tiny_owl_vit(tmp_path_factory):
    """The path of a checkpoint, as a string."""
    classes = (transformers.OwlViTConfig, transformers.OwlViTForObjectDetection, transformers.OwlViTImageProcessor)
    return _save_tiny_owl(tmp_path_factory.getbasetemp() / "tiny-owl-vit", *classes, patch_size=14)


@pytest.fixture(scope="session")
def tiny_grounding_dino(tmp_path_factory):
    """The path of a checkpoint, as a string."""
    return _save_tiny_grounding_dino(tmp_path_factory.getbasetemp() / "tiny-grounding-dino")


@functools.cache  # pytest runs a session fixture once for each conftest.py that imports it
def _save_tiny_owl(directory, config_class, network_class, processor_class, patch_size):
    torch.manual_seed(0)
    vision_config = TINY_TRANSFORMER | {"image_size": 112, "patch_size": patch_size}
    config = config_class(text_config=TINY_TRANSFORMER, vision_config=vision_config, projection_dim=32)
    network = network_class(config)
    for head in (network.box_head, network.class_head):  # the default initialization saturates every box and score
        for parameter in head.parameters():
            torch.nn.init.normal_(parameter, std=0.15)
    network.save_pretrained(directory)
    processor_class(size={"height": 112, "width": 112}).save_pretrained(directory)
    PretrainedCheckpoint(OWL_VIT).load(transformers.AutoTokenizer).save_pretrained(directory)
    return str(directory)


@functools.cache
def _save_tiny_grounding_dino(directory):
    # The model hard-codes BERT's ids of these tokens.
    special_tokens = {0: "[PAD]", 100: "[UNK]", 101: "[CLS]", 102: "[SEP]", 103: "[MASK]", 1012: ".", 1029: "?"}
    tokens = [special_tokens.get(token_id, f"[unused{token_id}]") for token_id in range(1030)]
    tokens += ["a", "cat", "dog", "left", "on", "racket", "the", "##s"]
    tokenizer = transformers.BertTokenizer(vocab={token: token_id for token_id, token in enumerate(tokens)})
    tokenizer.save_pretrained(directory)
    torch.manual_seed(0)
    config = transformers.GroundingDinoConfig(
        backbone_config=transformers.SwinConfig(
            embed_dim=8, depths=[1] * 4, num_heads=[1] * 4, window_size=2, out_indices=[2, 3, 4]
        ),
        text_config=transformers.BertConfig(**TINY_TRANSFORMER, vocab_size=len(tokens)),
        d_model=32,
        encoder_layers=1,
        decoder_layers=2,
        encoder_ffn_dim=32,
        decoder_ffn_dim=32,
        encoder_attention_heads=2,
        decoder_attention_heads=2,
        num_queries=20,
        max_text_len=16,
    )
    transformers.GroundingDinoForObjectDetection(config).save_pretrained(directory)
    processor = transformers.GroundingDinoImageProcessor(size={"shortest_edge": 128, "longest_edge": 192})
    processor.save_pretrained(directory)
    return str(directory)


def read_csv_rows(path):
    """Return a CSV file's rows, as dictionaries."""
    with path.open(encoding="utf-8") as file:
        return list(csv.DictReader(file))
