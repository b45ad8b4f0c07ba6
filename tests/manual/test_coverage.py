"""No snippet of the manual goes unrun by oversight."""

import ast
from collections import Counter

from support.manual import ROOT, blocks, blocks_in

RUNNABLE = {"python", "sh"}
NOT_CODE = {"text", "json", "mermaid"}


def takers_of_snippets():
    return Counter(
        node.name
        for file in ROOT.glob("tests/**/test_*.py")
        if "snippets" in (source := file.read_text())
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.FunctionDef) and node.name.startswith("test_")
        if "snippets" in [argument.arg for argument in node.args.args]
    )


def test_every_block_has_a_known_language():
    assert [one.place for one in blocks() if one.language not in RUNNABLE | NOT_CODE] == []


def test_every_snippet_names_its_test_or_says_why_it_has_none():
    runnable = [one for one in blocks() if one.language in RUNNABLE]
    assert runnable
    assert [one.place for one in runnable if not one.test and not one.excuse] == []


def test_each_named_test_exists_once_and_takes_the_snippets():
    takers = takers_of_snippets()
    assert [(one.place, one.test) for one in blocks() if one.test and takers[one.test] != 1] == []


def test_all_python_compiles_even_where_it_is_not_run():
    for one in blocks():
        if one.language == "python":
            compile(one.code, one.place, "exec")


def test_blocks_are_found_marked_unmarked_and_in_lists():
    page = (
        "<!-- test: test_a -->\n```python\na = 1\n```\n\n```sh\nls\n```\n"
        "- Item\n\n  <!-- not run: no GPU -->\n  ```python\n  if b:\n      c()\n  ```\n"
    )
    assert [(one.place, one.code, one.test, one.excuse) for one in blocks_in(page, "p")] == [
        ("p:2", "a = 1\n", "test_a", None),
        ("p:6", "ls\n", None, None),
        ("p:12", "if b:\n    c()\n", None, "no GPU"),
    ]
