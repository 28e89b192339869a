"""Listing, fingerprints and downloads."""

from datetime import UTC, datetime
from unittest.mock import patch

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from wsi_assets.digests import full_hash
from wsi_assets.errors import StudyError, UnreachableError
from wsi_assets.remote.client import download, list_objects, listed
from wsi_assets.remote.staging import RemoteFile, Scratch, on_disk
from wsi_assets.slides.files import SLIDE_SUFFIXES, index_by_name, parts_of, scans_in
from wsi_assets.study.loading import load_study
from wsi_assets.study.schema import Url
from wsi_assets_tests.support.containers import shrunk, specimen, write_dicom, write_ome_zarr
from wsi_assets_tests.support.sftp import sftp_server


def test_a_listing_goes_past_its_first_page_and_knows_content_without_downloading(minio, monkeypatch):
    slides = {f"{minio.bucket}/slides/{number:04}.svs": b"%04d" % (number % 20) for number in range(23)}
    minio.files.pipe(slides | {f"{minio.bucket}/slides_old/0000.svs": b"other"})
    requests, call = [], type(minio.files)._call_s3
    # A page usually holds 1,000 objects, which take long to upload.
    monkeypatch.setattr(type(minio.files), "_call_s3", lambda *given, **more: call(*given, MaxKeys=10, **more))
    minio.is_busy = requests.append
    with listed(Url(f"s3://{minio.bucket}/slides")) as listing:
        signatures = {
            name: listing.signature(path) for name, (path,) in index_by_name(listing.root, SLIDE_SUFFIXES).items()
        }
    assert sum(b"continuation-token" in request for request in requests) >= 2
    assert (len(signatures), len(set(signatures.values()))) == (23, 20)
    assert signatures["0022"] == signatures["0002"]
    assert not minio.downloads


def test_slides_of_many_files_are_found_and_read_as_on_disk(minio, tmp_path):
    pixels, disk = specimen(tissue_um=(100, 100)), tmp_path / "disk"
    levels = {0.5: pixels, 2: shrunk(pixels, 4)}
    for letter in "ab":
        write_dicom(disk, levels, name=f"{{}}{letter}.dcm")
    write_dicom(disk / "export", levels, name="IM{}")
    write_ome_zarr(disk / "c.ome.zarr", pixels)
    minio.upload(disk, f"{minio.bucket}/slides")
    with listed(Url(f"s3://{minio.bucket}/slides")) as listing:
        found = [(listing.address(path), listing.parts(path)) for path in scans_in(listing.root, photos=False)]
    assert not any(".zarr" in name for name in minio.downloads)
    assert len(found) == 4
    for (url, parts), original in zip(found, scans_in(disk, photos=False), strict=True):
        with on_disk([file := RemoteFile(url, parts, Scratch(tmp_path / "scratch", 10**8))]):
            assert (file.path.name, full_hash(parts_of(file.path))) == (original.name, full_hash(parts_of(original)))


def test_an_object_that_changes_after_its_listing_is_never_staged(minio, tmp_path):
    minio.files.pipe(name := f"{minio.bucket}/a.svs", b"first")
    (part,) = list_objects(f"s3://{minio.bucket}").values()
    file = RemoteFile(part.url, (part,), Scratch(tmp_path, 100))
    minio.before_download = lambda _: minio.files.pipe(name, b"other")
    with pytest.raises(UnreachableError), on_disk([file]):
        pass
    with pytest.raises(UnreachableError, match="changed during the run"), on_disk([file]):
        pass


def test_a_damaged_copy_is_downloaded_again(minio, tmp_path):
    minio.files.pipe(f"{minio.bucket}/a.svs", b"first")
    (part,) = list_objects(f"s3://{minio.bucket}").values()
    with on_disk([file := RemoteFile(part.url, (part,), Scratch(tmp_path, 100))]):
        file.path.write_bytes(b"fir")
    with on_disk([file]):
        assert file.path.read_bytes() == b"first"


def test_a_server_that_is_busy_for_a_while_is_waited_for_in_the_users_region(minio, tmp_path, monkeypatch):
    monkeypatch.setattr("wsi_assets.remote.client._WAITS_S", (0, 0))
    monkeypatch.setenv("AWS_REGION", "eu-north-1")
    minio.files.pipe(f"{minio.bucket}/a.svs", b"first")
    requests = []

    def is_busy(request):
        """Each kind of request is refused more often than botocore tries it."""
        requests.append(request)
        return sum(one.split()[:2] == request.split()[:2] for one in requests) <= 2

    minio.is_busy = is_busy
    (part,) = list_objects(f"s3://{minio.bucket}").values()
    download(part, tmp_path / "copy")
    assert (tmp_path / "copy").read_bytes() == b"first"
    assert all(b"/eu-north-1/s3/aws4_request" in request for request in requests)


def test_sftp_follows_links_and_trusts_only_a_known_server(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("SSH_AUTH_SOCK", raising=False)
    (tmp_path / "slides/more").mkdir(parents=True)
    (tmp_path / "slides/more/a.svs").write_bytes(content := bytes(range(251)) * 1000)
    (tmp_path / "slides/b.svs").symlink_to("more/a.svs")
    with sftp_server(tmp_path) as server:
        found = list_objects(url := f"{server}{tmp_path}/slides")
        assert sorted(found) == ["b.svs", "more/a.svs"]
        for name, first_bytes in (("b.svs", None), ("more/a.svs", 40_000)):
            download(found[name], tmp_path / "copy", first_bytes=first_bytes)
            assert (tmp_path / "copy").read_bytes() == content[:first_bytes]
        (tmp_path / ".ssh/known_hosts").write_text("")
        with pytest.raises(UnreachableError, match="Connect with ssh once"):
            list_objects(url)


@pytest.mark.parametrize("checksum", [{"md5Hash": "XrY7u+Ae7tCTyyK7j1rNww=="}, {}], ids=["whole", "composite"])
def test_on_gcs_new_metadata_is_not_new_content(monkeypatch, checksum):
    def version(**changed):
        """These are the fields of an object as gcsfs gives it."""
        info = {"name": "/lab/a.svs", "type": "file", "size": 11, "generation": "17", "metageneration": "1"}
        info |= {"etag": "CAE=", "mtime": datetime(2024, 1, 1, tzinfo=UTC)} | checksum | changed
        monkeypatch.setattr(MemoryFileSystem, "ls", lambda *_, **__: [info])
        return list_objects("memory://lab")["a.svs"].version

    assert version() == version(metageneration="2", etag="CAI=", mtime=datetime(2025, 1, 1, tzinfo=UTC))
    assert version() != version(generation="18", **dict.fromkeys(checksum, "fXkwN6B2AYZXSwKC8vQ15w=="))


def test_without_keys_the_client_searches_for_none(minio, monkeypatch):
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_DEFAULTS_MODE", "auto")
    with (
        patch("aiobotocore.session.create_credential_resolver") as search_for_keys,
        patch("aiobotocore.session.AioIMDSRegionProvider") as search_for_region,
        pytest.raises(UnreachableError, match="Access Denied"),
    ):
        list_objects(f"s3://{minio.bucket}")
    assert not search_for_keys.called
    assert not search_for_region.called


def test_another_protocol_is_read_and_a_subfolder_that_fails_is_not_empty(tmp_path, monkeypatch):
    url = f"memory://{tmp_path.name}"
    fsspec.filesystem("memory").pipe({f"{url}/a.svs": b"same", f"{url}/more/a.svs": b"size", f"{url}/../b.svs": b"b"})
    with listed(Url(url)) as listing:
        first, second = listing.objects.values()
        assert listing.passed_over == ["../b.svs"]
    assert first.version != second.version
    download(second, tmp_path / "copy")
    assert (tmp_path / "copy").read_bytes() == b"size"

    def ls(self, path, usual=MemoryFileSystem.ls, **options):
        if path.endswith("more"):
            raise TimeoutError
        return usual(self, path, **options)

    monkeypatch.setattr(MemoryFileSystem, "ls", ls)
    with pytest.raises(UnreachableError, match="cannot be listed"):
        list_objects(url)


@pytest.mark.parametrize(
    "line",
    [
        'slides = "s3://key:hunter2@lab/slides"',
        'slides = "s3://key:hun/ter+hunter2@lab/slides"',
        'slides = "s3://hunter2@lab/slides"',
        'features = "s3://lab/slides?X-Amz-Signature=hunter2"',
        'slides = "simplecache::s3://key:hunter2@lab"',
        'slides = "slides"\noutlines = "s3://key:hunter2@lab/outlines"',
    ],
)
def test_a_url_with_credentials_is_refused_and_not_repeated(tmp_path, line):
    (tmp_path / "study.toml").write_text(f'[cohorts.main]\nlabels = "labels.csv"\n{line}\n')
    with pytest.raises(StudyError, match="URL") as refusal:
        load_study(tmp_path)
    assert "hunter2" not in str(refusal.value)
