"""Documents are read as they were meant, however they were saved."""

import codecs
import json

import pytest

from kvrelay import Document, InvalidRequestError
from kvrelay._adding import Upload
from kvrelay._document_files import Entry, read_path
from kvrelay._file_filter import FileFilter
from kvrelay.v1.corpus_pb2 import AddRequest

TEXT = "# Café\n\nThe “naïve” pump costs 5 €.\n"
LINES = [{"id": "a", "text": TEXT}, {"id": 7, "text": "x\u2028y", "year": 1}]


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def read(name, data, encoding=None):
        (tmp_path / name).write_bytes(data)
        return list(read_path(name, encoding, FileFilter()))

    return read


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
)
def test_text_is_the_same_in_any_usual_encoding(read, encoding, end):
    (entry,) = read("a.md", TEXT.replace("\n", end).encode(encoding))
    assert (entry.id, entry.text, entry.outcome) == ("a.md", TEXT, "")
    assert ("Windows-1252" in entry.detail) == (encoding == "cp1252")


@pytest.mark.parametrize(
    ("text", "encoding", "named"),
    [
        ("Prom odpływa o świcie, a bilet można kupić na przystani.", "cp1250", "Windows-1250"),
        ("Přívoz odjíždí v sedm hodin a lístek stojí třicet korun.", "cp1250", "Windows-1250"),
        ("Vapur sabah yedide kalkıyor, bilet iskelede satılır.", "cp1254", "Windows-1254"),  # noqa: RUF001
        ("La fenêtre où est né ce garçon très âgé.", "cp1252", "Windows-1252"),
        ("It’s 20 °C", "cp1252", "Windows-1252"),  # noqa: RUF001
        ("Фильтр стоит пять фунтов.", "cp1251", "Windows-1251"),
        ("ポンプは五円です。", "shift_jis", "CP932"),
        ("Фильтр стоит пять фунтов.", "utf-16-le", "utf-16-le"),
    ],
)
def test_a_guessed_encoding_is_named_with_the_way_to_correct_it(read, text, encoding, named):
    (guessed,) = read("a.txt", text.encode(encoding))
    assert (guessed.text, guessed.outcome) == (text, "")
    assert named in guessed.detail
    assert "--encoding" in guessed.detail
    for data in (text.encode(encoding), text.encode("utf-16")):
        assert read("a.txt", data, encoding) == [Entry("a.txt", text)]


def test_an_encoding_is_guessed_from_the_whole_file(read):
    text = "x = 1\n" * 50_000 + "Prom odpływa o świcie, a bilet można kupić na przystani.\n" * 20
    assert read("a.txt", text.encode("cp1250"))[0].text[-60:] == text[-60:]


@pytest.mark.parametrize("name", ["a.jsonl", "a.JSON", "a.ndjson"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_lines_and_lists_give_their_documents(read, name, encoding):
    lines = "\r\n\r\n".join(json.dumps(line, ensure_ascii=False) for line in LINES)
    for text in (lines, json.dumps(LINES, indent=2)):
        entries = read(name, text.encode(encoding))
        assert [(entry.id, entry.text) for entry in entries] == [("a", TEXT), ("7", "x\u2028y")]


def test_a_bad_line_is_named_and_loses_no_other(read):
    good = json.dumps({"id": "é" * 9, "text": "t"}, ensure_ascii=False).encode()
    bad = [
        b"{",
        b"[]",
        b'{"text": "t"}',
        b'{"id": "x"}',
        b'{"id": "x", "text": "\\ud800"}',
        b"\xff",
    ]
    entries = read("a.jsonl", b"\n".join([good, *bad, codecs.BOM_UTF8 + good]))
    assert [entry.id for entry in entries[1:-1]] == [f"a.jsonl, line {n}" for n in range(2, 8)]
    assert [entry.outcome for entry in entries] == ["", *["failed"] * 6, ""]


def test_a_damaged_list_of_documents_is_not_silently_taken_for_one_text(read):
    entries = read("a.json", json.dumps([{"id": "x"}, *LINES], indent=2).encode())
    assert [entry.outcome for entry in entries] == ["failed", "", ""]
    (entry,) = read("a.json", json.dumps(LINES, indent=2).replace("\n]", ",\n]").encode())
    assert ("taken as one text" in entry.detail, "line 1" in entry.detail) == (True, True)
    assert read("a.json", b'{"x": 1,}')[0].detail == ""


def test_a_folder_gives_its_text_files_and_says_what_it_skipped(read, tmp_path):
    for folder in ("docs/sub", "docs/.git"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "docs/loop").symlink_to(tmp_path / "docs")
    files = {
        "b.py": b"x = 1",
        "sub/a.json": b'{"x": 1}',
        ".git/c": b"c",
        "empty": b"",
        "d.pdf": b"%PDF-1",
    }
    for name, data in (files | {"e.png": b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR\0\0\1"}).items():
        read(f"docs/{name}", data)
    outcomes = {
        entry.id: entry.outcome for entry in read_path(tmp_path / "docs", None, FileFilter())
    }
    skipped = dict.fromkeys(("docs/d.pdf", "docs/e.png", "docs/empty", "docs/loop"), "skipped")
    assert outcomes == {"docs/b.py": "", "docs/sub/a.json": ""} | skipped
    for named in ("./docs/d.pdf", "nowhere"):
        assert next(read_path(named, None, FileFilter())).outcome == "failed"


@pytest.mark.parametrize(
    ("include", "exclude", "wanted"),
    [
        ("*.md", (), "a.md api/c.md build/api/d.md"),
        (["**/*.md", "b.*"], "build/", "a.md b.txt api/c.md"),
        ("api", (), "api/c.md build/api/d.md"),
        ("./api/*.md", (), "api/c.md"),
        ("docs/**/a.md", (), "a.md"),
        ((), ["api", "docs/b.txt"], "a.md"),
        ((), "docs", ""),
        ((), "tmp", "a.md b.txt api/c.md build/api/d.md"),  # only a folder above the given one
    ],
)
def test_patterns_choose_files_by_name_path_or_folder(read, tmp_path, include, exclude, wanted):
    for name in ("a.md", "b.txt", "api/c.md", "build/api/d.md"):
        (tmp_path / "docs" / name).parent.mkdir(parents=True, exist_ok=True)
        read(f"docs/{name}", b"text")
    for given in ("docs", tmp_path / "docs"):
        entries = read_path(given, None, FileFilter(include, exclude))
        assert [entry.id.removeprefix("docs/") for entry in entries] == wanted.split()


def test_patterns_apply_to_a_named_file_but_do_not_hide_that_it_is_missing(read):
    read("a.log", b"text")
    assert not list(read_path("a.log", None, FileFilter(exclude="*.log")))
    assert next(read_path("dcos", None, FileFilter("*.md"))).outcome == "failed"


def test_an_addition_goes_in_calls_and_refuses_a_second_text_for_an_id():
    documents = [Document(id=str(number), text="t") for number in range(1500)]
    options = AddRequest(name="c")
    upload = Upload(
        options, [*documents, documents[0], {"id": "1", "text": "u"}, 3], None, FileFilter()
    )
    assert [result.outcome for result in upload.results] == ["skipped", "failed", "failed"]
    assert len(upload.next_request().documents) == 1000
    with pytest.raises(InvalidRequestError, match="no encoding"):
        Upload(options, documents, "klingon", FileFilter())
