import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ngu.errors import NguError


@pytest.mark.parametrize(("rows", "held"), [(1, 0), (2, 1), (9, 1), (59, 5), (2000, 128)])
def test_a_tenth_is_held_out_and_128_at_most(load, sums, rows, held):
    data = load(sums(range(rows)), eval_every=1)
    assert (len(data.train), len(data.eval)) == (rows - held, held)
    assert "--eval-data" in data.notes[0]


def test_nothing_is_held_out_without_evaluation(load, sums):
    data = load(sums(range(50)), eval_every=0)
    assert (len(data.train), len(data.eval), data.notes) == (50, 0, [])


def test_the_seed_chooses_the_hold_out(load, sums):
    a, b, c = (list(load(sums(range(99)), eval_every=1, seed=seed).eval) for seed in (0, 0, 1))
    assert a == b != c


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(st.lists(st.integers(0, 25), min_size=1, max_size=80), st.integers(0, 9))
def test_only_the_held_out_prompts_and_their_copies_leave_training(load, sums, numbers, seed):
    data = load(sums(numbers), eval_every=1, seed=seed)
    held = {numbers[problem.row] for problem in data.eval}
    assert len(held) == len(data.eval) and data.train
    assert [p.row for p in data.train] == [i for i, n in enumerate(numbers) if n not in held]


def test_overlap_is_found_across_layouts_and_refused_unless_allowed(load, sums):
    chat = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "3  +\xa01?\n"}]
    held = [{"prompt": "new", "answer": 1}, {"prompt": chat, "answer": 4}]
    with pytest.raises(NguError, match=r"eval_dataset, row 1 .* dataset, row 3 .*--allow-overlap"):
        load(sums(range(5)), held=held)
    data = load(sums(range(5)), held=held, allow_overlap=True)
    assert (data.overlap, len(data.train), len(data.eval)) == (1, 5, 2)
    assert "1 of 2" in data.notes[0]
