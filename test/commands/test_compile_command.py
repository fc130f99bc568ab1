"""`layline compile`, through C programs that use its output."""

import re

import numpy as np
import pytest
from c_programs import HOST, NEON, RVV, SSE2, STRICT, need, output_of
from support import MODELS, assert_close, load_case

import layline
from layline.cli import main
from layline.targets.cpu.shipping import objects
from layline.transforms.symbols import find_entry

EVERYWHERE = pytest.mark.parametrize("system", [HOST, NEON, RVV], ids=lambda each: each.machine)

SCALE = """
func.func @main(%x: tensor<?x2xf32>, %by: f32, %at: index, %keep: i1) -> (tensor<?x2xf32>, f32) {
  %c0 = arith.constant 0 : index
  cf.assert %keep, "told to stop"
  %y = linalg.generic {indexing_maps = [affine_map<(i, j) -> (i, j)>],
      iterator_types = ["parallel", "parallel"]} outs(%x : tensor<?x2xf32>) {
  ^bb0(%a: f32):
    %b = arith.mulf %a, %by : f32
    linalg.yield %b : f32
  } -> tensor<?x2xf32>
  %one = tensor.extract %x[%at, %c0] : tensor<?x2xf32>
  return %y, %one : tensor<?x2xf32>, f32
}
"""

TOTAL = """
func.func @main(%x: tensor<2x3xf32> {layout.stored}, %total: tensor<2x3xf32>)
    -> (tensor<2x3xf32>, tensor<2x3xf32>) {
  %a = layout.pin %x as #layout.tiled<(d1, d0)> : tensor<2x3xf32>
  %b = layout.pin %total as #layout.tiled<(d1, d0)> : tensor<2x3xf32>
  %next = arith.addf %a, %b : tensor<2x3xf32>
  %kept = layout.pin %next as #layout.tiled<(d1, d0)> : tensor<2x3xf32>
  return %total, %kept : tensor<2x3xf32>, tensor<2x3xf32>
}
"""

PRODUCT = """
func.func @main(%a: tensor<?x200xf32>, %b: tensor<200x75xf32>, %c: tensor<?x75xf32>)
    -> tensor<?x75xf32> {
  %d = linalg.matmul ins(%a, %b : tensor<?x200xf32>, tensor<200x75xf32>)
    outs(%c : tensor<?x75xf32>) -> tensor<?x75xf32>
  return %d : tensor<?x75xf32>
}
"""


@EVERYWHERE
def test_dynamic_shapes_scalars_and_errors(system, tmp_path):
    system.compile(tmp_path, "model", SCALE)
    printed = system.run(
        tmp_path,
        "#define RUN(x, by, at, keep) model_run(model, x, shape, by, at, keep, &y, got, &one)",
        """
        model_model *model;
        const float x[] = {1, 2, 3, 4, 5, 6}, *y, *one, *before;
        int64_t shape[] = {3, 2}, got[2];
        puts(model_error(model_create(&model, -1)));
        CHECK(!model && !model_create(&model, 0));
        CHECK(!RUN(x, 2, 1, true) && y[5] == 12 && *one == 3 && got[0] == 3 && got[1] == 2);
        for (int i = 0; i < 3; i++) { /* A result can be the next argument. */
          before = y;
          CHECK(!RUN(before, 10, 2, true) && y != before && y[5] == 10 * before[5]);
        }
        puts(model_error(RUN(x, 2, 0, false)));
        puts(model_error(RUN(x, 2, 3, true)));
        CHECK(y[5] == 12000);
        puts(model_error(RUN(NULL, 2, 0, true)));
        shape[0] = -1;
        puts(model_error(RUN(x, 2, 0, true)));
        shape[0] = shape[1] = 1;
        puts(model_error(RUN(x, 2, 0, true)));
        shape[1] = 2;
        CHECK(!RUN(x, 3, 0, true) && y[1] == 6 && got[0] == 1);
        puts(model_error(-7));
        model_destroy(model);
        model_destroy(NULL);
        """,
    )
    expected = [
        "error: threads must be between 0 and 1024",
        r".*model.mlir:4:3: error: told to stop",
        r".*model.mlir:\d+:\d+: error: .*index",
        "error: arg0 is null",
        *[r"error: arg0_shape does not fit \? x 2 x float32"] * 2,
        "error: not a status of this model",
    ]
    errors = [line for line in printed.splitlines() if "error:" in line]
    assert len(errors) == len(expected)
    assert all(map(re.match, expected, errors, strict=True)), errors


@EVERYWHERE
def test_state_is_kept_in_its_layout(system, tmp_path):
    system.compile(tmp_path, "model", TOTAL, "--state", "arg1=out1")
    system.run(
        tmp_path,
        "",
        """
        model_model *model, *other;
        const float x[] = {1, 2, 3, 4, 5, 6}, *old;
        float total[6];
        CHECK(!model_create(&model, 1) && !model_create(&other, 1));
        CHECK(!model_run(model, x, &old) && old[1] == 0);
        CHECK(!model_run(model, x, &old) && !memcmp(old, x, sizeof x));
        model_get_arg1(model, total);
        for (int i = 0; i < 6; i++) CHECK(total[i] == 2 * x[i]);
        CHECK(!model_run(other, x, &old) && old[1] == 0);
        model_set_arg1(other, total);
        CHECK(!model_run(other, x, &old) && !memcmp(old, total, sizeof total));
        model_reset(model);
        CHECK(!model_run(model, x, &old) && old[1] == 0);
        """,
    )


@EVERYWHERE
def test_two_models_share_their_threads(system, tmp_path):
    rng = np.random.default_rng(0)
    a, c = rng.standard_normal((301, 200), np.float32), np.ones((301, 75), np.float32)
    weights = dict(
        zip(("left", "right"), rng.standard_normal((2, 200, 75), np.float32), strict=True)
    )
    for name, b in weights.items():
        np.savez(tmp_path / "weights.npz", arg1=b)
        options = "--weights", tmp_path / "weights.npz", "--shape", "arg0=301x200"
        system.compile(tmp_path, name, PRODUCT, *options, "--shape", "arg2=301x75")
    a.tofile(tmp_path / "a")
    c.tofile(tmp_path / "c")
    system.run(
        tmp_path,
        """
        #include <pthread.h>
        const float *a, *c;
        #define CALLER(name) void *call_##name(void *file) { \\
          name##_model *model; const float *d; int64_t shape[2]; \\
          CHECK(!name##_create(&model, 3)); \\
          for (int i = 0; i < 2; i++) CHECK(!name##_run( \\
            model, a, (int64_t[]){301, 200}, c, (int64_t[]){301, 75}, &d, shape)); \\
          save(file, d, 301 * 75 * 4); name##_destroy(model); return NULL; }
        CALLER(left)
        CALLER(right)
        """,
        """
        pthread_t thread;
        a = load("a", 301 * 200 * 4), c = load("c", 301 * 75 * 4);
        call_left("left");
        CHECK(!pthread_create(&thread, NULL, call_right, "right"));
        call_left("left");
        CHECK(!pthread_join(thread, NULL));
        """,
        names=weights,
    )
    for name, b in weights.items():
        assert_close(np.fromfile(tmp_path / name, np.float32).reshape(c.shape), a @ b + c)
    symbols = output_of(f"{system.tools}nm", "main", folder=tmp_path)
    assert symbols.count("layline_pool_") == 1
    assert "pthread_create" in output_of(f"{system.tools}nm", "left.o", folder=tmp_path)


@pytest.mark.parametrize("system", [SSE2, RVV], ids=lambda each: each.machine)
def test_weights_beside_the_object(system, tmp_path):
    path, (inputs, expected) = MODELS / "mlp.mlir", load_case("mlp")
    system.compile(tmp_path, "model", path, "--external-weights")
    type = find_entry(layline.parse(path), None).function_type
    assert_close(system.results(tmp_path, type, inputs, expected, weights=True), expected)
    weights = (tmp_path / "model.weights").read_bytes()
    assert weights[64:128] not in (tmp_path / "model.o").read_bytes()
    (tmp_path / "short").write_bytes(weights[:-1])
    (tmp_path / "other").write_bytes(weights[:40] + bytes(8) + weights[48:])
    calls = (f'puts(model_error(model_create(&m, 0, "{n}")));' for n in ("none", "short", "other"))
    printed = system.run(tmp_path, "model_model *m;", "".join(calls) + "CHECK(!m);")
    assert printed.splitlines() == [
        "error: cannot read the weights file",
        f"error: the weights file must have {len(weights)} bytes",
        "error: the weights file belongs to another object file",
    ]


def test_a_hostile_name_stays_text_in_c_and_cpp(tmp_path):
    need("c++")
    name = '*/ "; }??/\n#error é {p} \\'
    quoted = "".join(f"\\{byte:02X}" for byte in name.encode())
    text = f'func.func @"{quoted}"(%x: f32) -> f32 {{ return %x : f32 }}'
    HOST.compile(tmp_path, "9 lives;", text)
    (tmp_path / "main.cc").write_text(
        """
        #include <cstdio>
        #include "9 lives;.h"
        int main() {
          model9_lives_model *model;
          const float *y;
          std::fputs(model9_lives_ENTRY, stdout);
          return model9_lives_create(&model, 1) || model9_lives_run(model, 4, &y) || *y != 4;
        }
        """
    )
    output_of("c++", "-std=c++11", *STRICT, "main.cc", "9 lives;.o", "-pthread", folder=tmp_path)
    assert output_of("./a.out", folder=tmp_path) == name


def test_the_object_is_reproducible_and_defines_only_its_own_names(tmp_path):
    HOST.compile(tmp_path, "model", MODELS / "mlp.mlir", "--name", "net")
    first = (tmp_path / "model.o").read_bytes()
    HOST.compile(tmp_path, "model", MODELS / "mlp.mlir", "--name", "net")
    assert (tmp_path / "model.o").read_bytes() == first
    listed = output_of("nm", "-g", "--defined-only", "model.o", folder=tmp_path)
    names = [line.split()[-1].lstrip("_") for line in listed.splitlines()]
    assert names[0].startswith("layline_pool_")
    assert names[1:] == ["net_create", "net_destroy", "net_error", "net_run"]
    output_of("cc", "-shared", "model.o", "-lm", "-pthread", "-o", "net.so", folder=tmp_path)


def test_a_forked_child_can_run_the_model(tmp_path):
    HOST.compile(tmp_path, "model", PRODUCT, "--shape", "arg0=512x200", "--shape", "arg2=512x75")
    HOST.run(
        tmp_path,
        """
        #include <sys/wait.h>
        #include <unistd.h>
        float a[512 * 200], b[200 * 75], c[512 * 75];
        int works(model_model *model) {
          const float *d;
          int64_t shape[2];
          c[512 * 75 - 1] += 1;
          return !model_run(model, a, (int64_t[]){512, 200}, b, c, (int64_t[]){512, 75}, &d, shape)
            && d[512 * 75 - 1] == c[512 * 75 - 1];
        }
        """,
        """
        model_model *model;
        int status;
        CHECK(!model_create(&model, 2) && works(model));
        if (!fork()) return !works(model);
        CHECK(wait(&status) > 0 && status == 0 && works(model));
        """,
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--name", "a-b"], "cannot start names in C"),
        (["--name", "pthread"], "pthread_create is taken"),
        (["--target", "pim"], "only the cpu target"),
        (["--machine", "z80"], "unknown machine"),
        (["--threads", "5000"], "threads must be between"),
        (["-o", "model.h"], "must name an object file"),
        (["-o", "main.c"], "must name an object file"),
        (["-o", "-"], "must name an object file"),
        (["-o", "."], "must name an object file"),
        (["-o", "model.mlir"], "would be overwritten"),
        (["-o", "missing/model.o"], "cannot write"),
    ],
)
def test_a_mistake_writes_nothing(options, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model.mlir").write_text(TOTAL)
    assert main(["compile", "model.mlir", "-o", "model.o", *options]) == 1
    assert message in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["model.mlir"]


def test_too_many_weights_for_an_object(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(objects, "MAX_INCLUDED_BYTES", 100)
    assert main(["compile", str(MODELS / "mlp.mlir"), "-o", str(tmp_path / "model.o")]) == 1
    assert "use --external-weights" in capsys.readouterr().err


def test_the_example(tmp_path):
    examples = MODELS.parent.parent / "examples"
    HOST.compile(tmp_path, "classifier", examples / "classifier.mlir")
    sources = examples / "classifier.c", "classifier.o"
    output_of("cc", "-I.", *STRICT, *sources, "-lm", "-pthread", folder=tmp_path)
    score = np.exp(8) / (np.exp(8) + 9)
    assert output_of("./a.out", folder=tmp_path).splitlines()[2] == f"class 2: {score:.3f}"
