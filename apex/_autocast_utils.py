from typing import Any

import torch


def _cast_if_autocast_enabled(*args: Any) -> tuple[Any, ...]:
    """Casts floating CUDA tensors, other than fp64 ones, as autocast would. Megatron imports it."""
    if not torch.is_autocast_enabled("cuda"):
        return args
    return tuple(torch.amp.autocast_mode._cast(args, "cuda", torch.get_autocast_dtype("cuda")))
