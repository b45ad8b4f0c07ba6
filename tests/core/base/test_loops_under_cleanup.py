"""CPython leaves some backward jumps out of the `try` or `with` around their loop, and which ones
differs between versions. Ctrl-C there would skip the clean-up, so this reads the compiled package.
"""

import ast
import dis
import sys
import types
from pathlib import Path

import tensorwire

PACKAGE = Path(tensorwire.__file__).parent
LOOPS = ast.For, ast.While, ast.ListComp, ast.SetComp, ast.DictComp
FUNCTIONS = ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.GeneratorExp


def cleans_up_after_ctrl_c(node):
    if isinstance(node, ast.With):
        return not all("suppress" in ast.unparse(item) for item in node.items)
    if isinstance(node, ast.Try):
        caught = [ast.unparse(handler.type) for handler in node.handlers]
        return node.finalbody or {"BaseException", "KeyboardInterrupt"} & set(caught)
    return False


def lines_of_guarded_loops(node, is_guarded=False):
    if is_guarded and isinstance(node, LOOPS):
        yield from range(node.lineno, node.end_lineno + 1)
    for child in ast.iter_child_nodes(node):
        is_body = cleans_up_after_ctrl_c(node) and child in node.body
        is_inside = (is_guarded or is_body) and not isinstance(child, FUNCTIONS)
        yield from lines_of_guarded_loops(child, is_inside)


def lines_of_unguarded_jumps(code):
    bytecode = dis.Bytecode(code)
    lines = {step.offset: step.positions.lineno for step in bytecode}

    def handlers_at(offset):
        for entry in bytecode.exception_entries:
            if entry.start <= offset < entry.end:
                return [entry.target, *handlers_at(entry.target)]
        return []

    for step in bytecode:
        if "JUMP_BACKWARD" in step.opname and "NO_INTERRUPT" not in step.opname:
            # Before 3.13 the check follows the jump, and counts as the step before its target.
            checked_at = step.offset if sys.version_info >= (3, 13) else step.argval - 2
            if not set(handlers_at(step.argval)) <= set(handlers_at(checked_at)):
                yield lines[step.argval]
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType) and inner.co_name != "<genexpr>":
            yield from lines_of_unguarded_jumps(inner)


def faults_in(source):
    jumps = lines_of_unguarded_jumps(compile(source, "source", "exec"))
    return sorted({*jumps} & {*lines_of_guarded_loops(ast.parse(source))})


def test_no_loop_can_skip_its_clean_up():
    # The launcher's loops run on other threads, or with handlers that do not raise.
    files = [file for file in PACKAGE.rglob("*.py") if file.parent.name != "launch"]
    assert [f"{file}:{line}" for file in files for line in faults_in(file.read_text())] == []


def test_a_loop_that_can_is_found():
    loop = "while a():\n  if b():\n   continue\n  for c in d:\n   if c:\n    e()"
    assert faults_in(f"try:\n {loop}\nfinally:\n f()")
    assert not faults_in("try:\n loop()\nfinally:\n c()")
