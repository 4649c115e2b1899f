import itertools
import json

import datasets
import pandas
import pytest

from ngu.data import table
from ngu.errors import NguError

CARD = """---
configs:
- config_name: socratic
  data_files: socratic.jsonl
- config_name: main
  data_files:
  - {split: train, path: train.jsonl}
  - {split: test, path: test.jsonl}
---
"""


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")


def answers(problems):
    return [int(problem.answer) for problem in problems]


def test_every_kind_of_object_gives_the_same_problems(load, sums, tmp_path):
    rows = sums(range(3))
    dataset = datasets.Dataset.from_list(rows)
    dataset.save_to_disk(tmp_path / "saved")
    for source in (
        dataset,
        dataset.with_format("pandas"),
        dataset.to_iterable_dataset(),
        datasets.DatasetDict(test=dataset.select([0]), train=dataset),
        datasets.Dataset.from_dict({"n": [0, 1, 2]}).with_transform(
            lambda batch: pandas.DataFrame(sums(batch["n"])).to_dict("list")
        ),
        pandas.DataFrame(rows),
        iter(rows),
        tmp_path / "saved",
    ):
        assert list(load(source).train) == list(load(rows).train)


def test_an_id_names_its_config_and_split(load, sums, tmp_path):
    folder = tmp_path / "gsm"
    folder.mkdir()
    (folder / "README.md").write_text(CARD)
    for number, name in enumerate(["train", "test", "socratic"]):
        (folder / f"{name}.jsonl").write_text(json.dumps(sums([number])[0]))
    data = load(folder, eval_data=str(folder), eval_every=1)
    assert (answers(data.train), answers(data.eval)) == ([1], [2])
    assert answers(load(f"{folder}:main:test").train) == [2]
    assert answers(load(f"{folder}:socratic").train) == [3]
    with pytest.raises(NguError, match=r"no split called dev\. Its splits: train, test"):
        load(f"{folder}::dev")
    with pytest.raises(NguError, match=r"(?s)socratic.*ID:CONFIG:SPLIT"):
        load(f"{folder}:typo")


def test_named_evaluation_sets_become_buckets(load, sums):
    data = load(sums([0]), held={"easy": sums([1]), "hard": sums([2, 3])})
    assert [problem.label for problem in data.eval] == ["easy", "hard", "hard"]


def test_objects_that_are_not_finite_plain_data_are_refused(load, sums, monkeypatch):
    monkeypatch.setattr(table, "MAX_ROWS", 500)
    loop = []
    loop += [loop, loop]
    for source, message in [
        (itertools.cycle(sums([1])), "over the limit"),
        ([{"prompt": "a", "x": loop}], "row 0 .* is nested"),
        ([{"prompt": "a", "x": lambda: 0}], "row 0 .* cannot be stored"),
        ({"a": sums([1]), "b": sums([2])}, "has the splits a, b"),
        ("/no/such/folder", "not a file, a folder or a hub id"),
        (7, "Pass a list of dicts"),
    ]:
        with pytest.raises(NguError, match=message):
            load(source)
