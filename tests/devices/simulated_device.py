"""A second device, "sim", whose tensors live in CPU memory but follow CUDA's rules.

Mixing devices fails, and so do `.numpy()` and a generator of the wrong device. Importing this
module patches torch for good, so it belongs in a process of its own.
"""

import ctypes
from contextlib import contextmanager
from functools import partial

import torch
import torch._dynamo  # This and the next must see the real Generator class.
import torch.fx.experimental.proxy_tensor
from torch.utils import backend_registration

aten = torch.ops.aten
RealGenerator = torch.Generator
CPU_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
DLPACK_CPU, DLPACK_EXTENSION = 1, 12
INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_", "_unsafe_index"}

#: The device's default random stream, which is separate from the CPU's.
stream = RealGenerator().manual_seed(1)
generators = {}
has_float64 = True


class Backend(backend_registration._DummyBackendModule):
    def manual_seed_all(self, seed):
        stream.manual_seed(seed + 1)

    def get_rng_state(self, device=None):
        return stream.get_state()

    def set_rng_state(self, state, device=None):
        stream.set_state(state)

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def _lazy_init(self):
        pass


backend_registration._setup_privateuseone_for_python_backend("sim", Backend())
torch.autograd.set_multithreading_enabled(False)
SIM = torch.device("sim", 0)


def refuse_float64():
    """From now on, behave as Apple's GPUs do."""
    global has_float64
    has_float64 = False


class SimGenerator(RealGenerator):
    device = SIM

    def __init__(self):
        generators[self._cdata] = self


class GeneratorFactory(type):
    def __call__(cls, device="cpu"):
        return SimGenerator() if torch.device(device).type == "sim" else RealGenerator(device)

    def __instancecheck__(cls, value):
        return isinstance(value, RealGenerator)


torch.Generator = GeneratorFactory("Generator", (), {})

capsule_pointer = ctypes.pythonapi.PyCapsule_GetPointer
capsule_pointer.restype = ctypes.c_void_p
capsule_pointer.argtypes = [ctypes.py_object, ctypes.c_char_p]


def relabelled(tensor, device_type):
    """The same memory on another device, by editing the device field of a DLPack record."""
    capsule = torch._C._to_dlpack(tensor)
    (ctypes.c_int32 * 2).from_address(capsule_pointer(capsule, b"dltensor") + 8)[:] = device_type, 0
    return torch._C._from_dlpack(capsule)


def check_dtype(dtype):
    if dtype == torch.float64 and not has_float64:
        raise TypeError("The simulated device has no float64.")


def on_sim(tensor):
    check_dtype(tensor.dtype)
    return relabelled(tensor, DLPACK_EXTENSION)


def on_cpu(tensor):
    if tensor.is_cpu:
        return tensor
    if tensor._is_zerotensor():
        return torch.zeros(tensor.shape, dtype=tensor.dtype, device="cpu")
    return relabelled(tensor, DLPACK_CPU)


def adopt(tensor, values):
    """Point a tensor on the device at the memory of `values`, as resizing does."""
    new = on_sim(values)
    point_at = aten.set_.source_Storage_storage_offset
    point_at.redispatch(CPU_KEYS, tensor, new.untyped_storage(), 0, new.shape, new.stride())
    return tensor


@contextmanager
def device_stream():
    cpu_state = torch.get_rng_state()
    torch.set_rng_state(stream.get_state())
    try:
        yield
    finally:
        stream.set_state(torch.get_rng_state())
        torch.set_rng_state(cpu_state)


def run(op, *args, **kwargs):
    """Check an operator's arguments as CUDA would, and run its CPU kernel on their memory."""
    originals, given_generators = {}, []
    indexes = op.overloadpacket.__name__ in INDEXING
    if indexes and args[0].is_cpu:
        raise RuntimeError("Indices on sim:0 cannot index a tensor on the CPU.")

    def lower(value, is_index=False):
        if isinstance(value, torch.Tensor) and not value.is_cpu:
            view = on_cpu(value)
            originals[id(view)] = value, view
            return view
        if isinstance(value, torch.Tensor) and value.dim() and not is_index:
            raise RuntimeError(f"Expected one device, but found sim:0 and cpu ({op}).")
        if isinstance(value, RealGenerator):
            if value._cdata not in generators:
                raise RuntimeError(f"Expected a generator on sim:0, but found one on cpu ({op}).")
            given_generators.append(value)
        if isinstance(value, list | tuple):
            return [lower(item, is_index) for item in value]
        return torch.device("cpu") if isinstance(value, torch.device) else value

    def lift(value):
        if isinstance(value, list | tuple):
            return type(value)(map(lift, value))
        if not isinstance(value, torch.Tensor):
            return value
        if id(value) not in originals:
            return on_sim(value)
        original = originals[id(value)][0]
        return original if original.shape == value.shape else adopt(original, value)

    lowered = [lower(value, indexes and place == 1) for place, value in enumerate(args)]
    options = {key: lower(value) for key, value in kwargs.items()}
    for place, (value, spec) in enumerate(zip(lowered, op._schema.arguments, strict=False)):
        if isinstance(value, int | float) and str(spec.type) == "Tensor":  # A wrapped number.
            dtype = torch.float64 if isinstance(value, float) else None
            lowered[place] = torch.tensor(value, dtype=dtype, device="cpu")
    for key in (spec.name for spec in op._schema.arguments if spec.is_out):
        if isinstance(options[key], torch.Tensor) and not options[key].numel():
            options[key] = torch.empty(0, dtype=options[key].dtype, device="cpu")  # Resizable.
            originals[id(options[key])] = kwargs[key], options[key]
    if torch.Tag.nondeterministic_seeded in op.tags and not given_generators:
        with device_stream():
            return lift(op(*lowered, **options))
    return lift(op(*lowered, **options))


def copy_from(source, target, non_blocking=False):
    if not source.is_cpu:
        check_dtype(target.dtype)  # Converting on the way to the CPU happens on the device.
    on_cpu(target).copy_(on_cpu(source))
    return target


def resize(tensor, size, memory_format=None):
    if list(tensor.shape) == list(size):
        return tensor
    return adopt(tensor, on_cpu(tensor).clone().resize_(size))


def as_kernel(function):
    def kernel(*args, **kwargs):
        with (
            torch._C.DisableTorchFunction(),
            torch._C._DisableFuncTorch(),
            torch._C._DisableTorchDispatch(),
        ):
            return function(*args, **kwargs)

    return kernel


# These only change a tensor's metadata, so the CPU's kernels serve as they are.
VIEWS = [
    aten.as_strided.default,
    aten.view.default,
    aten._reshape_alias.default,
    aten.unfold.default,
    aten.set_.source_Storage_storage_offset,
    aten.set_.source_Tensor,
    aten.set_.source_Storage,
]
# These never reach the fallback, or reach it in a form that it cannot serve.
DIRECT = [
    aten.convolution.default,
    aten.convolution_backward.default,
    aten.empty.memory_format,
    aten.empty_strided.default,
    aten.index.Tensor,
    aten.linalg_cholesky_ex.default,
    aten.linalg_inv_ex.default,
    aten.linalg_qr.default,
    aten.mse_loss.default,
    aten.native_batch_norm.default,
    aten.native_layer_norm.default,
    aten._linalg_eigh.default,
    aten._linalg_slogdet.default,
    aten._linalg_solve_ex.default,
    aten._linalg_svd.default,
    aten._local_scalar_dense.default,
]
KERNELS = {
    aten._copy_from.default: copy_from,
    aten.resize_.default: resize,
    **{op: partial(op.redispatch, CPU_KEYS) for op in VIEWS},
    **{op: partial(run, op) for op in DIRECT},
}
every_library, aten_library = (torch.library.Library(name, "IMPL") for name in ("_", "aten"))
every_library.fallback(as_kernel(run), "PrivateUse1")
for operator, implementation in KERNELS.items():
    aten_library.impl(operator, as_kernel(implementation), "PrivateUse1")

real_deepcopy = torch.Tensor.__deepcopy__


def deepcopy(tensor, memo):
    """torch's own copies raw storage, for which this device has no allocator."""
    if tensor.device != SIM:
        return real_deepcopy(tensor, memo)
    return memo.setdefault(id(tensor), tensor.detach().clone().requires_grad_(tensor.requires_grad))


torch.Tensor.__deepcopy__ = deepcopy
