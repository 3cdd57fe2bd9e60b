"""Dividing a model into what the fleet averages, and what stays on this device."""

import fnmatch
import json
import os
import tempfile
from typing import Any, Collection, Dict, List, Mapping, NamedTuple, Optional, Set, Tuple

from gossipfl.adapters.portable.arguments import check_no_optimizer
from gossipfl.adapters.portable.arrays import ArraysModel
from gossipfl.adapters.portable.extra_state import ExtraState
from gossipfl.adapters.portable.frozen_base import FrozenBase
from gossipfl.adapters.portable.model import Array, Arrays, Model
from gossipfl.adapters.portable.torch_arrays import is_torch_module, torch
from gossipfl.adapters.portable.torch_module import TorchModel, plain_names
from gossipfl.errors import GossipError, UsageError

PRIVATE_PREFIX, STATE_PREFIX = "private/", "state/"


class Sharing(NamedTuple):
    """The arguments of `join` that say what is shared, as they were given."""

    share: Any = "all"
    private: Any = ()
    state: Any = None


SHARE_ALL = Sharing()


class Unshared:
    """The frozen base, the private tensors and the objects of `state=`. The last two are the local state."""

    def __init__(
        self,
        owner: Any = None,
        base: Optional[FrozenBase] = None,
        private: Optional[Model] = None,
        state: Optional[ExtraState] = None,
    ) -> None:
        self.base_hashes = base.hashes() if base else []
        self.has_local = bool(private or state)
        self._owner, self._base, self._private, self._state = owner, base, private, state

    def local_view(self) -> Tuple[str, Dict[str, Array]]:
        """A JSON outline, and arrays that may share the model's memory. It is taken with each snapshot."""
        if self._base:
            self._base.check()
        outlines, state = self._state.view() if self._state else ({}, {})
        private = self._private.arrays().items() if self._private else ()
        arrays = {PRIVATE_PREFIX + name: array for name, array in private}
        arrays.update({STATE_PREFIX + name: array for name, array in state.items()})
        return json.dumps(outlines) if self.has_local else "", arrays

    def load_local(self, outline: str, arrays: Arrays) -> None:
        private, state = (
            {name[len(prefix) :]: arrays[name] for name in arrays if name.startswith(prefix)}
            for prefix in (PRIVATE_PREFIX, STATE_PREFIX)
        )
        try:
            if self._private:
                for name, shape in self._private.shapes.items():
                    if name not in private or private[name].shape != shape:
                        raise ValueError(f'"{name}" is not stored with the shape {list(shape)}')
                self._private.load(private)
            if self._state and outline:
                self._state.load(json.loads(outline), state)
        except (ValueError, LookupError, TypeError, AttributeError, RuntimeError) as error:
            raise UsageError(
                f"The stored private tensors or state do not fit: {' '.join(str(error).split()):.200}. "
                "Choose another name, or set the stored run aside with --fresh (fresh=True)."
            ) from None

    def load_shared(self, model: Model, arrays: Arrays) -> None:
        if self._state:
            self._state.follow(model.arrays(), arrays)
        model.load(arrays)

    def write_peft_folder(self, folder: str) -> None:
        """What `PeftModel.from_pretrained` loads. It does nothing for another kind of model."""
        if not is_peft_model(self._owner):
            return
        try:
            os.makedirs(folder, exist_ok=True)
            with tempfile.TemporaryDirectory(prefix=".", dir=folder) as new:
                # Unless it is told, peft asks the model hub whether the embeddings have been resized.
                self._owner.save_pretrained(new, save_embedding_layers=False)
                for inside, _, files in os.walk(new):
                    target = os.path.join(folder, os.path.relpath(inside, new))
                    os.makedirs(target, exist_ok=True)
                    for name in files:
                        os.replace(os.path.join(inside, name), os.path.join(target, name))
        except OSError as error:
            raise GossipError(f"Cannot write the adapter to {folder}: {error.strerror or error}.") from None


def is_peft_model(model: Any) -> bool:
    return hasattr(model, "peft_config") and hasattr(model, "save_pretrained")


def divide_torch(module: Any, optimizer: Any, sharing: Sharing) -> Tuple[TorchModel, Unshared]:
    if sharing.share not in ("all", "trainable"):
        raise UsageError(f'share must be "all" or "trainable", not {sharing.share!r:.60}.')
    if sharing == SHARE_ALL:
        return TorchModel(module, optimizer), Unshared(module)
    state, names = module.state_dict(keep_vars=True), plain_names(module)
    entries = {name: state[key] for key, name in names.items()}
    frozen = {names[key] for key in _frozen_keys(module, state)} if sharing.share == "trainable" else set()
    private = _private_names(sharing.private, entries) - frozen
    shared = TorchModel(module, optimizer, entries.keys() - frozen - private)
    if not shared.shapes:
        raise UsageError("Every tensor is frozen or private, so there is nothing to share.")
    parameters = [(names.get(key, key), each) for key, each in module.named_parameters()]
    orders = [[name for name, each in parameters if each.requires_grad or whole] for whole in (True, False)]
    return shared, Unshared(
        module,
        FrozenBase({name: entries[name] for name in frozen}) if frozen else None,
        TorchModel(module, None, private) if private else None,
        None if sharing.state is None else ExtraState(sharing.state, shared.arrays(), frozen, orders),
    )


def divide_arrays(arrays: Mapping[str, Array], sharing: Sharing) -> Tuple[ArraysModel, Unshared]:
    if sharing.share != "all":
        raise UsageError("`share` needs a torch.nn.Module. Of a dict, pass only the arrays that you train.")
    private = _private_names(sharing.private, arrays)
    shared = ArraysModel(arrays, arrays.keys() - private)
    return shared, Unshared(
        private=ArraysModel(arrays, private) if private else None,
        state=None if sharing.state is None else ExtraState(sharing.state, shared.arrays(), (), ()),
    )


def check_model_kind(model: Any, optimizer: Any, kinds: str) -> None:
    """Raises UsageError unless it is a torch module, or a dict with no optimizer."""
    if isinstance(model, Mapping):
        check_no_optimizer(optimizer, "a dict")
    elif not is_torch_module(model):
        several = isinstance(model, (list, tuple)) and any(map(is_torch_module, model))
        hint = " Pass several models as one: torch.nn.ModuleList([generator, discriminator])." * several
        raise UsageError(f"The model must be {kinds}, not {type(model).__name__}.{hint}")


def _frozen_keys(module: Any, state: Mapping[str, Any]) -> Collection[str]:
    """A layer's buffers go with its parameters, but running statistics change even in a frozen layer."""
    trained = {key for key, entry in state.items() if getattr(entry, "requires_grad", False)}
    changing = {key.rpartition(".")[0] for key in trained}
    changing.update(
        path for path, layer in module.named_modules() if getattr(layer, "track_running_stats", 0)
    )
    return [
        key
        for key, entry in state.items()
        if key not in trained
        and (isinstance(entry, torch.nn.Parameter) or key.rpartition(".")[0] not in changing)
    ]


def _private_names(patterns: Any, entries: Mapping[str, Any]) -> Set[str]:
    """A pattern names tensors, or the layers that hold them. A tied tensor is private under all its names."""
    patterns = [patterns] if isinstance(patterns, str) else patterns or ()
    if not (isinstance(patterns, (list, tuple, set)) and all(isinstance(each, str) for each in patterns)):
        raise UsageError(f'private must be a list of patterns such as ["head.*"], not {patterns!r:.60}.')
    names = [name for name in entries if isinstance(name, str)]
    found: List[str] = []
    for pattern in patterns:
        matches = [
            name for name in names if any(fnmatch.fnmatchcase(name, pattern + end) for end in ("", ".*"))
        ]
        if not matches:
            some = ", ".join(
                f'"{name}"' for name in (names if len(names) <= 8 else [*names[:4], *names[-4:]])
            )
            raise UsageError(f'The private pattern "{pattern:.60}" matches no tensor. The model has {some}.')
        found += matches
    tied = {id(entries[name]) for name in found}
    return {name for name in names if id(entries[name]) in tied}
