"""The manual's code runs, its links lead somewhere, and its reference is complete."""

import importlib
import inspect
import re
from functools import partial

import pytest
from support.launching import ROOT, run

import distnet as dn

PAGES = {page.name: page for page in [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]}
BLOCK = re.compile(r"(?<!<!-- not run -->\n)^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


def script(page):
    """The page's blocks, each on its own line numbers, so that a traceback points into the page."""
    text, code = page.read_text(), ""
    for block in BLOCK.finditer(text):
        code += "\n" * (text.count("\n", 0, block.start(1)) - code.count("\n")) + block[1]
    return code


def imports(name):
    return set(re.findall(r"^(?:import|from) (\w+)", script(PAGES[name]), re.MULTILINE))


def run_page(name, folder):
    for library in imports(name) & {"h5py", "onnxruntime"}:  # a Python that lacks one leaves this page out
        importlib.import_module(library)
    (folder / f"{name}.py").write_text(script(PAGES[name]))
    run(folder / f"{name}.py", None, folder)


WITH_PEERS = [name for name in PAGES if imports(name) & {"jax", "torch"}]


@pytest.mark.parametrize("name", [name for name, page in PAGES.items() if script(page) and name not in WITH_PEERS])
def test_the_code_runs(name, tmp_path):
    run_page(name, tmp_path)


@pytest.mark.parametrize("name", PAGES)
def test_links_lead_to_a_file_and_a_heading(name):
    prose = re.sub(r"```.*?```|`.*?`", "", PAGES[name].read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = PAGES[name].parent / (path or name)
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]


def test_the_reference_has_every_public_name_and_every_setting():
    api, tools = PAGES["api.md"].read_text(), PAGES["tools.md"].read_text()
    assert [name for name in dn.__all__ if not re.search(rf"`{name}[`(]", api)] == []
    assert [name for name in inspect.signature(dn.fit).parameters if f"`{name}`" not in api] == []
    assert [name for name in dn.DistnetClassifier().get_params() if f"`{name}`" not in tools] == []


def test_the_references_signatures_are_the_real_ones():
    shown = re.findall(r"`(\w+)\(([^`]+)\)`", PAGES["api.md"].read_text())
    signatures = [(name, text) for name, text in shown if name in dn.__all__ and not re.search(r"\.\.\.| / ", text)]
    assert len(signatures) > 40
    for name, text in signatures:
        item = getattr(dn, name)
        # Some releases of Python would show a layer's `__new__`.
        if isinstance(item, type):
            item = partial(item.__new__ if issubclass(item, tuple) else item.__init__, None)
        parameters = inspect.signature(item).parameters.values()
        assert f"({text})" == str(inspect.Signature([each.replace(annotation=each.empty) for each in parameters]))


def test_the_architecture_names_files_and_tables_that_exist():
    text = PAGES["architecture.md"].read_text()
    folders = [ROOT, *(ROOT / "distnet" / name for name in ("", "compile", "kernels"))]
    paths = re.findall(r"`([\w/]+(?:\.py|/))`", text)
    tables = re.findall(r"`([A-Z_]+)` in `([\w/.]+)`", text)
    assert paths and tables
    assert [path for path in paths if not any((folder / path).exists() for folder in folders)] == []
    assert [name for name, path in tables if f"\n{name}" not in (ROOT / "distnet" / path).read_text()] == []
