"""Files of prompts as people save them."""

import pytest

from tests.support.sources import read
from trainer.data.listing import Needs
from trainer.errors import InputError

NO_PIXELS = Needs(pixels=False)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_line_is_what_an_editor_shows_as_one(encoding, tmp_path):
    (file := tmp_path / "Prompts.TXT").write_bytes("a cat\r\n\r\n \r\na dog,\u2028sitting\nan owl\r".encode(encoding))
    records = read(file, needs=NO_PIXELS).records
    assert [record.captions for record in records] == [("a cat",), ("a dog, sitting",), ("an owl",)]
    assert records[-1].name.endswith("line 5")


def test_a_mistyped_path_is_not_taken_for_a_hub_id():
    with pytest.raises(InputError, match=r"dtaa/prompts\.txt does not exist"):
        read("dtaa/prompts.txt", needs=NO_PIXELS)


@pytest.mark.parametrize(("name", "text"), [("a.csv", "prompt,kind\na cat,pet"), ("a.jsonl", '{"prompt": "a cat"}')])
def test_a_table_of_prompts_alone_is_told_what_to_be(name, text, tmp_path):
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=r"only prompts reads them from a \.txt file"):
        read(tmp_path / name, needs=NO_PIXELS)
