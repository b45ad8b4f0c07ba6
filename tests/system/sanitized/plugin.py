"""What pytest needs for `make test-sanitized`.

A finding in any process fails the test that was running, even if that process was meant to die.

AddressSanitizer takes terabytes of address space and holds on to what is freed. So a test is
deselected if its code, or any code under tests/ that it names, limits or measures memory.
So is one that forks a rank: the child can inherit a lock of the sanitizer's from another thread.
Over TLS only a few files run, since the others reach no more of that code and take minutes.
"""

import inspect
from pathlib import Path
from types import CodeType

import pytest

TESTS = str(Path(__file__).parents[2])
ABOUT_MEMORY = {
    "RLIMIT_AS",
    "VmHWM",
    "RLIMIT_DATA",
    "/proc/self/statm",
    "mallinfo2",
    "memory_full_info",
    "memory_info",
    "ru_maxrss",
}
OVER_TLS = {"test_loss.py", "test_sizes.py", "test_withdrawal.py"}


def pytest_addoption(parser):
    parser.addoption("--findings", type=Path, help="the folder of the sanitizers' log_path")


def words_in(code):
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from words_in(constant)
        elif isinstance(constant, str):
            yield constant


def is_unfit(thing, seen):
    if id(thing) in seen:
        return False
    seen.add(id(thing))
    if inspect.isfunction(thing) or inspect.isclass(thing) or inspect.ismodule(thing):
        module = inspect.getmodule(thing)
        if not (getattr(module, "__file__", None) or "").startswith(TESTS):
            return False
    if isinstance(thing, classmethod | staticmethod):
        named = [thing.__func__]
    elif inspect.isclass(thing) or inspect.ismodule(thing):
        named = [*vars(thing).values()]
    elif inspect.isfunction(thing):
        words = {*words_in(thing.__code__)}
        forks = "fork" in thing.__code__.co_names or any("os.fork()" in word for word in words)
        if forks or words & ABOUT_MEMORY:
            return True
        named = [thing.__globals__.get(word) for word in words]
        named += [cell.cell_contents for cell in thing.__closure__ or ()]
        named.append(getattr(thing, "__wrapped__", None))
    else:
        return False
    return any(is_unfit(one, seen) for one in named)


@pytest.hookimpl(tryfirst=True)  # Before `-m sanitized` looks for the marker.
def pytest_collection_modifyitems(config, items):
    kept, deselected = [], []
    for item in items:
        parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
        unfit = any(is_unfit(one, set()) for one in (item.function, *parameters))
        is_over_tls = any(isinstance(one, str) and one == "tls" for one in parameters)
        unfit = unfit or (is_over_tls and item.path.name not in OVER_TLS)
        (deselected if unfit else kept).append(item)
        item.add_marker("sanitized")
    config.hook.pytest_deselected(items=deselected)
    items[:] = kept


def take_findings(config):
    texts = []
    for path in config.getoption("findings").iterdir():
        texts.append(path.read_text(errors="replace"))
        path.unlink()
    # It warns when it refuses an absurd size, which the caller then sees as any failed allocation.
    return "\n".join(text for text in texts if "ERROR" in text or "CHECK failed" in text)


@pytest.fixture(autouse=True)
def no_findings(pytestconfig):
    yield
    if findings := take_findings(pytestconfig):
        pytest.fail(findings, pytrace=False)


def pytest_sessionfinish(session):
    if findings := take_findings(session.config):
        print(findings)
        session.exitstatus = pytest.ExitCode.TESTS_FAILED
