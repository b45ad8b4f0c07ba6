"""The snippet of docs/guides/publishing.md."""

import re


def test_a_first_publisher(snippets, tensorwire):
    (tensorwire.folder / "app.py").write_text(*snippets)
    job = tensorwire("run", "-n", 3, "app.py")
    assert job.returncode == 0, job.stderr
    seen = re.findall(r"(\d+) (\d+)\.0$", job.stdout, re.M)
    assert all(version == weight for version, weight in seen)
    assert seen.count(("100", "100")) == 2
