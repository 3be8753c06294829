"""A kernel's access table, as the C extension evaluates it."""

import contextlib
import gc
import struct

import overrunners
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jitcache
from jitcache.core import accesses
from jitcache.runtime.launch.bounds import Witness
from jitcache.toolchain.binary.describe import from_image

_fast = pytest.importorskip("jitcache.runtime._fast")

HEAD = """.version 8.0
.target sm_90
.address_size 64
.visible .entry NAME(.param .u64 y, .param .u32 n) DIRECTIVES {
    ld.param.u64 %p, [y]; cvta.to.global.u64 %y, %p; ld.param.u32 %n, [n]; ld.global.u32 %loaded, [%y]; mov.u32 %i, 0;
"""
STORE = "cvt.s64.s32 %wide, %i; add.s64 %at, %y, %wide; st.global.u8 [%at], 1;"


def kernel_of(body, directives=""):
    return from_image(f"{HEAD.replace('DIRECTIVES', directives)}{body} ret; }}".encode()).kernels["NAME"]


def witness(kernel, *numbers, length=8, block=(1, 1, 1)):
    """The first parameter is an array of `length` bytes."""
    sizes = tuple(param.size for param in kernel.params)
    data = tuple(
        (each % (1 << 8 * size)).to_bytes(size, "little") for each, size in zip((1 << 40, *numbers), sizes, strict=True)
    )
    for table in kernel.accesses:
        if found := _fast.Bounds(table, None).find(data, (1, 1, 1), block, 0, ((0, 0, length, None),)):
            return Witness(*found)
    return None


def offset(body, n=0):
    found = witness(kernel_of(body), n)
    return found and found.offset


def test_the_extension_has_the_numbers_of_the_format():
    assert [getattr(_fast, f"OP_{op.upper()}") for op in accesses.OPERATIONS] == list(range(_fast.OP_TRIPS + 1))
    for name in ("SIGNED", "ABOVE", "INCLUSIVE", "MAX_DEPTH", "MAX_NODES", "MAX_INPUTS", "SHARED"):
        assert getattr(_fast, name) == getattr(accesses, name)


def test_each_integer_instruction_is_exact(monkeypatch):
    monkeypatch.setattr("jitcache.toolchain.ptx.accesses._FREE_INSTRUCTIONS", 10**6)
    source, calls = overrunners.instruction_cases()
    kernels = jitcache.build(source, arch="sm_90").kernels
    for name, numbers, expected in calls:
        assert witness(kernels[name], 0, *numbers, length=0).offset == expected, (name, numbers)


@pytest.mark.parametrize(
    "before",
    [
        "div.s32 %i, %i, %n;",
        "rem.u32 %i, 50, %n;",
        "add.s32 %m, %n, -2147483648; div.s32 %i, %m, -1;",
        "mov.b16 %h, -32768; neg.s16 %h, %h; cvt.s32.s16 %i, %h;",
        "mov.b16 %h, -32768; abs.s16 %h, %h; cvt.s32.s16 %i, %h;",
        "newer.b32 %i, %n;",
        "add.sat.s32 %i, %i, 1;",
        "addc.u32 %i, %i, 1;",
        "mov.u32 %i, %warpid;",
        "mov.u32 %i.x, 1;",
        "mov.u32 %i, %i.x;",
        "shfl.sync.idx.b32 %t|%i, %n, 0, 31, -1;",
        "atom.shared.add.u32 %i, [%n], 1;",
        "setp.eq.u32 %q, %loaded, 0; @%q mov.u32 %i, 0;",
        "setp.eq.u32 %q, %loaded, 0; @%q trap;",
        "setp.eq.u32 %q, %n, 0; @%q exit;",
        "setp.ne.u32 %q, %n, 0; @!%q ret;",
        "call.uni elsewhere, ();",
        "call (%i), vprintf, (%n);",
        "brx.idx %n, targets;",
        "{ again: @%q bra again; } { again: @%q bra again; }",
        "setp.eq.u32 %q, %n, 0; @%q bra middle; top: add.u32 %i, %i, 1; middle: setp.eq.u32 %q, %loaded, 0; @%q bra top;",
        "top: shr.u32 %i, %i, 1; setp.gt.u32 %q, %i, 3; @%q bra top;",
        "top: add.u32 %i, %i, -1; setp.ne.u32 %q, %i, %loaded; @%q bra top;",
        "forever: bra forever;",
    ],
)
def test_nothing_is_said_after_what_is_not_known(before):
    assert offset(f"mov.u32 %i, 50; {STORE}") == 50
    assert offset(f"mov.u32 %i, 50; {before} {STORE}") is None


@pytest.mark.parametrize(
    "before",
    [
        "newer.b32 %other, %i;",
        "{ .reg .b32 %i; mov.u32 %i, 0; }",
        "cp.async.wait_group 50; mov.u32 %i, 50;",
        "setp.ne.u32 %q, %n, 0; @%q trap;",
        "setp.eq.u32 %q, %loaded, 0; @%q bra after; mov.u32 %other, 1; after:",
        "top: ld.global.u32 %v, [%y]; setp.eq.u32 %q, %v, 0; @%q bra top;",
        "mov.u32 %i, 0; top: add.u32 %i, %i, 5; setp.lt.u32 %q, %i, 48; @%q bra top;",
    ],
)
def test_the_rest_is_still_known(before):
    assert offset(f"mov.u32 %i, 50; {before} {STORE}") == 50


@settings(derandomize=True, max_examples=400, deadline=None, database=None)
@given(
    st.sampled_from(["lt", "le", "gt", "ge", "ne", "eq"]),
    st.sampled_from("su"),
    st.booleans(),
    *[st.sampled_from([0, 32767, 65535]).flatmap(lambda near: st.integers(near - 40, near + 40))] * 2,
    st.integers(-9, 9),
)
def test_a_loop_ends_where_running_it_would(comparison, sign, is_swapped, start, limit, step):
    def value(number):
        return number % 65536 if sign == "u" else (number + 32768) % 65536 - 32768

    def goes_on(number):
        left, right = (value(limit), value(number)) if is_swapped else (value(number), value(limit))
        return getattr(left, f"__{comparison}__")(right)

    trips = next((count for count in range(1, 65538) if not goes_on(start + count * step)), None)
    body = f"mov.u16 %k, {start % 65536}; top: add.u32 %i, %i, 1; add.u16 %k, %k, {step};"
    body += f"setp.{comparison}.{sign}16 %q, {f'{limit % 65536}, %k' if is_swapped else f'%k, {limit % 65536}'};"
    found = offset(f"{body} @%q bra top; add.u32 %i, %i, 8; {STORE}")
    wraps = trips and value(start + step) + (trips - 1) * step != value(start + trips * step)
    assert found == (trips and trips + 8) or (found is None and (wraps or comparison in ("eq", "ne")))


def test_a_required_block_is_used_whatever_the_launch_gives():
    body = f"mov.u32 %t, %ntid.x; sub.u32 %i, 64, %t; {STORE}"
    assert witness(kernel_of(body), 0).offset == 63
    assert witness(kernel_of(body, ".reqntid 64"), 0) is None
    assert not kernel_of(body, ".reqntid 64 .blocksareclusters").accesses


def test_the_lane_follows_from_the_thread():
    found = witness(kernel_of(f"mov.u32 %i, %laneid; {STORE}"), 0, block=(5, 3, 3))
    assert found.offset == (found.thread[0] + 5 * found.thread[1] + 15 * found.thread[2]) % 32


@pytest.mark.parametrize("is_enabled", [True, False])
def test_the_garbage_collector_is_left_as_it_was(is_enabled):
    try:
        (gc.enable if is_enabled else gc.disable)()
        assert kernel_of(STORE).accesses and gc.isenabled() == is_enabled
    finally:
        gc.enable()


def test_the_work_for_a_module_is_limited():
    def count(kernels, length):
        body = "add.u32 %i, %i, 1;" * length + STORE
        text = HEAD[: HEAD.index(".visible")] + "".join(
            HEAD[HEAD.index(".visible") :].replace("NAME", f"k{at}").replace("DIRECTIVES", "") + body + "}"
            for at in range(kernels)
        )
        return sum(bool(kernel.accesses) for kernel in from_image(text.encode()).kernels.values())

    assert (count(1, 3900), count(1, 4000), count(10, 1000), count(60, 1000)) == (1, 0, 10, 27)


@settings(derandomize=True, max_examples=500, deadline=None, database=None)
@given(
    st.lists(st.tuples(st.integers(0, 10**4), st.integers(0, 255)), min_size=1, max_size=3), st.integers(0, 2**32 - 1)
)
def test_a_damaged_table_is_refused_or_harmless(changes, n):
    kernel = kernel_of(f"top: div.s32 %t, %i, %n; add.u32 %i, %i, 3; {STORE} setp.lt.s32 %q, %i, %n; @%q bra top;")
    table = bytearray(kernel.accesses[0])
    for at, byte in changes:
        table[at % len(table)] = byte
    with contextlib.suppress(ValueError):
        found = witness(kernel._replace(accesses=(bytes(table),)), n)
        assert found is None or found.block == found.thread == (0, 0, 0)
    for cut in (table[:-1], struct.pack("<H", accesses.VERSION + 1) + table[2:]):
        with pytest.raises(ValueError, match="not a table"):
            _fast.Bounds(bytes(cut), None)


WORDS = [
    *HEAD.split(),
    *STORE.split(),
    "top:",
    "bra",
    "top;",
    "@%q",
    "@!%q",
    "{",
    "}",
    "call",
    "setp.lt.s32",
    "%q,",
    "_",
]
WORDS += [
    "mov.b64",
    "selp.b32",
    "bfe.u32",
    "cp.async.ca.shared.global",
    "atom.add.u32",
    "ld.global.v2.u32",
    "!",
    "+",
    ";",
]
WORDS += ["wmma.store.d.sync.aligned.row.m16n16k16.f32", "(", ")", ",", "and.pred", "0x", "ld.param.v2.s16"]


@settings(derandomize=True, max_examples=1000, deadline=None, database=None)
@given(st.lists(st.sampled_from(WORDS[9:]), max_size=30))
def test_any_text_is_read_without_an_error(words):
    found = witness(kernel_of(f"st.global.u8 [%y+9], 1; {' '.join(words)}"), 1)
    assert found is None or found.is_store
