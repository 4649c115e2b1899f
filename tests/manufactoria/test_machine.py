import contextlib
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ngu.manufactoria.machine import ParseError, parse

ROTATE = """
START start:
    NEXT look
PULLER_RB look:   # a comment
    [R] repaint
\t[EMPTY] end

  # another
PAINTER_RED repaint:
    NEXT end
END end
"""
PULLERS = {"PULLER_RB": "RB", "PULLER_YG": "YG"}
PAINTERS = ("PAINTER_RED", "PAINTER_BLUE", "PAINTER_YELLOW", "PAINTER_GREEN")


def around(body, first="a"):
    return f"START start:\n    NEXT {first}\n{body}\nEND end"


@pytest.mark.parametrize("text", [ROTATE, ROTATE.replace("\n", "\r\n")])
@pytest.mark.parametrize(("tape", "final"), [("RBY", "BYR"), ("GR", "GR"), ("", ""), ("BR", None)])
def test_pulling_painting_and_both_meanings_of_empty(text, tape, final):
    assert parse(text).run(tape) == final


def test_a_loop_that_could_end_is_rejected_by_the_step_limit():
    program = parse(ROTATE.replace("NEXT end", "NEXT look"))
    assert (program.run("RR"), program.run("RG")) == (None, "GR")


def test_end_may_be_the_thousandth_visit_and_no_later():
    program = parse(around("PULLER_RB a:\n    [R] a\n    [EMPTY] end"))
    assert (program.run("R" * 997), program.run("R" * 998)) == ("", None)


def test_upper_case_end_parses_but_rejects_unless_a_node_has_that_id():
    assert parse(around("", "END")).run("") is None
    assert parse(around("PAINTER_BLUE END:\n    NEXT end", "END")).run("") == "B"


def test_the_first_of_a_repeated_condition_wins():
    program = parse(around("PULLER_YG a:\n    [Y] NONE\n    [Y] end\n    [G] end\n    [G] NONE"))
    assert (program.run("Y"), program.run("G")) == (None, "")


@pytest.mark.parametrize(
    "text",
    [
        "",
        "START start:\n    NEXT start",
        "START begin:\n    NEXT end\nEND end",
        "START start:\n    NEXT stop\nEND stop",
        "START start :\n    NEXT end\nEND end",
        "START start:\n  NEXT end\nEND end",
        "START start:\n    NEXT end\nEND end:",
        "START start\n    NEXT end\nEND end",
        "start start:\n    NEXT end\nEND end",
        "START start:\nEND end",
        "START start:\n    NEXT end\n    NEXT end\nEND end",
        "START start:\n    NEXT end\nEND end\n    NEXT start",
        around("START a:\n    NEXT end"),
        around("PULLER_RB a:\nPULLER_YG a:"),
        around("PULLER_RB a:\n    [R] b"),
        around("PULLER_RB a:\n    [Y] end"),
        around("PULLER_RB a:\n    [R]end"),
        around("PULLER_RB a:\n    NEXT end"),
        around("PAINTER_RED a:\n    [R] end"),
        around("PULLER_RB a-b:", "end"),
    ],
)
def test_a_malformed_program_does_not_parse(text):
    with pytest.raises(ParseError):
        parse(text)


def naive(nodes, tape):
    """The rules, with no pruning."""
    name = "start"
    for _ in range(1000):
        if name == "end":
            return tape
        if name not in nodes:
            return None
        kind, routes = nodes[name]
        if kind in PULLERS and tape and tape[0] in PULLERS[kind]:
            name, tape = routes.get(f"[{tape[0]}]"), tape[1:]
        elif kind in PULLERS:
            name = routes.get("[EMPTY]")
        else:
            name, tape = routes["NEXT"], tape + kind[8:9]
    return None


def random_nodes(rng, count):
    names = [f"n{i}" for i in range(count)]
    targets = [*names, *names, "end", "start", "NONE", "END"]
    nodes = {"start": ("START", {"NEXT": names[0]})}
    for name in names:
        kind = rng.choice([*PULLERS, *PULLERS, *PULLERS, *PAINTERS])
        conditions = [f"[{c}]" for c in (*PULLERS[kind], "EMPTY")] if kind in PULLERS else []
        chosen = [c for c in conditions if rng.random() < 0.9] if conditions else ["NEXT"]
        nodes[name] = kind, {condition: rng.choice(targets) for condition in chosen}
    return nodes


def written(nodes):
    blocks = [
        f"{kind} {name}:\n" + "".join(f"    {when} {to}\n" for when, to in routes.items())
        for name, (kind, routes) in nodes.items()
    ]
    return "".join(blocks) + "END end"


def test_random_programs_run_as_the_rules_say():
    rng, finished = random.Random(0), 0
    for _ in range(500):
        nodes = random_nodes(rng, rng.randint(1, 8))
        tape = "".join(rng.choices("RBYG", k=rng.randrange(8)))
        expected = naive(nodes, tape)
        assert parse(written(nodes)).run(tape) == expected
        finished += expected is not None
    assert 50 < finished < 450


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(0, len(ROTATE)), st.integers(0, 9), st.text(max_size=4))))
def test_fuzzed_text_parses_and_runs_or_is_a_parse_error(edits):
    text = ROTATE
    for place, removed, added in edits:
        text = text[:place] + added + text[place + removed :]
    with contextlib.suppress(ParseError):
        assert set(parse(text).run("RRBY") or "") <= set("RBYG")
