"""A small problem in GPU MODE's format."""

TASK = """\
files:
  - {"name": "submission.py", "source": "@SUBMISSION@"}
  - {"name": "task.py", "source": "task.py"}
  - {"name": "helpers.py", "source": "../common_helpers.py"}
  - {"name": "reference.py", "source": "reference.py"}
  - {"name": "eval.py", "source": "not_needed.py"}
lang: "py"
description: |
  Scale the columns.
tests:
  - {"rows": 4, "columns": 4, "kind": "normal", "seed": 1}
  - {"rows": 7, "columns": 7, "kind": "uniform", "seed": 2}
benchmarks:
  - {"rows": 30000, "columns": 30000, "kind": "normal", "seed": 3}
"""
REFERENCE = """\
import torch
from helpers import close

def generate_input(rows, columns, kind, seed):
    generator = torch.Generator(device="cuda").manual_seed(seed)
    draw = torch.randn if kind == "normal" else torch.rand
    a, w = (draw(*shape, device="cuda", generator=generator) for shape in [(rows, columns), (columns,)])
    return a, {"w": w, "scale": 0.5, "mode": "fast"}, torch.empty(rows, columns, device="cuda")

def ref_kernel(data):
    a, weights, output = data
    output[...] = a * weights["w"] * weights["scale"]
    return output

def check_implementation(data, output):
    return close(output.float(), ref_kernel(data)), "the problem's own words"
"""


def write_task(folder, task=TASK, reference=REFERENCE):
    folder.mkdir()
    (folder.parent / "common_helpers.py").write_text("def close(a, b): return a.allclose(b, 0, 0.01)")
    for name, text in {"task.yml": task, "reference.py": reference, "task.py": "input_t = tuple"}.items():
        (folder / name).write_text(text, encoding="utf-8", newline="")
    return folder
