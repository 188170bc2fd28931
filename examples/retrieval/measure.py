"""The recall of bi-encoders, which stock transformers loads.

python examples/retrieval/measure.py runs/docstrings/test.jsonl runs/retrieval/export/student
"""

import json
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from retrieval import embed, recalls
from transformers import AutoModel, AutoTokenizer


def encoder_at(path: str) -> Callable[[Sequence[str], int], torch.Tensor]:
    tokenizer, model = AutoTokenizer.from_pretrained(path), AutoModel.from_pretrained(path)

    @torch.no_grad()
    def encode(texts: Sequence[str], tokens: int) -> torch.Tensor:
        batch = tokenizer(list(texts), padding=True, truncation=True, max_length=tokens, return_tensors="pt")
        parts = zip(batch.input_ids.split(64), batch.attention_mask.split(64), strict=True)
        return torch.cat([embed(model, ids, mask) for ids, mask in parts])

    return encode


if __name__ == "__main__":
    rows = [json.loads(line) for line in Path(sys.argv[1]).read_text(encoding="utf-8").splitlines()]
    for path in sys.argv[2:]:
        encode = encoder_at(path)
        found = recalls(encode([row["query"] for row in rows], 24), encode([row["passages"][0] for row in rows], 48))
        print(path, *(f"{name} {value:.4f}" for name, value in found.items()), sep="  ")
