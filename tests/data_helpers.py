"""Reads data files as a run would, for the tests of data and of file formats."""

import json

SMALL = "data.train_batch_size=1 actor.ppo_mini_batch_size=1 data.max_prompt_length=400"
CUSTOM_COLUMNS = "data.prompt_key=q data.answer_key=a"
RULES = "reward.custom_reward_function.path=null"


def load(toy, files, *changes):
    """Return every training prompt of a run on these files."""
    prompts = toy.prepare(SMALL, f"data.train_files={files}", *changes).prompts
    return prompts.take(range(len(prompts)))


def content(prompts):
    """Return all that the prompts hold, except where they came from, in a comparable form."""
    fields = [
        (p.ids.tolist(), p.messages, p.data_source, p.ground_truth, p.extra_info) for p in prompts
    ]
    return json.dumps(fields, sort_keys=True)
