"""Print pip constraints that hold each declared dependency at its floor, for `make test-lowest`."""

import re
import tomllib
from pathlib import Path

# Our floor is for PyTorch's CUDA 12 builds. PyPI's build needs this one.
RAISED_BY_TORCH = {"cuda-bindings": "13.0"}

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
for requirements in (project["dependencies"], *project["optional-dependencies"].values()):
    for requirement in requirements:
        if floor := re.match(r"([\w-]+)(?:\[.*\])?>=([\d.]+)", requirement):
            name, version = floor.groups()
            version = RAISED_BY_TORCH.get(name, version)
            print(f"{name}=={version if '.' in version else f'{version}.0'}.*")
