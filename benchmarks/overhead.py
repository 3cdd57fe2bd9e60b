"""The training speed that gossip costs: two nodes, one core each, on an unshaped link.

A machine's speed drifts, so the same two processes take turns: a spell alone, a spell as a fleet, a
spell alone, and so on. Each spell with gossip is compared with the mean of its two neighbours. The table
gives the median loss and its range. Joining, a warm-up that covers first contact, and the finish are
left out. The nodes do not say that they hold the same data, so their first 120 steps count as skewed.

"CPU share" is a second view that drift does not touch: the part of the processes' CPU time spent in
`step()` and in the node's threads. It misses what gossip costs the training itself, through the CPU's
caches and the interpreter's lock. The longest `step()` is wall time, so it includes any moment at which
the node's threads had the one core.
"""

from __future__ import annotations

import time
from dataclasses import dataclass
from statistics import mean, median

import click

from benchmarks.crew import Crew, start_crew
from benchmarks.report import announce, data_option, names_option, print_table, require_hosts, save_results
from benchmarks.workers.training import TrainingJob

# For each model, the seconds of warm-up and of measurement: a spell must span several exchanges.
SPELL_SECONDS = {"50k": (2, 8), "11M": (6, 24)}
WARM_UP_ALONE_SECONDS = 1


@dataclass(frozen=True)
class Spell:
    """Both nodes together."""

    samples_per_second: float
    longest_step_seconds: float
    cpu_share: float
    bytes_per_second: float


@dataclass(frozen=True)
class Result:
    alone: list[Spell]
    gossiping: list[Spell]

    def losses(self) -> list[float]:
        return [
            1 - spell.samples_per_second / mean([before.samples_per_second, after.samples_per_second])
            for before, spell, after in zip(self.alone, self.gossiping, self.alone[1:])
        ]

    def cpu_share(self) -> float:
        """Less what the loop's own timekeeping takes, which the spells alone show."""
        return mean(spell.cpu_share for spell in self.gossiping) - mean(
            spell.cpu_share for spell in self.alone
        )


def _run_spell(crew: Crew, kind: str, warm_up: float, seconds: float) -> Spell:
    crew.replies()
    crew.ask(kind)
    time.sleep(warm_up)
    bytes_before = crew.bytes_sent()
    crew.tell("measure")
    time.sleep(seconds)
    sent = crew.bytes_sent() - bytes_before
    nodes = crew.ask("stop")
    return Spell(
        samples_per_second=sum(node["samples_per_second"] for node in nodes),
        longest_step_seconds=max(node["longest_step_seconds"] for node in nodes),
        cpu_share=mean(node["cpu_share"] for node in nodes),
        bytes_per_second=sent / seconds,
    )


def measure(model: str, data: str, repeats: int, seconds: float | None) -> Result:
    warm_up, usual_seconds = SPELL_SECONDS[model]
    seconds = seconds or usual_seconds
    with start_crew(
        "overhead_gossipfl", TrainingJob(model, data, epochs=1), label=f"overhead {model}"
    ) as crew:
        result = Result([_run_spell(crew, "alone", warm_up, seconds / 2)], [])
        for repeat in range(repeats):
            announce(f"{model} weights, {repeat + 1} of {repeats}")
            result.gossiping.append(_run_spell(crew, "gossip", warm_up, seconds))
            result.alone.append(_run_spell(crew, "alone", WARM_UP_ALONE_SECONDS, seconds / 2))
    return result


def _row(model: str, result: Result) -> list[str]:
    losses = result.losses()
    return [
        model,
        f"{median(spell.samples_per_second for spell in result.alone):.0f}",
        f"{median(spell.samples_per_second for spell in result.gossiping):.0f}",
        f"{median(losses):.1%}",
        f"{min(losses):.1%} to {max(losses):.1%}",
        f"{result.cpu_share():.1%}",
        f"{max(spell.longest_step_seconds for spell in result.gossiping) * 1000:.1f}",
        f"{mean(spell.bytes_per_second for spell in result.gossiping) / 1e6:.2f}",
    ]


@click.command(help=__doc__)
@names_option("--only", SPELL_SECONDS, "The models to run, by their number of weights.")
@click.option("--repeats", type=click.IntRange(1), default=5, show_default=True)
@click.option("--seconds", type=click.FloatRange(1), help="Replaces the length of each spell with gossip.")
@data_option
def main(only: list[str], repeats: int, seconds: float | None, data: str) -> None:
    require_hosts()
    results = {model: measure(model, data, repeats, seconds) for model in only}
    print_table(
        "Training lost to gossip: two nodes together, one core each",
        [
            "Weights",
            "Samples/s alone",
            "With gossip",
            "Lost",
            "Range",
            "CPU share",
            "Longest step(), ms",
            "MB/s",
        ],
        [_row(model, result) for model, result in results.items()],
    )
    save_results("overhead", results)


if __name__ == "__main__":
    main()
