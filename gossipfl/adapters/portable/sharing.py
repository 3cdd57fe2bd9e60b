"""Dividing a model into what the fleet averages, and what stays on this device."""

import fnmatch
import json
from typing import Any, Collection, Dict, List, Mapping, NamedTuple, Optional, Set, Tuple

from gossipfl.adapters.portable.arguments import check_no_optimizer
from gossipfl.adapters.portable.arrays import ArraysModel
from gossipfl.adapters.portable.extra_state import ExtraState
from gossipfl.adapters.portable.frozen_base import FrozenBase
from gossipfl.adapters.portable.model import Array, Arrays, Model
from gossipfl.adapters.portable.peft_folder import PeftFolder, peft_model_in
from gossipfl.adapters.portable.torch_arrays import is_torch_module, torch
from gossipfl.adapters.portable.torch_module import TorchModel, plain_names
from gossipfl.errors import UsageError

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
        peft: Optional[PeftFolder] = None,
        base: Optional[FrozenBase] = None,
        private: Optional[Model] = None,
        state: Optional[ExtraState] = None,
    ) -> None:
        self.base_hashes = base.hashes() if base else []
        self.has_local = bool(private or state)
        self._peft, self._base, self._private, self._state = peft, base, private, state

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

    def after_version(self, peft_folder: str) -> str:
        """Writes a peft model's folder, and checks the whole base. Returns a warning, if there is one."""
        warning = self._peft.write(peft_folder) if self._peft else ""
        if self._base:
            self._base.check(every_value=True)
        return warning


def divide_torch(module: Any, optimizer: Any, sharing: Sharing) -> Tuple[TorchModel, Unshared]:
    if sharing.share not in ("all", "trainable"):
        raise UsageError(f'share must be "all" or "trainable", not {sharing.share!r:.60}.')
    if sharing == SHARE_ALL:
        return TorchModel(module, optimizer), Unshared(_peft_folder(module))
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
        _peft_folder(module),
        FrozenBase(module, {name: key for key, name in names.items() if name in frozen}) if frozen else None,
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


def _peft_folder(module: Any) -> Optional[PeftFolder]:
    if peft_model_in(module) is None:
        return None
    return PeftFolder(module, set(_frozen_keys(module, module.state_dict(keep_vars=True))))


def _frozen_keys(module: Any, state: Mapping[str, Any]) -> Collection[str]:
    """A layer's buffers are frozen with its weights, unless they are running statistics.

    A layer with no weights, such as a normaliser or a codebook, is likely to learn in its buffers.
    """
    trained = {key for key, entry in state.items() if getattr(entry, "requires_grad", False)}
    changing = {key.rpartition(".")[0] for key in trained}
    changing.update(
        path for path, layer in module.named_modules() if getattr(layer, "track_running_stats", 0)
    )
    with_weights = {key.rpartition(".")[0] for key, entry in state.items() if _is_weight(entry)}
    parameters = {key for key, entry in state.items() if isinstance(entry, torch.nn.Parameter)}
    buffers = set(map(id, module.buffers()))

    def is_frozen(key: str) -> bool:
        layer = key.rpartition(".")[0]
        if key in parameters:
            return key not in trained
        return layer not in changing and (layer in with_weights or id(state[key]) not in buffers)

    return list(filter(is_frozen, state))


def _is_weight(entry: Any) -> bool:
    """Quantised layers keep theirs as buffers: matrices of integers, or of one-byte floats."""
    if isinstance(entry, torch.nn.Parameter) or not isinstance(entry, torch.Tensor):
        return isinstance(entry, torch.nn.Parameter)
    return entry.dim() > 1 and (entry.element_size() == 1 or not entry.is_floating_point())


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
