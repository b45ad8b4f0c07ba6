"""The table through which the native module calls Python."""

import subprocess
import sys
from types import SimpleNamespace

import pytest

from tensorwire import _core
from tensorwire._comm import hooks


@pytest.mark.parametrize("missing", hooks.__all__)
def test_a_table_that_lacks_a_hook_is_refused_at_once(missing):
    others = {name: getattr(hooks, name) for name in hooks.__all__ if name != missing}
    with pytest.raises(AttributeError, match=missing):
        _core.set_hooks(SimpleNamespace(**others))


def test_the_hooks_that_few_programs_need_are_not_imported_with_the_package():
    code = "import sys, tensorwire; print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", code], text=True, timeout=60).split()
    late = [hooks.load_awaiting(), hooks.load_gifts(), hooks.load_staging()]
    assert not {"asyncio", *(module.__name__ for module in late)} & set(imported)
