"""Two make-believe GPUs, which hold code to CUDA's rules on any machine.

The tensors lie on the CPU, and their work is done at once. Beside them, this keeps track of where
each block of memory would be, and of what CUDA would guarantee: a stream's work is ordered after
another's only through an event. Whatever a real GPU *might* get wrong is an error here every time.
"""

import threading
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

N_DEVICES = 2
READS_ON_HOST = {"item", "tolist", "numpy", "__array__", "__bool__", "__int__", "__float__"}
SIZED_BY_THE_DATA = {"nonzero", "unique", "coalesce", "to_sparse_csr", "masked_select"}


class MisuseError(AssertionError):
    pass


class Stream:
    def __init__(self, device):
        self.device = device
        self.after = {}  # for each stream, how much of its work this one's next is sure to follow

    def enqueue(self):
        self.after[self] = self.after.get(self, 0) + 1
        return self, self.after[self]

    def follows(self, work):
        return self.after.get(work[0], 0) >= work[1]

    def record_event(self):
        return self.after.copy()

    def wait_event(self, event):
        for stream, n_done in event.items():
            self.after[stream] = max(self.after.get(stream, 0), n_done)


@dataclass(eq=False)
class Block:
    """A GPU's memory, which belongs to the stream that allocated it."""

    stream: Stream
    last_write: tuple
    recorded: set = field(default_factory=set)
    pending_copy: tuple | None = None  # its pinned source, and what that held


class ThreadState(threading.local):
    device = 0  # as in CUDA, whatever the device of the thread that started this one

    def __init__(self):
        self.streams = {}


class Gpus:
    def __init__(self):
        self.contexts = set()  # the devices on which the process has opened one
        self.host_waits = []  # the calls in which a thread would have waited for a GPU
        self.side_streams = set()  # those that batches were copied on
        self._default_streams = [Stream(torch.device("cuda", i)) for i in range(N_DEVICES)]
        self._thread, self._lock = ThreadState(), threading.RLock()
        self._blocks, self._pinned, self._kept = {}, set(), []
        self._arriving = set()  # the CPU's memory that an asynchronous copy may still be writing

    @contextmanager
    def installed(self, monkeypatch):
        """In this thread, and in all that start meanwhile."""
        start = threading.Thread.start

        def start_under_the_rules(thread):
            run = thread.run

            def run_under_the_rules():
                with Rules(self):
                    run()

            thread.run = run_under_the_rules
            start(thread)

        monkeypatch.setattr(threading.Thread, "start", start_under_the_rules)
        for name in ("current_device", "set_device", "device", "current_stream", "stream"):
            monkeypatch.setattr(torch.cuda, name, getattr(self, name))
        # torch would refuse a stream of another class before any mode saw the call.
        monkeypatch.setattr(Tensor, "record_stream", lambda *both: self._record_stream(*both))
        monkeypatch.setattr(torch.cuda, "synchronize", lambda device=None: self._arriving.clear())
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "Stream", lambda device=None: Stream(self._open(device)))
        with Rules(self):
            yield self

    def current_device(self):
        return self._thread.device

    def set_device(self, device):
        self._thread.device = self._open(device).index

    @contextmanager
    def device(self, device):
        before = self._thread.device
        self.set_device(device)
        try:
            yield
        finally:
            self._thread.device = before  # unlike set_device, this opens no context

    def current_stream(self, device=None):
        index = self._resolved(device).index
        return self._thread.streams.get(index, self._default_streams[index])

    @contextmanager
    def stream(self, stream):
        """As torch's: setting a stream sets its device, on the way out too."""
        before = self.current_stream(stream.device), self.current_stream()
        self._set_stream(stream)
        try:
            yield
        finally:
            for each in before:
                self._set_stream(each)

    def _set_stream(self, stream):
        self.set_device(stream.device)
        self._thread.streams[stream.device.index] = stream

    def _resolved(self, device):
        index = device if isinstance(device, int | None) else torch.device(device).index
        return torch.device("cuda", self._thread.device if index is None else index)

    def _open(self, device):
        device = self._resolved(device)
        self.contexts.add(device.index)
        return device

    def _key(self, tensor):
        if tensor.layout != torch.strided:
            tensor = tensor._values() if tensor.is_sparse else tensor.values()
        storage = tensor.untyped_storage()
        self._kept.append(storage)  # so no key comes twice
        return storage._cdata

    def _block(self, tensor):
        return self._blocks.get(self._key(tensor))

    def _device(self, tensor):
        block = self._block(tensor)
        return block.stream.device if block else torch.device("cpu")

    def call(self, function, arguments, keywords):
        if function is torch.device:
            return function(*arguments, **keywords)
        name = getattr(function, "__name__", "")
        name = function.__self__.__name__ if name == "__get__" else name
        with self._lock:
            if handler := getattr(self, f"_on_{name}", None):
                return handler(*arguments, **keywords)
            return self._compute(name, function, arguments, keywords)

    def _on_device(self, tensor):
        return self._device(tensor)

    def _on_is_cuda(self, tensor):
        return self._block(tensor) is not None

    def _on_is_cpu(self, tensor):
        return self._block(tensor) is None

    def _on_is_pinned(self, tensor):
        return self._key(tensor) in self._pinned

    def _on_pin_memory(self, tensor):
        if self._block(tensor):
            raise MisuseError("only the CPU's memory can be pinned")
        return tensor if self._on_is_pinned(tensor) else self._pin(tensor.clone())

    def _pin(self, tensor):
        self._open(None)
        self._pinned.add(self._key(tensor))
        return tensor

    def _record_stream(self, tensor, stream):
        self._block(tensor).recorded.add(stream)

    def _on_cpu(self, tensor):
        return self._on_to(tensor, "cpu")

    def _on_to(self, tensor, *arguments, copy=False, **keywords):
        target, dtype, non_blocking, _ = torch._C._nn._parse_to(*arguments, **keywords)
        source = self._device(tensor)
        target = self._resolved(target) if target and target.type == "cuda" else target or source
        if target == source:
            return self._compute("to", Tensor.to, [tensor, dtype or tensor.dtype], {"copy": copy})
        result = tensor.to(dtype or tensor.dtype, copy=True)
        if source.type == "cuda":
            self._use(self._block(tensor))
        if target.type == "cpu" and non_blocking:
            self._arriving.add(self._key(result))
            return result
        if target.type == "cpu":
            self.host_waits.append("a copy to the CPU")
            return result
        block = self._allocate(result, target)
        if source.type == "cpu" and non_blocking and self._on_is_pinned(tensor):
            block.pending_copy = tensor, tensor.clone()
            self.side_streams |= {block.stream} - set(self._default_streams)
        elif source.type == "cpu":
            self.host_waits.append("a copy that is blocking, or not from pinned memory")
        return result

    def _allocate(self, tensor, device):
        stream = self.current_stream(self._open(device))
        return self._blocks.setdefault(self._key(tensor), Block(stream, stream.enqueue()))

    def _use(self, block):
        stream = self.current_stream(block.stream.device)
        if not stream.follows(block.last_write):
            raise MisuseError("memory is used before another stream has finished writing it")
        if stream is not block.stream and stream not in block.recorded:
            raise MisuseError("memory could be reused while a stream not recorded on it reads it")
        # Only now must the copy have happened, so its source had to stay as it was until now.
        if block.pending_copy and not torch.equal(*block.pending_copy):
            raise MisuseError("pinned memory was reused before the copy out of it")
        block.pending_copy = None

    def _compute(self, name, function, arguments, keywords):
        inputs = [leaf for leaf in tree_leaves([arguments, keywords]) if isinstance(leaf, Tensor)]
        blocks = [block for block in map(self._block, inputs) if block]
        device = blocks[0].stream.device if blocks else None
        if keywords.get("device") is not None:
            is_cuda = torch.device(keywords["device"]).type == "cuda"
            device = self._resolved(keywords["device"]) if is_cuda else None
            keywords = keywords | {"device": "cpu"}
        is_pinned = keywords.get("pin_memory")
        result = function(*arguments, **keywords | ({"pin_memory": False} if is_pinned else {}))
        if is_pinned:
            return self._pin(result)
        keys = set(map(self._key, inputs))
        outputs = [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]
        new = [tensor for tensor in outputs if self._key(tensor) not in keys]
        is_in_place = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
        is_work = new or is_in_place or name in READS_ON_HOST
        if is_work and keys & self._arriving:
            raise MisuseError("the CPU reads memory before the copy into it has finished")
        if name in ("tensor", "as_tensor") and device and not blocks:
            self.host_waits.append("a tensor made of the host's numbers")
        if not is_work or not (blocks or device):
            return result  # a view, a shape, or work on the CPU
        devices = {self._device(tensor) for tensor in inputs if tensor.ndim or self._block(tensor)}
        if len(devices | {device}) > 1 and not name.startswith("new_"):
            raise MisuseError(f"{name} is given tensors on several devices: {devices | {device}}")
        for block in blocks if not name.startswith("new_") else ():
            self._use(block)
        if name in READS_ON_HOST | SIZED_BY_THE_DATA:
            self.host_waits.append(name)
        if is_in_place:
            blocks[0].last_write = self.current_stream(device).enqueue()
        for tensor in new:
            self._allocate(tensor, device)
        return result


def join_an_nccl_group(monkeypatch, name):
    """As its only rank. Returns the list of the devices that tensors are reduced on."""
    devices = []

    def all_reduce(tensor, operation):
        if not tensor.is_cuda:
            raise MisuseError("NCCL takes only tensors on a GPU")
        devices.append(tensor.device)

    answers = {"is_initialized": True, "get_rank": 0, "get_world_size": 1}
    answers |= {"get_backend": name, "get_backend_config": "cuda:nccl"}
    for function, answer in answers.items():
        monkeypatch.setattr(torch.distributed, function, lambda answer=answer: answer)
    monkeypatch.setattr(torch.distributed, "all_reduce", all_reduce)
    return devices


class Rules(TorchFunctionMode):
    def __init__(self, gpus):
        super().__init__()
        self._gpus = gpus

    def __torch_function__(self, function, types, args=(), kwargs=None):
        return self._gpus.call(function, args, kwargs or {})
