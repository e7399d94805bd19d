"""Build GPT-2, load its published weights, and fine-tune it on Python's manual: mpirun -n 2 python examples/gpt2.py"""

import argparse
import json
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from huggingface_hub import snapshot_download
from matplotlib.figure import Figure
from safetensors.numpy import load_file
from tokenizers import Tokenizer

import distnet as dn

PARTS = {
    "attention_norm": "ln_1",
    "output": "attn.c_proj",
    "network_norm": "ln_2",
    "expand": "mlp.c_fc",
    "contract": "mlp.c_proj",
}


class GPT2(dn.ParametricFunction):
    """From tokens `(batch, length)` to the logits of each next token."""

    def __init__(self, config: dict) -> None:
        size, epsilon = config["n_embd"], config["layer_norm_epsilon"]
        self.tokens = dn.Embedding(config["vocab_size"], size)
        self.positions = dn.LearnedPositions(config["n_positions"], size)
        settings = {"causal": True, "epsilon": epsilon, "approximate_gelu": True}
        blocks = [dn.TransformerBlock(size, config["n_head"], 4 * size, **settings) for _ in range(config["n_layer"])]
        self.blocks = dn.Sequential(*blocks)
        self.norm = dn.LayerNorm(size, epsilon)

    def compute(self, ids):
        return self.norm(self.blocks(self.positions(self.tokens(ids)))) @ self.tokens.parameters["weight"].T


def pretrained(name: str) -> tuple[GPT2, Tokenizer]:
    files = ["config.json", "model.safetensors", "tokenizer.json"]
    folder = Path(name if Path(name).is_dir() else snapshot_download(name, allow_patterns=files))
    model = GPT2(json.loads((folder / "config.json").read_text()))
    saved = {key.removeprefix("transformer."): array for key, array in load_file(folder / "model.safetensors").items()}
    model.parameters["tokens.weight"], model.parameters["positions.weight"] = saved["wte.weight"], saved["wpe.weight"]
    for kind in ("weight", "bias"):
        model.parameters[f"norm.{kind}"] = saved[f"ln_f.{kind}"]
        for number, block in enumerate(model.blocks):
            arrays = {ours: saved[f"h.{number}.{theirs}.{kind}"] for ours, theirs in PARTS.items()}
            arrays |= zip(
                ("query", "key", "value"), np.split(saved[f"h.{number}.attn.c_attn.{kind}"], 3, -1), strict=True
            )
            block.parameters = {f"{part}.{kind}": array for part, array in arrays.items()}
    return model, Tokenizer.from_file(str(folder / "tokenizer.json"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on Hugging Face, or a folder")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--length", type=int, default=64)
    parser.add_argument("--plot", default="gpt2.png")
    arguments = parser.parse_args()

    model, tokenizer = pretrained(arguments.model)
    ids = tokenizer.encode(" ".join(" ".join(dict.fromkeys(topics.values())).split())).ids
    passages = np.lib.stride_tricks.sliding_window_view(ids, arguments.length + 1)[:: arguments.length]
    passages = np.random.default_rng(0).permutation(passages)
    held_out, training = ((part[:, :-1], part[:, 1:]) for part in np.split(passages, [2 * arguments.batch]))

    cost = dn.Cost(model, dn.CrossEntropy())
    losses = {0: dn.evaluate(cost, *held_out)["loss"]}
    history = dn.fit(
        cost,
        *training,
        optimizer=dn.Adam(1e-4, clip_norm=1),
        batch_size=arguments.batch,
        max_steps=arguments.steps,
        validation_data=held_out,
        validate_every=max(2, arguments.steps // 6),
    )
    losses |= {validation["step"]: validation["val_loss"] for validation in history.validations}
    if dn.world().rank == 0:
        print(f"held-out loss before {losses[0]:.3f} and after {losses[max(losses)]:.3f}")
        figure = Figure()
        figure.add_subplot(xlabel="step", ylabel="held-out loss").plot(list(losses), list(losses.values()), "o-")
        figure.savefig(arguments.plot)


if __name__ == "__main__":
    main()
