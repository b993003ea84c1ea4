"""Showing a dataset's leaderboard, as text, in a notebook and as a page of its own, and the progress of its run."""

import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from ...errors import first_few, plural
from ...files import Output, starting_with
from ...spec.trace import Status
from ...views import overview
from ...views.blocks import (
    Banner,
    Block,
    Line,
    Listing,
    Progress,
    Table,
    Tone,
    Words,
    erase_count,
    factor,
    note,
    printable,
    render_html,
    show_count,
)
from ...views.grid import VERDICTS, baseline_name
from ...views.show import VIEWS, Throttle, View
from .leaderboard import Leaderboard, Standing

_MOST_NAMED, _MOST_REASONS, _ROWS_IN_A_NOTEBOOK = 10, 10, 100
_ESTIMATED = "estimated on the GPU"
_HEAD = """<!DOCTYPE html>
<html lang="en"><head><meta charset="utf-8"><title>kernellab leaderboard</title>"""
_STYLE = "font-family:system-ui,sans-serif;max-width:72em;margin:2em auto;padding:0 1em"


def _text_page(board: Leaderboard) -> Iterator[Block]:
    yield _headline(board)
    yield from _body(board, None, _MOST_REASONS)


def _html_page(board: Leaderboard, rows: int | None = _ROWS_IN_A_NOTEBOOK) -> Iterator[Block]:
    yield Banner(_headline(board))
    yield from _body(board, rows, rows and _MOST_REASONS)


def document(board: Leaderboard) -> str:
    """A page of its own, with every row."""
    meta = '<meta name="viewport" content="width=device-width, initial-scale=1">'
    return f'{_HEAD}{meta}</head>\n<body style="{_STYLE}">{render_html(_html_page(board, None))}</body></html>\n'


def document_output(path: Path) -> Output:
    return Output(path, "a leaderboard", starting_with(_HEAD))


def _headline(board: Leaderboard) -> Line:
    verdicts = [standing.verdict for standing in board._standings.values()]
    right, total = verdicts.count("right"), plural(len(verdicts), "solution")
    rest = [f"{count} {kind}." for kind in ("failed", "unchecked", "unfinished") if (count := verdicts.count(kind))]
    if board.faults:
        rest.append(f"{plural(len(board.faults), 'file')} could not be run.")
    if board.interrupted:
        extent = f"after {board.done} of {plural(board.planned, 'job')}."
        return Line(Words("Interrupted", Tone.UNSURE), Words(extent + overview.what_was_stopped(board.notes)))
    if board.passed:
        sign, tone = "✓", Tone.GOOD
    elif "failed" in verdicts:
        sign, tone = "✗", Tone.BAD
    else:
        sign, tone = "?", Tone.UNSURE
    return Line(
        Words(f"{sign} {right} of {total} {'is' if 1 in (right, len(verdicts)) else 'are'} right.", tone),
        Words(" ".join(rest)),
    )


def _verdict(standing: Standing) -> Words:
    if standing.verdict == "unfinished" or standing.status is None:
        return Words("? unfinished", Tone.UNSURE)
    words = VERDICTS[standing.status]
    return Words(words.text, words.tone, f"⚠ {', '.join(sorted(standing.warnings))}" if standing.warnings else "")


def _body(board: Leaderboard, rows: int | None, reasons: int | None) -> Iterator[Block]:
    standings = sorted(board._best_first(), key=lambda standing: standing.problem)
    if standings:
        yield _authors(board, rows)
        yield _solutions(board, standings[:rows])
    if len(standings[:rows]) < len(standings):
        yield note(f"{rows} of {plural(len(standings), 'solution')} are shown. print() and records() have them all.")
    failed = sorted(
        (standing for standing in standings if standing.message), key=lambda standing: standing.verdict != "failed"
    )
    if failed:
        lines = [
            f"{standing.solution} on {standing.problem}, {standing.message.partition(chr(10))[0]}"
            for standing in failed[:reasons]
        ]
        if len(lines) < len(failed):
            lines.append(f"… and {len(failed) - len(lines)} more, which the traces have.")
        yield Listing(Words("Why"), "\n".join(lines))
    if board.faults:
        yield Listing(Words("Could not be run", Tone.BAD), "\n".join(board.faults))
    if board.unmatched:
        unmatched = first_few(list(map(str, board.unmatched)), _MOST_NAMED)
        yield note(f"Not run, as they are for none of the problems: {unmatched}.")
    if board.unsolved:
        yield note(f"Problems without a solution: {first_few(board.unsolved, _MOST_NAMED)}.")
    yield from overview.notes(board.notes)
    if board.done:
        yield from map(note, _conditions(board))


def _authors(board: Leaderboard, most: int | None) -> Table:
    is_timed, rows = _has_times(board), []
    place, above = 0, None
    for number, author in enumerate(board._authors()[:most], start=1):
        right, failed = author.count("right"), author.count("failed")
        place, above = place if author.rank == above else number, author.rank
        counts = [failed, len(author.best) - right - failed, board._problems - len(author.best)]
        cells = [str(place) if right else "", author.name, f"{right} of {board._problems}", *map(str, counts)]
        if is_timed:
            speedup = (
                _marked(factor(author.speedup, author.is_estimated), author.has_cautions) if author.speedup else ""
            )
            cells += [str(author.faster), speedup]
        rows.append(list(map(Words, cells)))
    header = ["#", "author", "problems right", "failed", "unchecked", "missing"]
    if is_timed:
        header += ["faster", _ESTIMATED if board._goes_by_estimates() else _speedup_heading(board)]
    return Table(header, rows, numbers_from=2)


def _solutions(board: Leaderboard, standings: Sequence[Standing]) -> Table:
    is_timed, rows = _has_times(board), []
    has_estimates = any(standing.estimated_speedup for standing in standings)
    for above, standing in zip([None, *standings], standings, strict=False):
        problem = "" if above and above.problem == standing.problem else standing.problem
        passed = f"{standing.statuses[Status.PASSED]} of {standing.workloads}"
        rows.append([Words(problem), Words(standing.solution), _verdict(standing), Words(passed)])
        if is_timed:
            rows[-1].append(_speedup(standing, board._baseline))
        if has_estimates:
            rows[-1].append(Words(factor(speedup, is_rough=True) if (speedup := standing.estimated_speedup) else ""))
    header = ["problem", "solution", "verdict", "workloads right"]
    if is_timed:
        header.append(_speedup_heading(board))
    if has_estimates:
        header.append(_ESTIMATED)
    return Table(header, rows, numbers_from=3)


def _speedup(standing: Standing, usual_baseline: str) -> Words:
    if standing.speedup is None:
        is_mixed = standing.verdict == "right" and len(standing.baselines) > 1
        return Words("baselines differ" if is_mixed else "", Tone.QUIET)
    (baseline,) = standing.baselines
    text = factor(standing.speedup)
    if standing.is_tie:
        text = f"unclear, {text}" if standing.is_vague else f"tie, {text}"
    if baseline != usual_baseline:
        text += f" over {baseline}"
    tone = Tone.GOOD if standing.speedup > 1 and not standing.is_tie else Tone.PLAIN
    return Words(_marked(text, standing.cautions > 0), tone)


def _marked(speedup: str, has_cautions: bool) -> str:
    return f"⚠ {speedup}" if has_cautions else speedup


def _has_times(board: Leaderboard) -> bool:
    return any(standing.baselines for standing in board._standings.values())


def _speedup_heading(board: Leaderboard) -> str:
    return "CPU speed-up" if any(board._hardware.values()) else "speed-up"


def _conditions(board: Leaderboard) -> Iterator[str]:
    reused = f", {board.reused:,} of them from an earlier run" if board.reused else ""
    rules = f" Judged by --rules {board._rules}." if board._rules != "strict" else ""
    yield f"{plural(board.done, 'job')}{reused}, on {'; '.join(board._hardware)}.{rules}"
    if board._check_only:
        yield overview.NOT_TIMED
    if not _has_times(board):
        return
    yield (
        f"Speed-ups are geometric means over {baseline_name(board._baseline)}, of solutions that are right on every "
        "workload. An author's covers only the problems that it got right."
    )
    if any(standing.cautions and standing.speedup for standing in board._standings.values()):
        yield "A speed-up marked ⚠ rests on times with cautions, such as noise. The traces' notes give them."
    if any(board._hardware.values()):
        yield "Times on a CPU say little about a GPU."
    if board._goes_by_estimates():
        yield "The order is by the estimates for the target GPU. Those within 20% of each other are too close to call."
    elif len(board._hardware) > 1:
        yield "The jobs ran on different hardware, so the speed-ups do not compare with one another."
    else:
        yield "The order is by the solutions' own times, as a speed-up has the baseline's noise in it too."


VIEWS[Leaderboard] = View(_text_page, lambda board: render_html(_html_page(board)))


class DatasetProgress:
    """A bar in a notebook. Anywhere else it is a count on stderr, and a line for each solution that is done."""

    def __init__(self, redraw: Callable[[Sequence[Block]], None]) -> None:
        """`redraw` is for a notebook's output."""
        shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
        self._live = redraw if hasattr(shell, "kernel") else None
        self._throttle = Throttle()

    def __call__(self, board: Leaderboard) -> None:
        is_new = board.done > board.reused
        if self._live is None and is_new and board.latest:
            standing = board._standings[board.latest.definition, board.latest.solution]
            if standing.statuses.total() == standing.workloads:
                erase_count()
                line = f"{standing.solution} on {standing.problem}: {_verdict(standing).text}"
                print(f"[{board.done}/{board.planned}] {printable(line)}", file=sys.stderr, flush=True)
        self._throttle(lambda: self._draw(board), at_once=is_new)  # earlier traces come by the thousand

    def _draw(self, board: Leaderboard) -> None:
        if self._live:
            self._live([Progress(board.done, board.planned)])
        else:
            show_count(board.done, board.planned)

    def close(self) -> None:
        self._throttle.cancel()
        if self._live:
            self._live([])
        else:
            erase_count()
