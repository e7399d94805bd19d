"""Train a small network with each family of kernels, and write its weights to the file that is named."""

import sys

import numpy as np

import distnet as dn
from distnet.kernels.runtime import processor

random = np.random.default_rng(0)
x, y = random.standard_normal((96, 8, 8, 2), np.float32), random.integers(3, size=96)
images = dn.Conv2D(2, 16, 3, padding="same"), dn.BatchNorm(16), dn.ReLU(), dn.MaxPool2D(2), dn.Flatten()
model = dn.Sequential(*images, dn.Dropout(0.2), dn.Dense(256, 70), dn.Tanh(), dn.Dense(70, 3), dn.Softmax())
cost = dn.Cost(model.initialize(0), dn.CrossEntropy())
dn.fit(cost, x, y, optimizer=dn.SGD(0.05, momentum=0.9), batch_size=32, epochs=3)
weights = np.concatenate([array.ravel() for array in model.parameters.values()])
if dn.world().rank == 0:
    np.save(sys.argv[1], weights)
    print(f"trained with {processor.INSTRUCTIONS} on {processor.TRIPLE}")
