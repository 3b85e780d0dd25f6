"""DeepSpeed's package has no training script. Its engine loads, shards, steps and saves this Llama."""

import argparse

import deepspeed
import torch
from transformers import LlamaForCausalLM

parser = argparse.ArgumentParser()
parser.add_argument("--stage", type=int, required=True)
parser.add_argument("--local_rank")

config = {
    "train_micro_batch_size_per_gpu": 2,
    "gradient_accumulation_steps": 2,
    "gradient_clipping": 1.0,
    # DeepSpeed would compile an Adam of its own.
    "optimizer": {"type": "AdamW", "params": {"lr": 0.01, "torch_adam": True}},
    "zero_optimization": {
        "stage": parser.parse_args().stage,
        "reduce_bucket_size": 10_000,
        "allgather_bucket_size": 10_000,
        # By default, parameters as small as these are never gathered.
        "stage3_param_persistence_threshold": 0,
    },
}
torch.manual_seed(0)
model = LlamaForCausalLM.from_pretrained("model").train()
rows = torch.utils.data.TensorDataset(torch.randint(model.config.vocab_size, (160, 12)))
engine, _, loader, _ = deepspeed.initialize(
    model=model, model_parameters=model.parameters(), training_data=rows, config=config
)
for (tokens,) in loader:
    loss = engine(input_ids=tokens, labels=tokens).loss
    engine.backward(loss)
    engine.step()
    print(f"rank {engine.global_rank}, step {engine.global_steps}: loss {loss.item()}")
engine.save_checkpoint("checkpoints")
torch.distributed.destroy_process_group()
