"""Imports within the vLLM plug-in point one way."""

import re
from pathlib import Path

PLUG_IN = Path(__file__).parents[2] / "python" / "rewarm" / "vllm"
# Each part may import only from itself and from the lines below it.
LAYERS = [
    "__init__",
    "connector loader",
    "scheduler worker",
    "jobs metrics",
    "identity",
    "config",
    "hooks log pages",
]
DEPTHS = {part: depth for depth, line in enumerate(LAYERS) for part in line.split()}


def test_no_part_of_the_plug_in_imports_from_above_or_beside():
    imports = set()
    for path in PLUG_IN.rglob("*.py"):
        part = path.relative_to(PLUG_IN).parts[0].removesuffix(".py")
        for inner, names in re.findall(
            r"from rewarm\.vllm\.?(\w*)\S* import (.*)", path.read_text()
        ):
            imports |= {(part, other) for other in ([inner] if inner else names.split(", "))}
    assert ("connector", "scheduler") in imports
    assert [(a, b) for a, b in imports if a != b and DEPTHS[a] >= DEPTHS[b]] == []
