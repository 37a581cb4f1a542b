"""Imports run down the layers, never in a circle, and no string gets round that."""

import ast
import collections
import graphlib
import re

from manual import ROOT

PACKAGE = ROOT / "python/shardloss"
LAYERS = [
    {"__main__"},
    {"integrations", "_self_check", "_bench"},
    {"__init__"},
    {"_dispatch"},
    {"_api"},
    {"_dtensor"},
    {"_layers"},
    {"_head"},
    {"_loss"},
    {"_backends", "triton_kernels"},
    {"_cpu_kernels"},
    {"_buffer", "_checks"},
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


def _strings(tree):
    docstrings = {id(node.value) for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    constants = (node for node in ast.walk(tree) if isinstance(node, ast.Constant))
    return [c.value for c in constants if isinstance(c.value, str) and id(c) not in docstrings]


def _upward_names(trees):
    """A higher layer's class anywhere in a string, or a string that is its module or function."""
    lowest = {}  # the deepest layer that defines each name
    for module, tree in trees.items():
        names = [f"shardloss.{module.removesuffix('.__init__')}"]
        names += [node.name for node in tree.body if isinstance(node, ast.ClassDef)]
        functions = [node.name for node in tree.body if isinstance(node, ast.FunctionDef)]
        for name in names + [name for name in functions if name.startswith("_")]:
            lowest[name] = max(lowest.get(name, 0), _depth(module))
    return sorted(
        (module, name)
        for module, tree in trees.items()
        for text in _strings(tree)
        for name in {text, *re.findall(r"\b_?[A-Z]\w+[A-Z]\w*", text)}
        if lowest.get(name, len(LAYERS)) < _depth(module)
    )


def test_no_layer_knows_a_higher_ones_names():
    trees = {module: ast.parse(path.read_text()) for module, path in MODULES.items()}
    assert _upward_names(trees) == []
    names = ["HeadLoss", "_on_head", "shardloss.integrations.trl"]
    trees["_loss.call"] = ast.parse(f"found = 'a {names[0]} node', *{names[1:]}")
    assert _upward_names(trees) == [("_loss.call", name) for name in names]


def test_a_class_name_means_one_thing():
    """A back end's twin of the reference's class, and torchtitan's loss, may repeat a name."""
    trees = [ast.parse(path.read_text()) for path in MODULES.values()]
    classes = (node for tree in trees for node in tree.body if isinstance(node, ast.ClassDef))
    counts = collections.Counter(node.name.lstrip("_") for node in classes)
    repeated = {name for name, count in counts.items() if count > 1}
    assert repeated == {"Kernels", "Softmax", "CrossEntropyLoss"}


def test_no_cycle():
    graph = {module: set(_imports(module)) - {module} for module in MODULES}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(MODULES)


def test_adapters_use_the_public_functions():
    used = {
        other for name in MODULES if name.startswith("integrations") for other in _imports(name)
    }
    assert {other for other in used if _depth(other) > 1} - {"_dtensor.guard"} == {"__init__"}
