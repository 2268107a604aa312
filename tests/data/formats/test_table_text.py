import bz2
import csv
import functools
import gzip
import json
import lzma

import pyarrow as pa
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tablekit import column, config_for, epoch_of, opened, plain, refusal, whole

from distrain.errors import InputError

gzipped = functools.partial(gzip.compress, mtime=0)  # the bytes are in the names of the tests
TABLE = {"id": [1, 2, 3], "v": [1.5, 2.0, 1005.5]}
PLAIN = "id,v\n1,1.5\n2,2\n3,1005.5\n"


def saved(folder, content, name="t.csv"):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder / name


@pytest.mark.parametrize(
    "name, content",
    [
        ("t.csv", PLAIN),
        ("t.csv", PLAIN.strip()),
        ("t.csv", PLAIN.replace("\n", "\r")),
        ("t.csv", PLAIN.replace("\n", ",\n")),
        ("t.csv", PLAIN.replace(",", " , ")),
        ("t.csv", PLAIN.replace(",", "|")),
        ("t.csv", PLAIN.replace("\n", "\n  \n,\n")),
        ("t.csv", '"id","v"\n"1","1.5"\n"2","2"\n"3","1,005.5"\n'),
        ("T.CSV", "\ufeffid;v\r\n1;1,5\r\n\r\n+2;2\r\n3;1.005,5\r\n;\r\n"),
        ("t.csv", PLAIN.replace(",", ";")),
        ("t.csv", "sep=;\nid;v\n1;1,5\n2;2\n3;1\u00a0005,5\n"),
        ("t.csv", "Sales,\nBy day,\n,\n" + PLAIN),
        ("t.csv", "# made by a script\n" + PLAIN),
        ("t.csv", "# made by a script\n# seed 3, fold 1\n" + PLAIN),
        ("t.csv.gzip", gzipped(PLAIN.encode())),
        ("t.csv", "Export of May 3, 2024, 10:00\n\n" + PLAIN),
        ("t.csv", "Sales, all of them\n\n" + PLAIN),
        ("t.tsv", "Export of 3 May\n\n" + PLAIN.replace(",", "\t")),
        ("t.csv.gz", gzipped(PLAIN[:9].encode()) + gzipped(PLAIN[9:].encode())),
        ("t.csv.bz2", bz2.compress(PLAIN.encode())),
        ("t.csv.xz", lzma.compress(PLAIN.encode())),
        ("t.csv.zst", pa.compress(PLAIN.encode(), "zstd", asbytes=True)),
        ("t.jsonl", '\ufeff{"id": 1, "v": 1.5}\r\n\r\n{"v": 2, "id": 2}\r\n{"id": 3, "v": 1005.5}'),
        ("t.json", '[{"id":1,"v":1.5},{"id":2,"v":2},{"id":3,"v":1005.5}]'),
        ("t.json", '\ufeff [\r\n {"id": 1,\r\n  "v": 1.5}\r\n,{"v": 2, "id": 2},\n{"id": 3, "v": 1005.5}\n]\n'),
        ("t.json.gz", gzipped(b'{"id":1,"v":1.5}\n{"id":2,"v":2}\n{"id":3,"v":1005.5}\n\n')),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_one_table_reads_the_same_however_it_was_saved(tmp_path, name, content):
    batch = whole(tmp_path, saved(tmp_path, content, name))
    assert plain(batch) == TABLE
    assert (batch["id"].dtype, batch["v"].dtype) == (torch.int64, torch.float32)


@pytest.mark.parametrize(
    "content, options, table",
    [
        ("a,b\nx,\ny,z\n", {}, {"a": ["x", "y"], "b": ["", "z"]}),
        ("a,b\n1,\n2,\n", {}, {"a": [1, 2], "b": [None, None]}),
        ("a,b\n01,1.10\n12,1.25\n01,2.00\n", {}, {"a": [1, 12, 1], "b": pytest.approx([1.1, 1.25, 2])}),
        ("a,b\n0,0x1F\n0.0,0x20\n", {}, {"a": [0, 0], "b": ["0x1F", "0x20"]}),
        ('a,b\n"x \\"y, z\\" \\\\",C:\\new\n"",\\\\\n', {}, {"a": ['x "y, z" \\', ""], "b": ["C:\\new", "\\\\"]}),
        ('a,b\n"C:\\dir\\","\\\\"\n', {}, {"a": ["C:\\dir\\"], "b": ["\\\\"]}),
        ("Title\n\nv\n1\n2\n", {}, {"v": [1, 2]}),
        ("text\nhello there\n42\nbye\n", {}, {"text": ["hello there", "42", "bye"]}),
        ("ok,day\nTRUE,2024-01-02\nfalse,2024-01-03\n", {}, {"ok": [True, False], "day": ["2024-01-02", "2024-01-03"]}),
        (",v\n0,9007199254740993\n", {}, {"column_1": [0], "v": [9007199254740993]}),
        ("a, b\n1, x y\n", {}, {"a": [1], "b": ["x y"]}),
        ("a,b\n1, x y\n", {}, {"a": [1], "b": [" x y"]}),
        ("a,b\r\r\nx,u|v\r\r\ny,v|w\r\r\n", {}, {"a": ["x", "y"], "b": ["u|v", "v|w"]}),
        ("a,b,\nu,v,w\nx,y,z\n", {}, {"a": ["u", "x"], "b": ["v", "y"], "column_3": ["w", "z"]}),
        ("0,1\n5,6\n", {}, {"0": [5], "1": [6]}),
        ('a,b\n"x,\n""y""",5" disk\n"",z\n', {}, {"a": ['x,\n"y"', ""], "b": ['5" disk', "z"]}),
        ("a;b\n1,250;0,5\n", {}, {"a": [1.25], "b": [0.5]}),
        ("a,b\n1.250,2\n", {}, {"a": [1.25], "b": [2]}),
        ("a;b\n1,250;2\n", {"decimal": ","}, {"a": [1.25], "b": [2]}),
        ("a;b\n1,250;2\n", {"decimal": "."}, {"a": [1250], "b": [2]}),
        ("zip,v\n007,1\n,2\n", {"text": ["zip"]}, {"zip": ["007", ""], "v": [1, 2]}),
        ("1,2\n3,4\n", {"header_line": 0}, {"column_1": [1, 3], "column_2": [2, 4]}),
        ("x,y\na,b\nc,d\n", {"header_line": 2}, {"a": ["c"], "b": ["d"]}),
        ("#a,b\n1,2\n3,4\n", {}, {"#a": [1, 3], "b": [2, 4]}),
        ("id,2019\n1,2\n", {}, {"id": [1], "2019": [2]}),
        ("land,2019\nPeru,2\n", {"header_line": 1}, {"land": ["Peru"], "2019": [2]}),
        ("a b\n1 200\n", {"separator": " "}, {"a": [1], "b": [200]}),
        ("a\tb\n1\t2\n", {"separator": r"\t"}, {"a": [1], "b": [2]}),
        ("a,b\n1,2\n", {"text": ["of_another_table"]}, {"a": [1], "b": [2]}),
        ("a:b\n1:2\n", {"separator": ":"}, {"a": [1], "b": [2]}),
        ('a\tb\n"Hi" he said\t1\n', {"quotes": False}, {"a": ['"Hi" he said'], "b": [1]}),
        ("a,b\ncafé,1\n".encode("cp1252"), {"encoding": "cp1252"}, {"a": ["café"], "b": [1]}),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_cells_and_options_mean_what_the_docs_say(tmp_path, content, options, table):
    assert plain(whole(tmp_path, saved(tmp_path, content), csv=options)) == table


@pytest.mark.parametrize(
    "name, content, words",
    [
        ("t.csv", "a,b\n1,2\n\n3\n4,5\n", "line 4 has 1 cells where the header has 2 (none for column b)"),
        ("t.csv", "a,b\n1,2\n3,4,5\n6,7\n", "line 3 has 3 cells"),
        ("t.csv", "a,b\n1,2,3\n4,5,6\n", "line 2 has 3 cells"),
        ("t.csv", "a,b\nu,v,w\nx,y,z\n", "line 2 has 3 cells"),
        ("t.csv", "text\nhello, you\nbye, you\n", "line 2 has 2 cells"),
        ("t.csv", "a,b\n1,2\n3,\n", "column b has a null (a missing value) in row 2"),
        ("t.csv", "a,b\n1,2\n3,NA\n5,NA\n", "column b has a null (a missing value) in row 2"),
        ("t.csv", "a,b\n1,2\n3,4\n5,six\n", "column b has 'six' in row 3"),
        ("t.csv", "a;b\n1;1,5\n2;2.5\n", "column b mixes"),
        ("t.csv", "a;b\n1;1,234\n", "data.csv.decimal"),
        ("t.csv", "a;b\n1;1.234\n", "data.csv.decimal"),
        ("t.csv", "a,b\n1,99999999999999999999\n", "column b does not fit int64"),
        ("t.csv", 'a,b\n1,"x\n2,y\n3,z\n', "line 2 has a quote"),
        ("t.csv", 'a,b\n1,"x\n2,"y"\n3,z\n', "line 2 has a quote"),
        ("t.csv", "1,2\n3,4\n", "holds numbers, not column names"),
        ("t.csv", "5.1,3.5,setosa\n4.9,3.0,setosa\n", "line 1 holds numbers, not column names"),
        ("t.tsv", "ham\tHello\nspam\tWin\nham\tBye\n", "line 1 may be a row, as 'ham' comes again below it"),
        ("t.txt", "The first line.\nThe second.\n", "line 1 may be a line of text"),
        ("t.txt", "a b\n1 200\n3 400\n", 'set data.csv.separator to " "'),
        ("t.csv", "a,b\nx,y\n\nu,v\np,1\nq,2\n", "line 4 may hold the column names, or line 1 may"),
        ("t.csv", "<!DOCTYPE html>\n<html>\n</html>\n", "a web page"),
        ("t.csv", "version https://git-lfs.github.com/spec/v1\nsize 9\n", "git lfs pull"),
        ("t.parquet", "version https://git-lfs.github.com/spec/v1\nsize 9\n", "git lfs pull"),
        (
            "t.jsonl",
            '{"a": [1]}\n{"a": [18446744073709551615]}\n',
            "line 2: column a cannot hold [18446744073709551615]",
        ),
        ("t.jsonl", '{"a": "\\ud83d\\ude00"}\n{"a": "\\ud83d"}\n', "line 2: column a cannot hold '\\ud83d'"),
        ("t.json", '{"a": {"0": 1, "1": 2}}', "would be a single row"),
        ("t.csv", 'v\n1\n""\n3\n', "column v has a null (a missing value) in row 2"),
        ("t.csv", "a,a\n1,2\n", "two columns called a"),
        ("t.csv", "a,b\n", "has no rows"),
        ("t.csv", "\n\n", "has no rows"),
        ("t.csv", "a,b\n1,x\ncafé,1\n".encode("cp1252"), "line 3 is not utf-8"),
        ("t.csv.gz", gzipped(PLAIN.encode())[:-12], "cannot be read: Truncated"),
        ("t.csv.xz", lzma.compress(PLAIN.encode())[:-12], "cannot be read"),
        ("t.jsonl", '{"a": 1}\n{"a": null}\n', "column a has a null (a missing value) in row 2"),
        ("t.jsonl", '{"a": 1, "b": 1}\n{"a": 2}\n', "column b has a null"),
        ("t.jsonl", '{"a": 1}\n\n{"a": "x"}\n', "line 3: column a cannot hold 'x'"),
        ("t.jsonl", '{"a": 1}\n{"a": 2\n', "line 2: it is not one whole JSON object"),
        ("t.jsonl", '{"a": 1, "a": 2}\n', "Column(/a) was specified twice"),
        ("t.jsonl", 'null\n{"a": 1}\n', "line 1: it is not one whole JSON object"),
        ("t.jsonl", '{"a": ' + "[" * 100_000 + "]" * 100_000 + "}\n", "line 1: it is not one whole JSON object"),
        ("t.jsonl", '{"a": ' + "[" * 70 + "]" * 70 + "}\n", "nested more than 20 deep"),
        ("t.csv", ",,\n,,\n", "has no rows"),
        ("t.json", '[{"a": 1}, {"a": 2}, {"a": 3', "row 3: it is not valid JSON"),
        ("t.json", '[{"a": 1} {"a": 2}]', "row 2: it is not valid JSON"),
        ("t.json", '[{"a": 1}]\n[{"a": 2}]', "row 2: it is not valid JSON"),
        ("t.json", "[1, 2]", "row 1: it is not one whole JSON object"),
        ("t.json", "[ ]", "has no rows"),
        ("t.jsonl", '{"a": 1}\n'.encode("utf-16"), "line 1 is not utf-8"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_bad_text_is_refused_with_its_place(tmp_path, name, content, words):
    message = refusal(tmp_path, saved(tmp_path, content, name))
    assert name in message and words in message


@pytest.mark.parametrize(
    "content, remedy, value, table",
    [
        (PLAIN.encode("utf-16"), "csv.encoding", "utf-16", TABLE),
        (PLAIN.encode("utf-16-be"), "csv.encoding", "utf-16-be", TABLE),
        ("a,b\ncafé,1\n".encode("cp1252"), "csv.encoding", "cp1252", {"a": ["café"], "b": [1]}),
        ('id,v\n1,"1,5"\n2,2\n3,"1005,5"\n', "csv.decimal", ",", TABLE),
        ('id,v\n1,"1,2"\n2,"3,4"\n', "csv.text", "v", {"id": [1, 2], "v": ["1,2", "3,4"]}),
        ("id\tv\n1\t1,2\n", "csv.text", "v", {"id": [1], "v": ["1,2"]}),
        ('id,v\n1,"100,200"\n', "csv.text", "v", {"id": [1], "v": ["100,200"]}),
        ('id,v\n1,"100,200"\n', "csv.decimal", ".", {"id": [1], "v": [100200]}),
        ("id,v\n1,101 202\n", "csv.text", "v", {"id": [1], "v": ["101 202"]}),
        ("id,v\n1,1 200\n", "csv.decimal", ".", {"id": [1], "v": [1200]}),
        ("a;b\n1.250;0,5\n", "csv.decimal", ",", {"a": [1250], "b": [0.5]}),
        ("a;b\n1.250;1\n", "csv.decimal", ".", {"a": [1.25], "b": [1]}),
        ("v\n1,5\n2\n", "csv.separator", ";", {"v": [1.5, 2]}),
        ("a b\n1.5 2.5\n", "csv.separator", " ", {"a": [1.5], "b": [2.5]}),
        ("1,2\n3,4\n", "csv.header_line", 0, {"column_1": [1, 3], "column_2": [2, 4]}),
        ("Title\na,b\nx,y\n", "csv.header_line", 2, {"a": ["x"], "b": ["y"]}),
        ('a\tb\n"Hi" he said\t1\n', "csv.quotes", False, {"a": ['"Hi" he said'], "b": [1]}),
        ("v\n1\n2\nthree\n", "csv.text", "v", {"v": ["1", "2", "three"]}),
        ("v\n99999999999999999999\n", "csv.text", "v", {"v": ["99999999999999999999"]}),
        ("v\n1\n01\n", "csv.text", "v", {"v": ["1", "01"]}),
        ("v\n001\n01\n", "dtypes", {"v": "int64"}, {"v": [1, 1]}),
        ("v\n1.1\n1.10\n", "csv.text", "v", {"v": ["1.1", "1.10"]}),
        ("v;w\n1,50;1\n1,5;2\n", "dtypes", {"v": "float32"}, {"v": [1.5, 1.5], "w": [1, 2]}),
        ("v\n9007199254740993\n9007199254740995.0\n", "dtypes", {"v": "int64"}, {"v": [2**53 + 1, 2**53 + 3]}),
        ("v\n1e39\n1\n", "dtypes", {"v": "float64"}, {"v": [1e39, 1]}),
        ("v\n1700000000.5\n1700000010\n", "dtypes", {"v": "float64"}, {"v": [1700000000.5, 1700000010]}),
        ("a,b\n1,\n2,NA\n3,4\n", "fill", {"b": -1}, {"a": [1, 2, 3], "b": [-1, -1, 4]}),
        ("a,b\n1,\n2,true\n", "fill", {"b": False}, {"a": [1, 2], "b": [False, True]}),
        ("a,b\n1,\n2,3\n", "columns", ["a"], {"a": [1, 2]}),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_what_is_ambiguous_is_refused_with_a_remedy_that_works(tmp_path, content, remedy, value, table):
    path = saved(tmp_path, content)
    assert f"data.{remedy}" in refusal(tmp_path, path)
    section, _, key = remedy.partition(".")
    assert plain(whole(tmp_path, path, **{section: {key: value} if key else value})) == table


def test_a_file_that_says_it_is_utf_8_is_not_garbled_by_another_encoding(tmp_path):
    path = saved(tmp_path, "\ufeffa,b\ncafé,1\n")
    assert "is not cp1252 text" in refusal(tmp_path, path, csv={"encoding": "cp1252"})


def test_codes_are_compared_across_pieces_and_parts(tmp_path):
    (tmp_path / "t").mkdir()
    saved(tmp_path / "t", "code\n" + "".join(f"{row}\n" for row in range(30_000)), "1.csv")
    saved(tmp_path / "t", "code\n007\n", "2.csv")
    assert "has '7', and the same number with other zeros" in refusal(tmp_path, tmp_path / "t", memory="1MB")


def test_a_part_in_which_a_text_column_is_all_empty_has_empty_text(tmp_path):
    (tmp_path / "t").mkdir()
    saved(tmp_path / "t", "id,note\n1,\n", "1.csv")
    saved(tmp_path / "t", "id,note\n2,word\n", "2.csv")
    assert plain(whole(tmp_path, tmp_path / "t")) == {"id": [1, 2], "note": ["", "word"]}


def test_sparks_first_escaped_quote_may_come_late(tmp_path):
    notes = ["a, b"] * 20_000 + ['say "hi"']
    path = saved(tmp_path, "id,note\n" + "".join(f"{row},{json.dumps(note)}\n" for row, note in enumerate(notes)))
    assert column(epoch_of(opened(tmp_path, path, memory="1MB", shuffle=False), 5000), "note") == notes


def test_a_long_json_array_is_read_piece_by_piece(tmp_path):
    rows = [{"id": row, "note": f'é "{row}"],\n{{'} for row in range(30_000)]
    path = saved(tmp_path, json.dumps(rows, indent=1, ensure_ascii=False), "t.json")
    batches = epoch_of(opened(tmp_path, path, memory="1MB", shuffle=False), 5000)
    assert list(zip(column(batches), column(batches, "note"), strict=True)) == [tuple(row.values()) for row in rows]


CHATS = [
    {"messages": [{"role": "user", "content": "hi"}]},
    {
        "messages": [
            {"role": "assistant", "content": None, "tool_calls": [{"name": "f", "arguments": {"days": 3}}]},
            {"role": "assistant", "content": None, "tool_calls": [{"name": "g", "arguments": {"city": "Oslo"}}]},
        ],
        "source": "web",
    },
]


@pytest.mark.parametrize("parts", [1, 2])
def test_chats_may_have_optional_keys_and_tool_calls(tmp_path, parts):
    for number, chat in enumerate(CHATS):
        with open(tmp_path / f"part-{number % parts}.jsonl", "a") as file:
            print(json.dumps(chat), file=file)
    batch = plain(whole(tmp_path, f"{tmp_path}/*.jsonl"))
    assert batch["source"] == [None, "web"]
    assert batch["messages"] == {
        "role": [["user"], ["assistant", "assistant"]],
        "content": [["hi"], [None, None]],
        "tool_calls": {
            "name": [[None], [["f"], ["g"]]],
            "arguments": {"days": [[None], [[3], [None]]], "city": [[None], [[None], ["Oslo"]]]},
        },
        "tool_calls_length": [[0, 0], [1, 1]],
    }
    only = plain(whole(tmp_path, f"{tmp_path}/*.jsonl", columns=["messages.role"]))
    assert only == {"messages": {"role": [["user"], ["assistant", "assistant"]]}, "messages_length": [1, 2]}


def test_a_description_among_json_parts_does_not_become_a_row_of_nulls(tmp_path):
    (tmp_path / "t").mkdir()
    saved(tmp_path / "t", '{"text": "a"}\n{"text": "b"}\n', "rows.json")
    saved(tmp_path / "t", '{"licence": "MIT"}', "about.json")
    assert "column licence is in" in refusal(tmp_path, tmp_path / "t")


@pytest.mark.parametrize(
    "name, content", [("t.csv", "v\n1\nNaN\n-inf"), ("t.jsonl", '{"v":1}\n{"v":NaN}\n{"v":-Infinity}')]
)
def test_nan_and_infinity_are_numbers_as_in_parquet(tmp_path, name, content):
    expected = torch.tensor([1, torch.nan, -torch.inf])
    torch.testing.assert_close(whole(tmp_path, saved(tmp_path, content, name))["v"], expected, equal_nan=True)


def test_json_keeps_lists_structs_and_dates_and_passes_over_unwanted_keys(tmp_path):
    rows = [
        {"x": [], "s": {"a": 1}, "day": "2024-01-02", "junk": 1},
        {"x": [1, 2.5], "s": {"a": 2}, "day": "2024-01-03"},
    ]
    path = saved(tmp_path, "\n".join(map(json.dumps, [rows[0], rows[1] | {"junk": "x"}])), "t.jsonl")
    assert plain(whole(tmp_path, path, columns=["x", "s", "day"])) == {
        "x": [[0, 0], [1, 2.5]],
        "x_length": [0, 2],
        "s": {"a": [1, 2]},
        "day": ["2024-01-02", "2024-01-03"],
    }


@pytest.mark.parametrize("name, content", [("t.csv", "id,label\n1,2\n"), ("t.jsonl", '{"id": 1, "label": 2}\n')])
def test_an_unknown_column_gets_the_nearest_name(tmp_path, name, content):
    assert "did you mean label?" in refusal(tmp_path, saved(tmp_path, content, name), columns=["lable"])


def test_a_misspelt_text_column_is_not_read_as_numbers(tmp_path):
    assert "did you mean zip?" in refusal(tmp_path, saved(tmp_path, "zip,v\n007,1\n"), csv={"text": ["zipp"]})


def test_text_parts_may_write_whole_numbers_but_must_not_conflict(tmp_path):
    (tmp_path / "t").mkdir()
    for name, content in {"1.csv": "v\n1\n", "2.csv": "v\n", "3.csv": "v\n2.5\n"}.items():
        saved(tmp_path / "t", content, name)
    assert plain(whole(tmp_path, tmp_path / "t")) == {"v": [1, 2.5]}
    saved(tmp_path / "t", "v\nword\n", "4.csv")
    assert "4.csv" in refusal(tmp_path / "t", tmp_path / "t")


def _long(path, rows):
    with gzip.open(path, "wt", compresslevel=1, newline="") as file:
        if "csv" in path.name:
            csv.writer(file).writerows([("id", "v", "note"), *rows])
        else:
            file.writelines(json.dumps({"id": row, "v": v, "note": note}) + "\n" for row, v, note in rows)
    return path


@pytest.mark.parametrize("name", ["t.csv.gz", "t.jsonl.gz"])
def test_long_text_is_converted_whole_and_a_late_float_widens_its_column(tmp_path, name):
    rows = [(row, row % 7 if row < 39_999 else 0.5, f'é "{row}",\r\nand so on') for row in range(40_000)]
    batches = epoch_of(opened(tmp_path, _long(tmp_path / name, rows), memory="1MB", shuffle=False), 5000)
    assert list(zip(*(column(batches, key) for key in ("id", "v", "note")), strict=True)) == rows
    assert batches[0]["v"].dtype == torch.float32
    assert list(tmp_path.glob("run/prepared/*/table.json"))


def test_a_ragged_row_far_into_a_file_is_named_by_its_line(tmp_path):
    rows = [(row, 1, "some words to fill it up")[: 2 if row == 39_000 else 3] for row in range(40_000)]
    with pytest.raises(InputError, match="line 39002 has 2 cells"):
        opened(tmp_path, _long(tmp_path / "t.csv.gz", rows), memory="1MB")


@pytest.mark.parametrize(
    "name, fingerprint, ids",
    [
        ("t.csv.gz", "82b105d7a8aec713d9e9a192a5549a02", [14855, 29979, 6573, 22419, 11237, 25872]),
        ("t.jsonl.gz", "f14993b981d06e54ca79d325918b68e5", [14861, 29833, 6566, 22419, 11194, 25879]),
    ],
)
def test_streamed_text_keeps_the_order_of_format_1(tmp_path, name, fingerprint, ids):
    """The expected values were worked out by release 0.1.0."""
    rows = [(row, row % 7 / 4, f'é "{row}",\r\n' + "and so on " * (row % 5)) for row in range(30_000)]
    source = opened(tmp_path, _long(tmp_path / name, rows), memory="1MB", batch_size=32)
    assert (source.fingerprint, source.row_ids(0, 0, 6)) == (fingerprint, ids)


CELL = st.text(st.sampled_from('ab ,;\t"\n\ré1'), max_size=5).map(lambda text: f"w{text}")


@settings(max_examples=60, deadline=None)
@given(st.lists(st.tuples(st.integers(-(2**63), 2**63 - 1), CELL), min_size=1, max_size=6), st.sampled_from(",;\t|"))
def test_what_pythons_csv_module_writes_is_read_back(tmp_path_factory, rows, separator):
    folder = tmp_path_factory.mktemp("csv")
    with open(folder / "t.csv", "w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=separator).writerows([("id", "text"), *rows])
    batch = plain(whole(folder, folder / "t.csv"))
    assert list(zip(batch["id"], batch["text"], strict=True)) == rows


@pytest.mark.parametrize("options", [{"separator": "ab"}, {"encoding": "klingon"}, {"decimal": ";"}])
def test_a_bad_option_is_named(tmp_path, options):
    with pytest.raises(InputError, match=f"data.csv.{next(iter(options))}"):
        config_for(tmp_path, "t.csv", csv=options)


def test_json_in_utf_16_is_read_once_that_is_said_and_follows_no_other_encoding(tmp_path):
    for saved, said in (("utf-16", "utf-16"), ("utf-8", "cp1252")):
        (tmp_path / "t.jsonl").write_bytes('{"a": "é"}\n'.encode(saved))
        assert whole(tmp_path, tmp_path / "t.jsonl", csv={"encoding": said}) == {"a": ["é"]}
