"""A checkpoint refuses another run, and takes the same one however its script was tidied."""

import shutil
import types
from argparse import Namespace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from support import version_1_rich
from support.problems import STEPS_PER_EPOCH, arrays_of, assert_close, assert_identical, fit, network, perceptron, table

import distnet as dn
from distnet.core.behaviour import behaviour
from distnet.data.fingerprint import differences


def script(source, **values):
    module = types.ModuleType("script")
    vars(module).update(np=np, dn=dn, partial=partial, Namespace=Namespace, **values)
    exec(source, vars(module))
    return module.f


def describe(item):
    return {key: np.asarray(value).tolist() for key, value in behaviour("f", item).items()}


SETTINGS = {
    "a constant": "f = lambda x: x * VALUE",
    "a global": "scale = VALUE\nf = lambda x: x * scale",
    "a closure": "f = (lambda scale: lambda x: x * scale)(VALUE)",
    "a default": "def f(x, scale=VALUE): return x * scale",
    "a keyword's default": "def f(x, *, scale=VALUE): return x * scale",
    "a partial": "f = partial(lambda scale, x: x * scale, VALUE)",
    "a partial's keyword": "f = partial(lambda x, **rest: np.clip(x, **rest), max=VALUE)",
    "a library's partial": "f = partial(np.clip, max=VALUE)",
    "an option": "options = Namespace(scale=VALUE)\nf = lambda x: x * options.scale",
    "an entry": "options = {'a': [0, {'b': VALUE}]}\nf = lambda x: x * options['a'][1]['b']",
    "an array": "scale = np.full(5000, VALUE)\nf = lambda x: x * scale",
    "a named tuple": "import collections\nn = collections.namedtuple('N', 'a')(VALUE)\nf = lambda x: x * n.a",
    "a series": "import pandas\nmeans = pandas.Series([1, VALUE])\nf = lambda x: x - means.values",
    "a helper": "def helper(x): return x * VALUE\nf = lambda x: helper(x)",
    "an inner function": "scale = VALUE\nf = lambda x: sum(each * scale for each in x)",
    "a private attribute": "class F:\n def __call__(self, x): return x * self._scale\nf = F()\nf._scale = VALUE",
    "a slot": "class F:\n __slots__ = 'add',\n def __call__(self, x): return x + self.add\nf = F()\nf.add = VALUE",
    "a property": "class F:\n s = property(lambda self: VALUE)\n def __call__(self, x): return x * self.s\nf = F()",
    "a method": "class F:\n def apply(self, x): return x * self.scale\n scale = VALUE\nf = F().apply",
    "a composition": "class F:\n def __call__(s, x): return [g(x) for g in s.all]\nf = F()\nf.all = [lambda x: VALUE]",
    "a schedule in a schedule": "f = dn.Warmup(partial(lambda step, rate: rate, rate=VALUE), 5)",
    "a built-in schedule": "decay = dn.CosineDecay(VALUE, 9)\nf = lambda step: decay(step)",
    "a cached function": "import functools\nf = functools.cache(lambda step: VALUE)",
}


@pytest.mark.parametrize("source", SETTINGS.values(), ids=SETTINGS)
def test_a_function_counts_by_every_value_that_it_reads(source):
    first, again, other = (describe(script(source.replace("VALUE", value))) for value in ("0.1", "0.1", "0.2"))
    assert first == again
    assert any(first[key] != other[key] for key in first.keys() & other.keys())


PLAIN = "def f(x, y):\n a = x - y\n if a > 0: return np.sin(a)\n return [each for each in a]"
TIDIED = """
unrelated = 3

def f(estimate, target):
    "The gap."
    gap = (estimate  # a comment
           - target)
    if gap > 0:

        return np.sin(
            gap,
        )
    else:
        return [item
                for item in gap]
"""


def test_layout_comments_and_local_names_do_not_count_but_the_arithmetic_does():
    assert describe(script(PLAIN)) == describe(script(TIDIED))
    for old, new in (("x - y", "y - x"), ("x - y", "x + y"), (">", ">="), ("sin", "cos"), ("if a", "if not a")):
        assert describe(script(PLAIN)) != describe(script(PLAIN.replace(old, new))), new


STATE = {
    "a counter": "class F:\n calls = 0\n def __call__(self, x): self.calls += 1\nf = F()",
    "a global counter": "calls = 0\ndef f(x):\n global calls\n calls += 1",
    "a record": "seen = []\nf = lambda x: (seen.append(x), len(seen))",
    "a count in a list": "calls = [0]\ndef f(x): calls[0] += 1",
    "a cache": "class F:\n def __call__(s, x):\n  s.known[x] = x\n  return s.known\nf = F()\nf.known = {}",
    "scratch memory": "scratch = np.zeros(3)\nf = lambda x: np.add(x, 1, out=scratch)",
    "a generator": "random = np.random.default_rng()\nf = lambda x: x + random.normal()",
}


@pytest.mark.parametrize("source", STATE.values(), ids=STATE)
def test_what_a_function_changes_itself_is_state_and_does_not_count(source):
    (used := script(source))(1)
    assert describe(used) == describe(script(source))


def test_options_that_a_function_does_not_read_do_not_count():
    source = "f = partial(lambda x, options: x * options.scale * given['scale'], options=Namespace(**given))"
    assert describe(script(source, given={"scale": 2, "epochs": 3})) == describe(
        script(source, given={"scale": 2, "epochs": 9})
    )


def test_code_is_compared_only_under_one_version_of_python():
    now = behaviour("f", script(PLAIN))
    for python, count in (("3.99", 0), (now["the code of f"]["python"], 1)):
        assert len(differences(now | {"the code of f": {"python": python, "digests": ["0"]}}, now, "", "")) == count


class Scale(dn.ParametricFunction):
    def __init__(self, factor):
        self.factor, self.calls = factor, 0
        self.shift = np.random.default_rng().normal(size=6)
        self.parameters = {"shift": self.shift}

    def output(self, x):
        self.calls += 1
        return x * self.factor + self.shift[None]

    def gradients(self, _x, output_gradient):
        return output_gradient * self.factor, {"shift": output_gradient.sum(0)}


class Power(dn.Loss):
    def __init__(self, power):
        self._power = power

    def value(self, estimate, target):
        return abs(estimate - target) ** self._power

    def gradient(self, estimate, target):
        return self._power * abs(estimate - target) ** (self._power - 1) * np.sign(estimate - target)


def with_backbone(value):
    model = perceptron().freeze("0.*")
    model.parameters["0.weight"][3, 7] = value
    return {"model": model}


def with_label(value):
    x, y = table(5000)
    y[2222] = value
    return {"data": (x, y), "batch_size": 2500}


def as_parts(value):
    x, y = table(5000)
    x[2222, 4] = value
    return {"data": (dn.Concatenated(x[:100], x[100:]), y), "batch_size": 2500}


def as_shard(value):
    return with_label(value) | {"data": (dn.LocalShard(*with_label(value)["data"]),)}


def fields(masked=lambda y: y):
    return {"loss": dn.MSE(), "data": (table()[0], masked(table()[0][:, :3]))}


def noise(x, y, random, scale):
    return x + random.normal(0, scale, (6,)), y


RUNS = {
    "initialize is 1 in the checkpoint, but 2": lambda n: {"model": perceptron(seed=n)},
    "initialize is 1 for layer 0": lambda n: {"model": dn.Sequential(perceptron(seed=n))},
    "frozen or loaded '0.weight'": with_backbone,
    "statistics of Standardize 0": lambda n: {"model": network(dn.Standardize([n] * 6, [1] * 6), dn.Dense(6, 3))},
    "values of y": with_label,
    "values of x .*column 4": as_parts,
    "values of y in": as_shard,
    "values of sample_weight": lambda n: fields() | {"sample_weight": np.array([[1, 0, n]])},
    "the values of y": lambda n: fields(lambda y: np.ma.masked_array(y, np.arange(y.size).reshape(y.shape) == n)),
    "transform's scale is 1 .* but 2": lambda n: {"transform": partial(noise, scale=n)},
    "schedule's every": lambda n: {
        "optimizer": dn.SGD(partial(lambda step, every: 0.1 / (1 + step // every), every=n))
    },
    "layer 0's factor": lambda n: {"model": network(Scale(n), dn.Dense(6, 3))},
    "loss's _power": lambda n: fields() | {"loss": Power(n)},
}


@pytest.mark.parametrize("complaint", RUNS)
def test_the_same_run_resumes_and_another_is_refused_by_name(complaint, tmp_path):
    def train(number, epochs):
        return fit(**{"model": perceptron()} | RUNS[complaint](number), epochs=epochs, checkpoint=tmp_path)["loss"]

    assert train(1, epochs=1) == train(1, epochs=2)[:1]
    with pytest.raises(dn.MismatchError, match=complaint):
        train(2, epochs=3)


def test_other_pretrained_weights_are_refused_but_the_checkpoints_own_are_taken(tmp_path):
    for seed in (0, 1):
        dn.save(perceptron(seed), tmp_path / f"{seed}")
    first = fit(dn.load(tmp_path / "0"), checkpoint=(run := tmp_path / "run"))
    assert first == fit(dn.load(tmp_path / "0", perceptron(7)), checkpoint=run) == fit(dn.load(run), checkpoint=run)
    with pytest.raises(dn.MismatchError, match=r"loaded '0\.weight'"):
        fit(dn.load(tmp_path / "1"), checkpoint=run)


@pytest.mark.parametrize("frozen", ["3.bias", "1.*"])
def test_layers_with_unseeded_weights_resume(frozen, tmp_path):
    def build():
        return dn.Sequential(Scale(1), dn.Dense(6, 9), dn.ReLU(), dn.Dense(9, 3)).astype(np.float64).freeze(frozen)

    fit(first := build(), checkpoint=tmp_path)
    fit(second := build(), checkpoint=tmp_path)
    assert_identical(arrays_of(second), arrays_of(first))


def test_data_may_move_between_memory_and_a_file_and_be_rounded_in_mid_epoch(tmp_path):
    (x, y), model, whole = table(), perceptron(), perceptron()
    np.save(tmp_path / "x.npy", x * (1 + 1e-14))
    fit(perceptron(), max_steps=3, checkpoint=tmp_path / "run")
    fit(model, (tmp_path / "x.npy", y), checkpoint=tmp_path / "run")
    fit(whole)
    assert_close(arrays_of(model), arrays_of(whole))


@pytest.mark.parametrize("limit", [{"epochs": 1}, {"epochs": 2}, {"epochs": 5, "max_steps": 15}], ids=str)
def test_a_checkpoint_past_the_calls_end_is_refused(limit, tmp_path):
    fit(perceptron(), epochs=5, max_steps=2 * STEPS_PER_EPOCH + 2, checkpoint=tmp_path)
    with pytest.raises(dn.MismatchError, match="longer run"):
        fit(perceptron(), checkpoint=tmp_path, **limit)
    assert fit(perceptron(), epochs=3, checkpoint=tmp_path) == fit(perceptron(), epochs=3)


@pytest.mark.parametrize("limit", [{"epochs": 1}, {"epochs": None, "max_steps": 3}], ids=str)
@pytest.mark.parametrize("keeps_optimizer", [True, False])
def test_a_loop_of_calls_with_one_folder_is_refused(limit, keeps_optimizer, tmp_path):
    model, settings = perceptron(), limit | ({"optimizer": dn.Adam()} if keeps_optimizer else {})
    fit(model, checkpoint=tmp_path, **settings)
    with pytest.raises(dn.MismatchError, match=r"train nothing.*its own folder"):
        fit(model, checkpoint=tmp_path, **settings)


def test_one_model_may_raise_its_limit_or_repeat_its_run_from_the_start(tmp_path):
    model, optimizer, whole = perceptron(), dn.Adam(0.01), perceptron()
    for epochs in (1, 2, 3):
        fit(model, optimizer=optimizer, epochs=epochs, checkpoint=tmp_path / "rising")
    fit(whole, epochs=3)
    assert_identical(arrays_of(model), arrays_of(whole))
    first, again = (fit(model.initialize(0), checkpoint=tmp_path / "repeated") for _ in range(2))
    assert first == again


@pytest.mark.parametrize(("seed", "steps"), [(0, STEPS_PER_EPOCH), (1, 3 + STEPS_PER_EPOCH)])
def test_only_the_same_data_goes_on_in_mid_epoch(seed, steps):
    model, optimizer = perceptron(), dn.Adam()
    fit(model, optimizer=optimizer, max_steps=3)
    fit(model, table(seed=seed), optimizer=optimizer, epochs=1)
    assert optimizer.step == steps


RICH = Path(__file__).with_name("stored") / "version-1" / "rich"
EXPECTED = safetensors.numpy.load_file(RICH / "expected.safetensors")


def test_a_trained_graph_of_version_1_opens():
    output = dn.load(RICH / "model.safetensors").output((EXPECTED["images"], EXPECTED["ids"]))
    np.testing.assert_allclose(output, EXPECTED["output"], rtol=1e-10)


def test_a_checkpoint_of_version_1_resumes_with_its_callbacks_changes_and_so_does_the_next(tmp_path):
    folder, steps = shutil.copytree(RICH / "checkpoint", tmp_path / "run"), []
    with pytest.raises(dn.MismatchError, match="values of y"):
        version_1_rich.train(EXPECTED | {"labels": EXPECTED["labels"][::-1]}, folder)
    with pytest.raises(SystemExit):
        version_1_rich.train(EXPECTED, folder, time_limit=0)
    found = version_1_rich.train(EXPECTED, folder, lambda state: steps.append(state.step))
    assert steps == [15, 20, 25]
    assert_close(found, {name[4:]: array for name, array in EXPECTED.items() if name.startswith("end/")})


@pytest.mark.parametrize("axes", [(1, 2), (3,)])
def test_a_constructors_new_argument_blocks_no_resume_at_its_default(axes, tmp_path, monkeypatch):
    folder, usual = shutil.copytree(RICH / "checkpoint", tmp_path / "run"), dn.BatchNorm.__init__

    def extended(self, channels, momentum=0.1, epsilon=1e-5, new_axes=(1, 2)):
        usual(self, channels, momentum, epsilon)
        self.new_axes = new_axes and axes

    monkeypatch.setattr(dn.BatchNorm, "__init__", extended)
    with pytest.raises(SystemExit) if axes == (1, 2) else pytest.raises(dn.MismatchError, match="new_axes"):
        version_1_rich.train(EXPECTED, folder, time_limit=0)
