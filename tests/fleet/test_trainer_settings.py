"""What the callbacks make of a Trainer's settings, and the peft folder, on one node in this process."""

from pathlib import Path

import pytest
import torch
from safetensors.numpy import load_file
from torch import nn
from torch.utils.data import DataLoader

import gossipfl
from gossipfl.adapters.factory import adapt
from gossipfl.adapters.portable.sharing import Sharing

pytestmark = pytest.mark.slow
TOKENS = [{"input_ids": torch.arange(8), "labels": torch.arange(8)}] * 16


def fit(network=None, callback=None, **settings):
    """Returns the Trainer, and the epoch and the limit that each step has read."""
    import lightning

    class Module(lightning.LightningModule):
        def training_step(self, batch):
            read.append((self.current_epoch, self.trainer.max_epochs))
            return self.network(batch).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    module, read = Module(), []
    module.network = network or nn.Linear(8, 2)
    quiet = dict.fromkeys(
        ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
    )
    callbacks = [gossipfl.lightning_callback(no_mdns=True, **(callback or {}))]
    trainer = lightning.Trainer(callbacks=callbacks, accelerator="cpu", **quiet, **settings)
    trainer.fit(module, DataLoader(torch.ones(60, 8), 8))
    return trainer, read


def gpt():
    import transformers

    torch.manual_seed(0)
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=8, n_embd=8, n_layer=1, n_head=1))


def test_a_module_reads_the_users_max_epochs_until_a_fast_node_passes_it(fleet):
    trainer, read = fit(max_epochs=2, callback={"samples": 120})  # as if it did a slow peer's share too
    assert sorted(set(read)) == [(0, 2), (1, 2), (2, 3), (3, 4)] and trainer.max_epochs == 2


@pytest.mark.parametrize("limit", [{"max_epochs": 3}, {"max_steps": 6}])
def test_limit_train_batches_shortens_the_budget(fleet, limit):
    assert fit(limit_train_batches=2, **limit)[0].global_step == 6


def test_fast_dev_run_takes_its_steps_and_joins_no_fleet(fleet):
    assert fit(fast_dev_run=2)[0].global_step == 2 and not Path("runs").exists()


def test_a_peft_model_inside_a_lightning_module_shares_and_writes_only_its_adapter(fleet, capfd):
    import peft

    lora = peft.get_peft_model(nn.Sequential(nn.Linear(8, 2)), peft.LoraConfig(target_modules=["0"], r=2))
    fit(nn.Sequential(lora, nn.Linear(2, 2, bias=False)), max_epochs=1)
    assert not any("base_layer" in name for name in load_file(f"runs/{fleet}/model.safetensors"))
    assert len(load_file(f"runs/{fleet}/adapter/adapter_model.safetensors")) == 2
    assert 'lacks trained tensors: "network.1.weight". ' in capfd.readouterr().err


def test_the_peft_folder_holds_embeddings_only_if_they_are_trained():
    import peft

    for trained in (False, True):
        model = peft.get_peft_model(gpt(), peft.LoraConfig(target_modules=["c_attn"], fan_in_fan_out=True))
        embeddings = model.get_input_embeddings().weight.requires_grad_(trained)
        adapter = adapt(model, None, Sharing("trainable"))
        embeddings.data += trained
        assert adapter.after_version(Path("adapter")) == ""
        assert any("wte" in name for name in load_file("adapter/adapter_model.safetensors")) == trained
        assert gossipfl.verify_model_sync(peft.PeftModel.from_pretrained(gpt(), "adapter"), model)


def test_any_scheduler_of_hugging_faces_trainer_follows_the_fleet_and_its_figures_stay_true(fleet):
    import transformers

    model = gpt()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 4)
    rates = []

    class Rates(transformers.TrainerCallback):
        def on_step_begin(self, *_, **__):
            rates.append(optimizer.param_groups[0]["lr"])

    arguments = transformers.TrainingArguments("out", num_train_epochs=2, report_to=[], use_cpu=True)
    callback = gossipfl.transformers_callback(no_mdns=True, samples=32)  # twice its share of steps
    trainer = transformers.Trainer(
        model,
        arguments,
        train_dataset=TOKENS,
        optimizers=(optimizer, scheduler),
        callbacks=[callback, Rates()],
    )
    trainer.evaluate(TOKENS)
    assert arguments.max_steps == -1
    metrics = trainer.train().metrics
    assert len(rates) == 8 and rates == sorted(rates, reverse=True) and rates[-1] < 0.002
    assert metrics["train_samples_per_second"] == pytest.approx(64 / metrics["train_runtime"], rel=0.01)
    assert arguments.max_steps == -1 and type(scheduler) is torch.optim.lr_scheduler.CosineAnnealingLR
