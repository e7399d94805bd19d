"""The manual's code that imports PyTorch or JAX runs."""

import pytest
from test_docs import WITH_PEERS, run_page


@pytest.mark.parametrize("name", WITH_PEERS)
def test_the_code_runs(name, tmp_path):
    run_page(name, tmp_path)
