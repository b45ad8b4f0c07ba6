"""The snippet of docs/guides/publishing.md."""

import re


def test_a_first_publisher(snippets, tensorwire):
    output = tensorwire.output_of_job(*snippets, 3)
    seen = re.findall(r"(\d+) (\d+)\.0$", output, re.M)
    assert all(version == weight for version, weight in seen)
    assert seen.count(("100", "100")) == 2
