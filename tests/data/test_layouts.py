import pytest

from ngu.errors import NguError

ASK = [{"role": "user", "content": "Q?"}]
LAYOUTS = {
    "trl": {"prompt": ASK, "solution": "72"},
    "verl": {"prompt": ASK, "reward_model": {"ground_truth": "72"}, "extra_info": {"index": 0}},
    "open-instruct": {
        "messages": [*ASK, {"role": "assistant", "content": "It is 72"}],
        "ground_truth": "72",
    },
    "gsm8k": {"question": "Q?", "answer": "#### Step 1\n48+24 = <<48+24=72>>72\n#### 72"},
    "gsm8k solutions": {"question": "Q?", "ground_truth": "48+24\nA: 72"},
    "deepscaler": {"problem": "Q?", "answer": "72", "solution": "Not \\boxed{1}"},
    "math": {"problem": "Q?", "solution": "Not \\boxed{1} but $\\boxed{72}$."},
    "nemo": {"problem": "Q?", "expected_answer": 72},
    "parts": {
        "prompt": [{"role": "User", "content": [{"type": "text", "text": "Q?"}], "name": None}],
        "answer": 72.0,
    },
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_every_layout_gives_its_prompt_gold_and_original_columns(load, name):
    (problem,) = load([LAYOUTS[name]]).train
    assert (problem.prompt, problem.answer) == (ASK, "72")
    assert problem.columns == {k: v for k, v in LAYOUTS[name].items() if k != "prompt"}


def test_flags_name_other_columns_in_any_case_and_nested(load):
    row = {"Task": "Q?", "answer": "no", "meta": {"gold": 7}, "Level": 2.0}
    flags = {"prompt_column": "task", "answer_column": "meta.gold", "bucket_column": "level"}
    (problem,) = load([row], **flags).train
    assert (problem.prompt, problem.answer, problem.label) == (ASK, "7", "2")
    assert problem.columns["Level"] == problem.columns["level"] == 2.0


def test_a_standard_header_in_capitals_gives_the_same_problem(load):
    clean, capitals = {"question": "Q?", "answer": "1"}, {"Question": "Q?", "Answer": "1"}
    assert load([capitals]).train[0] == load([clean]).train[0]


def test_an_exact_name_beats_another_spelling(load):
    (problem,) = load([{"question": "Q?", "Answer": "1", "answer": "2"}]).train
    assert (problem.answer, problem.columns["Answer"]) == ("2", "1")


@pytest.mark.parametrize("setting", ["prompt_column", "answer_column", "bucket_column"])
def test_a_named_column_must_exist(load, sums, setting):
    with pytest.raises(NguError, match=f"(?=.*question, answer).*--{setting.replace('_', '-')}"):
        load(sums(range(3)), needs_answer=False, eval_every=1, **{setting: "typo"})


def test_an_answer_column_is_needed_only_by_the_maths_reward(load):
    assert load([{"question": "Q?"}], needs_answer=False).train[0].answer is None
    with pytest.raises(NguError, match="no answer column"):
        load([{"question": "Q?"}])


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": ["Q?"]}, "neither text nor a list"),
        ({"prompt": [{"role": "usr", "content": "Q?"}]}, "the role 'usr'"),
        ({"prompt": [{"role": "user", "content": [{"type": "image"}]}]}, "not text"),
    ],
)
def test_bad_messages_are_refused_by_row(load, row, message):
    with pytest.raises(NguError, match=f"dataset, row 1 .*{message}"):
        load([{"prompt": "fine"}, row], needs_answer=False)
