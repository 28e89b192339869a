"""`wsi-assets init`, and `list` of the names that `study.toml` and `sql` take."""

from collections.abc import Iterator, Sequence
from importlib.resources import files
from pathlib import Path

from wsi_assets.cli.printing import complain, print_answer
from wsi_assets.encoders.catalog import ENCODERS, EncoderSpec
from wsi_assets.encoders.plugged_in import SLIDE_ENCODER, patch_encoder_of, spec_of_plugin
from wsi_assets.engine.queries import ready_queries
from wsi_assets.errors import StudyError
from wsi_assets.models.catalog import MODEL, MODELS, OF_PLUGINS
from wsi_assets.plugins.finding import Found, Plugins, installed
from wsi_assets.recipes import Tiling
from wsi_assets.slides.presets import PRESETS, Segmentation
from wsi_assets.study import STUDY_FILE

_KINDS = {"models": "model", "encoders": "encoder", "presets": "preset", "queries": "query"}
_BUILT_IN = "built in"


def template(name: str) -> str:
    return (files("wsi_assets.cli") / "templates" / f"{name}.toml").read_text(encoding="utf-8")


def write_template(folder: Path, name: str = "init") -> Path:
    path = folder / STUDY_FILE
    if path.exists():
        raise StudyError(f"{path} already exists. Edit it, or choose another folder.")
    folder.mkdir(parents=True, exist_ok=True)
    path.write_text(template(name), encoding="utf-8")
    return path


def print_choices(path: Path, only: str | None, plugins: Sequence[str], *, csv: bool) -> int:
    """Return the exit code. A broken study or package is named, and costs the list only what it would have added."""
    found, faults = _plugins(path, plugins) if only in {None, "models", "encoders"} else ([], [])
    choices, kinds = dict.fromkeys(_choices(found)), [_KINDS[only]] if only else list(_KINDS.values())
    by_kind = {kind: [row for row in choices if row[0] == kind] for kind in kinds}
    if csv:
        print_answer(("kind", "name", "about", "from"), [row for rows in by_kind.values() for row in rows], csv=True)
    else:
        for kind, rows in by_kind.items():
            width = 2 if all(source == _BUILT_IN for *_, source in rows) else 3
            print_answer((kind, "about", "from")[:width], [cells[:width] for _, *cells in rows])
            print()
    for fault in faults:
        complain(f"Plug-ins may be missing from this list. {fault}")
    return int(bool(faults))


def _plugins(path: Path, sources: Sequence[str]) -> tuple[list[Found], list[StudyError]]:
    found, faults = installed()
    found = [*Plugins(sources).named, *found]
    if path != Path() or Path(STUDY_FILE).exists():
        from wsi_assets.study.loading import load_study  # Outside a study, pydantic need not load.

        try:
            study = load_study(path)
            found = [*Plugins(study.plugins, study.folder).named, *found]
        except StudyError as fault:
            faults.append(fault)
    return found, faults


def _choices(found: Sequence[Found]) -> Iterator[tuple[str, str, str, str]]:
    """Yield each one's kind and name, what it is, and where it comes from."""
    for name, row in MODELS.items():
        yield "model", name, row.about, _BUILT_IN
    for name, spec in ENCODERS.items():
        yield "encoder", name, _about_encoder(spec), spec.hub_id or "your own weights file"
    for one in found:
        kind = "encoder" if one.plugin.kind == SLIDE_ENCODER else one.plugin.kind
        yield kind, one.plugin.name, _about_plugin(one), f"plug-in {one.plugin.origin}"
    for name, preset in PRESETS.items():
        yield "preset", name, _about_preset(preset), _BUILT_IN
    for name, path in ready_queries().items():
        yield "query", name, path.read_text(encoding="utf-8").partition("\n")[0].removeprefix("-- "), _BUILT_IN


def _about_plugin(found: Found) -> str:
    if found.plugin.kind == SLIDE_ENCODER:
        return f"A slide_encoder: one row for a slide, from the features of {patch_encoder_of(found) or 'any encoder'}."
    return OF_PLUGINS.about if found.plugin.kind == MODEL else _about_encoder(spec_of_plugin(found))


def _about_encoder(spec: EncoderSpec) -> str:
    return f"{spec.patch_px or Tiling().patch_px} px at {spec.mpp or Tiling().mpp:g} µm/px."


def _about_preset(preset: Segmentation) -> str:
    if preset.precut:
        return "Takes patches that are already cut."
    if preset.whole_field:
        return "Takes the whole image as tissue."
    if preset.min_tissue_mm2 is None:
        return "Keeps small pieces of tissue too, unless they are debris of a large specimen."
    return f"Keeps pieces of tissue from {preset.min_tissue_mm2:.2g} mm² up."
