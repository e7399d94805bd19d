"""`predict` beside the faster of PyTorch's inference mode and onnxruntime, in one process on all cores."""

import argparse
import tempfile
from dataclasses import replace
from typing import Any

import onnxruntime
import torch

import distnet as dn

from .contenders import distnet_models, torch_models
from .running import print_table
from .scientific import Pinn, Potential
from .timing import compare, restart_with_peer_environment
from .workloads import SCIENTIFIC, STANDARD, WORKLOADS


def _session(model: dn.ParametricFunction, shape: tuple[int, ...]) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    with tempfile.TemporaryDirectory() as folder:
        dn.export_onnx(model, f"{folder}/model.onnx", shape)
        return onnxruntime.InferenceSession(f"{folder}/model.onnx", options)


def _times(workload: Any, counts: list[int]) -> list[str]:
    ours, theirs = distnet_models.build(workload).estimator, torch_models.Cost(workload).eval()
    network = theirs.model.network if isinstance(workload, Pinn) else theirs.model
    data = replace(workload, rows=max(counts)).data()[0]
    session, block = _session(ours, data.shape[1:]), 4 * workload.batch  # faster for the peers than all rows at once
    name, kind = session.get_inputs()[0].name, "i8" if "int64" in session.get_inputs()[0].type else "f4"

    def timed(x: Any) -> str:
        parts = [x[start : start + block].astype(kind) for start in range(0, len(x), block)]
        tensors = [torch.from_numpy(x[start : start + block]) for start in range(0, len(x), block)]
        tensors = [torch_models.channels_first(each) if theirs.is_image else each for each in tensors]
        with torch.enable_grad() if isinstance(workload, Potential) else torch.inference_mode():
            return compare(
                lambda: dn.predict(ours, x),
                lambda: [network(each) for each in tensors],
                lambda: [session.run(None, {name: each}) for each in parts],
            )

    return [timed(data[:rows]) for rows in counts]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=[*STANDARD, *SCIENTIFIC])
    names = parser.parse_args().workloads
    rows = [[name, *_times(WORKLOADS[name], [1, WORKLOADS[name].batch, 8 * WORKLOADS[name].batch])] for name in names]
    print_table([["over PyTorch, and over onnxruntime", "one row", "a batch", "8 batches"], *rows])


if __name__ == "__main__":
    restart_with_peer_environment()
    main()
