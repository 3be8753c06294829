"""Finds a function's loops, and gives their registers in any iteration without running the iterations before it.

A loop's body is executed once, for a variable iteration. A register that grows by the same step each time is then
`start + iteration * step`. Any other that the loop changes is known only in the first iteration. A loop whose end
cannot be worked out is taken to end at some time, since a kernel that hangs is not right either.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from jitcache.core.accesses import ABOVE, INCLUSIVE, MAX_DEPTH, SIGNED
from jitcache.toolchain.ptx.expressions import FALSE, TRUE, ZERO, Graph, Node, TooComplex

_UNSIGNED = (64, 0)


def find_loops(successors: Sequence[Sequence[int]]) -> tuple[list[int], dict[int, set[int]]]:
    """The blocks that can run, in reverse postorder, and the blocks of each loop by its first one."""
    order, back_edges, seen, path = [], [], {0}, {0: iter(successors[0])}
    predecessors: list[list[int]] = [[] for _ in successors]
    while path:
        block = next(reversed(path))
        if (target := next(path[block], None)) is None:
            order.append(path.popitem()[0])
            continue
        predecessors[target].append(block)
        if target in path:
            back_edges.append((block, target))
        elif target not in seen:
            seen.add(target)
            path[target] = iter(successors[target])
    loops: dict[int, set[int]] = {}
    for last, first in back_edges:
        body, waiting = loops.setdefault(first, {first}), [last]
        while waiting:
            if (block := waiting.pop()) not in body:
                if block == 0:  # The loop can be entered at more than one block.
                    raise TooComplex
                body.add(block)
                waiting += predecessors[block]
    return order[::-1], loops


class Loop:
    """One loop, which has `depth` others around it. Make it before its body is executed, and `close` it afterwards."""

    def __init__(self, graph: Graph, depth: int) -> None:
        self._graph, self._first = graph, graph.count
        self._iteration = graph.new("iteration", (), depth, loaded=0) if depth < MAX_DEPTH else None
        self._varies: dict[Node, bool] = {self._iteration: True} if self._iteration else {}
        #: The start and the step of each register that has a step.
        self._inductions: dict[Node, tuple[Node, Node]] = {}

    def carry(self, start: Node) -> Node:
        """A node for a register that the loop changes, as it is at the start of an iteration."""
        self._varies[node := self._graph.new("carried", loaded=max(start.loaded, 1))] = True
        return node

    def close(self, carried: Mapping[Node, tuple[Node, Node]], repeats: Node) -> Callable[[Node], Node]:
        """Complete the loop's expressions. Return a function that gives the value of any of them as the loop is left.

        Args:
            carried: For each result of `carry`, its value before the loop and at the end of an iteration.
            repeats: The condition under which there is another iteration.
        """
        graph, iteration, sums = self._graph, self._iteration or ZERO, {}
        split = graph.splitter(carried.__contains__, is_strict=True)
        steps = {node: found[node] for node, (_, end) in carried.items() if list(found := split(end)) == [node]}
        for node, (start, end) in carried.items():
            if self._iteration and node in steps and not self._changes(steps[node]):
                self._inductions[node] = start, steps[node]
            elif _accumulates(end, node, {}):
                sums[end] = graph.data((end, start))
        is_first = graph.truth(graph.node("equal", (iteration, ZERO), _UNSIGNED)) if self._iteration else TRUE
        last = self._last_iteration(repeats) if self._iteration else ZERO
        for node, (start, _) in carried.items():
            if node in self._inductions:
                node.args = (graph.add(start, graph.apply("mul", (iteration, steps[node]))),)
                node.loaded = node.args[0].loaded
            else:
                node.args = (graph.select(is_first, start, graph.new()),)
        if not self._iteration:
            return lambda node: node if node.number < self._first else graph.new()
        self._iteration.args = (last,)
        return self._substitution(graph.select(self._substitution(last, {})(repeats), graph.new(), last), sums)

    def _changes(self, node: Node) -> bool:
        """Whether a value may differ between iterations. An unknown part does not count, as it yields no number."""
        if node.number < self._first or node.op == "data":
            return False
        if node not in self._varies:
            self._varies[node] = any(map(self._changes, node.args))
        return self._varies[node]

    def _substitution(self, iteration: Node, done: dict[Node, Node]) -> Callable[[Node], Node]:
        """A function that gives any value of the loop in one iteration. `done` has the answers that are fixed."""
        graph = self._graph

        def substitute(node: Node) -> Node:
            if node not in done:
                if node.number < self._first or not (node.args or node.op == "data"):
                    return node
                if node.op == "data":
                    done[node] = graph.new()
                elif node is self._iteration or node.op == "carried":
                    done[node] = iteration if node is self._iteration else substitute(node.args[0])
                else:
                    done[node] = graph.apply(node.op, tuple(map(substitute, node.args)), node.detail)
            return done[node]

        return substitute

    def _last_iteration(self, repeats: Node) -> Node:
        """An iteration that the loop is sure to reach. It is the last one if all of the loop's tests are understood."""
        graph, counts, fixed = self._graph, list[Node](), TRUE
        while repeats.args:
            test, yes, no = repeats.args
            if FALSE not in (yes, no):
                return ZERO
            if not self._changes(test):
                fixed = graph.both(fixed, graph.truth(test) if no is FALSE else graph.negated(graph.truth(test)))
            elif count := self._trips(test, no is FALSE, counts):
                counts.append(count)
            else:
                return ZERO
            repeats = yes if no is FALSE else no
        last = counts.pop() if counts else ZERO
        for count in counts:
            last = graph.node("min", (last, count), _UNSIGNED)
        return graph.select(fixed, last, ZERO)

    def _trips(self, test: Node, outcome: bool, counts: list[Node]) -> Node | None:
        """For how many iterations a comparison is sure to have this outcome, if there are no more than `counts`."""
        if test.op not in ("less", "equal") or (test.op == "equal" and outcome):
            return None
        is_swapped = self._changes(test.args[1])
        moving, limit = test.args[::-1] if is_swapped else test.args
        if self._changes(limit) or not (line := self._line(moving, counts)):
            return None
        graph, (start, step), (bits, flags) = self._graph, line, test.detail
        if test.op == "equal":
            return graph.node("trips", (graph.apply("sub", (start, limit)), step, ZERO), (bits, ABOVE))
        flags |= (ABOVE if is_swapped == outcome else 0) | (0 if outcome else INCLUSIVE)
        return graph.node("trips", (start, step, limit), (bits, flags))

    def _line(self, node: Node, counts: list[Node], depth: int = 0) -> tuple[Node, Node] | None:
        """The start and the step of a value. If they hold only for some number of iterations, `counts` gets that."""
        graph, op = self._graph, node.op
        if not self._changes(node):
            return node, ZERO
        if op not in ("add", "sub", "mul", "shl", "extend") or depth > 8:
            return self._inductions.get(node)
        lines = [line for arg in node.args if (line := self._line(arg, counts, depth + 1))]
        if len(lines) < len(node.args):
            return None
        starts, steps = zip(*lines, strict=True)
        if op == "extend":
            bits, flags = node.detail
            largest = graph.constant((1 << bits - (flags & SIGNED)) - 1)
            counts.append(graph.node("trips", (starts[0], steps[0], largest), (bits, flags | INCLUSIVE)))
            return graph.extend(starts[0], bits, flags), graph.extend(steps[0], bits, SIGNED)
        if op in ("mul", "shl"):
            if steps[1] is not ZERO and (op == "shl" or steps[0] is not ZERO):
                return None
            steps = (steps[0], starts[1]) if steps[1] is ZERO else (starts[0], steps[1])
        return graph.apply(op, starts), graph.apply(op, steps)


def _accumulates(node: Node, carried: Node, done: dict[Node, bool]) -> bool:
    """Whether a register's value at the end of an iteration is always made from its value at the start."""
    if node.number <= carried.number:
        return node is carried
    if node not in done:
        if node.op == "select":
            done[node] = all(_accumulates(arm, carried, done) for arm in node.args[1:])
        else:  # A sum is most often the last source.
            done[node] = node.op in ("data", "add") and any(_accumulates(x, carried, done) for x in node.args[::-1])
    return done[node]
