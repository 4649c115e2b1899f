import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ngu.config import Config
from ngu.data.prompts import Renderer
from ngu.errors import NguError

ASK = [{"role": "user", "content": "Q"}]
SYSTEM = [{"role": "system", "content": "own"}]
CHAT = "[user]Q</s>[assistant]"


@pytest.mark.parametrize("bos_in_template", [False, True])
@pytest.mark.parametrize("adds", ["<s> $A", "<s> $A </s>"])
def test_pitfall_03_every_prompt_begins_with_one_bos(load, make_tokenizer, bos_in_template, adds):
    tokenizer = make_tokenizer(bos_in_template=bos_in_template, adds=adds)
    rows = [{"prompt": ASK}, {"prompt": "Q"}, {"prompt": "<s>Q"}]
    data = load(rows, tokenizer=tokenizer, needs_answer=False)
    assert [tokenizer.decode(p.tokens) for p in data.train] == [f"<s>{CHAT}", "<s>Q", "<s>Q"]


def test_pitfall_03_a_tokenizer_that_adds_no_bos_gets_none(load, make_tokenizer):
    tokenizer = make_tokenizer(adds="$A")
    data = load([{"prompt": ASK}, {"prompt": "Q"}], tokenizer=tokenizer, needs_answer=False)
    assert [tokenizer.decode(p.tokens) for p in data.train] == [CHAT, "Q"]


def test_a_prompt_of_unknown_characters_still_has_a_token(load, make_tokenizer):
    tokenizer = make_tokenizer(adds="$A", knows="0123")
    assert load([{"prompt": "Q", "answer": 1}], tokenizer=tokenizer).train[0].tokens == [0]


@pytest.mark.parametrize(
    ("row", "flags", "text", "is_chat"),
    [
        ({"question": " Q "}, {}, CHAT, True),
        ({"prompt": "Q: "}, {}, "Q: ", False),
        ({"prompt": "Q"}, {"prompt_format": "chat"}, CHAT, True),
        ({"question": "Q"}, {"prompt_format": "plain"}, "Q", False),
        ({"prompt": SYSTEM + ASK}, {"prompt_format": "plain"}, "own\n\nQ", True),
        ({"question": "Q"}, {"system_prompt": "S"}, f"[system]S</s>{CHAT}", True),
        ({"prompt": SYSTEM + ASK}, {"system_prompt": "S"}, f"[system]own</s>{CHAT}", True),
        ({"prompt": "Q"}, {"system_prompt": "S", "prompt_suffix": "!"}, "S\n\nQ!", False),
        ({"question": "Q"}, {"prompt_suffix": "!"}, CHAT.replace("Q", "Q!"), True),
        (
            {"prompt": [*ASK, {"role": "assistant", "content": "So"}]},
            {"prompt_suffix": "!"},
            CHAT.replace("Q", "Q!") + "So",
            True,
        ),
    ],
)
def test_settings_shape_the_prompt(load, tokenizer, row, flags, text, is_chat):
    (problem,) = load([row], needs_answer=False, **flags).train
    assert tokenizer.decode(problem.tokens) == "<s>" + text
    assert isinstance(problem.prompt, list) == is_chat


def test_a_base_model_needs_no_template(load, make_tokenizer):
    base = {"tokenizer": make_tokenizer(template=None), "needs_answer": False}
    assert load([{"question": "Q"}], **base).train[0].prompt == "Q"
    assert "joined as text" in load([{"prompt": ASK}], **base).notes[0]
    with pytest.raises(NguError, match="no chat template"):
        load([{"question": "Q"}], prompt_format="chat", **base)


def test_a_row_that_the_template_refuses_is_found_before_training(load, make_tokenizer):
    strict = "{{ raise_exception('no system') if messages[0].role == 'system' else 'ok' }}"
    rows = [{"prompt": [{"role": "user", "content": "long" * 9}]}] * 400 + [
        {"prompt": SYSTEM + ASK}
    ]
    with pytest.raises(NguError, match=r"row 400 .* template: no system"):
        load(rows, tokenizer=make_tokenizer(template=strict), needs_answer=False)


@pytest.mark.parametrize("copies", [1, 3])
def test_the_cheap_bound_is_never_below_the_count(make_tokenizer, copies):
    template = "{% for m in messages %}[{{ m.role }}]" + "{{ m.content }}" * copies + "{% endfor %}"
    renderer = Renderer(Config(), make_tokenizer(template=template, nfkc=True))
    texts = st.text("a é数\ufdfa🙂", max_size=60)  # U+FDFA is normalised to 18 characters
    roles = st.sampled_from(["system", "user", "tool"])
    message = st.fixed_dictionaries({"role": roles, "content": texts}, optional={"name": texts})

    @settings(max_examples=60, derandomize=True, deadline=None, database=None)
    @given(texts | st.lists(message, min_size=1, max_size=3))
    def check(prompt):
        assert renderer.most_tokens(prompt) >= len(renderer.tokens([renderer.text(prompt)])[0])

    check()
