"""The Python examples of each page run, in order, as one program. Links lead somewhere.

The manual also covers every public name and every warning.
"""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.rglob("*.md"))]


def page_id(page):
    return page.relative_to(ROOT).as_posix()


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=page_id)
def test_examples_run(page, tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    code = "\n".join(examples(page))
    for package in re.findall(
        r"^(?:from|import) (transformers|trl|peft|sentence_transformers|lightning)", code, re.MULTILINE
    ):
        pytest.importorskip(package)
    if "from timm" in code:
        request.getfixturevalue("timm_optim")
    assert "assert " in code, "a page's examples should check what they claim"
    exec(compile(code, str(page), "exec"), {"__name__": "example"})


@pytest.mark.parametrize("page", PAGES, ids=page_id)
def test_links_lead_to_files_and_headings(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{file}#{anchor}"


@pytest.mark.parametrize("script", sorted((ROOT / "examples").glob("*.py")), ids=lambda script: script.name)
def test_each_script_finds_what_it_imports_of_fusestep(script):
    tree = ast.parse(script.read_text("utf-8"))
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("fusestep"):
            names = [alias.name for alias in node.names]
            module = __import__(node.module, fromlist=names)
            assert all(hasattr(module, name) for name in names), ast.unparse(node)


def test_the_api_reference_has_every_public_name():
    """Each class and function is rendered from its docstring, and is in its page's table for plain Markdown."""
    documented = set()
    for page in (DOCS / "reference" / "api").glob("*.md"):
        text = page.read_text("utf-8")
        for name in re.findall(r"^::: (\S+)", text, re.MULTILINE):
            assert re.search(rf"^\| `(\w+\.)?{name.rpartition('.')[2]}` \|", text, re.MULTILINE), name
            documented.add(name)

    public = set(re.findall(r"fusestep[\w.]+", (ROOT / "tests" / "public-names.txt").read_text("utf-8")))
    modules = {name.rpartition(".")[0] for name in documented}
    members = {name for name in public if name.rpartition(".")[0] in documented}
    torch_s_own = {"fusestep.Optimizer", "fusestep.lr_scheduler", "fusestep.swa_utils"}
    assert public - modules - members - torch_s_own == documented


def warning_texts(path):
    """Yield the longest fixed piece of each message that this source file gives to ``warnings.warn``."""
    nodes = list(ast.walk(ast.parse(path.read_text("utf-8"))))
    for call in nodes:
        if isinstance(call, ast.Call) and ast.unparse(call.func) in (
            "warnings.warn",
            "warnings.warn_explicit",
            "_warn",
        ):
            message = call.args[0]
            if any(getattr(node, "name", "") == "_warn" and call in ast.walk(node) for node in nodes):
                continue  # a shorthand, whose callers have the messages
            if isinstance(message, ast.Name):
                assignments = [n for n in nodes if isinstance(n, ast.Assign) and n.lineno < call.lineno]
                earlier = [n for n in assignments if ast.unparse(n.targets[0]) == message.id]
                assert earlier, f"{path}:{call.lineno}: write the message where the warning is given"
                message = max(earlier, key=lambda n: n.lineno).value
            yield max((n.value for n in ast.walk(message) if isinstance(getattr(n, "value", None), str)), key=len)


def test_the_warnings_guide_quotes_every_warning():
    guide = (DOCS / "guides" / "warnings.md").read_text("utf-8")
    texts = [text for path in (ROOT / "src").rglob("*.py") for text in warning_texts(path)]
    starts = [" ".join(text.split()[:5]) for text in texts]
    assert [start for start in starts if start not in guide] == []
    assert len(starts) == guide.count("\n| `"), "the guide should have one row for each warning"
