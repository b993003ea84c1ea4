"""Reading a magic's line, and the options that `%bench` shares with `kernellab bench`."""

import argparse
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NoReturn, get_args

from ..cuda.gpus import TARGETS
from ..errors import BadInput, choices
from ..spec.settings import Settings

_PIECE = re.compile(r"""\"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|.""", re.DOTALL)
_AXIS_VALUES = re.compile(r"[\w\s,]+=(?!=)")


def add_settings(parser: argparse.ArgumentParser, names: Iterable[str] = Settings.model_fields) -> None:
    """An option for each of these fields of Settings. One that is not given is None."""
    for name in names:
        setting = Settings.model_fields[name]
        flag, _, placeholder = str(setting.title).partition(" ")
        kind: Any = next(iter(get_args(setting.annotation)), setting.annotation)
        meaning = str(setting.description)
        if setting.default:
            meaning += f" (default: {str(setting.default).removesuffix('.0')})"
        if kind is bool:
            parser.add_argument(flag, dest=name, action="store_true", default=None, help=meaning)
        elif name == "target":
            parser.add_argument(flag, dest=name, type=str.lower, choices=list(TARGETS), help=meaning)
        elif values := Settings.values_of(name):
            parser.add_argument(flag, dest=name, choices=values, help=meaning)
        else:
            parser.add_argument(flag, dest=name, type=kind, metavar=placeholder, help=meaning)


def add_bench_options(parser: argparse.ArgumentParser, baseline: str) -> None:
    add = parser.add_argument
    add(
        "--baseline", metavar=baseline, help="time against this kernel, or `compile` for torch.compile of the reference"
    )
    add(
        "--tune",
        nargs="+",
        action="extend",
        metavar="NAME=V,V",
        help="try every combination of these values of the kernel's constants",
    )
    add_full_size(parser)
    add("--backward", action="store_true", default=None, help="also check and time the gradients, apart from the rest")
    add("--on", metavar="ADDRESS", help="run on the Dask cluster with this scheduler, such as tcp://gpu-server:8786")
    add_settings(parser)


def add_full_size(parser: argparse.ArgumentParser) -> None:
    meaning = "add GPU-sized workloads with the axis values that follow; a CPU only samples them, for the estimate"
    parser.add_argument("--full-size", nargs="+", action="extend", metavar="AXIS=V,V", help=meaning)


def given_options(options: argparse.Namespace) -> dict[str, Any]:
    return {name: value for name, value in vars(options).items() if value is not None}


def bench_settings(options: argparse.Namespace) -> dict[str, Any]:
    """The options of `add_bench_options` that were given, as keywords for `bench`. The baseline is not included."""
    given = {
        name: value
        for name, value in given_options(options).items()
        if name in ("on", "backward", *Settings.model_fields)
    }
    return given | {name: " ".join(words) for name in ("tune", "full_size") if (words := getattr(options, name))}


class LineParser(argparse.ArgumentParser):
    """Takes the options out of a magic's line, and leaves its other words."""

    def __init__(self, magic: str) -> None:
        super().__init__(prog=magic, usage=argparse.SUPPRESS, add_help=False, allow_abbrev=False)

    def read(self, line: str) -> tuple[argparse.Namespace, list[str]]:
        options, words = self.parse_known_args(split_words(line))
        for word in words:
            if word.startswith("--"):
                self.error(f"unknown option {word}. {choices(word, self._option_string_actions)}")
        for name, value in vars(options).items():
            if isinstance(value, str):
                setattr(options, name, unquote(value))
            elif isinstance(value, list):  # a kernel's name may follow the values of --tune
                words += [word for word in value[1:] if word.isidentifier()]
                value[:] = map(unquote, [value[0], *(word for word in value[1:] if not word.isidentifier())])
        return options, words

    def one_name(self, words: list[str], example: str) -> str:
        if len(words) != 1:
            self.error(f"give one name, as in `{example}`" + (f", not `{' '.join(words)}`" if words else ""))
        return unquote(words[0])

    def error(self, message: str) -> NoReturn:
        raise BadInput(f"{self.prog}: {message.rstrip('.')}. For help, run {self.prog}?")


@dataclass(frozen=True)
class Magic:
    """A tool's command in a notebook. It is listed in `hooks.MAGICS`."""

    parser: LineParser
    run: Callable[..., Any]
    """Takes the `show.Notebook`, the options, the line's other words, and any cell. Its docstring is the help."""
    takes_kernel: bool = False
    takes_axes: bool = False
    also_takes: Callable[[Any], bool] = lambda _: False
    """Which other variables Tab offers when no kernel matches."""
    values: Mapping[str, Iterable[str]] = field(default_factory=dict)
    """What Tab offers after each of these options."""


def split_words(line: str) -> list[str]:
    """Split at spaces, except in brackets and quotes and around `,` and `=`. A trailing comment is dropped."""
    words, depth = [""], 0
    for piece in _PIECE.findall(line):
        if piece == "#":
            break
        depth += (piece in "([{") - (piece in ")]}")
        if piece.isspace() and depth <= 0:
            if words[-1] and words[-1][-1] not in ",=":
                words.append("")
        elif piece in ",=" and not words[-1] and len(words) > 1:
            words[-2:] = [words[-2] + piece]
        else:
            words[-1] += piece
    return [word for word in words if word]


def split_axes(words: list[str]) -> tuple[list[str], str]:
    """The words that are not `AXIS=V,V`, and the text of those that are."""
    return [w for w in words if not _AXIS_VALUES.match(w)], " ".join(w for w in words if _AXIS_VALUES.match(w))


def unquote(word: str) -> str:
    return word[1:-1] if len(word) > 1 and word[0] == word[-1] and word[0] in "'\"" else word
