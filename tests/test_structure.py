"""Imports follow the layers of the architecture page, and the public names are the recorded ones.

After adding a public name, record it with ``python tests/test_structure.py > tests/public-names.txt``.
A line that is there may gain optional arguments, and must never go.
"""

import ast
import graphlib
import importlib
import inspect
import re
from collections import Counter
from pathlib import Path

import pytest
from harness import python

ROOT = Path(__file__).parent.parent
PACKAGE = ROOT / "src" / "fusestep"
PUBLIC = ["fusestep", *(f"fusestep.{name}" for name in ("callbacks", "functional", "graph", "rules"))]
OPTIONAL = [f"fusestep.integrations.{name}" for name in ("lightning", "timm", "transformers")]
#: These layers may use the package as its users do.
ABOVE_THE_PACKAGE = ("cli", "integrations")


def layers():
    """The depth of each folder or module, from the first column of the page's table."""
    page = (ROOT / "docs" / "internals" / "architecture.md").read_text("utf-8")
    cells = re.findall(r"^\| (`.*?) \|", page.partition("| Job |")[2].partition("\n\n")[0], re.MULTILINE)
    return {name: depth for depth, cell in enumerate(cells) for name in re.findall(r"`(\w+)(?:/|\.py)`", cell)}


def sources():
    """Each file's syntax tree, by the parts of its path: ``("optim", "step", "plan")``."""
    return {
        p.relative_to(PACKAGE).with_suffix("").parts: ast.parse(p.read_text("utf-8")) for p in PACKAGE.rglob("*.py")
    }


def imported(tree):
    """The files of the package that a file imports, wherever the import stands: in a function, or under an ``if``."""
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            assert not node.level, "use absolute imports"
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        else:
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        for package, *parts in (name.split(".") for name in names):
            if package == "fusestep":
                options = [parts, [*parts, "__init__"], parts[:-1], [*parts[:-1], "__init__"]]
                yield next(tuple(o) for o in options if o and PACKAGE.joinpath(*o).with_suffix(".py").is_file())


def upward_imports(place, tree, depths):
    """Those of a file in the folder or module ``place``."""
    for target, *_ in imported(tree):
        if depths[target] < depths[place] if target in depths else place not in ABOVE_THE_PACKAGE:
            yield target


def circle(trees):
    """A circle of imports among the entries of any one folder, in which a subfolder counts as one entry."""
    sorter = graphlib.TopologicalSorter()
    for path, tree in trees.items():
        for target in set(imported(tree)) - {path}:
            depth = next(i for i, (ours, theirs) in enumerate(zip(path, target, strict=False), 1) if ours != theirs)
            sorter.add("/".join(path[:depth]), "/".join(target[:depth]))
    try:
        sorter.prepare()
    except graphlib.CycleError as error:
        return set(error.args[1])
    return set()


def test_imports_point_only_downward():
    depths = layers()
    found = {p: list(upward_imports(p[0], tree, depths)) for p, tree in sources().items() if not p[0].startswith("__")}
    assert {path: targets for path, targets in found.items() if targets} == {}


@pytest.mark.parametrize(
    "line",
    ["import fusestep", "from fusestep import AdamW", "from fusestep import optim", "import fusestep.optim.step.plan"],
)
def test_an_upward_import_is_seen(line):
    assert len(list(upward_imports("compiler", ast.parse(f"def late():\n    {line}"), layers()))) == 1


def test_no_imports_go_in_a_circle():
    assert circle(sources()) == set()


def test_a_circle_between_folders_is_seen_though_no_file_is_in_one():
    trees = {
        ("optim", "step", "plan"): ast.parse("from fusestep.optim.state import spec"),
        ("optim", "state", "export"): ast.parse("if TYPE_CHECKING: from fusestep.optim.step.build import Launcher"),
    }
    assert circle(trees) == {"optim/step", "optim/state"}


def test_no_two_classes_share_a_name():
    classes = [node for tree in sources().values() for node in tree.body if isinstance(node, ast.ClassDef)]
    assert [name for name, count in Counter(node.name.lstrip("_") for node in classes).items() if count > 1] == [
        "Adafactor"  # torch and transformers each have one, and ours keep their names
    ]


def test_importing_the_package_imports_no_optional_one():
    loaded = python("import sys, fusestep; print(*sys.modules)").split()
    assert {"accelerate", "lightning", "peft", "safetensors", "timm", "transformers", "trl"}.isdisjoint(loaded)


def signature(function):
    """Without annotations, which are no promise."""
    found = inspect.signature(function)
    bare = [parameter.replace(annotation=parameter.empty) for parameter in found.parameters.values()]
    text = re.sub(r" at 0x\w+", "", str(found.replace(parameters=bare, return_annotation=found.empty)))
    return re.sub(r"<class 'fusestep[\w.]*\.(\w+)'>", r"\1", text)


def describe(path, value):
    if inspect.isfunction(value):
        yield f"{path}{signature(value)}"
    elif inspect.isclass(value) and value.__module__.startswith("fusestep"):
        ours = [kind for kind in value.__mro__ if kind.__module__.startswith("fusestep")]
        yield f"class {path}({', '.join(kind.__name__ for kind in value.__bases__)})"
        # What torch or a public class of ours provides is recorded there, or not ours to keep.
        hidden = [value, *(kind for kind in ours[1:] if not is_public(kind))]
        hidden = [kind for kind in hidden if not any(is_public(o) and issubclass(o, kind) for o in ours[1:])]
        names = {name for kind in hidden for name in (*vars(kind), *getattr(kind, "__annotations__", ()))}
        for name in sorted(name for name in names if not name.startswith("_") or name in ("__init__", "__call__")):
            member = inspect.getattr_static(value, name, None)
            member = getattr(member, "__func__", member)
            yield f"{path}.{name}{signature(member) if inspect.isfunction(member) else ''}"
    else:
        yield path


def is_public(kind):
    return any(kind.__name__ in importlib.import_module(name).__all__ for name in PUBLIC)


def public_lines():
    modules = map(importlib.import_module, [*PUBLIC, *OPTIONAL])
    pairs = [(f"{module.__name__}.{name}", getattr(module, name)) for module in modules for name in module.__all__]
    return [line for path, value in sorted(pairs) for line in describe(path, value)]


def test_the_public_names_are_the_recorded_ones():
    pytest.importorskip("transformers"), pytest.importorskip("lightning")
    assert public_lines() == (ROOT / "tests" / "public-names.txt").read_text("utf-8").splitlines()


if __name__ == "__main__":
    print("\n".join(public_lines()))
