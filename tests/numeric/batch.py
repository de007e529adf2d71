"""Runs many cases as one program, since a build and a launch cost more than most cases."""

from numeric.case import Dim
from numeric.program import CommandError, Program
from numeric.reference import difference, expected_results


class Batch:
    def __init__(self, cases):
        self.cases = cases
        self.dims = {dim: f"N{i}" for i, dim in enumerate(dict.fromkeys(d for case in cases for d in case.dims()))}
        runs = range(max((len(dim.values) for dim in self.dims), default=1))
        self.inputs = [[self.make_inputs(case, run) for case in cases] for run in runs]
        self.expected = [list(map(expected_results, cases, inputs)) for inputs in self.inputs]
        self.found = {}  # the results of each target that has run

    @staticmethod
    def make_inputs(case, run):
        return {name: operand.make(run, f"{case} {name}") for name, operand in case.operands.items()}

    def type_text(self, operand):
        sizes = (self.dims[size] if isinstance(size, Dim) else str(size) for size in operand.shape)
        return f"{operand.dtype}[{', '.join(sizes)}]"

    def source(self):
        lines = [f"dim {name} in {dim.low}..{dim.high}" for dim, name in self.dims.items()]
        parameters, calls, results = [], [], []
        for i, case in enumerate(self.cases):
            names = [f"result{i}_{j}" for j in range(len(self.expected[0][i]))]
            lines.append(f"def case{i}({', '.join(case.operands)}) {{\n    return {case.expression}\n}}")
            parameters += [f"{name}_{i}: {self.type_text(operand)}" for name, operand in case.operands.items()]
            calls.append(f"    {', '.join(names)} = case{i}({', '.join(f'{name}_{i}' for name in case.operands)})")
            results += names
        lines.append(f"export def main({', '.join(parameters)}) -> ({', '.join(results)}) {{")
        return "\n".join([*lines, *calls, f"    return {', '.join(results)}", "}", ""])

    def results(self, folder, target, *options):
        """For each run, for each case, a list of tensors."""
        program = Program(folder, target, self.source(), *options)
        runs = []
        for inputs, expected in zip(self.inputs, self.expected, strict=True):
            got = program.run({f"{name}_{i}": x for i, given in enumerate(inputs) for name, x in given.items()})
            runs.append([[got[f"result{i}_{j}"] for j in range(len(want))] for i, want in enumerate(expected)])
        self.found[target] = runs
        return runs

    def differences(self, results, expected):
        for inputs, run_results, run_expected in zip(self.inputs, results, expected, strict=True):
            for case, given, tensors, wanted in zip(self.cases, inputs, run_results, run_expected, strict=True):
                sizes = f" at {[list(x.shape) for x in given.values()]}" if case.dims() else ""
                for j, (got, (dtype, want)) in enumerate(zip(tensors, wanted, strict=True)):
                    if wrong := difference(case.match, got, dtype, want):
                        yield f"{case}{sizes}\n    result {j}: {wrong}"

    def faults(self, folder, target, *options):
        try:
            results = self.results(folder, target, *options)
        except CommandError as error:
            return self.faults_of_halves(folder, target, options) or [f"{self.cases[0]} ...\n{error}"]
        return list(self.differences(results, self.expected))

    def faults_of_halves(self, folder, target, options):
        """Narrows a failed build or call down to the cases that cause it."""
        middle = len(self.cases) // 2
        halves = [self.cases[:middle], self.cases[middle:]] if middle else []
        return [
            fault for i, half in enumerate(halves) for fault in Batch(half).faults(folder / str(i), target, *options)
        ]
