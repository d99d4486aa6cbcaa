"""A stand-in for the hub."""

import shutil

from launcher.checkpoint import folder, hub


def serve_from_hub(monkeypatch, model, snapshot):
    """Every hub id leads to `model`, and what is asked for of it is downloaded to `snapshot`."""

    def from_hub(name, key, weights, revision):
        left_out = shutil.ignore_patterns(*[] if weights else hub.WEIGHT_FILES)
        return shutil.copytree(model, snapshot, ignore=left_out, dirs_exist_ok=True)

    monkeypatch.setattr(folder, "download", from_hub)
