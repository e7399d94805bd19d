"""`fit` and `predict` against PyTorch."""

import numpy as np
import pytest
import torch
from support.reference import Twin, assert_close, tensor
from test_training import IMAGES, LABELS, X, batches_of, fit, perceptron, random, residual_network
from torch.nn import functional as F

import distnet as dn


@pytest.mark.parametrize(("build", "x"), [(perceptron, X), (residual_network, IMAGES)])
def test_fifty_shuffled_steps_and_their_history_agree_with_pytorch(build, x):
    model = build()
    twin, losses, validations = Twin(model), [], []
    optimizer = torch.optim.Adam(twin.parameters.values(), 0.01)
    for step, rows in enumerate(batches_of(epochs=10, seed=3), 1):
        optimizer.zero_grad()
        loss = F.cross_entropy(twin(tensor(x[rows]), training=True), tensor(LABELS[rows]))
        loss.backward()
        optimizer.step()
        losses.append(loss.item() * len(rows))
        if step % 5 == 0:
            logits, labels = twin(tensor(x[:21])), tensor(LABELS[:21])
            validations.append([F.cross_entropy(logits, labels).item(), (logits.argmax(1) == labels).numpy().mean()])
    history = fit(model, x, epochs=10, seed=3, validation_data=(x[:21], LABELS[:21]))
    twin.assert_matches(1e-9)
    assert history["loss"] == pytest.approx(np.reshape(losses, (10, 5)).sum(1) / 47, rel=1e-9)
    np.testing.assert_allclose(np.transpose([history["val_loss"], history["val_accuracy"]]), validations, rtol=1e-9)
    assert_close(dn.predict(model, x), twin(tensor(x)), 1e-9)


def test_batch_norm_takes_its_statistics_from_each_micro_batch():
    model = residual_network()
    twin = Twin(model)
    for rows in (slice(20), slice(20, 40), slice(40, 47)):
        logits = twin(tensor(IMAGES[rows]), training=True)
        (F.cross_entropy(logits, tensor(LABELS[rows]), reduction="sum") / 47).backward()
    torch.optim.SGD(twin.parameters.values(), 0.1).step()
    fit(model, IMAGES, optimizer=dn.SGD(0.1), batch_size=47, micro_batch_size=20, epochs=1, shuffle=False)
    twin.assert_matches()


@pytest.mark.parametrize("rows", [0, 1, 2, 3, 1024, 2500])
def test_predict_gives_every_row_in_order(rows, tmp_path):
    model, x = perceptron(dn.Dropout(0.5)), random.standard_normal((rows, 6))
    first, expected = dn.predict(model, x), Twin(model)(tensor(x))
    dn.predict(model, -x)
    assert_close(first, expected)
    out = np.lib.format.open_memmap(tmp_path / "out.npy", "w+", np.float32, (rows, 3))
    assert dn.predict(model, x, out=out) is out
    assert_close(np.load(tmp_path / "out.npy"), expected)
