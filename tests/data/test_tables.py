import json
import tracemalloc
from datetime import date

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from datamodules.readers.hub import is_hub_name, read_hub_dataset
from datamodules.readers.tables import Table, read_table
from xprops.errors import XPropsError

ROWS = [["007", "NA"], ["Zoë", 'Well, "no";\nnull']]
RECORDS = [{"author": author, "text": text} for author, text in ROWS]
CSV = 'author,text\n007,NA\nZoë,"Well, ""no"";\nnull"\n'


def write_and_read_table(tmp_path, content, file_name="t.csv", **options):
    (tmp_path / file_name).write_bytes(content.encode())
    return read_table(tmp_path / file_name, expected_columns=["text", "tweet"], **options)


@pytest.mark.parametrize(
    ("file_name", "content"),
    [
        ("t.csv", CSV),
        ("t.csv", f"```csv\n{CSV}```\n"),
        ("t.csv", "\ufeff" + CSV.replace("NA\n", "NA\r\n\r\n,\r\n")),
        ("t.csv", 'Tweet\n"Saved on Monday, by me\n,\n' + CSV),
        ("t.csv", 'author, text\n007, NA\nZoë, "Well, ""no"";\nnull",\n'),
        ("t.csv", 'sep=;\nauthor;text\n007;NA\nZoë;"Well, ""no"";\nnull"'),
        ("t.tsv", 'author\ttext\n007\tNA\nZoë\t"Well, ""no"";\nnull"'),
        ("t.json", json.dumps(RECORDS, indent=2)),
        ("t.json", "\n".join(map(json.dumps, RECORDS))),
        ("t.jsonl", "\r\n\r\n".join(map(json.dumps, RECORDS))),
    ],
)
def test_file_formats_parse_to_same_table(tmp_path, file_name, content):
    table = write_and_read_table(tmp_path, content, file_name)
    assert (table.columns, table.rows, table.dropped) == (["author", "text"], ROWS, {})


def test_workbook_skips_title_rows_and_rejects_multiple_data_sheets(tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active.append(["Notes"])
    sheet = workbook.create_sheet("2020")
    for row in (["My tweets"], [], ["author", "text"], *ROWS, [5, None]):
        sheet.append(row)
    workbook.save(tmp_path / "t.xlsx")
    assert read_table(tmp_path / "t.xlsx", expected_columns=["text"]).rows == [*ROWS, ["5", ""]]

    workbook.create_sheet("2021").append(["text"])
    workbook.save(tmp_path / "t.xlsx")
    with pytest.raises(XPropsError, match="several sheets of data: 2020, 2021"):
        read_table(tmp_path / "t.xlsx", expected_columns=["text"])


def test_parquet_nulls_become_empty_strings(tmp_path):
    pq.write_table(pa.Table.from_pylist([*RECORDS, {"author": "ann"}]), tmp_path / "t.parquet")
    assert read_table(tmp_path / "t.parquet").rows == [*ROWS, ["ann", ""]]


def test_json_keys_are_merged_and_number_literals_preserved(tmp_path):
    table = write_and_read_table(tmp_path, '{"a": 1.50}\n{"b": null, "c": ["é"]}', "t.jsonl")
    assert (table.columns, table.rows) == (["a", "b", "c"], [["1.50", "", ""], ["", "", '["é"]']])


def test_unquoted_tsv_preserves_quotes(tmp_path):
    table = write_and_read_table(tmp_path, 'id\ttext\n1\t"Go," she said.\n2\t"Never closed\n3\t"Whole"\n', "t.txt")
    assert [row[1] for row in table.rows] == ['"Go," she said.', '"Never closed', '"Whole"']


def test_single_column_preserves_commas(tmp_path):
    assert write_and_read_table(tmp_path, 'text\nwell, well\n"a, b"\n').rows == [["well, well"], ["a, b"]]


def test_long_rows_are_dropped_and_short_rows_padded(tmp_path):
    table = write_and_read_table(tmp_path, "id,text\n1,a,b\n2\n")
    assert (table.rows, table.dropped) == ([["2", ""]], {"more fields than the header": 1})


def test_explicit_header_preserves_first_line_as_row(tmp_path):
    assert write_and_read_table(tmp_path, "ann;hi\nbob;text\n", header=["who", "what"]).rows == [
        ["ann", "hi"],
        ["bob", "text"],
    ]


@pytest.mark.parametrize(
    ("file_name", "content", "message"),
    [
        ("t.csv", 'Title\nid,text\n1,a\n2,"open\n3,b\n', "line 4: .*Close each quoted field"),
        ("t.csv", "\n", "is empty"),
        ("t.jsonl", "", "is empty"),
        ("t.jsonl", '{"a": 1}\n{"a":', "line 2"),
        ("t.json", '["a"]', "record 1, is not an object"),
        ("t.json", '{\n"a": 1\n}', "one JSON object"),
        ("t.xlsx", "id,text", "not an Excel workbook"),
        ("t.parquet", "id,text", "not a Parquet file"),
    ],
)
def test_malformed_table_raises_single_line_error(tmp_path, file_name, content, message):
    with pytest.raises(XPropsError, match=message) as error:
        write_and_read_table(tmp_path, content, file_name)
    assert "\n" not in str(error.value)


def test_find_column_normalizes_names_and_rejects_duplicates():
    table = Table("t.csv", ["Full Text", "id", "ID"], [])
    assert (table.find_column("tweet", "full_text"), table.find_column("author")) == (0, None)
    with pytest.raises(XPropsError, match="several columns named id"):
        table.find_column("id")


@pytest.mark.parametrize(
    ("column_name", "message"),
    [
        (None, "tweets.csv has no text column; found id, body. Pass --data.text_column=body."),
        ("bdy", "tweets.csv has no bdy column; found id, body. Pass --data.text_column=body."),
    ],
)
def test_missing_column_error_names_option(column_name, message):
    with pytest.raises(XPropsError) as error:
        Table("tweets.csv", ["id", "body"], [["1", "hello there"]]).require_column(
            ["text"], column_name=column_name, option="text_column"
        )
    assert str(error.value) == message


def test_hub_names_exclude_local_paths_and_file_names(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data" / "tweets").mkdir(parents=True)
    paths = ["owner/name", "data/tweets", "data/lost.csv.gz", "./lost", "a/b/c", "data/*", "name"]
    assert list(filter(is_hub_name, paths)) == ["owner/name"]


def test_hub_dataset_is_read_by_split(monkeypatch):
    import datasets

    monkeypatch.setattr(datasets, "load_dataset", lambda *_: {"test": datasets.Dataset.from_list(RECORDS)})
    assert {split: table.rows for split, table in read_hub_dataset("owner/name").items()} == {"test": ROWS}


def test_failed_download_error_names_option(monkeypatch):
    def raise_connection_error(*_):
        raise ConnectionError("no\nnetwork")

    monkeypatch.setattr("datasets.load_dataset", raise_connection_error)
    with pytest.raises(XPropsError, match=r"neither a local path .*\(no network\).*--data\.path"):
        read_hub_dataset("owner/name")
    with pytest.raises(XPropsError, match=r"local copy with --data\.paraphrases"):
        read_hub_dataset("owner/name", option="--data.paraphrases")


def test_distinct_key_in_each_record_uses_linear_memory(tmp_path):
    record_count = 3000
    content = "\n".join(json.dumps({"text": f"row {index}", f"key{index}": "x"}) for index in range(record_count))
    (tmp_path / "t.jsonl").write_text(content)
    tracemalloc.start()
    table = read_table(tmp_path / "t.jsonl", encoding="utf-8")
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 4000 * record_count  # A dense row would hold record_count 8-byte pointers.
    assert [row[0] for row in table.rows[::1000]] == ["row 0", "row 1000", "row 2000"]
    assert list(table.rows[0]) == ["row 0", "x"] + [""] * (record_count - 1)
    assert table.rows[-1][-2:] == ["", "x"]


def test_majority_of_overlong_rows_raises(tmp_path):
    with pytest.raises(XPropsError, match=r"2 rows of .* more fields than the 2 of its header"):
        write_and_read_table(tmp_path, "id,text\n1,a,b\n2,c,d\n3,e\n")


def test_workbook_booleans_and_dates_read_as_displayed(tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active.append(["flag", "day"])
    workbook.active.append([False, date(2024, 3, 1)])
    workbook.save(tmp_path / "t.xlsx")
    assert read_table(tmp_path / "t.xlsx").rows == [["FALSE", "2024-03-01"]]
