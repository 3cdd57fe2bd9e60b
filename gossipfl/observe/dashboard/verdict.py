"""The line at the top of the page: whether the fleet is learning, and if not, why."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, Sequence

from gossipfl.observe.dashboard.alerts import Alert
from gossipfl.observe.dashboard.rows import leading_round, progress, usual_layout
from gossipfl.observe.dashboard.trend import Trend
from gossipfl.observe.observed_node import DEAD, ObservedNode
from gossipfl.protocol.records import State
from gossipfl.protocol.versions import Version

_ENDING = (State.FINISHING, State.FOLLOWING)


@dataclass(frozen=True)
class Verdict:
    """The page's headline. `level` chooses its colour."""

    level: Literal["good", "done", "idle", "warn", "bad"]
    title: str
    detail: str = ""


def verdict(
    rows: dict[str, ObservedNode], alerts: Sequence[Alert], trend: Trend, problems: Sequence[str]
) -> Verdict:
    if not rows:
        advice = "If one is running, check --name, and add --peer HOST where multicast is blocked."
        return Verdict("warn" if problems else "idle", "Looking for nodes", " ".join(problems) or advice)
    everyone, rows = rows, usual_layout(rows)
    training = [name for name, row in rows.items() if row.training]
    if not training:
        return _not_training(rows, alerts, len(everyone))
    halted = {alert.node for alert in alerts if alert.halted}
    if halted.issuperset(training):
        return Verdict("bad", f"Not learning: {_summary(alerts)}", "No node is training.")
    if trend.rising:
        detail = f"The median loss has risen from {trend.best_loss:.3g} to {trend.loss:.3g}."
        return Verdict("bad", f"Not learning: {_summary(alerts) or 'the loss is rising'}", detail)

    word, detail = "Learning" if trend.falling else "Training", ""
    if trend.falling:
        detail = f"The median loss is down from {trend.first_loss:.3g}."
    elif trend.loss is not None:
        detail = f"The median loss is near {trend.loss:.2g}."
    if (progress(rows.values()) or 0) >= 1:
        detail = f"The budget is spent, and the fleet waits for {_some(training)}."
    if alerts or trend.flat:
        return Verdict("warn", f"{word}, but {_summary(alerts) or 'the loss is not falling'}", detail)
    return Verdict("good", word, detail)


def stored_verdict(current: Version, *, final: bool) -> Verdict:
    detail = f"No node is running. This machine holds version {current.number}, {current.sha256[:8]}."
    return (
        Verdict("done", "Finished", detail) if final else Verdict("warn", "Stopped before the finish", detail)
    )


def _not_training(rows: dict[str, ObservedNode], alerts: Sequence[Alert], size: int) -> Verdict:
    live = [row.member for row in rows.values() if row.live]
    latest = leading_round(rows.values())
    counted = [row for row in rows.values() if live or not (row.state == DEAD and row.member.standby)]
    results = [row.member.result for row in counted if row.member.result and row.member.lineage == latest]
    waiting = [member for member in live if member.state in (State.STARTING, State.WAITING)]
    missing = max((member.wait_for - len(live) for member in waiting), default=0)
    failed = any(row.member.failure for row in rows.values())
    if (
        live
        and all(member.pause_ordered for member in live)
        and not any(member.board and member.board.too_hot for member in live)
    ):
        return Verdict("warn" if alerts else "idle", "Paused", "`gossipfl resume` lets it go on.")
    if missing > 0:
        title = f"Waiting for {missing} more node{'s' * (missing > 1)}"
        return Verdict("warn" if alerts else "idle", title, f"--wait-for asks for {missing + len(live)}.")
    if waiting and len(waiting) == len(live):
        return Verdict("warn" if alerts else "idle", "Starting", "The nodes are agreeing on a model.")
    if any(member.state in _ENDING for member in live) and results:
        return Verdict("good", "Finishing", "The final model is spreading to every node.")
    if results:
        final = max(results)
        if live and not final.votes:
            return Verdict("good", "Finishing", "The nodes are scoring the new version.")
        holding = sum(each.sha256 == final.sha256 for each in results)
        detail = f"{holding} of {size} hold the final model, {final.sha256[:8]}."
        if final.held_back:
            return Verdict("warn", "Finished, but the new version is held back", detail)
        if failed or (alerts and any(member.standby for member in live)):
            return Verdict("warn", f"Finished, but {_summary(alerts)}", detail)
        return Verdict("done", "Finished", detail)
    if failed and any(member.state is State.FINISHING for member in live):
        return Verdict("warn", f"Finishing, but {_summary(alerts)}")
    if any(member.state is State.FINISHING for member in live) or (live and not alerts):
        return Verdict("good", "Finishing", "Training has ended, and the nodes are settling on one model.")
    if live:
        return Verdict("bad", f"Not learning: {_summary(alerts)}", "No node is training.")
    if failed:
        return Verdict("warn", f"Stopped: {_summary(alerts)}", "The same command resumes a run.")
    if any(row.ending and row.state == DEAD for row in rows.values()):
        detail = "It was last seen at its end. Each node's result.json has the outcome."
        return Verdict("idle", "Ended", detail)
    if not alerts:
        return Verdict("idle", "Stopped", "Every node has left. The same command resumes a run.")
    return Verdict("bad", "No node answers", "The nodes have ended, or this machine has lost their network.")


def _summary(alerts: Sequence[Alert]) -> str:
    if len(alerts) == 1:
        return f"{alerts[0].node} {alerts[0].what}"
    return f"{_some([alert.node for alert in alerts])} are in trouble" if alerts else ""


def _some(names: Sequence[str]) -> str:
    *first, last = names if len(names) <= 3 else [*names[:2], f"{len(names) - 2} more"]
    return f"{', '.join(first)} and {last}" if first else last
