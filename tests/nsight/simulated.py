"""A simulated multi-node job, written as nsys would export it. Its true timing is known."""

import random
import sqlite3
import struct
from contextlib import closing
from dataclasses import dataclass, field

MS, MIB = 1_000_000, 1 << 20
EPOCH = 1_780_000_000 * 10**9
SECRET = "hf_an0therSecretValue"

SCHEMA = """
CREATE TABLE StringIds (id INTEGER PRIMARY KEY, value TEXT);
CREATE TABLE TARGET_INFO_SESSION_START_TIME (utcEpochNs);
CREATE TABLE TARGET_INFO_SYSTEM_ENV (name, value);
CREATE TABLE META_DATA_CAPTURE (name, value);
CREATE TABLE NVTX_PAYLOAD_SCHEMA_ENTRIES (domainId, schemaId, type, name, offset);
CREATE TABLE NVTX_EVENTS (start, end, eventType, text, globalTid, textId, domainId, binaryData);
CREATE TABLE CUPTI_ACTIVITY_KIND_RUNTIME (start, end, globalTid, correlationId, nameId);
CREATE TABLE CUPTI_ACTIVITY_KIND_KERNEL
    (start, end, deviceId, correlationId, globalPid, demangledName, streamId);
"""


class Export:
    """One process's capture. `ids` is NCCL's newer layout, with the communicator first."""

    def __init__(self, host="node1", variables=(), zero=0, skew=0, ids=True, pid=77):
        self.zero, self.ids, self.thread = zero, ids, 1 << 48 | pid << 24 | pid
        self.strings, self.ranges, self.api, self.kernels = {}, [], [], []
        self.about = host, dict(variables) | {"HF_TOKEN": SECRET}, EPOCH + zero + skew
        self.ranges.append((0, None, 75, "NCCL", self.thread, None, 1, None))

    def string(self, text):
        return self.strings.setdefault(text, len(self.strings) + 1)

    def mark(self, name, start, end):
        self.ranges.append(
            (start - self.zero, end - self.zero, 59, name, self.thread, None, 0, None)
        )

    def nccl(self, name, start, end, schema=None, communicator=0, body=b""):
        body = struct.pack("<Q", communicator) * self.ids + body
        blob = schema and struct.pack("<4Q", 1, schema, len(body), 32) + body
        times = start - self.zero, end - self.zero
        self.ranges.append((*times, 59, None, self.thread, self.string(name), 1, blob))

    def init(self, communicator, size, rank, at=0):
        body = struct.pack("<3i", *((size, rank) if self.ids else (rank, size)), 0)
        self.nccl("ncclCommInitRank", at, at + 10, 1, communicator, body)

    def split(self, communicator, parent_size, parent_rank):
        """NCCL records the new communicator's id beside its parent's size and rank."""
        place = (parent_size, parent_rank) if self.ids else (parent_rank, parent_size)
        self.nccl("ncclCommSplit", 20, 30, 1, communicator, struct.pack("<3i", *place, 0))

    def call(self, name, size, start, end, communicator=0xA, peer=None):
        schema, body = (2, b"") if peer is None else (3, struct.pack("<i", peer))
        self.nccl(name, start, end, schema, communicator, struct.pack("<Q", size) + body)

    def kernel(self, name, start, end, launched=None, device=0):
        at, number = (start - 500 if launched is None else launched) - self.zero, len(self.api)
        call = self.string("cudaLaunchKernelExC_v11060")
        self.api.append((at, at + 100, self.thread, number, call))
        times, process = (start - self.zero, end - self.zero), self.thread >> 24 << 24
        stream = 20 if name.startswith("nccl") else 7
        self.kernels.append((*times, device, number, process, self.string(name), stream))

    def write(self, path):
        host, variables, epoch = self.about
        first = 8 * self.ids
        order = ["No. of ranks", "Rank"] if self.ids else ["Rank", "No. of ranks"]
        fields = [(1, 1, 5, order[0], first or None), (1, 1, 5, order[1], first + 4)]
        fields += [(1, schema, 22, "Message size [bytes]", first or None) for schema in (2, 3)]
        fields += [(1, 3, 5, "Peer rank", first + 8)]
        fields += [(1, n, 18, "NCCL communicator ID", None) for n in (1, 2, 3) if self.ids]
        tables = {
            "StringIds": [(index, text) for text, index in self.strings.items()],
            "TARGET_INFO_SESSION_START_TIME": [(epoch,)],
            "TARGET_INFO_SYSTEM_ENV": [("Hostname", host)],
            "META_DATA_CAPTURE": [
                ("PROCESS_0:ENVIRONMENT_VARIABLE", f'{name}="{value}"')
                for name, value in variables.items()
            ],
            "NVTX_PAYLOAD_SCHEMA_ENTRIES": fields,
            "NVTX_EVENTS": self.ranges,
            "CUPTI_ACTIVITY_KIND_RUNTIME": self.api,
            "CUPTI_ACTIVITY_KIND_KERNEL": self.kernels,
        }
        path.parent.mkdir(parents=True, exist_ok=True)
        with closing(sqlite3.connect(path)) as db, db:
            db.executescript(f"PRAGMA synchronous = OFF; {SCHEMA}")
            for table, rows in tables.items():
                if rows:
                    db.executemany(
                        f"INSERT INTO {table} VALUES ({','.join('?' * len(rows[0]))})", rows
                    )
        return path


@dataclass
class Job:
    """Each step computes for 4 ms before each of its calls, which wait for their whole group."""

    ranks: int = 6
    per_node: int = 2
    steps: int = 12
    # NCCL's name, the size that it records, the transfer's time, and the groups or None for all.
    # The size and the time may be lists, with a value for each group.
    calls: tuple = (("ncclAllReduce", 64 * MIB, 2 * MS, None), ("ncclAllGather", MIB, MS, None))
    late: dict = field(default_factory=dict)  # a rank's extra compute, at the start of each step
    jitter: int = MS // 5
    skew: int = 0  # between one node's clock and the next
    hidden: int = 0  # compute that runs beside the start of each transfer
    window: object = None  # a rank's first and last step; such a capture lacks the start-up
    ids: bool = True
    split: bool = False  # whether groups are split from the world's communicator
    marks: object = True  # or the ranks that mark their steps
    world: bool = False  # whether the environment has the job's size
    seed: int = 0

    def write(self, folder, only=None):
        exports = self._run()
        for rank in only or range(self.ranks):  # under names that do not sort in rank order
            exports[rank].write(folder / f"profile_{rank * 7919 % 10007}.sqlite")
        return folder

    def _run(self):
        luck, everyone = random.Random(self.seed), range(self.ranks)
        exports = [
            Export(
                f"node{rank // self.per_node + 1}",
                {"SLURM_PROCID": rank} | ({"SLURM_NTASKS": self.ranks} if self.world else {}),
                zero=-luck.randrange(140 * MS),
                skew=rank // self.per_node * self.skew,
                ids=self.ids,
            )
            for rank in everyone
        ]
        groups = [tuple(group) for call in self.calls for group in call[3] or [everyone]]
        numbers = {group: 0xA + at for at, group in enumerate(dict.fromkeys(groups))}
        for rank in everyone if self.split else ():
            exports[rank].init(1, self.ranks, rank)
        for group, number in () if self.window else numbers.items():
            for place, rank in enumerate(group):
                if self.split:
                    exports[rank].split(number, self.ranks, rank)
                else:
                    exports[rank].init(number, len(group), place)
        now = [MS] * self.ranks
        for step in range(self.steps):
            spans = [self.window(rank) if self.window else (0, step) for rank in everyone]
            seen = [
                own if a <= step <= b else Export()
                for own, (a, b) in zip(exports, spans, strict=True)
            ]
            began = now.copy()
            for at, (name, sizes, transfers, parts) in enumerate(self.calls):
                for rank in everyone:
                    time = 4 * MS + luck.randint(0, self.jitter) + self.late.get(rank, 0) * (not at)
                    seen[rank].kernel(f"void gemm_{at}<float>(int)", now[rank], now[rank] + time)
                    now[rank] += time
                for nth, group in enumerate(parts or [everyone]):
                    size, transfer = (
                        each[nth] if isinstance(each, list) else each for each in (sizes, transfers)
                    )
                    start = max(now[rank] for rank in group)
                    for rank in group:
                        own, arrived = seen[rank], now[rank]
                        own.call(name, size, arrived - 2000, arrived - 100, numbers[tuple(group)])
                        own.mark("ncclNetIrecv()", arrived, arrived + 50)
                        own.kernel(f"ncclDevKernel_{name[4:]}_RING_LL()", arrived, start + transfer)
                        if self.hidden:
                            own.kernel("overlapped", start, start + self.hidden)
                        now[rank] = start + transfer
            for rank in everyone if self.marks is True else self.marks or ():
                seen[rank].mark(f"step {step}", began[rank] - 1000, now[rank] - 1000)
        return exports
