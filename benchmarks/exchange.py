"""One averaging round between two hosts: its time, CPU and bytes, for gossipfl and its rivals.

Both hosts hold the same float32 weights, in YOLOv8s's shapes. Before each round, each adds its own
noise to every weight. Two rounds of first contact and warm-up are left out.

Time is the median over the rounds, each taken at its slower end. A rival's round is one call. gossipfl
pauses between exchanges, so its round is the time it logs from the handshake to handing over the pull.

CPU and bytes are the kernel's counts for all processes on both hosts, over all the rounds, divided by
their number; only the CPU of the stand-in for training is subtracted, which makes the noise and sleeps
between steps. gossipfl is thus also charged for its pauses: the member table, good snapshots, checkpoints,
and a call of `step()` every 20 ms.

"Gap left" shows that averaging took place: the distance between the hosts' weights after a round, as a
share of the distance before it. Processes may use every core, with one compute thread each.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from statistics import median

import click

from benchmarks.crew import Crew, WorkerError, start_crew
from benchmarks.report import announce, names_option, print_table, ratio, require_hosts, save_results
from benchmarks.usage import cpu_seconds, peak_bytes
from benchmarks.workers.rounds import RoundsJob

WARM_UP_ROUNDS = 2
# A round can fail and still return, quickly. Noise has full rank, so a low-rank round takes out little of it.
MAX_GAP_LEFT, MAX_LOW_RANK_GAP_LEFT = 0.5, 0.997
LINKS = {"unshaped": None, "100": 100}
CONTENDERS = {
    "gloo": "exchange_gloo",
    "hivemind": "exchange_hivemind",
    "hivemind-8bit": "exchange_hivemind",
    "flower": "exchange_flower",
    "gossipfl": "exchange_gossipfl",
}


@dataclass(frozen=True)
class Result:
    """Figures for one round; CPU and bytes are of both hosts together."""

    seconds: float
    cpu_seconds: float
    wire_bytes: float
    gap_left: float
    added_peak_bytes: int  # above the worker with only its weights; a rival's helper processes are not seen
    round_seconds: list[float]


def measure(contender: str, job: RoundsJob, mbit: float | None, rounds: int) -> Result:
    label = f"exchange {contender} {job.copies} {mbit or 'unshaped'}"
    average = _await_exchange if contender == "gossipfl" else _call_average
    with start_crew(CONTENDERS[contender], job, label=label, mbit=mbit, pinned=False) as crew:
        crew.replies()
        bare = {worker.process.pid: peak_bytes(worker.process.pid) for worker in crew.workers}
        crew.ask("connect")
        for _ in range(WARM_UP_ROUNDS):
            crew.ask("perturb")
            average(crew)

        times, gaps, stand_in_cpu = [], [], 0.0
        logged_before = len(crew.workers[0].exchanges())
        bytes_before, cpu_before = crew.bytes_sent(), cpu_seconds(crew.hosts)
        for _ in range(rounds):
            stand_in_cpu += sum(crew.ask("perturb"))
            gap = math.dist(*crew.ask("sample"))
            seconds, waiting_cpu = average(crew)
            times.append(seconds)
            stand_in_cpu += waiting_cpu
            gaps.append(math.dist(*crew.ask("sample")) / gap)
        if median(gaps) > (MAX_LOW_RANK_GAP_LEFT if contender == "gossipfl" else MAX_GAP_LEFT):
            raise WorkerError(f"{contender} did not average the weights; see {crew.workers[0].log}")
        # gossipfl sets its own pace, and with a small model it fits in more exchanges than were awaited.
        made = max(rounds, len(crew.workers[0].exchanges()) - logged_before)
        return Result(
            seconds=median(times),
            cpu_seconds=(cpu_seconds(crew.hosts) - cpu_before - stand_in_cpu) / made,
            wire_bytes=(crew.bytes_sent() - bytes_before) / made,
            gap_left=median(gaps),
            added_peak_bytes=max(peak_bytes(pid) - before for pid, before in bare.items()),
            round_seconds=times,
        )


def _call_average(crew: Crew) -> tuple[float, float]:
    """The round's time, and the CPU of the stand-in for training."""
    return max(seconds for seconds, _ in crew.ask("average")), 0.0


def _await_exchange(crew: Crew) -> tuple[float, float]:
    seen = {worker: len(worker.exchanges()) for worker in crew.workers}
    crew.tell("average")
    crew.wait_until(lambda: all(len(worker.exchanges()) > n for worker, n in seen.items()), "an exchange")
    waiting_cpu = sum(cpu for _, cpu in crew.ask("stop"))
    return max(worker.exchanges()[n]["seconds"] for worker, n in seen.items()), waiting_cpu


def _print(title: str, results: dict[str, Result]) -> None:
    ours = results.get("gossipfl")
    print_table(
        title,
        ["", "Seconds", "/ gossipfl", "CPU seconds", "/ gossipfl", "MB", "/ gossipfl", "Gap left"],
        [
            [
                contender,
                f"{result.seconds:.3f}",
                ratio(result.seconds, ours and ours.seconds),
                f"{result.cpu_seconds:.3f}",
                ratio(result.cpu_seconds, ours and ours.cpu_seconds),
                f"{result.wire_bytes / 1e6:.2f}",
                ratio(result.wire_bytes, ours and ours.wire_bytes),
                f"{result.gap_left:.0%}",
            ]
            for contender, result in results.items()
        ],
    )


@click.command(help=__doc__)
@names_option("--only", CONTENDERS, "The contenders to run.")
@names_option("--links", LINKS, "The links to try, in Mbit/s.")
@click.option("--rounds", type=click.IntRange(1), default=5, show_default=True)
@click.option(
    "--codec",
    type=click.Choice(["uniform", "quantile", "blockwise"]),
    default="blockwise",
    show_default=True,
    help="The codec of hivemind-8bit; the default is as fast as any, and loses the least.",
)
def main(only: list[str], links: list[str], rounds: int, codec: str) -> None:
    require_hosts()
    results: dict[str, dict[str, Result]] = {}
    for link in links:
        title = f"{LINKS[link]} Mbit/s" if LINKS[link] else link
        results[link] = {}
        for contender in only:
            announce(f"{contender}, {title}")
            job = RoundsJob(1, codec if contender == "hivemind-8bit" else "none")
            results[link][contender] = measure(contender, job, LINKS[link], rounds)
        _print(f"One round of YOLOv8s, {title}", results[link])
        save_results("exchange", results)


if __name__ == "__main__":
    main()
