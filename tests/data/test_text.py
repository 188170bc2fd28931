"""Text in any encoding reads as it was typed, or is refused by name, and never drives the terminal."""

import codecs
import logging

import pytest

from tests.support.sources import lay_out, read
from trainer.data.text import decode_text
from trainer.errors import InputError
from trainer.reporting import console
from trainer.reporting.console import Console

pytestmark = pytest.mark.smoke  # the whole file takes a second or two

SHORT = ["a", "007", "café", "猫", "кот", "고양이", "قطة", "😀😀", ">_<, ^_^", "\x1b[31mred", "# coding: cp1251 é", ""]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_unicode_needs_no_guess(encoding):
    for text in SHORT:
        assert decode_text(f"\ufeff{text}".encode(encoding), "a.txt", None) == text
        assert decode_text(f"\ufeff{text}".encode(encoding), "a.txt", "cp1252") == text
        if "16" not in encoding or text.isascii():
            assert decode_text(text.encode(encoding), "a.txt", encoding) == text


def test_the_named_encoding_is_obeyed_also_where_the_bytes_would_pass_for_utf8(tmp_path):
    lay_out(tmp_path, "a.png", "b.png")
    (tmp_path / "a.txt").write_bytes("茅".encode("gbk"))
    (tmp_path / "b.txt").write_bytes("a naïve 猫".encode("utf-8-sig"))
    assert read(tmp_path).captions()[0] == "é"
    assert read(tmp_path, encoding="gbk").captions() == ["茅", "a naïve 猫"]


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1252", "a café in Paris"),
        ("shift_jis", "赤い猫がソファに座っている"),
        ("gbk", "一只红色的猫坐在沙发上 女孩, 微笑, 蓝天 北京的夜景 a photo of 熊猫"),
        ("utf-16-le", "рыжий кот сидит на диване"),
        ("utf-16-le", "кот"),
        ("utf-16-be", "a cat"),
        ("utf-32-le", "a cat"),
        ("cp866", "кот сидит на окне"),
        ("mac_roman", "a café in Paris at night"),
        ("cp1251", "кот"),
    ],
)
def test_a_code_page_is_never_guessed(encoding, text, tmp_path):
    (lay_out(tmp_path, "a.png") / "a.txt").write_bytes(text.encode(encoding))
    with pytest.raises(InputError, match=r"a\.txt, line 1: this is not text in UTF-8.*data\.encoding"):
        read(tmp_path)
    assert read(tmp_path, encoding=encoding).captions() == [text]


def test_a_file_that_is_not_in_the_named_encoding_is_refused():
    with pytest.raises(InputError, match=r"a\.txt, line 2: this is not text in shift_jis.*data\.encoding"):
        decode_text("a cat\nin a café".encode("cp1252"), "a.txt", "shift_jis")


def test_a_damaged_unicode_file_is_not_taken_for_a_code_page():
    with pytest.raises(InputError, match=r"line 2: this is not text .* as its byte-order mark says.*data\.encoding"):
        decode_text(codecs.BOM_UTF8 + b"a cat\nin a caf\xe9", "a.txt", "cp1252")


def test_control_characters_are_shown_as_text(tmp_path, capsys, monkeypatch):
    typed, shown = "a\x1b[2J\x9b\x07\r\u202eb", r"a\x1b[2J\x9b\x07\r\u202eb"
    monkeypatch.setattr(logging.getLogger(), "handlers", [])
    monkeypatch.setattr(logging, "raiseExceptions", True)
    console.log_to(tmp_path / "train.log", 0)
    logging.getLogger("library").warning(typed)
    logging.getLogger().handlers[0].close()
    Console().warn(typed)
    Console().table(["caption"], [[typed]])
    with pytest.raises(InputError) as refusal:
        read(lay_out(tmp_path / "data", f"{typed}.png", captioned=False))
    assert capsys.readouterr().out.count(shown) == 2
    assert shown in str(refusal.value)
    assert shown in (tmp_path / "train.log").read_text()
