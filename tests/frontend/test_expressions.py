"""Expressions that are also Python must have Python's values."""

import itertools
import math
import subprocess

import pytest

NAMES = {**vars(math), "pow": pow}
NUMBERS = ["0", "1", "-1", "7", "-7", "2", "True", "0.5", "-2.5", "3.0"]
OPERATORS = ["+", "-", "*", "/", "//", "%", "**", "&", "|", "^", "<<", ">>", "<", "<=", "==", "!=", ">", "and", "or"]
BOUNDS = ["", "0", "2", "-2", "9", "-9"]

WRITTEN = """
-2 ** 2; 2 ** -1; 2 ** 3 ** 2; -7 // 2 * 2; 1 + 2 << 3; 1 | 2 ^ 3 & 4; ~5; +True; not 1 == 2; 1 < 2 < 3; 3 > 2 > 2
1 if 0 else 2 if [] else 3; 0 or None or "x"; 1 and [] and 3; not not 2; -9223372036854775808
0xff + 0b11 + 0o17 + 1_000; 1e3; .5 + 1.; inf > 1e308; nan == nan; nan != nan; -0.0; 1e-7 % 1e-8; None is None
[] is not None; 2 in [1, 2]; 2 not in (); [1, 2] + [3]; [0] * 3; 2 * [1, 2]; [1] * -1; [1, [2, 3]] == [1, [2, 3]]
[1, 2] < [1, 3]; [1] < [1, 0]; [*[1, 2], *"ab"]; [i * j for i in range(3) for j in range(i) if j != 1]
[b for a, (b, *c) in [[1, [2, 3]]]]; sum(i for i in range(5)); (lambda a, b=2, *c: [a, b, c])(1)
(lambda a, b=2, *c: [a, b, c])(1, 3, 4, 5); (lambda a, b: a - b)(b=1, a=3); (lambda n: lambda m: n + m)(1)(2)
[f() for f in [lambda: i for i in range(3)]]; [f() for f in [lambda i=i: i for i in range(3)]]; "a" + 'b' * 2
"b" in "abc"; "abc"[-1]; "abcd"[::-2]; "a" < "b"; len("a\\n\\x41"); f"{1 + 1}, {'a'} {{}} {[1, 2.5]}"
"a,b,,c".split(","); "-".join(["a", "b"]); "banana".count("an"); "banana".index("na"); [3, 4, 3].count(3)
[3, 4].index(4); list(range(5, 0, -2)); list(range(2, 2)); list(zip([1, 2, 3], "ab")); list(enumerate("ab", 1))
list(reversed([1, 2])); sorted([3, 1, 2]); sorted([[1, "a"], [0, "b"], [1, "c"]], key=lambda p: p[0], reverse=True)
min(3, 1.5); max([1, 5, 2]); abs(-3); abs(-0.5); sum([1, 2.5]); prod([2, 3]); prod([]); any([0, 1]); all([]); bool([])
round(2.5); round(-3.5); int(-2.7); float(3); floor(-0.5); ceil(0.5); trunc(1.9); sqrt(2); exp(1); log(10); log2(8); pi
pow(2, 10); isnan(nan); isinf(-inf); isinf(1); str(1.0); str(None)
"""


def as_lists(value):
    return [as_lists(item) for item in value] if isinstance(value, (list, tuple)) else value


def valid(expressions):
    for expression in expressions:
        try:
            value = eval(expression, dict(NAMES))
        except (TypeError, ValueError, ZeroDivisionError):
            continue
        if not isinstance(value, complex):
            yield expression, str(as_lists(value))


GROUPS = {
    "written": [(e, str(as_lists(eval(e, dict(NAMES))))) for e in WRITTEN.strip().replace("\n", "; ").split("; ")],
    "operators": list(valid(f"({a}) {o} ({b})" for a, o, b in itertools.product(NUMBERS, OPERATORS, NUMBERS))),
    "slices": list(valid(f"[0, 1, 2, 3, 4][{a}:{b}:{c}]" for a, b, c in itertools.product(BOUNDS, repeat=3))),
}


@pytest.mark.parametrize("group", GROUPS)
def test_has_the_value_that_python_gives(group, tmp_path):
    lines = [f"assert str({code}) == {text!r}, str({code})" for code, text in GROUPS[group]]
    (tmp_path / "values.tg").write_text("\n".join(lines))
    result = subprocess.run(["tgc", "check", tmp_path / "values.tg"], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
