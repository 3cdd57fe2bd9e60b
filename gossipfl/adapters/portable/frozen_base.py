"""The tensors that `share="trainable"` leaves out. Only their hashes are ever sent or saved."""

import hashlib
import itertools
from typing import Any, Iterator, List, Mapping, Tuple

from gossipfl.adapters.portable.torch_arrays import BUCKET_VALUES, real_data, torch
from gossipfl.adapters.portable.torch_module import TensorIndex
from gossipfl.errors import UsageError

MAX_BASE_HASHES = 4096  # more tensors than this are hashed in runs
_PROBES_PER_CHECK = 16  # each waits for the GPU


class FrozenBase:
    """Hashes each tensor where it lies, and raises UsageError if one changes, as that would be lost.

    torch counts in-place changes, except those through `.data`. So a check also looks at a corner of a few
    tensors in turn, and all are hashed again for each version.
    """

    def __init__(self, module: Any, keys: Mapping[str, str]) -> None:
        """`keys` maps our names to those of the state dict, whose entries may be of any kind."""
        state = module.state_dict(keep_vars=True)
        self._hashes = {name: hash_of_entry(name, state[keys[name]]) for name in sorted(keys)}
        held = set(map(id, itertools.chain(module.parameters(), module.buffers())))
        watched = {name: state[key] for name, key in keys.items() if id(state[key]) in held}
        self._index = TensorIndex(module, {name: keys[name] for name in watched})
        self._types = {name: tensor.dtype for name, tensor in watched.items()}
        self._marks = {name: _change_mark(tensor) for name, tensor in watched.items()}
        self._corners = {name: _corner_hash(tensor) for name, tensor in watched.items()}
        self._turns = itertools.cycle(watched)

    def names(self) -> List[str]:
        return list(self._hashes)

    def hashes(self) -> List[Tuple[str, str]]:
        names, length = self.names(), -(-len(self._hashes) // MAX_BASE_HASHES)
        if length <= 1:
            return list(self._hashes.items())
        runs = (names[start : start + length] for start in range(0, len(names), length))
        return [
            (f"{run[0]} to {run[-1]}", hash_of_entry("", [self._hashes[name] for name in run]))
            for run in runs
        ]

    def check(self, *, every_value: bool = False) -> None:
        probed = set(itertools.islice(self._turns, _PROBES_PER_CHECK))
        for name, tensor in zip(self._marks, self._index.look_up(self._marks)):
            if tensor.requires_grad:
                raise _no_longer_frozen(name)
            if tensor.dtype != self._types[name]:  # `.to()` has rounded it, so its hash says nothing
                continue
            suspect = every_value or _change_mark(tensor) != self._marks[name]
            if suspect or (name in probed and _corner_hash(tensor) != self._corners[name]):
                if hash_of_entry(name, tensor) != self._hashes[name]:
                    raise _no_longer_frozen(name)
                self._marks[name] = _change_mark(tensor)


def _no_longer_frozen(name: str) -> UsageError:
    return UsageError(
        f'"{name}" was frozen at the start and is no longer, so share="trainable" would neither share nor '
        'save it. Unfreeze it before joining, or pass share="all".'
    )


def _change_mark(tensor: Any) -> Tuple[int, int]:
    """A layer may replace a buffer, rather than write to it."""
    return id(tensor), 0 if tensor.is_inference() else int(tensor._version)


def _corner_hash(tensor: Any) -> str:
    data = tensor.data
    sliceable = type(data) is torch.Tensor and data.layout == torch.strided and not data.is_quantized
    return hash_of_entry("", data[(slice(4),) * data.dim()]) if sliceable else ""


def hash_of_entry(name: str, entry: Any) -> str:
    digest = hashlib.sha256()
    for piece in _entry_bytes(name, entry):
        digest.update(piece)
    return digest.hexdigest()[:16]


def _entry_bytes(name: str, entry: Any) -> Iterator[Any]:
    """Quantised layers keep tuples, plain values and tensors made of other tensors in a state dict."""
    if hasattr(entry, "__tensor_flatten__"):
        entry = [getattr(entry, part) for part in entry.__tensor_flatten__()[0]]
    if isinstance(entry, (list, tuple)):
        for part in entry:
            yield from _entry_bytes(name, part)
    elif not isinstance(entry, torch.Tensor):
        yield repr(entry if isinstance(entry, (str, int, float, torch.dtype)) else type(entry)).encode()
    elif entry.device.type == "meta":
        raise UsageError(f'"{name}" is on the meta device and holds no values. Load it first.')
    else:
        dense = entry.dequantize() if entry.is_quantized else entry
        values = real_data(dense if dense.layout == torch.strided else dense.to_dense())
        bits = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[values.element_size()]
        yield repr(tuple(values.shape)).encode()
        for piece in values.reshape(-1).view(bits).split(BUCKET_VALUES):
            yield piece.contiguous().cpu().numpy()
