"""The objects of `state=`, such as an EMA, a scheduler or a scaler, as JSON and arrays."""

import sys
from typing import Any, Collection, Dict, Iterator, Mapping, Sequence, Tuple

import numpy as np

from gossipfl.adapters.portable.model import Array, Arrays
from gossipfl.adapters.portable.torch_arrays import ArrayViews, from_array, torch
from gossipfl.errors import UsageError

Place = Tuple[Any, ...]  # the keys and indices that lead to a value in a state dict
_AS_IT_IS: Dict[str, Any] = {"live": 0}  # stands for what is not stored, such as a function


class ExtraState:
    """Saves and restores each object. One that began as a copy of the model follows when that is replaced."""

    def __init__(
        self, objects: Any, model: Arrays, frozen: Collection[str], orders: Sequence[Sequence[str]]
    ) -> None:
        """`orders` are those in which a list of tensors might hold the model's parameters."""
        if not (isinstance(objects, Mapping) and all(isinstance(name, str) for name in objects)):
            raise UsageError(f'state must be a dict such as {{"ema": ema}}, not {objects!r:.60}.')
        self.objects = dict(objects)
        self._copies: Dict[str, Dict[Place, str]] = {}  # by object, where it holds each shared tensor
        self._base: Dict[str, Collection[Place]] = {}  # and where it holds the frozen ones
        for key, each in self.objects.items():
            if not (hasattr(each, "state_dict") and hasattr(each, "load_state_dict")):
                raise UsageError(
                    f'state["{key}"] needs state_dict() and load_state_dict(), unlike {type(each).__name__}.'
                )
            state = each.state_dict()
            names = dict(_named_like_the_model(state, {*model, *frozen}, orders, ()))
            shared = {place: name for place, name in names.items() if name in model}
            if shared and all(
                np.array_equal(_as_numpy(_value_at(state, place)), model[name])
                for place, name in shared.items()
            ):
                self._copies[key], self._base[key] = shared, names.keys() - shared.keys()

    def view(self) -> Tuple[Dict[str, Any], Dict[str, Array]]:
        arrays: Dict[str, Array] = {}
        return {
            key: _state_outline(each.state_dict(), (), self._base.get(key, ()), arrays)
            for key, each in self.objects.items()
        }, arrays

    def load(self, outlines: Mapping[str, Any], arrays: Arrays) -> None:
        for key in self.objects.keys() & outlines.keys():
            each = self.objects[key]
            state = _restored_state(outlines[key], each.state_dict(), arrays)
            each.load_state_dict(state)
            # A scheduler works out the next rate from the optimizer's, which its own state leaves alone.
            if hasattr(each, "optimizer"):
                for group, rate in zip(each.optimizer.param_groups, state.get("_last_lr", ())):
                    group["lr"] = rate

    def follow(self, old: Arrays, new: Arrays) -> None:
        """Moves each copy as far as the model is about to move, so that an average keeps its lag."""
        for key, places in self._copies.items():
            state = self.objects[key].state_dict()
            for place, name in places.items():
                copy = _value_at(state, place)
                if new[name].dtype.kind == "f":
                    with np.errstate(all="ignore"):
                        lag = _as_numpy(copy) - old[name]
                    values = np.asarray(new[name] + np.where(np.isfinite(lag), lag, 0))
                    if isinstance(copy, np.ndarray):
                        copy[...] = values
                    else:
                        copy.data.copy_(from_array(values))
            self.objects[key].load_state_dict(state)


def _is_array_or_tensor(value: Any) -> bool:
    return isinstance(value, np.ndarray) or ("torch" in sys.modules and isinstance(value, torch.Tensor))


def _as_numpy(value: Any) -> Array:
    return value if isinstance(value, np.ndarray) else ArrayViews({"": value})[""]


def _value_at(state: Any, place: Place) -> Any:
    for key in place:
        state = state[key]
    return state


def _named_like_the_model(
    state: Any, names: Collection[str], orders: Sequence[Sequence[str]], place: Place
) -> Iterator[Tuple[Place, str]]:
    """A wrapper puts levels before the model's names, and some averages keep a plain list."""
    if isinstance(state, Mapping):
        for key, value in state.items():
            levels = str(key).split(".")
            endings = (".".join(levels[depth:]) for depth in range(len(levels)))
            name = next((ending for ending in endings if ending in names), None)
            if name and _is_array_or_tensor(value):
                yield (*place, key), name
            else:
                yield from _named_like_the_model(value, names, orders, (*place, key))
    elif isinstance(state, (list, tuple)) and all(map(_is_array_or_tensor, state)):
        order = next((order for order in orders if len(order) == len(state)), ())
        yield from (((*place, index), name) for index, name in enumerate(order) if name in names)


def _state_outline(value: Any, place: Place, left_out: Collection[Place], arrays: Dict[str, Array]) -> Any:
    def inner(key: Any) -> Any:
        return _state_outline(value[key], (*place, key), left_out, arrays)

    if place in left_out:
        return _AS_IT_IS
    if _is_array_or_tensor(value):
        name = str(len(arrays))
        arrays[name] = _as_numpy(value)
        return {"array" if isinstance(value, np.ndarray) else "tensor": name}
    if isinstance(value, Mapping):
        return {"dict": [[key, inner(key)] for key in value if isinstance(key, (str, int))]}
    if isinstance(value, (list, tuple)):
        return [inner(index) for index in range(len(value))]
    plain = value.item() if isinstance(value, np.generic) else value
    return plain if plain is None or isinstance(plain, (bool, int, float, str)) else _AS_IT_IS


def _restored_state(outline: Any, live: Any, arrays: Arrays) -> Any:
    """The live value gives back what JSON has lost: the type of a container, and a tensor's device."""
    if isinstance(outline, list):
        known = dict(enumerate(live)) if isinstance(live, (list, tuple)) else {}
        items = [_restored_state(item, known.get(index), arrays) for index, item in enumerate(outline)]
        return tuple(items) if isinstance(live, tuple) else items
    if not isinstance(outline, dict):
        return outline
    if "dict" in outline:
        restored = live.copy() if isinstance(live, dict) else {}
        for key, item in outline["dict"]:
            restored[key] = _restored_state(item, restored.get(key), arrays)
        return restored
    if "array" in outline:
        return np.array(arrays[outline["array"]])
    if "tensor" in outline:
        tensor = torch.from_numpy(np.array(arrays[outline["tensor"]]))
        return tensor.to(live) if isinstance(live, torch.Tensor) else tensor
    return live
