"""Runs the tests marked `gpu`, then times this trainer and a plain diffusers loop on one GPU, each eager and tuned.

The tuned trainer has its defaults, and the tuned loop has every fast path switched on by hand.
The jobs are SD 1.5 with its text encoder, an SDXL LoRA and a Flux LoRA, at full size with random weights.
The trainer also runs the Flux LoRA with its blocks streamed from the host.
The exit status is 1 if a test or a contender did not succeed.
"""

import argparse
import os
import signal
import sys
import time
from pathlib import Path

_TINY_HELP = (
    "check the benchmark itself on a CPU, with tiny models of the same classes. The figures mean nothing: "
    "no kernels are compiled, and only Flux's blocks are traced, with torch.compile's eager backend"
)


def main() -> int:
    started = time.monotonic()
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--minutes", type=float, default=9.0, help="the deadline for everything (default: 9)")
    parser.add_argument(
        "--output",
        type=Path,
        default=Path("runs/benchmarks/gpu.jsonl"),
        help="each result is appended here, and the table goes beside it as .md (default: %(default)s)",
    )
    parser.add_argument("--jobs", nargs="+", choices=("sd15", "sdxl", "flux"), help="default: all")
    parser.add_argument("--skip-tests", action="store_true")
    parser.add_argument("--apart", action="store_true", help="warm up one contender at a time, which takes longer")
    parser.add_argument("--peak-tflops", type=float, help="for MFU, on a device that the trainer does not know")
    parser.add_argument("--tiny", action="store_true", help=_TINY_HELP)
    options = parser.parse_args()
    if options.minutes <= 0:
        parser.error("--minutes must be above 0")
    if options.output.suffix == ".md":
        parser.error("--output names the JSON lines, and the table would overwrite a .md file")

    # The libraries read these as they load, and loading them counts towards the deadline.
    os.environ |= {"HF_HUB_OFFLINE": "1", "TOKENIZERS_PARALLELISM": "false", "TRANSFORMERS_VERBOSITY": "error"}
    os.environ |= {"CUDA_VISIBLE_DEVICES": ""} if options.tiny else {}
    import torch

    if not (options.tiny or torch.cuda.is_available()):
        parser.error(f"torch {torch.__version__} sees no GPU. --tiny runs on a CPU")
    from benchmarks.gpu.programme import run

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the processes it started are ended too
    return 0 if run(options, deadline=started + 60 * options.minutes) else 1


if __name__ == "__main__":
    sys.exit(main())
