"""Correcting Inductor's choice of the tensors that a launch may write in place.

Inductor drops clones and merges equal tensors. It then lets an operator write a tensor that no later node reads, and
gives it a copy of any other. That goes wrong for a kernel in three ways:

- The kernel may be reading the same memory through another argument.
- The memory may be a graph input's, while the result stands for a clone that must outlive a change to that input.
- torch 2.11 copies the wrong elements of an input that starts inside its storage.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from jitcache.frameworks.pytorch.memory import may_overlap, storage_of

#: The key of a node's `meta` that lists the operands to be copied.
_COPIED = "only_clone_these_tensors"
_WRAPPERS = ("auto_functionalized", "auto_functionalized_v2")


def _storage(node: Any) -> object:
    return storage_of(node.meta.get("val")) if isinstance(node, torch.fx.Node) else None


def _is_wrapper(node: Any) -> bool:
    """Whether this is the functional form of an operator that writes its operands."""
    return getattr(node.target, "__name__", None) in _WRAPPERS


def _is_launch(node: Any) -> bool:
    return _is_wrapper(node) and getattr(node.args[0], "namespace", None) == "jitcache"


def _is_input_update(node: Any) -> bool:
    return node.target is torch.ops.aten.copy_.default and node.args[0].op in ("placeholder", "get_attr")


def _written_key(launch: Any) -> str:
    return "_all_bases" if "_all_bases" in launch.kwargs else "written"


def _copied_by_inductor(launch: Any) -> set[int]:
    """The positions of the written tensors that Inductor would copy, less inputs that nothing else uses."""
    written, marked = launch.kwargs[_written_key(launch)], launch.meta.get(_COPIED, ())

    def is_free(node: Any) -> bool:  # Inductor copies it only if it is a separate part of another input's storage.
        others = [user for user in node.users if user is not launch and user.target is not torch.ops.aten.sym_size.int]
        is_updated = len(others) == 1 and _is_input_update(others[0]) and others[0].args[0] is node
        return is_updated and written.count(node) == 1

    return {at for at, node in enumerate(written) if (at in marked or "written" in marked) and not is_free(node)}


def _in_place(node: Any, copied: dict[Any, set[int]]) -> Iterator[tuple[int, Any, Any]]:
    """Each operand that a node writes in place: its position, its node, and the value that the graph has afterwards."""
    if _is_launch(node) or (_is_wrapper(node) and "_all_bases" in node.kwargs):
        written = node.kwargs[_written_key(node)]
        results = tree_leaves(node.meta["val"])[-len(written) :]
        skipped = copied.get(node, node.meta.get(_COPIED, ()))
        yield from ((at, each, results[at]) for at, each in enumerate(written) if at not in skipped)
    elif isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable and node.args:
        yield 0, node.args[0], node.meta.get("val")


def _find_stale_result(graph: Any, copied: dict[Any, set[int]]) -> tuple[Any, int] | None:
    """A launch and its operand whose result lies in an input's memory, but is used after that input is overwritten."""
    # For each storage in the graph that is really an input's: the input's own, and the last launch that wrote it.
    homes: dict[object, tuple[object, tuple[Any, int] | None]] = {}
    overwritten = set()
    for node in graph.nodes:
        if node.op in ("placeholder", "get_attr") and (storage := _storage(node)):
            homes[storage] = storage, None
        for operand in node.all_input_nodes:
            home, writer = homes.get(_storage(operand), (None, None))
            if writer and home in overwritten:
                return writer
        if _is_input_update(node):
            if homes.get(_storage(node.args[1]), (None,))[0] != _storage(node.args[0]):
                overwritten.add(_storage(node.args[0]))
            continue
        for at, operand, result in _in_place(node, copied):
            if _storage(operand) in homes and storage_of(result) not in (None, _storage(operand)):
                home, writer = homes[_storage(operand)]
                homes[storage_of(result)] = home, (node, at) if _is_launch(node) else writer
    return None


def _clone_before(launch: Any, node: Any) -> Any:
    with launch.graph.inserting_before(launch):
        clone = launch.graph.call_function(torch.ops.aten.clone.default, (node,))
    with (value := node.meta["val"]).fake_mode:
        clone.meta["val"] = value.clone()
    return clone


def _clash(read: Any, written: Any) -> bool:
    """Whether two operands may be the same memory. Two inputs are not, since `graphs` checks that for each call."""
    are_inputs = read is not written and read.op == written.op == "placeholder"
    return not are_inputs and may_overlap(read.meta["val"], written.meta["val"])


def _insert_copies(graph: Any) -> None:
    """Make each copy that a launch needs a node of its own, so that the launch works in place on all its operands."""
    copied = {node: _copied_by_inductor(node) for node in graph.nodes if _is_launch(node)}
    while copied and (stale := _find_stale_result(graph, copied)):
        copied[stale[0]].add(stale[1])
    for launch, positions in copied.items():
        key = _written_key(launch)
        written = [_clone_before(launch, x) if at in positions else x for at, x in enumerate(launch.kwargs[key])]
        read = [_clone_before(launch, x) if any(_clash(x, y) for y in written) else x for x in launch.kwargs["read"]]
        launch.kwargs = {**launch.kwargs, key: written, "read": read}
        launch.meta[_COPIED] = []


def _is_in_updated_input(node: Any) -> bool:
    """Whether Inductor may keep a value in the memory of an input that the graph changes."""
    from torch._inductor.fx_passes.reinplace import inplaceable_ops

    while node.op == "call_function":
        target = node.target
        if target is operator.getitem and _is_wrapper(wrapper := node.args[0]) and "_all_bases" in wrapper.kwargs:
            at = node.args[1] - len(wrapper.meta["val"])
            if -at > len(wrapper.kwargs["_all_bases"]):
                return False
            node = wrapper.kwargs["_all_bases"][at]
        elif target is operator.getitem or getattr(target, "is_view", False):
            node = node.args[0]
        elif target in inplaceable_ops or str(target).endswith("_scatter.default"):
            node = node.args[0]
        else:
            return False
    return any(_is_input_update(user) and user.args[0] is node for user in node.users)


def _is_needed_copy(node: Any, source: Any) -> bool:
    """Whether a node that only passes on the value of `source` must stay, since the two are to change separately."""
    is_copy = _storage(node) != _storage(source)
    return is_copy and _is_in_updated_input(source) and any(map(_is_launch, node.graph.nodes))


@functools.cache
def install() -> None:
    """Add these steps to Inductor, once. They change no graph that has no launch."""
    from torch._inductor.fx_passes import joint_graph, post_grad

    decompose, is_alike = post_grad.decompose_auto_functionalized, post_grad.same_meta

    simplify = joint_graph.remove_no_ops

    @functools.wraps(simplify)
    def keeping_copies(module: Any, zeros: Any, ones: Any) -> None:  # It takes `x * ones` for `x` itself.
        nodes = module.graph.nodes
        is_risky = any(map(_is_launch, nodes)) and any(map(_is_input_update, nodes))
        simplify(module, *((set(), set()) if is_risky else (zeros, ones)))

    @functools.wraps(decompose)
    def with_copies(graph: Any) -> None:
        _insert_copies(graph)
        decompose(graph)

    joint_graph.remove_no_ops = keeping_copies
    post_grad.decompose_auto_functionalized = with_copies
    post_grad.same_meta = lambda node, source: is_alike(node, source) and not _is_needed_copy(node, source)
