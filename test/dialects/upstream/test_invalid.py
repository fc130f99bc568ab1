"""Each rule that the corrections add, with an op that breaks it."""

import pytest

import layline

T23, T32, T2, T3 = (f"tensor<{shape}xf32>" for shape in ("2x3", "3x2", "2", "3"))
ARGUMENTS = (
    f"%a: {T23}, %b: {T32}, %u: {T2}, %v: {T3}, %d: tensor<?x3xf32>, %k: tensor<2xi32>,"
    " %p: tensor<2x2x2xf32>, %f: f32, %i: i32, %n: index, %t: i1,"
    " %m: memref<2xf32>, %c: tensor<2xcomplex<f32>>"
)


def generic(maps, ins=f"%u : {T2}", body="linalg.yield %x : f32", result=T2, loops='"parallel"'):
    listed = ", ".join(f"affine_map<{map}>" for map in maps.split(";"))
    return (
        f"linalg.generic {{indexing_maps = [{listed}], iterator_types = [{loops}]}} ins({ins})"
        f" outs(%u : {T2}) {{ ^bb0(%x: f32, %y: f32): {body} }} -> {result}"
    )


def pad(amounts, result, body="^bb0(%x: index): tensor.yield %f : f32"):
    return f"tensor.pad %u {amounts} {{ {body} }} : {T2} to {result}"


def pack(tiling, padding="padding_value(%f : f32)"):
    return f"linalg.pack %a {padding} {tiling} into %p : {T23} -> tensor<2x2x2xf32>"


def scan(dimension, outs=f"%a, %u : {T23}, {T2}", results=f"{T23}, {T2}"):
    return (
        f"tm_tensor.scan dimension({dimension}) inclusive(true) ins(%a : {T23}) outs({outs})"
        f" {{ ^bb0(%x: f32, %y: f32): tm_tensor.yield %x : f32 }} -> {results}"
    )


def gather(dims, result):
    return f"tensor.gather %a[%k] gather_dims({dims}) : ({T23}, tensor<2xi32>) -> {result}"


def body_op(text):
    return generic(SAME, body=f"{text} linalg.yield %x : f32")


SAME = "(d) -> (d); (d) -> (d)"
CONVOLUTION = "ins(%p, %p : tensor<2x2x2xf32>, tensor<2x2x2xf32>) outs(%p : tensor<2x2x2xf32>)"
I2 = "tensor<2xi32>"
REGION = "({ ^bb0(%x: f32, %y: f32): linalg.yield %x : f32 })"
CASES = [
    (generic("(d) -> (d)"), "has 2 operands but 1 indexing maps"),
    (generic("(d)[s] -> (d); (d) -> (d)"), "indexing map 0 has symbols"),
    (generic("(d, e) -> (d); (d) -> (d)"), "indexing map 0 must have 1 dims"),
    (generic("(d) -> (d, d); (d) -> (d)"), "operand 0 has rank 1"),
    (generic("(d) -> (d + 1); (d) -> (d)"), "indices 1 to 2 fall outside"),
    (generic("(d) -> (d - 1); (d) -> (d)"), "indices -1 to 0 fall outside"),
    (generic("(d) -> ((d + 2) mod 3); (d) -> (d)"), "indices 0 to 2 fall outside"),
    (generic("(d) -> (0); (d) -> (0)"), "loop d0 has no extent"),
    (generic(SAME, ins=f"%v : {T3}"), "has size 2, but loop d0 runs 3 times"),
    (generic(SAME, ins="%k : tensor<2xi32>"), "body must take (i32, f32)"),
    (generic(SAME, body="linalg.yield %i : i32"), "body must yield (f32), not (i32)"),
    (generic(SAME, body="tensor.yield %x : f32"), "instead of linalg.yield"),
    (generic(SAME, body="%z = arith.negf %x : f32"), "ends without a terminator"),
    (generic(SAME, body="%z = linalg.index 1 : index linalg.yield %x : f32"), "names no loop"),
    (generic(SAME, result=T3), "results must have the types of outs"),
    ("linalg.index 0 : index", "must be in a linalg op"),
    (f"linalg.matmul ins(%a : {T23}) outs(%a : {T23}) -> {T23}", "takes 2 ins and 1 outs"),
    (f"linalg.matvec ins(%d, %u : tensor<?x3xf32>, {T2}) outs(%u : {T2}) -> {T2}", "runs 3 times"),
    (f"linalg.contract ins(%u, %u : {T2}, {T2}) outs(%u : {T2}) -> {T2}", "needs indexing_maps"),
    (f"linalg.elementwise ins(%u : {T2}) outs(%u : {T2}) -> {T2}", "needs a kind"),
    (f"linalg.conv_1d_nwc_wcf {{strides = dense<0> : tensor<1xi64>}} {CONVOLUTION}", "positive"),
    (f"linalg.conv_1d_nwc_wcf {{strides = dense<1> : tensor<2xi64>}} {CONVOLUTION}", "1 strides"),
    (f"linalg.add {{strides = dense<1> : tensor<1xi64>}} {CONVOLUTION}", "takes no 'strides'"),
    ("linalg.exp ins(%k : tensor<2xi32>) outs(%k : tensor<2xi32>)", "'exp' is not defined on i32"),
    (f"linalg.transpose ins(%a : {T23}) outs(%b : {T32}) permutation = [-1, 0]", "not permute"),
    (f"linalg.broadcast ins(%u : {T2}) outs(%a : {T23}) dimensions = [2]", "must be distinct"),
    (f"linalg.reduce {{ arith.addf }} ins(%a : {T23}) outs(%u : {T2}) dimensions = [0]", "runs 3"),
    (f"linalg.map {{ math.exp }} ins(%v : {T3}) outs(%u : {T2})", "runs 3 times"),
    (f"linalg.softmax dimension(1) ins(%u : {T2}) outs(%u : {T2}) -> {T2}", "below the rank"),
    (f"linalg.softmax dimension(0) ins(%v : {T3}) outs(%u : {T2}) -> {T2}", "differ in shape"),
    (pack("inner_dims_pos = [1] inner_tiles = [2]", ""), "needs a padding_value"),
    (pack("inner_dims_pos = [1] inner_tiles = [3]"), "is not the packed shape"),
    (pack("inner_dims_pos = [1] inner_tiles = [0]"), "tile sizes must be positive"),
    (pack("inner_dims_pos = [2] inner_tiles = [2]"), "inner_dims_pos must name"),
    (pack("outer_dims_perm = [0, 0] inner_dims_pos = [1] inner_tiles = [2]"), "not a permutation"),
    (scan(0), "second output must lack only the dimension"),
    (scan(1, f"%a : {T23}", T23), "takes 1 ins and 2 outs"),
    (f"tensor.collapse_shape %a [[0, 1]] : {T23} into tensor<5xf32>", "hold 6 values, not 5"),
    (f"tensor.collapse_shape %a [[0]] : {T23} into {T2}", "must list dimensions 0 to 1"),
    (f"tensor.collapse_shape %a [[0, 1]] : {T23} into {T23}", "needs 2 groups"),
    (f"tensor.collapse_shape %a [] : {T23} into tensor<f32>", "only dimensions of size 1"),
    (f"tensor.collapse_shape %a [[0, 1]] : {T23} into tensor<6xi32>", "the element type"),
    (f'tensor.cast %u : {T2} to tensor<2xf32, "e">', "cannot change the encoding"),
    (f"tensor.expand_shape %u [[0, 1]] output_shape [1, 2] : {T2} into tensor<2x1xf32>", "match"),
    (f"tensor.extract_slice %v[2] [2] [1] : {T3} to {T2}", "indices 2 to 3 fall outside"),
    (f"tensor.extract_slice %v[-1] [2] [1] : {T3} to {T2}", "negative offset or size"),
    (f"tensor.extract_slice %v[0] [3] [1] : {T3} to {T2}", "sizes do not match"),
    (f"tensor.extract_slice %a[0] [2] [1] : {T23} to {T2}", "needs 2 offsets"),
    (f"tensor.insert_slice %u into %v[0] [2] [3] : {T2} into {T3}", "indices 0 to 3 fall outside"),
    (
        f"tensor.reshape %a(%k) : ({T23}, tensor<2xi32>) -> tensor<2x2xf32>",
        "the same number of elements",
    ),
    (f"tensor.reshape %a(%k) : ({T23}, tensor<2xi32>) -> tensor<6xf32>", "length of shape operand"),
    (pad("low[1] high[1]", T3), "not the padded shape"),
    (pad("low[1, 0] high[0]", T3), "needs 1 low and high amounts"),
    (pad("low[1] high[0]", T3, "^bb0(%x: index): tensor.yield %i : i32"), "yield of one f32"),
    (f"tensor.generate {{ tensor.yield %f : f32 }} : {T2}", "body must take 1 indices"),
    ("tensor.empty() : tensor<?xf32>", "needs 1 dynamic sizes, not 0"),
    (f"tensor.extract %a[%n] : {T23}", "does not match the tensor rank (2)"),
    (f"tensor.insert %f into %a[%n] : {T23}", "does not match the tensor rank (2)"),
    (f"tensor.from_elements %f : {T2}", "needs 2 elements, not 1"),
    (f"tensor.concat dim(-1) %u : ({T2}) -> {T2}", "not negative"),
    (f"tensor.bitcast %u : {T2} to tensor<2xi8>", "elements of one width"),
    (gather([1, 0], "tensor<f32>"), "gather_dims must increase"),
    (gather([0], T3), "needs 1 coordinates"),
    (gather([0, 1], T3), "not the gathered shape"),
    ("arith.extf %f : f32 to f16", "cannot convert f32 to f16"),
    (f"arith.sitofp %i : i32 to {T2}", "cannot convert i32 to"),
    ("arith.extf %f upward : f32 to f64", "cannot round in this mode"),
    ("arith.cmpi ogt, %i, %i : i32", "has no predicate 'ogt'"),
    (f'"arith.select"(%t, %u, %v) : (i1, {T2}, {T3}) -> {T2}', f"expects {T2}, not {T3}"),
    ("affine.max affine_map<(d) -> (d)>()", "needs 1 operands"),
    ("affine.max affine_map<() -> ()>()", "needs a map with results"),
    ('"arith.cmpi"(%i, %i) <{predicate = 10}> : (i32, i32) -> i1', "has no such predicate"),
    (f"linalg.softmax dimension(0) ins(%u : {T2}) outs(%k : {I2}) -> {I2}", "change the element"),
    (f"linalg.softmax dimension(0) ins(%k : {I2}) outs(%k : {I2}) -> {I2}", "floating-point"),
    (pack("inner_dims_pos = [1] inner_tiles = [2]", "padding_value(%i : i32)"), "element type"),
    (
        '"linalg.unpack"(%p, %a) <{inner_dims_pos = array<i64: 1>, static_inner_tiles ='
        f" array<i64: {-(2**63)}>}}> : (tensor<2x2x2xf32>, {T23}) -> {T23}",
        "lacks dynamic tile sizes",
    ),
    (generic(SAME, ins="%m : memref<2xf32>"), "mixes tensors and memrefs"),
    ("linalg.generic {indexing_maps = []} outs()", "expected an array of iterator_types"),
    (f"linalg.copy ins(%c : tensor<2xcomplex<f32>>) outs(%u : {T2})", "cannot convert complex"),
    (f"linalg.transpose outs(%u : {T2}) permutation = [0]", "takes one ins and one outs"),
    (
        f'"linalg.transpose"(%u, %u, %u, %u) <{{permutation = array<i64: 0>}}> {REGION}'
        f" : ({T2}, {T2}, {T2}, {T2}) -> {T2}",
        "one ins and one outs",
    ),
    (f"linalg.map {{ math.exp }} ins(%u : {T2})", "needs outs"),
    (f'"linalg.reduce"() <{{dimensions = array<i64>}}> {REGION} : () -> ()', "needs outs"),
    (body_op('"linalg.index"() <{dim = 0}> : () -> ()'), "must only return an index"),
    (body_op('%z = "linalg.index"() <{dim = 0}> : () -> i32'), "must return an index"),
    (body_op('%z = "linalg.index"() : () -> index'), "needs an integer dim"),
    ("tensor.from_elements %f : tensor<?xf32>", "needs a static shape"),
    (f"tensor.expand_shape %u [[0, 1]] : {T2} into f32", "must return a ranked tensor"),
    (f"tensor.bitcast %v : {T3} to {I2}", "cannot change the shape"),
]


@pytest.mark.parametrize(("op", "message"), CASES, ids=[message for _, message in CASES])
def test_refused(op, message):
    with pytest.raises(layline.LaylineError) as caught:
        layline.parse(f"func.func @f({ARGUMENTS}) {{\n{op}\nreturn\n}}")
    assert message in caught.value.message
    assert caught.value.location.line == 2
