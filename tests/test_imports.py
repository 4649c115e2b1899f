import ast
from collections import defaultdict
from graphlib import TopologicalSorter
from pathlib import Path

import ngu


def test_imports_run_one_way_between_the_parts_of_the_package():
    """Those inside functions count too."""
    root, needs = Path(ngu.__file__).parent, defaultdict(set)
    for path in root.rglob("*.py"):
        part = path.relative_to(root).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("ngu"):
                names = node.module.split(".")[1:2] or [alias.name for alias in node.names]
                needs[part] |= set(names) - {part}
    order = list(TopologicalSorter(needs).static_order())  # raises for a cycle
    assert order.index("chain") < order.index("run") < order.index("train")
