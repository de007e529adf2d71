"""The transformations as users call them: their arguments, nests, states, own rules and narrow types."""

import pytest
import torch
from numeric.program import HOST_TARGETS, INTERPRETER, Program, command, save
from torch.nn import functional

X = torch.tensor([0.5, -1.5, 2.0])
M = torch.arange(6.0).reshape(2, 3) / 4
HEAD = """
dim N in 0..8
state calls: i64[]
const log1pexp = custom_jvp(lambda x: log(1 + exp(x)), lambda xs, ts: (log1pexp(xs[0]), ts[0] * sigmoid(xs[0])))
const sine = custom_vjp(sin, lambda x: (sine(x), cos(x)), lambda slope, g: (3 * slope * g,))
const scaled = custom_vjp(lambda p, k: p.a * p.b * k, lambda p, k: (p.a * p.b * k, p),
                          lambda p, g: ({b: g, a: None}, None))
def counted(x) { calls += 1; return (x * x).sum() }
def power(x, n) { return while_loop(lambda i, y: i < n, lambda i, y: (i + 1, y * x), (0, ones_like(x)))[1] }
def halved(x) { return while_loop(lambda y: y > 0.3, lambda y: y / 2, (x,))[0] }
def dropped(wrap, x) { return vjp(wrap(lambda v: dropout(v, 0.5)), x) }
def same_mask(y, backward, x) { return backward(x)[0] - y }
"""

CASES = {
    "grad(lambda a, b: (a * b).sum(), argnums=1)(x, x * x)": [X],
    "grad(lambda a, k, b: (a * b * b).sum() * k, argnums=(0, -1))(x, 2, x)": [2 * X * X, 4 * X * X],
    "value_and_grad(lambda p: (p.a * p.b[0]).sum())({a: x, b: [m, x]})": [
        (X * M).sum(),
        M.sum(0),
        X.expand(2, 3),
        0 * X,
    ],
    "grad(lambda v: (v.sum(), [v * 2, 7]), has_aux=True)(x)": [X**0, 2 * X, torch.tensor(7)],
    "grad(grad(grad(lambda v: v ** 4)))(2.0)": [torch.tensor(48.0)],
    "grad(lambda a: a * grad(lambda b: a + b)(1.0))(1.0)": [torch.tensor(1.0)],
    "grad(lambda a: grad(lambda b: a * a * b)(a))(3.0)": [torch.tensor(6.0)],
    "grad(lambda v: x.sum())(x)": [0 * X],
    "grad(lambda v: (v.long() * v.detach()).sum())(x)": [0 * X],
    "vjp(lambda v, i: [v[i], i], x, tensor(1))[1]([2.0, 0])": [torch.tensor([0.0, 2, 0]), torch.tensor(0)],
    "jvp(lambda p: {y: p[0] * p[1], i: p[0].argmax()}, ([x, x],), ([x, 2 * x],))[1]": [3 * X * X, torch.tensor(0)],
    "vmap(vjp(lambda v: m @ v, x)[1])(eye(2))": [M],
    "vmap(lambda t: jvp(grad(lambda v: (v ** 3).sum()), (x,), (t,))[1])(eye(3))": [torch.diag(6 * X)],
    "vmap(grad(lambda v, row: (v * row).sum() ** 2), in_axes=(None, 0))(x, m)": [2 * (M @ X)[:, None] * M],
    "vmap(lambda a, b: a * b, in_axes=(1, 0), out_axes=-1)(m, x)": [M * X],
    "vmap(vmap(lambda a, b: a - b, (None, 0)), (0, None))(x, x)": [X[:, None] - X],
    "vmap(lambda p: [p.a + p.b, x], in_axes=({b: None, a: 0},), out_axes=(0, None))({a: m, b: x})": [M + X, X],
    "vmap(lambda: x, axis_size=2)()": [X.expand(2, 3)],
    "vmap(lambda a, b: a @ b, (None, 0))(m, stack([m.t(), -m.t()]))": [torch.stack([M @ M.T, -M @ M.T])],
    "[grad(counted)(x), vmap(counted)(m), checkpoint(counted)(x), calls]": [
        2 * X,
        (M * M).sum(1),
        X @ X,
        torch.tensor(3),
    ],
    "same_mask(*dropped(lambda f: f, m + 1), m + 1)": [0 * M],
    "same_mask(*dropped(checkpoint, m + 1), m + 1)": [0 * M],
    "grad(log1pexp)(200.0)": [torch.tensor(1.0)],
    "vmap(grad(grad(log1pexp)))(x)": [X.sigmoid() * (1 - X.sigmoid())],
    "grad(lambda v: vmap(sine)(v).sum())(x)": [3 * X.cos()],
    "jvp(sine, (x,), (x,))": [X.sin(), 3 * X.cos() * X],
    "grad(lambda v: scan(lambda c, e: (c + sine(e), c), 0.0, v)[0])(x)": [3 * X.cos()],
    "grad(lambda v: checkpoint(sine)(v).sum())(x)": [3 * X.cos()],
    "grad(lambda p: scaled(p, 2).sum())({a: x, b: x})": [0 * X, X**0],
    "jvp(lambda v: power(v, 3), (x,), (ones_like(x),))": [X**3, 3 * X**2],
    "jvp(checkpoint(lambda v: power(v, 3)), (x,), (ones_like(x),))[1]": [3 * X**2],
    "grad(lambda v: (v * power(stop_gradient(v), 2)).sum())(x)": [X**2],
    "vmap(power, (0, None))(m, 2)": [M**2],
    "vmap(power)(x, tensor([3, 0, 2]))": [X ** torch.tensor([3, 0, 2])],
    "vmap(halved)(x)": [torch.tensor([0.25, -1.5, 0.25])],
    "vmap(lambda v: cond(x[0] > 0, lambda: v + 1, lambda: x))(m)": [M + 1],
    "grad(lambda v: vmap(lambda e: cond(e > 0, sqrt, neg, (e,)))(v).sum())(x)": [
        torch.where(X > 0, 0.5 / X.sqrt(), -1)
    ],
    "associative_scan(lambda a, b: a + b + x[0], x, 0)": [X.cumsum(0) + X[0] * torch.arange(3)],
    "grad(lambda k: associative_scan(lambda a, b: a + b + k, x, 0).sum())(1.0)": [torch.tensor(3.0)],
    "associative_scan(lambda a, b: a @ b, stack([m.t() @ m + i * x for i in range(5)]) / 2, 0)[1::3]": [
        torch.stack([torch.linalg.multi_dot([(M.T @ M + i * X) / 2 for i in range(n)]) for n in (2, 5)])
    ],
    "grad(lambda v: v.cumprod(0).sum() + v.prod() + scan(lambda c, e: (c * e, c), 1.0, v)[0])(x[:max(N - 3, 0)])": [
        X[:0]
    ],
}


def source(expression):
    return f"{HEAD}export def main(x: f32[3], m: f32[2, 3], size: bool[N]) {{ return {expression} }}"


@pytest.mark.parametrize("expression", CASES)
def test_gives(expression, tmp_path):
    program = Program(tmp_path, INTERPRETER, source(expression))
    found = program.run({"x": X, "m": M, "size": X > 0})
    torch.testing.assert_close([found[f"out{i}"] for i in range(len(found))], CASES[expression])


def test_dumps_read_back(tmp_path):
    (tmp_path / "all.tg").write_text(source(f"[{', '.join(CASES)}]"))
    for stage in ("aten", "core", "prims"):
        texts = []
        for name in ("all.tg", "dump.tg"):
            text = command("tgc", "dump", tmp_path / name, "--stage", stage)
            (tmp_path / "dump.tg").write_text(text)
            texts.append([line.split("  #")[0] for line in text.splitlines()])
        assert texts[0] == texts[1]


TRANSFORMER = """
const DTYPE = f32
dim T in 1..32
weight p: {table: f32[50, 32], gain: f32[32], qkv: f32[96, 32], bias: f32[96], up: f32[64, 32], down: f32[32, 64]}

def block(p, x) {
    parts = linear(layer_norm(x, [32], p.gain), p.qkv, p.bias).split(32, -1)
    q, k, v = [part.view(2, T, 2, 16).transpose(1, 2) for part in parts]
    x = x + scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).reshape(2, T, 32)
    return x + linear(gelu(linear(x, p.up)), p.down)
}

def loss(p, ids) {
    p = tree_map(DTYPE, p)
    logits = linear(checkpoint(block)(p, block(p, embedding(ids, p.table))), p.table)
    return cross_entropy(logits.float().flatten(0, 1), ids.flip(1).flatten())
}

export def main(ids: i64[2, T]) -> (value, p) { return value_and_grad(loss)(p, ids) }
"""
SHAPES = {"table": (50, 32), "gain": (32,), "qkv": (96, 32), "bias": (96,), "up": (64, 32), "down": (32, 64)}


def transformer_gradients(weights, ids, dtype):
    masters = {name: x.clone().requires_grad_() for name, x in weights.items()}
    p = {name: x.to(dtype) for name, x in masters.items()}
    x = functional.embedding(ids, p["table"])
    for _ in range(2):
        parts = functional.linear(functional.layer_norm(x, [32], p["gain"]), p["qkv"], p["bias"]).split(32, -1)
        q, k, v = (part.view(2, -1, 2, 16).transpose(1, 2) for part in parts)
        x = x + functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).reshape(x.shape)
        x = x + functional.linear(functional.gelu(functional.linear(x, p["up"])), p["down"])
    functional.cross_entropy(functional.linear(x, p["table"]).float().flatten(0, 1), ids.flip(1).flatten()).backward()
    return {name: x.grad for name, x in masters.items()}


@pytest.mark.parametrize("target", [*HOST_TARGETS, pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dtype", ["f32", "bf16"])
def test_a_transformer_has_the_gradients_of_pytorch(dtype, target, tmp_path):
    generator = torch.Generator().manual_seed(0)
    weights = {name: torch.randn(shape, generator=generator) / 5 for name, shape in SHAPES.items()}
    ids = torch.randint(50, (2, 19), generator=generator)
    checkpoint = save({f"p.{name}": x for name, x in weights.items()}, tmp_path / "weights.safetensors")
    found = Program(tmp_path, target, TRANSFORMER, "-D", f"DTYPE={dtype}").run({"ids": ids}, "--weights", checkpoint)
    exact = transformer_gradients(weights, ids, torch.float64)
    narrow = transformer_gradients(weights, ids, torch.bfloat16)
    for name, want in exact.items():
        allowed = 1e-5 * want.norm() if dtype == "f32" else 2 * (narrow[name] - want).norm()
        assert (found[f"p_{name}"] - want).norm() <= allowed, name
