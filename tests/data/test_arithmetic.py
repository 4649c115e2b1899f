import re
from collections import Counter

from ngu.data.arithmetic import HELD_OUT, RUNGS, TRAIN_PER_RUNG, ladder


def test_the_ladder_is_right_distinct_and_balanced():
    train, held = ladder(held_out=False), ladder(held_out=True)
    assert len({row["question"] for row in train + held}) == len(train) + len(held)
    for row in train + held:
        a, b = map(int, re.findall(r"\d+", row["question"]))
        assert row["answer"] == str(a + b)
        assert a in RUNGS[row["rung"]][0] and b in RUNGS[row["rung"]][1]
    each = HELD_OUT // len(RUNGS)
    assert Counter(row["rung"] for row in held) == dict.fromkeys(RUNGS, each)
    assert Counter(row["rung"] for row in train) == {
        rung: min(TRAIN_PER_RUNG, len(a) * len(b) - each) for rung, (a, b) in RUNGS.items()
    }


def test_the_task_brings_its_own_held_out_set_with_buckets(load):
    data = load("arithmetic", eval_every=1, seed=5)
    assert [(p.prompt, p.label) for p in data.eval] == [
        ([{"role": "user", "content": row["question"]}], row["rung"])
        for row in ladder(held_out=True)
    ]
    assert (len(data.train), data.notes) == (len(ladder(held_out=False)), [])
