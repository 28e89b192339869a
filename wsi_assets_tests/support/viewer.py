"""Use the viewer as its page does, without a browser."""

import io
from contextlib import contextmanager

import numpy as np
from PIL import Image
from starlette.testclient import TestClient

from wsi_assets.access import token_of
from wsi_assets.viewer.server import build_app

ORIGIN = "http://127.0.0.1:3001"


class Reviewer:
    """A slide is named `main/003`, and a scan `inbox:incoming/first`."""

    def __init__(self, client):
        self.client = client

    def get(self, path, name=None, *, status=200, **parameters):
        response = self.client.get(path, params=_place(name) | parameters)
        assert response.status_code == status, response.text
        return response

    def slide(self, name, **parameters):
        return self.get("/api/slide", name, **parameters).json()

    def queue(self):
        return {group["reason"]: group["items"] for group in self.get("/api/queue").json()["groups"]}

    def tile(self, name, layer, at, **parameters):
        content = self.get(f"/tiles/{layer}/{'/'.join(map(str, at))}.png", name, **parameters).content
        return np.asarray(Image.open(io.BytesIO(content)))

    def review(self, name, verdict, values=None, *, status=200, **more):
        """Return its id, or why it was refused."""
        body = {**_place(name), "version": self.slide(name)["version"], "verdict": verdict, "values": values or {}}
        response = self.client.post("/api/reviews", json=body | more)
        assert response.status_code == status, response.text
        return response.json()["review"] if response.is_success else response.text

    def undo(self, review, **more):
        self.client.post("/api/undo", json={"review": review, **more}).raise_for_status()


@contextmanager
def reviewing(study):
    app = build_app(study.folder)
    with TestClient(app, base_url=ORIGIN, headers={"Authorization": f"token {token_of(study.folder)}"}) as client:
        yield Reviewer(client)


def _place(name):
    if name is None:
        return {}
    holder, _, slide = name.partition("/")
    return {"inbox" if holder.startswith("inbox:") else "cohort": holder.removeprefix("inbox:"), "slide": slide}
