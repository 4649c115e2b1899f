"""Parse a program and run it. Parsing is linear in the text, and a run has a step limit."""

import re
from collections import defaultdict, deque
from dataclasses import dataclass, field

MOST_VISITS = 1000  # of nodes, counting `start` and `end`

PAINTERS = {"PAINTER_RED": "R", "PAINTER_BLUE": "B", "PAINTER_YELLOW": "Y", "PAINTER_GREEN": "G"}
CONDITIONS = {
    "PULLER_RB": ("[R]", "[B]", "[EMPTY]"),
    "PULLER_YG": ("[Y]", "[G]", "[EMPTY]"),
    **dict.fromkeys(("START", *PAINTERS), ("NEXT",)),
    "END": (),
}
_HEADER = re.compile(r"([A-Z_]+)\s+(\w+)(:?)", re.ASCII)

# What a node paints; where each colour that it pulls leads; and where it leads otherwise.
Step = tuple[str, dict[str, str | None], str | None]


class ParseError(ValueError):
    """The text is not a program."""


@dataclass
class _Node:
    kind: str
    routes: list[tuple[str, str]] = field(default_factory=list)  # condition and target


@dataclass(frozen=True)
class Program:
    steps: dict[str | None, Step]  # only of the nodes, other than `end`, that can lead to `end`

    def run(self, tape: str) -> str | None:
        """The final tape, or None if the run is rejected."""
        queue, steps = deque(tape), self.steps
        name: str | None = "start"
        for _ in range(MOST_VISITS - 1):
            if name not in steps:
                break
            paint, pulls, name = steps[name]
            if paint:
                queue.append(paint)
            elif queue and queue[0] in pulls:
                name = pulls[queue.popleft()]
        return "".join(queue) if name == "end" else None


def parse(text: str) -> Program:
    nodes = _read(text)
    for kind, name in (("START", "start"), ("END", "end")):
        if [other for other, node in nodes.items() if node.kind == kind] != [name]:
            raise ParseError(f"there must be one {kind}, called {name}")
    sources = defaultdict(list)
    for name, node in nodes.items():
        if "NEXT" in CONDITIONS[node.kind] and len(node.routes) != 1:
            raise ParseError(f"{name} needs exactly one NEXT")
        for _, target in node.routes:
            # The benchmark lets END parse as a target, though only `end` finishes.
            if target not in nodes and target not in ("NONE", "END"):
                raise ParseError(f"{name} leads to {target}, which is not declared")
            if target != "NONE":
                sources[target].append(name)

    # A run that can no longer reach `end` is rejected at once, however long it might loop.
    steps: dict[str | None, Step] = {}
    reached = list(sources["end"])
    while reached:
        if (name := reached.pop()) not in steps:
            steps[name] = _compile(nodes[name])
            reached += sources[name]
    return Program(steps)


def _read(text: str) -> dict[str, _Node]:
    nodes: dict[str, _Node] = {}
    node = None
    for number, line in enumerate(text.strip().split("\n"), 1):
        if not (code := line.partition("#")[0].strip()):
            continue
        if node and line.startswith(("    ", "\t")):
            condition, *targets = code.split()
            if len(targets) != 1 or condition not in CONDITIONS[node.kind]:
                raise ParseError(f"line {number} is not a route of a {node.kind}")
            node.routes.append((condition, targets[0]))
            continue
        header = _HEADER.fullmatch(code)
        if not header or header[1] not in CONDITIONS or (header[1] == "END") == bool(header[3]):
            raise ParseError(f"line {number} is not a node's header")
        if header[2] in nodes:
            raise ParseError(f"line {number} declares {header[2]} again")
        node = nodes[header[2]] = _Node(header[1])
    return nodes


def _compile(node: _Node) -> Step:
    routes = {when: None if to == "NONE" else to for when, to in reversed(node.routes)}
    *colours, otherwise = CONDITIONS[node.kind]
    pulls = {condition[1]: routes.get(condition) for condition in colours}
    return PAINTERS.get(node.kind, ""), pulls, routes.get(otherwise)
