"""Assertions that several test files share."""

import codecs

import torch

import fntrainer as ft


def assert_trees_close(actual, expected, tol=1e-12):
    """Equal structures, shapes and dtypes, and every element within `tol * (1 + |expected|)`."""
    found, wanted = ft.tree.structure(actual), ft.tree.structure(expected)
    assert found == wanted, f"the structures differ:\n  {found}\n  {wanted}"
    for (path, a), b in zip(
        ft.tree.leaves_with_path(actual), ft.tree.leaves(expected), strict=True
    ):
        name = f"leaf {path or '(root)'}"
        if not isinstance(b, torch.Tensor):
            assert not isinstance(a, torch.Tensor) and a == b, f"{name}: {a!r} is not {b!r}"
            continue
        assert isinstance(a, torch.Tensor), f"{name}: {a!r} is not a tensor"
        slack = tol if b.is_floating_point() or b.is_complex() else 0
        torch.testing.assert_close(
            a, b, rtol=slack, atol=slack, equal_nan=True, msg=lambda text, n=name: f"{n}: {text}"
        )


def randn(*shape, dtype=torch.float64, seed=0):
    """The same values in every run, and other ones for each shape and seed."""
    generator = torch.Generator().manual_seed(hash((*shape, seed)) % 2**31)
    return torch.randn(shape, generator=generator, dtype=torch.float64).to(dtype)


def floats(*shape, seed=0):
    return randn(*shape, dtype=torch.float32, seed=seed)


def eager_jit(fn, *transforms, **options):
    return ft.jit(fn, *transforms, backend="eager", **options)


def assert_jit_matches(fn, *args, tol=1e-12):
    assert_trees_close(eager_jit(fn)(*args), fn(*args), tol)


# Text to bytes, as editors and spreadsheets save it.
SAVED_AS = {
    "bom": lambda text: codecs.BOM_UTF8 + text.encode(),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "utf16-crlf": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf16-be": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "utf16-no-bom": lambda text: text.encode("utf-16-le"),
    "utf32": lambda text: text.encode("utf-32"),
}
