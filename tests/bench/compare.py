"""Runs contenders in turn, round after round, and judges targets by their ratios."""

import statistics
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

Sample = dict[str, float]
"""One verified run: a figure for each unit, such as "M/s". A comparison plots its first unit."""


class Skip(Exception):
    """A suite cannot run on this machine, for the reason given."""


class Failure(Exception):
    """A contender's data or counters were wrong."""


@dataclass
class Comparison:
    title: str
    rounds: dict[str, list[Sample]]

    def units(self) -> list[str]:
        return list(dict.fromkeys(unit for samples in self.rounds.values() for unit in samples[0]))

    def figures(self, contender: str, unit: str) -> list[float]:
        return [sample[unit] for sample in self.rounds[contender] if unit in sample]

    def median(self, contender: str, unit: str) -> float:
        return statistics.median(self.figures(contender, unit))

    def ratio(self, ours: str, theirs: str, unit: str) -> float:
        """The median of each round's ratio, so that a slow spell of the machine hits both sides."""
        pairs = zip(self.figures(ours, unit), self.figures(theirs, unit), strict=True)
        return statistics.median(mine / other for mine, other in pairs)


@dataclass
class Target:
    claim: str
    figure: float
    wanted: str
    met: bool


@dataclass
class Bench:
    """What the suites share: the options, and the results so far."""

    forebay: Path
    folder: Path
    """An empty folder for one suite's services and files."""
    rounds: int
    seconds: float
    size_bytes: int
    """Of the data set."""
    machine: dict[str, str] = field(default_factory=dict)
    comparisons: list[Comparison] = field(default_factory=list)
    targets: list[Target] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)

    def compare(self, title: str, contenders: Mapping[str, Callable[[], Sample]]) -> Comparison:
        """Each contender raises `Failure` unless its data and counters were right."""
        comparison = Comparison(title, {name: [] for name in contenders})
        for number in range(self.rounds):
            print(f"{title}: round {number + 1} of {self.rounds}", file=sys.stderr)
            # Back and forth, so that nobody always runs first.
            for name in list(contenders)[:: -1 if number % 2 else 1]:
                comparison.rounds[name].append(contenders[name]())
        self.comparisons.append(comparison)
        return comparison

    def at_least(self, claim: str, figure: float, bound: float) -> None:
        self.targets.append(Target(claim, figure, f"at least {bound:g}", figure >= bound))

    def at_most(self, claim: str, figure: float, bound: float) -> None:
        self.targets.append(Target(claim, figure, f"at most {bound:g}", figure <= bound))
