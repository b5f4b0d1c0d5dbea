"""Points `torch.cuda` at the stand-in. It runs just after torch's import, and before Dynamo's."""

import os
import types

import torch

from standin import attention, foreach, grouped_mm, native, nccl, pools, scaled_mm, stream, wide_mm

H100 = types.SimpleNamespace(
    name="NVIDIA H100 80GB HBM3 (stand-in)",
    major=9,
    minor=0,
    total_memory=81559 * 2**20,
    multi_processor_count=132,
    warp_size=32,
    regs_per_multiprocessor=65536,
    max_threads_per_block=1024,
    max_threads_per_multi_processor=2048,
    L2_cache_size=50 * 2**20,
    shared_memory_per_block=49152,
    shared_memory_per_block_optin=232448,
    shared_memory_per_multiprocessor=233472,
    gcnArchName="",
)
_library, _state = native.library(), native.state()


def _exchange_device(index):
    previous = _library.standin_device()
    if index >= 0:
        _library.standin_set_device(index)
    return previous


def _set_device(device):
    _exchange_device(torch.cuda._get_device_index(device))


def _reset_peaks(device=None):
    _state.peak_allocated, _state.peak_reserved = _state.allocated, _state.reserved


def _limit_memory(fraction, device=None):
    _state.capacity = round(fraction * H100.total_memory)


# Each name gets a function of its own: Dynamo refuses to see one under two names.
_TORCH_CUDA = {
    "is_available": lambda: True,
    "device_count": lambda: int(os.environ.get("STANDIN_GPUS", 2)),
    "current_device": lambda: _library.standin_device(),
    "set_device": _set_device,
    "_exchange_device": _exchange_device,
    "_maybe_exchange_device": lambda index: _exchange_device(index),
    "get_device_properties": lambda device=None: H100,
    "get_device_capability": lambda device=None: (H100.major, H100.minor),
    "get_device_name": lambda device=None: H100.name,
    "is_bf16_supported": lambda including_emulation=True: True,
    "get_rng_state": lambda device=None: torch.get_rng_state(),
    "Stream": stream.Stream,
    "Event": stream.Event,
    "stream": stream.use_stream,
    "current_stream": lambda device=None: stream.Stream.current,
    "default_stream": lambda device=None: stream.DEFAULT_STREAM,
    "synchronize": lambda device=None: stream.wait_for_device(),
    "CUDAGraph": stream.CUDAGraph,
    "is_current_stream_capturing": lambda: stream.CUDAGraph.capturing is not None,
    "graph_pool_handle": pools.new_handle,
    "MemPool": pools.MemPool,
    "memory_snapshot": pools.snapshot,
    "memory_allocated": lambda device=None: _state.allocated,
    "max_memory_allocated": lambda device=None: _state.peak_allocated,
    "memory_reserved": lambda device=None: _state.reserved,
    "max_memory_reserved": lambda device=None: _state.peak_reserved,
    "mem_get_info": lambda device=None: (H100.total_memory - _state.reserved, H100.total_memory),
    "reset_peak_memory_stats": _reset_peaks,
    "set_per_process_memory_fraction": _limit_memory,
    **{
        name: lambda *args, **kwargs: None
        for name in ("init", "_lazy_init", "empty_cache", "set_rng_state", "manual_seed_all")
    },
}
_TORCH_C = {
    "_cuda_getCurrentRawStream": lambda index: 0,
    "_cuda_clearCublasWorkspaces": lambda: None,
    "_cuda_beginAllocateToPool": pools.begin_allocating,
    "_cuda_beginAllocateCurrentStreamToPool": pools.begin_allocating,
    "_cuda_beginAllocateCurrentThreadToPool": pools.begin_allocating,
    "_cuda_endAllocateToPool": pools.end_allocating,
    "_cuda_releasePool": pools.release,
}

vars(torch.cuda).update(_TORCH_CUDA)
vars(torch._C).update(_TORCH_C)
vars(torch.cuda.memory).update({k: v for k, v in _TORCH_C.items() if hasattr(torch.cuda.memory, k)})
torch._C._dynamo.guards._empty_strided_cuda = lambda size, stride, dtype: torch.empty_strided(
    size, stride, dtype=dtype, device="cuda"
)
torch.version.cuda = "13.0"
_limit_memory(1.0)

_kernels = torch.library.Library("aten", "IMPL")
for _module in (attention, foreach, grouped_mm, scaled_mm, wide_mm):
    for _name, _kernel in _module.KERNELS.items():
        _kernels.impl(_name, _kernel, "CUDA")
nccl.install()

os.environ.setdefault("TRITON_INTERPRET", "1")
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
