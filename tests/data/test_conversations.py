"""The forms that conversations come in, and what is said about a bad one."""

import base64
import json

import pytest
from PIL import Image

from trainer import Conversations, InputError
from trainer.data.settings import DataConfig

IMAGE = {"type": "image"}


def text(words):
    return {"type": "text", "text": words}


def say(*contents):
    return [{"role": ("user", "assistant")[at % 2], "content": content} for at, content in enumerate(contents)]


def llava(*values):
    return [{"from": ("human", "gpt")[at % 2], "value": value} for at, value in enumerate(values)]


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "images").mkdir()
    for colour in ("red", "blue"):
        Image.new("RGB", (8, 6), colour).save(tmp_path / "images" / f"{colour}.png")
    (tmp_path / "images" / "broken.png").write_text("not a PNG")
    return tmp_path


def read(path, **options):
    return Conversations("data.path", str(path), DataConfig(**options), measure=lambda row: 0)


def written(folder, *rows, **options):
    (folder / "chats.json").write_text(json.dumps(rows))
    return read(folder / "chats.json", **options)


PAIR = ["images/red.png", "images/blue.png"]
INLINE = [{"type": "image", "image": PAIR[0]}, {"type": "image_url", "image_url": {"url": PAIR[1]}}]
FORMS = {
    "transformers": {"messages": say([*INLINE, text("Which?")], "7")},
    "trl": {"messages": say([IMAGE, IMAGE, text("Which?")], [text("7")]), "images": PAIR},
    "trl with no places": {"messages": say("Which?", 7), "images": PAIR},
    "prompt and completion": {"prompt": say("Which?"), "completion": say("", "7")[1:], "images": PAIR},
    "llava": {"conversations": llava("<image>\n<image>\nWhich?", "7"), "image": ["red.png", "blue.png"]},
    "the cauldron": {"texts": [{"user": "Which?", "assistant": "7", "source": "a"}], "images": PAIR},
    "question and answer": {"question": "Which?", "answer": 7, "image_paths": PAIR},
    "imagefolder": {"prompt": "Which?", "completion": "7", "file_names": PAIR},
    "to_json": {"messages": say("Which?", "7"), "images": [{"bytes": None, "path": path} for path in PAIR]},
    "markers in a part": {"messages": say([text("<image><image>Which?")], "7"), "images": PAIR},
    "json text": {"messages": json.dumps(say("Which?", "7")), "images": PAIR},
    "bare list": say([*INLINE, text("Which?")], "7"),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_conversation(form, folder):
    row = written(folder, FORMS[form]).example(0)
    assert (row.messages, row.answers) == (say([IMAGE, IMAGE, text("Which?")], [text("7")]), (1,))
    assert [image.getpixel((0, 0)) for image in row.images()] == [(255, 0, 0), (0, 0, 255)]


def test_the_answers_inside_a_prompt_are_not_learned(folder):
    turns = say("a", "b", "c", "d")
    dataset = written(folder, {"messages": turns}, {"prompt": turns[:3], "completion": turns[3:]})
    assert [row.answers for row in dataset.showcase(2)] == [(1, 3), (3,)]


def test_a_system_column_is_read_and_an_answer_can_be_switched_off(folder):
    turns = say("a", "b", "c", "d", "e", "f")
    turns[1]["weight"], turns[3]["weight"], turns[5]["loss"] = 0, 1, False
    dataset = written(folder, {"system": "Be brief.", "messages": turns})
    row = dataset.example(0)
    assert (row.messages[0], row.answers) == ({"role": "system", "content": [text("Be brief.")]}, (4,))
    assert "No conversation" in dataset.warnings[0]


def test_images_may_be_urls_of_data_or_of_files(folder):
    data = "data:image/png;base64," + base64.b64encode((folder / PAIR[0]).read_bytes()).decode()
    parts = [{"type": "image_url", "image_url": {"url": url}} for url in (data, f"file://{folder / PAIR[1]}")]
    found = written(folder, {"messages": say([*parts, text("Which?")], "7")}).fingerprint()
    assert found == written(folder, FORMS["trl"]).fingerprint()


@pytest.mark.parametrize("form", ["parquet", "saved"])
def test_a_table_holds_the_same_data_as_json(form, folder):
    datasets = pytest.importorskip("datasets")
    rows = [FORMS["trl"], {"messages": say([text("a")], [text("b")]), "images": []}]
    cells = [[{"bytes": (folder / name).read_bytes(), "path": None} for name in row["images"]] for row in rows]
    table = datasets.Dataset.from_dict({"messages": [row["messages"] for row in rows], "images": cells})
    table = table.cast_column("images", datasets.List(datasets.Image()))
    if form == "parquet":
        table.to_parquet(folder / "table" / "data" / "train-00000-of-00001.parquet")
        table.select([1]).to_parquet(folder / "table" / "data" / "test-00000-of-00001.parquet")
    else:
        datasets.DatasetDict(train=table, test=table.select([1])).save_to_disk(folder / "table")
    assert read(folder / "table").fingerprint() == written(folder, *rows).fingerprint()
    assert len(read(folder / "table", split="test")) == 1


BAD = [
    ("a caption", "must be an object"),
    ({"text": "a cat"}, "needs a list of messages"),
    ({"messages": say("a")}, "no answer"),
    ({"messages": say("a", " ")}, "message 2 is empty"),
    ({"messages": say("a", "b")[::-1]}, "before any message from the user"),
    ({"messages": [{"role": "robot", "content": "a"}]}, "the role 'robot'"),
    ({"messages": say("a", "\ud83d")}, "surrogate"),
    ({"messages": say("a", [IMAGE]), "image": PAIR[0]}, "an answer with an image"),
    ({"messages": say([{"type": "video"}], "b")}, "neither text nor an image"),
    ({"messages": say("a", "b"), "video": "a.mp4"}, "it has 'video'"),
    ({"messages": say([IMAGE], "b"), "images": PAIR}, "2 image.* 1 place"),
    ({"conversations": llava("<image> a", "b")}, "0 image.* 1 place"),
    ({"messages": say("<image>a", "b"), "images": []}, "has 0 image"),
    ({"messages": [*say("a"), {"role": "model", "content": "b", "weight": 0.5}]}, "neither 0 nor 1"),
    ({"messages": say("a", "b"), "image": "data:image/png;base64,a"}, "not base64"),
    ({"messages": say("a", "b"), "image": "file:///elsewhere/red.png"}, "outside"),
    ({"messages": say("a", "b"), "image": "green.png"}, "green.png is not there"),
    ({"messages": say("a", "b"), "image": "../red.png"}, "is outside"),
    ({"messages": say("a", "b"), "image": "images/broken.png"}, r"broken.png \(not an image"),
]


@pytest.mark.parametrize(("row", "words"), BAD, ids=[words for _, words in BAD])
def test_a_bad_row_is_named_or_left_out(row, words, folder):
    with pytest.raises(InputError, match=f"chats.json, row 2: .*{words}"):
        written(folder, FORMS["trl"], row)
    kept = written(folder, FORMS["trl"], row, skip_unreadable=True)
    assert len(kept) == 1
    assert "row 2" in kept.warnings[0]


def test_a_changed_image_is_noticed(folder):
    before = written(folder, FORMS["trl"])
    Image.new("RGB", (9, 6), "green").save(folder / PAIR[0])
    assert written(folder, FORMS["trl"]).fingerprint() != before.fingerprint()
    with pytest.raises(InputError, match=r"row 1: images/red\.png: it has changed"):
        before.example(0).images()


def test_the_arguments_of_tools_are_as_written_in_json_and_in_a_table(folder):
    datasets = pytest.importorskip("datasets")
    calls = [[{"function": {"name": "zoom", "arguments": given}}] for given in ({"by": 1.5}, {"times": 2, "at": "7"})]
    rows = [{"messages": [*say("a"), {"role": "assistant", "content": None, "tool_calls": own}]} for own in calls]
    datasets.Dataset.from_list(rows).to_parquet(folder / "chats.parquet")
    for dataset in (written(folder, *rows), read(folder / "chats.parquet")):
        assert [row.messages[1]["tool_calls"] for row in dataset.showcase(2)] == calls


def test_a_code_page_is_never_guessed(folder):
    row = {"messages": say("Qu'est-ce que c'est, à côté?", "Un éléphant très âgé, près de la forêt.")}
    (folder / "chats.jsonl").write_text(json.dumps(row, ensure_ascii=False), "cp1252")
    with pytest.raises(InputError, match=r"chats\.jsonl.*data\.encoding"):
        read(folder / "chats.jsonl")
    assert read(folder / "chats.jsonl", encoding="cp1252").example(0).text(0) == row["messages"][0]["content"]
