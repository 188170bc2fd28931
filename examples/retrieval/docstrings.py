"""Makes search data from the docstrings of this Python's standard library (Python Software Foundation, PSF licence).

A docstring's summary is the query, and the rest of it is the passage to find.

    python examples/retrieval/docstrings.py runs/docstrings [STUDENT]
"""

import ast
import json
import random
import sys
import sysconfig
from pathlib import Path

from recall import encoder_at

HELD_OUT, NEGATIVES = 400, 3
SKIPPED = {"test", "tests", "site-packages", "idlelib", "lib2to3"}


def read_pairs() -> list[tuple[str, str]]:
    """No query or passage comes twice."""
    root, passages = Path(sysconfig.get_path("stdlib")), {}
    for file in sorted(file for file in root.rglob("*.py") if SKIPPED.isdisjoint(file.relative_to(root).parts)):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.FunctionDef | ast.ClassDef):
                summary, _, rest = (ast.get_docstring(node) or "").partition("\n\n")
                if 4 <= len(summary.split()) <= 20 and len(rest.split()) >= 12:
                    passages[" ".join(summary.split())] = " ".join(rest.split())
    queries = {passage: query for query, passage in passages.items()}
    return [(query, passage) for passage, query in queries.items()]


def with_hard_negatives(pairs: list[tuple[str, str]], student: str) -> list[tuple[str, ...]]:
    """Adds the other passages that the student finds nearest to each query."""
    encode = encoder_at(student)
    queries, passages = zip(*pairs, strict=True)
    nearest = (encode(queries, 24) @ encode(passages, 48).T).fill_diagonal_(-1).topk(NEGATIVES).indices.tolist()
    return [(*pair, *(passages[at] for at in others)) for pair, others in zip(pairs, nearest, strict=True)]


def main(folder: Path, student: str = "sentence-transformers/all-MiniLM-L6-v2") -> None:
    random.Random(0).shuffle(pairs := read_pairs())
    splits = {"validation": pairs[:HELD_OUT], "test": pairs[HELD_OUT : 2 * HELD_OUT]}
    folder.mkdir(parents=True, exist_ok=True)
    for name, rows in (splits | {"train": with_hard_negatives(pairs[2 * HELD_OUT :], student)}).items():
        lines = [json.dumps({"query": query, "passages": passages}) + "\n" for query, *passages in rows]
        (folder / f"{name}.jsonl").write_text("".join(lines), encoding="utf-8")
        print(f"{len(rows)} rows in {folder / name}.jsonl")


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
