"""The vectors, as the manifest lists them."""

import json

from support import ROOT

FOLDER = ROOT / "spec/vectors"
FACTS = json.loads((FOLDER / "manifest.json").read_bytes())["vectors"]
VALID = [name for name in FACTS if name.startswith("valid/")]
INVALID = [name for name in FACTS if name.startswith("invalid/")]


def twin(name):
    return json.loads((FOLDER / name).with_suffix(".json").read_bytes())
