"""--personalise: a copy of each version, fine-tuned on this device's data alone."""

from __future__ import annotations

from gossipfl.api.session import Session
from gossipfl.errors import GossipError
from gossipfl.node.reports.outcome import Outcome
from gossipfl.protocol.verdict import deciding_metric, lower_is_better
from gossipfl.store.files import write_atomically
from gossipfl.store.model_file import ModelFile, dump_model
from gossipfl.tasks.loop import Loop


def personalise(session: Session, loop: Loop, outcome: Outcome) -> str:
    """Keeps the copy if it scores better here, and otherwise removes the last one. Returns a line on that."""
    folder, task, fleets = session.folder, loop.task, outcome.metrics
    # Accuracy would hide a device's rare classes, which are what the fleet's model serves worst.
    metric = "macro_f1" if "macro_f1" in fleets else deciding_metric(fleets)
    kept, line = None, "not made, as this device holds no data out to score it on"
    try:
        with session.away():
            # On samples that it was trained on, a copy that only memorises them would win.
            comparable = metric and task.samples and not loop.score(None).figures.seen
        if metric and comparable:
            with session.away():
                tensors, scores = loop.fine_tuned()
            ours, theirs = scores.get(metric, fleets[metric]), fleets[metric]
            line = f"{metric} {ours:.3g} here, against {theirs:.3g} for the fleet's model"
            if ours < theirs if lower_is_better(metric) else ours > theirs:
                write_atomically(folder.personal, dump_model(ModelFile(tensors, task.classes, task.recipe)))
                kept, line = scores, f"{folder.shown / folder.personal.name}: {line}"
            else:
                line = f"not kept: {line}"
        if kept is None:
            folder.personal.unlink(missing_ok=True)
        folder.write_result({**folder.read_result(), "personal_metrics": kept})
    except OSError as error:
        line = f"Cannot write the personal model to {folder.shown}: {error.strerror}."
        if not session.options.watch:
            raise GossipError(line) from None
    session.log.info("personalised", kept=kept is not None, detail=line)
    return line
