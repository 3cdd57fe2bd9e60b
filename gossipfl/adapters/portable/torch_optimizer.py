"""Optimizer state as JSON and arrays, so that saving it needs no pickle.

Only the per-parameter state is kept. Learning rates and the like stay as the running program set them.
"""

import json
from typing import Any, Dict, List, Mapping, Set, Tuple

import numpy as np

from gossipfl.adapters.portable.model import Array
from gossipfl.adapters.portable.torch_arrays import ArrayViews, Tensor, torch
from gossipfl.errors import UsageError

MAX_DEPTH = 32  # of lists and dicts in the state; torch's own optimizers reach 3


class Optimizers:
    """Reads and restores the state of no optimizer, one, or a list of them."""

    def __init__(self, given: Any) -> None:
        given = [] if given is None else given
        self._optimizers = list(given) if isinstance(given, (list, tuple)) else [given]
        for optimizer in self._optimizers:
            if not (hasattr(optimizer, "param_groups") and hasattr(optimizer, "state_dict")):
                raise UsageError(f"The optimizer must be a torch optimizer, not {type(optimizer).__name__}.")
        self._first_counts = [len(_form(optimizer)) for optimizer in self._optimizers]

    def learning_rate(self) -> float:
        rates = (float(group.get("lr") or 0) for each in self._optimizers for group in each.param_groups)
        return max(rates, default=0)

    @property
    def has_moments(self) -> bool:
        return any("betas" in group for each in self._optimizers for group in each.param_groups)

    def second_moments(self) -> Dict[Tensor, Tuple[Tensor, float]]:
        """By parameter, Adam's `exp_avg_sq`, and the part of its full size that its steps let it reach."""
        found = {}
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                states = [(each, getattr(optimizer, "state", {}).get(each, {})) for each in group["params"]]
                states = [(each, state) for each, state in states if {"exp_avg_sq", "step"} <= set(state)]
                # One count serves the group, as each look at one on a GPU would wait for it.
                steps = float(states[0][1]["step"]) if states and "betas" in group else 0
                filled = 1 - group["betas"][1] ** steps if steps else 0
                for each, state in states if filled else ():
                    moment = state["exp_avg_sq"]
                    if moment.shape == each.shape and moment.is_floating_point():
                        found[each] = (moment, float(filled))
        return found

    def view(self) -> Tuple[str, ArrayViews]:
        tensors: Dict[str, Tensor] = {}
        outline = [
            {
                "kind": _kind(optimizer, _form(optimizer)),
                "form": _form(optimizer),
                "state": _outline(optimizer.state_dict()["state"], tensors),
            }
            for optimizer in self._optimizers
        ]
        return json.dumps(outline) if outline else "", ArrayViews(tensors)

    def load(self, outline: str, arrays: Mapping[str, Array]) -> None:
        """Raises ValueError, with every optimizer as it was, if the state does not fit or is damaged."""
        if not outline:
            return
        try:
            entries = json.loads(outline)
            saved, forms = ([entry[key] for entry in entries] for key in ("kind", "form"))
            kinds = f"{' and '.join(saved):.200}"
            counts = [len(form) for form in forms]
            unused = set(arrays)
            states = [_rebuild(entry["state"], arrays, unused) for entry in entries]
        except (ValueError, KeyError, TypeError, RuntimeError) as error:
            raise ValueError(f"it is damaged ({error!s:.100})") from None
        our_forms = [_form(each) for each in self._optimizers]
        # Groups added since the state was taken, as when a layer is unfrozen, begin with none.
        for form, first, count in zip(our_forms, self._first_counts, counts):
            del form[max(first, count) :]
        ours = list(map(_kind, self._optimizers, our_forms))
        if saved != ours:
            raise ValueError(f"it is for {kinds}, and this node has {' and '.join(ours) or 'none'}")
        if forms != our_forms:
            raise ValueError(f"it is for {kinds}, but other tensors or other settings")

        def install(states: List[Any]) -> None:
            for optimizer, each in zip(self._optimizers, states):
                groups = optimizer.param_groups  # loading makes copies, and the program may hold these
                try:
                    optimizer.load_state_dict({**optimizer.state_dict(), "state": each})
                finally:
                    optimizer.param_groups = groups
                _match_strides(optimizer)
                _place_step_counts(optimizer)

        before = [optimizer.state_dict()["state"] for optimizer in self._optimizers]
        memory = [_dense_state(optimizer) for optimizer in self._optimizers]
        try:
            install(states)
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            install(before)
            raise ValueError(f"torch cannot load it ({error!r:.100})") from None
        finally:
            for optimizer, tensors in zip(self._optimizers, memory):
                _move_into(tensors, optimizer)


def _kind(optimizer: Any, form: List[Any]) -> str:
    return f"{type(optimizer).__name__} of {len(form)} tensors"


def _form(optimizer: Any) -> List[Any]:
    """Each tensor's shape and the settings that add to its state. torch checks neither until it steps."""
    switches = ("centered", "momentum") if isinstance(optimizer, torch.optim.RMSprop) else ("amsgrad",)
    return [
        [list(parameter.shape), [name for name in switches if group.get(name)]]
        for group in optimizer.param_groups
        for parameter in group["params"]
    ]


def _dense_state(optimizer: Any) -> Dict[Tuple[Tensor, str], Tensor]:
    """The state's tensors, by their parameter and their name."""
    return {
        (parameter, name): value
        for parameter, state in getattr(optimizer, "state", {}).items()
        if isinstance(parameter, torch.Tensor)
        for name, value in state.items()
        if isinstance(value, torch.Tensor) and not value.is_sparse
    }


def _match_strides(optimizer: Any) -> None:
    """Fused optimizers walk a parameter and its state as raw memory, and on CUDA they compare the strides.

    Those can differ where both are contiguous, as for a channels-last 1x1 convolution.
    """
    for (parameter, name), value in _dense_state(optimizer).items():
        if value.shape == parameter.shape and value.stride() != parameter.stride():
            matching = torch.empty_like(parameter, dtype=value.dtype, device=value.device)
            optimizer.state[parameter][name] = matching.copy_(value)


def _move_into(memory: Mapping[Tuple[Tensor, str], Tensor], optimizer: Any) -> None:
    """Puts loaded state in the tensors that it has replaced, as a CUDA graph has recorded their addresses."""

    def kind(tensor: Tensor) -> Any:
        return tensor.shape, tensor.stride(), tensor.dtype, tensor.device

    for (parameter, name), value in _dense_state(optimizer).items():
        old = memory.get((parameter, name))
        if old is not None and kind(old) == kind(value):
            old.data.copy_(value)
            optimizer.state[parameter][name] = old


def _place_step_counts(optimizer: Any) -> None:
    """Fused and capturable optimizers count on the GPU, and torch 2.0 leaves a loaded count on the CPU."""
    for group in optimizer.param_groups:
        if group.get("fused") or group.get("capturable"):
            for parameter in group["params"]:
                state = optimizer.state.get(parameter, {})
                if isinstance(state.get("step"), torch.Tensor):
                    state["step"] = state["step"].to(parameter.device)


def _outline(value: Any, tensors: Dict[str, Tensor]) -> Any:
    if isinstance(value, torch.Tensor):
        name = str(len(tensors))
        dense = value.to_dense() if value.is_sparse else value
        tensors[name] = torch.view_as_real(dense) if dense.is_complex() else dense
        return {"complex" if dense.is_complex() else "tensor": name}
    if isinstance(value, dict):
        return {"dict": [[key, _outline(item, tensors)] for key, item in value.items()]}
    if isinstance(value, (list, tuple)):
        return [_outline(item, tensors) for item in value]
    if isinstance(value, np.generic):
        return value.item()
    return value if isinstance(value, (bool, int, float, str)) else None


def _rebuild(outline: Any, tensors: Mapping[str, Array], unused: Set[str], depth: int = 0) -> Any:
    if depth > MAX_DEPTH:
        raise ValueError(f"it is nested over {MAX_DEPTH} deep")
    if isinstance(outline, list):
        return [_rebuild(item, tensors, unused, depth + 1) for item in outline]
    if not isinstance(outline, dict):
        return outline
    if "dict" in outline:
        return {key: _rebuild(item, tensors, unused, depth + 1) for key, item in outline["dict"]}
    name = outline.get("tensor") or outline["complex"]
    unused.remove(name)  # or a short outline could have one tensor copied until memory is full
    # A copy, because the optimizer will change it in place and the snapshot may be needed again.
    tensor = torch.from_numpy(np.array(tensors[name]))
    return torch.view_as_complex(tensor) if "complex" in outline else tensor
