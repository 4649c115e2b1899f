"""Predict throughput, idle time, lag and batch composition, by running the loop on a virtual clock.

With RUN, the settings, pass rates, lengths and speeds are that run's, and flags override them.
"""

import argparse
import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ngu.config import Config, flag
from ngu.errors import NguError
from ngu.run import cli
from ngu.run.display import Display

if TYPE_CHECKING:
    from ngu.simulate.cluster import Prediction, Setup

SYMBOLS = {"prompts_per_batch": "N", "samples_per_round": "K", "retry_prob": "p"}
SYMBOLS |= {"max_age": "T", "staleness": "S"}
# Round figures for a run that has yet to be made. They are not measurements.
SPEEDS = {
    "decode_s": (0.008, "a decode step, whatever its size"),
    "sequence_s": (4e-5, "and more for each sequence in it"),
    "step_s": (0.2, "a learner's step, whatever its size"),
    "trained_token_s": (6e-5, "and more for each token, on one GPU"),
    "sync_s": (0.3, "a weight sync"),
}
RATES, LENGTH, SPREAD = [0.0, 0.05, 0.3, 0.7, 0.95], 500, 0.8
MOST = {"workers": 16_384, "outstanding rounds": 1 << 20, "comparisons": 200}


def main(args: Sequence[str]) -> None:
    given = _parser().parse_args(args)

    from ngu.simulate.cluster import simulate
    from ngu.simulate.setups import best_split

    base = _setup(given)
    values = {name: getattr(given, name) or [getattr(base.config, name)] for name in SYMBOLS}
    configs = [
        replace(base.config, **dict(zip(values, row, strict=True)))
        for row in product(*values.values())
    ]
    sizes = list(product(given.workers or [base.workers], given.learners or [base.learners]))
    setups = [replace(base, config=c, workers=w, learners=n) for c in configs for w, n in sizes]
    if given.gpus is not None and (given.gpus < 2 or given.workers or given.learners):
        raise NguError("--gpus splits two or more GPUs itself: drop --workers and --learners")
    asked = (
        given.gpus or max(s.workers for s in setups),
        max(c.outstanding_rounds for c in configs),
        len(setups),
    )
    for (what, most), count in zip(MOST.items(), asked, strict=True):
        if count > most:
            raise NguError(f"{count:,} {what} are over the limit of {most:,}")

    with Display() as display:
        speeds = " ".join(
            f"{flag(name)} {value:.3g}" for name, value in asdict(base.speeds).items()
        )
        display.say(f"Speeds: {speeds}")
        results: list[tuple[Setup, Prediction]] = []
        for number, setup in enumerate(setups, 1):
            display.status(f"simulating {number} of {len(setups)}")
            results += best_split(setup, given.gpus) if given.gpus else [(setup, simulate(setup))]
        _show(display, *map(list, zip(*results, strict=True)))
        if given.gpus:
            _recommend(display, results)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m ngu.simulate", description=__doc__)
    parser.add_argument("run", type=Path, nargs="?", metavar="RUN", help="a run folder")
    add = parser.add_argument_group("settings; each combination is simulated").add_argument
    for name, symbol in SYMBOLS.items():
        add(flag(name), type=_chance if name == "retry_prob" else int, nargs="+", metavar=symbol)
    add("--workers", type=_above_zero(int), nargs="+", help="(default: the run's, or 4)")
    add("--learners", type=_above_zero(int), nargs="+", help="GPUs that learn")
    add("--gpus", type=int, help="find the best split of so many between learner and workers")
    add("--steps", type=int, help="predict so many from a cold start (default: the steady state)")
    add("--max-rounds", type=int, help="of a chain")
    add = parser.add_argument_group("prompts").add_argument
    add("--pass-rates", type=float, nargs="+", help=f"equally common (default: {RATES})")
    add("--length", type=_above_zero(float), help=f"of the median completion (default: {LENGTH})")
    add("--length-spread", type=float, help=f"log-normal sigma (default: {SPREAD})")
    add("--max-new-tokens", type=int, help="(default: 16 times --length)")
    add("--prompts", type=_above_zero(int), help="in the data (default: more than are drawn)")
    add = parser.add_argument_group("speeds, in seconds").add_argument
    for name, (value, meaning) in SPEEDS.items():
        add(flag(name), type=float, help=f"{meaning} (default: {value})")
    return parser


def _setup(given: argparse.Namespace) -> "Setup":
    from ngu.analysis.stored import Stored
    from ngu.simulate.cluster import Setup
    from ngu.simulate.machines import Speeds
    from ngu.simulate.setups import ENDLESS, setup_of
    from ngu.simulate.workload import Described

    rates, length = given.pass_rates or RATES, given.length or LENGTH
    spread = SPREAD if given.length_spread is None else given.length_spread
    if not all(0 <= rate <= 1 for rate in rates) or not 0 <= spread <= 5:
        raise NguError("--pass-rates must be from 0 to 1, and --length-spread from 0 to 5")
    described = Described(rates, length, spread, max(given.max_new_tokens or round(16 * length), 1))
    shape = given.pass_rates, given.length, given.length_spread, given.max_new_tokens
    if given.run is None:
        speeds = Speeds(**{name: value for name, (value, _) in SPEEDS.items()})
        setup = Setup(Config(sampler="vllm"), 4, 1, speeds, described, ENDLESS)
    elif all(value is None for value in shape):
        setup = setup_of(Stored(given.run))
    elif given.pass_rates and given.length:
        setup = replace(setup_of(Stored(given.run)), workload=described)
    else:
        raise NguError("to replace a run's prompts, give both --pass-rates and --length")

    chosen = {name: getattr(given, name) for name in SPEEDS if getattr(given, name) is not None}
    speeds = replace(setup.speeds, **chosen)
    if (
        not all(0 <= s < math.inf for s in asdict(speeds).values())
        or not speeds.decode_s + speeds.sequence_s
    ):
        raise NguError("speeds cannot be negative, and decoding must take some time")
    if given.max_rounds is not None:
        setup = replace(setup, config=replace(setup.config, max_rounds=given.max_rounds))
    if given.steps is None:
        setup = replace(setup, steady=True)
    else:
        setup = replace(setup, config=replace(setup.config, steps=given.steps))
    return replace(setup, speeds=speeds, prompts=given.prompts or setup.prompts)


def _show(display: Display, setups: list["Setup"], predictions: list["Prediction"]) -> None:
    settings = [
        {symbol: getattr(s.config, name) for name, symbol in SYMBOLS.items()}
        | {"learners": s.learners, "workers": s.workers}
        for s in setups
    ]
    varied = [name for name in settings[0] if len({each[name] for each in settings}) > 1]
    display.say(", ".join(f"{n} {value}" for n, value in settings[0].items() if n not in varied))
    labels = [[str(each[name]) for name in varied] for each in settings]
    speeds = [
        [
            *(f"{p.tokens_per_s:,.0f}", f"{3600 * p.steps / p.seconds:,.0f}", f"{p.idle:.0%}"),
            *(f"{p.learner_busy:.0%}", f"{p.lag:.1f}", f"{p.rounds_per_chain:.2f}"),
        ]
        for p in predictions
    ]
    headings = ("tokens/s", "steps/h", "workers\nidle", "learner\nbusy", "lag", "rounds\na chain")
    display.table((*varied, *headings), [a + b for a, b in zip(labels, speeds, strict=True)])
    display.say("Shares of groups, and of sampled tokens, by pass rate:")
    shares = [
        [f"{part['groups']:.0%}, {part['tokens']:.0%}" for part in p.composition.values()]
        for p in predictions
    ]
    rows = [a + b for a, b in zip(labels, shares, strict=True)]
    display.table((*varied, *predictions[0].composition), rows)


def _recommend(display: Display, results: list[tuple["Setup", "Prediction"]]) -> None:
    for config in dict.fromkeys(setup.config for setup, _ in results):
        pairs = [pair for pair in results if pair[0].config == config]
        best, _ = max(pairs, key=lambda pair: pair[1].tokens_per_s)
        name = ", ".join(f"{symbol} {getattr(config, name)}" for name, symbol in SYMBOLS.items())
        display.say(
            f"With {name}, give the learner {best.learners} and workers {best.workers}.", "bold"
        )


def _chance(text: str) -> float | str:
    return text if text == "auto" else float(text)


def _above_zero(kind: type) -> Callable[[str], Any]:
    def positive(text: str) -> Any:
        if not 0 < (value := kind(text)) < math.inf:
            raise argparse.ArgumentTypeError("must be above 0")
        return value

    return positive


if __name__ == "__main__":
    cli.run(main)
