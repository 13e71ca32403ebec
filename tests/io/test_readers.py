import csv
import io
import json
from contextlib import suppress

import pyarrow
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import parquet

import lapilli as lp
from lapilli.io.readers import read_rows
from lapilli.io.rows import MOST_CHARACTERS, Columns, Row, chunks

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
seeded = settings(derandomize=True, database=None, deadline=None)
ROWS = [("007", "A cat"), ("b", 'Café, crème; "brûlée" € 5'), ("c", "Über die Straße")]
TEXTS = [text for _, text in ROWS]
ENGLISH = "The committee thanked all of the people who had worked on the report during the year. "
GERMAN = "Die Lieferung war schnell, und der Verkäufer hat sich um die Bestellung gekümmert."


def as_table(rows, delimiter=",", header=("id", "text")):
    file = io.StringIO()
    csv.writer(file, delimiter=delimiter, lineterminator="\n").writerows([header, *rows])
    return file.getvalue()


CSV = as_table(ROWS)
FILES = {
    "txt": "".join(f"{text}\n" for text in TEXTS),
    "csv": CSV,
    "tsv": as_table(ROWS, "\t"),
    "jsonl": "".join(json.dumps({"id": i, "text": t}, ensure_ascii=False) + "\n" for i, t in ROWS),
}


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("texts")

    def write_and_read(suffix, content, kind=None, encoding=None, **columns):
        path = folder / f"in.{suffix}"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return list(read_rows(path, kind, Columns(**columns), encoding))

    return write_and_read


@pytest.mark.parametrize("suffix", FILES)
def test_encodings_line_ends_and_blank_lines_change_nothing(read, suffix):
    expected = list(enumerate(TEXTS)) if suffix == "txt" else ROWS
    for end in ("\n", "\r\n", "\r", "\r\r\n", "\n \n"):
        content = FILES[suffix].replace("\n", end)
        for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"):
            assert read(suffix, content.encode(encoding)) == expected, (end, encoding)
        assert read(suffix, end + content.rstrip()) == expected
        assert read(suffix, content + "\x1a") == expected


@pytest.mark.parametrize(
    "content",
    [
        as_table(ROWS, ";"),
        as_table(ROWS, "\t"),
        as_table(ROWS, "|"),
        "sep=;\n" + as_table(ROWS, ";"),
        'Export of "texts, 2024\n,\n\n' + CSV,
        "Text\n\n" + CSV,
        as_table(ROWS, header=("ID", " Text ")),
        as_table(ROWS, header=("Id", "SENTENCE")),
        as_table([("", t, i, "") for i, t in ROWS], header=("", "text", "id", "")),
        CSV.replace("\nb,", "\n,\nb, "),
        as_table(ROWS[:1]) + "\ufeff" + as_table(ROWS[1:]),
    ],
)
def test_a_spreadsheets_habits_change_nothing(read, content):
    assert read("csv", content) == ROWS


@seeded
@given(
    st.lists(
        st.text('ab ,;\t"\n\\é猫\u2028', min_size=1).map(lambda text: f"<{text}>"), min_size=1
    ),
    st.sampled_from(",;"),
)
def test_any_text_survives_a_csv_writer(read, texts, delimiter):
    rows = [(str(number), text) for number, text in enumerate(texts)]
    assert read("csv", as_table(rows, delimiter)) == rows


@seeded
@given(
    st.lists(st.sampled_from([*(bytes([c]) for c in b'\n\r\0",;\t{}:\xe9\xff\xfe1 '), b"text"])),
    st.sampled_from(list(FILES)),
)
def test_any_bytes_give_rows_or_a_lapilli_error(read, pieces, suffix):
    with suppress(lp.LapilliError):
        assert all(isinstance(row.text, str) for row in read(suffix, b"".join(pieces)))


def test_quotes_in_tsv_are_read_as_their_writer_meant(read):
    plain = [("1", '"Hello" she said'), ("2", '"Open'), ("3", 'a nail of 5"'), ("4", '"Last')]
    assert read("tsv", "id\ttext\n" + "".join(f"{i}\t{t}\n" for i, t in plain)) == plain
    quoted = [("1", "two\nlines"), ("2", "a\ttab")]
    assert read("tsv", as_table(quoted, "\t")) == quoted


def test_an_empty_text_keeps_its_row_and_a_blank_line_has_none(read):
    with pytest.warns(UserWarning, match="1 of 2 rows have an empty text"):
        assert read("csv", "id,text\n1,\n2,b\n") == [("1", ""), ("2", "b")]
    assert read("jsonl", '{"Text": null}\n"b"\n') == [(0, ""), (1, "b")]
    with pytest.warns(UserWarning, match="skipped 2"):
        assert read("txt", "a\n\n\nb\n\n") == [(0, "a"), (1, "b")]


def test_columns_and_formats_can_be_named(read):
    content = "Key,Review,text\n7,good,no\n"
    assert read("dat", content, kind="csv", text="review", id="key") == [("7", "good")]
    assert read("txt", content, kind="text")[0] == (0, "Key,Review,text")


def test_a_long_ascii_opening_is_no_reason_to_guess(read):
    opening = b'<meta charset="iso-8859-1"> +AGEAYgBj-\n' * 5000
    assert read("txt", opening + "café".encode())[-2:] == [
        (4999, '<meta charset="iso-8859-1"> +AGEAYgBj-'),
        (5000, "café"),
    ]
    with pytest.raises(lp.FormatError, match=r"line 5001: .*--encoding"):
        read("txt", opening + b"caf\xe9")


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Привет, мир", "cp1251"),
        ("Zażółć gęślą", "cp1250"),
        ("Bugün hava çok güzel, dışarıda", "cp1254"),  # noqa: RUF001
        ("5 €", "cp1252"),
        pytest.param(ENGLISH * 20 + "Łukasz Wałęsa", "cp1250", id="a name among English"),
        pytest.param(ENGLISH * 5 + "東京", "cp932", id="a Japanese name"),
        pytest.param(ENGLISH * 9 + "café", "cp850", id="a letter that looks like a quote"),
        ("naïve", "cp1252"),
        ("你好世界", "gbk"),
        pytest.param("中文測試", "big5", id="chardet takes it for Japanese"),
        ("café crème", "mac-roman"),
        ("café crème", "cp850"),
    ],
)
def test_a_code_page_that_chardet_cannot_tell_must_be_named(read, text, encoding):
    with pytest.raises(lp.FormatError, match=r"(line 1: |is not UTF-8).*--encoding"):
        read("txt", text.encode(encoding))
    assert read("txt", text.encode(encoding), encoding=encoding) == [(0, text)]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Кошка спит на солнце, а рынки упали сегодня утром.", "cp1251"),  # noqa: RUF001
        ("猫が日向で寝ている。市場は今朝下落した。", "cp932"),
        ("これは良い商品です。", "iso2022_jp"),
        ("这个产品非常好。我很喜欢。", "gbk"),
        pytest.param(ENGLISH + "It\u2019s a “great” report — really.", "cp1252", id="English"),
        pytest.param(GERMAN, "cp1252", id="German"),
        ("Кошка спит на солнце, а рынки упали сегодня утром.", "koi8-r"),  # noqa: RUF001
        *((text, "utf-8") for text in ("£5", "5 €", "BM café", "😀")),
    ],
)
def test_the_encoding_is_found(read, text, encoding):
    for count in (1, 200):
        assert read("txt", f"{text}\n".encode(encoding) * count) == list(enumerate([text] * count))


@pytest.mark.parametrize("before", range(2**16 - 3, 2**16 + 1))
def test_a_character_or_a_line_end_may_straddle_two_blocks(read, before):
    for tail, last in (("猫", "猫"), ("\r\nb", "b")):
        rows = read("csv", "text\n" + "a" * (before - 5) + tail)
        assert (len(rows), rows[-1].text[-1]) == (len(tail.split("\n")), last)


@pytest.mark.parametrize(
    ("suffix", "content", "message"),
    [
        ("txt", b"", "holds no texts"),
        ("txt", b"caf\xc3\xa9\ncaf\xe9\n", "line 2: cut, or not valid utf-8"),
        ("txt", "a\nb".encode("utf-16")[:-1], "line 2: cut"),
        ("txt", b"a plain line of words\0 and more of them", "NUL"),
        ("txt", CSV, "--format csv"),
        ("txt", FILES["jsonl"], "--format jsonl"),
        ("csv", b"PK\x03\x04", "workbook.*save it as CSV or text"),
        ("csv", b"PAR1\x15", "Parquet file; .* --format parquet"),
        ("csv", "id,text\n", "holds no texts"),
        ("csv", "Title\nid;review\n1;a\n", "found 'id', 'review'.*--column"),
        ("csv", "text,text\na,b\n", "2 columns are named"),
        ("csv", "id,text\n1,a\n2,b, c\n", "line 3: the header has 2 fields and this row has 3"),
        ("csv", "id,text,n\n1,a\nb,2\n", "line 2: the header has 3"),
        ("csv", 'id,text\n1,"a\n2,b\n', "line 2: a quote is not closed"),
        ("jsonl", '{"text": "a"}\n{"text": "b', "line 2: not JSON"),
        ("jsonl", '[["a"]]', "item 1: expected a JSON object or a text"),
        ("jsonl", '{"text": 5}', "not a string"),
        ("jsonl", '{"text": "a", "text": "b"}', "2 columns are named"),
        ("jsonl", '{"text": "\\ud83d"}', "not a whole character"),
        ("jsonl", '{"text": "a", "id": NaN}', "the id is nan"),
        ("jsonl", '{"text": "a", "id": 1}\n{"text": "b"}', "some rows have an id"),
        pytest.param("jsonl", "[" * 100_000, "too deep", id="nesting"),
        ("parquet", CSV, "not Parquet"),
    ],
)
def test_an_ambiguous_file_is_refused_with_its_cause(read, suffix, content, message):
    with pytest.raises(lp.FormatError, match=message):
        read(suffix, content)


def test_rows_are_bounded_in_length(read):
    assert len(read("csv", f'text\n"{"a" * 200_000}"')[0].text) == 200_000
    with pytest.raises(lp.LimitError, match="line 1: longer than"):
        read("txt", "a" * (MOST_CHARACTERS + 1))
    with pytest.raises(lp.LapilliError, match="line 2: a quote is"):
        read("csv", 'text\n"' + ("a" * 2**20 + "\n") * 5)
    assert [len(chunk) for chunk in chunks([Row(0, "a" * 2**21)] * 3)] == [2, 1]


def test_a_folder_of_parquet_parts_is_read_in_order(tmp_path):
    for number in (1, 0):
        table = pyarrow.table({"ID": [2**60 + number], "Text": [TEXTS[number]]})
        parquet.write_table(table, tmp_path / f"part-{number}.parquet")
    (tmp_path / "_SUCCESS").touch()
    assert list(read_rows(tmp_path, None, Columns(), None)) == list(enumerate(TEXTS[:2], 2**60))


def texts_of(tmp_path, name, contents):
    (tmp_path / name).write_text(contents)
    return [row.text for row in read_rows(tmp_path / name, None, Columns(), None)]


def test_an_empty_cell_of_a_single_column_keeps_its_row(tmp_path):
    with pytest.warns(UserWarning, match="1 of 3 rows have an empty text"):
        assert texts_of(tmp_path, "a.csv", 'text\nfirst\n""\n\nthird\n') == ["first", "", "third"]


def test_a_row_is_not_taken_for_the_header(tmp_path):
    with pytest.raises(lp.FormatError, match=r"line 1: no column is named 'text'.*--column"):
        texts_of(tmp_path, "a.csv", "id,body,type\n1,hi,mail\n2,good morning,text\n3,bye,mail\n")


@pytest.mark.parametrize("contents", ['["a", "b"]', '\n[\n {"text": "a"},\n {"text": "b"}\n]\n'])
def test_a_json_array_of_texts_or_of_objects(tmp_path, contents):
    assert texts_of(tmp_path, "texts.json", contents) == ["a", "b"]
