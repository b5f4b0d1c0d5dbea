"""Builds the C++ that Inductor writes, several sources to a library, through the disk cache.

Inductor would build each source alone, and parse torch's vector headers for each. That takes
several times as long as the code itself. Here those headers are precompiled once for the machine,
and the cost that remains is shared by a batch.
"""

import contextlib
import ctypes
import functools
import os
import re
import shutil
import tempfile
import weakref
from collections.abc import Hashable, Iterator, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import torch

from fntrainer._files import try_lock
from fntrainer.errors import Error
from fntrainer.runtime.backends import _inductor_api, background, disk_cache
from fntrainer.runtime.backends._inductor_api import Toolchain

_MOST_COMPILERS = 8  # Every rank on a node has its own, and each takes much memory.
# With a core to spare, a batch of the first size is built while Inductor writes the next.
_EARLY_BATCH, _LARGEST_BATCH = 4, 16
_INCLUDE = re.compile(r"^#include\b.*\n", re.M)
_KERNEL_LINKAGE = re.compile(r'extern "C"(?=\s+void\s+(?:cpp_\w+|kernel)\s*\()')
_LARGE_UNIT = 10_000  # gcc inlines less in a file of more instructions than this.

_waiting: list["Code"] = []
_batches: list[Future[None]] = []
_cores: list[int] = []


class Code:
    """One source, which is being built unless the cache has it.

    Args:
        entry: The function of the Python module that the source defines. Without one, it is a
            plain library, whose symbols later libraries can use.
        group: Only sources of one group share a library, since loading it needs all their symbols.
    """

    def __init__(self, source: str, entry: str | None = None, group: Hashable = None) -> None:
        facts = source, _header(), _inductor_api.configuration("cpp."), disk_cache.processor()
        self.source, self.entry, self.name = source, entry, f"code_{disk_cache.digest(*facts)[:40]}"
        self._loaded = load(self.name, entry)
        self._batch: Future[None] | None = None
        self._built: _Scratch | None = None  # This copy serves if the cache cannot keep one.
        if self._loaded is None:
            self._toolchain = _inductor_api.toolchain()
            self._group = self._toolchain, group, entry is None and self.name
            _waiting.append(self)
            full = _EARLY_BATCH if _compilers() > 1 else _LARGEST_BATCH
            alike = [code for code in _waiting if code._group == self._group]
            if entry is None or len(alike) >= full:
                _start(alike)

    def __call__(self, *args: Any) -> Any:
        return self.result()(*args)

    def is_built(self) -> bool:
        return self._loaded is not None or bool(self._batch and self._batch.done())

    def result(self) -> Any:
        """The entry function, or else the library. It waits for the compiler."""
        if self._loaded is None:
            start_all()
            assert self._batch is not None
            self._batch.result()
            assert self._built is not None
            found = load(self.name, self.entry) or _load(self._built.library, self.name, self.entry)
            self._loaded, self._built = found, None
        return self._loaded


class _Scratch:
    """The files of one build, which last as long as this object."""

    def __init__(self) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="fntrainer-"))
        self.source, self.library = self.folder / "kernels.cpp", self.folder / "kernels.so"
        weakref.finalize(self, shutil.rmtree, self.folder, ignore_errors=True)


def load(name: str, entry: str | None) -> Any:
    """What `Code.result` gave for the source of this name, or None if the cache lacks it."""
    library = disk_cache.read("sources", name)
    if library and (path := disk_cache.library_path(library.decode())):
        with contextlib.suppress(OSError, ImportError):  # This system's libraries may be older.
            return _load(path, name, entry)
    return None


def start_all() -> None:
    """Divides the sources that are waiting among the idle compilers."""
    while _waiting:
        alike = [code for code in _waiting if code._group == _waiting[0]._group]
        idle = _compilers() - sum(not batch.done() for batch in _batches)
        count = max(1, min(idle * len(alike) // len(_waiting), len(alike) // 2))
        alike.sort(key=lambda code: len(code.source))
        for index in range(count):
            _start(alike[index::count])


def precompile_headers() -> None:
    """Begins what the first build would otherwise wait for."""
    background.submit(functools.partial(_precompiled, _inductor_api.toolchain()), _compilers())


@contextlib.contextmanager
def using_cores(count: int) -> Iterator[None]:
    """By default, there are as many compilers as the kernels have threads."""
    _cores.append(count)
    try:
        yield
    finally:
        _cores.pop()


def _compilers() -> int:
    return min(_cores[-1] if _cores else torch.get_num_threads(), _MOST_COMPILERS)


def _start(codes: Sequence[Code]) -> None:
    batch = background.submit(functools.partial(_build, codes), _compilers())
    _batches[:] = [*(x for x in _batches if not x.done()), batch]
    for code in codes:
        code._batch = batch
        _waiting.remove(code)


def _build(codes: Sequence[Code]) -> None:
    toolchain = codes[0]._toolchain
    if codes[0].entry:
        unique = {code.name: code for code in codes}.values()
        flags = [*_precompiled(toolchain), f"--param=large-unit-insns={_LARGE_UNIT * len(unique)}"]
        includes = dict.fromkeys(x for code in unique for x in _INCLUDE.findall(code.source))
        with contextlib.suppress(Error):  # Each source is then built as Inductor would build it.
            return _compile("".join([*includes, *map(_in_namespace, unique)]), flags, codes)
    for code in codes:
        _compile(_renamed(code, code.source), [], [code])


def _in_namespace(code: Code) -> str:
    body = _KERNEL_LINKAGE.sub("", _INCLUDE.sub("", code.source))
    return f"namespace {code.name} {{\n{_renamed(code, body)}\n}}\n"


def _renamed(code: Code, source: str) -> str:
    return source.replace(f"PyInit_{code.entry}(", f"PyInit_{code.name}(")


def _compile(text: str, flags: Sequence[str], codes: Sequence[Code]) -> None:
    files = _Scratch()
    files.source.write_text(text)
    command = codes[0]._toolchain.library(files.source.name, files.library.name)
    _run([*command, *flags], files.folder)
    library = disk_cache.write_library(files.library.read_bytes())
    for code in codes:
        code._built = files
        disk_cache.write("sources", code.name, library.encode())


def _precompiled(toolchain: Toolchain) -> list[str]:
    """The flags that bring in the headers. They are too large to keep in the cache folder."""
    header = Path(_inductor_api.scratch_folder(), f"{disk_cache.digest(toolchain, _header())}.h")
    built, partial = header.with_suffix(".h.gch"), header.with_suffix(f".{os.getpid()}.partial")
    try:
        header.parent.mkdir(parents=True, exist_ok=True)
        with header.with_suffix(".lock").open("ab") as lock:
            try_lock(lock, wait=True)
            if not (built.exists() and header.exists()):
                for abandoned in header.parent.glob(f"{header.stem}.*.partial"):
                    abandoned.unlink()
                header.write_text(_header())
                _run(toolchain.header(str(header), str(partial)), header.parent)
                partial.replace(built)
    except (OSError, Error):
        return []
    return ["-include", str(header)]


@functools.cache
def _header() -> str:
    includes = "".join(f"#include <{x}>\n" for x in _inductor_api.HEADERS)
    return includes + Path(__file__).with_name("masks.h").read_text()


def _run(command: Sequence[str], folder: Path) -> None:
    if (output := background.run(command, folder)) is not None:
        raise Error(
            f"The C++ compiler {command[0]} failed on the generated code, and said:",
            output[-3000:],
            'Name another compiler in the CXX environment variable, or pass backend="eager".',
        )


def _load(path: Path, name: str, entry: str | None) -> Any:
    if entry is None:
        return ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)
    return getattr(_inductor_api.load_extension(name, str(path)), entry)
