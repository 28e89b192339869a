"""The owner's files as the inputs of stages."""

from wsi_assets.remote.scratch import Scratch
from wsi_assets.remote.staging import RemoteFile
from wsi_assets.stages.sources import Kind, SourceFile
from wsi_assets.store.file_index import FileIndex, KnownFile
from wsi_assets.study.schema import ComputeSettings
from wsi_assets.study.urls import is_url


def source_file(kind: Kind, file: KnownFile, index: FileIndex, compute: ComputeSettings | None = None) -> SourceFile:
    hashes = frozenset(filter(None, (file.fingerprint, file.full_hash, file.sample_hash)))
    if is_url(file.path):
        remote = RemoteFile(file.path, index.objects_of(file), Scratch.of(compute or ComputeSettings()))
        return SourceFile(kind, remote.path, file.fingerprint, hashes, remote=remote)
    return SourceFile(kind, index.path_of(file), file.fingerprint, hashes, file.stat, whole_hash=file.full_hash)
