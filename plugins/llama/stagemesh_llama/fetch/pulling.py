"""Fetches a REF from the network, or brings what was fetched earlier up to date."""

import structlog
from msgspec.structs import replace

from stagemesh import Progress, Store, UsageError
from stagemesh_llama.fetch import files, importer
from stagemesh_llama.fetch.download import fetch_url
from stagemesh_llama.fetch.hub import HubError, Repository, commits, snapshots
from stagemesh_llama.fetch.naming import Hub, Url, label
from stagemesh_llama.fetch.notes import File, Note

log = structlog.get_logger()


def pull(
    source: Hub | Url, earlier: Note | None, whole: Note | None, store: Store, progress: Progress
) -> Note:
    """`whole` is the earlier note, checked, if its files can still be used."""
    if isinstance(source, Url):
        return _from_url(source.url, earlier, store, progress)
    try:
        if (note := whole or earlier) and not note.commit:
            note = replace(note, commit=_imported_by_0_1(source, store, bool(whole)))
        return _from_hub(source, note, store, progress)
    except HubError as error:
        if not whole:
            raise
        if whole.outdated:
            log.warning(
                "an earlier version imported this model, and it cannot be imported again now",
                model=source.repo,
                reason=str(error),
            )
        return whole


def _from_url(url: str, earlier: Note | None, store: Store, progress: Progress) -> Note:
    fetched = fetch_url(url, store, progress)
    # Each key holds the server's version of the file.
    if earlier and {file.key for file in earlier.files.values()} - {"", *fetched}:
        for key in fetched.keys() - earlier.files.keys():
            fetched[key].unlink(missing_ok=True)
        raise UsageError(
            f"The stored copy of {label(url)} is gone, and the server now has another version. "
            "To use that, remove the model and pull it again."
        )
    return Note({key: File(str(path), key) for key, path in fetched.items()})


def _from_hub(source: Hub, earlier: Note | None, store: Store, progress: Progress) -> Note:
    commit = earlier.commit if earlier else None
    known = {} if not earlier else earlier.sources if earlier.imported else earlier.files
    repository = Repository(source.repo, source.revision, store, commit, known)
    imports = earlier.imported if earlier else not (source.file or files.variants(repository.names))
    try:
        if imports:
            return _import(source, repository, known, store, progress)
        names = list(earlier.files) if earlier else _choose(source, repository)
        files.checked([repository.get(name, progress) for name in names])
    except UsageError as error:
        if repository.outage:
            raise HubError(f"{repository.outage} In the hub's cache: {error}") from error
        raise
    sides = source.side_files(repository.names, names[0], repository.commit)
    return Note(
        repository.used,
        repository.commit,
        earlier.side_files if earlier and not earlier.partial else sides,
        partial=bool(repository.outage),
    )


def _choose(source: Hub, repository: Repository) -> list[str]:
    preferred = repository.preferred_quants
    names = files.choose(repository.names, source.repo, source.quant, source.file, preferred)
    wanted = source.quant or preferred[0]
    if repository.outage and not source.file and files.tag(names[0]) != wanted:
        raise UsageError(
            f"there is no {wanted} file, and the hub may have one. "
            f"To use what there is, name {source.repo}/{names[0]}{source.at}."
        )
    return names


def _import(
    source: Hub, repository: Repository, known: dict[str, File], store: Store, progress: Progress
) -> Note:
    path = importer.import_checkpoint(repository, source.quant, store, progress)
    sides = {}
    if source.quant != importer.PROJECTOR and importer.has_projector(repository):
        sides["mmproj"] = Hub(source.repo, None, importer.PROJECTOR, repository.commit).ref
    return Note(
        {"": File(str(path))},
        repository.commit,
        sides,
        importer.REVISION,
        known | repository.used,
        partial=bool(repository.outage),
    )


def _imported_by_0_1(source: Hub, store: Store, whole: bool) -> str | None:
    """The commit, which that version kept only in the key of its file."""
    if not whole:
        return next((folder.name for folder in snapshots(source.repo, source.revision)), None)
    for commit in commits(source.repo, source.revision, store):
        if store.find(f"import 1 {commit} {source.repo}-{source.quant or 'Q8_0'}.gguf"):
            return commit
    raise HubError(f"{source.repo} no longer has those weights. Remove it and pull it again.")
