"""Finding objects in images and videos, and saving copies with the boxes drawn."""

from __future__ import annotations

import contextlib
import itertools
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Iterator, Sequence

import numpy as np
import torch

from gossipfl.data.files import list_files, suffix
from gossipfl.data.images import pixels
from gossipfl.data.notes import Notes
from gossipfl.errors import GossipError, UsageError
from gossipfl.store.files import write_atomically
from gossipfl.tasks.yolo.bridge.detectors import open_detector
from gossipfl.tasks.yolo.bridge.library import SCRATCH, cv2
from gossipfl.weights.tensor_bytes import Array

_VIDEO_SUFFIXES = (".avi", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".webm", ".wmv")
_USUAL_FRAME_RATE = 30.0
_MAX_JPEG_SIDE = 65_500


@dataclass(frozen=True)
class Detection:
    """One object found in an image or a video frame."""

    source: str  # an image's path, or VIDEO:FRAME, from 1
    label: str
    confidence: float
    box: tuple[int, ...]  # left, top, right and bottom, in pixels


@dataclass(frozen=True)
class Segment(Detection):
    """The same with its mask."""

    outline: list[list[int]]  # points of x and y


class Annotator:
    """Runs a detector over images and videos, and saves copies with the boxes drawn."""

    def __init__(self, model_path: Path, device: torch.device, confidence: float, output: Path) -> None:
        self.notes = Notes()
        self.written: list[Path] = []
        self._model = open_detector(model_path).as_yolo()
        self._settings = {"conf": confidence, "device": device, "verbose": False, "project": str(SCRATCH)}
        self._output = output

    def annotate(self, inputs: Sequence[Path]) -> Iterator[Detection]:
        """An unreadable file is an error if it was named, and only a note if it was found in a folder."""
        files = [(file, name, file == path) for path in inputs for file, name in self._files(path)]
        taken = {os.path.realpath(file) for file, _, _ in files}  # an input is never overwritten
        for folder in {os.path.dirname(path) for path in taken}:  # nor a.jpg beside the input a.png
            with contextlib.suppress(OSError):
                taken.update(os.path.join(folder, name) for name in os.listdir(folder))
        for file, name, named in files:
            video = suffix(name) in _VIDEO_SUFFIXES
            stem, ending = os.path.splitext(name)[0], ".mp4" if video else ".jpg"
            marks = itertools.chain([""], (f"-{number}" for number in itertools.count(2)))
            targets = (self._output / f"{stem}{mark}{ending}" for mark in marks)
            target = next(path for path in targets if os.path.realpath(path) not in taken)
            taken.add(os.path.realpath(target))
            try:
                yield from (self._video if video else self._image)(file, target)
                self.written.append(target)
            except pixels.UnreadableImage as error:
                if named:
                    raise UsageError(
                        f"Cannot read {file}: {error}. This model takes images and videos."
                    ) from None
                self.notes.add("Skipped unreadable files", f"{file} ({error})")
            except OSError as error:
                raise GossipError(
                    f"Cannot write {target}: {error.strerror}. Choose another --output."
                ) from None
        if not self.written:
            raise UsageError(" ".join(["Found no image or video to look at.", *self.notes.lines()]))

    def _files(self, path: Path) -> list[tuple[Path, str]]:
        """The input files, each with its relative name in the output folder."""
        if os.path.isfile(path):
            return [(path, path.name)]
        if not os.path.isdir(path):
            raise UsageError(f"{path} is neither a file nor a folder.")
        output = Path(os.path.realpath(self._output))
        # An output folder inside this one holds our own copies, of an earlier call.
        earlier = output if Path(os.path.realpath(path)) in output.parents else None
        return [
            (path / name, name)
            for name in list_files(path, self.notes)
            if (pixels.is_image_name(name) or suffix(name) in _VIDEO_SUFFIXES)
            and earlier not in Path(os.path.realpath(path / name)).parents
        ]

    def _image(self, file: Path, target: Path) -> list[Detection]:
        image = read_image(file)
        if max(image.shape) > _MAX_JPEG_SIDE:
            raise pixels.UnreadableImage(f"a side is over {_MAX_JPEG_SIDE:,} pixels")
        found, drawn = self._detect(image, str(file))
        target.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(target, cv2.imencode(".jpg", drawn)[1].tobytes())
        return found

    def _video(self, file: Path, target: Path) -> Iterator[Detection]:
        with contextlib.ExitStack() as stack:
            # Absolute, so that no file name can pass for a URL.
            reader = cv2.VideoCapture(os.path.abspath(file), cv2.CAP_FFMPEG)
            stack.callback(reader.release)
            more, frame = reader.read()
            if not more:
                raise pixels.UnreadableImage("not a video that OpenCV can decode")
            rate, promised = reader.get(cv2.CAP_PROP_FPS), reader.get(cv2.CAP_PROP_FRAME_COUNT)
            target.parent.mkdir(parents=True, exist_ok=True)
            form = (cv2.VideoWriter_fourcc(*"mp4v"), rate if 0 < rate < 1000 else _USUAL_FRAME_RATE)
            writer = cv2.VideoWriter(os.path.abspath(target), *form, frame.shape[1::-1])
            stack.callback(writer.release)
            if not writer.isOpened():
                raise OSError(0, "OpenCV cannot make an MP4 file there")
            number = 0
            while more:
                number += 1
                found, drawn = self._detect(frame, f"{file}:{number}")
                writer.write(drawn)
                yield from found
                more, frame = reader.read()
            writer.release()
            written = cv2.VideoCapture(os.path.abspath(target), cv2.CAP_FFMPEG)
            stack.callback(written.release)
            if not written.isOpened():  # the writer never reports a failure
                raise OSError(0, "the disk may be full")
            if number < 0.9 * promised:
                self.notes.add("Videos that end early", f"{file} ({number:,} of {promised:,.0f} frames)")

    def _detect(self, image: Array, source: str) -> tuple[list[Detection], Array]:
        try:
            (result,) = self._model.predict(image, **self._settings)
        except cv2.error:  # 8.3 scales a thin strip to no pixels at all
            raise pixels.UnreadableImage("it cannot be scaled to the model's size") from None
        found = [
            Detection(source, result.names[int(label)], confidence, tuple(map(round, box)))
            for *box, confidence, label in result.boxes.data.tolist()
        ]
        if result.masks is not None:
            found = [
                Segment(**vars(each), outline=np.rint(xy).astype(int).tolist())
                for each, xy in zip(found, result.masks.xy)
            ]
        return found, result.plot()


def read_image(file: Path) -> Any:
    """Upright, in OpenCV's order of colours. Raises UnreadableImage."""
    with pixels.opened(file) as image:
        return np.ascontiguousarray(np.asarray(pixels.upright(image).convert("RGB"))[..., ::-1])
