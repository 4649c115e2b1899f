"""Finding the one final answer in a completion. The gold has no say in which one that is."""

import re

from ngu.rewards.notation import symbols
from ngu.rewards.plain import UNSIGNED

_TAIL = 20_000  # characters searched, from the end
MAX_ANSWER = 1_000  # characters; no longer text is an answer

_BOX = re.compile(r"\\(?:boxed|fbox|framebox)(?![a-zA-Z]) *")
_BRACES = re.compile(r"\\.|[{}]", re.DOTALL)
_BETWEEN_BOXES = re.compile(r"(?:[\s,;$*{}]|\\[,; ()\[\]]|\\q?quad|\\text|and|or|\w ?=){0,24}")
_MARKER = re.compile(
    r"(?=[#<a])(?:(?P<heading>(?<!#)####(?!#))|(?P<tag><answer>)|(?P<phrase>answer is\b:?)"
    r"|answer\*{0,2} ?:|^A:(?=.*\s*\Z))",
    re.IGNORECASE | re.MULTILINE,
)
_MATH = re.compile(
    r"\$\$([^$]+)\$\$|(?<![\\\d])\$(?!\s)([^$\n]+)(?<![\s\\])\$(?!\d)"
    r"|\\\(((?:(?!\\\().)+?)\\\)|\\\[((?:(?!\\\[).)+?)\\\]",
    re.DOTALL,
)
_COMMANDS = re.compile(r"\\(?:text\w*|mbox|mathrm|begin|end) ?\{[^{}]*\}|\\[a-zA-Z]+")
_WORD = re.compile(r"\b(?!(?:and|sqrt|sin|cos|tan|log)\b)(?:[^\W\d_]{3,}|is|so|to|be|it)\b", re.I)
_NUMBER = (
    rf"(?:(?<![\w)}}.-])-(?:\\?[$€£])?)?(?:\d+ (?=\d+/\d))?(?<![\d.]){UNSIGNED}(?:/{UNSIGNED})?"
    r"(?: ?\\?%| (?:thousand|[mb]illion|trillion)\b)?"
)
# Numbers offered side by side are one answer, a list, so that hedging earns nothing.
_NUMBERS = re.compile(
    rf"{_NUMBER}(?:(?:, \$?{_NUMBER}){{2,}}|(?:, \$?{_NUMBER})?(?=,? or ))?"
    rf"(?:,? or (?:maybe |perhaps |possibly )?\$?{_NUMBER})*"
)
_ASIDE = re.compile(
    r"\.\s|,? (?:because|since|which|as)\b|, (?!or |and )(?=[a-z]{2})| \((?=[a-z]{2})"
)
# A marked number that only words, its working or ornament follow, and no other result.
_LEADING = re.compile(
    rf"(?!.*(?:=|\b(?:is|are|makes?|gives?|equals?|or)\b))[\"'$]?((?>{_NUMBER}))"
    r"(?: (?!and|sqrt|sin|cos|tan|log)[a-z]{3}| \([^a-z]*\)$|\s*<[|/]"
    r"|[\s\"'!:#*.\u2600-\u27bf\ufe0f\U0001f000-\U0001faff]+$)"
)


def final_answer(text: str) -> str | None:
    """The last marked answer, or else the last number or formula."""
    text = text[-_TAIL:]
    reasoning, _, reply = text.rpartition("</think>")
    answer = marked_answer(reply) or _unmarked(reply) or marked_answer(reasoning)
    return answer if answer and len(answer) <= MAX_ANSWER else None


def marked_answer(text: str) -> str | None:
    """What the last box, `####`, `Answer:` or `<answer>` holds."""
    boxed, box_end = _last_boxes(text)
    for marker in reversed(list(_MARKER.finditer(text, box_end))[-20:]):
        rest = text[marker.end() :].lstrip(" \t\r\n*:")
        line, _, below = rest.partition("\n")
        if marker["tag"]:
            line = rest.partition("</answer>")[0]
        elif line.strip() in (r"\[", "$$") and (display := _MATH.match(rest)):
            line = display[0]
        if marker["heading"] and below.strip() and _is_prose(line):
            continue  # a Markdown heading
        line = _ASIDE.split(line[: 2 * MAX_ANSWER], maxsplit=1)[0].strip()
        lead = _LEADING.match(line)
        answer = lead[1] if lead else _unmarked(line) if _is_prose(line) else line
        if boxed and (marker["phrase"] or not answer):
            continue  # a remark on the boxed answer
        if marker["phrase"] and not re.search(r"[\d\\]", line) and re.search(r"\d", rest):
            continue  # as in "the answer is found by adding"
        if answer or (line and not marker["phrase"]):
            return answer or line
    return boxed


def _last_boxes(text: str) -> tuple[str | None, int]:
    """The last box, joined with those right before it, and where it ends."""
    contents: list[str] = []
    end, following = 0, len(text)
    for box in reversed(list(_BOX.finditer(text))[-20:]):
        content, stop = _argument(text, box.end())
        if contents and stop <= following and not _BETWEEN_BOXES.fullmatch(text, stop, following):
            break
        if content.strip() and stop <= following and content not in contents:
            contents.insert(0, content)
            end = end or stop
        following = box.start()
    return " , ".join(contents) or None, end


def _argument(text: str, start: int) -> tuple[str, int]:
    """A command's argument and its end. One that was cut off is empty."""
    if not text.startswith("{", start):
        word = re.split(r"[\s$]", text[start : start + MAX_ANSWER], maxsplit=1)[0]
        return word, start + len(word)
    depth = 0
    for brace in _BRACES.finditer(text, start):
        depth += (brace[0] == "{") - (brace[0] == "}")
        if depth == 0:
            return text[start + 1 : brace.start()], brace.end()
    return "", start


def _is_prose(text: str) -> bool:
    return bool(_WORD.search(_COMMANDS.sub(" ", text)))


def _unmarked(text: str) -> str | None:
    text = symbols(text[-4 * MAX_ANSWER :]).replace("{,}", ",").strip()
    spans = list(_MATH.finditer(text)) if "$" in text or "\\" in text else []
    last = re.search(r"\d", text[::-1])
    end = len(text) - last.start() if last else 0
    if spans and spans[-1].end() >= end:
        formula = next(group for group in spans[-1].groups() if group)
        if not _is_prose(formula) and (re.search(r"[\d\\]", formula) or not last):
            return formula
    start = text.rfind("\n", 0, end) + 1
    line = text[start:].partition("\n")[0]
    if not last:
        return text if "\n" not in text and len(text.split()) <= 3 else None
    # A number inside a formula, as in \sqrt{2} or x^2, is no answer by itself.
    words = list(_WORD.finditer(_COMMANDS.sub(lambda m: " " * len(m[0]), line), 0, end - start))
    run = line[words[-1].end() if words else 0 :].rpartition("=")[2]
    if re.search(
        r"[\\^]|sqrt|\d ?pi\b|^[ :]*[(\[][^()]*, ?[^()]*[)\]]\.?$", run.replace(r"\$", "")
    ):
        return _ASIDE.split(run, maxsplit=1)[0].lstrip(" :")
    numbers = _NUMBERS.findall(line)
    return re.sub("maybe|perhaps|possibly", "", numbers[-1]) if numbers else None
