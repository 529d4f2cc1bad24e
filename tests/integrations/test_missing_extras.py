import importlib
import sys

import pytest


@pytest.mark.parametrize(
    ("extra", "library"), [("lightning", "lightning.pytorch"), ("huggingface", "transformers")]
)
def test_a_missing_extra_names_the_install_command(monkeypatch, extra, library):
    module = f"pyro_swag.integrations.{extra}"
    monkeypatch.delitem(sys.modules, module, raising=False)
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(ImportError, match=rf"pip install .*\[{extra}\]"):
        importlib.import_module(module)
