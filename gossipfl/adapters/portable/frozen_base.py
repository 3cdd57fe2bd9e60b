"""The tensors that `share="trainable"` leaves out. Only their hashes are ever sent or saved."""

import hashlib
from typing import Any, Dict, Iterator, List, Mapping, Tuple

from gossipfl.adapters.portable.torch_arrays import BUCKET_VALUES, real_data, torch
from gossipfl.errors import UsageError

MAX_BASE_HASHES = 4096  # more tensors than this are hashed in runs


class FrozenBase:
    """Hashes each tensor once, where it lies. Later checks look only at torch's count of in-place changes."""

    def __init__(self, entries: Mapping[str, Any]) -> None:
        """`entries` are those of a state dict, of any kind."""
        self._hashes = {name: _hash_of_entry(name, entries[name]) for name in sorted(entries)}
        self._watched: Dict[str, Tuple[Any, int]] = {
            name: (entry, _change_count(entry))
            for name, entry in entries.items()
            if isinstance(entry, torch.nn.Parameter)
        }

    def names(self) -> List[str]:
        return list(self._hashes)

    def hashes(self) -> List[Tuple[str, str]]:
        names, length = self.names(), -(-len(self._hashes) // MAX_BASE_HASHES)
        if length <= 1:
            return list(self._hashes.items())
        runs = (names[start : start + length] for start in range(0, len(names), length))
        return [
            (f"{run[0]} to {run[-1]}", _hash_of_entry("", [self._hashes[name] for name in run]))
            for run in runs
        ]

    def check(self) -> None:
        """Raises UsageError if a parameter is being trained after all, as that training would be lost."""
        for name, (tensor, count) in self._watched.items():
            written = _change_count(tensor) != count
            if tensor.requires_grad or (written and _hash_of_entry(name, tensor) != self._hashes[name]):
                raise UsageError(
                    f'"{name}" was frozen at the start and is no longer, so share="trainable" would neither '
                    "share nor save it. Unfreeze it before joining, or leave `share` out."
                )
            if written:
                self._watched[name] = (tensor, _change_count(tensor))


def _change_count(tensor: Any) -> int:
    return 0 if tensor.is_inference() else int(tensor._version)


def _hash_of_entry(name: str, entry: Any) -> str:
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
