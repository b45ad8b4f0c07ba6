"""Which tests a run of pytest takes. The markers are described in pyproject.toml.

A test of one of the `SUITES` runs only if `-m` asks for that suite. So does a `slow` one, unless
the command line names paths. The report lists the rest, for .ci/check_selection.py.
"""

import re

import pytest

SUITES = {
    "cupy": "test-cupy",
    "gpu": "test-gpu",
    "interop": "test-interop",
    "long_partitions": "test-partitions",
    "packaging": "test-packaging",
    "real_pygloo": "test-pygloo",
    "sanitized": "test-sanitized",
    "soak": "soak",
    "wheel": "test-wheel",
}
TARGETS = SUITES | {"slow": "test-slow"}
_LEFT_OUT = pytest.StashKey[dict[str, str]]()  # The id of a test or a file, and its marker.


def pytest_configure(config):
    config.stash[_LEFT_OUT] = {}


def is_asked_for(marker, config):
    if marker == "slow" and config.args_source is pytest.Config.ArgsSource.ARGS:
        return True
    return bool(re.search(rf"(?<!not )\b{marker}\b", config.getoption("markexpr")))


def pytest_ignore_collect(collection_path, config):
    """Only the second environment can import the interop files, and it needs no others."""
    if not collection_path.match("test_*.py"):
        return None
    is_interop = re.search(r"^pytestmark = .*\.interop\b", collection_path.read_text(), re.M)
    if bool(is_interop) == is_asked_for("interop", config):
        return None
    if is_interop:
        config.stash[_LEFT_OUT][str(collection_path.relative_to(config.rootpath))] = "interop"
    return True


def pytest_collection_modifyitems(config, items):
    left_out = config.stash[_LEFT_OUT]
    for item in items:
        # A suite takes its slow tests with it.
        markers = [name for name in SUITES if item.get_closest_marker(name)]
        markers = markers or ["slow"] * bool(item.get_closest_marker("slow"))
        if unwanted := [name for name in markers if not is_asked_for(name, config)]:
            left_out[item.nodeid] = unwanted[0]
    config.hook.pytest_deselected(items=[item for item in items if item.nodeid in left_out])
    items[:] = [item for item in items if item.nodeid not in left_out]


@pytest.fixture(scope="session", autouse=True)
def report_what_is_left_out(pytestconfig, record_testsuite_property):
    for name, marker in pytestconfig.stash[_LEFT_OUT].items():
        record_testsuite_property(f"left out: {marker}", name)


def pytest_terminal_summary(terminalreporter, config):
    markers = set(config.stash[_LEFT_OUT].values())
    if markers and not config.getoption("markexpr"):
        targets = ", ".join(sorted(TARGETS[marker] for marker in markers))
        terminalreporter.write_line(f"Other tests are left to these targets of make: {targets}")
