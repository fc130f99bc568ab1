import random

import numpy as np
import pytest
from support import apply_passes, assert_close, assert_same_results, evaluate, to_text

from layline import LaylineError
from layline.dialects import memory

PLAN = "layline-plan-memory"
HELPERS = """
func.func private @mix(%from: !t, %to: !t) {
  linalg.generic {indexing_maps = [affine_map<(i) -> (i)>, affine_map<(i) -> (i)>],
      iterator_types = ["parallel"]} ins(%from : !t) outs(%to : !t) {
  ^bb0(%in: f32, %out: f32):
    %bent = math.sin %out : f32
    %r = arith.subf %bent, %in : f32
    linalg.yield %r : f32
  }
  func.return
}
func.func private @second(%a: !t, %b: !t) -> !t {
  func.return %b : !t
}
"""


class RandomProgram:
    """Buffers that pass through views, calls, branches and loops. All of them reach the result."""

    def __init__(self, seed, dynamic):
        self.rng, self.dynamic, self.count = random.Random(seed), dynamic, 0
        self.lines = []
        self.block(["%x"], depth=0, length=9)

    def name(self):
        self.count += 1
        return f"%v{self.count}"

    def pick(self, visible):
        return self.rng.choice(visible[-self.rng.choice([1, 2, 4]) :])

    def block(self, visible, depth, length=3):
        visible = list(visible)
        for _ in range(length):
            steps = [self.allocate, self.allocate, self.allocate, self.alias]
            steps += [self.branch, self.loop] if depth < 2 else []
            visible.append(self.rng.choice(steps)(visible, depth))
            self.lines.append(f"func.call @mix({self.pick(visible)}, %result) : (!t, !t) -> ()")
        return self.pick(visible)

    def allocate(self, visible, depth):
        name, source = self.name(), self.pick(visible)
        self.lines += [
            f"{name} = memref.alloc({'%n' if self.dynamic else ''}) : !t",
            f'"memref.copy"(%result, {name}) : (!t, !t) -> ()',
            f"func.call @mix({source}, {name}) : (!t, !t) -> ()",
        ]
        return name

    def alias(self, visible, depth):
        name, a, b = self.name(), self.pick(visible), self.pick(visible)
        forms = [
            f"arith.select %flag, {a}, {b} : !t",
            f"func.call @second({a}, {b}) : (!t, !t) -> !t",
            f'"memref.cast"({a}) : (!t) -> !t',
        ]
        self.lines.append(f"{name} = {self.rng.choice(forms)}")
        return name

    def branch(self, visible, depth):
        name = self.name()
        self.lines.append(f"{name} = scf.if %flag -> (!t) {{")
        for ending in ("} else {", "}"):
            self.lines += [f"scf.yield {self.block(visible, depth + 1)} : !t", ending]
        return name

    def loop(self, visible, depth):
        name, carried = self.name(), self.name()
        self.lines.append(
            f"{name} = scf.for {self.name()} = %c0 to %c2 step %c1 "
            f"iter_args({carried} = {self.pick(visible)}) -> (!t) {{"
        )
        self.lines += [f"scf.yield {self.block([*visible, carried], depth + 1)} : !t", "}"]
        return name

    def __str__(self):
        return "\n".join(
            [
                f"!t = memref<{'?' if self.dynamic else 20}xf32>",
                HELPERS,
                "func.func @main(%x: !t, %flag: i1) -> !t {",
                *(f"%c{n} = arith.constant {n} : index" for n in range(3)),
                '%n = "memref.dim"(%x, %c0) : (!t, index) -> index',
                f"%result = memref.alloc({'%n' if self.dynamic else ''}) : !t",
                '"memref.copy"(%x, %result) : (!t, !t) -> ()',
                *self.lines,
                "func.return %result : !t\n}",
            ]
        )


def count(module, kind):
    return sum(isinstance(op, kind) for op in module.walk())


@pytest.mark.parametrize("seed", range(16))
def test_random_programs_keep_their_results(seed):
    original = apply_passes(str(RandomProgram(seed, dynamic=seed % 2)), [])
    planned = apply_passes(original, f"{PLAN},cse,canonicalize")
    assert count(planned, memory.BufferOp) > 0
    assert count(planned, memory.ArenaOp) == 1
    for flag, size in ((False, 20), (True, 300 if seed % 2 else 20)):
        inputs = [np.linspace(-1, 1, size, dtype=np.float32), flag]
        np.testing.assert_array_equal(evaluate(planned, inputs), evaluate(original, inputs))


def chain(length, shape="?", attributes=""):
    """Each buffer is made from the two before it."""
    sizes = "%n" if shape == "?" else ""
    lines = [f"!t = memref<{shape}xf32>", HELPERS, "func.func @main(%b0: !t, %b1: !t) -> !t {"]
    lines += [
        "%c0 = arith.constant 0 : index",
        '%n = "memref.dim"(%b0, %c0) : (!t, index) -> index',
    ]
    for i in range(2, length):
        lines += [
            f"%b{i} = memref.alloc({sizes}) {attributes if i < length - 1 else ''} : !t",
            f'"memref.copy"(%b{i - 1}, %b{i}) : (!t, !t) -> ()',
            f"func.call @mix(%b{i - 2}, %b{i}) : (!t, !t) -> ()",
        ]
    return "\n".join([*lines, f"func.return %b{length - 1} : !t\n}}"])


def vectors(size):
    return list(np.random.default_rng(0).standard_normal((2, size), np.float32))


def arena_bytes(module):
    return [op.arena.type.get_shape()[0] for op in module.walk() if isinstance(op, memory.ArenaOp)]


@pytest.mark.parametrize("strategy", ["auto", "greedy", "telamalloc"])
def test_the_arena_is_as_small_as_the_buffers_alive_at_once(strategy):
    planned = assert_same_results(chain(12, 32), f"{PLAN}{{strategy={strategy}}}", vectors(32))
    assert arena_bytes(planned) == [3 * 128]


@pytest.mark.parametrize("shape", ["?", 32])
def test_buffers_kept_apart_share_nothing(shape):
    text = chain(8, shape, '{memory.apart = "all"}')
    planned = assert_same_results(text, PLAN, vectors(32))
    assert len({op.offset for op in planned.walk() if isinstance(op, memory.BufferOp)}) == 5


def test_offset_arithmetic_does_not_grow_with_equal_buffers():
    def arithmetic(length):
        planned = apply_passes(chain(length), PLAN)
        return sum(op.dialect_name() == "arith" for op in planned.walk())

    assert arithmetic(80) <= 2 * arithmetic(20)


def test_a_capacity_is_checked_on_each_call():
    planned = assert_same_results(chain(8), f"{PLAN}{{capacity=384}}", vectors(32))
    with pytest.raises(LaylineError, match="exceed the capacity of @default, 384 bytes"):
        evaluate(planned, vectors(33))


def test_an_overlap_gives_wrong_numbers():
    original = apply_passes(chain(8), [])
    planned = apply_passes(original, PLAN)
    first, second, *_ = (op for op in planned.walk() if isinstance(op, memory.BufferOp))
    second.set_operands(first.operands)
    second.properties = dict(first.properties)
    with pytest.raises(AssertionError):
        assert_close(evaluate(planned, vectors(8)), evaluate(original, vectors(8)))


SPILLING = """
memory.space @dram
memory.space @l2 capacity 64 spill @dram
memory.space @l1 capacity 64 spill @l2
!t = memref<16xf32, @l1>
func.func @main(%x: memref<16xf32>) -> memref<16xf32> {
  %a = memref.alloc() : !t
  %b = memref.alloc() : !t
  %c = memref.alloc() : !t
  %result = memref.alloc() : memref<16xf32>
  "memref.copy"(%x, %a) : (memref<16xf32>, !t) -> ()
  linalg.mul ins(%a, %a : !t, !t) outs(%b : !t)
  linalg.add ins(%a, %b : !t, !t) outs(%c : !t)
  %low = memref.subview %c[0] [8] [1] : !t to memref<8xf32, strided<[1]>, @l1>
  %high = memref.subview %b[8] [8] [1] : !t to memref<8xf32, strided<[1], offset: 8>, @l1>
  "memref.copy"(%high, %low)
      : (memref<8xf32, strided<[1], offset: 8>, @l1>, memref<8xf32, strided<[1]>, @l1>) -> ()
  "memref.copy"(%c, %result) : (!t, memref<16xf32>) -> ()
  func.return %result : memref<16xf32>
}"""


def test_spills_cascade_through_the_spaces():
    planned = assert_same_results(SPILLING, PLAN, vectors(16)[:1])
    arenas = [op for op in planned.walk() if isinstance(op, memory.ArenaOp)]
    assert {op.space.name: len(op.placed()) for op in arenas} == {"l1": 1, "l2": 1, "dram": 1}
    assert to_text(apply_passes(planned, PLAN)) == to_text(planned)


def test_representative_shapes_decide_the_stacking_order():
    text = """
    func.func @main(%x: memref<?xf32>) {
      %c0 = arith.constant 0 : index
      %n = "memref.dim"(%x, %c0) : (memref<?xf32>, index) -> index
      %fixed = memref.alloc() : memref<64xf32>
      %varying = memref.alloc(%n) : memref<?xf32>
      %element = memref.load %fixed[%c0] : memref<64xf32>
      memref.store %element, %varying[%c0] : memref<?xf32>
      memref.store %element, %fixed[%c0] : memref<64xf32>
      func.return
    }"""

    def lowest(size):
        ops = apply_passes(text, f'{PLAN}{{shapes="arg0={size}"}}').walk()
        (buffer,) = (op for op in ops if isinstance(op, memory.BufferOp) and op.offset == 0)
        return buffer.result.name_hint

    assert (lowest(2), lowest(2000)) == ("fixed", "varying")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("strategy=best", "unknown strategy 'best'"),
        ("capacity=-1", "capacity -1 is negative"),
        ("alignment=3", "not a power of two"),
        ('shapes="arg0:4"', "write it like arg0=4x128"),
    ],
)
def test_wrong_options(options, message):
    with pytest.raises(LaylineError, match=message):
        apply_passes(chain(4), f"{PLAN}{{{options}}}")
