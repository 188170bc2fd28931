from pathlib import Path

from trainer.families.built_in import built_in_families
from trainer.planning.skeleton import write_skeleton

FAMILIES = {
    name: (family.stock_class, list(family.published.values())[-(name == "sd21")])
    for name, family in built_in_families().items()
}


def skeleton(family: str, folder: Path) -> dict[str, tuple[str, str]]:
    write_skeleton(built_in_families()[family], FAMILIES[family][1], folder)
    return {name: (library, class_name) for name, (library, class_name, _) in FAMILIES[family][1].items()}
