"""Find the difficulty file that a run shares with others, or measure it first."""

import logging
import os
from pathlib import Path

from ngu.difficulty import TRAINING_SAMPLES, Difficulty
from ngu.errors import NguError
from ngu.rewards.fingerprint import digest
from ngu.run.folder import difficulty_of, replace_text
from ngu.run.measure import measure
from ngu.run.rig import Rig

log = logging.getLogger(__name__)


def named_file(difficulty: str | None) -> Path | None:
    """The file that --difficulty names, which need not exist yet. None if it names a folder."""
    path = Path(difficulty or "").expanduser()
    return path if path.suffix.lower() == ".json" or path.is_file() else None


def shared_difficulty(rig: Rig, checkpoint: Path | None, with_training: bool) -> Difficulty:
    """The rig's sampler holds that checkpoint's weights, or else the initial model's."""
    config, data, weights = rig.config, rig.data, str(checkpoint or rig.config.model)
    path = named_file(config.difficulty)
    if path is None:  # a folder, with a file for each thing that was measured
        folder = Path(str(config.difficulty)).expanduser()
        sampling = config.evaluation_temperature, config.eval_top_p
        cutting = config.max_new_tokens, config.difficulty_samples, config.bucket_rule
        inputs = weights, data.fingerprint, rig.scorer.fingerprint, with_training
        inherited = difficulty_of(checkpoint) if checkpoint else None
        path = inherited or folder / f"{digest(*inputs, *sampling, *cutting)}.json"
    if not path.exists():
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            if not os.access(path.parent, os.W_OK):  # before hours of sampling
                raise PermissionError("the folder is read-only")
        except OSError as error:
            raise NguError(f"cannot write --difficulty {path}: {error}") from error
        text = _measure(rig, weights, with_training).to_json()
        if not path.exists():  # or a run beside this one was quicker
            replace_text(path, text)
    difficulty = Difficulty.read(path)
    log.info(f"Difficulty: {path}, measured with {difficulty.measured_with}.")
    _check_coverage(rig, difficulty, path)
    return difficulty


def _measure(rig: Rig, weights: str, with_training: bool) -> Difficulty:
    config, data = rig.config, rig.data
    log.info(f"Measuring difficulty, with {config.difficulty_samples} samples for each problem.")
    held = measure(rig, data.eval, config.difficulty_samples, "difficulty")
    others = []
    if with_training:
        known, samples = {o.key for o in held}, min(config.difficulty_samples, TRAINING_SAMPLES)
        rest = [p for p in data.train if p.key not in known] if data.overlap else data.train
        others = measure(rig, rest, samples, "training difficulty")
    if not held and not others:
        raise NguError("no problem could be graded, so there is no difficulty to save")
    return Difficulty.of(weights, config.bucket_rule, others, held)


def _check_coverage(rig: Rig, difficulty: Difficulty, path: Path) -> None:
    """A few may be missing because they could not be graded. Most means other data."""
    needed = {"evaluation problems": rig.data.eval}
    if rig.config.curriculum:
        needed["training prompts"] = rig.data.train
    for name, problems in needed.items():
        some = problems[:: len(problems) // 1000 + 1]
        missing = sum(problem.key not in difficulty.outcomes for problem in some)
        if missing > len(some) / 2:
            raise NguError(
                f"{path} lacks most of the {name}: it was measured on other data or prompts. "
                "Name a new file with --difficulty"
            )
        if missing:
            log.warning(f"{missing / len(some):.1%} of the {name} are not in {path}.")
