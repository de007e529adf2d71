"""From a seed to a well-typed program."""

import compounds  # noqa: F401 (it adds to OPERATIONS)
import operations
from builder import Builder, Unfit
from contractions import draw_contraction, next_matmul, recurrence, scale_channels
from operations import OPERATIONS
from programs import LEAF_BOUND, Program

MOST_OPERATIONS = 9
MOST_FOLLOWERS = 3

# What models do to the result of a contraction.
FOLLOWERS = [
    *[operations.arithmetic, operations.reduce, next_matmul] * 3,
    *(operations.unary, operations.select, operations.convert, operations.add_positions, operations.permute),
    *(operations.reshape, operations.slice_axis, operations.concatenate, operations.assign_slice),
    *(operations.find_extreme, operations.scan, operations.normalize, scale_channels, recurrence),
]


def attempt(builder, action):
    values, notes = len(builder.values), len(builder.notes)
    try:
        action()
    except Unfit:
        del builder.values[values:], builder.notes[notes:]
        return False
    return True


def update_state(builder, state, updates):
    """The new value stays within a leaf's bound, so the bounds hold in every call."""
    fitting = [x for x in builder.values if x.shape == state.shape and x.dtype == state.dtype and not x.error]
    new = builder.choice(*fitting)
    if state.shape and builder.chance(0.3):
        new = builder.move(f"{{0}}.flip({builder.axis(new)})", [new], new.shape)
    is_small = new.kind != "computed" and not new.codes
    updates.append((state.name, (new if is_small else builder.bounded(new, LEAF_BOUND)).name))


def extend(builder, choices, count):
    while count:
        count -= attempt(builder, lambda: builder.choice(*choices)(builder, builder.operand()))


def draw_general(builder):
    while not attempt(builder, lambda: builder.leaf(builder.dtype(), builder.shape())):
        pass
    extend(builder, OPERATIONS, builder.random.randint(2, MOST_OPERATIONS))
    return []


def draw_around_contraction(builder):
    """Gives the values that are results even if something uses them, since that could hide a fault."""
    contraction = draw_contraction(builder)
    while not attempt(builder, lambda: contraction(builder)):
        pass
    shown = [value for value in builder.values if value.is_by_row] or builder.values[-1:] * builder.chance(0.4)
    extend(builder, FOLLOWERS, 0 if builder.values[-1].is_by_row else builder.random.randint(0, MOST_FOLLOWERS))
    return shown


def generate(batch, seed):
    builder = Builder(batch, seed)
    shown = (draw_around_contraction if batch.suite.work else draw_general)(builder)
    used = {name for value in builder.values for name in value.operands} - {value.name for value in shown}
    results = [value.name for value in builder.values if value.name not in used or builder.chance(0.05)]
    updates = []
    for state in [value for value in builder.values if value.kind == "state"]:
        attempt(builder, lambda state=state: update_state(builder, state, updates))
    return Program(seed, tuple(builder.values), tuple(results), tuple(updates), tuple(builder.notes))
