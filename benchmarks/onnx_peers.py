"""ONNX Runtime and OpenVINO, set up for the lowest latency."""

import os
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
from timing import Contender

# Both would otherwise report usage over the network, from threads that disturb the timings.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.modules["openvino_telemetry"] = None


def onnx_runtime_session(model: bytes | str, threads: int) -> Any:
    """With all graph optimisations."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.inter_op_num_threads = threads, 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.add_session_config_entry("session.force_spinning_stop", "1")  # Spin only in a run.
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])


def bound_session(session: Any, inputs: Sequence[np.ndarray]) -> Contender:
    """Inputs and outputs are bound once."""
    feed = {given.name: x for given, x in zip(session.get_inputs(), inputs, strict=True)}
    outputs = [np.empty_like(result) for result in session.run(None, feed)]
    binding = session.io_binding()
    for name, array in feed.items():
        binding.bind_cpu_input(name, array)
    for declared, x in zip(session.get_outputs(), outputs, strict=True):
        binding.bind_output(declared.name, "cpu", 0, x.dtype.type, x.shape, x.ctypes.data)
    return Contender(session.run_with_iobinding, (binding,), lambda: outputs)


def onnx_runtime(model: bytes | str, inputs: Sequence[np.ndarray], threads: int) -> Contender:
    return bound_session(onnx_runtime_session(model, threads), inputs)


def openvino_request(model: bytes | str, threads: int, precision: str = "f32") -> Any:
    """With the latency hint. It would choose bf16 unless told not to."""
    import openvino as ov

    core = ov.Core()
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_PRECISION_HINT": precision,
        "INFERENCE_NUM_THREADS": threads,
        "ENABLE_HYPER_THREADING": True,
        "ENABLE_CPU_PINNING": False,  # It would pin the thread that the others run on too.
    }
    return core.compile_model(core.read_model(model), "CPU", settings).create_infer_request()


def openvino(
    model: bytes | str, inputs: Sequence[np.ndarray], threads: int, precision: str = "f32"
) -> Contender:
    """Tensors are set once."""
    request = openvino_request(model, threads, precision)
    for number, array in enumerate(inputs):
        request.get_input_tensor(number).data[...] = array
    # The base class's method skips the Python layer that sorts out arguments.
    infer = super(type(request), request).infer
    return Contender(infer, ({}, True, False), lambda: [x.data for x in request.output_tensors])


ONNX_PEERS = {"onnxruntime": onnx_runtime, "openvino": openvino}
