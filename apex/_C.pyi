from collections.abc import Iterable, Sequence
from typing import TypeAlias

from torch import Tensor, dtype
from torch.optim import Optimizer

from apex._distributed import GradNormGroup

_Lists: TypeAlias = Sequence[Sequence[Tensor]]
_Scalar: TypeAlias = float | Tensor
_Operand: TypeAlias = _Scalar | Iterable[float] | Iterable[Tensor]

has_cuda: bool
BLOCK_SIZE: int

def adam_step(
    optimizer: Optimizer, grad_scale: Tensor | None, found_inf: Tensor | None, /
) -> tuple[Tensor | None, Tensor | None]: ...

adagrad_step = adam_step
lamb_step = adam_step
muon_step = adam_step
novograd_step = adam_step
sgd_step = adam_step

def recode_moments(
    numbers: tuple[Tensor | None, ...],
    codes: tuple[Tensor | None, ...],
    scales: Tensor,
    encode: bool,
    /,
) -> None: ...
def clip_grad_norm_(
    parameters: Iterable[Tensor],
    max_norm: _Scalar,
    norm_type: float,
    error_if_nonfinite: bool,
    group: GradNormGroup,
    /,
) -> Tensor: ...
def norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    shape: Sequence[int],
    eps: float,
    centered: bool,
    zero_centered: bool,
    memory_efficient: bool,
    output_type: dtype,
    /,
) -> list[Tensor]: ...

raw_norm = norm

def raw_norm_backward(
    dy: Tensor,
    dsum: Tensor | None,
    saved: Tensor,
    rstd: Tensor,
    mean: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    shape: Sequence[int],
    eps: float,
    centered: bool,
    zero_centered: bool,
    from_output: bool,
    dx_type: dtype | None,
    second_dx_type: dtype | None,
    needs_dweight: bool,
    needs_dbias: bool,
    /,
) -> list[Tensor]: ...

class NormLayout:
    packs: int
    team_threads: int
    teams_per_block: int
    slices: int
    clustered: bool
    row_blocks: int
    row_spacing: int
    shared_bytes: int
    def first_row_and_step(self, block: int, /) -> tuple[int, int]: ...

def norm_layouts(
    rows: int,
    width: int,
    bytes: int,
    residual: bool,
    multiprocessors: int,
    shared_bytes: int,
    has_clusters: bool,
    /,
) -> tuple[NormLayout, NormLayout]: ...
def tiled_norm_layout(
    rows: int,
    width: int,
    bytes: int,
    backward: bool,
    staged_bytes: int,
    multiprocessors: int,
    shared_bytes: int,
    has_clusters: bool,
    /,
) -> NormLayout | None: ...
def argmax(x: Tensor, dim: int | None, keepdim: bool, least: bool, /) -> Tensor: ...
def dot(x: Tensor, y: Tensor, type: dtype, /) -> Tensor: ...
def smooth_l1(
    input: Tensor, target: Tensor, reduction: int, beta: float, type: dtype, /
) -> Tensor: ...
def cross_entropy(
    input: Tensor, target: Tensor, ignore_index: int, reduction: int, smoothing: float, /
) -> tuple[Tensor, Tensor]: ...

raw_cross_entropy = cross_entropy

def raw_cross_entropy_backward(
    upstream: Tensor,
    input: Tensor,
    target: Tensor,
    log_sum_exp: Tensor,
    ignore_index: int,
    reduction: int,
    smoothing: float,
    /,
) -> Tensor: ...
def foreach_abs_(tensors: Iterable[Tensor], /) -> None: ...
def foreach_add_(tensors: Iterable[Tensor], other: _Operand, alpha: float, /) -> None: ...
def foreach_mul_(tensors: Iterable[Tensor], other: _Operand, /) -> None: ...
def foreach_lerp_(
    tensors: Iterable[Tensor], ends: Iterable[Tensor], weight: _Operand, /
) -> None: ...
def foreach_copy_(
    tensors: Iterable[Tensor], sources: Iterable[Tensor], non_blocking: bool, /
) -> None: ...

foreach_exp_ = foreach_abs_
foreach_sub_ = foreach_add_
foreach_div_ = foreach_mul_
foreach_remainder_ = foreach_mul_

def multi_tensor_scale(
    chunk_size: int, noop_flag: Tensor, tensor_lists: _Lists, scale: _Scalar, /
) -> None: ...
def multi_tensor_axpby(
    chunk_size: int,
    noop_flag: Tensor,
    tensor_lists: _Lists,
    a: float,
    b: float,
    arg_to_check: int,
    /,
) -> None: ...
def multi_tensor_l2norm(
    chunk_size: int, noop_flag: Tensor, tensor_lists: _Lists, per_tensor: bool | None, /
) -> tuple[Tensor, Tensor]: ...
def multi_tensor_l2norm_scale(
    chunk_size: int,
    noop_flag: Tensor,
    tensor_lists: _Lists,
    scale: _Scalar,
    per_tensor: bool | None,
    /,
) -> tuple[Tensor, Tensor]: ...
def multi_tensor_unscale_l2norm(
    chunk_size: int,
    noop_flag: Tensor,
    tensor_lists: _Lists,
    inv_scale: _Scalar,
    per_tensor: bool | None,
    /,
) -> tuple[Tensor, Tensor]: ...
def multi_tensor_adam(
    chunk_size: int,
    noop_flag: Tensor,
    tensor_lists: _Lists,
    lr: _Scalar,
    beta1: float,
    beta2: float,
    eps: float,
    step: _Scalar,
    mode: int,
    bias_correction: int,
    weight_decay: float,
    /,
) -> None: ...
def multi_tensor_adam_capturable(
    chunk_size: int,
    noop_flag: Tensor,
    tensor_lists: _Lists,
    lr: _Scalar,
    beta1: float,
    beta2: float,
    eps: float,
    step: _Scalar,
    mode: int,
    bias_correction: int,
    weight_decay: float,
    inv_scale: _Scalar,
    /,
) -> None: ...
def multi_tensor_adagrad(
    chunk_size: int,
    noop_flag: Tensor,
    tensor_lists: _Lists,
    lr: _Scalar,
    eps: float,
    mode: int,
    weight_decay: float,
    /,
) -> None: ...
def multi_tensor_sgd(
    chunk_size: int,
    noop_flag: Tensor,
    tensor_lists: _Lists,
    weight_decay: float,
    momentum: float,
    dampening: float,
    lr: _Scalar,
    nesterov: bool,
    first_run: bool,
    wd_after_momentum: bool,
    scale: _Scalar,
    /,
) -> None: ...
def multi_tensor_novograd(
    chunk_size: int,
    noop_flag: Tensor,
    tensor_lists: _Lists,
    grad_norms: Tensor,
    lr: _Scalar,
    beta1: float,
    beta2: float,
    eps: float,
    step: _Scalar,
    bias_correction: int,
    weight_decay: float,
    grad_averaging: int,
    mode: int,
    norm_type: int,
    /,
) -> None: ...
def multi_tensor_lamb(
    chunk_size: int,
    noop_flag: Tensor,
    tensor_lists: _Lists,
    lr: _Scalar,
    beta1: float,
    beta2: float,
    eps: float,
    step: _Scalar,
    bias_correction: int,
    weight_decay: float,
    grad_averaging: int,
    mode: int,
    global_grad_norm: _Scalar,
    max_grad_norm: _Scalar,
    use_nvlamb: bool | None,
    /,
) -> None: ...
def multi_tensor_lamb_mp(
    chunk_size: int,
    noop_flag: Tensor,
    tensor_lists: _Lists,
    lr: _Scalar,
    beta1: float,
    beta2: float,
    eps: float,
    step: _Scalar,
    bias_correction: int,
    weight_decay: float,
    grad_averaging: int,
    mode: int,
    global_grad_norm: _Scalar,
    max_grad_norm: _Scalar,
    use_nvlamb: bool | None,
    found_inf: Tensor,
    inv_scale: _Scalar,
    /,
) -> None: ...

multi_tensor_adam_capturable_master = multi_tensor_adam_capturable
multi_tensor_l2norm_mp = multi_tensor_l2norm

def update_scale_hysteresis(
    current_scale: Tensor,
    growth_tracker: Tensor,
    hysteresis_tracker: Tensor,
    found_inf: _Scalar,
    growth_factor: float,
    backoff_factor: float,
    growth_interval: int,
    hysteresis: int,
    /,
) -> Tensor: ...
