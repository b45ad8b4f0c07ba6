"""Every public name is in the API reference, with a docstring.

The source is parsed and not imported, since some modules need Ray, Paddle or CuPy.
"""

import ast
import re
from functools import cache

from support.manual import ROOT

SOURCE = ROOT / "src"
TEXT = "".join(page.read_text() for page in sorted(ROOT.glob("docs/reference/api/*.md")))
ENTRIES = dict(re.findall(r"^::: (\S+)\n(?:    options: (.*))?", TEXT, re.MULTILINE))
FUNCTION = ast.FunctionDef | ast.AsyncFunctionDef
# The first three are for asyncio, and the others for joining.
HIDDEN = {
    "tensorwire.Request": {"send", "throw", "close"},
    "tensorwire.stores.TCPStore": {"serve_when_vacant", "take_disagreements"},
}


def file_of(module):
    stem = SOURCE / module.replace(".", "/")
    files = stem / "__init__.py", stem.with_suffix(".py"), stem.with_suffix(".pyi")
    return next((file for file in files if file.exists()), None)


def names_in(body):
    """The statement that binds each name. A string beneath an assignment is its docstring."""
    names = {}
    for node, following in zip(body, [*body[1:], None], strict=False):
        if isinstance(node, FUNCTION | ast.ClassDef):
            node.doc = ast.get_docstring(node)
            names[node.name] = node
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            node.doc = following and ast.get_docstring(ast.Module([following], []))
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            bound = target.elts if isinstance(target, ast.Tuple) else [target]
            names |= {one.id: node for one in bound if isinstance(one, ast.Name)}
        elif isinstance(node, ast.ImportFrom):
            names |= {one.asname or one.name: f"{node.module}.{one.name}" for one in node.names}
        elif isinstance(node, ast.If):
            names |= names_in(node.body)
    return names


@cache
def names_of(module):
    tree = ast.parse(file_of(module).read_text())
    for node in ast.walk(tree):
        node.home = module
    return names_in(tree.body)


def definition(path):
    """The statement that defines it, the name of a module, or None for what is not ours."""
    if file_of(path):
        return path
    owner, _, name = path.rpartition(".")
    scope = definition(owner) if owner else None
    if isinstance(scope, ast.ClassDef):
        return members(scope).get(name)
    found = names_of(scope).get(name) if scope else None
    return definition(found) if isinstance(found, str) else found


@cache
def members(kind):
    """Inherited ones too. An override without a docstring stands for what it overrides."""
    found = {}
    for base in kind.bases:
        if base := definition(f"{kind.home}.{ast.unparse(base).partition('[')[0]}"):
            found |= members(base)
    own = names_in(kind.body).items()
    return found | {name: node for name, node in own if node.doc or name not in found}


def exports(module):
    names = names_of(module)
    if "__all__" in names:
        return ast.literal_eval(names["__all__"].value)
    if module == "tensorwire.compat":  # It imports its classes only when asked.
        return ast.literal_eval(names["_MODULES"].value)
    return []


@cache
def public():
    """Each public path, and what defines it."""
    modules = [
        ".".join(file.relative_to(SOURCE).with_suffix("").parts).removesuffix(".__init__")
        for file in SOURCE.glob("tensorwire/**/*.py")
    ]
    paths = [f"{one}.{name}" for one in modules if "._" not in one for name in exports(one)]
    prepare = "tensorwire.lowlevel.prepare"
    for name, node in names_of(definition(prepare)).items():
        if isinstance(node, FUNCTION) and name[0] != "_":
            paths.append(f"{prepare}.{name}")
    found = {path: node for path in paths if not isinstance(node := definition(path), str)}
    for path, node in [*found.items()]:
        if isinstance(node, ast.ClassDef):
            # Of a low-level class, only the members that its entry lists are supported.
            offered = members_shown(path) if ".lowlevel." in path else members(node)
            for name in set(offered) - HIDDEN.get(path, set()):
                if name[0] != "_" and isinstance(members(node)[name], FUNCTION):
                    found[f"{path}.{name}"] = members(node)[name]
    return found


def members_shown(path):
    if chosen := re.search(r"\bmembers: (?:false|\[(.*?)\])", ENTRIES.get(path, "")):
        return chosen[1].split(", ") if chosen[1] else []
    return [*names_in(definition(path).body)]


def test_names_are_found_through_imports_bases_and_the_stub():
    assert {
        "tensorwire.Communicator.iall_reduce",
        "tensorwire.ServerCommunicator.address",
        "tensorwire.compat.NCCLCommunicator.send",
        "tensorwire.compat.pygloo.transport.uv.attr",
        "tensorwire.lowlevel.prepare.scan",
        "tensorwire.ray.connect",
    } <= set(public())


def test_every_public_name_is_on_a_page():
    shown = {definition(path) for path in ENTRIES}
    for path in ENTRIES:
        if isinstance(kind := definition(path), ast.ClassDef):
            shown |= {members(kind)[name] for name in members_shown(path)}
    assert [
        path
        for path, node in public().items()
        if node not in shown and not (is_unpacked(node) and f"`{path.split('.')[-1]}`" in TEXT)
    ] == []


def is_unpacked(node):
    """Constants that one statement makes together have no entries, and are named in the text."""
    return isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Tuple)


def test_every_public_name_has_a_docstring():
    assert [path for path, node in public().items() if not node.doc and not is_unpacked(node)] == []


def test_every_entry_exists_under_a_public_path_and_has_a_docstring():
    assert [path for path in ENTRIES if "._" in path or not definition(path)] == []
    assert [path for path in ENTRIES if not definition(path).doc] == []
