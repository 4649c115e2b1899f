"""Show where a run's time and tokens go, and name its bottleneck. The run may still be going."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from ngu.run import cli
from ngu.run.display import Display
from ngu.run.folder import check_target


def main(args: Sequence[str]) -> None:
    parser = argparse.ArgumentParser("python -m ngu.profile", description=__doc__)
    parser.add_argument("run", type=Path, metavar="RUN", help="a run folder")
    parser.add_argument("--out", type=Path, help="the page (default: RUN/profile.html)")
    parser.add_argument("--trace", type=Path, help="the Perfetto trace (default: beside the page)")
    given = parser.parse_args(args)

    from ngu.analysis.stored import Stored
    from ngu.analysis.times import Times
    from ngu.pages import plots
    from ngu.pages.page import write_page
    from ngu.profile import sections
    from ngu.profile.advice import bottleneck
    from ngu.profile.tokens import fates
    from ngu.profile.trace import write_trace

    run, page = Stored(given.run), given.out or given.run / "profile.html"
    check_target(page)
    check_target(trace := given.trace or page.with_suffix(".trace.json"))
    times = Times(run)
    verdict = bottleneck(times, spent := fates(run))
    with plots.style():
        timeline = sections.timeline(times)
        parts = [part(times) for part in (sections.workers, sections.waits, sections.chains)]
        parts += [sections.spending(spent), sections.costliest(times), sections.gpus(times)]
    write_page(page, f"Profile of {given.run}", verdict, [timeline, *parts])
    write_trace(times, trace)

    with Display() as display:
        display.say(
            f"{len(run.rounds):,} rounds and {len(run.steps):,} steps in {times.last_s:,.0f} s"
        )
        for section in parts:
            display.say(f"\n{section.title}", "bold")
            if section.note:
                display.say(section.note)
            if section.table:
                display.table(section.table.headings, section.table.rows)
        display.say(f"\nWrote {page}, and {trace} for ui.perfetto.dev.\n")
        display.say(verdict, "bold")


if __name__ == "__main__":
    cli.run(main)
