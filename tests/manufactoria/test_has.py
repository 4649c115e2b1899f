from collections import Counter

from ngu.manufactoria import has
from ngu.manufactoria.grade import all_pass, per_test


def advance(problem, state, colour):
    """A state is what has been matched so far."""
    pattern, longer = problem.pattern, state + colour
    if problem.kind == "count":
        return "".join(sorted(longer)) if longer.count(colour) <= pattern.count(colour) else state
    if problem.kind == "ordered":
        return longer if pattern.startswith(longer) else state
    return next(longer[i:] for i in range(len(longer) + 1) if pattern.startswith(longer[i:]))


def solution(problem):
    lines, states = ["START start:", "    NEXT s"], [""]
    for state in states:
        for pair, name, otherwise in (
            ("RB", f"s{state}", f"y{state}"),
            ("YG", f"y{state}", "NONE"),
        ):
            lines += [f"PULLER_{pair} {name}:", f"    [EMPTY] {otherwise}"]
            for colour in pair:
                is_done = len(then := advance(problem, state, colour)) == len(problem.pattern)
                lines.append(f"    [{colour}] {'end' if is_done else 's' + then}")
                if not is_done and then not in states:
                    states.append(then)
    return "\n".join([*lines, "END end"])


def test_an_automaton_passes_every_test_of_every_problem():
    assert Counter(p.kind for p in has.family()) == {"substring": 340, "ordered": 340, "count": 194}
    for problem in has.family():
        tests = problem.tests()
        assert all_pass([solution(problem)], [tests])[0]["score"] == 1, problem
        assert 14 <= len({test["input"] for test in tests}) == len(tests) <= 35
        assert min(Counter(test["expected_accepted"] for test in tests)[v] for v in (0, 1)) >= 3


def test_the_split_is_fixed_and_disjoint():
    train, held = has.rows(held_out=False), has.rows(held_out=True)
    assert (len(train), len(held)) == (742, 132)
    assert len({row["question"] for row in train + held}) == 874
    assert held == has.rows(held_out=True)


def test_the_prompts_example_parses_and_solves_no_problem():
    rows = has.rows(held_out=False) + has.rows(held_out=True)
    scores = per_test([row["question"] for row in rows], [row["ground_truth"] for row in rows])
    assert all(0 < result["score"] < 1 for result in scores)


def test_rejecting_everything_earns_what_the_docs_say():
    nothing = "START start:\n    NEXT NONE\nEND end"
    tests = [row["ground_truth"] for row in has.rows(held_out=True)]
    scores = [result["score"] for result in per_test([nothing] * len(tests), tests)]
    assert round(sum(scores) / len(scores), 2) == 0.69
