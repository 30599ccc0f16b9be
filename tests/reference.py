"""The formulas in plain PyTorch, written without regard to speed. Callers pass fp64."""

from collections import defaultdict

import torch


def norm(x, weight, bias, dims, eps, centered):
    dims = tuple(range(-dims, 0))
    if centered:
        x = x - x.mean(dims, keepdim=True)
    y = x / (x.square().mean(dims, keepdim=True) + eps).sqrt()
    y = y if weight is None else y * weight
    return y if bias is None else y + bias


def corrections(options, t):
    return [1 - beta**t if options.get("bias_correction", True) else 1 for beta in options["betas"]]


def adam_update(p, g, state, o):
    (beta1, beta2), (c1, c2) = o["betas"], corrections(o, state["step"])
    decoupled = o.get("adam_w_mode", True)
    g = -g if o.get("maximize") else g
    g = g if decoupled else g + o["weight_decay"] * p
    take = 1 - beta1 if o.get("grad_averaging", True) else 1
    m = state["exp_avg"] = beta1 * state.get("exp_avg", 0) + take * g
    v = state["exp_avg_sq"] = beta2 * state.get("exp_avg_sq", 0) + (1 - beta2) * g * g
    if o.get("amsgrad"):
        v = state["max_exp_avg_sq"] = torch.maximum(v, state.get("max_exp_avg_sq", v))
    root = (v / c2 + o["eps"]).sqrt() if o.get("eps_inside_sqrt") else (v / c2).sqrt() + o["eps"]
    return m / c1 / root + (o["weight_decay"] * p if decoupled else 0)


def orthogonalize(x, coefficients=(3.4445, -4.775, 2.0315), steps=5, eps=1e-7):
    """Newton-Schulz acts on the singular values alone."""
    left, values, right = torch.linalg.svd(x / x.norm().clamp(min=eps), full_matrices=False)
    for _ in range(steps):
        values = sum(c * values**power for c, power in zip(coefficients, (1, 3, 5), strict=True))
    return left * values @ right


def muon_update(p, g, state, o):
    if not o.get("use_muon", True):
        return adam_update(p, g, state, {"betas": (0.9, 0.999), "eps": 1e-8, **o})
    momentum, (rows, columns) = o.get("momentum", 0.95), p.shape
    b = state["momentum_buffer"] = momentum * state.get("momentum_buffer", 0) + (1 - momentum) * g
    direction = momentum * b + (1 - momentum) * g if o.get("nesterov", True) else b
    factor = max(1, rows / columns) ** 0.5
    if o.get("adjust_lr_fn") == "match_rms_adamw":
        factor = 0.2 * max(rows, columns) ** 0.5
    iteration = {k: o[f"ns_{k}"] for k in ("coefficients", "steps") if f"ns_{k}" in o}
    return factor * orthogonalize(direction, **iteration) + o["weight_decay"] * p


def adagrad_update(p, g, state, o):
    decoupled = o.get("adagrad_w_mode", False)
    g = g if decoupled else g + o["weight_decay"] * p
    state["sum"] = state.get("sum", 0) + g * g
    return g / (state["sum"].sqrt() + o["eps"]) + (o["weight_decay"] * p if decoupled else 0)


def sgd_update(p, g, state, o):
    after = o.get("wd_after_momentum", False)
    g = g if after else g + o["weight_decay"] * p
    if o["momentum"]:
        b = o["momentum"] * state.get("momentum_buffer", 0) + (1 - o.get("dampening", 0)) * g
        b = state["momentum_buffer"] = g if state["step"] == 1 else b
        g = g + o["momentum"] * b if o.get("nesterov") else b
    return g + o["weight_decay"] * p if after else g


def lamb_update(p, g, state, o):
    u = adam_update(p, g, state, o)
    scaled = (o["weight_decay"] != 0 or o.get("use_nvlamb")) and p.norm() != 0 and u.norm() != 0
    return u * p.norm() / u.norm() if scaled else u


def novograd_update(p, g, state, o):
    (beta1, beta2), (c1, c2) = o["betas"], corrections(o, state["step"])
    l2 = o.get("norm_type", 2) == 2
    now = g.norm() if l2 or g.numel() == 0 else g.abs().max()
    n = now if state["step"] == 1 and not o.get("init_zero") else state.get("exp_avg_sq", 0)
    n = (beta2 * n**2 + (1 - beta2) * now**2).sqrt() if l2 else beta2 * n + (1 - beta2) * now
    state["exp_avg_sq"] = n
    d = n / c2**0.5 + o["eps"]
    inside = o.get("reg_inside_moment", False)
    take = 1 - beta1 if o.get("grad_averaging", True) else 1
    g = g / d + o["weight_decay"] * p if inside else g
    m = state["exp_avg"] = beta1 * state.get("exp_avg", 0) + take * g
    return m / c1 if inside else m / (c1 * d) + o["weight_decay"] * p


class Optimizer:
    """Clips, then moves each param by lr times `update(p, g, state, options)`."""

    def __init__(self, update, options):
        self.update = update
        self.options = options
        self.param_groups = []
        self.state = defaultdict(dict)

    def step(self):
        pairs = [(p, g) for g in self.param_groups for p in g["params"] if p.grad is not None]
        self.grad_norm = torch.tensor(
            sum(float(p.grad.square().sum()) for p, _ in pairs), dtype=float
        ).sqrt()
        factor, limit = 1, self.options.get("max_grad_norm")
        if limit is not None:
            if not self.grad_norm.isfinite():
                return
            margin = 0 if self.update is lamb_update else 1e-6
            factor = min(1, limit / (self.grad_norm + margin))
        for p, group in pairs:
            options = {**self.options, **group}
            state = self.state[p]
            state["step"] = state.get("step", 0) + 1
            p -= options["lr"] * self.update(p, p.grad * factor, state, options)
