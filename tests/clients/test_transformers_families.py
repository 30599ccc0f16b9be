"""apex.fuse on tiny models with random weights. Nothing here needs a download."""

import copy
import importlib
import itertools
import pickle

import pytest
import torch
import transformers
from comparison import assert_as_accurate, flat
from support import HALVES, assert_close, assert_same_bits, distance, exact, output_of
from torch import nn
from torch.overrides import TorchFunctionMode
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM

import apex
from apex._fuse import families

VOCABULARY = 99
DECODER = dict(
    hidden_size=32,
    intermediate_size=48,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    head_dim=8,
)
# Every token visits every expert, so that no rounding changes its route.
EXPERTS = dict(DECODER, num_experts_per_tok=2, experts_implementation="eager")
QWEN_EXPERTS = dict(EXPERTS, num_experts=2, moe_intermediate_size=48)
T5 = dict(d_model=32, d_kv=8, d_ff=48, num_layers=1, num_heads=4, decoder_start_token_id=0)
# A model type: its options, and how many norms it has and how many of them are narrowed.
MODELS = {
    "gpt2": (dict(n_embd=32, n_layer=2, n_head=4, bos_token_id=0, eos_token_id=0), 5, 4),
    "bert": (dict(DECODER, is_decoder=True), 6, 0),
    "llama": (DECODER, 5, 4),
    "mistral": (DECODER, 5, 4),
    "mixtral": (dict(EXPERTS, num_local_experts=2), 5, 2),
    "qwen2": (DECODER, 5, 4),
    "qwen2_moe": (dict(QWEN_EXPERTS, shared_expert_intermediate_size=48), 5, 2),
    "qwen3": (DECODER, 9, 4),
    "qwen3_moe": (QWEN_EXPERTS, 9, 2),
    "gemma": (DECODER, 5, 4),
    "gemma2": (DECODER, 9, 4),
    "gemma3_text": (DECODER, 13, 4),
    "t5": (T5, 7, 5),
    "mt5": (T5, 7, 5),
    "umt5": (T5, 7, 5),
}
each_model = pytest.mark.parametrize("kind", MODELS)


def build(kind, device="cpu"):
    if kind == "t5" and transformers.__version__.startswith("4."):
        pytest.skip("transformers 4 gives T5 our norm by itself")
    options = MODELS[kind][0]
    config = AutoConfig.for_model(kind, vocab_size=VOCABULARY, use_cache=False, **options)
    auto = AutoModelForSeq2SeqLM if options is T5 else AutoModelForCausalLM
    model = auto.from_config(config, attn_implementation="eager")
    with torch.no_grad():
        for param in model.parameters():
            if param.dim() == 1:  # ones and zeros would hide a wrong formula
                param += 0.2 * torch.randn_like(param)
    return model.to(device).eval()


def fused(model):
    model = copy.deepcopy(model)
    apex.fuse(model)
    return model


def batch(device="cpu"):
    tokens = torch.randint(3, VOCABULARY, (3, 16), generator=torch.Generator().manual_seed(0))
    labels = tokens.clone()
    labels[0, 5:9] = -100
    return dict(input_ids=tokens.to(device), labels=labels.to(device))


def run(model, autocast=False):
    """The loss, the logits and all gradients, and the dtype of what each module returned."""
    dtypes = {}
    for name, module in model.named_modules():
        module.register_forward_hook(
            lambda _, args, y, name=name: dtypes.update({name: getattr(y, "dtype", None)})
        )
    with torch.autocast(model.device.type, torch.bfloat16, autocast):
        output = model(**batch(model.device))
    gradients = torch.autograd.grad(output.loss, list(model.parameters()), materialize_grads=True)
    return (output.loss, output.logits, flat(gradients)), dtypes


@pytest.mark.parametrize("name", families.NORMS)
def test_each_norm_class_in_each_pair_of_dtypes(device, name):
    home = families.modeling_module(families.NORMS[name][0])
    if not importlib.util.find_spec(home.rpartition(".")[0]):
        pytest.skip(f"transformers {transformers.__version__} lacks this model")
    kind = getattr(importlib.import_module(home), name, None)
    if getattr(kind, "__module__", None) != home:
        pytest.skip(f"transformers {transformers.__version__} uses another class here")
    variants = [kind(24, eps=0.1)]
    if hasattr(variants[0], "with_scale"):
        variants.append(kind(24, eps=0.1, with_scale=False))
    dtypes = [torch.float32, *HALVES]
    for stock, input_dtype, weight_dtype in itertools.product(variants, dtypes, dtypes):
        for param in stock.parameters():
            nn.init.normal_(param)
        stock.to(device, weight_dtype)
        ours, x = fused(stock), torch.randn(2, 5, 24).to(device, input_dtype)
        assert type(ours) is not kind
        assert isinstance(ours, kind)
        for autocast in (False, True):
            with torch.autocast(device, torch.bfloat16, autocast):
                assert ours(x).dtype == stock(x).dtype, (input_dtype, weight_dtype, autocast)
        # Given fp64, the original rounds nothing to 16 bits, but still computes in fp32.
        assert_close(ours(x), stock.to("cpu", torch.float64)(exact(x)), operations=16)


@each_model
def test_fp32(device, kind):
    stock = build(kind, device)
    model = copy.deepcopy(stock)
    summary = apex.fuse(model)
    assert (len(summary.norms), len(summary.narrowed)) == MODELS[kind][1:]
    assert summary.losses == ([] if stock.config.is_encoder_decoder else [""])
    assert not summary.skipped
    assert str(apex.fuse(model)) == "fused nothing"
    assert_same_bits(model.state_dict(), stock.state_dict())
    for ours, expected in zip(run(model)[0], run(stock)[0], strict=True):
        assert distance(ours, expected) < 1e-5


@each_model
@pytest.mark.parametrize("precision", ["bf16", "autocast"])
def test_16_bits(device, kind, precision):
    autocast = precision == "autocast"
    stock = build(kind, device).to(torch.float32 if autocast else torch.bfloat16)
    model = copy.deepcopy(stock)
    narrowed = apex.fuse(model).narrowed
    truth, _ = run(copy.deepcopy(stock).float())
    (ours, dtypes), (theirs, stock_dtypes) = run(model, autocast), run(stock, autocast)
    assert dtypes == {**stock_dtypes, **dict.fromkeys(narrowed, torch.bfloat16)}
    assert ours[0].dtype == theirs[0].dtype
    if not stock.config.is_encoder_decoder:
        logits, labels = exact(ours[1])[:, :-1], batch()["labels"][:, 1:]
        assert_close(ours[0], nn.functional.cross_entropy(logits.transpose(1, 2), labels))
    for results in zip(ours[1:], theirs[1:], truth[1:], strict=True):
        assert_as_accurate(*results)


class Uses(TorchFunctionMode):
    """Collects the names of all that is done to the watched tensors, or to views of them."""

    def __init__(self):
        super().__init__()
        self.watched, self.names = [], set()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        operands = torch.utils._pytree.tree_leaves((args, kwargs))
        if any(operand is tensor for operand in operands for tensor in self.watched):
            is_attribute = function.__name__ == "__get__"
            self.names.add((function.__self__ if is_attribute else function).__name__)
            if function.__name__ == "view":
                self.watched.append(result)
        return result


@pytest.mark.parametrize("kind", [kind for kind in MODELS if MODELS[kind][2]])
def test_a_narrowed_output_feeds_only_matrix_products(kind):
    model, uses = build(kind).train(), Uses()
    for name in apex.fuse(model).narrowed:
        model.get_submodule(name).register_forward_hook(lambda _, x, y: uses.watched.append(y))
    with uses:
        model(**batch())
    assert uses.names - {"view", "size", "shape", "device"} in ({"linear"}, {"addmm"})


def test_narrows_nothing_beside_an_unknown_consumer_or_in_an_unknown_layer():
    model = build("llama")
    first, second = model.model.layers
    first.mlp = nn.Sequential(first.mlp)
    second.__class__ = type("LlamaDecoderLayer", (type(second),), {})
    assert apex.fuse(model).narrowed == ["model.layers.0.input_layernorm"]


def test_does_not_narrow_a_norm_that_is_also_used_elsewhere():
    model = build("llama")
    model.model.norm = model.model.layers[0].input_layernorm
    assert "model.layers.0.input_layernorm" not in apex.fuse(model).narrowed


def test_leaves_a_subclass_of_a_known_norm_alone():
    model = build("llama")
    model.model.norm = type("LlamaRMSNorm", (type(model.model.norm),), {})(32)
    assert apex.fuse(model).skipped == {"model.norm": "LlamaRMSNorm"}


@pytest.mark.parametrize("option", ["num_items_in_batch", "shift_labels", "ignore_index"])
def test_the_options_of_the_loss(device, option):
    stock, inputs = build("llama", device), batch(device)
    tokens = inputs["input_ids"]
    inputs |= {
        "num_items_in_batch": dict(num_items_in_batch=torch.tensor(7)),
        "shift_labels": dict(shift_labels=tokens.flip(1)),
        "ignore_index": dict(ignore_index=int(tokens[0, 1]), labels=tokens),
    }[option]
    assert distance(fused(stock)(**inputs).loss, stock(**inputs).loss) < 1e-6


def test_keeps_a_users_loss_and_that_of_other_tasks():
    model = build("llama")
    model.loss_function = max
    classifier = transformers.LlamaForSequenceClassification(model.config)
    assert not apex.fuse(nn.ModuleList([model, classifier])).losses
    assert model.loss_function is max


@pytest.mark.parametrize("kind", ["gpt2", "llama", "gemma", "mt5"])
def test_saving_and_weight_decay_see_no_change(kind, tmp_path):
    stock = build(kind)
    model = fused(stock)
    model.save_pretrained(tmp_path)
    assert_same_bits(type(stock).from_pretrained(tmp_path).state_dict(), stock.state_dict())
    decayed = transformers.Trainer.get_decay_parameter_names
    assert decayed(None, model) == decayed(None, stock)


def test_a_deep_copy_stays_fused():
    model = fused(build("llama"))
    twin = copy.deepcopy(model)
    assert str(apex.fuse(twin)) == "fused nothing"
    assert_same_bits(run(twin, autocast=True), run(model, autocast=True))


def test_a_pickle_loads_in_a_new_process():
    code = """
import pickle, sys, torch
model, inputs = pickle.load(sys.stdin.buffer)
print(type(model.model.norm).__name__, model.loss_function.__name__, model(**inputs).loss.item())
"""
    model = fused(build("llama"))
    output = output_of("-c", code, input=pickle.dumps((model, batch())))
    assert output.split() == ["ApexLlamaRMSNorm", "causal_lm_loss", str(run(model)[0][0].item())]


@pytest.mark.parametrize("kind", ["llama", "gemma"])
def test_compiles_into_one_graph(kind):
    model = fused(build(kind))
    results = []
    for function in (torch.compile(model, fullgraph=True, backend="aot_eager"), model):
        with torch.autocast("cpu", torch.bfloat16):
            loss = function(**batch()).loss
        results.append(flat([loss, *torch.autograd.grad(loss, model.model.norm.weight)]))
    assert distance(*results) < 1e-5


def test_gradient_checkpointing(device):
    model = fused(build("llama", device)).train()
    expected, _ = run(model, autocast=True)
    model.gradient_checkpointing_enable(gradient_checkpointing_kwargs=dict(use_reentrant=False))
    assert distance(run(model, autocast=True)[0][2], expected[2]) < 1e-5
