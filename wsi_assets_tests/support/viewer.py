"""Use the viewer as its page does, without a browser, or serve it to one."""

import threading
from contextlib import contextmanager
from unittest.mock import patch

import httpx
import uvicorn
from starlette.testclient import TestClient

from wsi_assets.access import address, listening, token_of
from wsi_assets.operations.results import lacks_records
from wsi_assets.viewer.server import build_app

LACKS_RECORDS = "wsi_assets.viewer.server.lacks_records"
ORIGIN = "http://127.0.0.1:3001"


class Reviewer:
    """A slide is named `main/003`, and a scan `inbox:incoming/first`."""

    def __init__(self, client, study, address=None):
        self.client, self.study, self.address = client, study, address
        self.publishes = True

    def get(self, path, name=None, *, status=200, **parameters):
        response = self.client.get(path, params=_place(name) | parameters)
        assert response.status_code == status, response.text
        return response

    def slide(self, name, **parameters):
        return self.get("/api/slide", name, **parameters).json()

    def queue(self):
        return {group["reason"]: group["items"] for group in self.get("/api/queue").json()["groups"]}

    def standing(self):
        """Oldest first."""
        return self.get("/api/reviews").json()["items"][::-1]

    def review(self, name, verdict, values=None, *, status=200, **more):
        """Return its id, or why it was refused."""
        body = {**_place(name), "version": self.slide(name)["version"], "verdict": verdict, "values": values or {}}
        response = self.client.post("/api/reviews", json=body | more)
        assert response.status_code == status, response.text
        return response.json()["review"] if response.is_success else response.text

    def undo(self, review, **more):
        self.client.post("/api/undo", json={"review": review, **more}).raise_for_status()


@contextmanager
def reviewing(study, *, publishes=True):
    """Renewing SQL is most of what a review costs. A test that reads it only later can set `publishes` then."""
    app = build_app(study.folder)
    with TestClient(app, base_url=ORIGIN, headers={"Authorization": f"token {token_of(study.folder)}"}) as client:
        reviewer = Reviewer(client, study)
        reviewer.publishes = publishes
        with patch(LACKS_RECORDS, lambda folder: reviewer.publishes and lacks_records(folder)):
            yield reviewer


@contextmanager
def served(study):
    """Serve it from a thread, which spares a process its imports, and leave SQL as it is."""
    server = uvicorn.Server(uvicorn.Config(build_app(study.folder), log_level="warning", ws="none"))
    with listening(0) as listener, patch(LACKS_RECORDS, return_value=False):
        port, headers = listener.getsockname()[1], {"Authorization": f"token {token_of(study.folder)}"}
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        try:
            with httpx.Client(base_url=f"http://127.0.0.1:{port}", headers=headers, trust_env=False, timeout=90) as own:
                yield Reviewer(own, study, address(study.folder, port))
        finally:
            server.should_exit = True
            thread.join()


def _place(name):
    if name is None:
        return {}
    holder, _, slide = name.partition("/")
    return {"inbox" if holder.startswith("inbox:") else "cohort": holder.removeprefix("inbox:"), "slide": slide}
