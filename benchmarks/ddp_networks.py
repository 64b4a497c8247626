"""Train each network in `monai.networks.nets` under AutoDDP on two workers, and print the table in docs/ddp.md.

Every step's gradients are checked against those of the plain network. Exits with 1 if any is wrong.
"""

import argparse
import re
import sys
from collections.abc import Sequence

from ddp_catalogue import CATALOGUE, DOWNLOADS, uncovered
from ddp_workers import check_gradients, on_workers
from monai.networks import nets
from monai.utils import OptionalImportError

from monai_ddp_ext import AutoDDP


def row(name: str) -> str:
    build, inputs = CATALOGUE[name]
    try:
        model = AutoDDP(build())
    except (ImportError, OptionalImportError) as failure:
        return f"| {name} | not built | | {str(failure).splitlines()[0].partition(' (')[0]} |"
    check_gradients(model, inputs, steps=2)
    decision = model.decision
    assert decision is not None
    trainable = [name for name in decision.unused if model.module.get_parameter(name).requires_grad]
    return f"| {name} | {decision.mode or 'none'} | {len(trainable)} | {layers_of(trainable)} |"


def layers_of(names: Sequence[str]) -> str:
    layers = list(
        dict.fromkeys(re.sub(r"\.\d+(?=\.|$)", ".*", re.sub(r"\.(weight|bias)$", "", name)) for name in names)
    )
    return ", ".join(f"`{layer}`" for layer in layers[:3]) + (f" and {len(layers) - 3} more" if len(layers) > 3 else "")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("networks", nargs="*", metavar="NAME", help="only these")
    names = parser.parse_args().networks or [name for name in CATALOGUE if hasattr(nets, name.split()[0])]
    if unknown := [name for name in names if name not in CATALOGUE]:
        parser.error(f"{', '.join(unknown)}: not one of {', '.join(CATALOGUE)}")
    print("| Network | Mode needed | Unused parameters | In |\n| --- | --- | --- | --- |")
    problems = [f"{name} has no entry in ddp_catalogue.py" for name in uncovered()]
    for name in names:
        try:
            first, second = on_workers(row, name)
            print(first, flush=True)
            problems += [] if first == second else [f"{name}: the workers disagree"]
        except RuntimeError as failure:
            problems.append(f"{name}: {failure}")
    print("\n" + " ".join(f"{name} is left out: {why}." for name, why in DOWNLOADS.items()))
    sys.exit("\n".join(problems) or 0)


if __name__ == "__main__":
    main()
