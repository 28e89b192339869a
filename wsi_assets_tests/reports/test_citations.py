import pytest

from wsi_assets.reports.citations import SOURCES, bibtex, cite, cited_in

pytestmark = pytest.mark.quick


def test_each_source_is_found_by_its_own_citation_alone():
    for name, source in SOURCES.items():
        assert cited_in(f"We did so{cite(name)}.") == [source]
    assert len({bibtex(source).partition(",")[0] for source in SOURCES.values()}) == len(SOURCES)


def test_bibtex_has_the_fields_of_an_article_and_of_a_talk():
    assert (cite("clam"), cite("adam"), cite("cox")) == (" (Lu et al., 2021)", " (Kingma and Ba, 2015)", " (Cox, 1972)")
    article, talk = bibtex(SOURCES["clam"]), bibtex(SOURCES["adam"])
    for part in ("@article{lu2021,", "{Lu, M. Y. and Williamson, D. F. K. and Chen, T. Y. and others}", "{555--570}"):
        assert part in article
    for part in ("@inproceedings{kingma2015,", "booktitle = {ICLR}", "{{Adam: A method for stochastic optimization}}"):
        assert part in talk
