"""The generator: what it reads from ops.yaml, and what it refuses."""

import subprocess
import sys
from pathlib import Path

import pytest

from codegen.schema import SchemaError, parse

ROOT = Path(__file__).parents[1]
ENTRY = """\
# A comment, so that the entry does not start on line 1.
- op: nudge_
  args: (Tensor[] param, Tensor rate, Tensor[] extra, double by=0.5, bool twice=false)
  output: Tensor[](param_out){param.size()}, Tensor[](extra_out){param.size()}
  infer_meta:
    func: NudgeInferMeta
  kernel:
    func: nudge
    data_type: param
  data_transform:
    support_trans_dtype: rate
  optional: extra, extra_out
  inplace: (param -> param_out), (extra -> extra_out)
"""


def generate(text, folder):
    (folder / "ops.yaml").write_text(text)
    command = [sys.executable, "-m", "codegen", folder / "ops.yaml", folder / "out"]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)


def test_an_entry_becomes_a_kernel_a_registration_glue_and_a_binding(tmp_path):
    assert generate(ENTRY, tmp_path).returncode == 0
    text = {path.name: " ".join(path.read_text().split()) for path in tmp_path.glob("out/**/*.*")}
    assert "const paddle::optional<Tensors>& extra, double by, bool twice," in text["kernels.h"]
    assert "PD_REGISTER_KERNEL(paddle_ext_nudge, CPU" in text["register_cpu.cc"]
    assert "PD_REGISTER_KERNEL(paddle_ext_nudge, GPU" in text["register_gpu.cc"]
    assert "InputAt(1).SetDataType" in text["register_cpu.cc"]
    assert '{"param_out", 0}, {"extra_out", 2}' in text["glue.cc"]
    assert (
        "extra: Sequence[Tensor] | None = None, by: float = 0.5, twice: bool = False"
        in text["_ops.py"]
    )


@pytest.mark.parametrize(
    ("old", "new", "line", "message"),
    [
        ("  optional:", "  optinal:", 12, "unknown key 'optinal'"),
        ("  optional:", "  traits: pir::Pure\n  optional:", 12, "can't read 'pir::Pure'"),
        ("  optional:", "  op: other_\n  optional:", 12, "given twice"),
        ("  infer_meta:\n    func: NudgeInferMeta\n", "", 2, "'infer_meta' is missing"),
        ("double by", "Scalar by", 3, "unknown type 'Scalar'"),
        ("by=0.5", "by=much", 3, "'much' is not a default"),
        ("Tensor rate", "Tensor param", 3, "'param' is taken"),
        ("twice=false)", "twice=false, Tensor late)", 3, "before the attributes"),
        ("twice=false)", "twice=false", 3, "round brackets"),
        ("(param_out){param.size()}", "(param_out)", 4, "can't read"),
        ("(param_out){param.size()}", "(param_out){rate.size()}", 4, "no list argument"),
        ("func: nudge", "func: nudge_gradients", 8, "backward op"),
        ("data_type: param", "data_type: extra", 9, "'extra' is not one of"),
        ("dtype: rate", "dtype: rat", 11, "'rat' is not one of"),
        ("dtype: rate", "dtype: param", 13, "would go to a copy"),
        ("extra, extra_out", "extra", 13, "likewise optional"),
        (", (extra -> extra_out)", "", 13, "'extra_out' is not in place"),
        ("(param -> param_out)", "(by -> param_out)", 13, "from a tensor argument"),
        ("    func: nudge", "    func: nudge: x", 8, "mapping values"),
        ("extra_out)\n", "extra_out)\n" + ENTRY, 15, "defined twice"),
    ],
)
def test_a_bad_entry_is_refused_with_its_line(tmp_path, old, new, line, message):
    (tmp_path / "ops.yaml").write_text(ENTRY.replace(old, new, 1))
    with pytest.raises(SchemaError, match=f"ops.yaml:{line}: .*{message}"):
        parse(tmp_path / "ops.yaml")


def test_an_op_whose_name_a_released_format_has_is_registered_apart(tmp_path):
    (old := tmp_path / "format1").mkdir()
    for folder in (old, tmp_path):
        (folder / "ops.yaml").write_text(ENTRY)
    ops = parse(tmp_path / "ops.yaml", [old / "ops.yaml"])
    assert [(op.cpp_name, op.registered_name) for op in ops] == [
        ("Format1Nudge", "paddle_ext_nudge"),
        ("Nudge", "paddle_ext_nudge_v2"),
    ]


def test_the_build_gets_one_line_and_no_files(tmp_path):
    done = generate(ENTRY.replace("double", "quad"), tmp_path)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert not (tmp_path / "out").exists()
