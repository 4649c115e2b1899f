"""Stop tokens, context and the refusals that need no weights, and their effect on the sampler."""

import json

import pytest
import torch
from transformers import AutoConfig

from ngu.config import Config
from ngu.engine import load_engine
from ngu.errors import NguError
from ngu.model.card import read_card
from ngu.model.load import read_weights
from ngu.rollout import Round, Sample
from tests import tiny
from tests.model.test_architectures import CPU, draw


def edit(path, **settings):
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


def engine_of(folder, **settings):
    config = Config(model=str(folder), dtype="float32", device="cpu", eval_every=0, **settings)
    return load_engine(config, read_card(str(folder)), 20, None)


def favour(folder, token, **settings):
    """Save a model that all but always draws this token."""
    tiny.save(folder)
    model = tiny.model("phi", **settings)
    model.lm_head.bias.data[token] = 30
    model.save_pretrained(folder)


@pytest.mark.parametrize("file", ["generation_config.json", "config.json"])
def test_pitfall_02_every_declared_stop_token_ends_a_completion(tmp_path, file):
    favour(tmp_path, 7)
    edit(tmp_path / file, eos_token_id=[5, 7])
    assert read_card(str(tmp_path)).stop_tokens == {tiny.EOS, 5, 7}
    samples = [m.sample for m in draw(engine_of(tmp_path, max_new_tokens=8))[0].group.members]
    assert [(s.tokens, s.truncated) for s in samples] == [([7], False)] * 2


@pytest.mark.parametrize(
    ("closing", "stops"),
    [("<end>\n", True), (" <end>", True), ("+<end>", False), ("{{ raise_exception('') }}", False)],
)
def test_pitfall_02_a_templates_unlisted_end_of_turn_is_a_stop(tmp_path, closing, stops):
    tiny.save(tmp_path)
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["<end>"], special_tokens=True)
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }}" + closing + "{% endfor %}"
    tokenizer.save_pretrained(tmp_path)
    expected = {tiny.EOS, tiny.VOCABULARY} if stops else {tiny.EOS}
    assert read_card(str(tmp_path)).stop_tokens == expected


def test_pitfall_07_shipped_sampling_settings_are_ignored(tmp_path):
    tiny.save(tmp_path)
    narrow = {"top_k": 1, "top_p": 0.8, "temperature": 0.1, "repetition_penalty": 1.1}
    edit(tmp_path / "generation_config.json", do_sample=True, suppress_tokens=[3], **narrow)
    sampler, prompt = engine_of(tmp_path, max_new_tokens=1, samples_per_round=16).sampler, [3, 4]
    waiting = [Round(i, 0, prompt, [Sample(160 * i + j) for j in range(16)]) for i in range(625)]
    tokens = []
    while len(tokens) < 10_000:
        for round_ in sampler.turn(lambda: waiting.pop() if waiting else None):
            tokens += [sample.tokens[0] for sample in round_.samples]
    expected = 10_000 * tiny.model()(torch.tensor([prompt])).logits[0, -1].softmax(0)
    counts = torch.tensor(tokens).bincount(minlength=tiny.VOCABULARY)
    assert ((counts - expected) ** 2 / expected).sum() < 48  # chi-squared, 17 degrees, p = 1e-4


def test_pitfall_09_ids_beyond_the_tokenizer_are_sampled_decoded_and_trained(tmp_path):
    favour(tmp_path, 60, vocab_size=64)
    engine = engine_of(tmp_path, max_new_tokens=3)
    groups = draw(engine)
    tokens = groups[0].group.members[0].sample.tokens
    assert tokens == [60] * 3
    assert read_card(str(tmp_path)).tokenizer.decode([*tokens, 2]) == "0"
    assert engine.learner.step(groups)["logp_gap"] < 1e-5


LONGROPE = {"rope_type": "longrope", "original_max_position_embeddings": 64}
LONGROPE |= {"short_factor": [1.0] * 48, "long_factor": [2.0] * 48}


@pytest.mark.parametrize(
    ("kind", "settings", "context"),
    [
        ("gpt2", {"n_positions": 40}, 40),
        ("whisper", {"max_target_positions": 50, "is_encoder_decoder": False}, 50),
        ("gemma3", {"text_config": {"max_position_embeddings": 70}}, 70),
        ("phi3", {"rope_parameters": LONGROPE, "original_max_position_embeddings": 64}, 64),
    ],
)
def test_the_context_ends_where_positions_stop_or_change(tmp_path, kind, settings, context):
    AutoConfig.for_model(kind, **settings).save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    assert read_card(str(tmp_path)).context == context


@pytest.mark.parametrize(
    ("file", "text", "message"),
    [
        ("adapter_config.json", "{}", "LoRA adapter"),
        ("config.json", '{"model_type": "t5"}', "not a causal"),
        ("config.json", '{"model_type": "gpt2", "quantization_config": {"bits": 4}}', "quantised"),
        ("config.json", '{"model_type": "llama", "hidden_size": "wide"}', "cannot load"),
        ("tokenizer.json", "{}", "cannot load"),
        ("generation_config.json", "{", "damaged"),
    ],
)
def test_an_unusable_folder_is_refused(tmp_path, file, text, message):
    tiny.save(tmp_path)
    (tmp_path / file).write_text(text)
    with pytest.raises(NguError, match=message):
        read_card(str(tmp_path))


def test_missing_or_damaged_weights_are_refused(tmp_path):
    tiny.save(tmp_path, "gpt2")
    edit(tmp_path / "config.json", n_layer=3)
    with pytest.raises(NguError, match="lacks 12 of its weights"):
        read_weights(tmp_path, torch.float32, CPU)
    (tmp_path / "model.safetensors").write_bytes(b"half a download")
    with pytest.raises(NguError, match="cannot load the weights"):
        read_weights(tmp_path, torch.float32, CPU)
