"""Every hook has a page that gives its signature and an example, and a test."""

import ast
import inspect
import re

import pytest

from agentenv_host.plugin import hooks
from tests.hosts.host import REPOSITORY
from tests.plugin.api_listing import signature

DOCS = REPOSITORY / "docs"


def functions_in(source):
    return {node.name: node for node in ast.parse(source).body if isinstance(node, ast.FunctionDef)}


def parameters(function):
    return {parameter.arg for parameter in function.args.args}


SPECS = {
    name: node
    for name, node in functions_in(inspect.getsource(hooks)).items()
    if hasattr(getattr(hooks, name), f"{hooks.PROJECT}_spec")
}


def test_the_pages_and_their_index_are_of_exactly_these_hooks():
    assert {page.stem for page in DOCS.glob("hooks/*.md")} == set(SPECS)
    assert set(re.findall(r"\(hooks/(\w+)\.md\)", (DOCS / "plugins.md").read_text())) == set(SPECS)


@pytest.mark.parametrize("hook", SPECS)
def test_a_page_has_the_signature_the_terms_and_an_example(hook):
    page = (DOCS / f"hooks/{hook}.md").read_text()
    stated, example = (functions_in(block)[hook] for block in re.findall(r"```python\n(.*?)```", page, re.DOTALL))
    assert signature(stated) == signature(SPECS[hook])
    assert parameters(example) <= parameters(SPECS[hook])
    assert re.findall(r"^\| (\w+) \| \w", page, re.MULTILINE) == ["Called", "Thread", "Failure"]


def test_every_hook_has_a_test():
    sources = "\n".join(path.read_text() for path in REPOSITORY.glob("tests/**/test_*.py"))
    wanted = [f"test_hook_{hook.removeprefix('agentenv_')}" for hook in SPECS]
    assert [name for name in wanted if not re.search(rf"^ *(async )?def {name}(_\w+)?\(", sources, re.MULTILINE)] == []
