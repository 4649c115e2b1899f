import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ngu.data.golds import as_text, bare_gold


@pytest.mark.parametrize(
    ("cell", "gold"),
    [
        (0, "0"),
        ("72.00", "72"),
        (1e-7, "0.0000001"),
        (1e21, "1" + "0" * 21),
        ("007", "007"),
        ("3.10", "3.10"),
        ("\u22124", "-4"),
        ("1\xa0234", "1234"),
        ("2²", "2²"),
        ("100,200", "100,200"),
        ("So\n#### -1,450,000\n", "-1450000"),
        ("#### Notes\nbody", "#### Notes\nbody"),
        ("so \\boxed{\\frac{1}{2}\\}}.", "\\frac{1}{2}\\}"),
        ("so \\boxed{open", "so \\boxed{open"),
        (["assert f(1)"], ["assert f(1)"]),
        *((empty, None) for empty in (None, float("nan"), " ", "Work\n####", [])),
    ],
)
def test_a_cell_gives_its_bare_gold(cell, gold):
    assert bare_gold(cell, is_solution=True, decimal_comma=False) == gold


@settings(derandomize=True, database=None)
@given(st.floats(allow_nan=False, allow_infinity=False))
def test_a_number_keeps_its_value_and_reads_alike_as_text(number):
    text = as_text(number)
    assert float(text) == number and "e" not in text and not text.endswith(".0")
    assert as_text(repr(number)) == text


@pytest.mark.parametrize(
    ("cells", "golds"),
    [
        (["3,5", "1.234", "1.234,5"], ["3.5", "1234", "1234.5"]),
        (["3,5", "0.25"], ["3,5", "0.25"]),
        (["3,5", "\\pi"], ["3,5", "\\pi"]),
    ],
)
def test_the_whole_column_decides_on_decimal_commas(load, tmp_path, cells, golds):
    (tmp_path / "a.csv").write_text("question;answer\n" + "\n".join(f"q;{c}" for c in cells))
    data = load(tmp_path / "a.csv")
    assert [problem.answer for problem in data.train] == golds
    assert bool(data.notes) == (cells != golds)
