"""The manual's samples that import transformers. The first run downloads DistilGPT2."""

import torch
from test_docs import each_sample
from transformers import GPT2Config, GPT2LMHeadModel

from apex.optimizers import FusedAdamW


@each_sample("client")
def test_a_sample_runs(sample, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    model = GPT2LMHeadModel(GPT2Config(vocab_size=64, n_embd=16, n_layer=1, n_head=2))
    dataset = [{"input_ids": ids, "labels": ids} for ids in torch.randint(64, (4, 8)).tolist()]
    names = sample.run(model=model, dataset=dataset)

    if "trainer" in names:
        assert type(names["trainer"].optimizer.optimizer) is FusedAdamW
    output = capsys.readouterr().out.splitlines()
    for line in sample.code.splitlines():
        if line.startswith("print("):
            assert line.partition("  # ")[2] in output
