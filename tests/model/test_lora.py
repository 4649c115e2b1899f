"""LoRA through peft: training, resuming, the adapter checkpoint and the merged export."""

import json
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from ngu.config import Config
from ngu.errors import NguError
from ngu.learner.learner import Learner
from ngu.learner.weights import Weights
from ngu.model.fused import FusedModel
from ngu.model.load import load_policy
from ngu.train import train
from tests import tiny
from tests.learner.test_learner import ROOMY, random_groups
from tests.model.test_architectures import CPU, draw
from tests.model.test_saving import gap_to, trained

ADAPTER = "adapter_model.safetensors"


def run(out, **settings):
    """Train the model in ./base."""

    def has_an_a(completions, **_):
        return [float("a" in text) for text in completions]

    rows = (json.dumps({"prompt": f"{i}+{i}=", "answer": 2 * i}) for i in range(20))
    Path("sums.jsonl").write_text("\n".join(rows))
    small = {"prompts_per_batch": 2, "max_new_tokens": 6, "eval_every": 0, "reward_workers": 1}
    small |= {"lora_rank": 2, "lr": 1e-2, "kl": 0.1, "tensorboard": False, "device": "cpu"}
    config = Config(model="base", data="sums.jsonl", out=out, **small | settings)
    return train(config, reward_funcs=has_an_a).resolve()


@pytest.mark.parametrize(("kind", "dtype"), [("gpt2", "float32"), ("qwen3", "bfloat16")])
def test_a_resumed_run_with_kl_equals_an_unbroken_one(tmp_path, monkeypatch, kind, dtype):
    monkeypatch.chdir(tmp_path)
    tiny.save("base", kind)
    unbroken = run("unbroken", dtype=dtype, steps=4)
    run("broken", dtype=dtype, steps=2)
    resumed = run("broken", dtype=dtype, steps=4, resume=True)
    adapter = load_file(unbroken / ADAPTER)
    torch.testing.assert_close(load_file(resumed / ADAPTER), adapter, atol=0, rtol=0)
    assert all(w.dtype == torch.float32 and (w != w.bfloat16()).any() for w in adapter.values())
    lines = Path("unbroken/metrics.jsonl").read_text().splitlines()
    first, *_, last = (json.loads(line)["kl"] for line in lines)
    assert first < 1e-7 and last > 1e-4


@torch.no_grad()
def logits(model):
    return model(input_ids=torch.arange(2, 14)[None]).logits


@pytest.mark.parametrize("kind", ["gemma3_text", "qwen3_moe"])
def test_pitfall_37_adapter_and_merged_export_load_from_anywhere(tmp_path, monkeypatch, kind):
    monkeypatch.chdir(tmp_path)
    sizes = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    tiny.save("base", kind, **sizes)
    checkpoint = run("run", dtype="float32", steps=2)
    monkeypatch.chdir(tmp_path / "run")
    base = AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    before, after = logits(base), logits(peft.PeftModel.from_pretrained(base, checkpoint))
    assert (after - before).abs().max() > 0.01
    for loaded in (
        peft.AutoPeftModelForCausalLM.from_pretrained(checkpoint),
        AutoModelForCausalLM.from_pretrained(checkpoint),
        AutoModelForCausalLM.from_pretrained(checkpoint / "merged"),
    ):
        torch.testing.assert_close(logits(loaded), after, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("bfloat16", 0.05)])
def test_pitfall_27_the_sampler_follows_the_adapter_on_an_unworn_base(tmp_path, dtype, tolerance):
    tiny.save(tmp_path)
    engine, checkpoint = trained(tmp_path, steps=100, lora_rank=2, lr=2e-4, dtype=dtype)
    groups, base = draw(engine), tiny.model()
    live = engine.learner.model.original.get_base_model().named_parameters()
    frozen = {name.replace(".base_layer", ""): p.cpu() for name, p in live if "lora_" not in name}
    start = {name: p.to(getattr(torch, dtype)) for name, p in base.named_parameters()}
    torch.testing.assert_close(frozen, start, atol=0, rtol=0)
    assert gap_to(base, groups) > 0.2
    assert gap_to(peft.PeftModel.from_pretrained(base, checkpoint).cpu(), groups) < tolerance


@pytest.mark.parametrize("targets", [(), ("k_proj", "1.mlp.up_proj")])
@pytest.mark.parametrize("kind", ["qwen2", "qwen3"])
def test_the_fused_path_has_pefts_gradients_under_the_same_names(
    tmp_path, monkeypatch, kind, targets
):
    """Checkpoints hold the optimiser's state by these names, whichever path wrote them."""
    folder = tiny.save(tmp_path, kind)
    config = Config(model=folder, lora_rank=2, lora_alpha=5, lora_targets=targets, kl=0.5)

    def gradients(path):
        model = load_policy(config, None, torch.float32, CPU, 32)
        assert model.path == path
        weights = Weights(model, torch.float32, config.lr)
        torch.manual_seed(0)
        for _, master in sorted(weights.masters.items()):
            master.normal_(std=0.1)
        assert Learner(config, model, weights, model, ROOMY).backward(random_groups())["kl"] > 0
        return {name: master.grad for name, master in weights.masters.items()}

    fused = gradients("fused")
    monkeypatch.setattr(FusedModel, "fits", lambda config: False)
    torch.testing.assert_close(fused, gradients("general"), atol=1e-5, rtol=1e-4)


def adapt(folder, *targets, checkpoint=None):
    config = Config(model=tiny.save(folder), lora_rank=2, lora_targets=targets)
    return load_policy(config, checkpoint, torch.float32, CPU, 32)


@pytest.mark.parametrize(
    ("targets", "layers"), [(["q_proj", "1.mlp.up_proj"], 3), (["all-linear"], 14), ([], 14)]
)
def test_only_the_targets_are_trained(tmp_path, targets, layers):
    assert sum(p.requires_grad for p in adapt(tmp_path, *targets).parameters()) == 2 * layers


@pytest.mark.parametrize("target", ["qproj", "embed_tokens", "lm_head", "mlp", "q_norm"])
def test_a_bad_target_is_refused_even_beside_a_good_one(tmp_path, target):
    with pytest.raises(NguError, match=f"--lora-targets {target} .*Choose from: down_proj"):
        adapt(tmp_path, "v_proj", target)


def test_a_router_that_is_a_linear_layer_is_left_alone(tmp_path):
    folder = tiny.save(tmp_path, "phimoe", num_local_experts=4)
    model = load_policy(Config(model=folder, lora_rank=2), None, torch.float32, CPU, 32)
    trained = {name.split(".")[-4] for name, p in model.named_parameters() if p.requires_grad}
    assert trained == {"q_proj", "k_proj", "v_proj", "o_proj"}
    config = Config(model=folder, lora_rank=2, lora_targets=("router",))
    with pytest.raises(NguError, match="--lora-targets router"):
        load_policy(config, None, torch.float32, CPU, 32)


def test_an_adapter_that_is_missing_or_does_not_fit_is_refused(tmp_path):
    with pytest.raises(NguError, match="cannot load the adapter"):
        adapt(tmp_path, checkpoint=tmp_path / "adapter")
    adapt(tmp_path, "v_proj").original.save_pretrained(tmp_path / "adapter")
    with pytest.raises(NguError, match="other layers"):
        adapt(tmp_path, checkpoint=tmp_path / "adapter")
