import pytest

from objdisc.errors import InputError
from objdisc.models.open_vocabulary.prompts import (
    ClassPrompts,
    Example,
    load_default_vocabulary,
    parse_prompts,
    read_text_prompts,
)


def test_parse_prompts_groups_synonyms_and_examples_by_class():
    sofa_example = Example("Sofa", "a.jpg")
    lamp_example = Example("lamp", "b.jpg")

    assert parse_prompts([" sofa |  couch", lamp_example, sofa_example]) == [
        ClassPrompts("sofa", ("sofa", "couch"), (sofa_example,)),
        ClassPrompts("lamp", (), (lamp_example,)),
    ]


@pytest.mark.parametrize(
    ("prompts", "message"),
    [
        ([" | "], "is empty"),
        (["ca\0t"], "control character"),
        (["cat", "Cat"], "twice"),
        ([Example("a", "a.jpg", (5, 5, 1, 1))], "x1 <= x2"),
    ],
)
def test_parse_prompts_rejects_invalid_prompts(prompts, message):
    with pytest.raises(InputError, match=message):
        parse_prompts(prompts)


def test_read_text_prompts_accepts_byte_order_mark_and_crlf(tmp_path):
    path = tmp_path / "names.txt"
    path.write_bytes("zèbre \r\n\r\ntraffic light\r\n".encode("utf-8-sig"))

    assert [prompts.name for prompts in parse_prompts(read_text_prompts(path))] == ["zèbre", "traffic light"]


def test_default_vocabulary_has_over_1000_classes():
    assert len(parse_prompts(load_default_vocabulary())) > 1000
