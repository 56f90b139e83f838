"""Imports follow the layers of the architecture page, and the public names are the recorded ones.

After adding a public name, record it with ``python tests/test_structure.py > tests/public-names.txt``.
A line that is there may gain optional arguments, and must never go.
"""

import ast
import importlib
import inspect
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PACKAGE = ROOT / "src" / "fusestep"
PUBLIC = ["fusestep", *(f"fusestep.{name}" for name in ("callbacks", "functional", "graph"))]
OPTIONAL = "fusestep.integrations.transformers"
#: These layers may use the package as its users do.
ABOVE_THE_PACKAGE = ("cli", "integrations")


def layers():
    """The depth of each folder or module, from the first column of the page's table."""
    table = (ROOT / "docs" / "architecture.md").read_text("utf-8").partition("| Job |")[2].partition("\n\n")[0]
    cells = re.findall(r"^\| (`.*?) \|", table, re.MULTILINE)
    return {name: depth for depth, cell in enumerate(cells) for name in re.findall(r"`(\w+)(?:/|\.py)`", cell)}


def upward_imports(place, source, depths):
    """Those of a file in the folder or module ``place``, wherever in the file they stand."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom):
            assert not node.level, "use absolute imports"
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        else:
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        for name in names:
            package, target, *_ = [*name.split("."), ""]
            if package != "fusestep":
                continue
            if depths[target] < depths[place] if target in depths else place not in ABOVE_THE_PACKAGE:
                yield name


def test_imports_point_only_downward():
    depths, found = layers(), {}
    for path in PACKAGE.rglob("*.py"):
        place = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        if not place.startswith("__") and (names := list(upward_imports(place, path.read_text("utf-8"), depths))):
            found[str(path.relative_to(PACKAGE))] = names
    assert found == {}


@pytest.mark.parametrize(
    "line",
    ["import fusestep", "from fusestep import AdamW", "from fusestep import optim", "import fusestep.optim.plan"],
)
def test_an_upward_import_is_seen(line):
    assert len(list(upward_imports("kernels", f"def late():\n    {line}", layers()))) == 1


def signature(function):
    """Without annotations, which are no promise."""
    found = inspect.signature(function)
    bare = [parameter.replace(annotation=parameter.empty) for parameter in found.parameters.values()]
    return re.sub(r" at 0x\w+", "", str(found.replace(parameters=bare, return_annotation=found.empty)))


def describe(path, value):
    if inspect.isfunction(value):
        yield f"{path}{signature(value)}"
    elif inspect.isclass(value):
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
    modules = map(importlib.import_module, [*PUBLIC, OPTIONAL])
    pairs = [(f"{module.__name__}.{name}", getattr(module, name)) for module in modules for name in module.__all__]
    return [line for path, value in sorted(pairs) for line in describe(path, value)]


def test_the_public_names_are_the_recorded_ones():
    pytest.importorskip("transformers")
    assert public_lines() == (ROOT / "tests" / "public-names.txt").read_text("utf-8").splitlines()


if __name__ == "__main__":
    print("\n".join(public_lines()))
