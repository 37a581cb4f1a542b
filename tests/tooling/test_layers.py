"""Imports run down the layers, and never in a circle."""

import ast
import graphlib

from manual import ROOT

PACKAGE = ROOT / "python/shardloss"
LAYERS = [
    {"__main__"},
    {"integrations", "_self_check", "_bench"},
    {"__init__"},
    {"_dispatch"},
    {"_api"},
    {"_placement"},
    {"_engine"},
    {"_backends"},
    {"triton_kernels", "_cpu_kernels"},
    {"_contract", "_checks"},
    {"_torch_private"},
]


def _name(path):
    return ".".join(path.relative_to(PACKAGE).with_suffix("").parts)


LINKED = [path for name in ("triton_kernels", "_bench") for path in (PACKAGE / name).rglob("*.py")]
FILES = [*PACKAGE.rglob("*.py*"), *LINKED]
MODULES = {_name(path): path for path in FILES if path.suffix != ".pyc" and path.is_file()}


def _imports(module):
    """Of the package's own modules, inside functions too."""
    for node in ast.walk(ast.parse(MODULES[module].read_text())):
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            base = (getattr(node, "module", None) or "").split(".")
            if getattr(node, "level", 0):
                base = ["shardloss", *module.split(".")[: -node.level], *base]
            for alias in node.names:
                top, *parts = filter(None, [*base, *alias.name.split(".")])
                if top == "shardloss":
                    candidates = [
                        parts,
                        [*parts, "__init__"],
                        parts[:-1],
                        [*parts[:-1], "__init__"],
                    ]
                    yield next(name for each in candidates if (name := ".".join(each)) in MODULES)


def _depth(module):
    (depth,) = (i for i, layer in enumerate(LAYERS) if module.partition(".")[0] in layer)
    return depth


def test_imports_run_down():
    edges = [(module, other) for module in MODULES for other in _imports(module)]
    assert len(edges) > 150
    assert [(module, other) for module, other in edges if _depth(other) < _depth(module)] == []


def test_no_cycle():
    graph = {module: set(_imports(module)) - {module} for module in MODULES}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(MODULES)


def test_adapters_use_the_public_functions():
    used = {
        other for name in MODULES if name.startswith("integrations") for other in _imports(name)
    }
    assert {other for other in used if _depth(other) > 1} - {"_placement.guard"} == {"__init__"}
