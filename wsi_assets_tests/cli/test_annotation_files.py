"""Outlines and annotations, from `study.toml` to `warnings`."""

import gzip

import pytest

from wsi_assets_tests.support.annotations import feature, qupath
from wsi_assets_tests.support.studies import StudyFolder, write_slide

LEFT, RIGHT = (160, 160, 480, 480), (480, 160, 800, 480)
EACH_MM2 = 0.16**2
MIXED = qupath(feature(LEFT, "Tumor"), feature(RIGHT, "Stroma"))


def outlined_study(folder, slides, files):
    study = StudyFolder(folder)
    for seed, name in enumerate(slides):
        write_slide(study / f"slides/{name}.tiff", seed=seed)
    (study / "labels.csv").write_text("case_id,slide_id\n" + "".join(f"{name},{name}\n" for name in slides))
    (study / "study.toml").write_text(
        '[cohorts.main]\nlabels = "labels.csv"\nslides = "slides"\npreset = "bwh_biopsy"\noutlines = "drawn"\n'
    )
    write_files(study / "drawn", files)
    return study


def write_files(folder, files):
    folder.mkdir()
    for name, content in files.items():
        (folder / name).write_bytes(content)


def warned(study, like="%"):
    return set(study.sql("SELECT subject, kind FROM warnings WHERE kind LIKE ?", like))


def test_outline_classes_redo_only_the_outlined_slides(tmp_path):
    study = outlined_study(tmp_path, "abc", {"a.geojson": MIXED, "b.tiff.geojson.gz": gzip.compress(MIXED)})
    areas = "SELECT tissue_mm2 FROM slides WHERE outlined"
    assert study("run").err.count("all of these count: Stroma, Tumor") == 1
    assert warned(study) == {("a", "mixed_outline_classes"), ("b", "mixed_outline_classes")}
    assert study.sql(areas) == [(pytest.approx(2 * EACH_MM2, rel=0.06),)] * 2

    before = study.stored()
    study.append('outline_classes = ["Tumor", "Necrossis"]')
    assert "changed: outline_classes" in " ".join(study("status").out.split())
    study("run")
    assert study.stages_made_since(before) == ["cohort_manifest", *["patch_bag"] * 2, *["tissue_mask"] * 2]
    assert study.sql(areas) == [(pytest.approx(EACH_MM2, rel=0.06),)] * 2
    assert warned(study) == {("main", "absent_outline_class")}

    study.replace('["Tumor", "Necrossis"]', '["necrossis", "TUMOR"]')
    assert "Nothing to do" in study("status").out
    study.replace('outlines = "drawn"', "")
    assert "outline_classes has no effect without outlines" in study("run", code=2).err


def test_one_bad_outline_costs_one_slide(tmp_path):
    good = qupath(feature(LEFT, "Tumor"))
    files = {"a.geojson": good, "b.geojson": good[:50], "c.xml": b"<Annotations/>", "d.ndpi.ndpa": b"<annotations/>"}
    study = outlined_study(tmp_path, "abcdef", files | {"e.json": good, "e.geojson": good, "nobody.geojson": good})
    (study / "drawn/f.geojson").symlink_to("nowhere")
    assert study("run").err.count("neither GeoJSON nor the XML") == 1
    assert study.sql("SELECT status, outlined FROM slides ORDER BY slide_id") == [
        ("ok", True),
        ("unreadable", None),
        ("unsupported", None),
        *[("ok", False)] * 3,
    ]
    assert warned(study, "%outline") == {
        ("drawn/d.ndpi.ndpa", "unsupported_outline"),
        ("drawn/e.json", "ambiguous_outline"),
        ("drawn/e.geojson", "ambiguous_outline"),
        ("drawn/f.geojson", "unopened_outline"),
        ("drawn/nobody.geojson", "unmatched_outline"),
    }
    (study / "drawn/b.geojson").write_bytes(good)
    study("run")
    assert study.value("SELECT status FROM slides WHERE slide_id = 'b'") == "ok"


def test_outlines_may_lie_among_the_slides_of_two_cohorts(tmp_path):
    study = outlined_study(tmp_path, "ab", {})
    study.replace('"drawn"', '"slides"')
    study.append((study / "study.toml").read_text().replace("main", "other").replace("labels.csv", "other.csv"))
    study.replace("b,b\n", "", "labels.csv")
    (study / "other.csv").write_text("case_id,slide_id\nb,b\n")
    for name in "ab":
        (study / f"slides/{name}.geojson").write_bytes(qupath(feature(LEFT)))
    study("run")
    assert (warned(study), study.value("SELECT count(*) FROM slides WHERE outlined")) == (set(), 2)


def test_annotation_classes_redo_only_the_comparison(slide_study):
    study, whole = slide_study, (0, 0, 5000, 5000)
    drawn = qupath(feature((0, 0, 520, 5000), "Tumor"), feature(whole), feature(whole, objectType="tmaCore"))
    write_files(study / "first", {"001.geojson": drawn, "002.geojson": b"{", "003.json": qupath(feature(whole, "Fat"))})
    write_files(study / "second", {"001.xml": b"<", "001.qpdata": b""})
    study.replace('slides = "slides"', 'slides = "slides"\nannotations = ["first", "second"]')
    shares = "SELECT slide_id, annotator, annotated_share FROM annotation_metrics ORDER BY ALL"
    of_files = {
        ("001", "unreadable_annotation"),
        ("002", "no_annotation_metrics"),
        ("second/001.qpdata", "unsupported_annotation"),
    }
    assert "all of these count: Fat, Tumor, unclassified." in study("run").err
    assert study.sql(shares) == [("001", "first", 1), ("003", "first", 1)]
    assert warned(study, "%annotation%") == of_files | {(one, "mixed_annotation_classes") for one in ("001", "003")}

    before = study.stored()
    study.replace("annotations =", 'annotation_classes = "Tumor"\nannotations =')
    study("run")
    assert study.stages_made_since(before) == ["annotation_metrics"] * 3
    assert study.sql(shares) == [("001", "first", pytest.approx(0.5, abs=0.06)), ("003", "first", 0)]
    assert warned(study, "%annotation%") == of_files | {("003", "empty_annotation")}
