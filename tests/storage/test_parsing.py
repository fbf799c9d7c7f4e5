import json

import pytest
import yaml

from objdisc.errors import InputError
from objdisc.storage.files import read_yaml
from objdisc.storage.parsing import MAX_DEPTH, parse_json
from objdisc.storage.records import read_json_or_empty, read_versioned_json


def make_alias_chain(template, length):
    lines = (f"a{index + 1}: &a{index + 1} {template.replace('*', f'*a{index}')}" for index in range(length))
    return "\n".join(["a0: &a0 {x: 1}", *lines])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("# only a comment", None),
        ("a: &a {x: 1, y: 2}\nb: {<<: *a, x: 3}", {"a": {"x": 1, "y": 2}, "b": {"x": 3, "y": 2}}),
        ("a: 1\na: 1", {"a": 1}),
        ("a:\t1\t# comment", {"a": 1}),
        ("[2024-13-45, 2024-01-05, 030, 1:30, 0, 0.5]", ["2024-13-45", "2024-01-05", "030", "1:30", 0, 0.5]),
        (json.dumps({"a": {"b": "\N{ZEBRA FACE}"}}, indent="\t"), {"a": {"b": "\N{ZEBRA FACE}"}}),
    ],
)
def test_read_yaml_loads_valid_document(tmp_path, text, expected):
    (tmp_path / "a.yaml").write_text(text)

    assert read_yaml(tmp_path / "a.yaml") == expected


def test_base_loader_gives_strings_and_applies_merge_keys(tmp_path):
    (tmp_path / "a.yaml").write_text("a: &a {x: no, y: 1}\nb: {<<: *a, y: 007}")

    assert read_yaml(tmp_path / "a.yaml", yaml.BaseLoader)["b"] == {"x": "no", "y": "007"}


@pytest.mark.parametrize("loader", [yaml.SafeLoader, yaml.BaseLoader])
@pytest.mark.parametrize(
    ("text", "message"),
    [
        pytest.param(make_alias_chain("[*, *, *, *, *, *, *, *]", 12), "aliases expand", id="alias-expansion"),
        pytest.param(make_alias_chain("{<<: [*, *, *, *, *, *, *, *]}", 12), "aliases expand", id="merge-expansion"),
        pytest.param(f"a: &a {'x' * 10_000}\nb: [{'*a, ' * 200}]", "aliases expand", id="long-scalar"),
        pytest.param(make_alias_chain("[*]", 100), "levels deep", id="deep-aliases"),
        pytest.param("a: " + "[" * 600 + "]" * 600, "levels deep at line 1", id="deep-flow"),
        pytest.param("- " * 100_000, "levels deep", id="deep-block"),
        ("a: &a [*a]", "no complete anchor"),
        ("a: {b: 1}\na: {c: 2}", "line 2 has the duplicate key 'a'"),
        ('{"a": {"b": 1, "b": 2}}', "duplicate key 'b'"),
        ("a:\n\tb: 1", "line 2, column 1; indent with spaces"),
    ],
)
def test_read_yaml_rejects_document_in_one_line(tmp_path, loader, text, message):
    (tmp_path / "a.yaml").write_text(text)

    with pytest.raises(InputError, match=message) as error:
        read_yaml(tmp_path / "a.yaml", loader)

    assert "\n" not in str(error.value)


@pytest.mark.parametrize("text", ["!!int x", "!!bool x", "!!python/name:os.getcwd"])
def test_read_yaml_rejects_invalid_tagged_value(tmp_path, text):
    (tmp_path / "a.yaml").write_text(text)

    with pytest.raises(InputError, match="is not YAML"):
        read_yaml(tmp_path / "a.yaml")


def test_parse_json_accepts_max_depth():
    assert parse_json(b"[" * MAX_DEPTH + b"]" * MAX_DEPTH)


@pytest.mark.parametrize("depth", [MAX_DEPTH, 500_000])
def test_deep_json_record_is_corrupt(tmp_path, depth):
    (tmp_path / "a.json").write_text('{"format": 1, "a": ' + "[" * depth + "]" * depth + "}")

    assert read_json_or_empty(tmp_path / "a.json") == {}
    with pytest.raises(InputError, match="is damaged"):
        read_versioned_json(tmp_path / "a.json", 1)
