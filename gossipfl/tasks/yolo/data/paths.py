"""Finding the images that a data.yaml names, though its paths were written on another machine."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
from pathlib import Path
from typing import Iterator, Sequence

from gossipfl.data.files import MAX_FILES, SPLIT_NAMES, list_files, read_bytes, suffix
from gossipfl.data.images.pixels import OPENCV_SUFFIXES
from gossipfl.data.names import quoted, some
from gossipfl.data.notes import Notes
from gossipfl.errors import UsageError
from gossipfl.store.files import decode_text
from gossipfl.tasks.yolo.data.data_yaml import DataYaml, is_path, read_data_yaml

_MAX_LIST_BYTES = 2**27
_MAX_LEVELS = 12  # trailing path components that are tried beside the data.yaml
_MAX_MISSING = 1000  # lines at the head of a list, before it is taken for a list of something else


def find_images(data_yaml: DataYaml, entries: Sequence[str], notes: Notes) -> tuple[list[Path], list[Path]]:
    """The folders or list files that one split's entries resolve to, and the images in them."""
    roots: list[Path] = []
    images: list[Path] = []
    for entry in entries:
        path = _existing(_candidates(data_yaml, entry), or_folder=True)
        if path is None:
            raise _not_found(data_yaml.file, entry, _candidates(data_yaml, entry))
        if path in roots:
            continue
        if os.path.isdir(path):
            found = [path / name for name in list_files(path, notes) if suffix(name) in OPENCV_SUFFIXES]
        else:
            found = [path] if suffix(path.name) in OPENCV_SUFFIXES else _listed(data_yaml, path, notes)
        if not found:
            raise UsageError(f"{data_yaml.file} names {quoted(entry)}, and {path} holds no images.")
        roots.append(path)
        images += found
        if len(images) > MAX_FILES:
            raise UsageError(f"{data_yaml.file} names over {MAX_FILES:,} images for one split.")
    return roots, list(dict.fromkeys(images))


def label_file(image: Path) -> Path | None:
    """In the `labels` folder that matches the last `images` folder, or else beside the image."""
    endings = (".txt", ".TXT")
    return _existing(path.with_suffix(ending) for path in _label_places(image) for ending in endings)


def paths_to_watch(file: Path) -> set[Path]:
    """A data.yaml and the folders of its images and labels, and where a missing one may appear."""
    try:
        data_yaml = read_data_yaml(file)
    except UsageError:
        return {file}
    paths = {file}
    for entry in (*data_yaml.train, *data_yaml.val):
        for root in _candidates(data_yaml, entry):
            folder = root.parent if os.path.isfile(root) else root
            paths.update((folder, *(place.parent for place in _label_places(folder / "any"))))
            if os.path.exists(root):
                break
        with contextlib.suppress(UsageError):
            images = find_images(data_yaml, [entry], Notes())[1]
            examples = {image.parent: image for image in images}.values()
            for image in (*examples, *filter(os.path.islink, images)):
                paths.update(place.parent for place in _label_places(image))
    return {path for path in paths if paths.isdisjoint(path.parents)}


def _label_places(image: Path) -> Iterator[Path]:
    for resolve in (str, os.path.realpath):
        parts = Path(resolve(image)).parts
        folders = [part.lower() for part in parts[:-1]]
        if "images" in folders:
            level = len(folders) - 1 - folders[::-1].index("images")
            for name in ("labels", "Labels"):
                yield Path(*parts[:level], name, *parts[level + 1 :])
    yield image


def listed_lines(file: Path) -> list[str]:
    data = read_bytes(file, _MAX_LIST_BYTES + 1)
    if len(data) > _MAX_LIST_BYTES:
        raise UsageError(f"{file} is over {_MAX_LIST_BYTES // 2**20} MiB, too large for a list of images.")
    matches = itertools.islice(re.finditer("[^\r\n]+", decode_text(data, file)), MAX_FILES + 1)
    lines = [match[0].strip().strip('"') for match in matches]
    if len(lines) > MAX_FILES:
        raise UsageError(f"{file} has over {MAX_FILES:,} lines, too many for a list of images.")
    return [line for line in lines if line.strip("\0\x1a")]


def _listed(data_yaml: DataYaml, file: Path, notes: Notes) -> list[Path]:
    lines = listed_lines(file)
    images: list[Path] = []
    missing: list[str] = []
    for line in (line for line in dict.fromkeys(lines) if is_path(line) and suffix(line) in OPENCV_SUFFIXES):
        if image := _existing(_candidates(data_yaml, line, file.parent)):
            images.append(image)
        else:
            missing.append(line)
        if not images and len(missing) >= _MAX_MISSING:
            break
    if missing and not images:
        raise _not_found(file, missing[0], _candidates(data_yaml, missing[0], file.parent))
    notes.add(f"Skipped images that {file.name} lists and that are not there", *missing)
    return images


def _candidates(data_yaml: DataYaml, entry: str, *first: Path) -> Iterator[Path]:
    """The likeliest first. The working directory plays no part."""
    folder = Path(os.path.abspath(data_yaml.file)).parent
    entry, root = (os.path.expanduser(text.replace("\\", "/")) for text in (entry, data_yaml.root))
    # Roboflow writes ../train/images for a folder that lies beside the file.
    variants = [entry, entry[3:]] if entry.startswith("../") else [entry]
    roots = [folder / root, folder.parent / root, folder / "datasets" / root] if root else []
    for base in (*first, *roots, folder):
        for variant in reversed(variants) if data_yaml.from_roboflow else variants:
            yield Path(os.path.normpath(base / variant))

    # The set has been moved, so try ever shorter suffixes of the path.
    whole = entry if re.match("/|[A-Za-z]:/", entry) else f"{root}/{entry}"
    parts = [part for part in whole.split("/") if part not in ("", ".", "..")][-_MAX_LEVELS:]
    for start in range(len(parts)):
        yield folder.joinpath(*parts[start:])
        if len(parts) - start > 2:
            yield folder.parent.joinpath(*parts[start:])
        if parts[start].lower() in SPLIT_NAMES:
            break  # a shorter suffix could be another split's


def _existing(candidates: Iterator[Path], *, or_folder: bool = False) -> Path | None:
    """Never a pipe or a device, which could block for ever."""
    found = (path for path in candidates if os.path.isfile(path) or (or_folder and os.path.isdir(path)))
    return next(found, None)


def _not_found(file: Path, entry: str, tried: Iterator[Path]) -> UsageError:
    paths = [f"{path!s:.200}" for path in dict.fromkeys(tried)]
    return UsageError(f"{file} names {quoted(entry)}, which is not there. Tried {some(paths, 12)}.")
