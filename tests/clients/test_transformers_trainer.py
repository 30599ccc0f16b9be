"""Trainer fine-tunes DistilGPT2 on the CPU. The first run downloads it."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from comparison import flat
from support import assert_same_bits, distance
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import apex
from apex.optimizers import FusedAdam, FusedAdamW

MODEL = "distilbert/distilgpt2"
LEARNING_RATE = 1e-4


@pytest.fixture(scope="module", autouse=True)
def accurate_stock_loss():
    """Over 50,257 classes, the error of torch's fp32 loss would hide one 100 times our own."""
    stock_loss = F.cross_entropy
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(F, "cross_entropy", lambda x, y, **k: stock_loss(x.double(), y, **k).float())
        yield


def examples():
    """Of unequal lengths, so that the count of tokens across accumulated batches matters."""
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    texts = [f"Kernel {n} reads" + " each byte," * (n % 3 + 1) + " and stops." for n in range(8)]
    return [{"input_ids": ids, "labels": ids} for ids in tokenizer(texts)["input_ids"]]


def train(folder, fuse=False, optimizer=None, resume=None, **arguments):
    """Returns the trainer, and its loss and gradient norm at each step."""
    model = AutoModelForCausalLM.from_pretrained(MODEL)
    if fuse:
        summary = str(apex.fuse(model))
        assert summary == "fused 13 LayerNorm (12 narrowed under autocast) and the loss"
    defaults = dict(optim="adamw_torch", save_strategy="no")
    arguments = TrainingArguments(
        str(folder),
        use_cpu=True,
        max_steps=4,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=2,
        learning_rate=LEARNING_RATE,
        weight_decay=0.1,
        logging_steps=1,
        report_to=[],
        disable_tqdm=True,
        **defaults | arguments,
    )
    trainer = Trainer(
        model,
        arguments,
        train_dataset=examples(),
        optimizer_cls_and_kwargs=optimizer and (optimizer, dict(lr=LEARNING_RATE)),
    )
    trainer.train(resume_from_checkpoint=resume and str(folder / resume))
    log = [(step["loss"], step["grad_norm"]) for step in trainer.state.log_history[:-1]]
    return trainer, torch.tensor(log)


def change(trainer):
    return flat(trainer.model.parameters()) - flat(
        AutoModelForCausalLM.from_pretrained(MODEL).parameters()
    )


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    trainer, log = train(tmp_path_factory.mktemp("stock"))
    assert log[-1, 0] < log[0, 0]
    return change(trainer), log


def assert_follows(trainer, log, stock):
    torch.testing.assert_close(log, stock[1], rtol=1e-5, atol=0)
    # Adam moves a weight whose gradient is only rounding noise as far as any other.
    assert distance(change(trainer), stock[0]) < 1e-3


def test_fine_tunes_as_torch_does_and_resumes_exactly(stock, tmp_path):
    ours = dict(fuse=True, optimizer=FusedAdamW)
    trainer, log = train(tmp_path, **ours, save_strategy="steps", save_steps=2)
    assert type(trainer.optimizer.optimizer) is FusedAdamW
    assert_follows(trainer, log, stock)
    resumed, _ = train(tmp_path, **ours, resume="checkpoint-2")
    assert_same_bits(resumed.model.state_dict(), trainer.model.state_dict())


@pytest.mark.skipif(
    not transformers.__version__.startswith("4."), reason="an option of transformers 4 only"
)
def test_adamw_apex_fused(stock, tmp_path):
    trainer, log = train(tmp_path, optim="adamw_apex_fused")
    assert type(trainer.optimizer.optimizer) is FusedAdam
    assert_follows(trainer, log, stock)
