"""Every kind of doubt, and what is done about it. `docs/doubts.md` is written from this table.

A kind may only inform if the result is right. Its message names nobody, so that a paper or a model's card can carry it.
Whoever raises a doubt adds the particulars.
"""

from collections.abc import Iterable
from enum import StrEnum, auto
from functools import partial
from typing import Self

from wsi_assets.errors import StudyError


class Effect(StrEnum):
    REFUSE = auto()
    EXCLUDE = auto()
    MARK = auto()
    INFORM = auto()


def _row(effect: Effect, message: str, key: str = "") -> tuple[auto, Effect, str, str]:
    return auto(), effect, message, key


_refuse, _exclude = partial(_row, Effect.REFUSE), partial(_row, Effect.EXCLUDE)
_mark, _inform = partial(_row, Effect.MARK), partial(_row, Effect.INFORM)


class Doubt(StrEnum):
    effect: Effect
    message: str
    key: str
    """The key of `study.toml` that overrides or settles it, if there is one."""

    def __new__(cls, kind: str, effect: Effect, message: str, key: str) -> Self:
        doubt = str.__new__(cls, kind)
        doubt._value_, doubt.effect, doubt.message, doubt.key = kind, effect, message, key
        return doubt

    @classmethod
    def of(cls, kind: str) -> "Doubt":
        """Return the doubt of a stored kind, or of a row of `warnings`, where a scan's kinds have a prefix."""
        return cls.__members__.get(kind.removeprefix("scan_").removeprefix("then_").upper(), cls.EARLIER_VERSION)

    @property
    def outcome(self) -> Effect:
        """Its effect on a study that goes on. That study has overridden any refusal, which then marks."""
        return Effect.MARK if self.effect is Effect.REFUSE else self.effect

    @property
    def of_scan(self) -> str:
        return f"scan_{self}"

    @property
    def of_model(self) -> str:
        return f"Its model is marked {self}: {self.message}"

    def refusal(self, particulars: str) -> StudyError:
        """The particulars should say how to settle it. The key is named in any case."""
        return StudyError(particulars if self.key in particulars else f"{particulars} To go on, set {self.key}.")

    # Patients and sheets
    TWIN_PATIENTS = _refuse("Ids that may be one patient count as two.", "ids_as_written")
    PLACEHOLDER_ID = _refuse("A placeholder such as NA counts as one patient's id.", "ids_as_written")
    REWRITTEN_PATIENT = _refuse("A spreadsheet seems to have rewritten a patient's id.", "ids_as_written")
    REWRITTEN_ID = _exclude("A spreadsheet has rewritten a slide's or scan's id, so its file is not found.")
    IDENTICAL_CONTENT = _mark("Two rows name files with the same content, which so counts twice.")
    DOUBTFUL_FILE = _mark("A slide's file was found under a name that is not quite its id.")
    UNKNOWN_PATIENTS = _inform("The table of patients lacks some patients, whose values count as missing.")
    LEFT_OUT = _inform("Slides that have no class or no outcome take no part.", "classes")
    NOT_IN_SPLITS = _inform("Slides that are in no split file take no part.", "splits")

    # What is predicted
    TWIN_LABELS = _refuse("Labels that are the same number, such as 1 and 01, may be one class or two.", "classes")
    PLACEHOLDER_LABEL = _refuse("A label such as none may be a class, or may mean that nothing is known.", "classes")
    CENSORSHIP = _refuse("It is not clear which value of the event column means that the event happened.", "positive")
    LOST_OUTCOMES = _refuse("Many of the living, or of those with an event, have no time or no status.", "where")
    UNEVEN_FOLLOW_UP = _mark("The patients who are left out for want of a time are mostly of one outcome.", "time")
    ASSUMED_POSITIVE = _refuse("A threshold is asked for, and neither class is plainly the positive one.", "positive")
    GIVEAWAY_COVARIATE = _refuse("A covariate all but gives the target away.", "not_shortcuts")
    UNKNOWN_COVARIATE = _mark("A covariate has a category that some fold never trained on.")
    MISSING_COVARIATE = _mark("Some patients lack a covariate, and got the training average.")
    FEW_FOR_COVARIATES = _mark("There are too few patients or events to weigh so many covariates.")

    # Sites, and other leaks
    SITES_HELD_OUT = _inform("Each fold is tested on sites that it did not train on.", "columns.site")
    SHARED_SITES = _mark("The same sites trained and tested the model, so it may do worse at a new one.", "splits")
    UNKNOWN_SITE = _mark("Some patients have no site, so their sites may be on both sides of a split.", "columns.site")
    SHARED_EXTERNAL_SITES = _mark("An external cohort shares sites with training, and site predicts the label.")
    SITE_GIVES_LABEL = _refuse("The site gives the label away, and whole sites cannot be held out.", "splits")
    SHORTCUT = _mark("A column such as the site predicts the label, and is shared with training.", "not_shortcuts")
    SEEN_PATIENTS = _refuse("The encoder or starting model trained on tested patients.", "allow_seen_patients")
    UNKNOWN_START = _refuse("The encoder or starting model may have trained on tested patients.", "allow_seen_patients")
    LOOK_ALIKES = _inform("Slides of two patients look like one slide, and are kept on one side of every split.")
    DIVIDED_LOOK_ALIKES = _refuse("What looks like one slide is on both sides of a split.", "allow_seen_patients")
    SEEN_BY_START = _mark("The starting model trained on patients who are held out for validation.")

    # Reading a slide
    UNUSABLE = _exclude("The slide or scan cannot be used, for the reason that its status gives.")
    UNREACHABLE = _inform("A file cannot be reached, and keeps the results that were made from its content.")
    NOT_LISTED = _inform("Object storage did not answer, and its files keep the results made from their content.")
    EARLIER_VERSION = _mark("A result was kept from an earlier release, whose rules were different.")
    RESOLUTION_IGNORED = _inform("A file's own resolution is absurd or contradicted, so the user's is used.")
    RESOLUTION_OVERRIDDEN = _mark("A resolution that the user gave replaced the one in a slide's file.", "source_mpp")
    RESOLUTION_AGAINST_STUDY = _exclude("A slide's resolution is far from the study's.", "source_mpp")
    RESOLUTION_AGAINST_OBJECTIVE = _exclude("A slide's resolution does not suit its objective.", "source_mpp")
    RESOLUTION_AGAINST_COHORT = _exclude("A slide's resolution is far from its cohort's.", "source_mpp")
    RESOLUTION_TOO_FINE = _exclude("A slide's resolution is finer than any scanner's.", "source_mpp")
    TWO_RESOLUTIONS = _exclude("A slide's file states two different resolutions.", "source_mpp")
    LEVELS_CORRECTED = _inform("The scale of a slide's padded levels was measured from their pixels.")
    LEVELS_IGNORED = _mark("A level that does not show its slide was not read, and may be another scene.")
    SEVERAL_SCENES = _inform("A slide has several scenes, and all are read.")
    SCENE_LEFT_OUT = _mark("A scene of a slide was not read.")
    IMAGES_LEFT_OUT = _mark("Some images in a slide's file were not read.")
    IMAGES_ABSENT = _mark("Some images of a slide cannot be found.")
    FILES_LEFT_OUT = _mark("Some DICOM files of a slide were not read.")
    CHUNKS_ABSENT = _mark("Some chunks of a slide's pixels are absent.")
    CHANNELS_IN_DOUBT = _mark("A slide's channels may not be red, green and blue.")
    BIT_DEPTH_INFERRED = _inform("A 16-bit file was scaled so that its glass is white.")
    ONE_PLANE_OF_SEVERAL = _inform("The middle plane of a focus stack was read, which is the one in focus.")
    NO_COLOUR_PROFILE = _inform("An image has no colour profile, and so is sRGB by convention.", "colour_profile")
    BAD_COLOUR_PROFILE = _mark("A slide's colour profile is damaged, so it was not converted.", "colour_profile")

    # Masks
    MUCH_REMOVED_AS_MARKS = _mark("Much of a slide was left out as pen or another mark.", "mask.remove_marks")
    MUCH_IN_SMALL_PIECES = _mark("Much of a slide was left out for being in small pieces.", "mask.min_tissue_mm2")
    GLASS_AS_TISSUE = _mark("Rules for photographs took the glass of a whole slide for tissue.", "preset")
    GREY_LEFT_OUT = _mark("An area with grain but no colour was left out of a mask.", "outlines")
    POSSIBLE_INK_KEPT = _mark("A mask keeps something that may be ink.", "outlines")
    POSSIBLE_EDGE_KEPT = _mark("A mask keeps something that may be a coverslip's edge.", "outlines")
    POSSIBLE_HAZE_KEPT = _mark("A mask keeps something that may be a smear of mountant.", "outlines")

    # Outlines and annotations
    UNREACHABLE_OUTLINES = _inform("The outlines cannot be reached, and still count as they were.", "outlines")
    UNREACHABLE_ANNOTATIONS = _inform("The annotations cannot be reached, and still count as they were.", "annotations")
    UNSUPPORTED_OUTLINE = _mark("A file among the outlines is of a kind that is not read.")
    UNMATCHED_OUTLINE = _mark("An outline is named after no slide, and is not used.")
    AMBIGUOUS_OUTLINE = _mark("A slide has two outlines, and neither is used.")
    UNOPENED_OUTLINE = _mark("An outline cannot be opened, and is not used.")
    OUTLINE_IGNORED = _mark("A slide's patches were cut elsewhere, so its outline is not used.")
    OUTLINE_WITHOUT_AREA = _inform("An outline's points, lines and detections are left out, since they have no area.")
    OUTLINE_OFF_SLIDE = _exclude("Part of an outline lies off its slide.", "outlines")
    OUTLINE_ON_GLASS = _exclude("An outline holds almost only glass.", "mask.min_saturation")
    MIXED_OUTLINE_CLASSES = _mark("The outlines mix drawn classes, and all count as tissue.", "outline_classes")
    ABSENT_OUTLINE_CLASS = _mark("No outline has one of the drawn classes that were chosen.", "outline_classes")
    UNSUPPORTED_ANNOTATION = _exclude("A file among the annotations is of a kind that is not read.")
    UNMATCHED_ANNOTATION = _exclude("An annotation is named after no slide.")
    AMBIGUOUS_ANNOTATION = _exclude("A slide has two annotations by one annotator.")
    UNOPENED_ANNOTATION = _exclude("An annotation cannot be opened.")
    UNREADABLE_ANNOTATION = _exclude("An annotation is damaged.")
    EMPTY_ANNOTATION = _exclude("An annotation marks no tissue.")
    NO_ANNOTATION_METRICS = _exclude("A slide's heatmap could not be compared with its annotations.")
    ANNOTATION_WITHOUT_AREA = _inform("An annotation's points, lines and detections are left out, having no area.")
    ANNOTATION_OFF_SLIDE = _mark("Part of an annotation lies off its slide.")
    MIXED_ANNOTATION_CLASSES = _mark("The annotations mix drawn classes, and all count.", "annotation_classes")
    ABSENT_ANNOTATION_CLASS = _mark("No annotation has one of the chosen drawn classes.", "annotation_classes")

    # Features and training
    PRECISION = _inform("The encoder ran at another precision than was asked for, and its features say so.")
    OVERFLOW = _inform("Patches that overflowed float16 were encoded in float32.")
    RUNTIME = _inform("The encoder ran in PyTorch, which is slower and gives the same features.")
    REPEATABILITY = _inform("A layer cannot give exactly the same numbers twice on a GPU.")
    OVERLAP = _inform("Patches that were cut elsewhere cannot overlap, and are used as they are.")
    DAMAGED_PATCHES = _inform("HiDisc trained without some patches that could not be read.")
    STAIN = _mark("A slide's stain could not be fitted, so it was not normalised.", "stain")
    FEATURES_GIVE_LABEL = _refuse("How the bags were computed or sampled follows the label.", "encoder")
    NO_PREDICTION = _exclude("A model cannot predict a slide: its bag is out of scale, or the result is not a number.")
    ARITHMETIC = _mark("Features that are used together were computed at different precisions.")
    MAX_PATCHES = _mark("Bags that are used together were sampled to different sizes.", "max_patches")
    NO_COORDINATES = _mark("A model that trained with coordinates was given a bag without them.")
    UNKNOWN_ENCODER = _mark("Of a bag and its model, only one says which encoder made its features.")
    CHOSEN_BY_LOSS = _inform("A sweep's best was chosen by its validation loss, for want of events.")
    FEW_FOR_OPERATING_POINT = _inform("A threshold was chosen on few patients. The test set measures what it does.")
    NO_HEATMAP = _inform("A heatmap could not be drawn.")
    NO_PICTURE = _inform("Some visual words have no picture.")

    # Reviews
    REVIEWED_LABELS = _mark("It trained on labels corrected with its predictions in view, which flatters its folds.")
    REVIEWED_UNFIT = _mark("It trained without slides ruled out with predictions in view, which flatters its folds.")
    REVIEWED_HELD_OUT = _inform("Reviews concern only slides that never train, and those are judged by the sheet.")
    REVIEW_LAPSED = _inform("A correction no longer counts, because its row of the sheet was edited.")
    REVIEW_DISPUTED = _inform("Two reviewers disagree about a slide.")

    # Scans
    COVARIATES = _mark("A scan lacks a covariate, or has a value that the model does not know.", "labels")
    STALE_MODEL = _mark("The study, or wsi-assets, has changed since this model was trained.")
    WITHDRAWN = _mark("The model trained on a patient who has since withdrawn.")
    NOT_ERASED = _inform("Something of a patient who has withdrawn is still stored. Use `forget` again.")
    OUTDATED = _inform("A score is the true record of an earlier model or release, and says so.", "rescore")
    SHIFT = _mark("The scan came in a batch that differs from the training slides, or from its inbox's baseline.")
    UNFIT = _mark("A reviewer has ruled a scan out.")
    NO_CASE = _inform("No case is found in a scan's name, so it is scored alone.", "case_pattern")
    NO_LABELS = _inform("An inbox's sheet gives none of its scans a label.", "labels")
    LABEL_SLIP = _inform("A row of an inbox's sheet nearly matches a scan, and is not used.")
    OTHER_LABEL = _inform("A scan's label is none of the model's classes, so it counts in no metric.")
    NOT_COMPARED = _inform("A rescan has not been compared with its first scan.", "rescan_of")
    DAMAGED_MODEL = _exclude("A deployed version cannot be loaded, and scores nothing.")


MARKING_SCORES = (
    *(Doubt.SHORTCUT, Doubt.GIVEAWAY_COVARIATE, Doubt.FEW_FOR_COVARIATES),
    *(Doubt.SEEN_PATIENTS, Doubt.UNKNOWN_START, Doubt.WITHDRAWN),
)
"""A model with such a mark may have learnt the wrong thing, was calibrated on patients that it knew, or must go."""
RaisedDoubt = tuple[Doubt, str]
"""A doubt, with its particulars."""


def marks_among(kinds: Iterable[str]) -> list[Doubt]:
    return sorted({doubt for doubt in map(Doubt.of, kinds) if doubt.outcome is Effect.MARK})
