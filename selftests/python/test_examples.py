# SPDX-License-Identifier: MIT
"""The examples of docs/python/package.md and docs/library/exchange.md."""

import re
import subprocess
import sys
from pathlib import Path

import numpy
import pytest
from processes import PATIENCE
from safetensors.numpy import save_file


def run(example, *arguments, ranks=None, timeout=PATIENCE):
    launcher = ["berth", "run", "-n", str(ranks), "--"] if ranks else []
    command = [*launcher, sys.executable, Path(__file__).parents[1] / example, *arguments]
    return subprocess.check_output(command, text=True, timeout=timeout)


def test_shared_array():
    assert run("examples/shared_array.py") == "the rows average 1.0 2.0 1.0 4.0\n"


def test_ranks():
    assert run("examples/ranks.py", ranks=3) == "rank 0 got 2.0, and the sum is 3.0\n"


def test_shared_weights(tmp_path):
    save_file({"a": numpy.ones((2, 3)), "b": numpy.ones(4)}, tmp_path / "model.safetensors")
    output = run("examples/shared_weights.py", tmp_path, ranks=2)
    assert output == "2 ranks share 10 values in 2 tensors\n"


def save_tiny_granite(folder, words):
    """Return a random model, which is saved with a tokenizer of these words."""
    torch = pytest.importorskip("torch")
    transformers = pytest.importorskip("transformers")
    tokenizers = pytest.importorskip("tokenizers")
    vocabulary = {word: number for number, word in enumerate(words)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, words[0]))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    torch.manual_seed(0)
    config = transformers.GraniteMoeConfig(
        vocab_size=len(words),
        hidden_size=32,
        intermediate_size=16,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_local_experts=6,
        num_experts_per_tok=3,
        initializer_range=0.5,
        eos_token_id=None,
    )
    model = transformers.GraniteMoeForCausalLM(config).eval()
    model.save_pretrained(folder)
    return model


def test_replicated_experts(tmp_path):
    model = save_tiny_granite(tmp_path, [f"w{number}" for number in range(64)])
    prompt = pytest.importorskip("torch").tensor([[5, 6, 7]])
    expected = model.generate(prompt, do_sample=False, max_new_tokens=12)[0, 3:].tolist()
    assert len(set(expected)) > 3

    arguments = "--model", tmp_path, "--prompt", "w5 w6 w7", "--tokens", "12", "--ids"
    output = run("examples/replicated_experts.py", *arguments, timeout=3 * PATIENCE)
    assert [re.sub(r", a pause of \d+ ms .*", "", line) for line in output.splitlines()[1:]] == [
        f"ids: {' '.join(map(str, expected))}",
        "rank 1 killed: same tokens",
        "rank 1 replaced while serving",
        "rank 2 killed: same tokens",
    ]
