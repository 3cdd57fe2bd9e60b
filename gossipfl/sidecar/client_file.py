"""Assembling the client file from the package's modules, and writing it."""

from __future__ import annotations

import ast
from collections import defaultdict
from pathlib import Path

from gossipfl.errors import UsageError
from gossipfl.store.files import write_atomically

NAME = "gossipfl_client.py"
_OPENING = b'"""The gossipfl client:'
_PACKAGE = Path(__file__).parents[1]
# The first gives the file its docstring. Each of the others follows those that it imports.
MODULES = (
    "sidecar/client/__init__.py",
    "errors.py",
    "adapters/portable/arguments.py",
    "adapters/portable/metrics.py",
    "adapters/portable/model.py",
    "adapters/portable/arrays.py",
    "adapters/portable/torch_arrays.py",
    "adapters/portable/torch_optimizer.py",
    "adapters/portable/torch_products.py",
    "adapters/portable/torch_module.py",
    "adapters/portable/user_scores.py",
    "adapters/portable/frozen_base.py",
    "adapters/portable/peft_folder.py",
    "adapters/portable/extra_state.py",
    "adapters/portable/sharing.py",
    "adapters/portable/batches.py",
    "adapters/portable/trainer_link.py",
    "adapters/portable/transformers_trainer.py",
    "adapters/portable/lightning_trainer.py",
    "sidecar/wire.py",
    "sidecar/client/keras_model.py",
    "sidecar/client/commands.py",
    "sidecar/client/connection.py",
    "sidecar/client/node.py",
)


def source() -> bytes:
    """The modules one after another. Their imports of each other go, and the rest move to the top."""
    imports: list[ast.Import | ast.ImportFrom] = []
    docstrings, bodies = [], []
    for module in MODULES:
        text = (_PACKAGE / module).read_text("ascii")
        tree = ast.parse(text)
        own_imports = [each for each in tree.body if isinstance(each, (ast.Import, ast.ImportFrom))]
        imports += own_imports
        docstrings.append(ast.get_docstring(tree))
        head_end = [tree.body[0], *own_imports][-1].end_lineno
        bodies.append("\n".join(text.splitlines()[head_end:]).strip())
    sections = [f'"""{docstrings[0]}\n"""\n\n{_merged(imports)}\n\n{bodies[0]}']
    for module, docstring, body in zip(MODULES[1:], docstrings[1:], bodies[1:]):
        heading = f"---- gossipfl/{module} ----\n{docstring}".splitlines()
        sections.append("".join(f"# {line}".rstrip() + "\n" for line in heading) + f"\n{body}")
    return ("\n\n\n".join(sections) + "\n").encode("ascii")


def _merged(imports: list[ast.Import | ast.ImportFrom]) -> str:
    lines: set[str] = set()
    names_from = defaultdict(set)
    for statement in imports:
        names = [f"{each.name} as {each.asname}" if each.asname else each.name for each in statement.names]
        if isinstance(statement, ast.Import):
            lines.update(f"import {name}" for name in names)
        elif not str(statement.module).startswith("gossipfl."):
            names_from[statement.module].update(names)
    from_lines = [f"from {module} import {', '.join(sorted(names))}" for module, names in names_from.items()]
    return "\n".join([*sorted(lines), *from_lines])


def write(target: Path) -> Path:
    """`target` is a .py file or a folder. Only an earlier client is ever replaced."""
    path = target if target.suffix == ".py" else target / NAME
    try:
        if path.exists():
            with path.open("rb") as file:
                if file.read(len(_OPENING)) not in (_OPENING, b""):
                    raise UsageError(f"{path} exists and is not a gossipfl client. Choose another name.")
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, source())
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}.") from None
    return path
