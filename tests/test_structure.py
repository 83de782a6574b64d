"""The rules of the source tree that `docs/architecture.md` states."""

import ast
import graphlib
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PATHS = {path.relative_to(ROOT): path for folder in ("opspack", "meta") for path in (ROOT / folder).rglob("*.py")}
FILES = {
    re.sub("^meta", "opspack.meta", ".".join(own.with_suffix("").parts)).removesuffix(".__init__"): path
    for own, path in PATHS.items()
}
# Each may import those before it.
FAMILIES = [
    "runtime",
    "jagged",
    "attention",
    "sparse",
    "transfer",
    "tbe",
    "quantized",
    "optim",
    "distributed",
    "capture",
    "serving",
    "compat",
    "demo",
]
DESCRIPTIONS = ("layout", "rules", "routing")


def imports_of(name):
    found = set()
    for node in ast.walk(ast.parse(FILES[name].read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            inner = {f"{node.module}.{alias.name}" for alias in node.names}
            found |= {own if own in FILES else node.module for own in inner}
    return found & FILES.keys() - {name}


def family_of(name):
    return [*name.split("."), ""][1]


def test_no_file_imports_itself_through_others():
    users = ("compat", "demo", "__main__")  # They may use the public interface, as any program does.
    graph = {name: imports_of(name) - ({"opspack"} if family_of(name) in users else set()) for name in FILES}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(FILES)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_imports_only_earlier_ones(family):
    allowed = FAMILIES[: FAMILIES.index(family) + 1] + ([] if family == "runtime" else ["meta", ""])
    used = {(name, other) for name in FILES if family_of(name) == family for other in imports_of(name)}
    assert {pair for pair in used if family_of(pair[1]) not in allowed} == set()


def test_fake_kernels_import_only_descriptions():
    def is_below_ops(name):
        return family_of(name) in ("meta", "runtime") or name.endswith(DESCRIPTIONS)

    used = {(name, other) for name in filter(is_below_ops, FILES) for other in imports_of(name)}
    assert {pair for pair in used if not is_below_ops(pair[1])} == set()


def test_one_file_has_the_private_names_of_torch():
    pattern = re.compile(r"\btorch(\.\w+)*\._[a-zA-Z]|from torch\S* import .*\b_[a-zA-Z]")
    assert [name for name, path in FILES.items() if pattern.search(path.read_text(encoding="utf-8"))] == [
        "opspack.runtime.private"
    ]


def test_one_file_defines_ops():
    assert [name for name, path in FILES.items() if "library.custom_op(" in path.read_text(encoding="utf-8")] == [
        "opspack.runtime.operators"
    ]
