"""A checkpoint is the trained policy, in fp32, and transformers loads it as it is."""

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, GenerationConfig

from ngu.config import Config
from ngu.engine import load_engine
from ngu.model.card import read_card
from ngu.run.checkpoint import save_checkpoint
from tests import tiny
from tests.model.test_architectures import draw
from tests.model.test_card import edit


def trained(folder, steps=1, **settings):
    """An engine after some steps on the model in `folder`, and its checkpoint."""
    settings = {"lr": 1e-2, "dtype": "float32", "max_new_tokens": 6, "eval_every": 0} | settings
    card = read_card(str(folder))
    engine = load_engine(Config(model=str(folder), **settings), card, 20, None)
    groups = draw(engine)
    for version in range(1, steps + 1):
        with engine.sampler.new_weights(version):
            engine.learner.step(groups)
    (run := folder / "run").mkdir()
    return engine, save_checkpoint(run, steps, engine.learner, card.tokenizer, {}, torch.zeros(1))


@torch.no_grad()
def gap_to(model, groups):
    """The most that the sampler's log-probs differ from those of a transformers model."""
    return max(
        (tiny.own_logps(model, g.prompt, m.sample.tokens) - torch.tensor(m.sample.logps))
        .abs()
        .max()
        for g in groups
        for m in g.group.members
    )


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("kind", ["qwen3", "gpt2"])
def test_pitfall_26_tying_survives_updates_and_saving(tmp_path, kind, tied):
    tiny.save(tmp_path, kind, tie_word_embeddings=tied)
    engine, checkpoint = trained(tmp_path)
    loaded, groups = AutoModelForCausalLM.from_pretrained(checkpoint), draw(engine)
    assert (loaded.lm_head.weight is loaded.get_input_embeddings().weight) == tied
    assert ("lm_head.weight" in load_file(checkpoint / "model.safetensors")) != tied
    assert gap_to(loaded, groups) < 1e-4
    assert engine.learner.backward(groups)["logp_gap"] < 1e-4


@pytest.mark.parametrize("kind", ["qwen2", "gemma2", "gpt_neox", "mixtral"])
def test_pitfall_37_transformers_loads_the_trained_policy(tmp_path, kind):
    tiny.save(tmp_path, kind)
    names = load_file(tmp_path / "model.safetensors").keys()
    engine, checkpoint = trained(tmp_path)
    groups = draw(engine)
    assert load_file(checkpoint / "model.safetensors").keys() == names
    assert gap_to(AutoModelForCausalLM.from_pretrained(checkpoint), groups) < 1e-4
    assert gap_to(tiny.model(kind), groups) > 0.01


@pytest.mark.parametrize("kind", ["qwen3", "gemma3_text"])
def test_a_bf16_run_saves_its_fp32_masters(tmp_path, kind):
    tiny.save(tmp_path, kind)
    start = tiny.model(kind).bfloat16()
    start.save_pretrained(tmp_path)
    engine, checkpoint = trained(tmp_path, dtype="bfloat16", lr=1e-6)
    loaded = AutoModelForCausalLM.from_pretrained(checkpoint)
    assert loaded.dtype == torch.float32
    for after, before in zip(loaded.parameters(), start.parameters(), strict=True):
        assert 5e-7 < (after - before).abs().max() < 2e-6  # Adam's first step, which bf16 loses

    config = Config(model=str(tmp_path), dtype="bfloat16", max_new_tokens=6, eval_every=0)
    resumed = load_engine(config, read_card(str(tmp_path)), 20, checkpoint)
    masters = [each.learner.weights.masters for each in (engine, resumed)]
    torch.testing.assert_close(*masters, atol=0, rtol=0)
    assert {p.dtype for p in engine.learner.model.parameters()} == {torch.bfloat16}


@pytest.mark.parametrize(
    "shipped",
    [
        {"temperature": 0.6, "do_sample": False},
        {"pad_token_id": -1},
        {"num_return_sequences": 3, "do_sample": False},
        {"temperature": 0.6, "do_sample": True},
    ],
)
def test_pitfall_07_no_shipped_generation_config_stops_a_save(tmp_path, shipped):
    tiny.save(tmp_path)
    edit(tmp_path / "generation_config.json", eos_token_id=[0, 7], **shipped)
    saved = GenerationConfig.from_pretrained(trained(tmp_path)[1])
    assert saved.eos_token_id == [0, 7]
    assert (saved.temperature == 0.6) == shipped.get("do_sample", False)


@pytest.mark.parametrize("legacy", [{"pad_token_id": -1}, {"temperature": 0.6, "top_p": 0.9}])
def test_pitfall_07_nor_do_settings_in_an_old_models_config(tmp_path, legacy):
    tiny.save(tmp_path, "llama")
    (tmp_path / "generation_config.json").unlink()
    edit(tmp_path / "config.json", **legacy)
    assert GenerationConfig.from_pretrained(trained(tmp_path)[1]).eos_token_id == tiny.EOS
