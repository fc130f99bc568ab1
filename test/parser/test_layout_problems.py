import gzip
import json

import pytest
from layout_support import random_problem

from layline.errors import LaylineError
from layline.parser.layout_problems import format_problem, read_problem, write_problem
from layline.solvers.layout import solve

CFN = """{"format": "layout-cfn-1", "domains": [2, 2],
"tables": [{"scope": [1], "rows": [[0, 4], [1, 1]]},
           {"scope": [0], "rows": [[0, 2], [1, 9]]}],
"matrices": [[[0, null], [2, 0]]],
"conversions": [{"source": 1, "uses": [0], "matrix": 0}], "optimum": 1}
"""
IOPDDL = """{"problem": {"nodes": {
"intervals": [[0, 5], [3, 8]],
"costs": [[1000000000000000000, 1, 7], [2, 30]],
"usages": [[0, 8, 1], [8, 1]]},
"edges": {"nodes": [[0, 1]], "costs": [[0, 0, 1, 1, 1e18, 1]]},
"usage_limit": 10}}
"""
DUMP = """# objective
total_cost ; 1,000

# operator_costs
a;[i];5
a;[j];1
b;[i];2
b;[j];20

# tensor_layouts
a;[i];x;{0};P
a;[j];x;{1};P
b;[i];x;{0};C
b;[i];x;{0};C
b;[j];x;{1};C

# tensor_transpose_costs
x;{0};{1};100000000000000000
x;{1};{0};3
"""


@pytest.fixture
def read(tmp_path):
    def read(text):
        path = tmp_path / "problem"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_problem(path)

    return read


@pytest.mark.parametrize(
    "save",
    [str, lambda t: "\ufeff" + t.replace("\n", "\r\n\r\n"), lambda t: gzip.compress(t.encode())],
)
@pytest.mark.parametrize(
    ("text", "cost", "assignment"), [(CFN, 5, [0, 1]), (IOPDDL, 32, [1, 1]), (DUMP, 6, [1, 0])]
)
def test_formats(read, save, text, cost, assignment):
    file = read(save(text))
    solution = solve(file.problem)
    assert (solution.cost, file.assignment(solution)) == (cost, assignment)


def test_a_large_cost_with_a_point_is_not_rounded(read):
    problem = read(CFN.replace("[1, 9]", "[1, 9007199254740993.0]")).problem
    assert problem.operators[1].costs[1] == 2**53 + 1


@pytest.mark.parametrize("name", ["p.json", "p.json.gz"])
def test_written_problems_read_back(tmp_path, name):
    problem = random_problem(2, operators=10, limit=0.9)
    write_problem(problem, tmp_path / name)
    again = read_problem(tmp_path / name).problem
    assert format_problem(again) == format_problem(problem)
    assert [op.name for op in again.operators] == [op.name for op in problem.operators]
    assert solve(again, "rule").rows == solve(problem, "rule").rows
    assert json.loads(format_problem(again))["usage_limit"] == problem.usage_limit


@pytest.mark.parametrize(
    ("text", "old", "new", "message"),
    [
        (CFN, "[1, 9]]", "[1, 9]", ":3:50: error: invalid JSON"),
        (CFN, "[1, 9]", "[2, 9]", ":3:45: error: tables[1].rows[1][0] must be a whole number"),
        (CFN, "[1, 9]", "[1, -9]", ":3:48: error: tables[1].rows[1][1] must be a whole number"),
        (CFN, "[1, 9]", "[1, true]", ":3:48: error: tables[1].rows[1][1] must be a whole number"),
        (CFN, "[1, 9]", "[1]", ":3:44: error: tables[1].rows[1] must have 2 entries, not 1"),
        (CFN, '"scope": [0]', '"scope": [1]', "is already a variable of table 0"),
        (CFN, '"domains": [2, 2]', '"domains": [2, 2, 2]', "no table's scope lists"),
        (CFN, '"uses"', '"used"', ':5:17: error: conversions[0] lacks "uses"'),
        (CFN, ", [2, 0]]]", "]]", "must name a matrix of 2 x 2 costs"),
        (CFN, "cfn-1", "cfn-2", ':1:12: error: format must be "layout-cfn-1"'),
        (CFN, '"optimum"', '"usageLimit"', 'usageLimit is not a known key; write "usage_limit"'),
        (CFN, "9]]}", '9]], "usage": [1, 2], "interval": [0, 1]}', 'but lacks "usages"'),
        (CFN, "9]]}", '9]], "usages": [1, 2], "interval": [2, 1]}', "ends before it starts"),
        (IOPDDL, "usage_limit", "usage-limit", ":6:16: error: problem.usage-limit is not a known"),
        (IOPDDL, "1e18, 1", "1", ":5:40: error: problem.edges.costs[0] must have 6 entries"),
        (IOPDDL, "[[0, 1]]", "[[0, 2]]", "nodes[0][1] must be a whole number from 0 to 1"),
        (IOPDDL, "10}}", '"10"}}', ":6:16: error: problem.usage_limit must be a whole number"),
        (DUMP, "b;[j];20", "b;[j];2.5", ":8:7: error: a cost must be a whole number"),
        (DUMP, "b;[j];20", "b;[i];20", ":8:1: error: line 7 gives this another cost"),
        (DUMP, "b;[j];20", "b;20", ":8:1: error: expected operator;configuration;cost"),
        (DUMP, "{1};C", "{1};X", ":15:13: error: expected P (producer) or C (consumer)"),
        (DUMP, "{1};C", "{1};P", "x is already produced by a"),
        (DUMP, "b;[j];x;{1};C", "", ":8:3: error: this configuration gives x no layout"),
        (DUMP, "b;[j];x", "c;[j];x", "has no line for c;[j]"),
        (DUMP[: DUMP.index("# tensor_t")], "", "", "'# tensor_transpose_costs' is missing"),
        ("", "", "", ":1:1: error: expected layout-cfn-1 or IOPDDL JSON"),
        ("[]", "", "", ":1:1: error: the file must be an object"),
        ("[" * 100_000, "", "", "nested too deeply"),
        (b"\x1f\x8b\x08", b"", b"", "cannot read"),
        (b"\n\xff", b"", b"", ":2: error: the file is not UTF-8 text"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_malformed_files(read, text, old, new, message):
    with pytest.raises(LaylineError) as raised:
        read(text.replace(old, new))
    assert message in str(raised.value)
