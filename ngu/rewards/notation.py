"""Many ways to write one answer, brought to one: symbols, decoration, units, lists and labels."""

import re

from ngu.rewards.plain import UNSIGNED

_SYMBOLS = str.maketrans(
    {
        "\N{MINUS SIGN}": "-",
        "\N{EN DASH}": "-",
        "\N{MULTIPLICATION SIGN}": r"\times ",
        "\N{UNION}": r"\cup ",
        "\N{FULLWIDTH COMMA}": ",",
        "\N{IDEOGRAPHIC FULL STOP}": ".",
        "·": r"\cdot ",
        "÷": r"\div ",
        "±": r"\pm ",
        "≤": r"\le ",
        "≥": r"\ge ",
        "≠": r"\ne ",
        "≈": r"\approx ",
        "∈": r"\in ",
        "∞": r"\infty ",
        "π": r"\pi ",
        "√": r"\sqrt ",
        "°": r"^\circ ",
        "²": "^2",
        "³": "^3",
        "½": r"\frac{1}{2}",
        "¼": r"\frac{1}{4}",
        "¾": r"\frac{3}{4}",
    }
)
_BARE = re.compile(rf"-?{UNSIGNED}")
_TEXT = r"\\(?:text(?:rm|normal|it)?|mbox|mathrm) ?"
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"(?<=\d)(?:\{,\}|,\\! ?|\\,)(?=\d{3}(?!\d))", ""),
        (r"(\\\\)|\\[,;:! ]|\\q?quad|\\displaystyle|~", r"\1 "),
        (r"(\\\\)|\\?\$|[€£¥₹`]|\*\*(?![\d(])|^\*\*|\\[()\[\]]", r"\1"),
        (r"\\(?:left|right|[bB]igg?[lr]?)(?![a-zA-Z])\.?", ""),
        (r"\\[dtc](frac|binom)", r"\\\1"),
        (r"\\frac ?(\w|\\[a-z]+)", r"\\frac{\1}"),
        (r"(\\frac ?\{[^{}]*\}) ?(\w)", r"\1{\2}"),
        (r"<=", r"\\le "),
        (r">=", r"\\ge "),
        (r"\\sqrt ?(?:\(([^()]*)\)|(\d+))", r"\\sqrt{\1\2}"),
        (r"\\([lgn])eq(?:slant)?(?![a-z])", r"\\\1e "),
        (r"\^ ?\{ ?\\circ ?\}|\\degree", r"^\\circ "),
        (r"\^\(([^()]*)\)", r"^{\1}"),
        (r"\+ ?\\infty", r"\\infty"),
        (r"\\(?:textbf|mathbf|boldsymbol|bm) ?\{((?:[^{}]|\{[^{}]*\})*)\}", r"\1"),
        (rf"{_TEXT}\{{[ ,]*(and|or) *\}}", r" \1 "),
        (rf"^ ?{_TEXT}\{{([^{{}}]*)\}}[ .]*$", r"\1"),
        (rf"(?<=\d)(?:\^?\{{?(?:{_TEXT}\{{)?(?:st|nd|rd|th)\b\}}*)", ""),
        (r" +", " "),
    ]
]
# Words that change a value or offer another one are never units, nor are products such as abc.
_NOT_UNITS = (
    "or|and|not|pi|sqrt|squared|cubed|factorial|thousand|million|billion|trillion|"
    "sin|cos|tan|cot|sec(?= ?[a-z(])|csc|log|ln|exp|[a-d]{2,}|[w-z]{2,}"
)
_SHORT_UNITS = "(?:[ckm]m|[km]g|m[lL]|mph|ft|in|yd|mi|lbs?|oz|hrs?|sq)"
_UNIT_WORD = rf"(?!(?:{_NOT_UNITS})\b)[^\W\d_]+[.']?"
_UNIT = re.compile(
    rf"(?<=[^ =,(])(?:(?: ?{_TEXT}\{{(?:[ /()-]|{_UNIT_WORD}(?![^\W\d_]))+\}}(?:\^\{{?\d\}}?)?/?)+"
    rf"|(?<=[\d}}%]) (?=[^\W\d_]{{3}}|{_SHORT_UNITS}\b)(?:{_UNIT_WORD}(?:\^\d)?(?:[ /-]|$))+"
    rf"|(?<=\d){_SHORT_UNITS}(?:\^\d)?)$"
)
_SCALES = {"thousand": 3, "million": 6, "billion": 9, "trillion": 12}
_SCALED = re.compile(rf"(?<!\d)({UNSIGNED}) ?(?:{_TEXT}\{{ ?)?({'|'.join(_SCALES)})\b(?: ?\}})?")
_QUALIFIER = re.compile(
    rf" ?,? ?(?:{_TEXT}\{{ ?)?\bfor (?:all|any|every|some)\b[^,=]*?(?= and |,|$)"
)
# What names a value: x, a_1, f(x), AB, Maximum. A product such as xy makes an equation instead.
_NAME = (
    r"(?>\\text ?\{[^{}]*\}|\\[a-zA-Z]+(?: [A-Z]+)?|[A-Za-z]{3}[A-Za-z ]*|[A-Z]+|[a-z])"
    r"(?:_\{[^{}]*\}|_\w)?(?:\([\w, ]*\))?"
)
_LABEL = re.compile(rf"(?:(?:{_NAME}|\({_NAME}(?:, ?{_NAME})+\)) ?= ?)+|[A-Za-z][A-Za-z ]+\d?: ?")
DEGREES = re.compile(r" ?\^\\circ ?[CF]?$")
_PIECES = re.compile(r"\\[a-zA-Z]+|[(\[{]|[)\]}]|[,;]| (?:and|or) ")


def symbols(text: str) -> str:
    """Unicode mathematics as LaTeX."""
    return text if text.isascii() else text.translate(_SYMBOLS)


def tidy(text: str) -> str:
    """An answer without the decoration that leaves its meaning alone."""
    if _BARE.fullmatch(text):
        return text
    text = " ".join(symbols(text).split())
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    text = _SCALED.sub(lambda match: f"{match[1]}e{_SCALES[match[2]]}", text)
    return _QUALIFIER.sub("", text).strip(" *").rstrip(" .,;")


def members(text: str) -> list[str]:
    """The members of a list or a set, without their units. Any other answer is its only member."""
    if _BARE.fullmatch(bare := text) or _BARE.fullmatch(bare := _without_unit(text)):
        return [bare]
    if re.fullmatch(r"\\\{(?:(?!\\[{}]|\||\\mid|:).)+\\\}", text):
        text = text[2:-2]
    found, depth, start = [], 0, 0
    for piece in _PIECES.finditer(text):
        depth += (piece[0] in "([{") - (piece[0] in ")]}")
        if depth == 0 and piece[0] in (",", ";", " and ", " or "):
            found.append(text[start : piece.start()])
            start = piece.end()
    found.append(text[start:])
    return [variant for m in found if m.strip() for variant in _signs(_without_unit(m.strip()))]


def split_label(member: str) -> tuple[str, str]:
    """`x = 3` as its label and its value. The label is empty where there is none."""
    label = _LABEL.match(member)
    return (label[0].rstrip(" =:"), member[label.end() :]) if label else ("", member)


def result(member: str) -> str:
    """The right-hand end of a chain of equations."""
    return split_label(member)[1].rpartition("=")[2].strip()


def _without_unit(text: str) -> str:
    return _UNIT.sub("", text).strip()


def _signs(member: str) -> list[str]:
    if not 1 <= member.count(r"\pm") <= 4:
        return [member]
    return [v for sign in "+-" for v in _signs(member.replace(r"\pm", sign, 1).lstrip("+ "))]
