"""Read the checkpoints that CLAM's own code saves, old or new. Their keys and shapes tell the model."""

import re
from pathlib import Path

import torch

from wsi_assets.errors import StudyError, some_of
from wsi_assets.models.aggregator import Aggregator, build_model
from wsi_assets.recipes import ClamSettings, ModelRecipe

State = dict[str, torch.Tensor]
_OPEN_GATE = 30.0
"""Its sigmoid is 1 in float32."""

# From CLAM's layers to ours. The number after attention_net depends on whether there was dropout.
_LAYERS = {
    r"attention_net\.0|fc\.0|classifier\.0": "embedding",
    r"attention_net\.[23]\.(attention_a\.0|module\.0|attention_b\.0)": "gates",
    r"attention_net\.[23]\.(attention_c|module\.[23])": "scores",
    r"classifiers(\.\d+)?|classifier(\.[23])?": "classifier",
    r"instance_classifiers\.\d+": "instance_classifiers",
}


def read_clam_checkpoint(path: Path, classes: tuple[str, ...], *, subtyping: bool) -> Aggregator:
    state = _in_our_layout(path, _tensors(path))
    if (count := len(state["classifier.weight"])) != len(classes):
        raise StudyError(f"{path} has {count} classes, and --classes names {len(classes)}.")
    if "scores.weight" in state:
        branches, attention_width = state["scores.weight"].shape
        clam = ClamSettings(size="big" if attention_width == 384 else "small")
        recipe = ModelRecipe(
            model="clam_mb" if branches > 1 else "clam_sb", classes=classes, subtyping=subtyping, clam=clam
        )
        if len(state["gates.weight"]) == attention_width:  # Ungated attention is gated attention with an open gate.
            for name, value in (("gates.weight", 0.0), ("gates.bias", _OPEN_GATE)):
                state[name] = torch.cat([state[name], torch.full_like(state[name], value)])
    else:
        recipe = ModelRecipe(model="mil" if count == 2 else "mmil", classes=classes, subtyping=subtyping)
    model = build_model(state["embedding.weight"].shape[1], recipe)
    try:
        model.load_state_dict(state)
    except RuntimeError as error:
        raise StudyError(f"{path} is not one of CLAM's models: {' '.join(str(error).split())[:300]}") from None
    return model.eval()


def _tensors(path: Path) -> State:
    if not path.is_file():
        raise StudyError(f"{path} does not exist.")
    with path.open("rb") as file:
        try:
            state = torch.load(file, map_location="cpu", weights_only=True)
        except Exception:  # A damaged pickle can raise anything at all.
            raise StudyError(f"{path} is damaged, or holds more than tensors. Nothing else is unpickled.") from None
    if not isinstance(state, dict) or not all(isinstance(value, torch.Tensor) for value in state.values()):
        raise StudyError(f"{path} is not a state dict, such as CLAM's s_0_checkpoint.pt.")
    if not all(value.isfinite().all() for value in state.values()):
        raise StudyError(f"{path} holds NaN or infinite weights: its training diverged.")
    return state


def _in_our_layout(path: Path, stored: State) -> State:
    """Stack what CLAM keeps as one layer per class or per gate."""
    # Training on several GPUs puts "module" before or after the first name.
    named = {re.sub(r"^module\.|^(\w+\.)module\.", r"\1", key): value for key, value in stored.items()}
    stacks: dict[str, list[torch.Tensor]] = {}
    for key in sorted(named, key=lambda key: re.sub(r"\d+", lambda number: number[0].zfill(4), key)):
        layer, _, kind = key.rpartition(".")
        ours = next((name for pattern, name in _LAYERS.items() if re.fullmatch(pattern, layer)), None)
        if ours:
            stacks.setdefault(f"{ours}.{kind}", []).append(named[key].float())
        elif layer != "instance_loss_fn":
            raise StudyError(f"{path} is not one of CLAM's models: it has a layer '{layer or key}'.")
    needed = {"embedding.weight", "classifier.weight", *(["gates.weight"] if "scores.weight" in stacks else [])}
    if absent := sorted(needed - stacks.keys()):
        raise StudyError(f"{path} is not one of CLAM's models: it lacks {some_of(absent)}.")
    return {name: torch.cat(stack) for name, stack in stacks.items()}
