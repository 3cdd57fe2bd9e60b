"""Two nodes, each with one room's sensor readings: classes, windows, regression and anomalies.

    python -m benchmarks.rooms --data FOLDER

FOLDER is UCI data set 427 (Torres, Visvanathan and Ranasinghe), with `S1_Dataset` and `S2_Dataset`.
Every fourth file of each room is held out. The time column is ignored, as the script's order gives the label
away. Each model is scored through `gossipfl predict`.

\b
classes  each room alone, the fleet, each room's personal model, and the fleet with --window 16
regress  the frontal acceleration from the other readings, beside scikit-learn's gradient boosting
anomaly  with no labels and without walking, which is then to be found, beside IsolationForest
"""

from __future__ import annotations

import statistics
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any, Callable, Iterator

import click
import numpy as np

from benchmarks.report import announce, names_option, print_table, save_results
from benchmarks.runs import predictions, train
from gossipfl.tasks.scores import classifier_scores
from testbed.processes import GOSSIPFL

ROOMS = ("S1_Dataset", "S2_Dataset")
HELD_OUT_ONE_IN = 4
READINGS = ["frontal", "vertical", "lateral", "antenna", "rssi", "phase", "frequency"]
WALKING = 4

Scores = Iterator["tuple[str, list[float]]"]  # on each room's files, and on both


class Room:
    """Its files, without the time, as arrays whose last column is the activity."""

    def __init__(self, source: Path) -> None:
        files = [np.loadtxt(path, delimiter=",", ndmin=2)[:, 1:] for path in sorted(source.glob("d*"))]
        self.test = files[HELD_OUT_ONE_IN - 1 :: HELD_OUT_ONE_IN]
        self.train = [each for index, each in enumerate(files) if (index + 1) % HELD_OUT_ONE_IN]


def write(folder: Path, files: list[np.ndarray], *, labelled: bool) -> list[Path]:
    folder.mkdir(parents=True)
    columns = [*READINGS, "activity"] if labelled else READINGS
    paths = [folder / f"{index:03}.csv" for index in range(len(files))]
    for path, rows in zip(paths, files):
        np.savetxt(path, rows[:, : len(columns)], "%g", ",", header=",".join(columns), comments="")
    return paths


def fleet(
    folder: Path, parts: list[list[np.ndarray]], seed: int, *flags: Any, labelled: bool = False
) -> list[Path]:
    """Returns each node's state folder."""
    data = [
        write(folder / f"data{index}", files, labelled=labelled)[0].parent
        for index, files in enumerate(parts)
    ]
    return [
        node.state
        for node in train(folder, [[*GOSSIPFL, "run", "--data", each, *flags] for each in data], seed=seed)
    ]


def predicted(model: Path, room: Room, key: str) -> np.ndarray:
    with tempfile.TemporaryDirectory() as folder:
        rows = predictions(model, write(Path(folder, "test"), room.test, labelled=False))
    return np.array([float(row[key]) for row in rows])


def by_room(
    score: Callable[..., float], rooms: list[Room], guesses: list[np.ndarray], skipped: int = 0
) -> list[float]:
    """Leaves out the first `skipped` rows of each file, for which there may be no guess."""
    kept = [np.concatenate([np.arange(len(rows)) >= skipped for rows in room.test]) for room in rooms]
    truths = [np.concatenate(room.test)[each] for room, each in zip(rooms, kept)]
    guesses = [guess[each] if len(guess) == len(each) else guess for guess, each in zip(guesses, kept)]
    return [*map(score, truths, guesses), score(np.concatenate(truths), np.concatenate(guesses))]


def classes(folder: Path, rooms: list[Room], seed: int) -> Scores:
    def macro_f1(rows: np.ndarray, labels: np.ndarray) -> float:
        return classifier_scores(Counter(zip(rows[:, -1].tolist(), labels.tolist())))["macro_f1"]

    def scores(models: list[Path]) -> list[float]:
        return by_room(macro_f1, rooms, [predicted(*pair, "label") for pair in zip(models, rooms)])

    def run(name: str, members: list[Room], *flags: Any) -> list[Path]:
        return fleet(
            folder / name,
            [room.train for room in members],
            seed,
            "--label",
            "activity",
            *flags,
            labelled=True,
        )

    for number, room in enumerate(rooms, 1):
        yield f"macro-F1, room {number} alone", scores(run(f"alone{number}", [room]) * 2)
    states = run("fleet", rooms, "--personalise")
    yield "macro-F1, the fleet", scores(states)
    personal = [state / "personal.safetensors" for state in states]
    yield "macro-F1, --personalise", scores([each if each.exists() else each.parent for each in personal])
    yield "macro-F1, the fleet with --window 16", scores(run("window", rooms, "--window", 16))


def regress(folder: Path, rooms: list[Room], seed: int) -> Scores:
    from sklearn.ensemble import HistGradientBoostingRegressor

    def rmse(rows: np.ndarray, values: np.ndarray) -> float:
        return float(np.sqrt(np.mean((rows[:, 0] - values) ** 2)))

    state, _ = fleet(folder, [room.train for room in rooms], seed, "--task", "regress", "--label", "frontal")
    yield "RMSE, the fleet", by_room(rmse, rooms, [predicted(state, room, "value") for room in rooms])
    pooled = np.concatenate([rows for room in rooms for rows in room.train])
    rival = HistGradientBoostingRegressor(random_state=seed).fit(pooled[:, 1:-1], pooled[:, 0])
    guesses = [rival.predict(np.concatenate(room.test)[:, 1:-1]) for room in rooms]
    yield "RMSE, gradient boosting on pooled data", by_room(rmse, rooms, guesses)


def anomaly(folder: Path, rooms: list[Room], seed: int) -> Scores:
    from sklearn.ensemble import IsolationForest
    from sklearn.metrics import roc_auc_score

    def auroc(rows: np.ndarray, scores: np.ndarray) -> float:
        return float(roc_auc_score(rows[:, -1] == WALKING, scores))

    usual = [[rows[rows[:, -1] != WALKING] for rows in room.train] for room in rooms]
    for name, flags in (("the fleet", ()), ("the fleet with --window 16", ("--window", 16))):
        state, _ = fleet(folder / name, usual, seed, "--task", "anomaly", *flags)
        scores = [predicted(state, room, "score") for room in rooms]
        yield f"AUROC, {name}", by_room(auroc, rooms, scores, skipped=15)
    rival = IsolationForest(random_state=seed).fit(
        np.concatenate([rows for part in usual for rows in part])[:, :-1]
    )
    guesses = [-rival.score_samples(np.concatenate(room.test)[:, :-1]) for room in rooms]
    yield "AUROC, IsolationForest on pooled data", by_room(auroc, rooms, guesses, skipped=15)


PARTS = {"classes": classes, "regress": regress, "anomaly": anomaly}


@click.command(help=__doc__)
@click.option("--data", type=click.Path(exists=True, file_okay=False, path_type=Path), required=True)
@names_option("--only", PARTS, "The parts to run.")
@click.option("--seeds", default=3, show_default=True)
def main(data: Path, only: list[str], seeds: int) -> None:
    rooms, results = [Room(data / name) for name in ROOMS], {}
    for part in only:
        for seed in range(seeds):
            with tempfile.TemporaryDirectory() as folder:
                for name, scores in PARTS[part](Path(folder), rooms, seed):
                    announce(f"{name}, seed {seed}: {np.round(scores, 3)}")
                    results.setdefault(name, []).append(scores)
    rows = [
        [name, *(f"{statistics.mean(each):.3f}" for each in zip(*runs))] for name, runs in results.items()
    ]
    print_table(f"On held-out files, mean of {seeds} seeds", ["", "Room 1", "Room 2", "Both"], rows)
    save_results("rooms", results)


if __name__ == "__main__":
    main()
