"""`layline-opt`: xdsl-opt with Layline's reader, printer and diagnostics."""

import argparse
import dataclasses
import difflib
import re
import sys
import time
from collections.abc import Iterator, Sequence
from functools import cached_property
from importlib.metadata import version
from io import BytesIO
from pathlib import Path
from typing import ClassVar

from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass, PassPipeline
from xdsl.universe import Universe
from xdsl.utils.arg_spec import ArgSpec, parse_pipeline, parse_spec
from xdsl.utils.exceptions import (
    ArgSpecParseError,
    DiagnosticException,
    ParseError,
    ShrinkException,
)
from xdsl.xdsl_opt_main import xDSLOptMain

from layline import plugin, printing, reading
from layline.dialects.diagnostics import handling_remarks
from layline.errors import LaylineError, Location
from layline.expectations import Diagnostic, expectations_in, mismatches
from layline.files import place_of, replacing

_SPLIT_MARKER = "// -----"
_FORMAT_ALIASES = {"llvm": "layline-llvm", "asm": "layline-asm"}


def _stages(pass_: ModulePass) -> Iterator[ModulePass]:
    """The passes of one of our pipelines, so that each can be timed and printed."""
    if parts := getattr(pass_, "passes", None) if pass_.name in plugin.PASSES else None:
        for part in parts():
            yield from _stages(part)
    else:
        yield pass_


def _log(text: object) -> None:
    print(text, file=sys.stderr)


class OptMain(xDSLOptMain):
    version_format: ClassVar[str] = f"layline-opt {version('layline')}, on xdsl {{xdsl_version}}"

    @cached_property
    def multiverse(self) -> Universe:
        return reading.multiverse()

    def register_all_dialects(self) -> None:
        self.ctx = reading.context()

    def register_all_passes(self) -> None:
        super().register_all_passes()
        self.available_passes |= plugin.PASSES

    def register_all_targets(self) -> None:
        super().register_all_targets()
        for alias, name in _FORMAT_ALIASES.items():
            self.available_targets[alias] = self.available_targets[name] = plugin.FORMATS[name]

    def register_all_arguments(self, arg_parser: argparse.ArgumentParser) -> None:
        super().register_all_arguments(arg_parser)
        reworded = {
            "passes": "comma-separated passes, as in 'a{option=1},b'; see --list-passes",
            "verify_diagnostics": "check errors and remarks against expected-error and "
            "expected-remark comments; in a file with none, print errors and exit with 0",
        }
        for action in arg_parser._actions:
            action.help = reworded.get(action.dest, action.help)
        add = arg_parser.add_argument
        add("--list-passes", action="store_true", help="list the passes and their options")
        add("--remarks", action="store_true", help="explain the passes' decisions")
        add(
            "--print-after",
            "--print-ir-after",
            "--mlir-print-ir-after",
            metavar="PASS",
            action="extend",
            type=lambda names: names.split(","),
            default=[],
            help="print the IR to standard error after this pass, even inside a pipeline",
        )
        add(
            "--print-after-all",
            "--print-ir-after-all",
            "--mlir-print-ir-after-all",
            action="store_true",
            help="print the IR to standard error after every pass",
        )
        add(
            "--elide-constants",
            action="store_const",
            const=16,
            dest="elide_above",
            help="leave out the data of constants with more than 16 elements",
        )
        add(
            "--elide-above",
            "--mlir-elide-elementsattrs-if-larger",
            metavar="N",
            type=int,
            help="leave out the data of constants with more than N elements",
        )

    def make_pass(self, spec: ArgSpec) -> ModulePass:
        if spec.name not in self.available_passes:
            close = difflib.get_close_matches(spec.name, self.available_passes, 1)
            hint = f"did you mean {close[0]}?" if close else "see --list-passes"
            raise LaylineError(f"there is no pass '{spec.name}'; {hint}")
        try:
            return self.available_passes[spec.name]().from_pass_spec(spec)
        except (ValueError, TypeError) as error:
            raise LaylineError(f"in the options of {spec.name}: {error}") from None

    def setup_pipeline(self) -> None:
        try:
            specs = list(parse_pipeline(self.args.passes))
        except ValueError as error:
            raise LaylineError(f"cannot read the passes: {error}") from None
        self.pipeline = PassPipeline(tuple(map(self.make_pass, specs)))
        self.pipelines = [(each, list(_stages(each))) for each in self.pipeline.passes]
        running = {part.name for each, parts in self.pipelines for part in (each, *parts)}
        for name in self.args.print_after:
            if name not in running:
                raise LaylineError(f"--print-after names '{name}', which is not in the pipeline")
        self.style = printing.Style(
            generic=self.args.print_op_generic,
            debuginfo=self.args.print_debuginfo,
            properties_as_attributes=self.args.print_no_properties,
            highlight=self.args.syntax_highlight,
            elide_above=self.args.elide_above,
        )

    def list_passes(self) -> None:
        """Ours come first, with what they do."""
        for name, load in plugin.PASSES.items():
            pass_ = load()
            summary = " ".join((pass_.__doc__ or "").strip().split("\n\n")[0].split())
            options = [
                field.name.replace("_", "-")
                + ("" if field.default in (dataclasses.MISSING, None) else f"={field.default}")
                for field in dataclasses.fields(pass_)
                if field.init
            ]
            print(name + (f"{{{' '.join(options)}}}" if options else ""), summary, sep="\n    ")
        print("\nFrom xDSL and other plugins:")
        print(*sorted(self.available_passes.keys() - plugin.PASSES.keys()), sep="\n")

    def apply_passes(self, prog: ModuleOp) -> None:
        for number, (whole, stages) in enumerate(self.pipelines, 1):
            for stage in stages:
                start = time.process_time()
                try:
                    stage.apply(self.ctx, prog)
                except LaylineError, ShrinkException:
                    raise
                except Exception as error:
                    # Other people's passes refuse input with all kinds of exception.
                    if stage.name in plugin.PASSES and not isinstance(error, DiagnosticException):
                        raise
                    message = f"{stage.name} failed: {str(error) or type(error).__name__}"
                    raise LaylineError(message, Location(self.name)) from None
                if self.args.time_passes:
                    _log(f"Pass {stage.name} took {time.process_time() - start:.6f} seconds")
                names = {stage.name, whole.name} if stage is stages[-1] else {stage.name}
                if self.args.print_after_all or names.intersection(self.args.print_after):
                    _log(f"// IR after {stage.name}\n{printing.to_text(prog, self.style)}")
                if not self.args.disable_verify:
                    reading.verify(prog)
            if self.args.print_between_passes and number < len(self.pipelines):
                print(f"IR after {whole.name}:\n{printing.to_text(prog, self.style)}")

    def output_resulting_program(self, prog: ModuleOp) -> str:
        spec = parse_spec(self.args.target)
        if spec.name == "mlir":
            return printing.to_text(prog, self.style)
        self.args.target = str(
            dataclasses.replace(spec, name=_FORMAT_ALIASES.get(spec.name, spec.name))
        )
        try:
            return super().output_resulting_program(prog)
        except (DiagnosticException, ValueError) as error:
            raise LaylineError(f"cannot write {spec.name}: {error}", Location(self.name)) from None

    def read_chunk(self, text: str, first_line: int) -> ModuleOp:
        if self.args.frontend in (None, "mlir"):
            return reading.parse_text(
                text,
                self.name,
                self.ctx,
                first_line=first_line,
                implicit_module=not self.args.no_implicit_module,
                verified=not self.args.disable_verify,
            )
        try:
            return self.parse_chunk(BytesIO(text.encode()), "") or ModuleOp([])
        except ParseError as error:
            raise LaylineError(error.msg, Location(*error.span.get_location())) from None

    @reading.without_garbage_collection()
    def process(self, text: str, first_line: int, expecting: bool) -> ModuleOp | None:
        """Parses and transforms one chunk. Gives None after an error that was asked for."""
        expected = list(expectations_in(text, self.name, first_line)) if expecting else []
        produced: list[Diagnostic] = []

        def on_remark(location: Location | None, message: str) -> None:
            (produced.append if expecting else _log)(Diagnostic("remark", location, message))

        wants_remarks = self.args.remarks or any(each.kind == "remark" for each in expected)
        module = None
        try:
            module = self.read_chunk(text, first_line)
            with handling_remarks(on_remark if wants_remarks else None):
                self.apply_passes(module)
        except LaylineError as error:
            if expecting:
                produced.append(Diagnostic("error", error.location, error.message))
            elif self.args.verify_diagnostics or (self.args.parsing_diagnostics and not module):
                print(error)
            else:
                raise
            module = None
        self.failures += mismatches(expected, produced, all_remarks=self.args.remarks)
        return module

    def run(self) -> None:
        """Writes the output, unless there are `failures`."""
        self.failures: list[LaylineError] = []
        if self.args.list_passes:
            return self.list_passes()
        source = self.args.input_file or "-"
        self.name = place_of(source).file
        text = reading.read_text(source)
        expecting = self.args.verify_diagnostics and any(expectations_in(text, self.name, 1))
        split = self.args.split_input_file
        chunks = re.split(rf"(?m)^[ \t]*{_SPLIT_MARKER}(?=\s*$)", text) if split else [text]
        destination = None if self.args.output_file == "-" else self.args.output_file
        parts: list[str] = []
        write = parts.append if destination else sys.stdout.write
        first_line = 1
        for number, chunk in enumerate(chunks):
            if number:
                write(f"{_SPLIT_MARKER}\n")
            try:
                module = self.process(chunk, first_line, expecting)
                if module and destination and not split and self.args.target == "mlir":
                    if not self.failures:
                        return printing.save(module, destination, self.style)
                elif module:
                    write(self.output_resulting_program(module))
            except LaylineError as error:
                self.failures.append(error)
            first_line += chunk.count("\n")
        if destination and not self.failures:
            with replacing(destination) as path:
                Path(path).write_text("".join(parts), encoding="utf-8")
        return None


def run(argv: Sequence[str] | None) -> int:
    try:
        tool = OptMain("Runs Layline's and xDSL's passes on MLIR text.", argv)
        tool.run()
    except ArgSpecParseError as error:
        raise LaylineError(str(error)) from None
    except ShrinkException:
        return 0
    for failure in tool.failures:
        _log(failure)
    return int(bool(tool.failures) or tool.args.shrink)
