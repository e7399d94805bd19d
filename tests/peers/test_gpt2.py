"""The GPT-2 example, with the published weights of distilgpt2."""

import re
import runpy

import numpy as np
import torch
from support.launching import ROOT, run
from transformers import GPT2LMHeadModel

EXAMPLE, NAME = ROOT / "examples" / "gpt2.py", "distilbert/distilgpt2"


def test_the_logits_are_those_of_transformers():
    model, tokenizer = runpy.run_path(EXAMPLE)["pretrained"](NAME)
    ids = np.array([tokenizer.encode((ROOT / "README.md").read_text()).ids[:140]])  # more than one block of queries
    with torch.no_grad():
        expected = GPT2LMHeadModel.from_pretrained(NAME)(torch.tensor(ids)).logits
    np.testing.assert_allclose(model.output(ids), expected, rtol=0, atol=1e-3)


def test_fine_tuning_on_two_ranks_lowers_the_held_out_loss(tmp_path):
    result = run(EXAMPLE, 2, tmp_path, "--steps", 4, "--batch", 4, "--length", 16, timeout=280)
    [(before, after)] = re.findall(r"held-out loss before ([\d.]+) and after ([\d.]+)", result.output)
    assert float(after) < float(before) < 7
    assert (tmp_path / "gpt2.png").stat().st_size
