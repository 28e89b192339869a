"""`wsi-assets heatmap`."""

import json
import shutil
from collections.abc import Callable, Iterable
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

from wsi_assets.cli.printing import progress_bars, say
from wsi_assets.errors import Status, StudyError, WsiAssetsError
from wsi_assets.execution.workers import Workers
from wsi_assets.operations.named_heatmaps import Heatmap, plan_heatmap
from wsi_assets.operations.scoring import chosen_model
from wsi_assets.plan.names import slug
from wsi_assets.recipes import HeatmapSettings
from wsi_assets.reports.slide_page import ATTENTION_NOTE, CONTRARY_NOTE, note_on_sample, write_standalone_page
from wsi_assets.scoring import NOTICE
from wsi_assets.serving.scorer import Scorer
from wsi_assets.stages.inputs import AnyOutput
from wsi_assets.stages.scan.scan_score import Prediction
from wsi_assets.stages.scan.scope import ScanScope
from wsi_assets.stages.slide.features import FeaturesStage
from wsi_assets.store.artifacts import METADATA
from wsi_assets.store.folders import copy_into


def draw_named(
    slide: str,
    study: Path,
    experiment: str | None,
    model_folder: Path | None,
    settings: HeatmapSettings,
    *,
    fold: str | None,
    preset: str | None,
    source_mpp: float | None,
    out: Path | None,
) -> None:
    with chosen_model(study, experiment, model_folder, preset, source_mpp) as (files, live):
        heatmap = plan_heatmap(slide, live, files, settings, fold, _predict)
        within = live.settings.folder / "reports" if live else Path()
        folder = out or within / "heatmaps" / _folder_name(heatmap, files.model.experiment, settings)
        _draw(heatmap, folder, files.model.experiment)


def parse_roi(text: str | None) -> tuple[int, int, int, int] | None:
    try:
        x, y, width, height = map(int, text.split(",")) if text else (0, 0, 1, 1)
    except ValueError:
        raise StudyError(f"--roi is '{text}'. Give x,y,width,height in level-0 pixels, as in 0,0,4000,3000.") from None
    return (x, y, width, height) if text else None


def _folder_name(heatmap: Heatmap, experiment: str, asked: HeatmapSettings) -> str:
    """A map of a region or of a chosen class lies beside the slide's usual one."""
    parts = [heatmap.inputs.subject.name, experiment, asked.class_name, *(("roi", *asked.roi) if asked.roi else ())]
    return "_".join(slug(str(part)) for part in parts if part is not None)


def _predict(scan: ScanScope) -> Prediction:
    with progress_bars() as show, closing(Workers()) as workers:
        return Scorer(workers).predict(scan, lambda share: show("features", share, 1))


def _draw(heatmap: Heatmap, folder: Path, experiment: str) -> None:
    with progress_bars() as show:
        features = (need for need in heatmap.task.needs if issubclass(need.stage, FeaturesStage))
        _make(features, lambda share: show("features", share, 1))
        _make([heatmap], lambda share: show("heatmap", share, 1))
    if (verdict := heatmap.verdict()).status != Status.OK:
        raise WsiAssetsError(f"The slide is unusable ({verdict.status}). {verdict.reason}")
    with TemporaryDirectory(prefix="wsi-assets-") as scratch:
        shutil.copytree(heatmap.artifact.folder, page := Path(scratch, "page"), ignore=shutil.ignore_patterns(METADATA))
        described = json.loads((page / "heatmap.json").read_bytes()) | {"experiment": experiment}
        (page / "heatmap.json").write_text(json.dumps(described, indent=2), encoding="utf-8")
        write_standalone_page(page, experiment)
        copy_into(page, folder)
    drawn, subject = heatmap.summary(), heatmap.inputs.subject
    score, seen = subject.score, ", which trained on this patient" if subject.seen_in_training else ""
    probability = f", with probability {score.confidence:.2f}" if score and score.confidence else ""
    say(
        f"{subject.name}: predicted {drawn.predicted}{probability}. The map is by folds {drawn.folds}{seen}. It shows "
        f"{drawn.kind} for {drawn.shown_class}, at {100 * drawn.overlap:g}% overlap by the {drawn.method} method."
    )
    for doubt in filter(None, (score.warning, *score.notes)) if score else ():
        say(doubt)
    if sampled := note_on_sample(described):
        say(sampled)
    if drawn.contrary_attention:
        say(f"{CONTRARY_NOTE} For the attention itself: --show attention")
    say(f"{ATTENTION_NOTE} {NOTICE}" if drawn.kind == "attention" else NOTICE)
    print(folder / "heatmap.png", folder / "index.html", sep="\n")


def _make(outputs: Iterable[AnyOutput], on_progress: Callable[[float], None]) -> None:
    """Use a fresh worker, so that what encoding held is free again for drawing."""
    with closing(Workers()) as workers:
        for output in outputs:
            Scorer(workers).make(output, on_progress)
