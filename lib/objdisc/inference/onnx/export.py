"""Converting a detector to an ONNX model.

It uses torch's TorchScript exporter, as torchvision's detectors do. That exporter follows sizes that depend on the
image and on the data, down to a side of one patch, without having to prove constraints on them.
"""

import io
import json
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import onnx
import torch
from torch.onnx import symbolic_helper, utils

from objdisc import __version__
from objdisc.inference.detector import Detector
from objdisc.inference.metadata import DetectorMetadata
from objdisc.inference.onnx.graph import DetectorGraph

OPSET_VERSION = 18  # the first whose Resize antialiases
_THRESHOLD_INPUT = "threshold_or_nan"
_OUTPUT_SHAPES: dict[str, list[str | int]] = {"boxes": ["objects", 4], "scores": ["objects"], "clusters": ["objects"]}


def export_onnx(detector: Detector) -> bytes:
    """Return the serialized ONNX model of a detector that is on the CPU, in float32."""
    # The graph does not depend on the pixel values, and a narrow image is fast to trace.
    example_inputs = (torch.zeros(16, 128, 3, dtype=torch.uint8), torch.tensor(torch.nan))
    buffer = io.BytesIO()
    with torch.no_grad(), _register_missing_operators(), warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            DetectorGraph(detector).eval(),
            example_inputs,
            buffer,  # type: ignore[arg-type]
            input_names=["image", _THRESHOLD_INPUT],
            output_names=list(_OUTPUT_SHAPES),
            dynamic_axes={"image": {0: "height", 1: "width"}},
            opset_version=OPSET_VERSION,
            dynamo=False,
        )
    model = onnx.load_from_string(buffer.getvalue())
    _make_threshold_optional(model.graph)
    _add_metadata(model, detector.metadata)
    content: bytes = model.SerializeToString()
    return content


def _make_threshold_optional(graph: onnx.GraphProto) -> None:
    # An initializer would serve as a default too, but onnxruntime warns about one at every load.
    prologue = onnx.parser.parse_graph(f"""
        prologue (optional(float) threshold) => (float {_THRESHOLD_INPUT}) {{
            has_threshold = OptionalHasElement(threshold)
            {_THRESHOLD_INPUT} = If(has_threshold) <
                then_branch = given () => (float given_threshold) {{ given_threshold = OptionalGetElement(threshold) }},
                else_branch = absent () => (float no_threshold) {{ no_threshold = Constant<value_float = nan>() }}
            >
        }}""")
    graph.input[1].CopyFrom(prologue.input[0])
    for index, node in enumerate(prologue.node):
        graph.node.insert(index, node)


def _add_metadata(model: onnx.ModelProto, metadata: DetectorMetadata) -> None:
    for output in model.graph.output:
        element_type = output.type.tensor_type.elem_type
        output.CopyFrom(onnx.helper.make_tensor_value_info(output.name, element_type, _OUTPUT_SHAPES[output.name]))
    model.producer_name = "objdisc"
    model.producer_version = __version__
    names = {cluster_id: metadata.get_cluster_name(cluster_id) for cluster_id in metadata.thresholds}
    onnx.helper.set_model_props(model, {"names": json.dumps(names), "thresholds": json.dumps(metadata.thresholds)})


def _add_constant(graph: Any, value: object) -> Any:
    return graph.op("Constant", value_t=torch.tensor(value))


def _translate_normal_cdf(graph: Any, values: Any) -> Any:
    erf = graph.op("Erf", graph.op("Mul", values, _add_constant(graph, 0.5**0.5)))
    return graph.op("Mul", graph.op("Add", erf, _add_constant(graph, 1.0)), _add_constant(graph, 0.5))


def _translate_antialiased_bicubic(graph: Any, feature_maps: Any, size: Any, *_: Any) -> Any:
    """timm resizes position embeddings with this operator."""
    return graph.op(
        "Resize",
        feature_maps,
        *(symbolic_helper._optional_input_placeholder_tensor(graph) for _ in ("roi", "scales")),
        size,
        axes_i=[2, 3],
        mode_s="cubic",
        cubic_coeff_a_f=-0.5,
        antialias_i=1,
        exclude_outside_i=1,
    )


@symbolic_helper.parse_args("v", "none", "i", "i")
def _translate_stable_sort(graph: Any, values: Any, _stable: Any, axis: int, descending: int) -> Any:
    """TopK keeps ties in their order."""
    count = graph.op("Gather", graph.op("Shape", values), _add_constant(graph, [axis]))
    return graph.op("TopK", values, count, axis_i=axis, largest_i=descending, outputs=2)


_TRANSLATIONS: dict[str, Callable[..., Any]] = {
    "aten::special_ndtr": _translate_normal_cdf,
    "aten::sort": _translate_stable_sort,
    "aten::_upsample_bicubic2d_aa": _translate_antialiased_bicubic,
}


@contextmanager
def _register_missing_operators() -> Iterator[None]:
    for name, translate in _TRANSLATIONS.items():
        utils.register_custom_op_symbolic(name, translate, OPSET_VERSION)
    try:
        yield
    finally:
        for name in _TRANSLATIONS:
            utils.unregister_custom_op_symbolic(name, OPSET_VERSION)
