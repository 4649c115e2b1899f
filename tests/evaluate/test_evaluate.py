import json
import math

import pytest
import torch
from transformers import AutoModelForCausalLM, TopPLogitsWarper

from ngu import NguError
from ngu.difficulty import Difficulty
from ngu.evaluate.__main__ import main
from ngu.kernels.sample import sample
from ngu.problem import Problem
from ngu.run.cli import parse
from ngu.sampler.nucleus import nucleus
from ngu.train import train
from tests import scripted, tiny

FIRST_IS_DIGIT = """
def first(completion_ids):
    return [{"score": 2 <= t[0] < 12, "tests": [True, t[0] == 2]} for t in completion_ids]
"""


def evaluated(lab, weights, *flags):
    main([str(weights), "--out", str(out := lab.root / "scores.json"), *map(str, flags)])
    return json.loads(out.read_text())


@pytest.mark.parametrize("top_p", [0.05, 0.5, 0.95])
@pytest.mark.parametrize("cap", [None, 3.0])
def test_the_nucleus_is_transformers(top_p, cap):
    raw = 3 * torch.randn(70, 500, generator=torch.Generator().manual_seed(0))
    logits = raw / 2 if cap is None else cap * torch.tanh(raw / 2 / cap)
    expected = TopPLogitsWarper(top_p)(None, logits).softmax(1)
    # A token on the very edge may fall either way.
    differs = (nucleus(raw, 0.5, cap, top_p).softmax(1) - expected).abs().amax(1) > 1e-6
    assert differs.sum() <= 1


def test_draws_stay_in_the_nucleus_when_whole_blocks_are_outside_it(kernels):
    raw = torch.zeros(64, 1000)
    raw[:, [300, 900]] = 12
    tokens, logps = sample(
        nucleus(raw.to(kernels), 1, None, 0.9), torch.arange(64, device=kernels), 1.0, None
    )
    assert set(tokens.tolist()) == {300, 900}
    assert logps.tolist() == pytest.approx([math.log(0.5)] * 64)


@pytest.mark.parametrize(("temperature", "top_p"), [(1, 1), (0.3, 1), (1, 0.3)])
def test_pass_at_k_matches_the_models_own_distribution(lab, temperature, top_p):
    lab.reward.write_text(FIRST_IS_DIGIT)
    lab.data.write_text('{"prompt": "1+1="}\n')
    ids = torch.tensor([tiny.tokenizer().encode("1+1=")])
    logits = AutoModelForCausalLM.from_pretrained(lab.model)(ids).logits[:, -1] / temperature
    rate = TopPLogitsWarper(top_p)(None, logits).softmax(1)[0, 2:12].sum().item()
    flags = ["--data", lab.data, "--reward", f"{lab.reward}:first", "--max-new-tokens", 1]
    sampling = ["--samples", 3000, "--temperature", temperature, "--top-p", top_p]
    result = evaluated(lab, lab.model, *flags, *sampling, "--dtype", "float32")
    assert result["pass@1"] == pytest.approx(rate, abs=4 * math.sqrt(0.25 / 3000))
    assert result["pass@4"] == pytest.approx(1 - (1 - rate) ** 4, abs=0.03)
    assert len(result["outcomes"][0]["passes"]) == result["outcomes"][0]["tests"][0] == 3000


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_a_checkpoint_scores_as_it_did_in_its_run(lab, lora_rank):
    lab.train(eval_every=4, eval_samples=40, eval_top_p=0.9, lora_rank=lora_rank, lr=0.03)
    first, last = (line["outcomes"] for line in lab.lines("eval"))
    assert evaluated(lab, lab.out, "--samples", 40)["outcomes"] == last != first


def test_another_seed_keeps_the_held_out_prompts_and_buckets_but_not_the_workers(lab):
    checkpoint = lab.train(eval_every=4, difficulty=lab.root / "kept", difficulty_samples=2)
    keys = [outcome["key"] for outcome in lab.lines("eval")[0]["outcomes"]]
    assert [o["key"] for o in evaluated(lab, checkpoint, "--seed=1")["outcomes"]] == keys
    (preset := lab.root / "preset.toml").write_text((lab.out / "config.toml").read_text())
    start = ["--init-from", str(checkpoint), "--seed=1", "--steps=1"]
    for name, flags in {"b": [], "c": ["--config", str(preset)]}.items():
        train(parse([*start, *flags, f"--out={lab.root / name}"]))
        assert [o["key"] for o in scripted.lines(lab.root / name, "eval")[0]["outcomes"]] == keys
    assert len(list((lab.root / "kept").iterdir())) == 1
    assert (parse(start).device, parse(start).dtype) == ("auto", "float32")

    result = evaluated(lab, checkpoint, "--config", preset, "--data", lab.data, "--eval-samples=2")
    assert (result["problems"], result["samples"]) == (40, 2)
    with pytest.raises(NguError, match="name a new file"):
        evaluated(lab, checkpoint, "--bucket-rule=halves")


def test_a_run_that_held_nothing_out_needs_data(lab):
    checkpoint = lab.train(steps=1)
    with pytest.raises(NguError, match="held no problems out"):
        evaluated(lab, checkpoint)
    sets = [lab.data, lab.root / "other.csv"]
    sets[1].write_text("prompt,answer\n7+7=,14\n")
    result = evaluated(lab, checkpoint, "--data", " + ".join(map(str, sets)), "--samples", 2)
    assert [bucket["problems"] for bucket in result["buckets"].values()] == [40, 1]
    sets[1].write_text("question,answer\n7+7=,14\n")
    with pytest.raises(NguError, match="columns differently"):
        evaluated(lab, checkpoint, "--data", " + ".join(map(str, sets)))


def test_difficulty_is_measured_once_and_starting_scores_are_fresh(lab):
    path, settings = lab.root / "shared/d.json", {"eval_every": 4, "eval_samples": 32}
    lab.train(difficulty=path, **settings)
    saved, start = Difficulty.read(path), lab.lines("eval")[0]
    assert len(saved.outcomes) == 40
    assert all(saved.outcomes[o["key"]].passes != o["passes"] for o in start["outcomes"])
    assert sum(bucket["problems"] for bucket in start["buckets"].values()) == 4
    for step in lab.lines("metrics"):
        assert set(step["composition"]) <= set(saved.quartiles.values())
        for name in ("groups", "trained_samples", "solved", "given_up"):
            assert sum(part[name] for part in step["composition"].values()) == step[name]

    lab.train(difficulty=path, out=lab.root / "other", seed=1, retry_prob=0, **settings)
    assert Difficulty.read(lab.root / "other/difficulty.json") == saved
    path.unlink()  # a run goes on with its own copy
    lab.train(difficulty=path, resume=True, steps=5, **settings)
    assert not path.exists() and "composition" in lab.lines("metrics")[-1]


def test_a_file_for_other_data_is_refused_and_a_folder_keeps_them_apart(lab):
    rows = [{"prompt": f"{row} b", "answer": "1"} for row in range(40)]
    settings = {"eval_every": 1, "steps": 1, "difficulty_samples": 2}
    lab.train(difficulty=lab.root / "kept", **settings)
    [path] = (lab.root / "kept").iterdir()
    with pytest.raises(NguError, match="other data"):
        lab.train(rows, difficulty=path, out=lab.root / "b", **settings)
    lab.train(rows, difficulty=lab.root / "kept", out=lab.root / "b", **settings)
    assert len(list((lab.root / "kept").iterdir())) == 2


def test_the_curriculum_sets_each_prompts_k_from_its_rate(lab):
    def script(round_):
        digit = round_.prompt[0] - 2
        return scripted.chance(digit / 20)(round_)

    lab.play(script, curriculum=True, difficulty=lab.root / "d.json", retry_prob=0, steps=8)
    saved, rows = Difficulty.read(lab.root / "d.json"), scripted.prompts(40)
    keys = [Problem(0, row["prompt"], [], row["answer"], {}).key for row in rows]
    sizes = {line["prompt"]: len(line["rewards"]) for line in lab.lines("rounds")}
    assert sizes == {row: saved.curriculum_samples(keys[row]) for row in sizes}
    assert set(sizes.values()) == {4, 8, 16, 32}


def test_changed_data_is_not_split_anew_and_a_missing_checkpoint_is_named(lab):
    lab.train(steps=1, eval_every=1)
    main([str(lab.out), "--samples=1", "--prompt-suffix=a"])
    with pytest.raises(NguError, match="checkpoints: checkpoint-1"):
        main([str(lab.out / "checkpoint-9")])
    lab.data.write_text(lab.data.read_text() + '{"prompt": "abc"}')
    with pytest.raises(NguError, match="changed since"):
        main([str(lab.out)])
