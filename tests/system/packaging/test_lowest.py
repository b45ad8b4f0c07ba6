"""The lowest versions that pyproject.toml allows: of the build's tools, and of what we import."""

import pytest
from support.installs import BUILD, PROJECT, SECONDS, Installation, make_with_conda, python_of

pytestmark = [pytest.mark.wheel, pytest.mark.timeout(SECONDS)]

# The other extras are large. docs/maintainers/releasing.md says how each is checked.
EXTRAS = ("params", "redis")


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    make_with_conda("build-lowest")
    (wheel,) = BUILD.glob("lowest/*.whl")
    declared = [*PROJECT["project"]["dependencies"]]
    for extra in EXTRAS:
        declared += PROJECT["project"]["optional-dependencies"][extra]
    assert all(">=" in one for one in declared)
    pins = [one.replace(">=", "==") for one in declared]
    folder = tmp_path_factory.mktemp("lowest")
    # Or a wheel that pip once compiled and cached would hide that a version has none.
    published = "--only-binary=:all:"
    return Installation(python_of("3.11", "conda-forge"), folder, published, wheel, *pins)


def test_jobs_run(installed):
    installed.check()


def test_our_tests_of_what_uses_them_pass(installed):
    installed.run_our_tests(
        "tests/bootstrap/stores/test_stores.py",
        "tests/core/values",
        "--ignore-glob=*/test_real_*",
        "tests/patterns/params/test_files.py",
        "tests/tools/launch/test_torchrun_options.py",
        *("-k", "not attach and not tcp"),
    )
