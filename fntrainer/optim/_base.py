"""The contract that every optimizer keeps."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from fntrainer.optim._leaves import check_shape, is_trainable, map_named


class Update(Protocol):
    def __call__(self, grads: Any, state: Any, /, params: Any = None) -> tuple[Any, Any]: ...


class GradientTransformation(NamedTuple):
    """`init(params) -> state` and `update(grads, state, params) -> (updates, state)`."""

    init: Callable[[Any], Any]
    update: Update


def apply_updates(params: Any, updates: Any) -> Any:
    """`params + updates`, rounded once to each parameter's dtype.

    A leaf that is not floating point, or whose update is None, is returned as it is.
    """

    def add(path: str, param: Any, update: Any) -> Any:
        if update is None or not is_trainable(path, param):
            return param
        check_shape(path, update, "update", param, "parameter")
        return (param + update).to(param.dtype)

    return map_named(add, params=params, updates=updates)
