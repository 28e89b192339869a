"""Make a slide's heatmap for one class when it is first asked for. It comes from stored features, and is stored too."""

import threading

from wsi_assets.engine.layout import in_use
from wsi_assets.engine.workers import Workers
from wsi_assets.errors import Status
from wsi_assets.operations.named_files import Heatmap, heatmap_of_slide
from wsi_assets.pipeline.experiment.heatmap import require_class
from wsi_assets.recipes import HeatmapSettings
from wsi_assets.serving.inbox import Arrived
from wsi_assets.serving.live_study import LiveStudy
from wsi_assets.serving.scorer import make_output
from wsi_assets.viewer.lookup import NotFoundError, SlideQuery, StudyCache, ViewedSlide, find
from wsi_assets.viewer.tiles import SCORES, HeatLayer, MaskLayer

_IDLE_S = 60


class Heatmaps:
    """Makes heatmaps in a worker process, which ends when idle, since PyTorch takes more memory than all the rest."""

    def __init__(self) -> None:
        self._workers, self._lock = Workers(), threading.Lock()
        self._idle: threading.Timer | None = None

    def layer(self, cache: StudyCache, query: SlideQuery) -> HeatLayer:
        with cache.lock:
            wanted = find(cache, query), query.experiment or "", query.class_name
            if layer := _recorded(*wanted):
                return layer
            heatmap = _planned(cache.published, *wanted)
        if not heatmap.artifact.metadata():
            self._make(heatmap)
        heatmap.usability().require_usable()
        mask = heatmap.inputs.mask if heatmap.inputs.is_encoded_here else None
        within = MaskLayer(mask.path, mask.metadata().output) if mask else None
        return HeatLayer(heatmap.artifact, within)

    def close(self) -> None:
        self._workers.close()

    def _make(self, heatmap: Heatmap) -> None:
        with self._lock, in_use(heatmap.artifact.store):
            if self._idle:
                self._idle.cancel()
            try:
                make_output(self._workers, heatmap)
            finally:
                self._idle = threading.Timer(_IDLE_S, self._close_when_free)
                self._idle.daemon = True
                self._idle.start()

    def _close_when_free(self) -> None:
        with self._lock:
            self.close()


def _recorded(viewed: ViewedSlide, experiment: str, class_name: str | None) -> HeatLayer | None:
    """Return the heatmap that was made with a scan's score, if it is of this class and of today's mask."""
    (inbox, score), mask = viewed.scores.get(experiment, (None, None)), viewed.mask_layer()
    if not (inbox and score and mask) or score.settings != inbox.settings_hash(score.scan_id):
        return None
    heatmap = score.heatmap(inbox.plan.store)
    stored = heatmap and heatmap.metadata()
    if heatmap and stored and SCORES in stored.files and class_name in {None, stored.summary["shown_class"]}:
        return HeatLayer(heatmap, mask)
    return None


def _planned(study: LiveStudy, viewed: ViewedSlide, name: str, class_name: str | None) -> Heatmap:
    settings = HeatmapSettings(class_name=class_name, top=0, max_px=64, for_viewers=False)  # Only its numbers are used.
    if not viewed.inbox:
        experiment = study.plan.experiment(name)
        study.freshness.refresh()
        for slide in experiment.slides:
            is_it = slide.row.slide_id == viewed.ref.slide and slide.located and slide.located.file == viewed.file
            if is_it and (stage := heatmap_of_slide(study, name, slide, settings)):
                return experiment.plan(stage)
    elif name in viewed.scores:
        inbox, score = viewed.scores[name]
        if score.prediction.status == Status.OK and (model := inbox.model_of(score)):
            require_class(settings, model.classes)
            if heatmap := inbox.scope(Arrived(inbox, score.scan_id, viewed.file), model).heatmap(settings):
                return heatmap
    raise NotFoundError(f"{name} has no heatmap of it.")
