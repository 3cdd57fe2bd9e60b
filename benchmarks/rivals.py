"""The rivals' own virtual environments, made on first use. None of them is a dependency of gossipfl."""

from __future__ import annotations

import subprocess
import sys
from pathlib import Path

from filelock import FileLock

ROOT = Path(__file__).resolve().parent.parent
REQUIREMENTS = {
    # bitsandbytes supplies one of hivemind's 8-bit codecs, and all three fail to decode under NumPy 2.4.
    "hivemind": ["hivemind==1.1.12", "bitsandbytes", "numpy<2.4"],
    "flower": ["flwr==1.42.*"],
}


def python_for(package: str) -> Path:
    """The interpreter that has `package`: a rival's own, or this one for gossipfl and torch."""
    if package not in REQUIREMENTS:
        return Path(sys.executable)
    folder = ROOT / f".venv-{package}"
    python = folder / "bin" / "python"
    # Written last, so that an interrupted install is tried again.
    stamp = folder / "installed.txt"
    wanted = "\n".join([*REQUIREMENTS[package], (ROOT / "constraints.txt").read_text()])
    folder.mkdir(exist_ok=True)
    with FileLock(folder / "install.lock"):
        if not stamp.exists() or stamp.read_text() != wanted:
            print(f"Installing {package} in {folder.name}; this happens once.", file=sys.stderr)
            subprocess.run([sys.executable, "-m", "venv", folder], check=True)
            install = [str(python), "-m", "pip", "install", "--quiet", "-c", str(ROOT / "constraints.txt")]
            # torch goes first, so that every contender computes with the same build.
            subprocess.run([*install, "torch"], check=True)
            subprocess.run([*install, *REQUIREMENTS[package]], check=True)
            stamp.write_text(wanted)
    return python
