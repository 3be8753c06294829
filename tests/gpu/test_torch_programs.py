"""Random programs of views, copies and launches, whose compiled runs are judged by eager ones.

For a longer search, give the first and the last seed: PYTHONPATH=tests python tests/gpu/test_torch_programs.py 0 500
"""

import itertools
import random
import sys

import pytest
from standin.emulated import EMULATED, kernel

pytestmark = pytest.mark.gpu
DEVICE = "cpu" if EMULATED else "cuda"

#: Every tensor in a program has 4 elements. These give a new one from `a` and `b`, or another view of the same memory.
VALUES = [
    *["{a}.clone()"] * 4,
    "{a} * 1",
    "{a} + 0",
    "{a} * torch.ones_like({a})",
    "{a}.contiguous()",
    "{a}.to(copy=True)",
    "{a}.double().float()",
    "torch.cat([{a}])",
    "torch.empty_like({a}).copy_({a})",
    "torch.zeros_like({a})",
    "{a} + {b}",
    "{a}.flip(0)",
    "{a}.view(2, 2).view(4)",
    "{a}.detach()",
]
#: These give a tensor of 8 elements, and then views of it.
WIDE_VALUES = ["torch.cat([{a}, {b}])", "{a}.repeat(2) + 1", "{w}.clone()", "{w} + 1"]
VIEWS = ["{w}[:4]", "{w}[1:5]", "{w}[4:]", "{w}[1::2]", "{w}.view(2, 4)[1]", "{w}.chunk(2)[0]", "{w}[2:6].clone()"]
CHANGES = [
    *["launch({a}, {b}, {c})"] * 2,
    *["blend({a}, {b}, {c}, block=1)"] * 4,
    *["chain({a}.contiguous(), {w}[2:], 4, block=1)"] * 2,
    "chain(({w} + 1)[1:3], {w}, 8, block=1)",  # This reads beyond the view.
    "chain(p, {w}, 8, block=1)",  # And this beyond an input.
    "{a}.add_(1)",
    "{a}.copy_({b}.clone())",
    "{a}.copy_({b}.roll(1))",
    "torch.add({a}.clone(), 1, out={b})",
    "{a}.zero_()",
    "{a}[1:3] = 7",
    "{a}[torch.arange(2, device={a}.device)] = 5",
    "{w}.mul_(2)",
]
#: The gradient of `loss` is what `seen` adds up.
USES = ["loss, seen = loss + weight * {a}, seen + {a}", "loss, seen = loss + weight * {a}.clone(), seen + {a}"]


def program(chance):
    """The source of a function of three narrow tensors, a wide one and a weight."""
    narrow, wide, lines = ["p", "q", "r"], ["s"], []
    kinds = [(VALUES, narrow), (WIDE_VALUES, wide), (VIEWS, narrow), (CHANGES, None), (USES, None)]
    for step in range(chance.randint(2, 10)):
        a, b, c = (chance.choice(narrow + narrow[-2:]) for _ in range(3))
        ((forms, names),) = chance.choices(kinds, [4, 1, 2, 6, 1])
        line = chance.choice(forms).format(a=a, b=b, c=c, w=chance.choice(wide))
        if names:
            names.append(f"t{step}")
        lines.append(f"t{step} = {line}" if names else line)
    lines.insert(chance.randint(len(lines) // 2, len(lines)), "blend(p, q, q, block=1)")
    results = ", ".join(chance.sample(narrow + wide, chance.randint(0, 3)))
    lines = ["loss, seen = weight * 0, 0", *lines, f"return loss, seen, [{results}]"]
    return "\n    ".join(["def function(p, q, r, s, weight):", *lines])


def places(chance, steps):
    """For each input: which of four buffers holds it, and its slice. In half the calls no two share a buffer."""
    buffers = chance.choice([range(4), [chance.randrange(2) for _ in range(4)]])
    starts = chance.choice([[0, 8, 16, 24], [0] * 4, [chance.randrange(12) for _ in range(4)]])
    sizes = zip(buffers, starts, steps, (4, 4, 4, 8), strict=True)
    return [(buffer, slice(start, start + size * step, step)) for buffer, start, step, size in sizes]


def outcome(function, inputs):
    """The values of the results and of the buffers, and which of all those share memory. None if autograd refuses."""
    import torch

    buffers = [torch.arange(32.0, device=DEVICE) ** 2 % (17 + each) for each in range(4)]
    weight = torch.ones(4, device=DEVICE, requires_grad=torch.is_grad_enabled())
    try:
        loss, seen, results = function(*[buffers[buffer][part] for buffer, part in inputs], weight)
        if loss.requires_grad:
            loss.sum().backward()
            assert (weight.grad == seen).all(), f"the gradient is {weight.grad}, and not {seen}"
    except Exception as error:
        if "modified by an inplace operation" not in str(error):
            raise
        return None
    tensors = results + buffers
    pairs = itertools.combinations([each.untyped_storage().data_ptr() for each in tensors], 2)
    return [each.tolist() for each in tensors], [one == other for one, other in pairs]


def compare(seed):
    import torch

    import jitcache.torch

    mix, chance = kernel("mix"), random.Random(seed)

    def launch(x, y, z):
        x_, y_, z_ = [jitcache.Strided(each) for each in (x, y, z)]
        mix(x_, x.stride(0), y_, y.stride(0), z_, z.stride(0), 4, block=1)

    source, names = program(chance), {"torch": torch, "launch": launch}
    names |= {name: kernel(name) for name in ("chain", "blend")}
    exec(source, names)
    options = {"backend": chance.choice(["inductor"] * 3 + ["aot_eager"]), "dynamic": chance.random() < 0.25}
    mode, steps = chance.choice([torch.enable_grad, torch.inference_mode]), [1, chance.choice([1, 1, 2]), 1, 1]
    torch._dynamo.reset()
    compiled = torch.compile(names["function"], fullgraph=True, **options)
    for inputs in [places(chance, steps) for _ in range(4)]:
        with mode():
            ours, theirs = outcome(compiled, inputs), outcome(names["function"], inputs)
        assert theirs is None or ours == theirs, (
            f"seed {seed}, {options}, {mode.__name__}, {inputs}\n{source}\n{ours}\n{theirs}"
        )


@pytest.mark.parametrize("seed", range(4))
def test_a_random_program(seed):
    pytest.importorskip("torch")
    compare(seed)


if __name__ == "__main__":
    for number in range(int(sys.argv[1]), int(sys.argv[2]) + 1):
        try:
            compare(number)
        except Exception as error:
            print(f"{number}: {error}\n", flush=True)
