"""Primitives for models. They stay whole in the graph until lowering picks a device's kernel."""

from fntrainer.ops import _attention_rules  # noqa: F401  (It registers them.)
from fntrainer.ops._attention import attention

__all__ = ["attention"]
