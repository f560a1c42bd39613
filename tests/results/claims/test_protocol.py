from klrepro.record.manifest import UsedGpu, UsedHardware
from klrepro.results.claims.protocol import load_protocol

A100 = UsedGpu(name="NVIDIA A100-SXM4-80GB", memory_gb=85)
THE_POSTS_NODE = UsedHardware(device="cuda", ranks=8, gpus=[A100] * 8, processor="any", cores=96)


def test_the_posts_limits_raise_alerts_only_for_the_posts_model():
    health = load_protocol().health
    assert health.alert_limits("Qwen/Qwen2.5-7B", THE_POSTS_NODE) == {
        "reference_kl": 0.005,
        "warmup_ppo_kl": 0.01,
        "update_seconds": 20,
    }
    assert health.alert_limits("HuggingFaceTB/SmolLM2-135M-Instruct", THE_POSTS_NODE) == {}
