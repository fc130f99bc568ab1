"""The `reference` target: runs IR from any stage as it stands, in NumPy."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.passes import ModulePass
from xdsl.traits import SymbolTable

from layline.targets.common.signature import Signature
from layline.targets.common.stored import StoredArguments
from layline.targets.common.weights import copy_stored_weights
from layline.transforms.evaluator.interpreter import Frame, require_support
from layline.transforms.symbols import reachable_symbols
from layline.transforms.target import Executable, Options, Target


class ReferenceExecutable(Executable):
    def __init__(self, function: FuncOp) -> None:
        self._function = function
        self._signature = Signature.of(function)
        self._peak_bytes = 0
        self._stored = StoredArguments(function)
        self.state = self._stored.state

    def __call__(self, *arguments: Any) -> Any:
        return self._stored.call(self._run, *arguments)

    def _run(self, *arguments: Any) -> Any:
        frame = Frame()
        with np.errstate(all="ignore"):
            values = frame.call(self._function, self._signature.check(arguments))
        self._peak_bytes = frame.peak_bytes
        results = tuple(np.array(value, order="C") for value in values)
        return results[0] if len(results) == 1 else results

    def statistics(self) -> dict[str, float]:
        return {"peak_bytes": self._peak_bytes}


class ReferenceTarget(Target):
    name = "reference"

    def passes(self, options: Options) -> Sequence[ModulePass]:
        return ()

    def load(self, module: ModuleOp, entry: str, options: Options) -> Executable:
        function = SymbolTable.lookup_symbol(module, entry)
        assert isinstance(function, FuncOp)
        for symbol in reachable_symbols(module, function):
            require_support(symbol)
            copy_stored_weights(symbol)
        return ReferenceExecutable(function)
