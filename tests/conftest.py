import gc
import os
import tempfile
from pathlib import Path

import pytest

# Tests run side by side, and OpenMP threads that outnumber the cores spin for seconds.
os.environ.setdefault("OMP_NUM_THREADS", "1")

pytest_plugins = ["standin.plugin"]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if (usual := item.get_closest_marker("usual")) and item.callspec.id not in usual.args:
            item.add_marker(pytest.mark.long)


def pytest_collection_finish():
    """Spares the garbage collector from visiting torch's and transformers' objects again."""
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.fixture(autouse=True)
def distributions_validate():
    """Any test that calls `torch.compile` switches this off for the whole process."""
    from torch.distributions import Distribution  # Once the threads are set.

    Distribution.set_default_validate_args(True)


@pytest.fixture(autouse=True, scope="session")
def caches_outside_home(tmp_path_factory):
    """Data starts afresh. Kernels are slow to build and never stale, so test runs share them."""
    folder = tmp_path_factory.mktemp("cache")
    kernels = Path(tempfile.gettempdir(), f"fntrainer-tests-{os.getuid()}")
    kernels.mkdir(0o700, exist_ok=True)
    (folder / "compiled").symlink_to(kernels)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FNTRAINER_CACHE", str(folder))
        # Tests replace parts of passes, which no key shows. Those of that cache undo this.
        patch.setattr("fntrainer._jit.history.cacheable", lambda steps: [False] * len(steps))
        yield
