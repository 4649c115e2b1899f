import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ngu.rewards import math_reward, maths
from ngu.rewards.extract import final_answer
from ngu.rewards.notation import members, tidy

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=150)
ENDINGS = [
    r"So the result is $\boxed{{{}}}$.",
    "Add 7 and 9 first.\n#### {}",
    "Take 3 from 8.\nAnswer: {}",
    "**Final Answer:** {}\nCheck it with step 2.",
    "<answer>\n{}\n</answer>",
    "The sum of 12 and 34 is {}.",
    "12 + 34 = {}",
]


def grade(completion, gold):
    return math_reward(completions=[completion], answer=[gold])[0]


@pytest.mark.parametrize(
    ("completion", "right", "wrong"),
    [
        ("The sum of 12 and 34 is 46.", "46", "34"),
        ("12 + 34 = 46", "46", "12"),
        ("$12 + 34 = 46$", "46", "34"),
        (r"\[ 12 \times 34 = 408 \]", "408", "34"),
        (r"So 12 \times 34 = 408 apples.", "408", "34"),
        ("10-3", "3", "-3"),
        ("It fell to -$5.", "-5", "5"),
        ("It is \N{MINUS SIGN}5 degrees", "-5", "5"),
        ("She pays $5 and gets $3.", "3", "5"),
        ("In 2020, 46 people came.", "46", "2020"),
        ("He ate 3/4 of it.", "0.75", "4"),
        ("He ate 2 1/2 pies.", "2.5", "0.5"),
        ("That makes 1.5 million people.", "1500000", "1.5"),
        ("The area is 24 cm².", "24", "2"),
        ("The area is 24 m^2.", "24", "2"),
        ("So the total is **46**.", "46", "4"),
        (r"We get \sqrt{8}.", r"2\sqrt2", "8"),
        (r"So it is $\frac{\pi}{2}$ in all.", r"\frac\pi2", "2"),
        ("The answer is 46, the sum of 12 and 34.", "46", "34"),
        ("The answer is 46 because 12 + 34 gives it.", "46", "34"),
        ("The answer is 46. Another question: what is 3 + 4?", "46", "4"),
        ("The answer is found by adding.\n12 + 34 = 46", "46", "12"),
        ("Answer: The sum of 12 and 34 is 46.", "46", "12"),
        ("Answer:\n12 + 34 = 46", "46", "12"),
        ("The answer is 46 apples in 2 baskets.", "46", "2"),
        ("Answer: 12 plus 34 makes 46", "46", "12"),
        ("Answer: 46 (12 + 34)", "46", "2116"),
        ("Answer: 2 (x + 1)", "2x + 2", "2"),
        ("The answer is 5! \N{PARTY POPPER}", "5", "120"),
        ("#### 46<|im_end|>", "46", "4"),
        ("Answer: Paris", "paris", "pairs"),
        ("Answer: 72 clips", "72", "7"),
        ("Answer: 5\nWait, that is wrong.\nAnswer: 6", "6", "5"),
        ("#### 72\nI hope that these 2 steps help.", "72", "2"),
        ("#### Step 1: add\nThat gives 46", "46", "1"),
        ("#### 2. Add them\nThat gives 46", "46", "2"),
        (r"\boxed{5}. No, wait: it is \boxed{6}", "6", "5"),
        (r"\boxed{6}. This answer is 100% right.", "6", "100"),
        (r"\boxed{6}, or again \boxed{6.0}", "6", "60"),
        (r"I put it in \boxed{}: \boxed{6}", "6", "0"),
        (r"\boxed{\boxed{6}}", "6", "66"),
        (r"$\boxed 6$ after 2 steps", "6", "2"),
        (r"$x = \boxed{2}$ and $y = \boxed{3}$", "2, 3", "3"),
        ("<think>\\boxed{5}</think>It is 6.", "6", "5"),
    ],
)
def test_the_final_answer_is_found(completion, right, wrong):
    assert (grade(completion, right), grade(completion, wrong)) == (1, 0)


@pytest.mark.parametrize(
    ("gold", "right", "wrong"),
    [
        ("10,000", r"10{,}000", "10"),
        (r"10,\!000", "1e4", "1000"),
        ("025", "25", "250"),
        (r"\$18", r"18.00 \text{ dollars}", r"18 \text{ million}"),
        ("5", r"5 \text{ cm}^2", r"5\pi"),
        ("5", "x = 5", "5x"),
        ("5", r"\textbf{5}", r"x \ge 5"),
        ("5", r"\text{5}", "x >= 5"),
        ("12", r"12^{\text{th}}", "12^2"),
        ("2^{10}", "1024", "1000"),
        ("46", "12 + 34 = 46", "12 + 34"),
        (r"\frac12", ".5", "0.51"),
        (r"\frac{1}{3}", "0.333333", "0.33"),
        ("0.667", r"\dfrac{2}{3}", "0.6671"),
        ("0.3", r"\frac{3}{10}", r"\frac{1}{3}"),
        (r"-1\frac{1}{2}", "-1.5", "-0.5"),
        (r"50\%", "0.5", r"0.5\%"),
        ("50", "50%", "5%"),
        ("2021_3", "2021_{3}", "2021_4"),
        ("4 ab", "4ba", "4"),
        ("123456789012345678901", "123,456,789,012,345,678,901", "123456789012345678902"),
        (r"2 \times 10^{-10}", "2e-10", r"2 \times 10^{-11}"),
        (r"\frac{\sqrt{2}}{2}", r"\frac{1}{\sqrt2}", r"\sqrt{2}"),
        (r"\frac{\pi}{6}", r"30^\circ", r"60^\circ"),
        (r"45^{\circ}", "45", "54"),
        ("3 + 4i", "4i + 3", "3 - 4i"),
        ("(x+1)^2", "x^2 + 2x + 1", "x^2 + 1"),
        ("f(z) = 2z", "f(x) = x + x", "f(x) = x"),
        ("x = 3", "3", "y = 3"),
        ("2x + 3y = 6", "3y + 2x - 6 = 0", "6"),
        ("xy = 6", "yx = 6", "x + y = 6"),
        ("1, -2", r"-2 \text{ and } 1", "1"),
        ("1, 2", r"\{2, 1\}", "1, 2, 3"),
        ("a = 1, b = 2", "b = 2, a = 1", "a = 2, b = 1"),
        (r"1 \pm \sqrt{2}", r"1 - \sqrt2, 1 + \sqrt2", r"1 + \sqrt2"),
        ("(1, 2)", "x = 1, y = 2", "(2, 1)"),
        ("(2,251,252)", r"\left(2, 251, 252\right)", "2251252"),
        ("(1,2), (3,4)", "(3, 4), (1, 2)", "(1, 4), (3, 2)"),
        (r"\begin{pmatrix} 1/2 \\ 3 \end{pmatrix}", "(0.5, 3)", "(3, 0.5)"),
        ("(3, 4]", r"3 < x \leq 4", r"3 \leq x \leq 4"),
        (r"a \leqslant -2 \text{ or } a = 1", r"(-\infty, -2] \cup \{1\}", r"(-\infty, -2]"),
        ("(-∞, 0)", r"\{x \mid x < 0\}", "x > 0"),
        (r"\text{(C)}", "C", "D"),
        (r"\text{Evelyn}", "evelyn", "Evenly"),
    ],
)
def test_kinds_of_answers(gold, right, wrong):
    assert (grade(rf"\boxed{{{right}}}", gold), grade(rf"\boxed{{{wrong}}}", gold)) == (1, 0)


def test_pitfall_24_extraction_reads_money_signs_and_any_think_tags():
    assert grade("$1,234.00", "1234") == 1
    assert grade("3", "-3") == 0
    for reasoning in ("<think>Is it 5?</think>", "Is it 5?</think>", ""):
        assert grade(reasoning + r"\boxed{4}", "4") == 1


@pytest.mark.parametrize(
    "completion",
    [
        r"\boxed{3, 4}",
        r"\boxed{3 \text{ or } 4}",
        r"\boxed{\text{3 or 4}}",
        r"\boxed{x = 3, x = 4}",
        r"\boxed{\{3, 4\}}",
        r"\boxed{\sqrt{9}, \sqrt{16}}",
        r"\boxed{3} \boxed{4}",
        r"$\boxed{3}$ or $\boxed{4}$",
        "#### 3 or 4",
        "Answer: 3, 4",
        "The answer is either 3 or maybe 4.",
        "It could be 1, 2, 3, 4.",
    ],
)
def test_listing_candidates_earns_nothing(completion):
    assert (grade(completion, "3"), grade(completion, "4")) == (0, 0)


def test_golds_as_datasets_hold_them():
    golds = ["She has 2*3 = <<2*3=6>>6.\n#### 1,200", r"So $\boxed{1200}$.", 1200, 1200.0]
    golds += [["7", "1200"], "1201", None, "", float("nan")]
    chat = [[{"role": "assistant", "content": "It is 1200"}]] * len(golds)
    assert math_reward(chat, golds, prompts=None) == [1, 1, 1, 1, 1, 0, None, None, None]


@pytest.mark.parametrize("completion", ["", "I do not know.", r"\boxed{}", r"\boxed{1/0}", "####"])
def test_no_answer_is_wrong(completion):
    assert grade(completion, "0") == 0


@seeded
@given(st.integers(-(10**24), 10**24), st.sampled_from(ENDINGS), st.sampled_from(["", ",", ",d"]))
def test_an_integer_matches_itself_and_no_neighbour(number, ending, style):
    completion = ending.format(format(number, style))
    assert [grade(completion, number + offset) for offset in (-1, 0, 1)] == [0, 1, 0]
    assert grade(completion, -number) == (number == 0)


@seeded
@given(st.fractions(-99, 99, max_denominator=99), st.integers(1, 9), st.sampled_from(ENDINGS))
def test_a_fraction_matches_in_any_terms(value, factor, ending):
    completion = ending.format(f"{value.numerator * factor}/{value.denominator * factor}")
    for gold, reward in ((value, 1), (value + Fraction(1, 10**9), 0)):
        assert grade(completion, rf"\frac{{{gold.numerator}}}{{{gold.denominator}}}") == reward


GLUE = [" ", ", ", " or ", " and ", "\n", " = ", ". ", "; ", "\n#### ", "\nAnswer: ", "</think>"]
WRAPS = ["{}", r"\boxed{{{}}}", "${}$", "**{}**", "<answer>{}</answer>"]


@settings(seeded, max_examples=60)
@given(st.lists(st.tuples(st.sampled_from(GLUE), st.sampled_from(WRAPS)), min_size=2, max_size=4))
def test_no_completion_is_right_for_two_golds(layout):
    golds = [11, 23, 47, 95][: len(layout)]
    completion = "".join(
        glue + wrap.format(n) for (glue, wrap), n in zip(layout, golds, strict=True)
    )
    assert sum(math_reward([completion] * len(golds), golds)) <= 1


FLOODS = [
    r"\boxed{",
    "{",
    "9",
    "9,",
    "1 ",
    "$",
    "$a",
    r"\(",
    "#### ",
    "Answer: ",
    "a",
    " ",
    "1 or ",
]
FLOODS += [
    r"\text{",
    "1 ab",
    "x=",
    "-",
    r"\pm 1",
    "(",
    "1 + ",
    r"1\text{ab}",
    "AB=",
    "ABC,",
    " for all",
]


@pytest.mark.parametrize("piece", FLOODS)
def test_floods_are_read_in_bounded_time(piece):
    started = time.process_time()
    short = piece * (900 // len(piece))
    for text in (piece * 200_000, rf"\boxed{{1 {short}!}}", f"Answer: {short}?", f"1 {short}!"):
        members(tidy(final_answer(text) or ""))
    assert time.process_time() - started < 1


def test_model_text_is_never_run_as_code(tmp_path):
    code = f"__import__('os').mkdir('{tmp_path}/ran')"
    shapes = ["{}", r"\text{{{}}}", r"f({})", r"\operatorname{{{}}}(1)", r"\variable{{{}}}", "1+{}"]
    for gold in ("1", "x + 1"):
        assert not any(grade(rf"\boxed{{{shape.format(code)}}}", gold) for shape in shapes)
    assert not list(tmp_path.iterdir())


def test_a_stuck_comparison_is_wrong_on_any_thread(monkeypatch):
    monkeypatch.setattr(maths.grader, "timeout_s", 0.7)
    before = maths.grader.timeouts
    with ThreadPoolExecutor(1) as thread:
        answers = [r"\boxed{9^{9^{9^9}}}", r"\boxed{\sqrt{8}}"]
        assert thread.submit(math_reward, answers, [r"2\sqrt2"] * 2).result(30) == [0, 1]
    assert maths.grader.timeouts == before + 1


def test_plain_numbers_need_neither_math_verify_nor_sympy():
    script = r"""
import sys
sys.modules["math_verify"] = sys.modules["sympy"] = sys.modules["torch"] = None
from ngu.rewards import math_reward
print(math_reward(["It is 46.", r"\boxed{\frac{92}{2}}", r"\boxed{x^2}"], ["46"] * 3))
math_reward(["2x"], ["x + x"])
"""
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, env=env)
    assert run.stdout == "[1.0, 1.0, 0.0]\n"
    assert "pip install math-verify" in run.stderr


@pytest.mark.parametrize(
    "echo",
    [
        "12 + 34 ≈ 99",  # a model found this one, and reached a pass rate of 1 with it
        'The answer is "12 + 34"',
        r"\boxed{\frac{12 + 34}{1}}",
        r"\boxed{\sqrt{(12 + 34)^2}}",
        r"\boxed{(2)(23)}",
        r"\boxed{x = 12 + 34}",
        r"\boxed{\{12 + 34\}}",
        r"\boxed{12 + 34 + 10^{-99} \pi}",
        r"\boxed{(12 + 34)^\circ}",
        r"\boxed{x - 12 = 34 + 0x}",
        r"\boxed{47 \approx 46}",
    ],
)
def test_repeating_the_question_earns_nothing(echo):
    assert [grade(echo, gold) for gold in ("46", "46.0", "x = 46", r"46^\circ")] == [0] * 4


def test_an_approximate_sign_leaves_a_right_answer_right():
    assert grade("12 + 34 ≈ 46", "46") == grade(r"$\frac13 \approx 0.3$", "1/3") == 1
    assert grade(r"\boxed{\sqrt{1/2}}", "0.707") == grade(r"$\sqrt2 \approx 1.4$", r"\sqrt2") == 1
