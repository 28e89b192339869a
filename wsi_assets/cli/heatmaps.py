"""`wsi-assets heatmap`."""

import json
import shutil
from collections.abc import Callable, Iterable
from contextlib import closing
from pathlib import Path

from wsi_assets.cli.printing import progress_bars, say
from wsi_assets.errors import Status, StudyError, WsiAssetsError
from wsi_assets.execution.workers import Workers
from wsi_assets.operations.named_heatmaps import Heatmap, plan_heatmap
from wsi_assets.operations.opening import chosen_model, opened
from wsi_assets.plan.names import slug
from wsi_assets.recipes import HeatmapSettings
from wsi_assets.reports.slide_page import ATTENTION_NOTE, CONTRARY_NOTE, write_standalone_page
from wsi_assets.scoring import NOTICE
from wsi_assets.serving.named_files import NamedFiles
from wsi_assets.serving.scorer import Scorer
from wsi_assets.stages.inputs import AnyOutput
from wsi_assets.stages.slide.features import FeaturesStage
from wsi_assets.store.artifacts import METADATA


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
    with chosen_model(study, experiment, model_folder) as (model, store):
        live = opened(study) if experiment else None
        heatmap = plan_heatmap(slide, live, NamedFiles(store, model, preset, source_mpp), settings, fold)
        within = live.settings.folder / "reports" if live else Path()
        folder = out or within / "heatmaps" / f"{slug(heatmap.inputs.subject.name)}_{model.experiment}"
        _draw(heatmap, folder, model.experiment)


def parse_roi(text: str | None) -> tuple[int, int, int, int] | None:
    try:
        x, y, width, height = map(int, text.split(",")) if text else (0, 0, 1, 1)
    except ValueError:
        raise StudyError(f"--roi is '{text}'. Give x,y,width,height in level-0 pixels, as in 0,0,4000,3000.") from None
    return (x, y, width, height) if text else None


def _draw(heatmap: Heatmap, folder: Path, experiment: str) -> None:
    with progress_bars() as show:
        features = (need for need in heatmap.task.needs if issubclass(need.stage, FeaturesStage))
        _make(features, lambda share: show("features", share, 1))
        _make([heatmap], lambda share: show("heatmap", share, 1))
    if (verdict := heatmap.verdict()).status != Status.OK:
        raise WsiAssetsError(f"The slide is unusable ({verdict.status}). {verdict.reason}")
    if (folder / "heatmap.json").exists():  # An earlier heatmap's patches have other names.
        for patch in (*folder.glob("top/*_x_*_y_*_a_*.png"), *folder.glob("bottom/*_x_*_y_*_a_*.png")):
            patch.unlink()
    shutil.copytree(heatmap.artifact.folder, folder, ignore=shutil.ignore_patterns(METADATA), dirs_exist_ok=True)
    described = json.loads((folder / "heatmap.json").read_bytes()) | {"experiment": experiment}
    (folder / "heatmap.json").write_text(json.dumps(described, indent=2), encoding="utf-8")
    write_standalone_page(folder, experiment)
    drawn, subject = heatmap.summary(), heatmap.inputs.subject
    seen = ", which trained on this patient" if subject.seen_in_training else ""
    say(
        f"{subject.name}: predicted {drawn.predicted} by folds {drawn.folds}{seen}. "
        f"The map shows {drawn.kind} for {drawn.shown_class}, "
        f"at {100 * drawn.overlap:g}% overlap by the {drawn.method} method."
    )
    if drawn.contrary_attention:
        say(f"{CONTRARY_NOTE} For the attention itself: --show attention")
    say(f"{ATTENTION_NOTE} {NOTICE}" if drawn.kind == "attention" else NOTICE)
    print(folder / "heatmap.png", folder / "index.html", sep="\n")


def _make(outputs: Iterable[AnyOutput], on_progress: Callable[[float], None]) -> None:
    """Use a fresh worker, so that what encoding held is free again for drawing."""
    with closing(Workers()) as workers:
        for output in outputs:
            Scorer(workers).make(output, on_progress)
