"""The C kernels built for 64-bit Arm, in a process that qemu-user runs.

A call sends the kernel's name, its arguments, and one piece of memory with all its tensors in it.
That memory comes back when the kernel has run.
"""

import struct
import subprocess
import tempfile
from pathlib import Path

import torch

from tokenspool.worker.kernels.cpu import build
from tokenspool.worker.kernels.cpu.backend import CONSTANTS, CKernels

MARGIN = 64  # Some kernels read just outside a tensor.


class ArmKernels(CKernels):
    def _start(self, threads, target):
        self._folder = tempfile.TemporaryDirectory()
        program, bf16 = Path(self._folder.name, "kernels"), int(self.dtype == torch.bfloat16)
        sources = [*build.SOURCES.rglob("*.c"), Path(__file__).with_suffix(".c")]
        flags = [*build.FLAGS, *target, f"-DBF16={bf16}", "-Wall", "-Werror", "-rdynamic"]
        subprocess.run(
            ["aarch64-linux-gnu-gcc", *flags, *sources, "-lm", "-o", program], check=True
        )
        command = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", program, *CONSTANTS]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        return struct.unpack("5q", self._process.stdout.read(40))

    def _call(self, kernel, *arguments):
        memory, places, words = bytearray(MARGIN), {}, b""
        for each in arguments:
            if not torch.is_tensor(each):
                words += struct.pack("qd" if type(each) is float else "qq", 0, each or 0)
                continue
            own = each.view(-1).view(torch.uint8).numpy()
            if each.data_ptr() not in places:
                places[each.data_ptr()] = len(memory), own
                memory += own.tobytes() + bytes(MARGIN + -len(own) % MARGIN)
            words += struct.pack("qq", 1, places[each.data_ptr()][0])
        header = struct.pack("32sqq", kernel.encode(), len(memory), len(arguments))
        self._process.stdin.write(header + words + memory)
        self._process.stdin.flush()
        memory = self._process.stdout.read(len(memory))
        for at, own in places.values():
            own.data[:] = memory[at : at + len(own)]
