"""Gets a model for a command that is about to use it."""

from stagemesh.backend import Backend
from stagemesh.config.settings import NodeSettings
from stagemesh.runtime.plugins import Plugins
from stagemesh.runtime.progress import show_progress
from stagemesh.runtime.weights import naming, resolving
from stagemesh.runtime.weights.records import Record
from stagemesh.runtime.weights.store import ModelStore


async def fetch(typed: str, settings: NodeSettings, plugins: Plugins) -> tuple[Backend, Record]:
    """By a stored model's id, or by a REF. The store keeps it."""
    store = ModelStore(settings.cache_dir)
    named = naming.named(typed, plugins, store)
    with store.adding(), show_progress() as progress:
        record = await resolving.resolve(named, store, progress)
        naming.remember(record, store)
    return named.backend, record
