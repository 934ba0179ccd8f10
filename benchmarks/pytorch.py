"""The cost of timing modules on the CPU, and how much of a compiled model they explain. cuda.py has both on a GPU."""

import os

import torch

import wlprof
from benchmarks.harness import Results, interleaved, ratio, timed


def overhead(results: Results, name: str, model: torch.nn.Module, inputs: dict, rounds: int) -> None:
    infer = timed(lambda: model(**inputs))

    def instrumented() -> float:
        with wlprof.instrument(model), wlprof.record():
            infer()  # the first call describes the modules
            return infer()

    def bare() -> float:
        infer()
        return infer()

    with torch.no_grad():
        samples = interleaved({"instrumented": instrumented, "bare": bare}, rounds)
    cost, detail = (
        ratio(samples["instrumented"], samples["bare"]),
        f"bare {min(samples['bare']) * 1e3:.1f} ms",
    )
    results.add(f"{name}: instrumented / bare", cost, at_most=1.05, detail=detail)


def compiled_share(results: Results, name: str, model: torch.nn.Module, inputs: dict) -> None:
    profile = wlprof.run(torch.compile(model), inputs=inputs, iterations=10, warmup=2, threads=1)
    rows = wlprof.report(profile).to_dict()["rows"]
    share = sum(row["share"] for row in rows if row["module"] and row["origins"])
    results.add(f"{name}, compiled: time under modules", 100 * share, "%", at_least=95)


def on_cpu(results: Results) -> None:
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    from transformers import AutoModel

    torch.set_num_threads(1)
    minilm = AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    overhead(results, "MiniLM, 128 tokens", minilm, {"input_ids": torch.randint(1000, (1, 128))}, 60)
    resnet = AutoModel.from_pretrained("microsoft/resnet-50")
    overhead(results, "ResNet-50, batch 1", resnet, {"pixel_values": torch.randn(1, 3, 224, 224)}, 30)
    compiled_share(results, "MiniLM, 8 x 128 tokens", minilm, {"input_ids": torch.randint(1000, (8, 128))})


if __name__ == "__main__":
    on_cpu(results := Results())
    results.exit()
