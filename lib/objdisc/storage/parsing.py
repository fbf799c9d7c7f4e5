"""Parsing YAML and JSON with limits, so that no file exhausts the stack or the memory of the code that uses it."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import yaml

MAX_DEPTH = 32  # of nested lists and mappings
MAX_ALIAS_EXPANSION = 10**6  # the nodes and characters that all aliases of a file stand for

type YamlLoader = type[yaml.SafeLoader | yaml.BaseLoader]

_DEPTH_MESSAGE = f"it is nested more than {MAX_DEPTH} levels deep"
_TAG_PREFIX = "tag:yaml.org,2002:"
_OCTAL_OR_BASE_60 = re.compile(r"[-+]?0[0-9_]+|.*:.*")
_JSON_SURROGATE_PAIR = re.compile(rb"\\ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2}", re.IGNORECASE)


@dataclass
class _NodeExtent:
    """The extent of a YAML node after its aliases are expanded."""

    anchor: str | None = None
    size: int = 1
    depth: int = 0


def parse_json(content: bytes) -> Any:
    """Parse JSON of at most `MAX_DEPTH` levels, or raise `ValueError`."""
    try:
        value = json.loads(content)
    except RecursionError as error:
        raise ValueError(_DEPTH_MESSAGE) from error
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        containers = [item for item in level if isinstance(item, dict | list)]
        if not containers:
            return value
        level = [item for items in containers for item in (items.values() if isinstance(items, dict) else items)]
    raise ValueError(_DEPTH_MESSAGE)


def parse_yaml(content: bytes, loader: YamlLoader) -> Any:
    """Parse one YAML or JSON document, with merge keys. An empty document gives None.

    Args:
        loader: Constructs the values. With `yaml.BaseLoader`, every scalar is a string. Dates and numbers such as 010
            and 1:30 are always strings, because YAML 1.1 reads the latter as 8 and 90.

    Raises:
        yaml.YAMLError: if the syntax is invalid, a key is repeated, or a limit is exceeded.
    """
    # libyaml, unlike the pure Python parser, accepts tabs between tokens. Neither joins JSON's surrogate pairs.
    content = _JSON_SURROGATE_PAIR.sub(lambda match: json.loads(b'"%s"' % match[0]).encode(), content)
    _check_limits(content)
    root = yaml.compose(content, yaml.CSafeLoader)
    if root is None:
        return None
    nodes = list(_iterate_nodes(root))
    mappings = [node for node in nodes if isinstance(node, yaml.MappingNode)]
    for mapping in mappings:
        _check_duplicate_keys(mapping)
    merger = yaml.constructor.SafeConstructor()
    for mapping in mappings:
        merger.flatten_mapping(mapping)
    for node in filter(_is_misread_by_yaml_1_1, nodes):
        node.tag = f"{_TAG_PREFIX}str"
    try:
        return loader("").construct_document(root)
    except (ValueError, LookupError) as error:  # such as `!!int x`
        raise yaml.YAMLError(f"a value does not match its type: {error}") from error


def _check_limits(content: bytes) -> None:
    """Measure the document on its event stream, which needs no recursion and expands no alias."""
    open_nodes = [_NodeExtent()]
    extents_by_anchor: dict[str | None, _NodeExtent] = {}
    expansion = 0
    for event in yaml.parse(content, yaml.CSafeLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            if len(open_nodes) > MAX_DEPTH:
                raise _make_error(_DEPTH_MESSAGE, event)
            open_nodes.append(_NodeExtent(event.anchor, depth=1))
            continue
        if isinstance(event, yaml.CollectionEndEvent):
            extent = open_nodes.pop()
        elif isinstance(event, yaml.ScalarEvent):
            extent = _NodeExtent(event.anchor, size=1 + len(event.value))
        elif isinstance(event, yaml.AliasEvent):
            if event.anchor not in extents_by_anchor:
                raise _make_error(f"the alias *{event.anchor} refers to no complete anchor", event)
            extent = extents_by_anchor[event.anchor]
            expansion += extent.size
            if expansion > MAX_ALIAS_EXPANSION:
                raise _make_error(f"its aliases expand to more than {MAX_ALIAS_EXPANSION:,} characters", event)
            if len(open_nodes) - 1 + extent.depth > MAX_DEPTH:
                raise _make_error(_DEPTH_MESSAGE, event)
        else:
            continue
        extents_by_anchor[extent.anchor] = extent
        open_nodes[-1].size += extent.size
        open_nodes[-1].depth = max(open_nodes[-1].depth, extent.depth + 1)


def _iterate_nodes(node: yaml.Node) -> Iterator[yaml.Node]:
    yield node
    if isinstance(node, yaml.CollectionNode):
        for item in node.value:
            for child in item if isinstance(node, yaml.MappingNode) else [item]:
                yield from _iterate_nodes(child)


def _check_duplicate_keys(mapping: yaml.MappingNode) -> None:
    """Reject a repeated key, unless it repeats the same scalar value, which loses nothing."""
    values_by_key: dict[str, yaml.Node] = {}
    for key, value in mapping.value:
        if isinstance(key, yaml.ScalarNode) and key.tag != f"{_TAG_PREFIX}merge":
            first_value = values_by_key.setdefault(key.value, value)
            if first_value.value != value.value:  # child nodes compare by identity
                raise yaml.YAMLError(f"line {key.start_mark.line + 1} has the duplicate key {key.value!r}; keep one")


def _is_misread_by_yaml_1_1(node: yaml.Node) -> bool:
    if not isinstance(node, yaml.ScalarNode):
        return False
    type_name = node.tag.removeprefix(_TAG_PREFIX)
    return type_name == "timestamp" or (type_name in ("int", "float") and bool(_OCTAL_OR_BASE_60.fullmatch(node.value)))


def _make_error(problem: str, event: yaml.Event) -> yaml.YAMLError:
    assert event.start_mark is not None
    return yaml.YAMLError(f"{problem} at line {event.start_mark.line + 1}")
