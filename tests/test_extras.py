from support.launching import run


def test_optional_libraries_are_imported_on_use_and_their_extra_is_named(tmp_path):
    script = """
        import sys
        import numpy as np
        import pytest
        from distnet import *
        import distnet as dn

        optional = ["onnx", "pandas", "matplotlib", "sklearn", "scipy", "tensorboard", "mpi4py"]
        assert not sys.modules.keys() & {*optional}, sys.modules.keys() & {*optional}

        def train(*callbacks):
            cost, x = Cost(Dense(1, 1), MSE()), np.ones((2, 1))
            return fit(cost, x, x, optimizer=SGD(), batch_size=2, epochs=1, callbacks=callbacks, progress=False)

        history = train(JSONLines("log.jsonl"))
        sys.modules.update(dict.fromkeys(optional))  # None makes an import fail
        for extra, use in [
            ("onnx", lambda: export_onnx(Dense(1, 1), "model.onnx", 1)),
            ("plot", history.to_frame),
            ("plot", history.plot),
            ("sklearn", lambda: dn.DistnetRegressor),
            ("tensorboard", lambda: train(TensorBoard("events"))),
        ]:
            with pytest.raises(ImportError, match=rf"pip install '\\.\\[{extra}\\]'"):
                use()
    """
    run(script, None, tmp_path)
