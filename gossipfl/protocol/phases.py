"""The life cycle's vocabulary: where a node is, what it knows, and what it is to do next."""

from __future__ import annotations

import math
from enum import Enum
from typing import Optional, Sequence

from msgspec import Struct

from gossipfl.protocol.records import Lineage, Member, Result, State
from gossipfl.protocol.roster import Roster


class Stage(Enum):
    """The steps of a run, in their usual order. Peers see only the coarser `State`."""

    DISCOVERING = "discovering"  # listens for a running fleet
    GATHERING = "gathering"  # for --wait-for
    AWAITING_PEERS = "awaiting peers"  # peers that are still reading their data
    COMPARING_LAYOUTS = "comparing layouts"  # so that a mismatch is logged before any training
    SYNCHRONISING = "synchronising"  # until we hold the model that the fleet shares
    ASSEMBLING = "assembling"  # we have opened a round, and the nodes that stay are joining it
    SAVING_START = "saving the start"
    TRAINING = "training"
    COOLING = "cooling"  # the board is too hot to train, or an order pauses it
    AWAITING_OTHERS = "awaiting others"  # our training has ended
    CLOSING = "closing"  # all training has ended, and the last exchanges run
    PUBLISHING = "publishing"
    STORING = "storing"  # the result, in the state folder
    FETCHING_PARENTS = "fetching parents"  # the versions that it is to be compared with
    EVALUATING = "evaluating"
    JUDGING = "judging"  # until the other devices' scores are in
    HANDING_OVER = "handing over"  # until the live nodes hold the result and its verdict
    REPORTING = "reporting"
    STAYING = "staying"  # for --stay and --watch
    DONE = "done"
    LEFT = "left"


class Action(Enum):
    """What a transition asks of the run. The first four end the trainer's wait, and are its *turns*."""

    TRAIN = "train"
    REPORT = "report"  # the result, which is first put in the live model
    ENROL = "enrol"  # again, as the data or the fleet's classes have changed
    EXIT = "exit"
    END_TRAINING = "end training"
    OPEN_ROUND = "open a round"
    EVALUATE = "evaluate"
    JUDGE = "judge"  # with the scores that are in
    SAVE = "save"
    PUBLISH = "publish"
    GIVE_UP = "give up"  # leave the fleet, and make our own model the result
    FAIL = "fail"  # with the reason as the error
    STORE = "store"


class Phase(Struct, frozen=True):
    """All that the life cycle remembers."""

    stage: Stage = Stage.DISCOVERING
    state: State = State.WAITING
    since: float = 0.0  # when the stage began
    exchanges: int = 0  # `Facts.exchanges` when it began
    transfer_seconds: float = 0.0  # `Facts.transfer_seconds` when it began

    resumed: bool = False  # the model was trained before this start
    paused: bool = False  # the trainer is kept waiting in `step()`
    spent_at: float = math.inf  # since when the budget has been spent, while we train or cool
    ended_at: float = 0.0  # when our training ended, or was paused
    work_at_end: int = 0  # the fleet's, at that moment
    exchanges_at_end: int = 0
    behind_since: float = math.inf  # since when others have been training on, well past that
    quiet_since: float = math.inf  # since when no node has trained or been about to
    settled_at: float = 0.0  # since when no link has owed closing exchanges
    result: Optional[Result] = None  # the last that was stored
    lineage: Lineage = Lineage()  # of that result


class Settings(Struct, frozen=True):
    """The options that bear on the life cycle."""

    no_mdns: bool = False
    timeout: float = 20.0
    finish_timeout: float = 3600.0
    stay: bool = False
    resumable: bool = False  # the trainer can train again after it has ended, as `gossipfl run` can
    watch: bool = False  # it never gives up on the fleet


class Facts(Struct, frozen=True):
    """What the node knows at this moment."""

    me: Member
    roster: Roster
    neighbours: Sequence[Member] = ()
    settings: Settings = Settings()
    started: float = 0.0  # when the process came up
    contacts_tried: bool = True  # each known address has had its first try
    layouts_compared: bool = True  # with every live node whose layout is not ours, and none is adapting to it

    trainer_waiting: bool = True  # for its next turn, having ended the last
    leaving: bool = False
    acting: bool = False  # the last action is still running
    data_changed: bool = False  # since the trainer read it
    rereading: bool = False  # that is so early in a round that the round can take the change in
    layout_outgrown: bool = False  # the trainer would change its model to match a peer's

    round_due_at: float = math.inf  # when our data calls for a round after the result
    parents_on_hand: bool = True
    evaluated: bool = False  # the trainer has scored the model that the result names
    unscored: Sequence[Member] = ()  # the peers whose scores are still to come
    reported: bool = False  # the trainer has reported the result
    work_missing: bool = False  # our model lacks much of a live node's

    hot: bool = False
    budget_spent: bool = False
    fleet_work: int = 0

    exchanges: int = 0  # by this process
    exchange_seconds: float = 0.0  # how long one may take here
    transferring: bool = False  # a whole model, to us or from us
    transfer_seconds: float = 0.0  # spent on whole models so far


class Reason(Struct, frozen=True):
    """Why a phase has changed or a node waits, as a line of its log."""

    detail: str
    event: str = "phase changed"
    level: str = "debug"


class Transition(Struct, frozen=True):
    """One decision. If the phase stays and there is no action, `reason` is what the user is waiting for."""

    phase: Phase
    reason: Optional[Reason] = None
    action: Optional[Action] = None
    wake_at: float = math.inf  # when to decide again, if no fact has changed by then
