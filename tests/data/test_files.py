import csv
import json
import subprocess
import sys
from pathlib import Path

import pandas
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ngu.data import files, table
from ngu.errors import NguError

ROWS = [{"question": 'Zoë says "7, halved"', "answer": 3.5}, {"question": "a\nb", "answer": 72}]
EXPECTED = [('Zoë says "7, halved"', "3.5"), ("a\nb", "72")]
LINES = "\n".join(map(json.dumps, ROWS))
CSV = 'question,answer\n"Zoë says ""7, halved""",3.5\n"a\nb",72\n'
SEMICOLONS = 'question;answer\n"Zoë says ""7, halved""";3.5\n"a\nb";72\n'
SAVED = {
    "clean.jsonl": LINES,
    "windows.JSONL": "\ufeff" + LINES.replace("\n", "\r\n\r\n") + "\r\n{}\r\n",
    "powershell.jsonl": LINES.encode("utf-16"),
    "unicode.csv": ("\ufeff" + CSV).encode("utf-16-be"),
    "long-title.csv": "a," * 40_000 + "\n" + CSV,
    "array.json": json.dumps(ROWS, indent=2),
    "array.jsonl": json.dumps(ROWS),
    "lines.json": LINES,
    "pretty.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
    "clean.csv": CSV,
    "windows.csv": "\ufeff" + CSV.replace("\n", "\r\n") + ",\r\n\r\n",
    "title.csv": "Question\nSet 1, by Ann\n\n" + CSV,
    "case.csv": CSV.replace("question,answer", " QUESTION , Answer"),
    "floats.csv": CSV.replace("72", "72.0"),
    "joined.csv": CSV.replace("3.5\n", "3.5\nquestion,answer\n"),
    "semicolons.csv": "sep=;\n" + SEMICOLONS,
    "decimal_comma.csv": SEMICOLONS.replace("3.5", "3,5"),
    "tabs.tsv": SEMICOLONS.replace(";", "\t"),
    "tabs.csv": SEMICOLONS.replace(";", "\t"),
}


def pairs(data):
    return [(problem.prompt[-1]["content"], problem.answer) for problem in data.train]


def as_bytes(content):
    return content if isinstance(content, bytes) else content.encode()


def save(folder, name, content):
    (folder / name).write_bytes(as_bytes(content))
    return folder / name


@pytest.mark.parametrize("name", SAVED)
def test_files_as_people_save_them_read_like_clean_ones(load, tmp_path, name):
    data = load(save(tmp_path, name, SAVED[name]))
    assert pairs(data) == EXPECTED
    assert [problem.row for problem in data.train] == [0, 1]
    assert set(data.column_names) == {"question", "answer"}


@pytest.mark.parametrize("suffix", ["parquet", "csv"])
def test_nested_columns_survive_pandas(load, tmp_path, suffix):
    rows = [
        {"prompt": [{"role": "user", "content": q}], "reward_model": {"ground_truth": a}}
        for q, a in EXPECTED
    ]
    getattr(pandas.DataFrame(rows), f"to_{suffix}")(tmp_path / f"verl.{suffix}")
    assert pairs(load(tmp_path / f"verl.{suffix}")) == EXPECTED


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(
    rows=st.lists(st.tuples(st.text("aé,;|\t\n\"' \u2028").map("q{}?".format), st.integers())),
    separator=st.sampled_from(",;\t|"),
)
def test_any_rows_read_the_same_from_csv_and_jsonl(load, tmp_path_factory, rows, separator):
    rows, folder = [("one?", 1), *rows], tmp_path_factory.getbasetemp()
    with open(folder / "any.csv", "w", encoding="utf-8", newline="") as file:
        csv.writer(file, delimiter=separator).writerows([("question", "answer"), *rows])
    lines = (json.dumps({"question": q, "answer": a}, ensure_ascii=False) for q, a in rows)
    for path in (folder / "any.csv", save(folder, "any.jsonl", "\n".join(lines))):
        assert pairs(load(path)) == [(q, str(a)) for q, a in rows]


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(st.sampled_from(list(SAVED)), st.integers(0, 120), st.integers(0, 9), st.binary(max_size=2))
def test_a_damaged_file_loads_or_is_named(load, tmp_path_factory, name, at, cut, added):
    whole = as_bytes(SAVED[name])
    path = save(tmp_path_factory.getbasetemp(), name, whole[:at] + added + whole[at + cut :])
    try:
        assert all(problem.tokens for problem in load(path).train)
    except NguError as error:
        assert str(path) in str(error)


BROKEN = {
    "cut.jsonl": (LINES + '\n\n{"question": "x\n', "line 4 is not valid JSON"),
    "cut.json": ('[\n{"question": "x"},\n]', "line 2 is not valid JSON: .*trailing comma"),
    "text.jsonl": (LINES + '\n"x"', r"row 2 \(line 3\) is of type str"),
    "deep.json": ("[" * 100_000, "nested more than 32"),
    "deep.jsonl": (LINES + '\n{"x":' + "[" * 40 + "]" * 40 + "}", r"line 3\) is nested"),
    "number.jsonl": ('{"answer": ' + "9" * 5000 + "}", "too long a number"),
    "half.jsonl": ('{"question": "\\ud83d", "answer": 1}', "half of a character"),
    "commas.csv": (CSV + "1,000 + 1,1001", "line 5 has 3 cells under a header of 2"),
    "quote.csv": (CSV + '"open,1\nnext,2\n', "line 5 has a stray or unclosed quote"),
    "twice.csv": ("question,answer,answer\na,1,2", "two columns called answer"),
    "thousands.csv": ("question;answer\na;1\nb;1,234", r"line 3\) has the answer 1,234"),
    "names.csv": ("Title\nfoo;bar\na;1", "found foo, bar. Name it with --prompt-column"),
    "empty.csv": ("", "no data rows"),
    "empty.jsonl": ("\n", "no data rows"),
    "latin.csv": (CSV.encode("cp1252"), "Save it as UTF-8"),
    "text.parquet": (CSV, "not a whole Parquet file"),
    "sheet.xlsx": ("PK", "Save it as one of .jsonl"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_file_is_refused_with_its_place_and_cause(load, tmp_path, name):
    content, message = BROKEN[name]
    with pytest.raises(NguError, match=f"{name}.*{message}"):
        load(save(tmp_path, name, content))


def test_a_missing_file_is_not_taken_for_a_hub_id(load):
    with pytest.raises(NguError, match=r"cannot read data/none\.jsonl: No such file"):
        load("data/none.jsonl")


@pytest.mark.parametrize(
    ("module", "limit", "name", "message"),
    [
        (files, "MAX_BYTES", "clean.csv", "Use a part of it"),
        (files, "MAX_ROW_BYTES", "clean.csv", "line 1 is over the limit"),
        (files, "MAX_DOCUMENT_BYTES", "array.json", "Save it as JSONL"),
        (table, "MAX_ROW_BYTES", "array.json", "row 0 .* is over the limit"),
        (table, "MAX_ROWS", "clean.jsonl", "Use a part of it"),
    ],
)
def test_limits_of_size_are_enforced(load, tmp_path, monkeypatch, module, limit, name, message):
    monkeypatch.setattr(module, limit, 1)
    with pytest.raises(NguError, match=message):
        load(save(tmp_path, name, SAVED[name]))


def test_reading_a_file_imports_no_heavy_library(tmp_path):
    script = (
        "import sys; from ngu.data.sources import read_source;"
        "read_source(sys.argv[1], ['question'], evaluation=False);"
        "print({'torch', 'datasets', 'transformers', 'pandas'} & set(sys.modules))"
    )
    command = [sys.executable, "-c", script, save(tmp_path, "a.csv", CSV)]
    assert subprocess.check_output(command, cwd=Path(__file__).parents[2]).strip() == b"set()"
