"""`wsi-assets view` and `ui`."""

from pathlib import Path

from wsi_assets.access import address
from wsi_assets.cli.printing import say
from wsi_assets.loopback import HOST, listening
from wsi_assets.operations.opening import opened
from wsi_assets.viewer.starting import start_beside


def serve_viewer(path: Path, port: int) -> None:
    from wsi_assets.viewer.server import serve  # `ui` has it in another process.

    folder = opened(path).settings.folder
    with listening(port) as listener:
        say("The viewer is at this address. Whoever has it can see the slides and review them. Ctrl-C stops it.")
        print(address(folder, port), flush=True)
        serve(folder, listener)


def serve_ui(path: Path, port: int, viewer_port: int | None) -> None:
    from wsi_assets.defs.web_server import prepare, serve  # Dagster takes seconds to import.

    plan = opened(path).plan
    prepare(plan, port)
    viewer_port = start_beside(plan.study.folder, viewer_port, taken=port)
    say("Dagster will be at this address in a few seconds. Whoever has it can launch runs. Ctrl-C stops it.")
    print(address(plan.study.folder, port), flush=True)
    say(f"Once you have opened it, the slide viewer is at http://{HOST}:{viewer_port}.")
    serve(plan, port, viewer_port)
