"""Checking every configuration of `triton.autotune`, since any of them may win on some GPU."""

from ..errors import plural
from .correctness import CorrectnessCheck, Failed
from .subject import Choice

_TRIALS_ADVICE = (
    "Autotuning runs the kernel many times on the same arguments, so the first call at each size is wrong. Name what "
    "it updates in restore_value, or in reset_to_zero if that starts at 0."
)


def require_right(check: CorrectnessCheck) -> list[str]:
    """Raises Failed, or whatever the kernel raises. Returns notes.

    Under a leaderboard's rules only one configuration is checked, with its trials, as that tool would.
    """
    judge, notes, tuners = check.judge(), [], check.tuners
    assert tuners is not None
    with tuners.noting():
        check.call()
    for number, tuner in enumerate(tuners.listed()):
        unfit = 0
        for group in range(tuner.groups):
            with tuners.forcing(Choice(number, group)) as forced:
                call = check.call(is_first=True)  # it may compile
                unfit += forced.unfit
                if not forced.has_run:
                    continue
                check.require_right(judge, call)
                del call
            try:
                with tuners.forcing(Choice(number, group, has_trials=True)), check.harness.device.observer.unchecked():
                    check.round(judge)
            except Failed as failed:
                failed.verdict.message += f"\n{_TRIALS_ADVICE}"
                raise
            if not check.is_strict:
                break
        if unfit and check.is_strict:
            notes.append(
                f"Of {plural(tuner.configurations, 'configuration')} of {tuner.name}, {unfit} "
                f"{'does' if unfit == 1 else 'do'} not fit the GPU or compile, and would never be chosen."
            )
    check.harness.announcer.begin_step("")
    return notes
