"""Do the jobs that tune on a reward raise it? Stock diffusers and transformers judge the exports.

python -m benchmarks.rewards {nft,grpo} FOLDER [--seeds 1 2 3] [SETTING ...]
"""

import argparse
import itertools
import json
import random
import re
import statistics
import subprocess
import sys
from pathlib import Path

import torch
from diffusers import StableDiffusionPipeline
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.miniature.score import recognise
from trainer.data import shapes
from trainer.demo.rewards import half_size
from trainer.families.miniature import BUNDLED
from trainer.reporting.grids import make_grid

LANGUAGE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NEW_TOKENS, HELD_OUT_SUMS, IMAGES_A_PROMPT = 12, 200, 8


def train(folder: Path, seed: int, settings: list[str]) -> Path:
    output = folder / f"seed-{seed}"
    command = [sys.executable, "-m", "trainer", "devices=1", f"seed={seed}", f"output_dir={output}", *settings]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return output / "export"


def ends_in_the_answer(completions: list[str], answer: list[int]) -> list[bool]:
    """The last number in the text is the sum."""
    return [re.findall(r"\d+", text)[-1:] == [str(wanted)] for text, wanted in zip(completions, answer, strict=True)]


def sums() -> tuple[list[dict], list[dict]]:
    """To train on, and held out. No pair of numbers is in both, in either order."""
    pairs = list(itertools.combinations(range(1, 50), 2))
    rng = random.Random(0)
    rng.shuffle(pairs)
    rows = []
    for first, second in (rng.sample(pair, 2) for pair in pairs):
        question = {"role": "user", "content": f"What is {first} + {second}?"}
        rows.append({"prompt": [{"role": "system", "content": "Answer briefly."}, question], "answer": first + second})
    return rows[HELD_OUT_SUMS:], rows[:HELD_OUT_SUMS]


def judge_answers(path: str | Path, rows: list[dict]) -> None:
    tokenizer = AutoTokenizer.from_pretrained(path, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(path, dtype=torch.bfloat16)
    options = {"add_generation_prompt": True, "padding": True, "return_tensors": "pt"}
    inputs = tokenizer.apply_chat_template([row["prompt"] for row in rows], **options)
    torch.manual_seed(0)
    for name, decoding in {"sampled": {"do_sample": True, "top_k": 0}, "greedy": {"do_sample": False}}.items():
        ids = model.generate(**inputs, max_new_tokens=NEW_TOKENS, **decoding)[:, inputs.input_ids.shape[1] :]
        texts = tokenizer.batch_decode(ids, skip_special_tokens=True)
        right = statistics.fmean(ends_in_the_answer(texts, [row["answer"] for row in rows]))
        print(f"{path}, {name}: {right:.1%} of {len(rows)} right, such as {texts[:3]}", flush=True)


def grpo(folder: Path, seeds: list[int], settings: list[str]) -> None:
    training, held_out = sums()
    (folder / "sums.jsonl").write_text("".join(json.dumps(row) + "\n" for row in training))
    job = ["+experiment=grpo", "pipeline=lm", f"data.path={folder / 'sums.jsonl'}", "precision=bf16"]
    job += ["task.rewards=[benchmarks.rewards.ends_in_the_answer]", f"task.max_new_tokens={NEW_TOKENS}"]
    job += ["train.steps=20", "train.batch_size=32", "models.language_model.lr=1e-5", "data.workers=0"]
    judge_answers(LANGUAGE_MODEL, held_out)
    for seed in seeds:
        judge_answers(train(folder, seed, job + settings) / "language_model", held_out)


def judge_pictures(path: Path) -> list:
    """Returns a picture of each prompt."""
    pipe = StableDiffusionPipeline.from_pretrained(path)
    pipe.set_progress_bar_config(disable=True)
    asked = list(itertools.product(shapes.KINDS[:4], shapes.COLOURS)) * IMAGES_A_PROMPT
    prompts = [f"a {colour} {kind}" for kind, colour in asked]
    generators = [torch.Generator().manual_seed(1000 + at) for at in range(len(asked))]
    images = pipe(prompts, num_inference_steps=10, guidance_scale=1.0, generator=generators).images
    results = list(zip(asked, half_size(images, prompts), map(recognise, images), strict=True))
    for name, is_held_out in {"trained": False, "held-out": True}.items():
        own = [each for each in results if (each[0] in shapes.HELD_OUT_PROMPTS) == is_held_out]
        reward = statistics.fmean(reward for _, reward, _ in own)
        right = statistics.fmean(seen == (colour, kind) for (kind, colour), _, seen in own)
        print(f"{path}, {name} prompts: reward {reward:.3f}, {right:.0%} of {len(own)} right", flush=True)
    return images[: len(asked) // IMAGES_A_PROMPT]


def nft(folder: Path, seeds: list[int], settings: list[str]) -> None:
    rows = {"before": judge_pictures(BUNDLED)}
    for seed in seeds:
        rows[f"seed {seed}"] = judge_pictures(train(folder, seed, ["+experiment=nft", *settings]))
    labels = [label for label, images in rows.items() for _ in images]
    make_grid(labels, list(itertools.chain(*rows.values()))).save(folder / "pictures.png")


def main() -> None:
    parser = argparse.ArgumentParser(description="Train on each seed, and judge the model before and after.")
    parser.add_argument("job", choices=["nft", "grpo"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3])
    options, settings = parser.parse_known_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    {"nft": nft, "grpo": grpo}[options.job](options.folder, options.seeds, settings)


if __name__ == "__main__":
    main()
