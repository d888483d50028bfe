"""Finds loops in a control-flow graph, however the compiler laid them out."""

from collections.abc import Iterable, Iterator

Graph = dict[int, list[int]]  # Each node's successors.


def innermost_holding(graph: Graph, weights: dict[int, int], share: float) -> set[int]:
    """The innermost loop with more than `share` (over half) of the weight, or every node if no loop has."""
    body, inside = set(graph), graph
    while True:
        heaviest = max(_cycles(inside), key=lambda loop: sum(weights[node] for node in loop), default=set())
        if sum(weights[node] for node in heaviest) <= share * sum(weights.values()):
            return body
        body = heaviest
        # Without the edges back to where it is entered, only the loops nested in it remain.
        entries = {to for node in graph.keys() - body for to in graph[node] if to in body} or {min(body)}
        inside = {node: [to for to in inside[node] if to in body and to not in entries] for node in body}


def _cycles(graph: Graph) -> Iterator[set[int]]:
    """The strongly connected components of more than one node, by Kosaraju's two searches."""
    backward: Graph = {node: [] for node in graph}
    for node, successors in graph.items():
        for successor in successors:
            if successor in graph:
                backward[successor].append(node)
    order, seen = _postorder(graph, graph, set()), set[int]()
    for node in reversed(order):
        if len(component := _postorder(backward, [node], seen)) > 1:
            yield set(component)


def _postorder(graph: Graph, roots: Iterable[int], seen: set[int]) -> list[int]:
    order: list[int] = []
    path: list[int] = []
    pending = [iter(roots)]
    while pending:
        node = next((to for to in pending[-1] if to in graph and to not in seen), None)
        if node is not None:
            seen.add(node)
            path.append(node)
            pending.append(iter(graph[node]))
        else:
            pending.pop()
            if path:
                order.append(path.pop())
    return order
