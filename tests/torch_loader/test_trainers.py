"""Real trainers reach the same weights, in the same order, as with PyTorch's own loader."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from support import environment, installed

PROGRAM = Path(__file__).with_name("trainers_program.py")


@pytest.mark.timeout(600)
@pytest.mark.parametrize(("name", "ranks"), [("alone", 1), ("ranks", 2)])
def test_training_validating_predicting_and_resuming(tmp_path, name, ranks):
    list(map(installed, ("lightning", "transformers", "accelerate")))
    variables = environment(GLOO_SOCKET_IFNAME="lo", HF_HUB_OFFLINE=1, OMP_NUM_THREADS=1)
    command = [sys.executable, PROGRAM, name]
    done = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    for rank in range(ranks):
        got = json.loads((tmp_path / f"rank{rank}.json").read_text())
        for run, results in got.items():
            assert results["ours"] == results["theirs"], run
        trained, resumed, _ = got["with_lightning"]["ours"]
        assert len(trained["seen"]) == 6 // ranks
        assert 1 > trained["weight"] > resumed["weight"]
        assert got["with_trainer"]["ours"][1] == list(range(12))  # the predictions' order
