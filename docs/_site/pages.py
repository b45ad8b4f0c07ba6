"""MkDocs hooks that let the same pages be read as plain files and as a site on disk."""

import ast
import json
import posixpath
import re
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

ROOT = Path(__file__).parents[2]
EXAMPLES = {
    str(file.relative_to(ROOT)): str(file.relative_to(ROOT).with_suffix(".md"))
    for file in sorted(ROOT.glob("examples/**/*.py"))
}
# The page that stands for each path outside docs/.
PAGE_OF = {
    "README.md": "index.md",
    "LICENSE": "licence.md",
    "benchmarks/README.md": "maintainers/benchmarks.md",
    "examples": "examples/index.md",
    **EXAMPLES,
}
READMES = ("README.md", "benchmarks/README.md")
LINK = re.compile(r"(?<=\]\()[\w./-]+(?=[#)])")
WORKER = "assets/search-from-disk.js"


def on_config(config: MkDocsConfig) -> None:
    [section] = [entry for entry in config.nav or () if "Examples" in entry]
    section["Examples"] = [PAGE_OF["examples"], *EXAMPLES.values()]
    config.extra["polyfills"] = [WORKER]  # The offline plugin would fetch one from a CDN.


def on_files(files: Files, config: MkDocsConfig) -> None:
    index = "# Examples\n\nRun them from the root of a clone.\n\n| Program | Shows |\n|---|---|\n"
    made = {}
    for path, page in EXAMPLES.items():
        source, name = (ROOT / path).read_text(), path.removeprefix("examples/")
        summary = (ast.get_docstring(ast.parse(source)) or "").partition("\n\n")[0]
        index += f"| [{name}](../../{path}) | {' '.join(summary.split())} |\n"
        made[page] = f'---\nhide: [toc]\n---\n# {name}\n\n````python title="{path}"\n{source}````\n'
    made[PAGE_OF["examples"]] = index
    made[PAGE_OF["LICENSE"]] = f"# Licence\n\n{(ROOT / 'LICENSE').read_text()}"
    made |= {PAGE_OF[path]: (ROOT / path).read_text() for path in READMES}
    made[WORKER] = _worker_from_memory(files)
    for uri, content in made.items():
        files.append(File.generated(config, uri, content=content))


def on_page_markdown(markdown: str, page: Page, config: MkDocsConfig, files: Files) -> str:
    config.mdx_configs["toc"]["slugify"] = _github_anchors()
    uri = page.file.src_uri
    folder = posixpath.dirname(uri)
    source = next((path for path in READMES if PAGE_OF[path] == uri), f"docs/{uri}")
    written_in = posixpath.dirname(source)

    def within_site(link: re.Match[str]) -> str:
        path = posixpath.normpath(posixpath.join(written_in, link[0]))
        target = path.removeprefix("docs/") if path.startswith("docs/") else PAGE_OF.get(path)
        return posixpath.relpath(target, folder or ".") if target else link[0]

    return LINK.sub(within_site, markdown)


def _github_anchors() -> Callable[[str, str], str]:
    seen: Counter[str] = Counter()

    def anchor(heading: str, separator: str) -> str:
        slug = re.sub(r"[^\w -]", "", heading.lower()).replace(" ", separator)
        seen[slug] += 1
        return slug if seen[slug] == 1 else f"{slug}-{seen[slug] - 1}"

    return anchor


def _worker_from_memory(files: Files) -> str:
    """Search runs in a worker, which a page on disk may start from a blob but not from a file."""
    [search] = [file for file in files if re.search(r"workers/search.*\.js$", file.src_uri)]
    blob = f"URL.createObjectURL(new Blob([{json.dumps(search.content_string)}]))"
    return f"window.Worker = class extends Worker {{ constructor() {{ super({blob}) }} }}\n"
