"""The owner's files as the inputs of stages."""

from wsi_assets.stages.sources import Kind, SourceFile
from wsi_assets.store.file_index import FileIndex, KnownFile


def source_file(kind: Kind, file: KnownFile, index: FileIndex) -> SourceFile:
    hashes = frozenset(filter(None, (file.fingerprint, file.full_hash, file.sample_hash)))
    return SourceFile(kind, index.path_of(file), file.fingerprint, hashes, file.stat)
