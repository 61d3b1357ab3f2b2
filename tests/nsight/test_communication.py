"""Which kernels count as communication."""

import pytest

from nsight.simulated import MS, Job
from nsight.traces import findings, read, training, write
from rackbook import nsight
from rackbook.nsight.readers.names import is_communication

COMMUNICATION = """
void (anonymous namespace)::two_shot_all_reduce_kernel_inplace<c10::BFloat16, 16, 8>(int)
c10d::symmetric_memory::barrier_kernel(unsigned int**, int, int, int, unsigned long)
allToAllV_2d(void*, void*, long*)
void deep_ep::internode_ll::dispatch<(bool)1, (bool)1, (int)6144>(void *)
void dpsk::ep::internode::combine<false, 4, __nv_bfloat16>(int4*)
void barrier_on_stream_kernel_threadgroup<(threadgroup_t)1>(int, int)
nvshmemi_proxy_rma_entrypoint_blocking
void vllm::cross_device_reduce_1stage<__nv_bfloat16, 8>(vllm::RankData*)
_ZN6sglang26cross_device_reduce_2stageI6__halfLi8EEEvv
void tensorrt_llm::kernels::oneShotAllReduceKernel<__half, 8>(AllReduceParams)
void flashinfer::trtllm_allreduce_fusion::allreduce_fusion_kernel_oneshot_lamport<1>(int)
void moeA2ADispatchKernel<8>(int)
kuserbuffers_pushsend(int*, int*)
"""
COMPUTE = """
triton_poi_fused_add_all_reduce_4
void at::native::reduce_kernel<128, 4, at::native::ReduceOp<float>>(int)
void at::native::_scatter_gather_elementwise_kernel<128, 8>(int)
void softmax_kernel<flash::Allreduce<4>>(AllReduceParams)
void deep_gemm::sm90_fp8_gemm_1d2d_impl<1>(float*)
void deep_ep::layout::get_dispatch_layout<256, 4, 8>(long const*)
fsdp::all_gather_copy_in
small_reduce_kernel
"""


def test_kernels_are_classified_by_their_function_name():
    names = f"{COMMUNICATION}{COMPUTE}".split("\n")
    assert list(filter(is_communication, names)) == COMMUNICATION.strip().split("\n")


@pytest.mark.parametrize("pattern", ["ring_push", "RING_.*<", "*ring*push*", "push<(int)"])
def test_a_pattern_may_be_text_a_regular_expression_or_have_wildcards(pattern):
    names = ["void ring_push<(int)2>(float*)", "gemm"]
    assert [is_communication(name, [pattern]) for name in names] == [True, False]


def test_the_parameter_applies_to_both_captures_and_a_pattern_without_a_match_is_reported():
    events = training(kernels=("ring_push", "b", "c", "d"))
    assert read(events).steps["exposed_ns"].sum() == 0
    study = nsight.Study(communication="ring_push, absent")
    job = nsight.Analysis(read(events, communication=study.communication), before=write(events))
    assert set(job.profile.steps["exposed_ns"]) == {MS // 5}
    assert job.profile.events()["is_communication"].mean() == 0.25
    assert (job.change["change_ns"] == 0).all()
    found = findings(job)
    assert found["other-communication"].subjects == ["ring_push"]
    assert found["communication-not-found"].subjects == ["absent"]
    assert not {"no-message-sizes", "kernels-without-calls"} & found.keys()


def test_compute_means_the_same_in_the_metrics_and_in_the_text(tmp_path):
    profile = nsight.read(Job(ranks=2, jitter=0, hidden=MS).write(tmp_path / "c"))
    metrics = nsight.Analysis(profile).table("metrics").set_index("metric")["value"]
    assert (metrics["compute_ms"], metrics["time_ms"]) == (10, 11)
    assert f"{10 / 11:.0%} compute" in findings(profile)["time-split"].text
