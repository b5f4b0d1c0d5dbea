"""A recipe's process keeps the pages that a step frees."""

import os
import platform
import subprocess
import sys

import pytest

from fntrainer.recipes.run import heap

COUNT_FAULTS = """
import resource, runpy, sys

runpy.run_path(sys.argv[1])["keep_freed_memory"]()
for _ in range(3):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    activations = [b"x" * 2**22 for _ in range(16)]
    del activations
print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_a_later_step_faults_no_pages_in_unless_the_user_says_otherwise():
    def faults(**variables):
        command = [sys.executable, "-c", COUNT_FAULTS, heap.__file__]
        return int(subprocess.check_output(command, env=os.environ | variables, timeout=60))

    assert faults() < 16 <= faults(MALLOC_TRIM_THRESHOLD_="0")
