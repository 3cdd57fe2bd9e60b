"""LoRA on one text, as a user would write it: it takes MODEL TEXT STEPS, and perhaps `alone`."""

from __future__ import annotations

import argparse
import ast
import contextlib
import json
import math
import os
import sys
from pathlib import Path
from pydoc_data.topics import topics
from typing import Iterator

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import gossipfl
from benchmarks.usage import peak_bytes
from gossipfl.adapters.portable.batches import lr_factor

LENGTH, BATCH, HELD_OUT, RATE = 48, 4, 24, 2e-3
TEXTS = {
    "prose": " ".join(" ".join(topics.values()).split())[:150_000],
    "code": "".join(Path(module.__file__).read_text() for module in (argparse, ast))[:150_000],
}


def main(name: str, text: str, steps: int, *, alone: bool) -> None:
    tokenizer = AutoTokenizer.from_pretrained(name)
    shuffled = {}
    for key, each in TEXTS.items():
        tokens = torch.tensor(tokenizer(each, verbose=False)["input_ids"])
        pieces = tokens[: len(tokens) // LENGTH * LENGTH].view(-1, LENGTH)
        shuffled[key] = pieces[torch.randperm(len(pieces), generator=torch.Generator().manual_seed(0))]
    batches = shuffled[text][HELD_OUT:][: steps * BATCH].split(BATCH)
    torch.manual_seed(0)
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(name), LoraConfig(r=8, task_type="CAUSAL_LM"))
    trained = [each for each in model.parameters() if each.requires_grad]
    optimizer = torch.optim.AdamW(trained, RATE)

    def on_schedule() -> Iterator[torch.Tensor]:
        for index, batch in enumerate(batches):
            optimizer.param_groups[0]["lr"] = RATE * lr_factor(index / len(batches), index)
            yield batch

    with contextlib.ExitStack() as stack:
        if not alone:
            joining = gossipfl.join(
                model, optimizer, samples=BATCH * len(batches), epochs=1, share="trainable"
            )
            node = stack.enter_context(joining)
        for batch in on_schedule() if alone else node.batches(batches):
            optimizer.zero_grad()
            model(batch, labels=batch).loss.backward()
            optimizer.step()
    figures = {"peak": peak_bytes(os.getpid()), "adapter": 4 * sum(each.numel() for each in trained)}
    model.eval()
    with torch.no_grad():
        for key, pieces in shuffled.items():
            losses = [float(model(batch, labels=batch).loss) for batch in pieces[:HELD_OUT].split(BATCH)]
            figures[key] = math.exp(sum(losses) / len(losses))
    print(json.dumps(figures))


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]), alone=sys.argv[4:] == ["alone"])
