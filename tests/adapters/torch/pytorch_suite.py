"""Runs the distributed tests that ship in torch's wheel, and prints each one's outcome as JSON.

python pytorch_suite.py BACKEND WORLD_SIZE [TEST ...]
"""

import json
import multiprocessing
import os
import sys
import unittest
from concurrent.futures import ProcessPoolExecutor

BACKEND, WORLD_SIZE, *CHOSEN = sys.argv[1:]
# Torch's module reads these while it is imported. Only its CPU tests are wanted.
os.environ.update(BACKEND=BACKEND, WORLD_SIZE=WORLD_SIZE, CUDA_VISIBLE_DEVICES="")
sys.argv[1:] = []


def define_tests():
    import torch._dynamo  # noqa: F401  (once here, not in every rank that makes an optimizer)
    from torch.testing._internal.common_distributed import TEST_SKIPS, DistTestCases

    import tensorwire.torch  # noqa: F401

    for feature in ("plugin", "subgroup", "ddp"):
        DistTestCases.backend_feature[feature].add("tensorwire")
    from torch.testing._internal.distributed import distributed_test

    class Tests(distributed_test.TestDistBackend, distributed_test.DistributedTest._DistTestBase):
        def setUp(self):
            super().setUp()
            self._start_processes(multiprocessing.get_context("fork").Process)

        def _barrier(self, wait_for=None, timeout=None):
            super()._barrier(wait_for=wait_for, timeout=120)  # theirs is too short on a busy host

        def _check_return_codes(self, fn, elapsed_time):
            """Torch looks at rank 0 alone for a crash."""
            super()._check_return_codes(fn, elapsed_time)
            allowed = {0, *(skip.exit_code for skip in TEST_SKIPS.values())}
            codes = [process.exitcode for process in self.processes]
            assert set(codes) <= allowed, f"the ranks' exit codes are {codes}"

    return Tests


def outcome(name):
    result = unittest.TestResult()
    unittest.TestSuite([TESTS(name)]).run(result)
    for _, text in result.errors + result.failures:
        return f"failed: {text}"
    for _, reason in result.skipped:
        return f"skipped: {reason}"
    return "passed"


if __name__ == "__main__":
    TESTS = define_tests()
    names = CHOSEN or unittest.defaultTestLoader.getTestCaseNames(TESTS)
    # They spend most of their time asleep between polls, so several run at once.
    with ProcessPoolExecutor(3, multiprocessing.get_context("fork")) as pool:
        print(json.dumps(dict(zip(names, pool.map(outcome, names), strict=True))))
