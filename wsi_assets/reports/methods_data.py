"""The methods' paragraphs on who was studied, and on how a slide became a bag of features."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from wsi_assets.bags.provenance import INT8
from wsi_assets.cohorts.sheet import SITE
from wsi_assets.cohorts.targets import FollowUp
from wsi_assets.errors import counted
from wsi_assets.grouping import grouped
from wsi_assets.recipes import HiDiscSettings, Splits
from wsi_assets.reports.citations import cite
from wsi_assets.reports.facts import Facts
from wsi_assets.reports.wording import MOST_LISTED, listed, percent, ranging, slides_of_patients
from wsi_assets.slides.presets import Segmentation

_STRATA = {None: "class", "value": "quantiles of the outcome", "risk": "whether the event happened"}
_POOLINGS = {
    "stage3_mean": "the mean of its third stage",
    "class_and_mean": "its class token joined to the mean of its patch tokens",
}
_STATED = ("tool", "encoder", "level", "patch_um", "patch_px", "magnification", "mpp")
_PATH = re.compile(r"^[/~.]|\\|/.*/|\.(pth?|bin|ckpt|safetensors)$")
"""Another tool's files may state anything, such as where they were made."""


def flow(facts: Facts) -> Iterator[str]:
    for number, cohort in enumerate(facts.flow.cohorts):
        steps = grouped((step["kind"], step) for step in facts.flow.steps(cohort))
        name = f"The {'external ' if number else ''}cohort {cohort}"
        if not steps["excluded"]:
            yield f"{name} held {slides_of_patients(steps['sheet'][0])}, and none was left out."
            continue
        yield f"{name} held {slides_of_patients(steps['sheet'][0])}."
        reasons = (f"{counted(step['slides'], 'slide')} {step['reason']}" for step in steps["excluded"])
        yield f"We left out {listed(reasons)}."
        yield f"That left {slides_of_patients(steps['analysed'][0])}."


def outcome(facts: Facts) -> Iterator[str]:
    *time, column = facts.protocol.target
    if facts.quantity == "risk":
        times = f"the first of the columns {listed(time)} with a value" if time[1:] else f"the column {time[0]}"
        value = f", in which {facts.protocol.event_value} marked it" if facts.protocol.event_value else ""
        unit = f", in {facts.protocol.time_unit}," if facts.protocol.time_unit else ""
        yield "The outcome was the time to an event, and patients without it were censored."
        yield f"The time{unit} came from {times}, and the event from {column}{value}."
    elif facts.quantity == "value":
        yield f"The outcome was the number in the column {column}."
    else:
        yield from _classes(facts, column)
    for cohort in facts.flow.cohorts:
        groups = {step["reason"]: step for step in facts.flow.steps(cohort) if step["kind"] == "outcome"}
        if len(groups) > MOST_LISTED:
            yield f"In {cohort}, a class had {ranging((step['patients'] for step in groups.values()), 'patient')}."
        elif groups and facts.recipe.classes:
            sizes = (f"{counted(step['patients'], 'patient')} of class {name}" for name, step in groups.items())
            yield f"The cohort {cohort} then had {listed(sizes)}."
        elif groups:
            events, censored = (groups[name]["patients"] for name in ("event", "censored"))
            yield f"In {cohort}, the event happened to {counted(events, 'patient')} of {events + censored:,}."
    corrected, unfit = (facts.planned.get(name, 0) for name in ("corrected_labels", "unfit_slides"))
    if corrected or unfit:
        yield (
            f"A review that could see the predictions corrected the outcome of {counted(corrected, 'slide')} and ruled "
            f"out {counted(unfit, 'slide')}. Only training followed it: held-out patients were judged by the original "
            "outcomes, with all their slides."
        )


def splits(facts: Facts) -> Iterator[str]:
    settings: Splits = facts.planned["splits"]
    yield _scheme(settings, len(facts.folds), facts.protocol.test_where)
    if not settings.folder:
        yield f"Draws were {_stratification(facts)}, with seed {settings.seed}."
    if settings.scheme == "leave_one_out":
        yield f"Training and validation patients came from all other values of {settings.group_by}."
    elif settings.group_by:
        yield f"All patients with one value of {settings.group_by} stayed in the same part."
    if settings.group_by == SITE and facts.protocol.has_barcodes:
        yield "Where the sheet gave no site, it was the code of the tissue source site in the TCGA barcode."
    if facts.protocol.holds_sites_out:
        yield "Each fold was tested only on sites that had no part in its training or validation."
    else:
        yield "A test patient's site may also have had a part in training."
    if (share := facts.planned["label_fraction"]) < 1:
        yield f"Each fold trained on a random {percent(share)} of its training patients."
    sizes = (
        f"{ranging(map(len, facts.patients_in(part)), 'patient')} for {use}"
        for part, use in (("train", "training"), ("val", "validation"), ("test", "testing"))
        if any(facts.patients_in(part))
    )
    yield f"A fold had {listed(sizes)}, and no patient was in two of its parts."
    if facts.quantity == "risk":
        own = facts.flow.analysed(facts.flow.cohorts[0])
        with_event = {one.case_id for one in own if isinstance(one.label, FollowUp) and one.label.event}
        events = (len(with_event & patients) for patients in facts.patients_in("train"))
        yield f"Its training patients had {ranging(events, 'event')}."
    tested = Counter(patient for fold in facts.patients_in("test") for patient in fold)
    everyone = len({one.case_id for one in facts.flow.analysed(facts.flow.cohorts[0])})
    if not tested:
        yield "No patient of this cohort was tested."
    elif len(tested) == everyone == tested.total():
        yield "Every patient was tested exactly once."
    else:
        times = ranging(tested.values(), "fold")
        yield f"Testing covered {len(tested):,} of the {everyone:,} patients, each in {times}."
    if external := facts.flow.cohorts[1:]:
        yield f"Every fold's model was also applied to {listed(external)}, which had no part in training."


def _classes(facts: Facts, column: str) -> Iterator[str]:
    recipe = facts.recipe
    if recipe.task == "ordinal":
        yield f"The outcome was the column {column}, in the order {' < '.join(recipe.classes)}."
    elif len(recipe.classes) > MOST_LISTED:
        yield f"The outcome was the column {column}, with {len(recipe.classes)} classes."
    else:
        yield f"The outcome was the column {column}, with the classes {listed(recipe.classes)}."
    for name, values in facts.protocol.values_of_class.items():
        if [value.casefold() for value in values] != [name.casefold()]:
            yield f"The class {name} {'joined the values' if values[1:] else 'was the value'} {listed(values)}."
    if len(recipe.classes) == 2 and recipe.task != "ordinal":
        yield f"The positive class was {recipe.classes[1]}."
    labels = {(one.cohort, one.case_id, one.label) for one in facts.flow.slides if not one.excluded}
    if mixed := sum(count > 1 for count in Counter(label[:2] for label in labels).values()):
        rule = "as positive" if recipe.task == "detection" else "under the commonest, or the first listed on a tie"
        yield f"The slides of {counted(mixed, 'patient')} differed in class. Such a patient counted {rule}."


def _stratification(facts: Facts) -> str:
    """Say how the draws were stratified. A sweep over targets shares its first target's splits."""
    if other := facts.planned.get("stratified_by"):
        return f"shared with an experiment on {other}"
    own = ((one.case_id, one.label) for one in facts.flow.slides if one.cohort == facts.flow.slides[0].cohort)
    has_strata = len(set(facts.flow.objective.strata_of(own).values())) > 1
    return f"stratified by {_STRATA[facts.quantity]}" if has_strata else "not stratified"


def _scheme(settings: Splits, folds: int, test_where: str | None) -> str:
    if settings.folder:
        return f"We used {counted(folds, 'given split')} of the patients, each as a fold."
    if test_where:
        return f"The patients meeting {test_where} were the test set of {counted(folds, 'fold')}."
    if settings.scheme == "monte_carlo" and folds == 1:
        return "We split the patients once at random, as a single fold."
    if settings.scheme == "monte_carlo":
        return f"We drew {folds} random splits of the patients, as folds (Monte Carlo cross-validation)."
    if settings.scheme == "kfold":
        return f"We used {folds}-fold cross-validation over {'groups of ' * bool(settings.group_by)}patients."
    return f"Each of {folds} folds held out one value of {settings.group_by} for testing."


def images(facts: Facts) -> Iterator[str]:
    if not facts.recipe.sees_image:
        return
    first, protocol = facts.provenances[0], facts.protocol
    encoded = next((one for one in facts.provenances if isinstance(one.get("encoder"), dict)), None)
    if protocol.made_elsewhere:
        named = f" ({protocol.encoder})" if protocol.encoder else ""
        whose = f" for {listed(protocol.made_elsewhere)}" if protocol.masks else ""
        yield f"Patch features{named}{whose} had been made elsewhere, with {first['width']:,} numbers for each patch."
        if first is not encoded:
            stated = [
                f"{name} {value}" for name, value in first.items() if name in _STATED and not _PATH.search(str(value))
            ]
            yield f"Their files stated {listed(stated)}." if stated else ""
        yield "We made the others from slides." if protocol.masks else ""
    if protocol.masks:
        yield _mask(protocol.masks[0])
    if others := protocol.masks[1:]:
        yield f"Some slides had other settings for this, of {counted(len(others), 'kind')}."
    if protocol.outlined_slides:
        yield f"Drawn outlines took the place of that on {counted(protocol.outlined_slides, 'slide')}."
    if encoded:
        yield from _patches(facts, encoded)
        yield from _encoder(facts, encoded)


def _mask(mask: Segmentation) -> str:
    if mask.precut:
        return "The slides came as patches that had been cut elsewhere."
    if mask.whole_field:
        return (
            f"The whole of each image counted as tissue{'' if mask.pad_edges else ', as far as whole patches fitted'}."
        )
    threshold = "Otsu's threshold" if mask.otsu else f"{mask.min_saturation} of 255"
    pale = ", with pale and grey tissue added" if mask.keep_pale else ""
    small = "dust and debris" if mask.min_tissue_mm2 is None else f"pieces under {mask.min_tissue_mm2:.2g} mm²"
    dropped = ["pen marks", "coverslip edges"] * mask.remove_marks + [small]
    return f"Tissue was where the saturation passed {threshold}{pale}. We removed {listed(dropped)}."


def _patches(facts: Facts, provenance: Mapping[str, Any]) -> Iterator[str]:
    overlap = f"overlapping by {percent(provenance['overlap'])}" if "overlap" in provenance else "with no overlap"
    is_precut = any(mask.precut for mask in facts.protocol.masks[:1])
    size = f"{provenance['patch_px']} px at {provenance['mpp']:g} µm/px"
    yield f"Patches were taken to be {size}." if is_precut else f"Patches were {size}, {overlap}."
    if len({one.get("max_patches") for one in facts.provenances}) > 1:
        yield "The slides' patches were not all sampled alike."
    elif most := provenance.get("max_patches"):
        yield f"Where a slide had more than {most:,} patches, we used that many, spread evenly over its tissue."
    if unresampled := facts.protocol.unresampled_slides:
        yield f"On purpose, {counted(unresampled, 'external slide')} kept the scanner's own resolution instead."
    if provenance.get("colour_profile"):
        yield "Colours were converted to sRGB where a file had an ICC profile."
    if stain := provenance.get("stain"):
        unfitted = sum(one.get("stain_fitted") is False for one in facts.provenances)
        exception = f", except for {counted(unfitted, 'slide')} that it could not fit" if unfitted else ""
        yield f"Each slide was stain-normalised by {stain.title()}'s method{cite(stain)}{exception}."


def _encoder(facts: Facts, provenance: Mapping[str, Any]) -> Iterator[str]:
    encoder, hidisc = provenance["encoder"], facts.planned["hidisc"]
    network = f"the plug-in {encoder['plugin']['name']}" if encoder.get("plugin") else encoder["architecture"]
    crop = f", of which it saw the central {encoder['crop_px']}" if encoder.get("crop_px") else ""
    pooling = f", from {_POOLINGS[encoder['pooling']]}" if encoder["pooling"] in _POOLINGS else ""
    yield f"The encoder was {network}, and took each patch at {encoder['input_px']} px{crop}."
    pooler, width = provenance.get("slide_encoder"), provenance["width"]
    if not pooler:
        yield f"It gave {width:,} features for each patch{pooling}."
    if hidisc and hidisc.iterations:
        yield _pretraining(hidisc, per_fold=facts.protocol.encoder_per_fold)
    else:
        checksum = (provenance.get("weights_hash") or encoder["weights_fingerprint"])[:8]
        named = f", {facts.planned['weights']}," if facts.planned["weights"] else ""
        yield f"Its weights{named} were not trained further (checksum {checksum})."
    if arithmetic := sorted({one["arithmetic"] for one in facts.provenances if "arithmetic" in one}):
        yield f"Features were computed in {listed([name.replace(INT8, '8-bit integers') for name in arithmetic])}."
    if "storage" in provenance:
        yield f"They were stored as {provenance['storage']}."
    if pooler:
        yield (
            f"The slide encoder {pooler['plugin']['name']} (checksum {pooler['weights_hash'][:8]}), which was not "
            f"trained further, turned each slide's patch features into one row of {width:,}."
        )


def _pretraining(settings: HiDiscSettings, *, per_fold: bool) -> str:
    labels = f"with batches balanced by {settings.balance_by}" if settings.balance_by else "without labels"
    whose = ", anew on each fold's training patients" if per_fold else ""
    return (
        f"We first trained it by HiDisc{cite('hidisc')} at the {settings.variant} level, {labels}{whose}. "
        f"That took {counted(settings.iterations, 'iteration')} of AdamW with a batch size of {settings.batch_images} "
        f"images, {settings.augmentation} augmentation, a temperature of {settings.temperature:g} and a peak learning "
        f"rate of {settings.learning_rate:g}."
    )
