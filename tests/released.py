"""What the first release offered. Its record, tests/reference/release_v1, is never made anew."""

import ast
from pathlib import Path

REFERENCE = Path(__file__).parent / "reference"
FORK = REFERENCE / "fork_v1"
RECORD = REFERENCE / "release_v1"

_MODEL = REFERENCE / "checkpoint_v1" / "model"
_DATA = REFERENCE / "checkpoint_v1" / "train.jsonl"


def stored_jobs(toy):
    """The runs whose weights and metrics are on record. Their model is stored too."""
    base = f"model.path={_MODEL} data.train_files={_DATA} data.val_files={_DATA}"
    return {
        "grpo": f"{base} actor.use_kl_loss=true trainer.save_freq=1",
        "ppo": f"{base} {toy.ppo} critic.model.path={_MODEL} trainer.save_freq=1",
    }


def public_names(path):
    """What a file defines, as `name` or `Class.name`, each with its parameters if it has any."""
    return dict(_names(ast.parse(Path(path).read_text()).body, ""))


def _names(body, prefix):
    for node in body:
        if isinstance(node, ast.Assign | ast.AnnAssign):
            for target in getattr(node, "targets", None) or [node.target]:
                for name in (each.id for each in ast.walk(target) if isinstance(each, ast.Name)):
                    if not name.startswith("_"):
                        yield prefix + name, None
        elif isinstance(node, ast.ClassDef) and not node.name.startswith("_"):
            yield node.name, None
            yield from _names(node.body, f"{node.name}.")
        elif isinstance(node, ast.FunctionDef) and (node.name == "__init__" or node.name[0] != "_"):
            arguments = [*node.args.posonlyargs, *node.args.args, *node.args.kwonlyargs]
            yield prefix + node.name, [each.arg for each in arguments]
