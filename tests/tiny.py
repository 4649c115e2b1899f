"""Tiny random models with a character tokenizer, built without a network."""

import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

CHARACTERS = "0123456789+= abc"
EOS = 0
VOCABULARY = len(CHARACTERS) + 2


def tokenizer():
    vocabulary = {token: i for i, token in enumerate(["<eos>", "<unk>", *CHARACTERS])}
    core = Tokenizer(models.WordLevel(vocabulary, "<unk>"))
    core.pre_tokenizer = pre_tokenizers.Split(Regex("."), "isolated")
    core.decoder = decoders.Fuse()
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<eos>", unk_token="<unk>")


def model(kind="qwen3", seed=0, **settings):
    """Norm weights and biases are random too, so that a mix-up between them shows."""
    sizes = {
        "vocab_size": VOCABULARY,
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 8,
        "max_position_embeddings": 512,
        "initializer_range": 0.1,
        "eos_token_id": EOS,
        "bos_token_id": None,
        "pad_token_id": None,
    }
    torch.manual_seed(seed)
    config = AutoConfig.for_model(kind, **sizes | settings)
    built = AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    for parameter in built.parameters():
        if parameter.dim() == 1:
            parameter.data += 0.1 * torch.randn_like(parameter)
    return built.eval()


def save(folder, kind="qwen3", **settings):
    model(kind, **settings).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return str(folder)


def own_logps(original, prompt, completion, temperature=1.0):
    """The completion's log-probs by the model's own forward pass, with their autograd graph."""
    ids = torch.tensor([[*prompt, *completion]], device=original.device)
    logits = original(input_ids=ids[:, :-1], use_cache=False).logits[0, len(prompt) - 1 :]
    logps = (logits.float() / temperature).log_softmax(-1)
    return logps.gather(1, ids[0, len(prompt) :, None])[:, 0]
