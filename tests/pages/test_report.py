import html
import json
import random
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

from ngu import NguError
from ngu.analysis.intervals import interval, t_quantile
from ngu.difficulty import Difficulty, Outcome
from ngu.report import learning
from ngu.report.__main__ import main
from ngu.report.arms import find_runs, group
from tests import scripted
from tests.pages.browser import showing

HOSTILE = '</pre><script>document.title="x"</script><img src=x> $\\frac{$ \x1b[2J 数'


def play(lab, out, rate=0.2, **changes):
    rows = [row | {"level": [HOSTILE, "_b"][i % 2]} for i, row in enumerate(scripted.prompts(400))]
    settings = {"eval_every": 3, "steps": 6, "bucket_column": "level"} | changes
    lab.play(scripted.chance(rate), rows, out=lab.root / "runs" / out, **settings)
    return lab.root / "runs" / out


def rows_of(page):
    rows = re.findall(r"<tr>(.*?)</tr>", page.read_text(), re.S)
    return [
        list(map(html.unescape, re.findall(r"<t[dh]>(.*?)</t[dh]>", row, re.S))) for row in rows
    ]


def test_t_quantiles_and_intervals():
    known = {1: 12.706, 2: 4.303, 6: 2.447, 8: 2.306, 20: 2.086, 120: 1.980}
    assert {n: t_quantile(n) for n in known} == pytest.approx(known, abs=0.005)
    assert interval([1, 2, 3, np.nan]) == pytest.approx((2, 4.303 / 3**0.5))
    assert np.isnan(interval([1])[1])


def test_seeds_are_grouped_and_their_interval_is_shown(lab):
    runs = [play(lab, f"ngu/seed-{seed}", seed=seed) for seed in range(3)]
    play(lab, "ngu/seed-3", seed=3, steps=3)  # still on its way
    play(lab, "grpo/seed-0", retry_prob=0)
    main([str(lab.root / "runs"), "--out", str(page := lab.root / "page.html")])
    finals = [scripted.lines(run, "eval")[-1]["pass@1"] for run in runs]
    expected = f"{np.mean(finals):.3f} ± {4.303 * np.std(finals, ddof=1) / 3**0.5:.3f}"
    assert ["ngu, at step 6 in 3 runs", expected] in [row[:2] for row in rows_of(page)]
    assert ["grpo", "--retry-prob 0.0", "0"] in [row[:3] for row in rows_of(page)]


def test_other_data_or_the_same_seed_is_another_arm(lab):
    runs = [play(lab, name, eval_every=0) for name in "ab"]
    lab.play(scripted.chance(0.2), 50, out=lab.root / "c", seed=1, steps=6, bucket_column="level")
    assert [arm.name for arm in group(find_runs([*runs, lab.root / "c"]))] == ["a", "b", "c"]


def test_chance_alone_shows_no_matthew_effect(lab):
    """Binned by the same samples that give the start, the lowest bin would gain 0.3."""
    run, rng = play(lab, "a"), random.Random(0)
    with (run / "eval.jsonl").open("w") as file:
        for step in (0, 6):
            draws = ["".join(rng.choices("01", (7, 3), k=4)) for _ in range(4000)]
            outcomes = [vars(Outcome(str(i), d, 0, [], None)) for i, d in enumerate(draws)]
            print(json.dumps({"step": step, "outcomes": outcomes}), file=file)
    [row] = learning.matthew(group(find_runs([run])), "", None).table.rows
    gains = [float(cell.split()[0]) for cell in row[1:] if cell != "-"]
    assert len(gains) == 3 and max(map(abs, gains)) < 0.06


def test_a_later_difficulty_file_buckets_the_earlier_evaluations_anew(lab):
    run = play(lab, "a")
    last = [Outcome(**outcome) for outcome in scripted.lines(run, "eval")[-1]["outcomes"]]
    (path := lab.root / "later.json").write_text(Difficulty.of("m", "halves", last).to_json())
    main([str(run), "--out", str(page := lab.root / "page.html"), "--difficulty", str(path)])
    rows = rows_of(page)
    place = next(i for i, row in enumerate(rows) if "hard" in row)
    assert rows[place + 1][rows[place].index("hard")] == "0.000 ± 0.000"


def test_unfinished_empty_and_format_1_runs_are_reported(lab):
    run = play(lab, "torn")
    for name in ("rounds", "metrics", "samples"):
        text = (run / f"{name}.jsonl").read_text()
        (run / f"{name}.jsonl").write_text(text[: len(text) // 2])
    (empty := lab.root / "runs/empty").mkdir()
    (empty / "config.toml").write_text("lr = 0.5")
    shutil.copytree(Path(__file__).parents[1] / "cases/format-1/run", lab.root / "runs/old")
    for paths in ([empty], [lab.root / "runs"]):
        main([*map(str, paths), "--out", str(page := lab.root / "page.html")])
    assert [row[0] for row in rows_of(page)[1:4]] == ["empty", "old", "torn"]


def test_bad_input_is_named(lab):
    run = play(lab, "a", eval_every=0)
    with pytest.raises(NguError, match="not a run folder"):
        main([str(lab.root / "none")])
    with pytest.raises(NguError, match="folder that exists"):
        main([str(run), "--out", str(lab.root / "none/page.html")])
    (run / "rounds.jsonl").write_text("{}\n")
    with pytest.raises(NguError, match=r"rounds\.jsonl is damaged"):
        main([str(run), "--out", str(lab.root / "page.html")])
    (run / "config.toml").write_text("# ngu run folder, format 99\n")
    with pytest.raises(NguError, match="upgrade"):
        main([str(run)])


@pytest.mark.browser
def test_in_a_browser_the_tabs_work_and_text_stays_text(lab):
    run = play(lab, "<b>run")
    line = {
        "step": 1,
        "prompt": HOSTILE,
        "answer": None,
        "completions": [HOSTILE],
        "rewards": [None],
    }
    (run / "samples.jsonl").write_text(json.dumps(line) + "\n")
    main([str(run), "--out", str(page := lab.root / "page.html")])
    with showing(page) as browser:
        find = lambda selector: browser.find_elements("css selector", selector)  # noqa: E731
        assert [image.is_displayed() for image in find("#s2 img")] == [True, False, False]
        find("#s2 label")[1].click()
        assert [image.is_displayed() for image in find("#s2 img")] == [False, True, False]
        find("summary")[0].click()
        assert find("pre")[-1].text == HOSTILE.replace("\x1b", "\\x1b")
        assert browser.title == "ngu report" and not find("script, b")
