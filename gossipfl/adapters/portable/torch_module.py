"""A torch.nn.Module as a model, on any device, in any float type and memory format."""

import itertools
from typing import Any, Collection, Dict, Iterable, List, Mapping, Optional, Sequence, Set, Tuple

from gossipfl.adapters.portable.model import (
    BUFFER,
    UNMIXED,
    WEIGHT,
    Array,
    Arrays,
    BatchNormLayer,
    Model,
    Products,
    changed_shape,
    missing_tensor,
)
from gossipfl.adapters.portable.torch_arrays import ArrayViews, Tensor, from_array, moved, real_data, torch
from gossipfl.adapters.portable.torch_optimizer import Optimizers
from gossipfl.adapters.portable.torch_products import add_product, as_arrays, as_matrix, beside, product
from gossipfl.errors import UsageError

_PARALLEL_WRAPPERS = ("DataParallel", "DistributedDataParallel")
_COMPILED = "_orig_mod"
# A constant past these is not mixed, as a node's guards would take it for divergence.
_MAX_MIXED = {WEIGHT: 1e9, BUFFER: 1e30}
_SAMPLED_VALUES = 512  # of each frozen tensor, to see whether it changes


class TorchModel(Model):
    """The dense tensors of a module's state dict, with its optimizers and BatchNorm layers."""

    def __init__(
        self, module: "torch.nn.Module", optimizer: Any, only: Optional[Collection[str]] = None
    ) -> None:
        self._module = module
        state = module.state_dict(keep_vars=True)
        names = {key: name for key, name in plain_names(module).items() if only is None or name in only}
        keys = {name: key for key, name in names.items() if _is_dense(key, state[key])}
        self._optimizers = Optimizers(optimizer)  # after that check, as it reads the parameters' shapes
        self.has_moments = self._optimizers.has_moments
        self.index = TensorIndex(module, keys)
        self.skipped = sorted(set(names) - set(keys.values()))
        self.on_cpu = all(state[key].device.type == "cpu" for key in keys.values())
        self.shapes, self.roles, seen = {}, {}, set()
        for name, key in sorted(keys.items()):
            tensor = real_data(state[key])
            memory = (tensor.device, tensor.data_ptr(), tensor.numel())
            self.shapes[name] = tuple(tensor.shape)
            self.roles[name] = UNMIXED if memory in seen else _role(state[key])  # a tied weight mixes once
            seen.add(memory)
        buffers = {keys[name]: name for name, role in self.roles.items() if role == BUFFER}
        self._layers = _batch_norm_layers(module, buffers)
        self.batch_norms = list(self._layers.values())
        self._held: Set[Any] = set()
        self._average: Dict[str, Tensor] = {}
        self._samples: Dict[str, bytes] = {}
        self._moving: Set[str] = set()
        modules = dict(module.named_modules())
        self._parents = {layer: modules[path.rpartition(".")[0]] for path, layer in modules.items()}

    def live(self) -> Dict[str, Tensor]:
        """Every tensor, outside autograd, in the order of the state dict."""
        names = self.index.keys
        live = dict(zip(names, map(real_data, self.index.look_up(names))))
        for name, shape in self.shapes.items():
            if live[name].shape != shape:
                raise changed_shape(name, shape, live[name].shape)
        return live

    def arrays(self) -> Mapping[str, Array]:
        return ArrayViews(self.live())

    def load(self, arrays: Mapping[str, Array]) -> None:
        live, self._samples = self.live(), {}
        for name, values in moved((name, from_array(arrays[name]), live[name].device) for name in live):
            _overwrite(live[name], values)

    def apply(self, pull: Iterable[Tuple[str, Any]], share: float) -> None:
        self.pull(dict(pull), {}, {}, share)

    def frozen(self) -> Sequence[str]:
        """Not those that change without a gradient, as a teacher's do, or a GAN's between its turns."""
        idle = [name for name in self._without_gradient() if name not in self._moving]
        samples = as_arrays(zip(idle, map(_sampled, self.index.look_up(idle))))
        before, self._samples = self._samples, {name: samples[name].tobytes() for name in idle}
        self._moving.update(name for name in idle if name in before and before[name] != self._samples[name])
        return [name for name in idle if name not in self._moving]

    def _without_gradient(self) -> Sequence[str]:
        weights = [name for name, role in self.roles.items() if role == WEIGHT]
        return [
            name for name, tensor in zip(weights, self.index.look_up(weights)) if not tensor.requires_grad
        ]

    def project(self, left: Arrays, right: Arrays, whole: Sequence[str]) -> Products:
        live, by_right, by_left = self.live(), {}, {}
        lefts, rights = beside(left, live), beside(right, live)
        for name in left:
            matrix = as_matrix(live[name])
            by_right[name], by_left[name] = (
                product(matrix, rights[name].t()).t(),
                product(lefts[name], matrix),
            )
        copies = ((name, live[name].to(torch.float32, copy=True)) for name in whole)
        return as_arrays(by_right.items()), as_arrays(by_left.items()), as_arrays(copies)

    def pull(self, entries: Arrays, left: Arrays, right: Arrays, share: float) -> None:
        live, anchor = self.live(), self._anchor or {}

        def targets(name: str) -> List[Tensor]:
            return [live[name], anchor[name]] if name in anchor else [live[name]]

        for name, incoming in moved((name, from_array(entries[name]), live[name].device) for name in entries):
            if self.roles[name] == WEIGHT:
                for tensor in targets(name):
                    tensor.add_(incoming.to(tensor.device))
            else:
                _interpolate(live[name], incoming, share)
        lefts, rights = beside(left, live), beside(right, live)
        for name in left:
            for tensor in targets(name):
                add_product(tensor, lefts[name].to(tensor.device), rights[name].to(tensor.device))

    def extrapolate(self, part: float) -> None:
        before, self._anchor = self._anchor or {}, {}
        for name, tensor in self._trained_wide_floats():
            anchor = self._anchor[name] = _like(tensor, before.get(name))
            # In place, the anchor ends where the weights were.
            anchor.lerp_(tensor.lerp_(anchor, -part), 1 / (1 + part))

    def update_average(self, part: float) -> None:
        before, self._average = self._average, {}
        for name, tensor in self._trained_wide_floats():
            self._average[name] = _like(tensor, before.get(name)).lerp_(tensor, part)

    def end_average(self, load: bool) -> None:
        average, self._average = self._average, {}
        for name, tensor in self._trained_wide_floats() if load else ():
            if name in average:
                tensor.copy_(average[name])

    def _trained_wide_floats(self) -> List[Tuple[str, Tensor]]:
        """Narrower ones are left out: rounding would swallow most of a small movement."""
        frozen = set(self._without_gradient())
        return [
            (name, tensor)
            for name, tensor in self.live().items()
            if self.roles[name] == WEIGHT and name not in frozen and tensor.element_size() >= 4
        ]

    def second_moments(self, matrices: Sequence[str], vectors: Sequence[str]) -> Arrays:
        means, factored = {}, set(matrices)
        for name, (moment, filled) in self._moments([*matrices, *vectors]).items():
            sides = (
                [as_matrix(moment).mean(dim) for dim in (1, 0)] if name in factored else [moment.reshape(-1)]
            )
            means[name] = torch.cat(sides).float() / filled
        return as_arrays(means.items())

    def pull_moments(self, entries: Arrays, left: Arrays, right: Arrays, share: float) -> None:
        found = self._moments([*entries, *left])
        moments = {name: moment for name, (moment, _) in found.items()}
        changes, lefts, rights = (beside(arrays, moments) for arrays in (entries, left, right))
        for name, (moment, filled) in found.items():
            change = changes[name] if name in changes else product(lefts[name].t(), rights[name])
            moment.data.add_(torch.max(change.view(moment.shape) * filled, moment.float() * -share))

    def _moments(self, names: Sequence[str]) -> Dict[str, Tuple[Tensor, float]]:
        moments = self._optimizers.second_moments()
        return {
            name: moments[each] for name, each in zip(names, self.index.look_up(names)) if each in moments
        }

    def wait_for_device(self) -> None:
        first = next(itertools.chain(self._module.parameters(), self._module.buffers()), None)
        if first is not None and first.is_cuda:
            torch.cuda.current_stream(first.device).synchronize()

    def learning_rate(self) -> float:
        return self._optimizers.learning_rate()

    def optimizer_view(self) -> Tuple[str, Mapping[str, Array]]:
        return self._optimizers.view()

    def load_optimizer(self, outline: str, arrays: Mapping[str, Array]) -> None:
        self._optimizers.load(outline, arrays)

    def hold_statistics(self) -> bool:
        """Cheap enough for every step, as a loop may call `model.train()`."""
        training = [layer for layer in self._layers if layer.training]
        for layer in training:
            layer.training = False
            self._held.add(layer)
        return bool(training)

    def release_statistics(self) -> None:
        while self._held:
            layer = self._held.pop()
            layer.training = self._parents[layer] is layer or self._parents[layer].training


class TensorIndex:
    """Finds a module's tensors by name, at a fraction of the cost of `state_dict()`.

    They are looked up anew each time: `.to()` and some layers replace their buffers with new tensors.
    """

    def __init__(self, model: "torch.nn.Module", keys: Mapping[str, str]) -> None:
        """`keys` maps our names to those of the state dict."""
        self._model = model
        self.keys = keys
        self._paths = {name: (key.split(".")[:-1], key.split(".")[-1]) for name, key in keys.items()}
        state = model.state_dict(keep_vars=True)
        # Hooks can make a state dict hold anything, under any key.
        self._plain = all(self._walk(name) is state[key] for name, key in keys.items())

    def look_up(self, names: Collection[str]) -> List[Tensor]:
        if self._plain:
            found = [self._walk(name) for name in names]
            if all(tensor is not None for tensor in found):
                return found
        state = self._model.state_dict(keep_vars=True)
        for name in names:
            if self.keys[name] not in state:
                raise missing_tensor(self.keys[name])
        return [state[self.keys[name]] for name in names]

    def _walk(self, name: str) -> Any:
        module: Any = self._model
        levels, leaf = self._paths[name]
        try:
            for level in levels:
                module = module._modules[level]
            return module._parameters[leaf] if leaf in module._parameters else module._buffers[leaf]
        except (KeyError, AttributeError):
            return None


def _batch_norm_layers(model: "torch.nn.Module", names: Mapping[str, str]) -> Dict[Any, BatchNormLayer]:
    """Those whose running statistics are mixed. `names` maps state dict keys to the mixed buffers' names."""
    layers = {}
    for path, layer in model.named_modules():
        mean, variance = (names.get(f"{path}.running_{key}".lstrip(".")) for key in ("mean", "var"))
        if isinstance(layer, torch.nn.modules.batchnorm._BatchNorm) and mean and variance:
            layers[layer] = BatchNormLayer(mean, variance, layer.eps)
    return layers


def plain_names(model: "torch.nn.Module") -> Dict[str, str]:
    """Each state dict key without the levels that `torch.compile` and `DataParallel` add."""
    wrapped = {
        f"{path}.module".lstrip(".")
        for path, module in model.named_modules()
        if any(kind.__name__ in _PARALLEL_WRAPPERS for kind in type(module).__mro__)
    }
    names = {}
    for key in model.state_dict(keep_vars=True):
        levels = key.split(".")
        names[key] = ".".join(
            level
            for depth, level in enumerate(levels, 1)
            if level != _COMPILED and ".".join(levels[:depth]) not in wrapped
        )
    return names


def _is_dense(key: str, value: Any) -> bool:
    if not isinstance(value, torch.Tensor):
        return False
    if hasattr(value, "materialize"):
        raise UsageError(f'"{key}" belongs to a lazy layer and has no shape yet. Run one forward pass first.')
    if value.device.type == "meta":
        raise UsageError(f'"{key}" is on the meta device and holds no values. Load or initialise it first.')
    return value.layout == torch.strided and not value.is_quantized


def _interpolate(tensor: Tensor, theirs: Tensor, share: float) -> None:
    if tensor.dtype == torch.float32 and tensor.is_contiguous():
        tensor.lerp_(theirs, share)
        return
    mixed = torch.lerp(tensor.float(), theirs, share)
    if tensor.dtype == torch.float64:  # a constant must not be rounded to float32
        mixed = torch.where(mixed == tensor.float(), tensor, mixed.double())
    _overwrite(tensor, mixed)


def _overwrite(tensor: Tensor, values: Tensor) -> None:
    # A buffer made by `expand` repeats its memory along a dimension, and torch refuses to write to that.
    for dim, stride in enumerate(tensor.stride()):
        if stride == 0 and tensor.shape[dim] > 1:
            tensor, values = tensor.narrow(dim, 0, 1), values.narrow(dim, 0, 1)
    if tensor.dtype == torch.float16:  # a float32 peer's variance may be past its range
        most = torch.finfo(torch.float16).max
        values = torch.where(values.isinf(), values, values.clamp(-most, most))
    tensor.copy_(values)


def _role(tensor: Tensor) -> str:
    values = real_data(tensor)
    if not values.is_floating_point():
        return UNMIXED
    role = WEIGHT if isinstance(tensor, torch.nn.Parameter) else BUFFER
    if not tensor.requires_grad and not bool((values.float().abs() <= _MAX_MIXED[role]).all()):
        return UNMIXED  # an attention mask of -inf, or the like
    return role


def _like(tensor: Tensor, kept: Optional[Tensor]) -> Tensor:
    """`kept`, or a new copy of `tensor` if there is none on its device and of its type."""
    if kept is not None and (kept.device, kept.dtype) == (tensor.device, tensor.dtype):
        return kept
    with torch.inference_mode(False):  # or it could never be written to outside it
        return tensor.clone()


def _sampled(tensor: Tensor) -> Tensor:
    """Values from all over it, with no copy of the whole in any memory format."""
    data = real_data(tensor)
    return data.take(
        torch.arange(0, data.numel(), data.numel() // _SAMPLED_VALUES | 1, device=data.device)
    ).float()
