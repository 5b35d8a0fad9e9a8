"""Times Mooncake's transfer engine by itself, on the reads that BenchmarkDirect gives NIXL."""

import concurrent.futures
import ctypes
import mmap
import multiprocessing
import os
import random
import statistics
import time

ARENA, BYTES, ROUNDS = 1 << 30, 512 << 20, 3
# Other numbers of lanes, from 2 up, and batches from 64 up were no faster.
ROUTES = {
    "same-machine": {"MC_FORCE_SHM": "1"},
    "tcp": {"MC_FORCE_TCP": "1", "MC_TCP_ENABLE_CONNECTION_POOL": "1", "MC_TCP_LANES_PER_PEER": "16"},
}
BATCHES = (256, 1024)
THREADS = (1, len(os.sched_getaffinity(0)))


class Side:
    """One process's engine and arena."""

    @classmethod
    def open(cls, env):
        os.environ.update(env, MC_LOG_LEVEL="ERROR")
        from mooncake import engine

        cls.engine = engine.TransferEngine()
        assert cls.engine.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", "") == 0
        if "MC_FORCE_SHM" in env:  # Only the C++ API has the allocator that this transport needs.
            allocate = ctypes.CDLL(engine.__file__)._ZN8mooncake14TransferEngine20allocateSharedMemoryEm
            allocate.argtypes, allocate.restype = (ctypes.c_void_p, ctypes.c_size_t), ctypes.c_void_p
            cls.base = allocate(cls.engine.get_engine_ptr(), ARENA)
        else:
            cls.memory = mmap.mmap(-1, ARENA, mmap.MAP_PRIVATE)
            cls.memory.madvise(mmap.MADV_HUGEPAGE)
            cls.base = ctypes.addressof(ctypes.c_char.from_buffer(cls.memory))
        assert cls.base and cls.engine.register_memory(cls.base, ARENA) == 0
        ctypes.memset(cls.base, 0, ARENA)
        cls.pages = (ctypes.c_uint64 * 512 * (ARENA // 4096)).from_address(cls.base)

    @classmethod
    def serve(cls):
        for number, page in enumerate(cls.pages):
            page[0] = number + 1
        return f"127.0.0.1:{cls.engine.get_rpc_port()}", cls.base

    @classmethod
    def read(cls, source, base, piece, batch, threads):
        """Returns the seconds for BYTES in shuffled pieces, and checks where each came from."""
        to, from_ = (random.sample(range(0, ARENA, piece), BYTES // piece) for _ in range(2))
        calls = [
            ([cls.base + at for at in to[n : n + batch]], [base + at for at in from_[n : n + batch]])
            for n in range(0, len(to), batch)
        ]
        lengths = [piece] * batch
        with concurrent.futures.ThreadPoolExecutor(threads) as pool:
            began = time.perf_counter()
            codes = set(
                pool.map(lambda call: cls.engine.batch_transfer_sync_read(source, *call, lengths), calls)
            )
            seconds = time.perf_counter() - began
        assert codes == {0}, codes
        assert all(cls.pages[a // 4096][0] == b // 4096 + 1 for a, b in zip(to, from_)), "wrong bytes arrived"
        return seconds


def measure(route):
    spawn = multiprocessing.get_context("spawn")
    with spawn.Pool(1) as source, spawn.Pool(1) as reader:
        for side in (source, reader):
            side.apply(Side.open, [ROUTES[route]])
        address = source.apply(Side.serve)
        for piece in (32 << 10, 4 << 10):
            seconds = {(batch, threads): [] for batch in BATCHES for threads in THREADS}
            for _ in range(ROUNDS):
                for setting, taken in seconds.items():
                    taken.append(reader.apply(Side.read, (*address, piece, *setting)))
            best = min(map(statistics.median, seconds.values()))
            print(f"BenchmarkDirect/{route}/{piece >> 10}KiB {BYTES / best / 1e9:.2f} GB/s", flush=True)


if __name__ == "__main__":
    for name in ROUTES:
        measure(name)
