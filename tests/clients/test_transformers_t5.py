"""transformers 4 gives T5 our FusedRMSNorm whenever apex imports. This downloads T5 small."""

import pytest
import torch
import transformers
from comparison import assert_as_accurate
from transformers import AutoTokenizer, T5ForConditionalGeneration
from transformers.models.mt5.modeling_mt5 import MT5LayerNorm
from transformers.models.t5 import modeling_t5

from apex.normalization import FusedRMSNorm

MODEL = "google-t5/t5-small"

pytestmark = pytest.mark.skipif(
    not transformers.__version__.startswith("4."), reason="only transformers 4 swaps T5's norm"
)


def test_fp16(device, monkeypatch):
    def load(dtype):
        return T5ForConditionalGeneration.from_pretrained(MODEL, dtype=dtype).to(device)

    ours = load(torch.float16)
    # The swap leaves no name for T5's own class, but mT5 has the same one.
    monkeypatch.setattr(modeling_t5, "T5LayerNorm", MT5LayerNorm)
    stock, truth = load(torch.float16), load(torch.float32)
    norm, seen = ours.encoder.final_layer_norm, set()
    assert type(norm) is FusedRMSNorm
    assert type(stock.encoder.final_layer_norm) is MT5LayerNorm
    norm.register_forward_hook(lambda _, args, y: seen.add((args[0].dtype, y.dtype)))

    tokenizer, german = AutoTokenizer.from_pretrained(MODEL), "Das Haus ist wunderbar."
    text = "translate English to German: The house is wonderful."
    inputs = tokenizer(text, text_target="Der Garten ist klein.", return_tensors="pt").to(device)
    results = []
    for model in (ours, stock, truth):
        output = model(**inputs)
        output.loss.backward()
        assert all(param.grad.isfinite().all() for param in model.parameters())
        # Gradients further back are erratic in fp16: stock's own error runs from 0.5% to 15%.
        results.append((output.logits, model.decoder.final_layer_norm.weight.grad))
        tokens = model.generate(inputs["input_ids"], max_new_tokens=10)
        assert tokenizer.decode(tokens[0], skip_special_tokens=True) == german
    assert seen == {(torch.float32, torch.float16)}
    for triple in zip(*results, strict=True):
        assert_as_accurate(*triple)
