"""linalg's named ops, whose loops and bodies follow from their names."""

import re
from collections.abc import Mapping, Sequence
from functools import cache
from typing import ClassVar, Self, cast

from xdsl.builder import ImplicitBuilder
from xdsl.dialects.builtin import AffineMapAttr, ArrayAttr, DenseIntElementsAttr
from xdsl.dialects.linalg import Linalg
from xdsl.dialects.linalg.abstract_ops import NamedOperation
from xdsl.dialects.linalg.attrs import IteratorTypeAttr
from xdsl.dialects.linalg.ops import YieldOp
from xdsl.ir import Attribute, Block, Data, Region, SSAValue
from xdsl.ir.affine import AffineDimExpr, AffineExpr, AffineMap
from xdsl.irdl import irdl_attr_definition, irdl_op_definition, opt_prop_def
from xdsl.parser import AttrParser, Parser
from xdsl.printer import Printer

from layline.dialects.element_types import scalar_type
from layline.dialects.upstream import definitions, loops
from layline.dialects.upstream.definitions import require, shape_of
from layline.dialects.upstream.scalars import ARITY, apply, convert

# Each formula names the dimensions of the two inputs and of the output; absent from the
# output means reduced. Contractions number their loops alphabetically, but with k last.
CONTRACTIONS = {
    "matmul": "mk,kn->mn",
    "matmul_unsigned": "mk,kn->mn",
    "matmul_transpose_a": "km,kn->mn",
    "matmul_transpose_b": "mk,nk->mn",
    "quantized_matmul": "mk,kn->mn",
    "batch_matmul": "bmk,bkn->bmn",
    "batch_matmul_transpose_a": "bkm,bkn->bmn",
    "batch_matmul_transpose_b": "bmk,bnk->bmn",
    "quantized_batch_matmul": "bmk,bkn->bmn",
    "batch_reduce_matmul": "bmk,bkn->mn",
    "matvec": "mk,k->m",
    "vecmat": "k,kn->n",
    "batch_matvec": "bmk,bk->bm",
    "batch_vecmat": "bk,bkn->bn",
    "dot": "k,k->",
    "mmt4d": "mkxz,nkyz->mnxy",
    "batch_mmt4d": "bmkxz,bnkyz->bmnxy",
}

# In windowed ops, d, h and w slide: the first input is read at stride * (the output's
# position) + dilation * (the second input's position).
CONVOLUTIONS = {
    "conv_1d": "w,w->w",
    "conv_2d": "hw,hw->hw",
    "conv_3d": "dhw,dhw->dhw",
    "conv_1d_nwc_wcf": "nwc,wcf->nwf",
    "conv_1d_ncw_fcw": "ncw,fcw->nfw",
    "conv_2d_nhwc_hwcf": "nhwc,hwcf->nhwf",
    "conv_2d_nhwc_fhwc": "nhwc,fhwc->nhwf",
    "conv_2d_nchw_fchw": "nchw,fchw->nfhw",
    "conv_2d_ngchw_fgchw": "ngchw,fgchw->ngfhw",
    "conv_2d_ngchw_gfchw": "ngchw,gfchw->ngfhw",
    "conv_2d_nhwgc_gfhwc": "nhwgc,gfhwc->nhwgf",
    "conv_3d_ndhwc_dhwcf": "ndhwc,dhwcf->ndhwf",
    "conv_3d_ncdhw_fcdhw": "ncdhw,fcdhw->nfdhw",
    "depthwise_conv_1d_nwc_wc": "nwc,wc->nwc",
    "depthwise_conv_1d_ncw_cw": "ncw,cw->ncw",
    "depthwise_conv_1d_nwc_wcm": "nwc,wcm->nwcm",
    "depthwise_conv_2d_nhwc_hwc": "nhwc,hwc->nhwc",
    "depthwise_conv_2d_nchw_chw": "nchw,chw->nchw",
    "depthwise_conv_2d_nhwc_hwcm": "nhwc,hwcm->nhwcm",
    "depthwise_conv_3d_ndhwc_dhwc": "ndhwc,dhwc->ndhwc",
    "depthwise_conv_3d_ncdhw_cdhw": "ncdhw,cdhw->ncdhw",
    "depthwise_conv_3d_ndhwc_dhwcm": "ndhwc,dhwcm->ndhwcm",
}
CONVOLUTIONS |= {
    f"{name}_q": CONVOLUTIONS[name]
    for name in (
        *("conv_2d_nhwc_hwcf", "conv_2d_nhwc_fhwc", "conv_2d_nchw_fchw", "conv_2d_ngchw_gfchw"),
        *("conv_2d_nhwgc_gfhwc", "conv_3d_ndhwc_dhwcf"),
        *("depthwise_conv_2d_nhwc_hwc", "depthwise_conv_2d_nhwc_hwcm"),
    )
}

_POOLING_FUNCTIONS = {
    "sum": "add",
    "max": "max_signed",
    "min": "min_signed",
    "max_unsigned": "max_unsigned",
    "min_unsigned": "min_unsigned",
}
POOLINGS = {
    "nwc": tuple(_POOLING_FUNCTIONS),
    "nhwc": tuple(_POOLING_FUNCTIONS),
    "ndhwc": ("sum", "max", "min"),
    "ncw": ("sum", "max"),
    "nchw": ("sum", "max"),
}

ELEMENTWISE = {
    **{name: name for name in ARITY if not name.startswith(("max_", "min_"))},
    "max": "max_signed",
    "min": "min_signed",
}


class FunctionAttr(Data[str]):
    """Names a scalar function, as in `#linalg.binary_fn<add>`."""

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> str:
        known = ("cast_signed", "cast_unsigned") if cls.name == "linalg.type_fn" else ARITY
        with parser.in_angle_brackets():
            return parser.parse_keyword_in(known)

    def print_parameter(self, printer: Printer) -> None:
        printer.print_string(f"<{self.data}>")


ATTRIBUTES = [
    irdl_attr_definition(type("FunctionAttr", (FunctionAttr,), {"name": f"linalg.{name}"}))
    for name in ("type_fn", "unary_fn", "binary_fn", "elementwise_kind")
]

Properties = Mapping[str, Attribute]


def _function(properties: Properties, key: str, default: str) -> str:
    function = properties.get(key)
    return function.data if isinstance(function, FunctionAttr) else default


@irdl_op_definition
class NamedOp(NamedOperation):
    """The syntax and checks of every named op. A family supplies the maps and the body."""

    name = "linalg.named"

    PROPERTIES: ClassVar[tuple[str, ...]] = ()
    """Which of the properties below the op may have."""

    strides = opt_prop_def(DenseIntElementsAttr)
    dilations = opt_prop_def(DenseIntElementsAttr)
    indexing_maps = opt_prop_def(ArrayAttr[AffineMapAttr])
    cast = opt_prop_def(FunctionAttr)
    fun = opt_prop_def(FunctionAttr)
    kind = opt_prop_def(FunctionAttr)

    @classmethod
    def input_count(cls, properties: Properties) -> int:
        raise NotImplementedError

    @classmethod
    def default_maps(
        cls, operands: Sequence[SSAValue], properties: Properties
    ) -> Sequence[AffineMap]:
        raise NotImplementedError

    @classmethod
    def compute(cls, elements: Sequence[SSAValue], properties: Properties) -> SSAValue:
        """Builds the output's new element from the operands' elements."""
        raise NotImplementedError

    @classmethod
    def converted(cls, elements: Sequence[SSAValue], properties: Properties) -> list[SSAValue]:
        """The inputs' elements, in the output's type."""
        unsigned = "unsigned" in cls.name + _function(properties, "cast", "")
        return [convert(element, elements[-1].type, unsigned) for element in elements[:-1]]

    @classmethod
    def check_counts(cls, inputs: int, outputs: int, properties: Properties) -> None:
        expected = cls.input_count(properties)
        require(
            (inputs, outputs) == (expected, 1),
            f"takes {expected} ins and 1 outs, not {inputs} and {outputs}",
        )

    @classmethod
    def implied_body(cls, operands: Sequence[SSAValue], properties: Properties) -> Region:
        block = Block(arg_types=[scalar_type(operand.type) for operand in operands])
        with ImplicitBuilder(block):
            YieldOp(cls.compute(block.args, properties))
        return Region(block)

    @classmethod
    def get_hidden_region(cls, inputs: Sequence[SSAValue], outputs: Sequence[SSAValue]) -> Region:
        return cls.implied_body([*inputs, *outputs], {})

    def get_default_indexing_maps(self) -> Sequence[AffineMap]:
        return self.default_maps(self.operands, self.properties)

    def get_indexing_maps(self) -> ArrayAttr[AffineMapAttr]:
        return self.indexing_maps or loops.maps_attr(*self.get_default_indexing_maps())

    def get_iterator_types(self) -> ArrayAttr[IteratorTypeAttr]:
        return loops.iterators_for(self.get_indexing_maps().data[-1].data)

    def verify_(self) -> None:
        for key in self.properties:
            require(key in (*self.PROPERTIES, "operandSegmentSizes"), f"takes no '{key}'")
        self.check_counts(len(self.inputs), len(self.outputs), self.properties)
        loops.verify_structured(self)

    @classmethod
    def _parse_options(cls, parser: Parser) -> dict[str, Attribute]:
        entries = parser.parse_optional_attr_dict()
        while key := parser.parse_optional_keyword_in(("kind", "indexing_maps", "attrs")):
            parser.parse_punctuation("=")
            if key != "attrs":
                entries[key] = parser.parse_attribute()
            entries |= parser.parse_optional_attr_dict()
        return entries

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        entries = cls._parse_options(parser)
        inputs = definitions.parse_group(parser, "ins")
        outputs = definitions.parse_group(parser, "outs")
        entries |= cls._parse_options(parser)
        results = definitions.parse_results(parser)
        entries |= cls._parse_options(parser) | definitions.segment_sizes(inputs, outputs)
        cls.check_counts(len(inputs), len(outputs), entries)
        operands = [*inputs, *outputs]
        body = cls.implied_body(operands, entries)
        return definitions.assemble(cls, operands, results, entries, [body])

    def print(self, printer: Printer) -> None:
        if self.kind:
            printer.print_string(f" kind={self.kind}")
        if (maps := self.indexing_maps) and (
            self.name == "linalg.contract"
            or [map.data for map in maps] != list(self.get_default_indexing_maps())
        ):
            printer.print_string(f" indexing_maps = {maps}")
        printer.print_op_attributes(
            self.attributes | self.properties,
            reserved_attr_names=(
                *("kind", "indexing_maps"),
                *("operandSegmentSizes", "linalg.memoized_indexing_maps"),
            ),
        )
        definitions.print_group(printer, "ins", self.inputs)
        definitions.print_group(printer, "outs", self.outputs)
        definitions.print_results(printer, self)


@cache
def _formula_maps(
    formula: str, strides: tuple[int, ...], dilations: tuple[int, ...]
) -> tuple[AffineMap, ...]:
    first, second, output = re.split(",|->", formula)
    sliding = [letter for letter in "dhw" if letter in output]
    if sliding:
        second = "".join(letter.upper() if letter in sliding else letter for letter in second)
        order = list(dict.fromkeys(output + second))
    else:
        order = sorted({*first, *second}, key="bmnkxyz".index)
    plain: dict[str, AffineExpr] = {letter: AffineDimExpr(n) for n, letter in enumerate(order)}
    windowed = plain | {
        letter: plain[letter] * stride + plain[letter.upper()] * dilation
        for letter, stride, dilation in zip(sliding, strides, dilations, strict=True)
    }
    return tuple(
        AffineMap(len(order), 0, tuple(indices[letter] for letter in letters))
        for letters, indices in ((first, windowed), (second, plain), (output, plain))
    )


class ProductOp(NamedOp):
    """A contraction or convolution. A quantized one subtracts a zero point from each input."""

    FORMULA: ClassVar[str]

    @classmethod
    def input_count(cls, properties: Properties) -> int:
        return 4 if "quantized" in cls.name or cls.name.endswith("_q") else 2

    @classmethod
    def default_maps(
        cls, operands: Sequence[SSAValue], properties: Properties
    ) -> Sequence[AffineMap]:
        require(cls.FORMULA, "needs indexing_maps")
        rank = sum(letter in cls.FORMULA for letter in "dhw")
        steps: list[tuple[int, ...]] = []
        for key in ("strides", "dilations"):
            given = cast(DenseIntElementsAttr | None, properties.get(key))
            steps.append((1,) * rank if given is None else given.get_values())
            require(len(steps[-1]) == rank, f"needs {rank} {key}")
            require(all(step > 0 for step in steps[-1]), f"{key} must be positive")
        first, second, output = _formula_maps(cls.FORMULA, *steps)
        zero_points = [AffineMap(output.num_dims, 0, ())] * (cls.input_count(properties) - 2)
        return first, second, *zero_points, output

    @classmethod
    def compute(cls, elements: Sequence[SSAValue], properties: Properties) -> SSAValue:
        first, second, *zero_points = cls.converted(elements, properties)
        if zero_points:
            first, second = (
                apply("sub", first, zero_points[0]),
                apply("sub", second, zero_points[1]),
            )
        return apply("add", elements[-1], apply("mul", first, second))


class PoolingOp(ProductOp):
    """The second input gives only the window's shape."""

    FUNCTION: ClassVar[str]

    @classmethod
    def compute(cls, elements: Sequence[SSAValue], properties: Properties) -> SSAValue:
        element, _, accumulator = elements
        return apply(cls.FUNCTION, accumulator, *cls.converted([element, accumulator], properties))


class ElementwiseOp(NamedOp):
    """Applies `FUNCTION`, or the one that a property names. Without any, it copies."""

    FUNCTION: ClassVar[str] = ""

    @classmethod
    def function(cls, properties: Properties) -> str:
        return _function(properties, "kind", _function(properties, "fun", cls.FUNCTION))

    @classmethod
    def input_count(cls, properties: Properties) -> int:
        require("kind" in properties or "kind" not in cls.PROPERTIES, "needs a kind")
        return ARITY.get(cls.function(properties), 1)

    @classmethod
    def default_maps(
        cls, operands: Sequence[SSAValue], properties: Properties
    ) -> Sequence[AffineMap]:
        rank = len(shape_of(operands[-1]))
        return [loops.projection(rank, range(rank if shape_of(x) else 0)) for x in operands]

    @classmethod
    def compute(cls, elements: Sequence[SSAValue], properties: Properties) -> SSAValue:
        function = cls.function(properties)
        if not function:
            return cls.converted(elements, properties)[0]
        inputs = cls.converted(elements, properties) if "fun" in cls.PROPERTIES else elements[:-1]
        return apply(function, *inputs)


_STOCK = {op.name: op for op in Linalg.operations}


def _define(name: str, family: type[NamedOp], *properties: str, **fields: str) -> type[NamedOp]:
    name = f"linalg.{name}"
    return definitions.define(name, family, _STOCK.get(name), PROPERTIES=properties, **fields)


_TAKE_MAPS = ("matmul", "batch_matmul", "batch_reduce_matmul")

OPS = [
    *(
        _define(name, ProductOp, "cast", *["indexing_maps"] * (name in _TAKE_MAPS), FORMULA=formula)
        for name, formula in CONTRACTIONS.items()
    ),
    _define("contract", ProductOp, "cast", "indexing_maps", FORMULA=""),
    *(
        _define(name, ProductOp, "strides", "dilations", FORMULA=formula)
        for name, formula in CONVOLUTIONS.items()
    ),
    *(
        _define(
            f"pooling_{order}_{kind}",
            PoolingOp,
            *("strides", "dilations"),
            FORMULA=f"{order},{order.strip('nc')}->{order}",
            FUNCTION=_POOLING_FUNCTIONS[kind],
        )
        for order, kinds in POOLINGS.items()
        for kind in kinds
    ),
    *(_define(name, ElementwiseOp, FUNCTION=function) for name, function in ELEMENTWISE.items()),
    _define("elementwise", ElementwiseOp, "kind", "indexing_maps"),
    _define("elemwise_unary", ElementwiseOp, "fun", "cast", FUNCTION="exp"),
    _define("elemwise_binary", ElementwiseOp, "fun", "cast", FUNCTION="add"),
    _define("copy", ElementwiseOp, "cast"),
    _define("fill", ElementwiseOp),
]
BY_NAME = {op.name: op for op in OPS}
