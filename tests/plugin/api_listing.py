"""The public names of agentenv_host.plugin, one a line. It reads the source, so every Python gives the same text.

To write api.txt again: python -m tests.plugin.api_listing
"""

import ast
from pathlib import Path

import agentenv_host.plugin

PINNED = Path(__file__).with_name("api.txt")


def signature(function):
    returns = f" -> {ast.unparse(function.returns)}" if function.returns else ""
    return f"{function.name}({ast.unparse(function.args)}){returns}"


def _is_public(name):
    return not name.startswith("_") or name.endswith("__")


def _lines(owner, body):
    for node in body:
        decorators = "".join(f" @{ast.unparse(each)}" for each in getattr(node, "decorator_list", ()))
        match node:
            case ast.FunctionDef(name) if _is_public(name):
                yield f"{owner}.{signature(node)}{decorators}"
            case ast.AsyncFunctionDef(name) if _is_public(name):
                yield f"{owner}.{signature(node)} async{decorators}"
            case ast.ClassDef(name, bases) if _is_public(name):
                yield f"{owner}.{name}({', '.join(map(ast.unparse, bases))}) class{decorators}"
                yield from _lines(f"{owner}.{name}", node.body)
            case ast.Assign([ast.Name(name)]) | ast.AnnAssign(ast.Name(name)) if _is_public(name):
                yield f"{owner}.{ast.unparse(node)}"


def listing():
    """In the source's order, since that of a record's fields is part of the API."""
    paths = sorted(Path(agentenv_host.plugin.__file__).parent.glob("*.py"))
    return [line for path in paths for line in _lines(path.stem, ast.parse(path.read_text()).body)]


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in listing()))
