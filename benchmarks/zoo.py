"""Trains stock architectures on two ranks and in plain PyTorch. docs/models.md has the method."""

import argparse
import json
import sys
import tempfile
import warnings
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers

from tests.zoo.registry import QUOTAS
from tests.zoo.specimens import specimen
from tests.zoo.trial import draw, judge

Results = dict[str, dict[str, Any]]
"""By `kind/name`: the seed that drew it, and its gaps, its fault, or why it was passed over."""


def drawn(kind: str, seed: int, folder: Path, results: Results) -> dict[str, Any]:
    """A later draw leaves out what the earlier ones took or passed over."""
    own = {key: row for key, row in results.items() if key.startswith(f"{kind}/")}
    taken = [key.partition("/")[2] for key, row in own.items() if row["seed"] < seed]
    entrants, passed_over = draw(kind, seed, QUOTAS[kind][seed > 0], folder, taken)
    for key in [key for key, row in own.items() if row["seed"] == seed]:
        del results[key]
    results |= {f"{kind}/{name}": {"seed": seed, "passed_over": why} for name, why in passed_over.items()}
    for name, why in passed_over.items():
        print(f"{kind:16} {name:44} passed over: {why}", flush=True)
    return entrants


def report(kind: str, seed: int, verdicts: Results, results: Results) -> None:
    for name, verdict in verdicts.items():
        results[f"{kind}/{name}"] = {"seed": seed, **verdict}
        gaps = "loss {loss_gap:.1e} of {tolerances[0]:.1e}, weights {weight_gap:.1e} of {tolerances[1]:.1e}"
        outcome = verdict.get("fault") or gaps.format(**verdict)
        print(f"{kind:16} {name:44} {'FAILED: ' * ('fault' in verdict)}{outcome}", flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1], help="0 draws 40, and each later one 20 more")
    parser.add_argument("--kinds", nargs="+", choices=QUOTAS, default=list(QUOTAS))
    parser.add_argument("--only", nargs="+", metavar="KIND/NAME", help="try these, and draw none")
    parser.add_argument("--results", type=Path, default=Path("runs/zoo.json"), help="added to, if it exists")
    parser.add_argument("--keep", type=Path, help="a new folder for the models, the runs and the logs of failures")
    options = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    for library in (transformers, diffusers):
        library.logging.set_verbosity_error()
        library.logging.disable_progress_bar()
    results: Results = json.loads(options.results.read_text()) if options.results.exists() else {}
    options.results.parent.mkdir(parents=True, exist_ok=True)
    jobs = [
        (key.partition("/")[0], results.get(key, {}).get("seed", 0), key.partition("/")[2])
        for key in options.only or ()
    ]
    for kind, seed, name in jobs or [(kind, seed, None) for seed in options.seeds for kind in options.kinds]:
        with tempfile.TemporaryDirectory() as temporary:
            folder = options.keep or Path(temporary)
            entrants = {name: specimen(kind, name, folder)} if name else drawn(kind, seed, folder, results)
            report(kind, seed, judge(entrants, folder) if entrants else {}, results)
        options.results.write_text(json.dumps(results, indent=1) + "\n")
    tried = [row for row in results.values() if "passed_over" not in row]
    passed = sum("fault" not in row for row in tried)
    print(f"{passed} of {len(tried)} match plain PyTorch; {len(results) - len(tried)} were passed over.")
    return int(passed < len(tried))


if __name__ == "__main__":
    sys.exit(main())
