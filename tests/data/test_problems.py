import pickle

import pytest

from ngu.data.prompts import Renderer
from ngu.errors import NguError


@pytest.mark.parametrize("limit", [{"max_prompt_tokens": 64}, {"context": 65}])
def test_pitfall_10_an_over_long_prompt_is_a_counted_skip(load, tokenizer, sums, limit):
    rows = sums(range(1000))
    frame = len(load([{"question": "x", "answer": 1}]).train[0].tokens) - 1
    for row, tokens in {10: 64, 20: 65, 900: 200}.items():
        rows[row]["question"] = "x" * (tokens - frame)
    data = load(rows, **limit)
    assert data.train.rows.tolist() == [row for row in range(1000) if row not in (20, 900)]
    assert len(data.train[10].tokens) == data.longest_prompt == 64
    assert tokenizer.decode(data.train[10].tokens).endswith("x</s>[assistant]")
    (note,) = data.notes
    assert "Skipped 2 of 1,000" in note and "over 64 tokens" in note and "rows 20, 900" in note


def test_pitfall_10_evaluation_prompts_and_suffixes_count_too(load, sums):
    held = [*sums([9]), {"question": "x" * 30, "answer": 1}]
    data = load(sums([1]), held=held, max_prompt_tokens=64, prompt_suffix="!" * 20)
    assert len(data.eval) == 1 and "eval_dataset" in data.notes[0]


def test_pitfall_10_no_row_that_fits_is_an_error(load, sums):
    with pytest.raises(NguError, match=r"no row that can be used.*--max-prompt-tokens"):
        load(sums(range(3)), max_prompt_tokens=4)


def test_short_and_huge_prompts_are_not_tokenised_up_front(load, sums, monkeypatch):
    seen, tokens = [], Renderer.tokens
    monkeypatch.setattr(Renderer, "tokens", lambda s, texts: seen.extend(texts) or tokens(s, texts))
    data = load([*sums(range(5000)), {"question": "x" * 1_000_000, "answer": 1}])
    assert len(data.train) == 5000 and sum(map(len, seen)) < 20_000


def test_rows_without_a_gold_are_skipped_only_where_one_is_needed(load, tmp_path):
    path = tmp_path / "a.csv"
    path.write_text("question,answer\na,\n\nb,0\n,3\nc, \n")
    data = load(path)
    assert [(problem.row, problem.answer) for problem in data.train] == [(1, "0")]
    assert data.notes == [
        f"Skipped 1 of 4 rows of {path} with no prompt: row 2 (line 5).",
        f"Skipped 2 of 4 rows of {path} with no gold answer: rows 0, 3 (lines 2, 6).",
    ]
    assert [p.answer for p in load(path, needs_answer=False).train] == [None, "0", None]


def test_every_problem_has_every_column(load):
    train = [{"prompt": "a", "answer": 1}, {"prompt": "b", "answer": 2, "tests": [1]}]
    data = load(train, held=[{"prompt": "c", "answer": 3, "year": 2020}])
    assert data.column_names == ("answer", "tests", "year")
    assert [tuple(p.columns.values()) for p in (*data.train, *data.eval)] == [
        (1, None, None),
        (2, [1], None),
        (3, None, 2020),
    ]


def test_a_reward_that_changes_a_problem_does_not_change_the_data(load):
    data = load([{"prompt": "a", "answer": [1]}])
    data.train[0].answer.append(2)
    assert data.train[0].answer == pickle.loads(pickle.dumps(data)).train[0].answer == [1]


def test_long_prompts_are_tokenised_a_few_at_a_time(load, monkeypatch):
    sizes, tokens = [], Renderer.tokens
    monkeypatch.setattr("ngu.data.prompts.BATCH_CHARS", 1000)
    monkeypatch.setattr("ngu.data.problems.BATCH_CHARS", 1000)
    monkeypatch.setattr(
        Renderer,
        "tokens",
        lambda self, texts: sizes.append(len("".join(texts))) or tokens(self, texts),
    )
    prompts = [*["a" * 600] * 20, [{"role": "user", "content": "a"}] * 2000, "b"]
    data = load([{"prompt": prompt, "answer": 1} for prompt in prompts], context=100)
    assert [problem.prompt for problem in data.train] == ["b"]
    assert max(sizes) == 1200
