"""What the sidecar's commands do to the trainer's model."""

import contextlib
import sys
from typing import Any

from gossipfl.adapters.portable.model import UNMIXED, Model
from gossipfl.adapters.portable.sharing import Unshared
from gossipfl.sidecar.wire import Message, Named, group_of, pack, prefixed


class CommandHandler:
    """Describes, reads and changes the model for the sidecar. It is used only in the trainer's thread."""

    def __init__(self, model: Model, unshared: Unshared) -> None:
        self.learning_rate = 0.0  # at the last step
        self.resets = 0  # steps in a row that found held BatchNorm layers back in training mode
        self.lead = 0  # steps since the last pull
        self._model, self._unshared = model, unshared
        self._holding = False
        # The sidecar's opaque note of the run that the live model belongs to, for the next one to go on from.
        self._resume_token: Named = {}
        outline, arrays = model.optimizer_view()
        self._first_optimizer = outline, {name: array.copy() for name, array in arrays.items()}

    def description(self) -> Named:
        model = self._model
        return {
            "tensors": [
                {"name": n, "shape": shape, "role": model.roles[n]} for n, shape in model.shapes.items()
            ],
            "skipped": model.skipped,
            "batch_norms": model.batch_norms,
            "on_cpu": model.on_cpu,
            "multiplies": True,
            "has_moments": model.has_moments,
            "base": self._unshared.base_hashes,
            "has_local": self._unshared.has_local,
        }

    def after_step(self) -> None:
        self.lead += 1
        self.learning_rate = self._model.learning_rate()
        if self._holding:
            self.resets = self.resets + 1 if self._model.hold_statistics() else 0

    def prepare(self, message: Message) -> None:
        """Waits for the GPU, if the command would. That time is the step's, and no cost of gossip."""
        if message.kind in ("read", "pull", "mix", "mix_moments", "extrapolate", "load", "load_optimizer"):
            self._model.wait_for_device()

    def state(self, request: Message, **progress: Any) -> Any:
        """The packed answer to a `read` of "products", "moments", "mixed", "local", "all" or "first"."""
        model, fields, what = self._model, request.fields, request.fields["what"]
        outline, optimizer = model.optimizer_view() if what == "all" else ("", {})
        local_outline, local = self._unshared.local_view() if what in ("all", "local") else ("", {})
        if what == "products":
            left, right = (group_of(group, request.arrays) for group in ("left", "right"))
            by_right, by_left, whole = model.project(left, right, fields["whole"])
            arrays = prefixed(by_right=by_right, by_left=by_left, model=whole)
        elif what == "local":
            arrays = prefixed(local=local)
        elif what == "moments":
            arrays = dict(model.second_moments(fields["matrices"], fields["vectors"]))
        else:
            live = {n: a for n, a in model.arrays().items() if what != "mixed" or model.roles[n] != UNMIXED}
            arrays = {
                **prefixed(model=live, optimizer=optimizer, local=local),
                **(self._resume_token if what == "first" else {}),
            }
        header = {
            "id": fields["id"],
            "outline": outline,
            "local_outline": local_outline,
            "frozen": model.frozen(),
        }
        return pack("state", {**header, **progress}, arrays)

    def handle(self, message: Message) -> None:
        """Passes over the kinds that do not change the model."""
        kind, fields, arrays = message
        if kind == "pull":  # from a sidecar of the first release
            self._model.apply(arrays.items(), fields["share"])
        elif kind in ("mix", "mix_moments"):
            entries, left, right = (group_of(group, arrays) for group in ("entries", "left", "right"))
            (self._model.pull if kind == "mix" else self._model.pull_moments)(
                entries, left, right, fields["share"]
            )
            self.lead = 0
        elif kind == "extrapolate":
            self._model.extrapolate(fields["part"])
        elif kind == "end_extrapolation":
            self._model.end_extrapolation()
        elif kind == "update_average":
            self._model.update_average(fields["part"])
        elif kind == "end_average":
            self._model.end_average(fields["load"])
        elif kind == "load":
            self._resume_token = {}
            self._unshared.load_shared(self._model, arrays)
        elif kind == "load_local":
            self._unshared.load_local(fields["outline"], arrays)
        elif kind == "after_version":
            warning = self._unshared.after_version(fields["folder"])
            if warning:
                say(warning)
        elif kind == "load_optimizer":
            if not (fields["outline"] and self._load_optimizer(fields["outline"], arrays)):
                self._load_optimizer(*self._first_optimizer)
        elif kind == "standing":
            self._resume_token = arrays
        elif kind == "hold":
            self._holding, self.resets = True, 0
            self._model.hold_statistics()
        elif kind == "release":
            self.release_statistics()
        elif kind == "lost":
            self.release_statistics()
            self._model.end_extrapolation()
            self._model.end_average(load=False)

    def release_statistics(self) -> None:
        self._holding = False
        self._model.release_statistics()

    def _load_optimizer(self, outline: str, arrays: Named) -> bool:
        try:
            self._model.load_optimizer(outline, arrays)
        except (ValueError, RuntimeError) as error:
            say(f"The stored optimizer state is not used: {error!s:.200}.")
            return False
        return True


def say(text: str) -> None:
    with contextlib.suppress(OSError, ValueError):  # a closed terminal is no reason to stop training
        print(f"gossipfl: {text}", file=sys.stderr, flush=True)
