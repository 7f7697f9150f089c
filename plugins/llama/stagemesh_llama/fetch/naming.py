"""Every way of naming a model: what a REF says, before anything is fetched."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from urllib.parse import unquote, urlsplit

from msgspec import Struct
from msgspec.structs import replace

from stagemesh import UsageError
from stagemesh_llama.fetch import files

_NAME = r"\w[\w.-]*"
_REPOSITORY = re.compile(
    rf"(?:(?:huggingface|hf)\.co/)?(?P<repo>{_NAME}/{_NAME})"
    r"(?:/(?P<file>.+\.gguf)|:(?P<quant>[\w.-]+))?(?:@(?P<revision>\S+))?",
    re.IGNORECASE | re.ASCII,
)
_HUB_PAGE = re.compile(
    rf"https://(?:huggingface|hf)\.co/(?P<repo>{_NAME}/{_NAME})"
    r"(?:/(?:blob|resolve|tree)/(?P<revision>[^/?#]+)(?:/(?P<file>[^?#]+))?)?/?(?:\?.*)?"
)
OLLAMA_HOSTS = ("ollama.com", "registry.ollama.ai")
_PART = r"\w[\w.-]{0,79}"
_OF_OLLAMA = re.compile(
    rf"(?:https://)?(?:ollama\.com|registry\.ollama\.ai)/(?:(?P<namespace>{_PART})/)?"
    rf"(?P<name>{_PART})(?::(?P<tag>{_PART}))?/?",
    re.IGNORECASE | re.ASCII,
)
_TAGGED = re.compile(
    r"(?:(?P<scheme>https?://)?(?P<host>(?!(?:huggingface|hf)\.co/)\w[\w-]*[.:][\w.:-]+)/"
    rf"(?P<namespace>{_PART})/)?(?P<name>{_PART})(?<!\.gguf):(?P<tag>{_PART})(?<!\.gguf)",
    re.IGNORECASE | re.ASCII,
)
_SCHEME = re.compile(r"[a-z][a-z0-9+.-]*://", re.IGNORECASE)
_USER = re.compile(r"[^/?#]*@|[^/?#\[]*:(?!\d*(?:[/?#]|$)).*@", re.DOTALL)
"""The second form has a password whose `/`, `?` or `#` should have been escaped."""


class Local(Struct, frozen=True):
    path: Path
    quant: str | None = None


class Hub(Struct, frozen=True):
    repo: str
    file: str | None = None
    quant: str | None = None
    revision: str | None = None

    @property
    def at(self) -> str:
        return f"@{self.revision}" if self.revision else ""

    @property
    def ref(self) -> str:
        """With the hub's name in front, if a path here has the repository's."""
        part = f"/{self.file}" if self.file else f":{self.quant}" if self.quant else ""
        plain = self.repo + part + self.at
        return plain if parse(plain) == self else f"hf.co/{plain}"

    def side_files(self, names: list[str], model: str, commit: str) -> dict[str, str]:
        """By kind, the REFs of those of a commit's files that belong to one of them."""
        found = files.side_files(names, model)
        return {kind: Hub(self.repo, name, None, commit).ref for kind, name in found.items()}


class Url(Struct, frozen=True):
    url: str


class Registered(Struct, frozen=True):
    """A model in Ollama's registry, or in one like it."""

    origin: str
    """Empty for Ollama's own."""
    namespace: str
    name: str
    tag: str

    @property
    def ref(self) -> str:
        return f"{self.origin or OLLAMA_HOSTS[0]}/{self.namespace}/{self.name}:{self.tag}"

    @property
    def id(self) -> str:
        """As `ollama list` shows it, less the default tag."""
        host = self.origin.rpartition("/")[2]
        namespace = "" if not host and self.namespace.lower() == "library" else self.namespace
        name = "/".join(filter(None, (host, namespace, self.name)))
        return f"{name}:{self.tag}".removesuffix(":latest")


Source = Local | Hub | Url | Registered


def parse(ref: str, exists: Callable[[str], bool] = os.path.lexists) -> Source | None:
    """What exists on this machine wins over a repository of the same name."""
    if page := _HUB_PAGE.fullmatch(ref):
        return Hub(**{key: unquote(part) for key, part in page.groupdict().items() if part})
    if ref.lower().startswith(("http://", "https://")):
        return _registered(ref) or Url(ref)
    if not ref or _SCHEME.match(ref):
        return None
    # Unlike Path's, these functions answer for any text: an unknown user, an overlong name.
    expanded = os.path.expanduser(ref)  # noqa: PTH111
    if exists(expanded):
        return Local(_absolute(expanded))
    folder, _, quant = expanded.rpartition(":")
    if exists(folder):
        return Local(_absolute(folder), _quant(quant))
    if registered := _registered(ref):
        return registered
    is_gguf = ref.lower().endswith(".gguf")
    named = _REPOSITORY.fullmatch(ref)
    place = ref[: named.end("repo")] if named else ""
    if named and not place.lower().endswith(".gguf") and (named["revision"] or not exists(place)):
        return Hub(named["repo"], named["file"], _quant(named["quant"]), named["revision"])
    return Local(_absolute(expanded)) if is_gguf or ref.startswith(("/", ".", "~")) else None


def locate(ref: str) -> str:
    """One spelling for each source, which has the same id. Of shards it names the first."""
    match parse(ref):
        case Local(path, quant):
            first = path.parent / files.shards(path.name)[0]
            return f"{first if first.exists() else path}" + (f":{quant}" if quant else "")
        case Hub() as hub:
            if hub.file:  # otherwise the revision is part of the id
                revision = None if hub.revision == "main" else hub.revision
                hub = replace(hub, file=files.shards(hub.file)[0], revision=revision)
            return hub.ref if parse(hub.ref) == hub else ref
        case Registered() as registered:
            return registered.ref
    return ref


def identify(ref: str) -> str | None:
    """The model's id, without the network. None if the REF is of no kind that is known here."""
    match parse(ref):
        case Local(path, quant):
            return files.model_name(path.name) + (f":{quant}" if quant else "")
        case Hub(repo, None, quant) as hub:
            return repo + (f":{quant}" if quant else "") + hub.at
        case Hub(_, str(file)):
            return files.model_name(file)
        case Url(url):
            return files.model_name(unquote(_split(url)[1])) or _split(url)[0]
        case Registered() as registered:
            return registered.id
    return None


def presumes(ref: str) -> bool:
    """`NAME:TAG` may as well be another backend's way of naming a model."""
    return "/" not in ref and isinstance(parse(ref), Registered)


def label(ref: str) -> str:
    """For messages and file names: without a URL's password, or the query that may sign it."""
    if not (scheme := _SCHEME.match(ref)):
        return ref
    user = _USER.match(ref, scheme.end())
    return scheme[0] + re.split("[?#]", ref[(user or scheme).end() :])[0]


def malformed(url: str) -> UsageError:
    """A parser's own message would quote the part that it choked on, which may be a password."""
    return UsageError(
        f"{label(url)} is not a URL. Check its host and port, and percent-encode any password."
    )


def _quant(tag: str | None) -> str | None:
    """Ollama's clients put `latest` where there is no tag."""
    return None if tag is None or tag.lower() == "latest" else tag.upper()


def _registered(ref: str) -> Registered | None:
    """Only a tag tells it from a misspelt id or path, unless it begins with Ollama's host."""
    if not (found := _OF_OLLAMA.fullmatch(ref) or _TAGGED.fullmatch(ref)):
        return None
    host = found.groupdict().get("host")
    origin = f"{(found['scheme'] or 'https://').lower()}{host}" if host else ""
    namespace, tag = found["namespace"] or "library", found["tag"] or "latest"
    return Registered(origin, namespace, found["name"], tag)


def _absolute(path: str) -> Path:
    # Links are not followed: in the hub's cache, only the link has the model's name.
    whole = Path(path).absolute()
    if ".." not in whole.parts:
        return whole
    # But `link/..` is the folder above the link's target.
    end = len(whole.parts) - whole.parts[::-1].index("..")
    return Path(os.path.realpath(Path(*whole.parts[:end])), *whole.parts[end:])


def _split(url: str) -> tuple[str, str]:
    try:
        parts = urlsplit(label(url))
    except ValueError:
        raise malformed(url) from None
    return parts.hostname or label(url), parts.path
