"""python examples/photos/run.py [KEY=VALUE ...]: makes the crops, trains on them, and scores the result.

The same command again resumes the run.
"""

import sys
from pathlib import Path

from crops import write_crops

import trainer

CROPS = Path("runs/photo_crops")

if __name__ == "__main__":
    if not (CROPS / "CREDITS.md").exists():  # it is written last
        write_crops(CROPS)
    job = "+experiment=sd_unet_te", "pipeline=ddpm_minilm", f"data.path={CROPS / 'train'}", "output_dir=runs/photos"
    try:
        run = trainer.train(*job, *sys.argv[1:], config_dir=Path(__file__).parent)
    except (trainer.InputError, trainer.RunError) as error:
        sys.exit(str(error))
    if (run / "export").is_dir():  # a run that stopped early has none
        from score import score

        score(run / "export", CROPS, run / "before_after.png")
