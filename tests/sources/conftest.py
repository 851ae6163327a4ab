import threading

import pytest
from huggingface_hub import constants
from sources.mock_hub import MockHub


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A local server in the Hub's place, and an empty cache, for this process and its children."""
    server = MockHub(tmp_path / "commits")
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    url = f"http://127.0.0.1:{server.server_port}"
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", url)
    monkeypatch.setenv("HF_ENDPOINT", url)
    for name, value in {
        "HF_HUB_CACHE": str(tmp_path / "cache"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
    }.items():
        monkeypatch.setattr(constants, name, value)
        monkeypatch.setenv(name, str(value))
    yield server
    server.stop()
