import networkx as nx
import pytest

from layline.solvers.layout.ordering import eliminate


@pytest.mark.parametrize(
    ("graph", "treewidth"),
    [
        (nx.balanced_tree(3, 4), 1),
        (nx.cycle_graph(50), 2),
        (nx.ladder_graph(40), 2),
        (nx.grid_2d_graph(4, 12), 4),
        (nx.complete_graph(30), 29),
    ],
)
def test_orders_reach_known_treewidths(graph, treewidth):
    graph = nx.convert_node_labels_to_integers(graph)
    bags = list(eliminate([2] * len(graph), graph.edges, by_fill=True))
    assert sorted(v for v, _ in bags) == sorted(graph)
    assert max(len(around) for _, around in bags) == treewidth
