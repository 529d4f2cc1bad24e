"""Private names of torch and Pyro stay in one module, and leave both as they found them."""

import ast
from pathlib import Path

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from torch import nn

import pyro_swag
from pyro_swag.core import private
from pyro_swag.core.private import plates_of_any_size

# The standard library documents these.
DOCUMENTED = {"_asdict", "_fields", "_getframe", "_replace"}
# Attributes that one file reads in place. Any other private name belongs in core/private.py.
READ_IN_PLACE = {
    "analysis": {"_pyro_dims"},
    "integrations": {"_last_lr"},
    "models": {"_forward_pre_hooks"},
    "networks": {"_base", "_buffers", "_non_persistent_buffers_set", "_parameters"},
}


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def foreign_names(sources):
    """By file, the private names that are imported, or used on others and defined by no source."""
    defined, used = set(DOCUMENTED), {name: set() for name in sources}
    for name, source in sources.items():
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import | ast.ImportFrom) and not getattr(node, "level", 0):
                paths = [f"{getattr(node, 'module', '')}.{alias.name}" for alias in node.names]
                used[name] |= {path for path in paths if any(map(is_private, path.split(".")))}
            elif isinstance(node, ast.FunctionDef):
                defined.add(node.name)
            elif isinstance(node, ast.ClassDef):
                fields = (each.target for each in node.body if isinstance(each, ast.AnnAssign))
                defined |= {field.id for field in fields}
            elif isinstance(node, ast.Attribute) and is_private(node.attr):
                # A subclass may use what it inherits.
                is_own = ast.unparse(node.value) in ("self", "cls", "super()")
                if not is_own:
                    used[name].add(node.attr)
                elif isinstance(node.ctx, ast.Store):
                    defined.add(node.attr)
    return {name: found - defined for name, found in used.items() if found - defined}


@pytest.mark.parametrize(
    "source",
    [
        "from torch.utils._pytree import tree_map",
        "import torch._dynamo",
        "from pyro.poutine import runtime; runtime._PYRO_STACK",
        "make().grad._base",
        "module._buffers = {}",
    ],
)
def test_the_search_finds_each_way_of_using_one(source):
    assert foreign_names({"file": source})


def test_private_names_are_used_in_one_module():
    root = Path(pyro_swag.__file__).parent
    sources = {path.relative_to(root).as_posix(): path.read_text() for path in root.rglob("*.py")}
    found = foreign_names(sources)
    assert "_version" in found.pop("core/private.py")
    for path, names in found.items():
        assert names <= READ_IN_PLACE.get(path.partition("/")[0], set()), path


def test_the_private_names_still_mean_what_we_take_them_to():
    tensor, mask = torch.zeros(3), torch.tensor([True, False])
    before = private.version(tensor)
    private.foreach_copy_([tensor], [torch.ones(3)])
    assert tensor.sum() == 3
    tensor[1:].add_(1)
    assert private.version(tensor) > before
    assert private.is_view(tensor[1:]) and not private.is_view(tensor + 1)
    assert private.mask_of(dist.Normal(0.0, 1.0).mask(mask)) is mask
    assert private.schema(torch.ops.aten.add_.Tensor).is_mutable
    assert not private.schema(torch.ops.aten.add.Tensor).is_mutable
    assert private.schema(len) is None
    assert not private.transforms_active()
    assert torch.vmap(lambda x: x * private.transforms_active())(tensor).equal(tensor)
    with poutine.scale(scale=2.0) as handler:
        assert private.handler_stack == [handler]


def test_a_hook_or_a_replaced_forward_is_noticed():
    network = nn.Sequential(nn.Linear(1, 1))
    assert private.runs_as_written(network)
    for register in (network[0].register_forward_hook, network[0].register_forward_pre_hook):
        with register(lambda *_: None):
            assert not private.runs_as_written(network)
    network[0].forward = torch.neg
    assert not private.runs_as_written(network)


def test_only_the_named_plates_are_resized_and_only_in_the_block():
    def rows_of(name):
        with poutine.condition(data={name: torch.arange(5)}):
            return pyro.plate(name, 10, subsample_size=2).subsample_size

    with pytest.raises(ValueError, match="subsample_size"), plates_of_any_size(["rows"]):
        assert rows_of("rows") == 5
        rows_of("others")
    with pytest.raises(ValueError, match="subsample_size"):
        rows_of("rows")
