"""Sizes as polynomials over the dims that every generated program shares."""

import math
from collections import Counter
from dataclasses import dataclass

DIMS = {"A": (1, 40), "B": (2, 9), "Z": (0, 5)}


@dataclass(frozen=True)
class Size:
    terms: tuple  # of (the dims multiplied, the coefficient)

    @staticmethod
    def of(value):
        if isinstance(value, Size):
            return value
        return Size.from_terms([((value,), 1)] if isinstance(value, str) else [((), value)])

    @staticmethod
    def from_terms(terms):
        totals = Counter()
        for dims, coefficient in terms:
            totals[tuple(sorted(dims))] += coefficient
        return Size(tuple(sorted(((dims, total) for dims, total in totals.items() if total), reverse=True)))

    def __add__(self, other):
        return Size.from_terms(self.terms + Size.of(other).terms)

    def __mul__(self, other):
        return Size.from_terms((a + b, m * n) for a, m in self.terms for b, n in Size.of(other).terms)

    def __str__(self):
        products = (" * ".join([str(factor)] * (factor != 1 or not dims) + list(dims)) for dims, factor in self.terms)
        return " + ".join(products).replace("+ -", "- ") or "0"

    def at(self, values):
        return sum(factor * math.prod(values[dim] for dim in dims) for dims, factor in self.terms)

    # No generated size falls as a dim grows.
    @property
    def low(self):
        return self.at({dim: low for dim, (low, _) in DIMS.items()})

    @property
    def high(self):
        return self.at({dim: high for dim, (_, high) in DIMS.items()})

    @property
    def is_static(self):
        return self.low == self.high

    def divisors(self):
        common = math.gcd(*(factor for _, factor in self.terms))
        return [n for n in range(2, common + 1) if common % n == 0]

    def over(self, divisor):
        return Size(tuple((dims, factor // divisor) for dims, factor in self.terms))


ONE = Size.of(1)


def shape_text(shape):
    return f"[{', '.join(map(str, shape))}]"


def most_elements(shape):
    return math.prod(size.high for size in shape)
