"""How a slide became a bag of features."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from wsi_assets.bags.provenance import INTEGERS
from wsi_assets.plurals import counted
from wsi_assets.recipes import HiDiscSettings
from wsi_assets.reports.citations import cite
from wsi_assets.reports.methods.facts import Facts
from wsi_assets.reports.wording import listed, percent
from wsi_assets.slides.presets import Segmentation

_POOLINGS = {
    "stage3_mean": "the mean of its third stage",
    "class_and_mean": "its class token joined to the mean of its patch tokens",
}
_STATED = ("tool", "encoder", "level", "patch_um", "patch_px", "magnification", "mpp")
_PATH = re.compile(r"^[/~.]|\\|/.*/|\.(pth?|bin|ckpt|safetensors)$")
"""Another tool's files may state anything, such as where they were made."""


def images(facts: Facts) -> Iterator[str]:
    if not facts.sees_images:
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
        yield from _tissue(facts)
    if encoded:
        yield from _patches(facts, encoded)
        yield from _encoder(facts, encoded)


def _tissue(facts: Facts) -> Iterator[str]:
    usual, *others = facts.protocol.masks
    yield _mask(usual)
    if others:
        yield f"Some slides had other settings for this, of {counted(len(others), 'kind')}."
    if outlined := facts.protocol.outlined_slides:
        yield f"Drawn outlines took the place of that on {counted(outlined, 'slide')}."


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
    yield f"It gave {provenance['width']:,} features for each patch{pooling}."
    if hidisc and hidisc.iterations:
        yield _pretraining(hidisc, per_fold=facts.protocol.encoder_per_fold)
    else:
        checksum = (provenance.get("weights_hash") or encoder["weights_fingerprint"])[:8]
        named = f", {facts.planned['weights']}," if facts.planned["weights"] else ""
        yield f"Its weights{named} were not trained further (checksum {checksum})."
    if arithmetic := sorted({one["arithmetic"] for one in facts.provenances if "arithmetic" in one}):
        yield f"Features were computed in {listed([name.replace(INTEGERS, '8-bit integers') for name in arithmetic])}."
    if "storage" in provenance:
        yield f"They were stored as {provenance['storage']}."


def _pretraining(settings: HiDiscSettings, *, per_fold: bool) -> str:
    labels = f"with batches balanced by {settings.balance_by}" if settings.balance_by else "without labels"
    whose = ", anew on each fold's training patients" if per_fold else ""
    return (
        f"We first trained it by HiDisc{cite('hidisc')} at the {settings.variant} level, {labels}{whose}. "
        f"That took {counted(settings.iterations, 'iteration')} of AdamW with a batch size of {settings.batch_images} "
        f"images, {settings.augmentation} augmentation, a temperature of {settings.temperature:g} and a peak learning "
        f"rate of {settings.learning_rate:g}."
    )
