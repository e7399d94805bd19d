"""The networks that are timed, described once for every contender."""

import math
import os
from dataclasses import dataclass

import numpy as np

from examples.fashion_mnist import load

from .scientific import OTHER_SCIENTIFIC, SCIENTIFIC

# Where Debian's dataset-fashion-mnist puts it.
FASHION_MNIST = os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist")


@dataclass(frozen=True)
class Workload:
    """Each convolution is "same", with ReLU and a 2x2 max pool. Adam trains it on shuffled batches."""

    input_shape: tuple[int, ...]
    widths: tuple[int, ...]  # of the dense layers
    batch: int
    rows: int
    activation: str = "relu"
    loss: str = "cross-entropy"
    convolutions: tuple[tuple[int, int], ...] = ()  # channels and kernel size

    def convolution_sizes(self) -> list[tuple[int, int, int]]:
        """Input channels, output channels and kernel size."""
        inputs = (self.input_shape[-1], *(channels for channels, _ in self.convolutions))
        return [(before, *layer) for before, layer in zip(inputs, self.convolutions, strict=False)]

    def dense_sizes(self) -> list[tuple[int, int]]:
        pixels = math.prod(side >> len(self.convolutions) for side in self.input_shape[:-1])
        first = pixels * (self.convolutions[-1][0] if self.convolutions else self.input_shape[-1])
        return list(zip((first, *self.widths), self.widths, strict=False))

    @property
    def flop(self) -> int:
        """For one sample: three products a layer, but no input gradient for the first."""
        products = [
            math.prod(side >> depth for side in self.input_shape[:-1]) * inputs * outputs * kernel**2
            for depth, (inputs, outputs, kernel) in enumerate(self.convolution_sizes())
        ]
        products += map(math.prod, self.dense_sizes())
        return 2 * (3 * sum(products) - products[0])

    def data(self) -> tuple[np.ndarray, np.ndarray]:
        """Fashion-MNIST where its shape fits, and else noise with targets that can be learned from it."""
        if self.input_shape in ((784,), (28, 28, 1)):
            x, y = load(FASHION_MNIST)[0]
            rows = np.arange(self.rows) % len(x)
            return x[rows].reshape(-1, *self.input_shape), y[rows]
        random = np.random.default_rng(0)
        x = random.standard_normal((self.rows, *self.input_shape), np.float32)
        flat = x.reshape(self.rows, -1)
        scores = flat @ random.standard_normal((flat.shape[1], self.widths[-1]), np.float32) / flat.shape[1] ** 0.5
        return x, np.sin(2 * scores) if self.loss == "mse" else scores.argmax(1)


STANDARD = {
    "mlp": Workload((784,), (256, 128, 10), 128, 51_200),
    "wide": Workload((784,), (2048, 2048, 10), 512, 10_240),
    "surrogate": Workload((16,), (128, 128, 128, 128, 4), 256, 102_400, "tanh", "mse"),
    "cnn": Workload((28, 28, 1), (128, 10), 128, 5120, convolutions=((32, 3), (64, 3))),
}
VARIED = {
    "odd": Workload((301,), (517, 333, 7), 100, 20_000),
    "deep": Workload((20,), (48,) * 12 + (3,), 64, 32_000, "tanh", "mse"),
    "batch-16": Workload((100,), (200, 100, 5), 16, 16_000),
    "batch-4096": Workload((50,), (300, 300, 1), 4096, 81_920, "relu", "mse"),
    "wide-tanh": Workload((500,), (1500, 1500, 20), 400, 8000, "tanh"),
    "wide-16": Workload((600,), (1200, 1000, 10), 16, 1600),
    "narrow-4096": Workload((8,), (24, 24, 24, 2), 4096, 409_600, "tanh", "mse"),
    "thin": Workload((40, 40, 3), (32, 5), 32, 3200, convolutions=((8, 5), (12, 3))),
    "5x5": Workload((28, 28, 1), (100, 10), 64, 3200, convolutions=((20, 5), (50, 5))),
    "colour": Workload((32, 32, 3), (64, 10), 96, 2880, convolutions=((24, 3), (48, 3), (96, 3))),
}
GROUPS = {"standard": STANDARD, "varied": VARIED, "scientific": SCIENTIFIC, "other-scientific": OTHER_SCIENTIFIC}
WORKLOADS = {name: workload for group in GROUPS.values() for name, workload in group.items()}
