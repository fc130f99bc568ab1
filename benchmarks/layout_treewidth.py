"""Compares the widths of our elimination orders with known treewidths, and with networkx's.

    python benchmarks/layout_treewidth.py FOLDER

FOLDER holds *.gr.xz from github.com/PACE-challenge/Treewidth-PACE-2017-instances, and
treewidths.csv with the columns name and treewidth.
"""

import argparse
import csv
import lzma
from collections import Counter
from pathlib import Path
from time import process_time

import networkx as nx
from networkx.algorithms.approximation import treewidth_min_degree, treewidth_min_fill_in

from layline.solvers.layout.ordering import eliminate


def _ours(graph: nx.Graph) -> int:
    return max(
        len(around) for _, around in eliminate([2] * (max(graph) + 1), graph.edges, by_fill=True)
    )


METHODS = {
    "layline": _ours,
    "networkx min-fill": lambda graph: treewidth_min_fill_in(graph)[0],
    "networkx min-degree": lambda graph: treewidth_min_degree(graph)[0],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    with (folder / "treewidths.csv").open() as stream:
        known = {row["name"]: int(row["treewidth"]) for row in csv.DictReader(stream)}
    excess = {method: Counter[int]() for method in METHODS}
    seconds = dict.fromkeys(METHODS, 0.0)
    for name, treewidth in known.items():
        with lzma.open(folder / f"{name}.gr.xz", "rt") as stream:
            graph = nx.parse_edgelist((x for x in stream if x[0].isdigit()), nodetype=int)
        for method, width_of in METHODS.items():
            start = process_time()
            excess[method][width_of(graph) - treewidth] += 1
            seconds[method] += process_time() - start
    for method, counts in excess.items():
        assert min(counts) >= 0
        mean = sum(counts.elements()) / len(known)
        print(
            f"{method:20} exact on {counts[0]} of {len(known)}, mean excess {mean:.2f},"
            f" worst {max(counts)}, {seconds[method]:.1f} s"
        )


if __name__ == "__main__":
    main()
