"""Prompts as tokens: the system prompt, the suffix, the chat template and exactly one BOS."""

import math
import unicodedata
from collections.abc import Sequence
from typing import Any

from ngu.config import Config
from ngu.data.layouts import RowError
from ngu.errors import NguError
from ngu.problem import Messages

Prompt = str | Messages

_PROBE = "0123210"  # stands for a message's content while a template is measured
_SEAM_TOKENS = 8  # what the template's words can gain where they meet a message's
_MAX_SHAPES = 1024
BATCH_CHARS = 1 << 20  # tokenising takes hundreds of bytes for each character


class Renderer:
    def __init__(self, config: Config, tokenizer: Any) -> None:
        self._config, self._tokenizer = config, tokenizer
        has_template = bool(getattr(tokenizer, "chat_template", None))
        if config.prompt_format == "chat" and not has_template:
            raise NguError(f"{config.model} has no chat template. Drop --prompt-format chat")
        self.uses_template = has_template and config.prompt_format != "plain"
        # What the tokenizer puts before a text. What it puts after one would end the prompt.
        bare, full = self._encode([_PROBE])[0], tokenizer(_PROBE)["input_ids"]
        starts = (i for i in range(len(full)) if full[i : i + len(bare)] == bare)
        self._bos: list[int] = full[: next(starts, 0)]
        self._frames: dict[tuple[tuple[str, str], ...], tuple[int, int]] = {}

    def prepare(self, prompt: Prompt, *, is_finished_text: bool) -> Prompt:
        """A row's prompt with the settings applied, as rewards get it."""
        system, suffix = self._config.system_prompt, self._config.prompt_suffix
        if isinstance(prompt, str):
            is_question = not is_finished_text or self._config.prompt_format == "chat"
            if not (self.uses_template and is_question):
                return f"{system}\n\n{prompt}{suffix}" if system else prompt + suffix
            prompt = [{"role": "user", "content": prompt + suffix}]
        elif suffix:
            last = max((i for i, m in enumerate(prompt) if m["role"] == "user"), default=-1)
            prompt = list(prompt)
            prompt[last] = prompt[last] | {"content": prompt[last]["content"] + suffix}
        if system and prompt[0]["role"] != "system":
            return [{"role": "system", "content": system}, *prompt]
        return prompt

    def text(self, prompt: Prompt) -> str:
        if isinstance(prompt, str):
            return prompt
        if not self.uses_template:
            return "\n\n".join(message["content"] for message in prompt)
        started = prompt[-1]["role"] == "assistant"
        try:
            return self._tokenizer.apply_chat_template(
                prompt,
                tokenize=False,
                add_generation_prompt=not started,
                continue_final_message=started,
            )
        except Exception as error:  # a template is a program, and can raise anything
            raise RowError(
                f"is refused by the model's chat template: {error}. "
                "Change the messages or --system-prompt, or use --prompt-format plain"
            ) from error

    def tokens(self, texts: Sequence[str]) -> list[list[int]]:
        return [self._with_one_bos(tokens) for tokens in self._encode(texts)]

    def most_tokens(self, prompt: Prompt) -> float:
        """An upper bound on a prompt's tokens, far cheaper than counting them.

        A token covers at least one byte, and a template adds the same to every prompt with the
        same roles and system message. The bound is infinite where messages carry more than text.
        """
        if isinstance(prompt, str):
            return len(self._bos) + 1 + _most_bytes(prompt)  # SentencePiece adds a space
        size, roles = 0, []
        for message in prompt:
            role, content = message["role"], message["content"]
            if len(message) > 2:
                _most_bytes(self.text(prompt))  # raises for what cannot be rendered
                return math.inf
            roles.append((role, content if role == "system" else _PROBE))
            size += _most_bytes(content) * (role != "system")
        shape = tuple(roles)
        frame, copies = self._frames.get(shape) or self._measure(shape)
        return frame + copies * size

    def _measure(self, shape: tuple[tuple[str, str], ...]) -> tuple[int, int]:
        """The tokens that the template adds, and the most times that it writes one message."""
        if len(self._frames) >= _MAX_SHAPES:
            self._frames.clear()
        text = self.text([{"role": role, "content": content} for role, content in shape])
        copies = max(1, text.count(_PROBE) - sum(content == _PROBE for _, content in shape) + 1)
        own = (
            len(self.tokens([text])[0]) if len(text) < BATCH_CHARS else int(self.most_tokens(text))
        )
        frame = own + _SEAM_TOKENS * len(shape) * copies
        self._frames[shape] = frame, copies
        return frame, copies

    def _encode(self, texts: Sequence[str]) -> list[list[int]]:
        return self._tokenizer(
            list(texts), add_special_tokens=False, return_attention_mask=False, verbose=False
        )["input_ids"]

    def _with_one_bos(self, tokens: list[int]) -> list[int]:
        """Templates and users may have written the BOS already, or not."""
        bos, start = self._bos, 0
        while bos and tokens[start : start + len(bos)] == bos:
            start += len(bos)
        if bos or tokens:
            return bos + tokens[start:]
        # A tokenizer may drop every character it does not know, and a model needs a first token.
        first = self._tokenizer.bos_token_id
        return [self._tokenizer.eos_token_id if first is None else first]


def _most_bytes(text: str) -> int:
    """The UTF-8 size of `text`, or of what a tokenizer's normaliser can expand it to."""
    if text.isascii():
        return len(text)
    try:
        return max(len(text.encode()), len(unicodedata.normalize("NFKD", text).encode()))
    except UnicodeEncodeError as error:
        half = text[error.start]
        raise RowError(f"has half of a character, {half!r}, in its prompt. Remove it") from error
