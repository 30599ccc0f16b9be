from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from torch import Tensor

Result = TypeVar("Result")


class MultiTensorApply:
    """Calls an ``amp_C`` function, or anything with its signature, on lists of tensors."""

    available = True
    warned = False

    def __init__(self, chunk_size: int) -> None:
        self.chunk_size = chunk_size

    def check_avail(self) -> None:
        """Never raises: ``apex`` cannot be imported without its kernels."""

    def __call__(
        self,
        op: Callable[..., Result],
        noop_flag_buffer: Tensor,
        tensor_lists: Sequence[Sequence[Tensor]],
        *args: Any,
    ) -> Result:
        return op(self.chunk_size, noop_flag_buffer, tensor_lists, *args)
