"""The recipe for TRL in docs/frameworks.md, and ShardTrainer beside TRL's SFTTrainer."""

from unittest.mock import patch

import datasets
import torch
from framework_job import FOLDER, SETUP, error_of
from recipe_cases import run_recipe
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast
from trl import SFTConfig, SFTTrainer

import torchfedshard as tfs
from torchfedshard.integrations.transformers import ShardTrainer

PARTITION = tfs.Partition.from_indices(SETUP["trl clients"])
NUM_ROWS = sum(map(len, SETUP["trl clients"]))
WORDS = [*map(str, range(NUM_ROWS)), "is", "even", "odd", "<end>", "<pad>"]
"""The first token of each row is that row's index."""


class ShardSFTTrainer(ShardTrainer, SFTTrainer):
    pass


def rows(long_prompts=()):
    return datasets.Dataset.from_list(
        [
            {
                "prompt": f"{row}" + " is" * (9 if row in long_prompts else 1),
                "completion": " odd " if row % 2 else " even ",
            }
            for row in range(NUM_ROWS)
        ]
    )


def tokenizer():
    words = Tokenizer(models.WordLevel({word: number for number, word in enumerate(WORDS)}))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>", pad_token="<pad>")


def model_that_notes(seen):
    """Return a tiny language model, which appends the rows that it trains on to ``seen``."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(WORDS), num_hidden_layers=1, **sizes))
    model.get_input_embeddings().register_forward_pre_hook(
        lambda module, inputs: seen.extend(inputs[0][:, 0].tolist())
    )
    return model


def config(**options):
    fixed = {"use_cpu": True, "bf16": False, "ddp_backend": "gloo", "disable_tqdm": True}
    short = {"num_train_epochs": 1, "per_device_train_batch_size": 1, "max_length": 8}
    return SFTConfig(
        FOLDER / "trl", save_strategy="no", learning_rate=0.01, **fixed | short | options
    )


def flat(model):
    return torch.nn.utils.parameters_to_vector(model.parameters()).detach()


def recipe():
    seen, turns, starts, ends, train = [], [], [], [], SFTTrainer.train

    def noting_train(trainer):
        starts.append(flat(trainer.model))
        train(trainer)
        ends.append(flat(trainer.model))
        turns.append(seen.copy())
        seen.clear()

    model = model_that_notes(seen)
    variables = {"rounds": 2, "clients_per_round": 2, "local_steps": 2, "partition": PARTITION}
    variables |= {"args": config(shuffle_dataset=True), "tokenizer": tokenizer()}
    with patch.object(SFTTrainer, "train", noting_train):
        run_recipe("TRL", model, None, train_set=rows(), **variables)
    pairs = [
        (starts[1], starts[0]),
        (starts[2], (ends[0] + ends[1]) / 2),
        (starts[3], starts[2]),
        (flat(model), (ends[2] + ends[3]) / 2),
    ]
    is_the_average = all(torch.allclose(*pair) for pair in pairs) and not ends[0].equal(ends[1])
    return {"turns": turns, "weights": flat(model).tolist(), "is_the_average": is_the_average}


def trainer_with(sampler_options, seen=None, dataset=None, **options):
    return ShardSFTTrainer(
        model_that_notes([] if seen is None else seen),
        config(**options),
        train_dataset=dataset or rows(),
        processing_class=tokenizer(),
        sampler_options=sampler_options,
    )


def rows_trained_on(sampler_options, **options):
    seen = []
    trainer_with(sampler_options, seen, per_device_train_batch_size=4, **options).train()
    return seen


def refusals():
    by_client, with_long_prompt = {"partition": PARTITION}, rows(long_prompts=[3])
    late = trainer_with(None, shuffle_dataset=True)
    late.sampler_options = by_client
    arguments = model_that_notes([]), config(), None, with_long_prompt, None, tokenizer()
    return {
        "shuffle_dataset": error_of(trainer_with, by_client, shuffle_dataset=True),
        "packing": error_of(trainer_with, by_client, packing=True),
        "weights": error_of(trainer_with, {"weights": range(NUM_ROWS)}, shuffle_dataset=True),
        "set later": error_of(late.train),
        "dropped": error_of(trainer_with, by_client, dataset=with_long_prompt),
        "dropped, by position": error_of(ShardSFTTrainer, *arguments, sampler_options=by_client),
    }


def first_launch():
    yield "trl recipe", recipe()
    yield "trl partition", rows_trained_on({"partition": PARTITION})
    yield "trl shuffled", rows_trained_on(None, shuffle_dataset=True)
    yield "trl refusals", refusals()


def second_launch():
    return []
