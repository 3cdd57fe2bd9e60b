"""A node that trains with Hugging Face's Trainer and LoRA, or with Lightning. It prints what it ends with."""

import json
import sys
import time
from pathlib import Path

import torch

import gossipfl

kind, seed, pause = sys.argv[1], int(sys.argv[2]), float(sys.argv[3])
rows = torch.randint(32, (64, 8), generator=torch.Generator().manual_seed(seed))
rates = []


def note_step(optimizer):
    time.sleep(pause)
    rates.append(optimizer.param_groups[0]["lr"])


def with_transformers():
    import peft
    import transformers

    def base():
        torch.manual_seed(0)
        return transformers.GPT2LMHeadModel(
            transformers.GPT2Config(vocab_size=32, n_embd=16, n_layer=1, n_head=2)
        )

    class Pace(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *_, optimizer, **__):
            note_step(optimizer)

    model = base()
    torch.manual_seed(seed)
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True))
    arguments = transformers.TrainingArguments(
        "out",
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        num_train_epochs=16,
        learning_rate=0.01,
        logging_steps=4,
        save_steps=8,
        report_to=[],
        disable_tqdm=True,
    )
    data = [{"input_ids": row, "labels": row} for row in rows]
    callbacks = [gossipfl.transformers_callback(), Pace()]
    trainer = transformers.Trainer(model, arguments, train_dataset=data, callbacks=callbacks)
    trainer.train(resume_from_checkpoint=any(Path("out").glob("checkpoint-*/trainer_state.json")) or None)
    assert arguments.max_steps == -1
    for folder in (f"out/checkpoint-{trainer.state.global_step}", *Path("runs").glob("*/adapter")):
        assert gossipfl.verify_model_sync(peft.PeftModel.from_pretrained(base(), folder), model), folder
    return {name: tensor for name, tensor in model.named_parameters() if tensor.requires_grad}


def with_lightning():
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(8, 1)

        def training_step(self, batch):
            loss = (self.layer(batch / 32) - 1).square().mean()
            self.log("grad_norm", loss)
            return loss

        def on_before_optimizer_step(self, optimizer):
            note_step(optimizer)

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), 0.01)
            schedule = torch.optim.lr_scheduler.CosineAnnealingLR(
                optimizer, self.trainer.estimated_stepping_batches
            )
            return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    model, last = Module(), Path("out/last.ckpt")
    saving = lightning.pytorch.callbacks.ModelCheckpoint("out", save_last=True, every_n_train_steps=7)
    trainer = lightning.Trainer(
        max_epochs=16,
        accumulate_grad_batches=2,
        log_every_n_steps=4,
        enable_progress_bar=False,
        logger=False,
        callbacks=[gossipfl.lightning_callback(), saving],
    )
    trainer.fit(model, torch.utils.data.DataLoader(rows, 4), ckpt_path=last if last.exists() else None)
    assert trainer.max_epochs == 16
    assert gossipfl.verify_model_sync(torch.load(last, weights_only=False)["state_dict"], model)
    return model


shared = with_transformers() if kind == "transformers" else with_lightning()
assert gossipfl.verify_model_sync(shared, next(Path("runs").iterdir()))
print(json.dumps(rates))
