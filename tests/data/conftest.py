"""Tiny tokenizers with one token a byte, and a short way to call `load_data`."""

import pytest
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from ngu.config import Config
from ngu.data import load_data

TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)


@pytest.fixture(scope="session")
def make_tokenizer():
    def make(*, template=TEMPLATE, bos_in_template=False, adds="<s> $A", nfkc=False, knows=None):
        pieces = ["<s>", "</s>", *sorted(knows or pre_tokenizers.ByteLevel.alphabet())]
        core = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, []))
        core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        core.decoder = decoders.ByteLevel()
        core.post_processor = processors.TemplateProcessing(
            single=adds, special_tokens=[("<s>", 0), ("</s>", 1)]
        )
        if nfkc:
            core.normalizer = normalizers.NFKC()
        tokenizer = PreTrainedTokenizerFast(
            tokenizer_object=core, bos_token="<s>", eos_token="</s>"
        )
        tokenizer.chat_template = "{{ bos_token }}" + template if bos_in_template else template
        return tokenizer

    return make


@pytest.fixture(scope="session")
def tokenizer(make_tokenizer):
    return make_tokenizer()


@pytest.fixture(scope="session")
def load(tokenizer):
    """Load a path, a name or rows. Nothing is held out unless `eval_every` is given."""

    def load(source, *, tokenizer=tokenizer, context=4096, held=None, needs_answer=True, **flags):
        named = isinstance(source, str) or hasattr(source, "__fspath__")
        flags = {"eval_every": int(held is not None)} | flags | ({"data": source} if named else {})
        return load_data(
            Config(**flags),
            tokenizer,
            context,
            dataset=None if named else source,
            eval_dataset=held,
            needs_answer=needs_answer,
        )

    return load


@pytest.fixture(scope="session")
def sums():
    return lambda numbers: [{"question": f"{n} + 1?", "answer": str(n + 1)} for n in numbers]
