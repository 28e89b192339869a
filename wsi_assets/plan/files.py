"""The owner's files as the inputs of stages."""

from pathlib import Path

from wsi_assets.errors import StudyError
from wsi_assets.remote.scratch import Scratch
from wsi_assets.remote.staging import RemoteFile
from wsi_assets.slides.files import files_by_folder, without_suffix
from wsi_assets.stages.sources import Kind, SourceFile
from wsi_assets.store.file_index import FileIndex, KnownFile
from wsi_assets.study.schema import ComputeSettings
from wsi_assets.study.urls import is_url

_ANNOTATION_SUFFIXES = {".xml", ".geojson", ".json"}


def source_file(kind: Kind, file: KnownFile, index: FileIndex, compute: ComputeSettings | None = None) -> SourceFile:
    hashes = frozenset(filter(None, (file.fingerprint, file.full_hash, file.sample_hash)))
    if is_url(file.path):
        remote = RemoteFile(file.path, index.objects_of(file), Scratch.of(compute or ComputeSettings()))
        return SourceFile(kind, remote.path, file.fingerprint, hashes, remote=remote)
    return SourceFile(kind, index.path_of(file), file.fingerprint, hashes, file.stat)


def annotation_files(kind: Kind, folder: Path, index: FileIndex) -> dict[str, SourceFile]:
    """Return what was drawn in QuPath or ASAP, by the slide that each file is named after.

    A file that goes while others stay was deleted. If all go at once, their share is away and they still count.
    """
    paths: dict[str, Path] = {}
    for path in (path for _, own in files_by_folder(folder, _ANNOTATION_SUFFIXES) for path in own):
        if (earlier := paths.setdefault(without_suffix(path.stem), path)) != path:
            raise StudyError(f"{earlier} and {path} are of one slide. Keep one.")
    known = index.sources[source := index.folder_source("annotations", folder)]
    if not (known or folder.is_dir()):
        raise StudyError(f"The folder {folder} does not exist. Correct its path.")
    index.identify(source, paths)
    if unread := sorted(paths.keys() - known.keys()):
        raise StudyError(f"{paths[unread[0]]} cannot be read. Correct its permissions, or remove it.")
    for name in known.keys() - paths.keys() if paths else ():
        index.forget(source, name)
    return {name: source_file(kind, file, index) for name, file in known.items()}
