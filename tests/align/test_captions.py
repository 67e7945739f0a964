import json

import pytest

from visionbridge import VisionBridgeError
from visionbridge.align.captions import Caption, read_captions

CLEAN = 'file_name,text\na.png,"A café, red."\nsub/é b.png,Ein größeres Bild; blau\n'
ENTRIES = [
    {"file_name": "a.png", "text": "A café, red."},
    {"file_name": "sub/é b.png", "text": "Ein größeres Bild; blau"},
]
LINES = "\n".join(json.dumps(entry, ensure_ascii=False) for entry in ENTRIES)


@pytest.fixture
def read(tmp_path):
    (tmp_path / "sub").mkdir()
    for name in "a.png", "sub/é b.png":
        (tmp_path / name).touch()

    def read(name, data, column=None):
        (tmp_path / name).write_bytes(data if isinstance(data, bytes) else data.encode())
        return read_captions(tmp_path if name.lower().startswith("metadata") else tmp_path / name, None, column, "Q")

    return read


@pytest.mark.parametrize(
    ("name", "data"),
    [
        *(
            ("metadata.csv", CLEAN.replace("\n", "\r\n").encode(encoding))
            for encoding in ("utf-8", "utf-8-sig", "utf-16", "cp1252")
        ),
        ("metadata.csv", CLEAN.replace("\n", "\r")),
        ("Metadata.CSV", CLEAN.replace("sub/é", "sub\\e\u0301") + ",\n\n"),
        ("metadata.csv", 'sep=;\nFile Name ; Text;\na.png;A café, red.;\nsub/é b.png;"Ein größeres Bild; blau";\n'),
        (
            "captions.txt",
            "My captions\n\ncaption\tfile_name\nA café, red.\ta.png\nEin größeres Bild; blau\tsub/é b.png".encode(
                "utf-16"
            ),
        ),
        ("metadata.jsonl", LINES),
        ("metadata.jsonl", (LINES + "\n\n").replace("\n", "\r\n").encode("utf-8-sig")),
        ("metadata.jsonl", LINES.encode("utf-16")),
    ],
)
def test_a_file_as_people_save_it_gives_the_same_captions(read, tmp_path, name, data):
    assert read(name, data) == [Caption(tmp_path / entry["file_name"], "Q", entry["text"]) for entry in ENTRIES]


def test_llavas_json(read, tmp_path):
    turns = [{"from": "human", "value": "What is it?\n<image>"}, {"from": "gpt", "value": "A dog."}]
    entries = [{"id": "1", "image": "a.png", "conversations": turns}, {"id": "2", "conversations": turns}]
    assert read("chat.json", json.dumps(entries, indent=1)) == [Caption(tmp_path / "a.png", "What is it?", "A dog.")]


def test_another_column(read):
    assert read("metadata.csv", "file_name,label\na.png,cat", "Label")[0].answer == "cat"


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("metadata.csv", "file_name,text\na.png,red, and round", "line 2: it has more cells"),
        ("metadata.csv", "file_name,text\na.png,ok\nb.png,red", "line 3: there is no image"),
        ("metadata.csv", "file_name,text\na.png,", "line 2: its caption is empty"),
        ("metadata.csv", "file_name,label\na.png,red", "only file_name, label.*--column"),
        ("metadata.csv", "a.png,red", "no header"),
        ("metadata.csv", 'file_name,text\na.png,"red\na.png,blue\n', "line 3"),
        ("metadata.jsonl", LINES + '\n{"file', "line 3"),
        ("chat.json", '[{"image": "a.png", "conversations": []}]', "entry 1: its conversation"),
    ],
)
def test_a_fault_names_its_line(read, name, data, message):
    with pytest.raises(VisionBridgeError, match=message):
        read(name, data)


@pytest.mark.parametrize("text", ["1 m², €100", "£5 ½", "Ã©", "naïve — 写真", "°"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_valid_utf_8_is_never_taken_for_anything_else(read, text, encoding):
    assert read("metadata.csv", f'file_name,text\na.png,"{text}"\n'.encode(encoding))[0].answer == text
