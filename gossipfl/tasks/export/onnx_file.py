"""`gossipfl export`: a trained model as an ONNX file, checked against torch before it is written."""

from __future__ import annotations

import os
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from gossipfl.data.notes import Notes
from gossipfl.errors import GossipError, UsageError
from gossipfl.store.files import write_atomically
from gossipfl.store.folder import model_file_at
from gossipfl.tasks.export.exportable import (
    Exportable,
    evenly_spaced,
    exportable_classifier,
    quiet_conversion,
)
from gossipfl.tasks.task_file import report_errors_in
from gossipfl.tasks.trained_file import TrainedTaskFile
from gossipfl.tasks.yolo import holds_detector

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
try:
    import onnx
    import onnxruntime
    import onnxruntime.quantization
    import onnxruntime.transformers.float16
except ImportError as _error:
    raise GossipError(
        f"Export needs the extra `onnx` ({_error}). In a clone of gossipfl, run: pip install '.[onnx]'"
    ) from None

_CHECKED_SAMPLES = 32
_FLOAT32_TOLERANCE = 1e-3  # float32 may differ from torch by this much, through another order of sums
_WARN_DIFFERENCE = 0.2  # a difference that is worth a warning, at a lower precision
# In int8, boxes and scores could not share the output's one scale.
_QUANTIZED_OPS = ["Conv", "Gemm", "MatMul"]
# TensorRT takes only zero points of 0, and no int32 bias.
_FOR_TENSORRT = {"ActivationSymmetric": True, "WeightSymmetric": True, "QuantizeBias": False}


@dataclass(frozen=True)
class ExportResult:
    """The file that was written, and how closely it matches torch."""

    path: Path
    size: int
    samples: int  # checked on; 0 if on noise
    differences: dict[str, float]  # the largest from torch, on a scale of 0 to 1
    notes: list[str]


def export(
    model_path: Path, output: Path | None, precision: str, data: Path | None, task_file: Path | None = None
) -> ExportResult:
    """`data` holds samples to check on, and to calibrate int8 with."""
    model_path = model_file_at(model_path)
    name = model_path.stem + ("" if precision == "float32" else f".{precision}") + ".onnx"
    path = output or model_path.parent
    if not (output and output.suffix) or os.path.isdir(path):
        path /= name
    if path.suffix.lower() != ".onnx":
        raise UsageError(f"--output must be a folder or end in .onnx, not {path}.")
    notes = Notes()
    if task_file:
        with report_errors_in(task_file):
            model = TrainedTaskFile(task_file, model_path, data).exportable()
    elif holds_detector(model_path):
        from gossipfl.tasks.yolo.bridge.export import exportable_detector

        model = exportable_detector(model_path, data, notes)
    else:
        model = exportable_classifier(model_path, data, notes)

    onnxruntime.disable_telemetry_events()
    onnxruntime.set_default_logger_severity(3)
    graph, checked = _at_precision(model, precision), evenly_spaced(model.samples, _CHECKED_SAMPLES)
    with quiet_conversion():  # an old onnxruntime lacks some operators at a lower precision
        differences = _check(graph, model, list(checked) or [model.noise])
    worst, warned = np.max(list(differences.values())), notes.lines()
    if not worst <= (_FLOAT32_TOLERANCE if precision == "float32" else 1):
        raise GossipError(
            f"As {precision}, the model's output differs from torch's by {worst:.3g}, so nothing is written. "
            + ("Try another release of torch or onnxruntime." if precision == "float32" else "Try float32.")
        )
    if worst > _WARN_DIFFERENCE:
        warned.append(
            f"As {precision}, some outputs are far from torch's. Score the file before you rely on it."
        )
    if precision == "int8" and not model.samples:
        warned.append("With no --data to calibrate on, this int8 file suits onnxruntime on a CPU only.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, graph)
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}. Choose another --output.") from None
    return ExportResult(path, len(graph), len(checked), differences, warned)


def _at_precision(model: Exportable, precision: str) -> bytes:
    """Inputs and outputs stay float32, so one program runs all three."""
    graph = onnx.load_from_string(model.graph)
    metadata = {**{entry.key: entry.value for entry in graph.metadata_props}, **model.metadata}
    if precision != "float32":
        with quiet_conversion():
            graph = _float16(graph) if precision == "float16" else _int8(graph, model)
    if model.scaling:
        _scale_input(graph, *model.scaling)
    onnx.helper.set_model_props(graph, metadata)
    return bytes(graph.SerializeToString())


def _scale_input(model: Any, mean: Any, std: Any) -> None:
    """Added last and in float32, as a table's own numbers may be far outside the range of float16."""
    graph, node = model.graph, onnx.helper.make_node
    for layer in graph.node:  # an old torch calls one of its own values "input"
        for names in (layer.input, layer.output):
            names[:] = ["hidden" if name == "input" else name for name in names]
    del graph.value_info[:]
    for name, values in (("mean", mean), ("std", std), ("zero", np.zeros((), np.float32))):
        graph.initializer.append(onnx.numpy_helper.from_array(values, name))
    steps = [
        node("Sub", ["input", "mean"], ["centred"]),
        node("Div", ["centred", "std"], ["standard"]),
        node("IsNaN", ["standard"], ["missing"]),
        node("Where", ["missing", "zero", "standard"], [graph.input[0].name]),
    ]
    for step in reversed(steps):
        graph.node.insert(0, step)
    graph.input[0].name = "input"


def _float16(graph: Any) -> Any:
    converted = onnxruntime.transformers.float16.convert_float_to_float16(graph, keep_io_types=True)
    # It appends its casts, and the format wants each node after those that feed it.
    ordered = onnxruntime.quantization.onnx_model.ONNXModel(converted)
    ordered.topological_sort()
    return ordered.model


def _int8(graph: Any, model: Exportable) -> Any:
    tools = onnxruntime.quantization
    mean, std = model.scaling or (0, 1)
    feeds = ({graph.graph.input[0].name: np.nan_to_num((sample - mean) / std)} for sample in model.samples)

    class Samples(tools.CalibrationDataReader):  # type: ignore[misc,name-defined]
        """Feeds the calibration samples to onnxruntime's quantizer."""

        def get_next(self) -> Any:
            return next(feeds, None)

    with tempfile.TemporaryDirectory() as folder:
        source, target = Path(folder, "float.onnx"), Path(folder, "int8.onnx")
        onnx.save(graph, str(source))
        if model.samples:
            tools.quantize_static(
                source,
                target,
                Samples(),
                op_types_to_quantize=_QUANTIZED_OPS,
                per_channel=True,
                reduce_range=True,  # or onnxruntime's sums saturate on x86 processors without VNNI
                activation_type=tools.QuantType.QInt8,
                extra_options=_FOR_TENSORRT,
            )
        else:
            tools.quantize_dynamic(source, target, _QUANTIZED_OPS, weight_type=tools.QuantType.QUInt8)
        return onnx.load(str(target))


def _check(graph: bytes, model: Exportable, inputs: list[Any]) -> dict[str, float]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1  # its own threads pin themselves to cores, and complain if they may not
    session = onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
    name = session.get_inputs()[0].name
    found = [model.differences(x, session.run(None, {name: x})[0]) for x in inputs]
    return {key: float(np.max([each[key] for each in found])) for key in found[0]}
