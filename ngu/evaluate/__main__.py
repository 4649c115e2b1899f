"""pass@k of a checkpoint or a model, in all and by difficulty."""

import argparse
import json
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from ngu.config import Config
from ngu.errors import NguError
from ngu.evaluate import evaluate
from ngu.guard import temporary_folder
from ngu.run import cli
from ngu.run.difficulty_file import named_file, shared_difficulty
from ngu.run.display import Display
from ngu.run.folder import check_target, checkpoints, is_checkpoint, is_run, replace_text
from ngu.run.resume import check_held_out
from ngu.run.startup import open_rig

SAMPLES = 32
MORE = (
    "Other flags of ngu.train apply too, such as --config, --reward, --max-new-tokens, "
    "--sampler vllm, --difficulty-samples and --bucket-rule. A checkpoint brings its run's, "
    "but for those that choose the hardware."
)


def main(args: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(
        "python -m ngu.evaluate", description=__doc__, epilog=MORE, allow_abbrev=False
    )
    add = parser.add_argument
    add("weights", metavar="CHECKPOINT", help="a checkpoint, a run folder, or any model")
    add("--data", "--eval-data", help="the problems (default: the run's evaluation problems)")
    add(
        "--samples",
        "--eval-samples",
        type=int,
        default=SAMPLES,
        help=f"for each problem (default: {SAMPLES})",
    )
    add(
        "--temperature",
        "--eval-temperature",
        type=float,
        help="(default: that of the run's evaluations)",
    )
    add("--top-p", "--eval-top-p", type=float, help="(default: that of the run's evaluations)")
    add("--difficulty", metavar="FILE", help="buckets to use. If missing, it is measured first")
    add("--out", type=Path, metavar="FILE", help="also write the scores as JSON")
    given, rest = parser.parse_known_args(args)
    if given.out:
        check_target(given.out)

    checkpoint, settings = _find(given.weights)
    if given.data:
        settings |= dict.fromkeys(("bucket_column", "prompt_column", "answer_column"))
    config = cli.parse(rest, settings)
    file = named_file(given.difficulty)
    is_new = given.difficulty and not (file and file.exists())
    for word in rest:
        if not is_new and word.startswith(("--bucket-rule", "--difficulty-samples")):
            raise NguError(f"{word} is for measuring: name a new file with --difficulty")
    if given.data:
        config = replace(config, eval_data=given.data, difficulty=None, curriculum=False)
    elif not config.eval_every and not config.eval_data:
        raise NguError("that run held no problems out. Name some with --data")
    chosen = {"eval_temperature": given.temperature, "eval_top_p": given.top_p}
    chosen |= {"eval_samples": given.samples, "difficulty": given.difficulty}
    changes = {name: value for name, value in chosen.items() if value is not None}
    model = {} if checkpoint else {"model": given.weights, "lora_rank": 0}
    config = replace(config, **changes, **model, eval_every=1, curriculum=False)

    result = evaluate_weights(config, checkpoint, reads_training_data=not given.data)
    if given.out:
        replace_text(given.out, json.dumps(result) + "\n")


def _find(weights: str) -> tuple[Path | None, dict[str, Any]]:
    """The checkpoint that `weights` stands for, if any, and the settings that it brings."""
    path = Path(weights)
    if is_run(path):
        if not (saved := checkpoints(path)):
            raise NguError(f"the run {path} has no checkpoint yet")
        path = saved[-1]
    elif is_run(path.parent) and not path.exists():
        kept = ", ".join(each.name for each in checkpoints(path.parent)) or "none"
        raise NguError(f"there is no {path}. That run's checkpoints: {kept}")
    return (path, cli.settings_of(path)) if is_checkpoint(path) else (None, {})


def evaluate_weights(
    config: Config, checkpoint: Path | None, reads_training_data: bool
) -> dict[str, Any]:
    weights = str(checkpoint or config.model)
    with ExitStack() as stack:
        display = stack.enter_context(Display())
        config = replace(config, out=str(stack.enter_context(temporary_folder())))
        rig = open_rig(stack, config, display, checkpoint, reads_training_data)
        if checkpoint and reads_training_data:
            check_held_out(config, rig.data, checkpoint)
        if config.difficulty:
            rig.difficulty = shared_difficulty(rig, checkpoint, with_training=False)
        result = evaluate(rig)
        display.scores(result)
    temperature = config.evaluation_temperature
    return {"weights": weights, "temperature": temperature, "top_p": config.eval_top_p, **result}


if __name__ == "__main__":
    cli.run(main)
