"""Skipping a test whose system programs are missing."""

import shutil

import pytest


def need(*programs):
    paths = [shutil.which(name) or shutil.which(name, path="/usr/sbin") for name in programs]
    if not all(paths):
        pytest.skip(f"needs {', '.join(programs)}")
    return paths
