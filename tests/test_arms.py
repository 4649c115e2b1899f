"""The paper's arms and presets, and the command that compares them."""

import json
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

from ngu import Config, NguError, compare
from ngu.chain import Chain, advantages, judge
from ngu.run.cli import parse
from ngu.settings import read_arms
from ngu.train import train
from tests import scripted, tiny
from tests.audit import audit

ADA_SEQ = {"staleness": 0, "retry_prob": 1, "max_rounds": 8, "advantage": "ada_seq"}
PRESETS = ("gsm8k", "deepscaler", "manufactoria")


@pytest.mark.parametrize(
    ("second", "kept"),
    [([0, 1, 0, 0], [0, 1, 2, 5]), ([1, 1, 1, 1], [0, 1, 4, 5]), ([0, 1, 1, 1], [0, 1, 5, 6])],
)
def test_ada_seq_keeps_k_samples_against_the_mean_of_all(second, kept):
    config = Config(**ADA_SEQ)
    chain = judge(config, Chain(), range(4), [0] * 4, 0, 0.999).chain
    group = judge(config, chain, range(4, 8), second, 0, 0.999).group
    assert [member.sample for member in group.members] == kept
    rewards = [member.reward for member in group.members]
    assert advantages(rewards, group.baseline, group.mode) == [r - sum(second) / 8 for r in rewards]


def test_ada_seq_through_the_loop(lab):
    batches = lab.play(scripted.chance(0.05), steps=10, **ADA_SEQ)
    assert {len(group.members) for batch in batches for group in batch} == {4}
    assert audit(lab.out)["failed"] > 20
    assert {line["round"] for line in lab.lines("rounds") if line["decision"] == "give_up"} == {7}
    with pytest.raises(NguError, match="rewards of 0 or 1"):
        lab.play(lambda round_: ["5"] * 4, out=lab.root / "graded", **ADA_SEQ)


def test_a_token_budget_ends_the_run_at_the_step_that_reaches_it(lab):
    lab.play(scripted.chance(0.3), steps=999, max_sampled_tokens=300, eval_every=500)
    *_, before, last = lab.lines("metrics")
    assert before["sampled_tokens"] < 300 <= last["sampled_tokens"]
    assert lab.column("eval", "step") == [0, last["step"]]
    assert (lab.out / f"checkpoint-{last['step']}").exists()


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_a_new_run_starts_from_the_weights_and_optimiser_without_the_chains(lab, lora_rank):
    first = lab.train(steps=3, lora_rank=lora_rank, kl=0.01, lr=0.02)
    lab.reward.write_text("def odd(completions): return [float(len(c) % 2) for c in completions]")
    changes = ["--lr=0", "--steps=2", "--retry-prob=0", f"--reward={lab.reward}:odd"]
    config = parse(["--init-from", str(first), "--out", str(lab.root / "next"), *changes])
    second = train(config)
    name = "adapter_model.safetensors" if lora_rank else "model.safetensors"
    torch.testing.assert_close(load_file(second / name), load_file(first / name), rtol=0, atol=0)
    optimiser = load_file(second / "resume/optimizer-0.safetensors")
    assert {int(tensor) for key, tensor in optimiser.items() if key.endswith(".step")} == {5}
    assert min(line["chain"] for line in scripted.lines(config.out, "rounds")) == 0
    assert scripted.lines(config.out, "metrics")[0]["kl"] > 1e-4  # still against the first model
    for wrong in ({"lora_rank": 4}, {"init_from": lab.model}):
        with pytest.raises(NguError, match="--init-from"):
            train(replace(config, out=str(lab.root / "wrong"), **wrong))


@pytest.mark.parametrize("preset", PRESETS)
def test_every_arm_of_a_preset_is_valid_and_has_its_batch_size(preset):
    configs = [
        parse(["--config", preset, "--arm", a, "--init-from", "x"]) for a in read_arms(preset)
    ]
    assert len(set(configs)) >= len(configs) - 1 >= 3  # an arm may differ only in its start
    assert len({config.prompts_per_batch * config.samples_per_round for config in configs}) == 1


def hub_folder(folder, split, rows):
    folder.mkdir()
    (folder / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(folder)


@pytest.mark.parametrize(("preset", "arm"), [("gsm8k", "ngu"), ("deepscaler", "curriculum")])
def test_a_maths_preset_end_to_end(lab, preset, arm):
    def problems(first, kind=str):
        return [{"problem": f"{n}+0", "answer": kind(n % 10)} for n in range(first, first + 8)]

    if preset == "gsm8k":
        rows = [{"question": f"{n}+0", "answer": f"So.\n#### {n % 10}"} for n in range(16)]
        data = held = hub_folder(lab.root / "platinum", "test", rows)
    else:
        data = hub_folder(lab.root / "scaler", "train", [r | {"solution": ""} for r in problems(0)])
        aime = hub_folder(lab.root / "aime", "train", problems(10, int))
        held = f"{aime} + {hub_folder(lab.root / 'brumo', 'train', problems(20))}"
    small = ["--max-new-tokens=3", "--steps=2", "--prompts-per-batch=4", "--difficulty-samples=32"]
    places = [f"--model={lab.model}", f"--data={data}", f"--eval-data={held}", f"--out={lab.out}"]
    places.append(f"--difficulty={lab.root / 'd.json'}")
    train(parse(["--config", preset, "--arm", arm, *places, *small, "--no-tensorboard"]))
    start, end = lab.lines("eval")
    assert start["problems"] == 16 and start["overlap"] == 16 * (preset == "gsm8k")
    assert {"hard", "medium", "easy"} <= set(end["buckets"]) and 0 < end["pass@1"] < end["pass@32"]
    assert audit(lab.out)["contrast"] == 8
    assert lab.lines("samples")[0]["prompt"].endswith("\\boxed{}.")


def test_the_manufactoria_preset_end_to_end(lab):
    """Each token of this model is a whole program, and so it can learn which to write."""
    tokenizer, model = tiny.tokenizer(), tiny.model(vocab_size=24, max_position_embeddings=4096)
    for colour, pair in zip("RBYG", ("RB", "RB", "YG", "YG"), strict=True):
        body = f"PULLER_{pair} a:\n    [{colour}] end"
        tokenizer.add_tokens(f"```manufactoria\nSTART start:\n    NEXT a\n{body}\nEND end\n```")
    tokenizer.backend_tokenizer.pre_tokenizer = tiny.pre_tokenizers.Whitespace()
    for part in (tokenizer, model):
        part.save_pretrained(folder := lab.root / "coder")
    small = ["--max-new-tokens=1", "--steps=2", "--prompts-per-batch=4", "--max-prompts=8"]
    small += ["--difficulty-samples=16", f"--difficulty={lab.root / 'd.json'}", "--no-tensorboard"]
    train(parse(["--config=manufactoria", f"--model={folder}", f"--out={lab.out}", *small]))
    end = lab.lines("eval")[-1]
    assert end["problems"] == 132 and end["pass@1"] == 0 < end["reward"]
    assert end["tests"]["hard"]["pass@1"] < end["tests"]["medium"]["pass@1"]
    assert audit(lab.out)["contrast"] and "kl" in lab.lines("metrics")[0]


def test_compare_trains_each_arm_once_in_order_and_reports(lab, capfd):
    settings = {k: v for k, v in lab.settings(steps=2, eval_every=2).items() if k != "out"}
    text = "".join(f"{name} = {json.dumps(value)}\n" for name, value in settings.items())
    arms = '[arms]\nthen = { after = "grpo", retry_prob = 0.5 }\ngrpo = { retry_prob = 0 }\n'
    (path := lab.root / "arms.toml").write_text(f'{text}difficulty = "unused"\n{arms}')
    words = [str(path), "--out", str(lab.out), "--seeds=1", "--arms", "then"]
    compare.main(words)
    assert "grpo/seed-0/checkpoint-2" in (lab.out / "then/seed-0/config.toml").read_text()
    assert sorted(p.name for p in lab.out.iterdir()) == [
        "difficulty.json",
        "grpo",
        "report.html",
        "then",
    ]
    assert capfd.readouterr().out.count("-m ngu.train") == 2
    compare.main(words)
    assert "-m ngu.train" not in capfd.readouterr().out
    path.write_text(path.read_text().replace("0.5 }", "0.5, steps = 3 }"))
    compare.main(words)
    assert len(scripted.lines(lab.out / "then/seed-0", "metrics")) == 3

    with lab.monkeypatch.context() as patch:
        patch.setattr(compare, "_train", lambda _, words, *rest: print(*words))
        compare.main([*words, "--difficulty=mine.JSON", "--dry-run"])
    assert capfd.readouterr().out.splitlines()[-1].count("--difficulty") == 1

    for wrong, message in [
        (["nope"], "no arm nope"),
        (["--lr=-1"], "--lr"),
        (["--seed=1"], "itself"),
    ]:
        with pytest.raises(NguError, match=message):
            compare.main([*words, *wrong])
    path.write_text('[arms]\nthen = { after = "then" }')
    with pytest.raises(NguError, match="from each other"):
        compare.main(words)
