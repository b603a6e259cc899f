"""What a study found, in sentences: who won, by how much, how surely, and at what cost."""

from statistics import fmean

from adlr.lab.report.stats import TOO_FEW, Table, compared, number
from adlr.lab.results import duration, overlap_warning
from adlr.lab.study.store import Study


def answer(study: Study, table: Table) -> list[str]:
    lines = []
    if len(study.results) < len(study.planned):
        lines.append(f"Unfinished: {len(study.results):,} of {len(study.planned):,} runs are in.")
    if len(table.tuned) > 1:
        lines += _contest(table)
    lines.append(overlap_warning(study.setup))
    lines += [f"{path} is from another study, and is left out." for path in study.foreign]
    return [line for line in lines if line]


def _contest(table: Table) -> list[str]:
    """The winner against the best of the other side, adlr's or its rivals'."""
    (first, winner), *others = table.tuned.items()
    opponents = [pair for pair in others if (pair[0] in table.ours) != (first in table.ours)]
    (second, runner_up), setup = (opponents or others)[0], table.setup
    if winner.failures == 1:
        return ["No optimizer won: none did better than chance."]
    if not runner_up.scores():
        return [f"{first} won: every run of {second} diverged."]
    ours, theirs = (fmean(cell.scores(best=True)) for cell in (winner, runner_up))
    if setup.sign * (ours - theirs) < 0:
        lost = f"{runner_up.diverged} of its {len(runner_up.runs)} runs diverged"
        return [f"{first} is the safer: {second} scored better, but {lost}."]
    verdict, p = compared(winner, runner_up, best=True)
    unit, points = ("%", " points") if setup.metric == "accuracy" else ("", "")
    lead = f"{number(setup, setup.sign * (ours - theirs), 2)}{points}"
    level = number(setup, ours) == number(setup, theirs) and verdict != "win"
    outcome = "is level with" if level else "beat" if verdict == "win" else "is ahead of"
    sure = {
        "win": f"That is beyond the noise between seeds (p = {p:.2g}).",
        TOO_FEW: "There are too few seeds to say how surely: that takes 4.",
    }.get(verdict, f"That is within the noise between seeds (p = {p:.2g}), so neither has won.")
    scores = f"{number(setup, ours)}{unit} against {number(setup, theirs)}{unit}"
    return [
        f"{first} {outcome} {second}{f' by {lead}' * (not level)}: "
        f"a test {setup.metric} of {scores}. {sure}",
        " ".join(_cost(table, label) for label in (first, second)),
    ]


def _cost(table: Table, label: str) -> str:
    runs, steps, seconds = search_cost(table, label)
    cost = f"took {runs} runs, {steps:,} steps and {duration(seconds)}"
    return f"The search for {label}'s rate {cost}." if runs else f"{label} had no search."


def search_cost(table: Table, label: str) -> tuple[int, int, float]:
    """Runs, steps and seconds, beyond those of the runs that are reported."""
    cells = [*table.searches.get(label, {}).values(), *table.rows[label].values()]
    runs = [run for cell in cells if cell is not table.tuned[label] for run in cell.runs]
    return len(runs), sum(run["steps_done"] for run in runs), sum(run["seconds"] for run in runs)
