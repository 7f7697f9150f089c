"""`mesh load` and `mesh unload`."""

import threading
import time
from collections.abc import Mapping

import httpx

from stagemesh import MeshError, ModelStatus, UsageError
from stagemesh.cli.flags import whole_ref, with_model_flags
from stagemesh.cli.output import out, printable, spinner
from stagemesh.cli.place import Member, ask
from stagemesh.cli.remote import DEFAULT_URL, Url, connect, read_status
from stagemesh.cli.status import doing, print_model
from stagemesh.runtime.managing.removing import Unload, Unloaded

POLL_SECONDS = 0.2


@with_model_flags
def load(
    fields: Mapping[str, object], ref: str, /, *, url: Url = DEFAULT_URL, detach: bool = False
) -> None:
    """Have a running node serve a model, and wait until it is ready.

    The node serves it, with these settings, after a restart too, until `mesh unload`.

    Parameters
    ----------
    ref
        A stored model's id, or as for `mesh serve --model`. A path is on the node's machine.
    detach
        Return once the node has taken the request.
    """
    body = {"model": whole_ref(ref), **fields}
    with connect(url) as client:
        if detach:
            model_id = client.post("/api/models", json=body).json()["id"]
            out.print(f"Loading {model_id}. `mesh status` shows how far it is.")
        else:
            print_model(load_and_wait(client, body))


def unload(model_id: str, /, *, url: Url = DEFAULT_URL, node: Member = None) -> None:
    """Have a running node stop serving a model. Its files stay in the store.

    Parameters
    ----------
    model_id
        As `mesh status` shows it.
    """
    ask(url, node, Unload(model_id), Unloaded)
    out.print(f"Unloaded {model_id}.")


def load_and_wait(client: httpx.Client, body: Mapping[str, object]) -> ModelStatus:
    answers: list[httpx.Response | MeshError] = []

    def post() -> None:
        try:
            with connect(str(client.base_url)) as own:
                answers.append(own.post("/api/models", json=body))
        except MeshError as error:
            answers.append(error)

    # The node answers only once it has fetched the model, so the status is read meanwhile.
    (posting := threading.Thread(target=post, daemon=True)).start()
    with spinner() as tell:
        while posting.is_alive():
            busy = [model for model in read_status(client).models if model.state != "ready"]
            tell(", ".join(f"{printable(model.id)}: {doing(model, bar=True)}" for model in busy))
            posting.join(POLL_SECONDS)
        if isinstance(answer := answers[0], MeshError):
            raise answer
        model_id, reason = answer.json()["id"], answer.json().get("reason", "")
        while True:
            model = next((m for m in read_status(client).models if m.id == model_id), None)
            reason = model.reason if model else reason
            if not model or model.state == "failed":
                why = printable(reason) or "It was unloaded meanwhile."
                raise UsageError(f"{model_id} was not loaded. {why}")
            if model.state == "ready":
                return model
            tell(f"{model_id}: {doing(model, bar=True)}")
            time.sleep(POLL_SECONDS)
