"""From a seed to a well-typed program."""

import compounds  # noqa: F401 (it adds to OPERATIONS)
from builder import Builder, Unfit
from operations import OPERATIONS
from programs import LEAF_BOUND, Program

MOST_OPERATIONS = 9


def attempt(builder, action):
    count = len(builder.values)
    try:
        action()
    except Unfit:
        del builder.values[count:]
        return False
    return True


def update_state(builder, state, updates):
    """The new value stays within a leaf's bound, so the bounds hold in every call."""
    fitting = [x for x in builder.values if x.shape == state.shape and x.dtype == state.dtype and not x.error]
    new = builder.choice(*fitting)
    if state.shape and builder.chance(0.3):
        new = builder.move(f"{{0}}.flip({builder.axis(new)})", [new], new.shape)
    updates.append((state.name, builder.bounded(new, LEAF_BOUND).name if new.kind == "computed" else new.name))


def generate(seed):
    builder = Builder(seed)
    while not attempt(builder, lambda: builder.leaf(builder.dtype(), builder.shape())):
        pass
    remaining = builder.random.randint(2, MOST_OPERATIONS)
    while remaining:
        remaining -= attempt(builder, lambda: builder.choice(*OPERATIONS)(builder, builder.operand()))
    used = {name for value in builder.values for name in value.operands}
    results = [value.name for value in builder.values if value.name not in used or builder.chance(0.05)]
    updates = []
    for state in [value for value in builder.values if value.kind == "state"]:
        attempt(builder, lambda state=state: update_state(builder, state, updates))
    return Program(seed, tuple(builder.values), tuple(results), tuple(updates))
