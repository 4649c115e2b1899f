"""Recompute every decision and advantage of a run from docs/method.md, without the chain rule.

python -m tests.audit RUN
"""

import sys
import tomllib
from collections import Counter, defaultdict
from pathlib import Path

import pytest

from tests.scripted import lines

EPS = 1e-6


def audit(folder):
    """Raises at the first round that disagrees. Returns how often each reason occurred."""
    settings = tomllib.loads(Path(folder, "config.toml").read_text(encoding="utf-8"))
    chains, ended, reasons = defaultdict(list), set(), Counter()
    for line in lines(folder, "rounds"):
        chain = chains[line["chain"]]
        assert line["chain"] not in ended and line["round"] == len(chain), line
        assert all(r["prompt"] == line["prompt"] and r["version"] <= line["version"] for r in chain)
        sizes = (4, 8, 16, 32) if settings.get("curriculum") else (settings["samples_per_round"],)
        assert len(line["rewards"]) in sizes, line
        chain.append(line)
        reason, baseline, advantages = _expected(chain, settings)
        assert line["reason"] == reason, line
        assert line["decision"] in _decisions(reason, len(chain), settings), line
        assert line.get("baseline") == pytest.approx(baseline, abs=1e-9), line
        assert line.get("advantages") == pytest.approx(advantages, abs=1e-9), line
        reasons[reason] += 1
        if line["decision"] != "retry":
            ended.add(line["chain"])
    return reasons


def _decisions(reason, rounds, settings):
    if reason not in ("void", "failed"):
        return ["train" if reason == "contrast" else "filter"]
    if settings["retry_prob"] == 0 or rounds == settings.get("max_rounds"):
        return ["give_up"]
    return ["retry"] if settings["retry_prob"] == 1 else ["retry", "give_up"]


def _expected(chain, settings):
    def scores(line):
        given = [reward for reward in line["rewards"] if reward is not None]
        late = line["step"] - 1 - line["version"] > settings.get("max_lag", float("inf"))
        return [] if late or len(given) < 2 else given

    newest, counted = scores(chain[-1]), [line for line in chain if scores(line)]
    if not newest:
        return "void", None, None
    everything = [reward for line in counted for reward in scores(line)]
    b, high = sum(everything) / len(everything), max(newest)
    tied = high - min(newest) <= EPS
    if len(counted) == 1:
        if tied:
            return "solved" if high >= 1 - EPS else "failed", None, None
        return "contrast", b, [r - b for r in newest]

    best = max(scores(counted[0]))
    better, different = high > best + EPS, not tied or abs(high - best) > EPS
    if not (better if settings["accept"] == "better" else different):
        return "failed", None, None
    limit = settings["max_age"] if settings["max_age"] >= 0 else float("inf")
    young = [line for line in counted if chain[-1]["version"] - line["version"] <= limit]
    kept = [reward for line in young for reward in scores(line)]
    if settings["advantage"] == "no_rescale":
        return "contrast", b, [r - b for r in kept]
    positive = [r >= max(kept) - EPS for r in kept]
    negatives = positive.count(False)
    if not negatives:
        return "no_contrast", None, None
    if settings["advantage"] == "ada_seq":
        failures = min(negatives, len(newest) - min(len(newest) // 2, len(kept) - negatives))
        room = {False: failures, True: len(newest) - failures}
        kept = [
            r for i, r in enumerate(kept) if positive[:i].count(positive[i]) < room[positive[i]]
        ]
        return "contrast", b, [r - b for r in kept]
    if settings["advantage"] == "downsample":
        h = min(negatives, len(kept) - negatives)
        kept = [r for i, r in enumerate(kept) if positive[i:].count(positive[i]) <= h]
        return "contrast", b, [(r - sum(kept) / len(kept)) / (b if b > EPS else 1) for r in kept]
    n, m = len(kept), sum(kept) / len(kept)
    c = min(b, m)
    values = [
        r - c - (not up) * n * (m - c) / negatives for r, up in zip(kept, positive, strict=True)
    ]
    scale = min(1, settings.get("advantage_cap", float("inf")) / max(map(abs, values)))
    return "contrast", b, [value * scale for value in values]


if __name__ == "__main__":
    print(dict(audit(sys.argv[1])))
