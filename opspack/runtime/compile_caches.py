"""Keys torch's compile caches on opspack's sources.

A cached graph holds what was traced from our fake kernels, decompositions and autograd formulas, while its key sees
only the names of the ops. After an upgrade, it would go on computing the old gradient.
"""

from typing import Any

import torch

from opspack.runtime.sources import fingerprint


def tag_with_sources() -> None:
    """From now on, `torch.compiler.config.cache_key_tag` reads as the user's tag followed by ours.

    An assignment would not do: the user's next one would undo it, and in torch 2.14 it holds for one thread only.
    """
    ours = f"+opspack-{fingerprint()}"  # Now, since the files may be upgraded under a running process.

    def read(config: Any) -> str:
        return f"{config.__getattr__('cache_key_tag').removesuffix(ours)}{ours}"

    settings: Any = type(torch.compiler.config)  # Each config module has a class of its own.
    settings.cache_key_tag = property(read)
