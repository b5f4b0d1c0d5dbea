"""Every private torch name that the project uses, so that a torch upgrade touches one file."""

from typing import Any

import torch.utils._pytree


def pytree_node(cls: type) -> Any:
    return torch.utils._pytree.SUPPORTED_NODES.get(cls)
