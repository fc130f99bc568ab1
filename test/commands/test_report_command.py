import html
import json
import os
import re
import shutil
import subprocess
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from support import MODELS
from xdsl.dialects import test
from xdsl.dialects.builtin import NameLoc, StringAttr

from layline.cli import main
from layline.dialects.layout import Layout
from layline.report.dataflow import Node, Tensor
from layline.report.times import read_times
from layline.transforms.target.timeline import Span, Timeline

pytest.importorskip("matplotlib")
pytest.importorskip("pygraphviz")

EXAMPLES = Path(__file__).parents[2] / "examples"
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
HOSTILE = "</title></svg><script>alert(1)</script><img src=x onerror=alert(2)>$\\frac$&amp;"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.path, self.text, self.elements = path, path.read_text(encoding="utf-8"), []
        self.feed(self.text)

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def section(self, name):
        return re.search(f'<section id="{name}">(.*?)</section>', self.text, re.DOTALL)[1]

    def rows(self, name):
        rows = re.findall("<tr.*?</tr>", self.section(name), re.DOTALL)
        cells = (re.findall("<td.*?>(.*?)</td>", row, re.DOTALL) for row in rows)
        return [
            [html.unescape(re.sub("<.*?>", "", c)).strip() for c in row] for row in cells if row
        ]

    def check(self):
        """Every link leads to one place on the page, and nothing is fetched or run."""
        ids = [attributes["id"] for _, attributes in self.elements if "id" in attributes]
        for tag, attributes in self.elements:
            assert tag not in ("script", "link", "iframe", "img")
            assert not any(name == "src" or name.startswith("on") for name in attributes)
            if link := attributes.get("href") or attributes.get("xlink:href"):
                assert link == "#closed" or (link[0] == "#" and link[1:] in ids), link
                assert tag != "a" or ids.count(link[1:]) <= 1
                assert "target" not in attributes
        return self


def report(folder, *arguments):
    assert main(["report", *map(str, arguments), "-o", str(folder / "page.html")]) == 0
    return Page(folder / "page.html").check()


def number(text):
    return float(re.sub(r"[^\d.]", "", text))


@pytest.fixture(scope="module")
def resnet(tmp_path_factory):
    return report(tmp_path_factory.mktemp("report"), MODELS / "resnet_stack.mlir", "--layout=rule")


def test_the_graph_shows_layouts_and_leads_to_source_lines(resnet):
    graph = resnet.section("graph")
    assert "(d0, d2, d3, d1)" in graph
    stated = re.search(r"<dt>conversions</dt><dd>(\d+)", resnet.text)[1]
    assert graph.count('<a class="conversion"') == int(stated) > 0
    lines = (MODELS / "resnet_stack.mlir").read_text().split("\n")
    quoted = resnet.rows("source")
    assert any("linalg.conv_2d" in text and ops for _, ops, text in quoted)
    assert all(
        lines[int(line) - 1].strip().startswith(text.rstrip("…")) for line, _, text in quoted
    )


def test_strategies_are_measured_against_the_optimum(resnet):
    rows = {
        name: (number(cost), number(gap)) for name, cost, _, gap, _ in resnet.rows("strategies")
    }
    assert list(rows) == ["optimal", "dp", "maxsat", "greedy", "local", "rule (used)"]
    best = rows["optimal"][0]
    for cost, gap in rows.values():
        assert gap == pytest.approx(100 * (cost / best - 1), abs=0.06)
    assert rows["rule (used)"][0] > best


def test_the_ops_account_for_the_whole_cost_and_time(resnet):
    rows = resnet.rows("times")
    assert sum(number(row[3]) for row in rows) == pytest.approx(
        number(resnet.rows("strategies")[-1][1]), abs=len(rows)
    )
    assert sum(number(row[-1]) for row in rows) == pytest.approx(100, abs=0.05 * len(rows))
    assert "Work of no one op" not in resnet.text


def test_the_memory_map_reaches_the_peak(resnet):
    peak = re.search(r"<dt>peak memory</dt><dd>(.*?)<", resnet.text)[1]
    assert f"default: peak {peak}" in resnet.section("memory")
    assert "#op-" in resnet.section("memory")


def test_overlapping_ops_share_the_time():
    first, second = test.TestOp(), test.TestOp()
    for n, op in enumerate((first, second)):
        op.location = NameLoc(StringAttr(f"layline.report.{n}"), op.location)
    spans = [Span("a", first, 0, 4), Span("b", second, 1, 5), Span("a", first, 4, 1)]
    times = read_times([Timeline("cycles", [*spans, Span("a", None, 8, 2)])], [])
    assert times.actual == {0: 5, 1: 1, None: 4}
    assert [(track.name, len(track.bars), track.busy) for track in times.tracks] == [
        ("a", 2, 0.7),
        ("b", 1, 0.5),
    ]


@pytest.mark.parametrize(
    ("options", "track", "space"),
    [
        (["--target=trainium", "--shape=arg0=32x256"], "tensor (", "sbuf: peak"),
        (["--target=pim", "--shape=arg0=1x256", "--layout=rule"], "device (", "each bank: peak"),
    ],
)
def test_simulated_targets(tmp_path, options, track, space):
    page = report(tmp_path, EXAMPLES / "classifier.mlir", *options)
    total = number(re.search(r"<dt>simulated time</dt><dd>(.*?)<", page.text)[1])
    rows = page.rows("times")
    assert sum(number(row[-3]) for row in rows) == pytest.approx(total, abs=len(rows))
    assert track in page.section("timeline")
    assert space in page.section("memory")


def test_padding_that_a_mask_saves(tmp_path):
    data = MODELS / "bert_dynamic.2.npz"
    page = report(tmp_path, MODELS / "bert_dynamic.mlir", "--inputs", data, "--mask", 1)
    mask = np.load(data)["arg1"] != 0
    positions, pairs = ([number(cell) for cell in row[1:3]] for row in page.rows("padding"))
    assert positions == [mask.size, mask.sum()] and not mask.all()
    assert pairs == [mask.size * mask.shape[1], (mask.sum(axis=1) ** 2).sum()]


def test_padding_that_ragged_tensors_save(tmp_path):
    np.savez(tmp_path / "in.npz", arg0=np.array([1, 3]), arg1=np.ones(8 * 10, np.float32))
    page = report(tmp_path, EXAMPLES / "ragged_softmax.lay", "--inputs", tmp_path / "in.npz")
    assert [row[1:3] for row in page.rows("padding")] == [["18", "10"]]


@pytest.mark.parametrize("options", [("--machine", "rvv"), ("--target", "trainium")])
def test_another_machine_gets_predictions(tmp_path, options):
    page = report(tmp_path, EXAMPLES / "classifier.mlir", *options, "--no-run")
    assert "Nothing was timed" in page.section("times") and page.rows("times")


def test_a_model_without_ops(tmp_path):
    (tmp_path / "empty.mlir").write_text("func.func @main() {\n  return\n}")
    assert "return" in report(tmp_path, tmp_path / "empty.mlir").section("graph")


@pytest.fixture(scope="module")
def hostile(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hostile")
    symbol = '"' + HOSTILE.replace("\\", "\\\\") + '\\00"'
    text = (EXAMPLES / "classifier.mlir").read_text().replace("@main", f"@{symbol}")
    model = folder / '<b onclick="x">&\'.mlir'
    model.write_text(
        text.replace("%hidden = linalg.generic", f"%hidden = linalg.generic // {HOSTILE}")
    )
    return report(folder, model)


def test_hostile_names_stay_text(hostile):
    shown = html.unescape(re.search("<h1>(.*)</h1>", hostile.text)[1])
    assert HOSTILE in shown and '<b onclick="x">&\'.mlir' in shown
    assert any(HOSTILE in text for _, _, text in hostile.rows("source"))


PROBE = """<body><iframe src="page.html" width="1200" height="800"></iframe><script>
onload = () => {
  const page = frames[0].document, panel = page.querySelector("#op-0");
  const facts = [page.title, page.querySelectorAll("script, img, b[onclick]").length];
  const charts = [...page.querySelectorAll("svg")];
  facts.push(charts.length >= 4 && charts.every(svg => svg.getBoundingClientRect().height > 50));
  facts.push([...page.querySelectorAll(".graph a")].every(node => {
    const room = node.querySelector("rect").getBBox().width;
    return [...node.querySelectorAll("text")].every(text => text.getBBox().width <= room);
  }));
  facts.push(page.documentElement.scrollWidth <= 1200, panel.offsetHeight);
  frames[0].onhashchange = () => {
    facts.push(panel.offsetHeight > 0, panel.textContent.includes("linalg.matmul"));
    document.body.textContent = JSON.stringify(facts);
  };
  page.querySelector("#node-0").dispatchEvent(new MouseEvent("click", {bubbles: true}));
};
</script>"""


@pytest.mark.skipif(CHROMIUM is None, reason="needs Chromium")
def test_in_a_browser(hostile, tmp_path):
    (probe := hostile.path.with_name("probe.html")).write_text(PROBE)
    flags = [
        *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
        *("--disable-background-networking", "--disable-component-update"),
        *("--allow-file-access-from-files", "--virtual-time-budget=5000", "--dump-dom"),
        *["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0),
    ]
    command = [CHROMIUM, *flags, f"--user-data-dir={tmp_path}", probe.as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    title, *facts = json.loads(html.unescape(re.search("<body>(.*)</body>", dom, re.DOTALL)[1]))
    assert HOSTILE in title
    assert facts == [0, True, True, True, 0, True, True]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--target", "reference"], "there is no choice of layouts to report"),
        (["--time-limit", "0"], "--time-limit must be a positive number"),
        (["--inputs", "missing.npz"], "missing.npz: error"),
    ],
)
def test_mistakes_leave_the_output_alone(tmp_path, capsys, options, message):
    (output := tmp_path / "page.html").write_text("before")
    assert main(["report", str(EXAMPLES / "classifier.mlir"), "-o", str(output), *options]) == 1
    assert message in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == [output] and output.read_text() == "before"


def test_the_model_is_not_overwritten(tmp_path, capsys):
    model = shutil.copy(EXAMPLES / "classifier.mlir", tmp_path)
    assert main(["report", model, "-o", model]) == 1
    assert "would be overwritten" in capsys.readouterr().err


def test_allocate_draws_its_packing(tmp_path, capsys):
    problem, name = tmp_path / "buffers.csv", "<script>$x^$\x01"
    problem.write_text(f"id,lower,upper,size\n{name},0,3,4\nb,3,9,4\nc,0,9,8\n")

    def draw(file):
        return main(["allocate", str(problem), "--capacity=12", "--draw", str(tmp_path / file)])

    assert draw("packing.svg") == draw("packing.PNG") == 0
    texts = [
        each.text for each in ElementTree.parse(tmp_path / "packing.svg").iterfind(".//{*}text")
    ]
    assert {"<script>$x^$\ufffd", "b", "c", "buffers.csv: peak 12 bytes of 12 bytes"} <= set(texts)
    assert (tmp_path / "packing.PNG").read_bytes().startswith(b"\x89PNG")
    assert draw("packing.txt") == 1
    assert "--draw needs a name ending in" in capsys.readouterr().err


def test_a_long_function_is_drawn_in_parts():
    from layline.report.graph import draw_graph

    def reading(number):
        return [Tensor("4 f32", Layout.row_major(1), 16, 16, origin) for origin in {0, number - 1}]

    nodes = [Node(n, "op", "compute", [], None, reading(n) if n else [], [], 0) for n in range(105)]
    first, second = draw_graph(nodes)
    stand_ins = [box.node for box in first.boxes if box.role == "input"]
    assert len(first.boxes) - len(stand_ins) == 100 and set(stand_ins) == {0}
    assert sorted(box.node for box in second.boxes) == [0, *range(99, 105)]
    assert len(second.edges) == 10
