"""Resolve the encoders that a study names, and plan the HiDisc runs of those that it trains."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from wsi_assets.cohorts.sheet import SheetRow
from wsi_assets.encoders.catalog import ENCODERS, EncoderSpec
from wsi_assets.encoders.plugged_in import ENCODER, SLIDE_ENCODER, patch_encoder_of, require_buildable, spec_of_plugin
from wsi_assets.engine.hub_pins import HubPins
from wsi_assets.engine.layout import store_of
from wsi_assets.engine.sources import SourceFile
from wsi_assets.engine.stage import AnyOutput
from wsi_assets.errors import StudyError, blaming, suggest
from wsi_assets.pipeline.plan.cohorts import CohortPlan
from wsi_assets.pipeline.registry import wanted_in
from wsi_assets.pipeline.slide.features import FeatureSpace, SlideEncoder
from wsi_assets.pipeline.slide.hidisc_encoder import HidiscEncoderStage
from wsi_assets.pipeline.slide.scope import PretrainingScope
from wsi_assets.plugins.finding import Found, Plugins
from wsi_assets.recipes import HiDiscSettings, Tiling
from wsi_assets.scoring.seen import seen_by_weights
from wsi_assets.study.schema import EncoderSettings, StudySettings

_NETWORK_KEYS = ("architecture", "pooling", "input_px", "mean", "std")
_SPEC_KEYS = (*_NETWORK_KEYS, "revision", "precision", "colour_profile", "stain", "max_patches", "storage")


def feature_space(
    study: StudySettings, name: str, plugins: Plugins | None = None, *, _within: tuple[str, ...] = ()
) -> FeatureSpace:
    """Resolve an entry of `[encoders]`, a built-in name, a plug-in's name or a timm model's hub id."""
    plugins = plugins or Plugins(study.plugins, study.folder)
    if name in study.encoders and name not in _within:
        with blaming(f"encoders.{name}"):
            return _from_table(study, name, plugins, (*_within, name))
    space = named_space(name, study.tiling, plugins, others=[own for own in study.encoders if own not in _within])
    return replace(space, encoder=replace(space.encoder, pins=HubPins(store_of(study.folder))))


def named_space(
    name: str, tiling: Tiling, plugins: Plugins | None = None, *, others: Sequence[str] = ()
) -> FeatureSpace:
    """An encoder's own geometry applies wherever the study keeps the default."""
    spec = _named_spec(name, plugins or Plugins(), others)
    own = {key: getattr(spec, key) for key in ("mpp", "patch_px") if getattr(tiling, key) == getattr(Tiling(), key)}
    tiling = replace(tiling, **{key: value for key, value in own.items() if value})
    return FeatureSpace(name=name, encoder=spec, weights=None, tiling=tiling)


def seen_by(space: FeatureSpace) -> frozenset[str]:
    """Return the hashes of patients and files that a HiDisc encoder's weights carry, from this study or another."""
    return seen_by_weights(space.weights.path) if space.weights else frozenset()


def _named_spec(name: str, plugins: Plugins, others: Sequence[str]) -> EncoderSpec:
    if name in ENCODERS:
        return ENCODERS[name]
    if "/" in name:
        hub_id = name.removeprefix("https://huggingface.co/").rstrip("/")
        rows = (spec for spec in ENCODERS.values() if spec.pooling != "stage3_mean")
        named = (spec for spec in rows if str(spec.hub_id).casefold() == hub_id.casefold())  # The hub ignores case.
        return next(named, EncoderSpec(hub_id=hub_id.removeprefix("hf-hub:").removeprefix("hf_hub:")))
    if found := plugins.find(ENCODER, name):
        return spec_of_plugin(found)
    if name in plugins.names(SLIDE_ENCODER):
        raise StudyError(f"'{name}' is a slide encoder. Give it a table: [encoders.{name}] slide_encoder = \"{name}\".")
    raise StudyError(
        f"There is no encoder '{name}'. {suggest(name, [*plugins.names(ENCODER), *ENCODERS, *others])} "
        "A timm model goes by its hub id, such as 'timm/resnet18.a1_in1k', and a plug-in's file goes in plugins."
    )


def _base_of(name: str, table: EncoderSettings, plugins: Plugins) -> str | None:
    """A table that is named like an encoder adjusts that one."""
    if table.base or name in ENCODERS or name in plugins.names(ENCODER):
        return table.base or name
    stands_alone = table.architecture if table.weights else table.method
    return name if not stands_alone and plugins.find(ENCODER, name) else None


def _from_table(study: StudySettings, name: str, plugins: Plugins, within: tuple[str, ...]) -> FeatureSpace:
    table = study.encoders[name]
    if (parent := study.encoders.get(table.base or "")) and parent.method:
        raise StudyError(f"'{table.base}' is trained by this study, so it cannot be a base. Name its weights file.")
    pooler = _slide_encoder(table.slide_encoder, plugins) if table.slide_encoder else None
    trained_on = patch_encoder_of(pooler) if pooler else None
    base_name = _base_of(name, table, plugins) or (None if table.architecture else trained_on)
    if base_name:
        base = feature_space(study, base_name, plugins, _within=within)
    elif table.method and not table.weights:
        input_px = table.patch_px or study.tiling.patch_px
        from_scratch = EncoderSpec(architecture="resnet50", input_px=input_px, mean=(0, 0, 0), std=(1, 1, 1))
        base = FeatureSpace(name=name, encoder=from_scratch, weights=None, tiling=study.tiling)
    elif table.architecture and table.weights:
        base = FeatureSpace(name=name, encoder=EncoderSpec(), weights=None, tiling=study.tiling)
    else:
        raise StudyError("It needs a base encoder, or else a timm architecture and its weights.")
    if base.encoder.plugin and (stray := sorted(table.model_fields_set & {"architecture", "pooling"})):
        raise StudyError(f"{stray[0]} has no effect on a plug-in, whose code decides that. Remove it.")
    if table.revision and not base.encoder.hub_id:
        raise StudyError("revision has no effect on an encoder that is not from the hub. Remove it.")
    if table.weights and not table.weights.is_file():
        raise StudyError(f"The weights {table.weights} do not exist. Correct the path.")

    def given(*keys: str) -> dict[str, Any]:
        return table.model_dump(include=set(keys), exclude_none=True)

    space = FeatureSpace(
        name=name,
        encoder=replace(base.encoder, **given(*_SPEC_KEYS)),
        weights=SourceFile.read("weights", table.weights) if table.weights else base.weights,
        tiling=replace(base.tiling, **given("mpp", "patch_px", "overlap")),
        slide_encoder=SlideEncoder(pooler.plugin) if pooler else base.slide_encoder,
    )
    if space.slide_encoder and table.method:
        raise StudyError("A slide encoder has not learnt the features of an encoder that this study trains.")
    if space.slide_encoder and space.tiling.overlap:
        raise StudyError("A slide encoder takes patches that do not overlap. Give its table overlap = 0.")
    if trained_on and trained_on not in {name, *_bases(study, base_name)}:
        raise StudyError(f'{table.slide_encoder} takes only the features of {trained_on}. Set base = "{trained_on}".')
    return space


def _slide_encoder(name: str, plugins: Plugins) -> Found:
    if found := plugins.find(SLIDE_ENCODER, name):
        require_buildable(found.plugin)
        return found
    raise StudyError(
        f"There is no slide encoder '{name}'. {suggest(name, plugins.names(SLIDE_ENCODER))} "
        "Its plug-in's file goes in plugins."
    )


def _bases(study: StudySettings, name: str | None) -> list[str]:
    """Return the name, that of its base, and so on."""
    names: list[str] = []
    while name and name not in names:
        names.append(name)
        name = study.encoders.get(name, EncoderSettings()).base
    return names


class EncoderPlan(NamedTuple):
    space: FeatureSpace
    seen: frozenset[str]
    """Hashes of the patients and files that trained it."""
    hidisc: HiDiscSettings | None = None
    outputs: Sequence[AnyOutput] = ()
    """What the study makes to train it."""


def plan_hidisc(
    start: FeatureSpace, settings: HiDiscSettings, cohort: CohortPlan, rows: Sequence[SheetRow], *, run: str
) -> EncoderPlan:
    if not all(leaf.settings.slides for leaf in cohort.leaves):
        raise StudyError(f"HiDisc needs pixels, and cohort '{cohort.name}' brings features.")
    scope = PretrainingScope(
        planner=cohort.planner,
        cohort=cohort.name,
        subject=run,
        partition=run,
        slides=[(row, own.slide) for row in rows if (own := cohort.located.get(row.slide_id)) and own.slide],
        balance_column=cohort.sheet.column(settings.balance_by) if settings.balance_by else None,
        encoder=start.encoder,
        start=start.weights if isinstance(start.weights, SourceFile) else None,
        tiling=replace(start.tiling, overlap=0.0),  # Two patches that share pixels would be too easy a pair.
        settings=settings,
        seen_by_start=seen_by(start),
    )
    trained = scope.output(HidiscEncoderStage.of)
    return EncoderPlan(replace(start, weights=trained), trained.inputs.hashes, settings, [*wanted_in(scope)])
