import json

import pytest

from layline.errors import LaylineError
from layline.parser.allocation_problems import format_csv, read_problem
from layline.solvers.allocation import Buffer, Gap, Problem

CLEAN = "id,lower,upper,size\na,0,3,4\nb,2,9,5000000000\n"


@pytest.fixture
def read(tmp_path):
    def read(text, pool=None):
        (tmp_path / "problem").write_bytes(text.encode())
        return read_problem(tmp_path / "problem", pool)

    return read


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        CLEAN.replace("\n", ",,\n"),
        CLEAN.replace("\n", "\n\n,,,\n"),
        CLEAN.replace(",4", ",4.0"),
        "Buffers, by size\n\n" + CLEAN + "\nSome notes\nand more\n",
        '"Size","Buffer ID",Begin,UPPER,owner\n4,"a",0,3,x\n5000000000,b,2,9,"y,z"',
        "buffer,start,end,size\na,0,2,4\nb,2,8,5000000000\n",
    ],
)
def test_spellings_of_one_table(read, text):
    file = read(text)
    assert file.problem == Problem([Buffer(0, 3, 4), Buffer(2, 9, 5_000_000_000)])
    assert [row.id for row in file.rows] == ["a", "b"]


def test_optional_columns_are_read_and_written(read):
    file = read(
        "id,start,end,size,offset,gaps,hint,alignment,bank\n"
        'a,0,9,8,16,1-2 5-6@2:4,7,4,\n"x,y",0,0,1,,,-1,,2\n'
    )
    assert file.problem.buffers == [
        Buffer(0, 10, 8, 4, 16, (Gap(1, 3), Gap(5, 7, (2, 4)))),
        Buffer(0, 1, 1, bank=2),
    ]
    assert format_csv(file.rows, [16, 64]) == (
        "id,lower,upper,size,alignment,hint,gaps,bank,offset\n"
        'a,0,10,8,4,7,1-3 5-7@2:4,,16\n"x,y",0,1,1,1,-1,,2,64\n'
    )


def test_rows_with_one_id_are_different_buffers(read):
    assert len(read(CLEAN.replace("b,", "a,")).problem.buffers) == 2


@pytest.mark.parametrize(
    ("text", "line", "message"),
    [
        ("", 1, "lacks id, lower, upper, size"),
        ("title\nid,lower,size\n", 2, "lacks upper"),
        ("id,lower,upper,end,size\n", 1, "two columns give the upper"),
        ("id,lower,upper,size,align\n", 1, "call it 'alignment'"),
        ("id,lower,upper,size,Alignment (bytes)\n", 1, "call it 'alignment'"),
        ("id,lower,upper,size,pinned_offset\n", 1, "call it 'offset'"),
        ('id,lower,upper,size,note\na,0,3,4,"x\nb,0,3,4,y', 2, "never closed"),
        ('id,lower,upper,size,"note\na,0,3,4,x\n', 1, "never closed"),
        (CLEAN + "\nc; 1; 2; 3\n", 5, "1 fields"),
        (CLEAN + "c,1,2\n", 4, "3 fields"),
        (CLEAN + "\nc;1;2;3\n", 5, "1 fields"),
        (CLEAN + "c,1,2,1,024\n", 4, "5 fields"),
        (CLEAN.replace("\n", ",\n") + "c,1,2,1,024\n", 4, "no heading"),
        (CLEAN + "c,1,2,1.000\n", 4, "size is '1.000'"),
        (CLEAN + "c,1,2,5E+09\n", 4, "plain digits"),
        (CLEAN + "Total,2,12,5000000004\n", 4, "adds up the others"),
        (CLEAN + "c,,2,1\n", 4, "lower is empty"),
        (CLEAN + "c,3,2,1\n", 4, "buffer 'c': its lifetime ends"),
        (CLEAN + f"c,1,2,{1 << 64}\n", 4, "limit"),
        ("id,lower,upper,size,gaps\na,0,5,1,1..2\n", 2, "the gap '1..2'"),
    ],
)
def test_mistakes_name_their_line(read, text, line, message):
    with pytest.raises(LaylineError, match=message) as error:
        read(text)
    assert error.value.location.line == line


def capture(**constraints):
    def buffer(id, size, pool, *intervals):
        live = [{"lower": lower, "upper": upper} for lower, upper in intervals]
        return {
            "id": id,
            "size": size,
            "alignment": 32,
            "allowed_pools": [pool],
            "live_intervals": live,
        }

    buffers = [buffer(7, 64, 1, (6, 9), (0, 2)), buffer(3, 96, 1, (2, 4)), buffer(5, 8, 1, (0, 9))]
    pools = [
        {"id": 1, "name": "Vec", "capacity": 512, "reserved_ranges": [{"begin": 0, "end": 32}]},
        {"id": 2, "name": "Mat", "capacity": None, "reserved_ranges": []},
    ]
    problem = {"buffers": buffers, "pools": pools, "constraints": constraints}
    return {"schema_version": 1, "problem": problem}


def test_a_capture_has_gaps_separations_and_pins(read):
    pin = {"buffer": 5, "pool": 1, "offset": 64, "exclusive_for_all_time": True}
    file = read(
        json.dumps(capture(separations=[{"first": 7, "second": 3}], pinned_allocations=[pin]))
    )
    buffers = [Buffer(0, 9, 64, 32, gaps=(Gap(2, 6),)), Buffer(2, 4, 96, 32)]
    buffers.append(Buffer(0, 9, 8, 32, offset=64))
    assert file.problem == Problem(buffers, 512, [(0, 32)], separations=[(0, 1), (2, 0), (2, 1)])
    assert [row.id for row in file.rows] == ["7", "3", "5"]


def test_colocated_buffers_become_one(read):
    file = read(json.dumps(capture(colocations=[{"first": 7, "second": 3}])))
    assert file.problem.buffers[0] == Buffer(0, 9, 96, 32, gaps=(Gap(4, 6),))
    assert [row.slot for row in file.rows] == [0, 0, 1]


def test_one_pool_of_several_is_chosen(read):
    document = capture()
    document["problem"]["buffers"][2]["allowed_pools"] = [2]
    with pytest.raises(LaylineError, match="needs --pool, one of: Vec, Mat"):
        read(json.dumps(document))
    assert read(json.dumps(document), "Mat").problem == Problem(
        [Buffer(0, 9, 8, 32)], None, [], None, []
    )


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"id": 3', '"id": 7', r"buffers\[1\].id repeats"),
        ('"size": 96', '"size": "96"', "size must be a whole number"),
        ('"upper": 4', '"upper": 1', "upper must be a whole number from 2"),
        ('"second": 3', '"second": 4', "id 4, which is not defined"),
        ('"second": 3', '"second": 7', "have one offset"),
        ("separations", "temporal_exclusions", "not supported"),
        ("separations", "separation", "not a known kind"),
        ('"allowed_pools": [1]', '"allowed_pools": [1, 2]', "must name one pool"),
        ('"schema_version": 1', '"schema_version": 2', "must be 1"),
    ],
)
def test_mistakes_in_a_capture(read, old, new, message):
    text = json.dumps(capture(separations=[{"first": 7, "second": 3}]))
    with pytest.raises(LaylineError, match=message):
        read(text.replace(old, new))
