"""Which classes `fuse` knows. They are listed by name, so that transformers is not imported."""

import functools
import importlib

from torch import nn

from apex._fuse import norms

# A class of transformers: the folder under transformers.models that defines it, and its formula.
NORMS: dict[str, tuple[str, type[norms.TransformersNorm]]] = {
    "LlamaRMSNorm": ("llama", norms.LlamaFormula),
    "Llama4TextRMSNorm": ("llama4", norms.LlamaFormula),
    "MllamaTextRMSNorm": ("mllama", norms.LlamaFormula),
    "MistralRMSNorm": ("mistral", norms.LlamaFormula),
    "Mistral3RMSNorm": ("mistral3", norms.LlamaFormula),
    "Mistral4RMSNorm": ("mistral4", norms.LlamaFormula),
    "MinistralRMSNorm": ("ministral", norms.LlamaFormula),
    "Ministral3RMSNorm": ("ministral3", norms.LlamaFormula),
    "MixtralRMSNorm": ("mixtral", norms.LlamaFormula),
    "Qwen2RMSNorm": ("qwen2", norms.LlamaFormula),
    "Qwen2MoeRMSNorm": ("qwen2_moe", norms.LlamaFormula),
    "Qwen2VLRMSNorm": ("qwen2_vl", norms.LlamaFormula),
    "Qwen2_5_VLRMSNorm": ("qwen2_5_vl", norms.LlamaFormula),
    "Qwen3RMSNorm": ("qwen3", norms.LlamaFormula),
    "Qwen3MoeRMSNorm": ("qwen3_moe", norms.LlamaFormula),
    "Qwen3VLTextRMSNorm": ("qwen3_vl", norms.LlamaFormula),
    "Qwen3VLMoeTextRMSNorm": ("qwen3_vl_moe", norms.LlamaFormula),
    "Qwen3NextRMSNorm": ("qwen3_next", norms.GemmaFormula),
    "Qwen3_5RMSNorm": ("qwen3_5", norms.GemmaFormula),
    "Qwen3_5MoeRMSNorm": ("qwen3_5_moe", norms.GemmaFormula),
    "GemmaRMSNorm": ("gemma", norms.GemmaFormula),
    "Gemma2RMSNorm": ("gemma2", norms.GemmaFormula),
    "Gemma3RMSNorm": ("gemma3", norms.GemmaFormula),
    "Gemma3nRMSNorm": ("gemma3n", norms.Gemma3nFormula),
    "Gemma4RMSNorm": ("gemma4", norms.Gemma3nFormula),
    "T5GemmaRMSNorm": ("t5gemma", norms.GemmaFormula),
    "T5LayerNorm": ("t5", norms.T5Formula),
    "MT5LayerNorm": ("mt5", norms.T5Formula),
    "UMT5LayerNorm": ("umt5", norms.T5Formula),
    "LongT5LayerNorm": ("longt5", norms.T5Formula),
}

_ATTENTION = {"input_layernorm": "self_attn"}
_LLAMA = {**_ATTENTION, "post_attention_layernorm": "mlp"}
_GEMMA2 = {**_ATTENTION, "pre_feedforward_layernorm": "mlp"}
_T5 = {
    "LayerSelfAttention": {"layer_norm": "SelfAttention"},
    "LayerCrossAttention": {"layer_norm": "EncDecAttention"},
    "LayerFF": {"layer_norm": "DenseReluDense"},
}

# A layer of transformers: its folder, and each norm whose output goes to one sibling alone, which
# only multiplies it by matrices. Experts are missing because they sum in their input's dtype, and
# a model's last norm because its output is returned.
LAYERS: dict[str, tuple[str, dict[str, str]]] = {
    "GPT2Block": ("gpt2", {"ln_1": "attn", "ln_2": "mlp"}),
    "LlamaDecoderLayer": ("llama", _LLAMA),
    "MistralDecoderLayer": ("mistral", _LLAMA),
    "MixtralDecoderLayer": ("mixtral", _ATTENTION),
    "Qwen2DecoderLayer": ("qwen2", _LLAMA),
    "Qwen2MoeDecoderLayer": ("qwen2_moe", _ATTENTION),
    "Qwen3DecoderLayer": ("qwen3", _LLAMA),
    "Qwen3MoeDecoderLayer": ("qwen3_moe", _ATTENTION),
    "GemmaDecoderLayer": ("gemma", _LLAMA),
    "Gemma2DecoderLayer": ("gemma2", _GEMMA2),
    "Gemma3DecoderLayer": ("gemma3", _GEMMA2),
    **{t5 + layer: (t5.lower(), _T5[layer]) for t5 in ("T5", "MT5", "UMT5") for layer in _T5},
}

_TORCH_NORMS: dict[type[nn.Module], type[nn.Module]] = {
    nn.LayerNorm: norms.ApexLayerNorm,
    nn.RMSNorm: norms.ApexRMSNorm,
}
_PREFIX = "Apex"


def modeling_module(folder: str) -> str:
    return f"transformers.models.{folder}.modeling_{folder}"


def _is_stock(module: nn.Module, home: str) -> bool:
    """Whether its class is defined in `home`, and nobody has replaced its forward."""
    return "forward" not in vars(module) and (
        type(module).__module__ == getattr(type(module).forward, "__module__", None) == home
    )


@functools.cache
def _subclass(original: type) -> type[nn.Module]:
    """A subclass, since transformers initialises and groups weights by ``isinstance``."""
    _, formula = NORMS[original.__name__]
    return type(_PREFIX + original.__name__, (formula, original), {"__module__": __name__})


def __getattr__(name: str) -> type[nn.Module]:
    """Lets pickle find those subclasses, also in a process that has not made them yet."""
    original = name.removeprefix(_PREFIX)
    if original == name or original not in NORMS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    folder, _ = NORMS[original]
    return _subclass(getattr(importlib.import_module(modeling_module(folder)), original))


def swapped_class(module: nn.Module) -> type[nn.Module] | None:
    """The class that computes the same as `module` with our kernels, if there is one."""
    kind: type = type(module)
    if kind in _TORCH_NORMS and _is_stock(module, kind.__module__):
        return _TORCH_NORMS[kind]
    if kind.__name__ in NORMS and _is_stock(module, modeling_module(NORMS[kind.__name__][0])):
        return _subclass(kind)
    return None


def _feeds_only_matrix_products(layer: nn.Module, child: str) -> bool:
    folder, consumers = LAYERS.get(type(layer).__name__, ("", {}))
    home = modeling_module(folder)
    return (
        child in consumers
        and _is_stock(layer, home)
        and _is_stock(getattr(layer, consumers[child]), home)
    )


def narrowable_norms(model: nn.Module) -> set[nn.Module]:
    """The norms whose output autocast would narrow anyway, in every place where they are used."""
    verdicts: dict[nn.Module, bool] = {}
    for layer in model.modules():
        for name, child in layer._modules.items():
            if child is not None:
                narrowable = _feeds_only_matrix_products(layer, name)
                verdicts[child] = verdicts.get(child, True) and narrowable
    return {module for module, narrowable in verdicts.items() if narrowable}
