"""`adapter/`: the folder that `PeftModel.from_pretrained` loads."""

import contextlib
import importlib
import os
import tempfile
from typing import Any, Collection, Dict, List, Set

from gossipfl.adapters.portable.frozen_base import hash_of_entry
from gossipfl.adapters.portable.torch_module import plain_names
from gossipfl.errors import GossipError

_MAX_NAMED_TENSORS = 8


def peft_model_in(module: Any) -> Any:
    """The module itself or the first of its parts that is a peft model in training, or else None."""
    for each in module.modules():
        is_peft = hasattr(each, "peft_config") and hasattr(each, "save_pretrained")
        if is_peft and (each is module or any(tensor.requires_grad for tensor in each.parameters())):
            return each
    return None


class PeftFolder:
    """Writes the peft model in a module, and names what has been trained but has no place in its folder."""

    def __init__(self, module: Any, constant: Collection[str]) -> None:
        """`constant` are the state dict's keys whose buffers are not expected to change."""
        self._module, self._peft = module, peft_model_in(module)
        state = module.state_dict(keep_vars=True)
        self._trainable = {key for key, each in state.items() if getattr(each, "requires_grad", False)}
        self._first_buffers = {
            key: hash_of_entry(key, each)
            for key, each in module.named_buffers()
            if key in state and key not in constant
        }

    def write(self, folder: str) -> str:
        """Returns a warning, if there is one."""
        try:
            os.makedirs(folder, exist_ok=True)
            with tempfile.TemporaryDirectory(prefix=".", dir=folder) as new:
                # Unless it is told, peft asks the model hub whether the embeddings have been resized.
                with_embeddings = not self._embeddings().isdisjoint(self._lacking([]).values())
                self._peft.save_pretrained(new, save_embedding_layers=with_embeddings)
                saved: List[str] = []
                for inside, _, files in os.walk(new):
                    target = os.path.join(folder, os.path.relpath(inside, new))
                    os.makedirs(target, exist_ok=True)
                    for name in files:
                        saved += _tensor_names_in(os.path.join(inside, name))
                        os.replace(os.path.join(inside, name), os.path.join(target, name))
        except OSError as error:
            raise GossipError(f"Cannot write the adapter to {folder}: {error.strerror or error}.") from None
        lacking = [f'"{key}"' for key in self._lacking(saved)]
        if not lacking:
            return ""
        more = f" and {len(lacking) - _MAX_NAMED_TENSORS} more" * (len(lacking) > _MAX_NAMED_TENSORS)
        return (
            f"{folder} lacks trained tensors: {', '.join(lacking[:_MAX_NAMED_TENSORS])}{more}. They are in "
            "model.safetensors or private.safetensors. Name their layers in peft's modules_to_save."
        )

    def _lacking(self, saved: Collection[str]) -> Dict[str, int]:
        """By key, the id of each trained tensor that is neither peft's own nor under a `saved` name."""
        inner, names = self._peft.state_dict(keep_vars=True), plain_names(self._peft)
        # peft's own have their adapter's name as a level, and are saved under others.
        held = {
            id(inner[key])
            for key, name in names.items()
            if name in saved or set(name.split(".")) & set(self._peft.peft_config)
        }
        return {
            key: id(each)
            for key, each in self._module.state_dict(keep_vars=True).items()
            if id(each) not in held and self._is_trained(key, each)
        }

    def _is_trained(self, key: str, entry: Any) -> bool:
        if key in self._first_buffers:
            return hash_of_entry(key, entry) != self._first_buffers[key]
        return key in self._trainable or getattr(entry, "requires_grad", False)

    def _embeddings(self) -> Set[int]:
        found: Set[int] = set()
        for getter in ("get_input_embeddings", "get_output_embeddings"):
            with contextlib.suppress(AttributeError, NotImplementedError):
                found.update(map(id, getattr(self._peft, getter)().parameters()))
        return found


def _tensor_names_in(path: str) -> List[str]:
    if not path.endswith(".safetensors"):
        return []
    with importlib.import_module("safetensors").safe_open(path, "pt") as file:  # peft depends on it
        return list(file.keys())
