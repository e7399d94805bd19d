"""Small data sets, a source that counts its reads, and ways to see what training was given."""

import threading

import numpy as np

import distnet as dn


def classes(rows=203, columns=6, seed=0):
    """Small whole numbers, which every type holds exactly."""
    random = np.random.default_rng(seed)
    return random.integers(0, 8, (rows, columns)).astype(np.float64), random.integers(0, 3, rows)


def classifier(columns=6):
    model = dn.Sequential(dn.Dense(columns, 8), dn.Tanh(), dn.Dense(8, 3)).initialize(0).astype(np.float64)
    return dn.Cost(model, dn.CrossEntropy())


def flat(cost):
    return np.concatenate([array.ravel() for array in cost.estimator.parameters.values()])


def trained(*data, **settings):
    """The weights after a short run."""
    cost = classifier()
    dn.fit(cost, *data, **{"optimizer": dn.Adam(0.01), "batch_size": 32, "epochs": 2, "progress": False} | settings)
    return flat(cost)


def numbered(start, stop):
    """Rows that hold their own number."""
    return np.arange(start, stop, dtype=np.float64)[:, None], np.zeros((stop - start, 1))


class Recorder(dn.ParametricFunction):
    """Lists the first column of each training batch on this rank."""

    def __init__(self):
        self.parameters, self.batches = {"gain": np.zeros(1)}, []

    def output(self, x):
        return x[:, :1] * self.parameters["gain"]

    def gradients(self, x, output_gradient):
        self.batches.append(x[:, 0].astype(int).tolist())
        return np.zeros_like(x), {"gain": np.zeros(1)}


def batches_of(*data, **settings):
    recorder = Recorder().astype(np.float64)
    dn.fit(dn.Cost(recorder, dn.MSE()), *data, **{"optimizer": dn.SGD(), "epochs": 1, "progress": False} | settings)
    return recorder.batches


class Counting(dn.Source):
    def __init__(self, array, chunk_rows=None):
        self.array, self.shape, self.dtype, self.chunk_rows = array, array.shape, array.dtype, chunk_rows
        self.reads, self.threads = [], set()

    def read(self, rows):
        assert (np.diff(rows) > 0).all()
        self.reads.append(rows)
        self.threads.add(threading.get_ident())
        return self.array[rows]

    def chunks_read(self):
        return sum(len(np.unique(rows // self.chunk_rows)) for rows in self.reads)
