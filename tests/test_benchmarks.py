import functools
import subprocess
import sys

import pytest
import toy

from benchmarks.compiled_cost import kernels
from benchmarks.contest import compete
from transformer.errors import UserError
from transformer.presets import load_config


def test_another_checkout_is_timed_by_its_own_benchmark(tmp_path):
    """Ours may import a module that the other's package lacks."""
    for package in ("transformer", "benchmarks"):
        (tmp_path / package).mkdir()
        (tmp_path / package / "__init__.py").touch()
    (tmp_path / "benchmarks/training.py").write_text("import transformer; print(transformer.__file__)")
    program = f"import benchmarks.contest as ours; ours.use_checkout({str(tmp_path)!r}); import benchmarks.training"
    printed = subprocess.check_output([sys.executable, "-c", program], cwd=toy.ROOT, text=True)
    assert printed.strip() == str(tmp_path / "transformer/__init__.py")


def test_a_missing_corpus_gets_one_error(unbroken, tmp_path):
    command = [sys.executable, "-m", "benchmarks.decoding", f"--workdir={unbroken}", f"--test={tmp_path}/absent"]
    result = subprocess.run(command, cwd=toy.ROOT, text=True, capture_output=True)
    assert result.returncode == 1
    [line] = result.stderr.splitlines()
    assert line.startswith(f"error: {tmp_path}/absent")


def test_a_contenders_error_reaches_the_process_that_started_it():
    with pytest.raises(UserError, match="absent"):
        compete({"ours": functools.partial(load_config, "absent")}, rounds=1, seconds=1, warm_up=1)


@pytest.mark.parametrize(
    ("root", "elements"),
    [("f32[2,100] slice(%wide), slice={[0:2], [0:100]}", 200), ("f32[50,100] negate(%wide)", 5000)],
)
def test_a_kernel_reads_only_what_it_needs_of_an_array_that_it_converts(root, elements):
    text = f"""
%inner (narrow: bf16[50,100]) -> f32[] {{
  %narrow = bf16[50,100] parameter(0)
  %wide = f32[50,100] convert(%narrow)
  ROOT %result = {root}
}}

ENTRY %main (x: bf16[50,100]) -> f32[] {{
  %x = bf16[50,100] parameter(0)
  ROOT %y = {root.split()[0]} fusion(%x), kind=kLoop, calls=%inner
}}
"""
    [kernel] = kernels(text)
    assert (kernel.bytes_read, kernel.bytes_written) == (2 * elements, 4 * elements)
