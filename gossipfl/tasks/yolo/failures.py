"""What to tell the user when Ultralytics' `train()` raises."""

from __future__ import annotations

from gossipfl.device.out_of_memory import is_out_of_memory
from gossipfl.errors import GossipError, UsageError
from gossipfl.tasks.loader_workers import own_message, worker_lost


def explain_failure(error: Exception, *, started: bool) -> GossipError | None:
    """The error to show, or None if it looks like a bug. `started`: a batch has been trained on."""
    reason = f"{own_message(error).rstrip('.'):.300}"
    if worker_lost(error):
        return GossipError(
            f"A process that loads images has failed, as it does when memory is short ({reason}). "
            "Add --yolo workers=0, or in Docker --ipc=host, and the run resumes where it was."
        )
    if is_out_of_memory(error):
        return GossipError(
            "Out of memory. Lower --batch or add --yolo workers=0, and the run resumes where it was; "
            "or start anew with a lower --imgsz or a smaller --model."
        )
    if isinstance(error, OSError):
        return GossipError(f"A file failed during training: {reason}. Mend that and run again.")
    if started:
        return None
    return UsageError(
        f"Ultralytics cannot start ({type(error).__name__}: {reason}). "
        "Check --model and --yolo; --log-level debug shows where."
    )
