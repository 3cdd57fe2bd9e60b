"""The trials, by name."""

from __future__ import annotations

from benchmarks.accuracy.trials import Trial

_EPOCHS = 5
_SLOW_LINK = {"speeds": (1,) * 5, "batch": 32, "step_seconds": 0.03}

TRIALS = {
    "2-classes-sgd": Trial("batchnorm", "classes:2", "sgd", _EPOCHS, pulled=True),
    "2-classes-adamw": Trial("batchnorm", "classes:2", "adamw", _EPOCHS),
    "dirichlet-sgd": Trial("batchnorm", "dirichlet:0.1", "sgd", _EPOCHS),
    "dirichlet-adamw": Trial("batchnorm", "dirichlet:0.1", "adamw", _EPOCHS),
    "speeds-1111": Trial("batchnorm", "classes:2", "sgd", _EPOCHS, speeds=(1, 1, 1, 1)),
    "speeds-10111": Trial("batchnorm", "classes:2", "sgd", _EPOCHS, speeds=(10, 1, 1, 1)),
    "1000-mbit": Trial("mlp", "classes:2", "sgd", 2, mbit=1000, **_SLOW_LINK),
    "2-mbit": Trial("mlp", "classes:2", "sgd", 2, mbit=2, **_SLOW_LINK),
    "no-budget": Trial("mlp", "classes:5", "adamw", 3, speeds=(1, 1), budget=False),
}
