"""The real model on real ranks, compared with the arithmetic that the forecast relies on."""

from dataclasses import replace

import pytest

import rackbook
from rackbook.training import Training

pytestmark = pytest.mark.slow

# Its gradients fill three of DDP's buckets.
SPEC = Training(model="layers=2,hidden=512,heads=8,kv_heads=2,vocab=4096", sequence_length=8)


def observe(rank, workload):
    """Record what a step sends, what a step without collectives sends, and the weights."""
    from unittest.mock import patch

    import torch
    import torch.distributed as dist
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
    from torch.distributed.device_mesh import init_device_mesh

    from rackbook.training.worker.trainer import Trainer
    from rackbook.training.workload import Workload

    def spy(name, real):
        def call(*arguments, **options):
            tensors = [it for it in (*arguments, *options.values()) if torch.is_tensor(it)]
            sent.append(f"{name}:{max(tensor.nbytes for tensor in tensors)}")
            return real(*arguments, **options)

        return call

    rank.join()
    names = {"all_reduce": "all_reduce", "all_gather_single": "all_gather"}
    names["reduce_scatter_single"] = "reduce_scatter"
    meshes = {
        "ddp": None,
        "fsdp": init_device_mesh("cpu", (4,)),
        "hsdp": init_device_mesh("cpu", (2, 2), mesh_dim_names=("rail", "node")),
    }
    for parallelism, mesh in meshes.items():
        trainer = Trainer(rank, Workload(**workload), mesh)
        if not mesh:
            trainer.model.register_comm_hook(None, allreduce_hook)
        trainer.step()
        sent = []
        with patch.multiple(dist, **{it: spy(names[it], getattr(dist, it)) for it in names}):
            trainer.step()
        together = trainer.checksum()
        if rank.index == 0:  # any real collective would wait for the other ranks, and time out
            with trainer.without_collectives():
                trainer.step()
        alone = trainer.checksum()
        rank.record(parallelism=parallelism, sent=" ".join(sent), together=together, alone=alone)


def test_a_step_sends_the_planned_messages_and_the_checksum_sees_a_replica_diverge():
    work = replace(SPEC.workload("cpu", 2), dtype="bfloat16", checkpointing=True)
    run = rackbook.start("worker", SPEC, device="cpu", ranks_per_node=4, launches=1, timeout=300)
    samples = run.launch(observe, {"workload": vars(work)})
    run.finish()
    assert list(samples["parallelism"].unique()) == ["ddp", "fsdp", "hsdp"]
    for parallelism, rows in samples.groupby("parallelism"):
        planned = [f"{it.collective}:{it.bytes}" for it in work.messages(parallelism, 2)]
        assert sorted(rows["sent"].iloc[0].split()) == sorted(planned)
        assert rows["together"].nunique() == 1
        # FSDP has no replicas: every rank gathers the same weights.
        assert rows["alone"].nunique() == (1 if parallelism == "fsdp" else 2)
    assert len(work.messages("ddp", 2)) == 3


def built(work):
    import torch

    from rackbook.training.worker.model import decoder, initialize

    initialize(model := decoder(work), torch.device("cpu"), 0)
    return model, torch.randint(work.vocab, (work.batch_size, work.sequence_length))


def test_the_model_has_the_planned_weights_and_no_token_sees_a_later_one():
    work = Training().workload("cpu", 1)
    model, tokens = built(work)
    assert [[weight.numel() for weight in unit.parameters()] for unit in model] == work.units
    changed = tokens.clone()
    changed[0, 100] = (changed[0, 100] + 1) % work.vocab
    differs = (model(tokens) != model(changed)).any(dim=-1)[0]
    assert differs.tolist() == [False] * 100 + [True] * 28


def test_the_estimates_of_flops_and_activations_match_what_torch_counts():
    import torch
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.utils.flop_counter import FlopCounterMode

    work = Training(batch_size=2).workload("cpu", 1)
    model, tokens = built(work)
    with FlopCounterMode(display=False) as counter, sdpa_kernel(SDPBackend.MATH):
        model(tokens).sum().backward()
    assert counter.get_total_flops() / tokens.numel() == pytest.approx(work.flops_per_token, 0.01)

    kept = {}

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        model(tokens).log_softmax(-1)
    for weight in model.parameters():
        kept.pop(weight.untyped_storage().data_ptr(), None)
    total = sum(storage.nbytes() for storage in kept.values())
    assert total == pytest.approx(work.activation_bytes, rel=0.15)
