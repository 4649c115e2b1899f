"""Whether a run may go on from a checkpoint: its own, or another run's."""

import logging
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ngu.config import HARDWARE, Config, flag
from ngu.errors import NguError
from ngu.rewards import Scorer
from ngu.rewards.fingerprint import PYTHON
from ngu.run.folder import is_checkpoint

if TYPE_CHECKING:
    from ngu.data import Data

log = logging.getLogger(__name__)

# A resumed run may change these. Data and rewards are compared by content, not by name.
FREE_ON_RESUME = HARDWARE | {
    *("out", "resume", "steps", "max_sampled_tokens", "data", "eval_data", "reward", "dtype"),
    *("reward_timeout_s", "reward_overlap", "eval_every", "save_every", "keep_checkpoints"),
    *("tensorboard", "wandb_project"),
}
# With the rows, these decide which problems are held out and how they read.
SHAPE_DATA = (
    *("max_prompts", "hold_out_seed", "prompt_column", "answer_column", "prompt_format"),
    *("system_prompt", "prompt_suffix", "max_prompt_tokens", "reward"),
)


def check_resumable(
    config: Config, saved: dict[str, Any], data: "Data", scorer: Scorer, checkpoint: Path
) -> None:
    now, before = asdict(config), asdict(Config(**saved["settings"]))
    changed = [
        flag(name) for name in now if name not in FREE_ON_RESUME and now[name] != before[name]
    ]
    if saved["data"] != data.fingerprint:
        changed.append("the data")
    if saved["rewards"] != scorer.fingerprint:
        if saved.get("python") == PYTHON or now["reward"] != before["reward"]:
            changed.append("the rewards")
        else:
            log.warning(
                f"The rewards' code cannot be compared with {checkpoint}'s, which an earlier ngu "
                "or another Python saved. If you changed it, stop and use --init-from."
            )
    if changed:
        raise NguError(
            f"cannot resume: {' and '.join(changed)} changed since {checkpoint}. "
            "To go on differently, start a new run with that checkpoint as --init-from"
        )
    if config.steps < saved["loop"]["version"]:
        raise NguError(f"{checkpoint} is already past --steps {config.steps}")


def check_held_out(config: Config, data: "Data", checkpoint: Path) -> None:
    """Other rows would be split differently, and the run would be scored on what it trained on."""
    from ngu.run.checkpoint import read_config, read_entry

    before = read_config(checkpoint)
    is_as_before = all(getattr(config, name) == getattr(before, name) for name in SHAPE_DATA)
    is_split = data.eval.table is data.train.table
    if is_split and is_as_before and data.fingerprint != read_entry(checkpoint, "data"):
        raise NguError(
            f"{config.data} changed since {checkpoint}, so the problems that its run held out are "
            "unknown. Restore it, or name others with --data"
        )


def starting_point(config: Config) -> Path | None:
    if config.init_from is None:
        return None
    path = Path(config.init_from)
    if not is_checkpoint(path):
        raise NguError(f"--init-from {path} is not a checkpoint of ngu. For a model, use --model")

    from ngu.run.checkpoint import read_config

    before = read_config(path)
    for name in ("lora_rank", "lora_alpha", "lora_targets"):
        if getattr(before, name) != getattr(config, name):
            raise NguError(f"--init-from {path} needs {flag(name)} {getattr(before, name)}")
    if Path(before.model).name != Path(config.model).name:
        raise NguError(f"--init-from {path} needs --model {before.model}, which it started from")
    return path
