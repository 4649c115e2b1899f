import json

import pandas


def test_the_fingerprint_follows_content_and_not_storage(load, sums, tmp_path):
    rows = sums(range(300))
    (tmp_path / "a.json").write_text(json.dumps(rows, sort_keys=True))
    pandas.DataFrame(rows).to_parquet(tmp_path / "b.parquet")
    sources = rows, tmp_path / "a.json", tmp_path / "b.parquet"
    assert len({load(source, eval_every=1).fingerprint for source in sources}) == 1


def test_any_change_to_what_is_trained_or_evaluated_changes_the_fingerprint(load, sums):
    rows = [row | {"tests": [1]} for row in sums(range(30))]
    runs = [
        load(rows),
        load(rows[::-1]),
        *(load([*rows[:-1], rows[-1] | {column: "0"}]) for column in rows[0]),
        load(rows, answer_column="tests"),
        load(rows, system_prompt="S"),
        load(rows, eval_every=1),
        load(rows, eval_every=1, seed=1),
        load(rows, held=sums([98])),
        load(rows, held=sums([99])),
    ]
    assert len({data.fingerprint for data in runs}) == len(runs)


def test_only_the_evaluation_set_needs_the_bucket_column(load, sums):
    data = load(sums([1]), held=[sums([2])[0] | {"level": 3}], bucket_column="level")
    assert (data.train[0].label, data.eval[0].label) == (None, "3")
