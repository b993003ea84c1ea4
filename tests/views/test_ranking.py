"""Kernels are compared by their own times, whatever the baseline did beside each."""

import random
import re

import pytest
from views.made_up import Page

import kernellab as kl
from kernellab.tools.batch import view  # noqa: F401  It registers how a leaderboard is shown.
from kernellab.tools.batch.leaderboard import Leaderboard, Standing
from kernellab.views import ranking, results
from kernellab.views.blocks import render_html
from kernellab.views.grid import Grid


def trace(name, time, reference, spread=0.02, reference_spread=0.02, baseline="reference"):
    def around(value, share):
        return value * (1 - share), value * (1 + share)

    speedup = around(reference / time, max(spread, reference_spread))
    timed = {"latency_ms": time, "latency_interval_ms": around(time, spread), "baseline": baseline}
    timed |= {"reference_latency_ms": reference, "reference_latency_interval_ms": around(reference, reference_spread)}
    timed |= {"speedup_factor": reference / time, "speedup_interval": speedup, "is_tie": speedup[0] < 1 < speedup[1]}
    evaluation = {"status": "PASSED", "environment": {"hardware": "Some chip"}, "timestamp": "", "performance": timed}
    return kl.Trace(definition="add", solution=name, workload={"axes": {"N": 8}}, evaluation=evaluation)


def top(*traces):
    return Page(render_html(results.glance(Grid(kl.Results(list(traces)))))).text


def test_a_noisy_reference_makes_no_tie_and_no_winner():
    traces = [trace("slow", 84.7, 900, 0.05, 0.9), trace("quick", 18.6, 100, 0.24, 0.9)]
    assert "At best, quick " in top(*traces) and " tie" not in top(*traces) + repr(kl.Results(traces))


def test_what_cannot_be_told_apart_is_called_a_tie():
    text = repr(kl.Results([trace("a", 2, 2), trace("b", 1, 2), trace("c", 1.03, 9)]))
    assert "a is right on 1 of 1 workload, and ties with the reference." in text and "tie (1.00× " in text
    assert re.findall(r"(?m)^(\S)  (\w+)", text) == [("1", "b"), ("≈", "c"), ("3", "a"), ("≈", "reference")]
    assert "≈a" in top(trace("a", 5, 9, spread=0.9), trace("b", 1, 9))


def test_a_speed_up_says_which_time_of_the_reference_it_is_over():
    shown = top(trace("a", 0.375, 2.2875), trace("b", 0.1, 0.071))
    assert "71.0 µs ±100% or more" in shown and "6.10× over 2.29 ms" in shown and "0.710× ±" in shown


@pytest.mark.parametrize("baseline", ["reference", "k0"])
def test_each_speed_up_follows_from_the_times_in_its_row(baseline):
    chance = random.Random(0)
    for _ in range(50):
        times = [chance.uniform(2, 90) for _ in range(4)]
        beside = [times[0] * chance.choice([1, 1.005, 1.05, 10]) for _ in times]
        traces = [trace(f"k{at}", times[at], beside[at], baseline=baseline) for at in range(4)]
        table, _ = ranking.ranking(Grid(kl.Results(traces)), "N=8")
        rows = {
            row[1].text: [[float(x) for x in re.findall(r"[\d.]+", cell.text)] for cell in row[3:5]]
            for row in table.rows
        }
        assert [time for time, _ in rows.values()] == sorted(time for time, _ in rows.values())
        shared, _ = rows.pop(baseline)
        for (time,), (speedup, *over) in rows.values():
            assert speedup == pytest.approx((over or shared)[0] / time, rel=0.025)


def test_a_leaderboard_is_in_the_order_of_the_solutions_own_times():
    board = Leaderboard()
    for name, time, reference in [("slow", 84.7, 900), ("quick", 18.6, 100)]:
        board._standings["add", name] = Standing("add", name, f"by_{name}", 1)
        board._add(trace(name, time, reference))
    assert re.findall(r"\w*(?:quick|slow)", repr(board)) == ["by_quick", "by_slow", "quick", "slow"]
